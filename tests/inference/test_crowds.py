"""The caps on proposals and detections that are stored with weights do not decide how many objects are found."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

import detkit
from detkit.inference.fusion import box_iou
from detkit.inference.runner import Runner, RunnerSettings
from detkit.models import crowds
from detkit.models.crowds import Growth
from tests.helpers import match_as_sets

COPIES = 6
SIZE = [f"model.input.short_side={128 * COPIES}", f"model.input.max_side={160 * COPIES}"]
STORED_CAPS = ["model.rpn.test_proposals={per_level: 200, per_image: 100}", "model.box_head.max_detections=100"]
AMPLE_PROPOSALS = "model.rpn.test_proposals={per_level: 1500, per_image: 1500}"


@pytest.fixture(scope="module")
def crowd(run, shapes, tmp_path_factory):
    """The weights at a larger input size, and a dataset of one image that repeats the fullest one."""
    folder = tmp_path_factory.mktemp("crowd")
    labels = json.loads((shapes / "train.json").read_text())
    ids = [row["image_id"] for row in labels["annotations"]]
    entry = max(labels["images"], key=lambda image: ids.count(image["id"]))
    rows = [
        {
            "image_id": 1,
            "category_id": row["category_id"],
            "bbox": np.add(row["bbox"], [160 * x, 128 * y, 0, 0]).tolist(),
        }
        for row in labels["annotations"]
        for y, x in np.ndindex(COPIES, COPIES)
        if row["image_id"] == entry["id"]
    ]
    pixels = np.tile(Image.open(next(shapes.rglob(entry["file_name"]))), (COPIES, COPIES, 1))
    Image.fromarray(pixels).save(folder / "crowd.png")
    specks = [rows[0] | {"bbox": [8 * x, 0, 6, 6]} for x in range(40)]  # so that there are over 100 labels
    objects = [row | {"id": id} for id, row in enumerate(rows + specks, 1)]
    document = labels | {"images": [{"id": 1, "file_name": "crowd.png"}], "annotations": objects}
    (folder / "labels.json").write_text(json.dumps(document))

    model = detkit.load(run.checkpoint, [*SIZE, "model.mask_head.rescore=true"]).model
    weights = detkit.save(model, folder / "crowd.safetensors", threshold=0.1)
    boxes = np.array([row["bbox"] for row in rows])
    return weights, pixels, np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])


def recalled(boxes, found):
    return (box_iou(boxes, found.boxes).max(1) > 0.5).sum()


def as_set(found):
    return found.boxes, found.scores, found.labels


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        *(pytest.param([one], marks=pytest.mark.slow) for one in ("inference.flip=true", "model.input.tiles.size=896")),
    ],
)
def test_a_crowd_is_found_whole_unless_the_user_states_the_caps(overrides, crowd, caplog):
    weights, pixels, boxes = crowd
    found, capped = (detkit.load(weights, [*overrides, *caps])(pixels, 0.1) for caps in ([], STORED_CAPS))
    assert len(found) > 100 and recalled(boxes, found) >= 0.95 * len(boxes) > recalled(boxes, capped)
    assert len(found.masks) == len(found) and "are missing" not in caplog.text


def test_the_added_slots_hold_what_a_larger_cap_would(crowd, monkeypatch):
    weights, pixels, _ = crowd
    expected = detkit.load(weights, [AMPLE_PROPOSALS, "model.box_head.max_detections=1000"])(pixels, 0.1)
    monkeypatch.setattr(crowds, "SLOTS_AT_ONCE", 64)
    found = detkit.load(weights, [AMPLE_PROPOSALS])(pixels, 0.1)
    partners = match_as_sets(as_set(found), as_set(expected))
    assert len(found) > 100 and np.abs(found.areas - expected.areas[partners]).max() <= 1


def test_an_ordinary_image_keeps_its_results_even_beside_a_crowd(crowd):
    weights, pixels, _ = crowd
    sparse = np.zeros_like(pixels)
    sparse[:128, :160] = pixels[:128, :160]
    expected = detkit.load(weights, STORED_CAPS)(sparse, 0.0)
    found, beside = detkit.load(weights, ["inference.batch_size=2"])([sparse, pixels], 0.0)
    match_as_sets(as_set(found), as_set(expected))
    assert len(beside) > 100


def test_a_stored_cap_under_the_default_is_kept(crowd, tmp_path):
    weights, pixels, _ = crowd
    model = detkit.load(weights, ["model.box_head.max_detections=1"]).model
    assert len(detkit.load(detkit.save(model, tmp_path / "one.safetensors"))(pixels, 0.1)) == 1


def test_a_limit_that_is_reached_is_named_once(crowd, monkeypatch, caplog):
    weights, pixels, _ = crowd
    monkeypatch.setattr(crowds, "MOST_DETECTIONS", 120)
    assert [len(found) for found in detkit.load(weights)([pixels, pixels])] == [120, 120]
    assert caplog.text.count("detections, so objects are missing") == 1


def test_eval_finds_a_crowd_and_keeps_cocos_cap_for_ap(crowd):
    weights, *_ = crowd
    found, capped = (
        detkit.evaluate(weights, weights.parent / "labels.json", overrides=caps)["bbox"] for caps in ([], STORED_CAPS)
    )
    detections = [sum(row["detections"] for row in one["per_class"].values()) for one in (found, capped)]
    assert detections[0] > 100 >= detections[1] and "AR100" in found


@pytest.mark.gpu
def test_a_graph_leaves_a_crowd_to_eager_mode(crowd):
    weights, pixels, _ = crowd
    model = detkit.load(weights, device="cuda").model
    image = torch.from_numpy(pixels[:640, :640].copy()).permute(2, 0, 1) / 255
    target = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.int64)}
    graphs, eager = (
        Runner(model, RunnerSettings(paths, "fp32"), growth=Growth(True, True)) for paths in ("always", "off")
    )
    for shown in (image, 0 * image, image):
        batch = detkit.make_batch([shown], [target], num_classes=4, seed=0)
        found, expected = (int(runner(batch, 0.06).detections.valid.sum()) for runner in (graphs, eager))
        assert found == pytest.approx(expected, abs=2)
    assert found > 100 and graphs._graphs.inputs


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_any_size_file_adds_slots_and_says_when_its_proposals_run_out(crowd, tmp_path, caplog):
    weights, pixels, _ = crowd
    overrides = ["model.rpn.test_proposals={per_level: 400, per_image: 300}"]
    path = detkit.export(weights, tmp_path / "crowd.onnx", overrides)
    assert_adds_slots_and_warns(path, detkit.load(weights, overrides), pixels, caplog)


def assert_adds_slots_and_warns(path, in_pytorch, pixels, caplog):
    expected = in_pytorch(pixels, 0.06)
    packed = np.tile(np.pad(expected.crops()[0], [(6, 6), (6, 6), (0, 0)], "edge"), (30, 30, 1))[
        : len(pixels), : pixels.shape[1]
    ]
    for runtime in ("onnxruntime", "openvino"):
        caplog.clear()
        predictor = detkit.load(path, [f"inference.runtime={runtime}"])
        assert len(predictor(pixels, 0.06)) == pytest.approx(len(expected), abs=3) and len(expected) > 100
        assert not caplog.text
        predictor(packed)
        assert "cap on proposals" in caplog.text and "per_level=1600" in caplog.text
