"""Keypoints, from the file to the score."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detkit
from detkit.api.check import inspect
from detkit.config.resolver import load_config
from detkit.data.interop.own_dataset import OwnDatasets
from detkit.models.roi_heads.keypoint_head import _peaks
from detkit.structures.keypoints import COCO_SKELETON
from tests.helpers import coco, findings, prepare, random_lists, training_batches, write_dataset

HEAD = ["model.keypoint_head={convs: 1, channels: 8}", "data.val_fraction=0"]


def posed():
    """A cat has its box's two upper corners and its centre. A dog has the centre and a tail."""
    document = coco()
    document["categories"][0] |= {"keypoints": ["left_ear", "RightEar", "nose"], "skeleton": [[1, 3], [2, 3], [3, 9]]}
    document["categories"][1] |= {"keypoints": ["nose", "tail"]}
    for row in document["annotations"]:
        x, y, w, h = row["bbox"]
        centre = [x + w / 2, y + h / 2, 2]
        row["keypoints"] = [x, y, 2, x + w, y, 1, *centre] if row["category_id"] == 3 else [*centre, 0, 0, 0]
    return document


def test_keypoints_meet_by_name_and_survive_conversion(tmp_path):
    read = inspect(write_dataset(tmp_path, posed())).repaired["train"]
    assert read.skeleton[:2] == (("left_ear", "RightEar", "nose", "tail"), (("left_ear", "nose"), ("RightEar", "nose")))
    assert read.objects.keypoints[1].tolist() == [[0, 0, 0], [0, 0, 0], [46, 30, 2], [0, 0, 0]]
    again = inspect(detkit.convert(tmp_path, tmp_path / "out")[0]).repaired["train"]
    assert again.skeleton == read.skeleton and np.array_equal(again.objects.keypoints, read.objects.keypoints)


@pytest.mark.parametrize("number", [int, float, str])
@pytest.mark.parametrize("spelling", [" t\u00eate ", "te\u0302te"])
def test_a_skeleton_is_the_same_however_it_is_spelled(spelling, number, tmp_path):
    document = posed()
    edges = [[number(1), number(3)], [None, 1], [[1], 2], "12"]
    document["categories"][0] |= {"keypoints": ["left_ear", "right_ear", "t\u00eate"], "skeleton": edges}
    document["categories"][1] |= {"keypoints": [spelling, "tail"]}
    read = inspect(write_dataset(tmp_path, document)).repaired["train"]
    assert read.skeleton[:2] == (("left_ear", "right_ear", "t\u00eate", "tail"), (("left_ear", "t\u00eate"),))


@pytest.mark.parametrize(
    "points", [[1, 2, 2], [1, 2, 2] * 3 + [4], [1, 2, 0.5] * 3, [None, 2, 2] * 3, "nose", {"x": 1}]
)
def test_bad_keypoints_stop_only_a_model_that_needs_them(points, tmp_path):
    document = posed()
    document["annotations"][2]["keypoints"] = points
    assert findings(write_dataset(tmp_path, document))["unusable_keypoints"]["level"] == "warning"
    found = findings(tmp_path, overrides=HEAD)["bad_keypoints"]
    assert found["level"] == "error" and "annotation 103" in found["examples"][0]


def test_keypoints_far_from_their_box_or_without_a_partner_are_warned_of(tmp_path):
    document = posed()
    document["annotations"][2]["keypoints"] = [0.5, 0.3, 2] * 3
    document["categories"][0]["keypoints"][1] = "other_ear"
    assert set(findings(write_dataset(tmp_path, document), overrides=HEAD)) == {
        "keypoints_box_mismatch",
        "unpaired_keypoints",
    }
    assert "unpaired_keypoints" not in findings(
        tmp_path, overrides=[*HEAD, "augment.swap_keypoints=[[left_ear, other_ear]]"]
    )


def test_a_keypoint_head_reads_the_keypoints_file_and_needs_one(tmp_path):
    write_dataset(tmp_path)
    with pytest.raises(detkit.DetkitError, match="no object has a keypoint"):
        prepare(load_config("quickstart", HEAD, tmp_path))
    write_dataset(tmp_path, posed(), "person_keypoints_train.json")
    assert prepare(load_config("quickstart", HEAD, tmp_path)).splits.train.has_keypoints()


