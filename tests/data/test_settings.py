"""Each ambiguity's message names a setting, and that setting resolves it."""

import json
import re

import numpy as np
import pytest
from PIL import Image

import detkit
from detkit.api.check import inspect
from detkit.config.validation import all_keys
from detkit.data.finding_kinds import BAD_RECORDS, ERRORS, REPAIRS, WARNINGS
from scripts.findings_reference import reference
from tests.helpers import ROOT, coco, findings, write_dataset

BOXES = [[4, 6, 20, 30], [34, 20, 24, 20], [30, 14, 30, 28]]
KINDS = ERRORS | BAD_RECORDS | REPAIRS | WARNINGS


def changed(change, **sections):
    document = coco()
    return document | {"annotations": [row | change(row) for row in document["annotations"]]} | sections


def in_fractions(row):
    box, (polygon,) = (np.array(row["bbox"]).reshape(-1, 2), np.reshape(row["segmentation"], (1, -1, 2)))
    return {
        "bbox": (box / (64, 48)).ravel().tolist(),
        "segmentation": [(polygon / (64, 48)).ravel().tolist()],
        "area": 0.1,
    }


def boxes_as(write):
    return changed(lambda row: {"bbox": write(*row["bbox"])})


@pytest.mark.parametrize(
    ("document", "code", "setting"),
    [
        (changed(lambda _: {"iscrowd": 1}), "all_crowd", "data.crowds=learn"),
        (changed(lambda _: {"category_id": None}, categories=[]), "no_class", "data.default_class=NAME"),
        (changed(lambda _: {}, categories=[]), "no_class", "data.default_class=NAME"),
        (changed(in_fractions), "normalised_boxes", "data.coordinates=fractions"),
        (boxes_as(lambda x, y, w, h: [x, y, x + w, y + h]), "box_convention", "data.box_format=xyxy"),
        (boxes_as(lambda x, y, w, h: [y, x, y + h, x + w]), "box_convention", "data.box_format=yxyx"),
        (boxes_as(lambda x, y, w, h: [x + w / 2, y + h / 2, w, h]), "box_convention", "data.box_format=cxcywh"),
    ],
)
def test_the_named_setting_resolves_an_ambiguous_file(document, code, setting, tmp_path):
    assert setting in json.dumps(findings(write_dataset(tmp_path, document))[code])
    inspection = inspect(tmp_path, overrides=[setting])
    train = inspection.repaired["train"]
    assert list(inspection.findings) == [] and not train.objects.crowd.any()
    assert train.objects.boxes.round(6).tolist() == BOXES and train.objects.area.round(6).tolist() == [600, 480, 840]
    assert [entry.mask.rasterise((48, 64), (48, 64)).pixels.sum() for _, entry in train.entries()] == [600, 480, 840]


def test_labels_that_were_drawn_on_the_unturned_picture(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (64, 48)).save(write_dataset(tmp_path) / "images/2.jpg", exif=exif)
    assert "model.input.exif=ignore" in findings(tmp_path)["image_size_differs"]["examples"][0]
    run = detkit.train("quickstart", tmp_path, tmp_path / "run", ["model.input.exif=ignore", "train.max_steps=1"])
    assert detkit.load(run.checkpoint)(tmp_path / "images/2.jpg").size == (48, 64)


def test_one_setting_drops_bad_records_and_the_run_lists_them(shapes, tmp_path):
    document = json.loads((shapes / "train.json").read_text())
    document["images"][7]["file_name"] = "gone.png"
    document["annotations"] += [document["annotations"][0] | {"id": 900 + i, "bbox": [999, 0, 5, 5]} for i in range(12)]
    (path := tmp_path / "train.json").write_text(json.dumps(document))
    overrides = [f"data.images={shapes / 'images'}", "train.max_steps=4", "train.eval_every=9"]
    with pytest.raises(detkit.DetkitError, match=r"(?s)missing_image.*data\.drop_bad_records=true"):
        detkit.train("quickstart", path, tmp_path / "run", overrides)
    run = detkit.train("quickstart", path, tmp_path / "run", [*overrides, "data.drop_bad_records=true"])
    listed = (run.folder / "dropped.txt").read_text().splitlines()
    assert len(listed) == 13 and "gone.png" in listed[0] and "annotation 911" in listed[-1]


def test_a_dataset_that_is_mostly_bad_is_still_refused(tmp_path):
    for path in (write_dataset(tmp_path) / "images").iterdir():
        path.unlink()
    assert findings(tmp_path, overrides=["data.drop_bad_records=true"])["mostly_bad"]["level"] == "error"


def test_every_setting_that_a_finding_names_exists():
    named = set(re.findall(r"\b(?:data|model|augment)(?:\.[a-z_]+)+", str(KINDS))) - {"data.md", "data.yaml"}
    assert len(named) > 12 and named <= set(all_keys())


def test_the_manual_has_every_finding_as_the_code_words_it():
    manual = (ROOT / "docs/errors.md").read_text(encoding="utf-8")
    assert reference() == manual, "run: python -m scripts.findings_reference"
    assert re.findall(r"^\| `([a-z_0-9]+)` \|", manual.partition("## Your files")[0], re.MULTILINE) == list(KINDS)


def test_sizes_after_resizing_and_objects_that_no_anchor_fits(tmp_path):
    document = coco()
    document["images"] = [row | {"height": 1080, "width": 1920} for row in document["images"]]
    document["annotations"][1] |= {"bbox": [34, 20, 18, 9], "segmentation": []}
    classic = {"config": "faster_rcnn_r50_fpn", "labels_only": True}
    summary = detkit.check(write_dataset(tmp_path, document), **classic)
    assert summary["sizes"]["dog"] == {"smallest": 8.8, "median": 8.8, "largest": 8.8, "no_anchor": 1}
    assert "1 of 1 'dog'" in str(summary["findings"]) and "12 x 6 px" in str(summary["findings"])
    small = ["model.rpn.anchors.sizes=[[8], [16], [32], [64], [128]]"]
    assert "no_anchor_fits" not in findings(tmp_path, overrides=small, **classic)


def test_a_crowded_image_can_reach_ap_100_with_a_higher_cap_which_is_labelled(tmp_path):
    document = coco()
    boxes = [[4 * (i % 16), 4 * (i // 16), 3, 3] for i in range(150)]
    document["annotations"] = [{"id": i, "image_id": 1, "category_id": 3, "bbox": box} for i, box in enumerate(boxes)]
    more = ["model.box_head.max_detections=300"]
    assert (
        "crowded_image"
        in findings(write_dataset(tmp_path, document)).keys() - findings(tmp_path, overrides=more).keys()
    )
    (found := tmp_path / "results.json").write_text(json.dumps([row | {"score": 1} for row in document["annotations"]]))
    usual, raised = (detkit.evaluate(detections=found, data=tmp_path, overrides=given)["bbox"] for given in ([], more))
    assert usual["AP"] < 70 and raised["AP"] == raised["AR300"] == pytest.approx(100) and "AR100" not in raised