@pytest.mark.parametrize("name", ["nose", "Nose"])
def test_keypoints_that_the_validation_split_names_otherwise_are_warned_of(name, tmp_path, caplog):
    write_dataset(tmp_path / "data", posed())
    other = json.loads(json.dumps(posed()).replace('"nose"', f'"{name}"'))
    write_dataset(tmp_path / "data", other, "val.json")
    overrides = [*HEAD, "train.max_steps=1", "data.workers=0", "data.allow_leaks=true"]
    detkit.train("quickstart", data=tmp_path / "data", out=tmp_path / "run", overrides=overrides)
    detkit.evaluate(tmp_path / "run/best.safetensors", tmp_path / "data/val.json", overrides=overrides[-1:])
    assert caplog.text.count("val.json lacks the model's keypoints nose,") == (0 if name == "nose" else 2)


def test_keypoints_follow_every_augmentation_and_keep_their_handedness(tmp_path):
    chain = "augment={vertical_flip: 0.5, quarter_turn: 0.5, scale_jitter: [0.5, 1.5], crop: [96, 128]}"
    config = load_config("quickstart", [*HEAD, chain], write_dataset(tmp_path, posed()))
    batches, whole, cut = training_batches(prepare(config), config), 0, 0
    for sample in (sample for position in range(20) for sample in batches.samples(position)[0]):
        cats = sample.instances[sample.instances.labels == 0]
        for box, (left, right, nose, _) in zip(cats.boxes, cats.keypoints, strict=True):
            shown = np.array([point[:2] for point in (left, right, nose) if point[2]]).reshape(-1, 2)
            assert (shown >= box[:2] - 1).all() and (shown <= box[2:] + 1).all()
            whole, cut = whole + (len(shown) == 3), cut + (len(shown) < 3)
            assert np.linalg.det([right[:2] - left[:2], nose[:2] - left[:2]]) > 0
    assert whole > 10 and cut > 10


def test_a_datasets_own_keypoints_reach_the_batch():
    images, targets = random_lists()
    for target in targets:
        target["keypoints"] = torch.nn.functional.pad(target["boxes"].view(-1, 2, 2), (0, 1), value=1)
    config = load_config("quickstart", [*HEAD, "augment.flip=0"])
    data = prepare(config, OwnDatasets(list(zip(images, targets, strict=True)), None, None))
    found = training_batches(data, config)[0].targets
    torch.testing.assert_close(found.keypoints[..., :2].flatten(2), found.boxes)


def test_a_peak_is_found_between_cells():
    y, x = torch.meshgrid(torch.arange(56) + 0.5, torch.arange(56) + 0.5, indexing="ij")
    shares, confidence = _peaks(-((x - 20.3) ** 2 + (y - 41.9) ** 2)[None, None] / 2)
    assert (56 * shares).flatten().tolist() == pytest.approx([20.3, 41.9], abs=0.02) and confidence > 0.99


@pytest.mark.parametrize("with_boxes", [True, False])
def test_oks_equals_pycocotools(with_boxes):
    random, labels, rows = np.random.default_rng(0), [], []
    for id in range(1, 41):
        corner, side = random.uniform(0, 200, 2), random.uniform(20, 200)
        points = np.c_[corner + random.uniform(0, side, (17, 2)), random.integers(0, 3, 17) * (id % 9 > 0)].round()
        row = {
            "image_id": id % 4,
            "category_id": 1,
            "bbox": [*corner, side, side],
            "keypoints": points.ravel().tolist(),
        }
        labels.append(
            row
            | {"id": id, "area": side**2 / 2, "iscrowd": int(id == 7), "num_keypoints": int((points[:, 2] > 0).sum())}
        )
        for _ in range(3):
            moved = points + random.normal(0, side * random.uniform(0, 0.1), (17, 3))
            rows.append(row | {"keypoints": moved.ravel().tolist(), "score": random.random()})
    rows = [{key: row[key] for key in row if with_boxes or key != "bbox"} for row in rows]
    images = [{"id": id, "file_name": f"{id}.jpg", "width": 400, "height": 400} for id in range(4)]
    categories = [{"id": 1, "name": "person", "keypoints": COCO_SKELETON.names}]
    Path("val.json").write_text(
        json.dumps({"info": {}, "images": images, "annotations": labels, "categories": categories})
    )
    Path("found.json").write_text(json.dumps(rows))
    theirs = COCOeval(truth := COCO("val.json"), truth.loadRes("found.json"), "keypoints")
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()
    ours = detkit.evaluate(detections="found.json", data="val.json", report="report.html")["keypoints"]
    assert list(ours.values())[:10] == pytest.approx(100 * theirs.stats) and 5 < ours["AP"] < 95
