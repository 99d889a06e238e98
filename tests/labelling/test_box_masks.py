import json

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

import detkit
from detkit.labelling.box_masks import Sam, crops_for
from detkit.structures.masks import Bitmap
from tests.helpers import coco, findings, write_dataset


def test_small_objects_share_few_crops_and_large_ones_get_the_image():
    boxes = np.array([[10, 10, 18, 18], [100, 90, 112, 99], [3980, 2985, 3999.5, 3000], [500, 500, 1500, 900]])
    crops = list(crops_for(boxes, (3000, 4000)))
    assert [rows for _, rows in crops] == [[0, 1], [2], [3]]
    assert [window.size for window, _ in crops] == [(512, 512), (1248, 1248), (3000, 4000)]


def test_drawn_masks_stay_new_ones_are_marked_and_a_killed_command_goes_on(tmp_path, monkeypatch, caplog):
    """In SAM's place, a mask is its box's upper half."""
    document = coco()
    for row in document["annotations"][1:]:
        del row["segmentation"]
    data = write_dataset(tmp_path / "data", document, seed=41)
    outlined = []

    def upper_halves(sam, pixels, boxes):
        outlined.append(len(boxes))
        if outlined == [1, 1]:
            raise KeyboardInterrupt
        corners = boxes.astype(int).tolist()
        halves = [Bitmap(x0, y0, np.ones(((y1 - y0) // 2, x1 - x0), bool)) for x0, y0, x1, y1 in corners]
        return [(half, half.x0 / 100) for half in halves]

    monkeypatch.setattr(Sam, "_in_crop", upper_halves)
    with pytest.raises(KeyboardInterrupt):
        detkit.convert(data, tmp_path / "out", add_masks=True)
    (labels,) = detkit.convert(data, tmp_path / "out", add_masks=True)
    assert len(outlined) == 3  # the first image only once

    drawn, *added = json.loads(labels.read_text())["annotations"]
    assert drawn["segmentation"] == document["annotations"][0]["segmentation"] and "model_labelled" not in drawn
    assert [(row["area"], row["model_confidence"]) for row in added] == [(240, 0.34), (420, 0.3)]
    page = (tmp_path / "out/masks.html").read_text()
    assert page.index("train: 2.jpg") < page.index("train: 1.jpg")

    (again,) = detkit.convert(labels, tmp_path / "again")
    assert findings(again)["model_labelled"]["count"] == 2
    (tmp_path / "none.json").write_text("[]")
    caplog.clear()
    detkit.evaluate(data=again, detections=tmp_path / "none.json")
    assert "model-labelled" in caplog.text


@pytest.mark.slow
def test_sam_outlines_drawn_shapes(shapes, tmp_path):
    truth = COCO(shapes / "val.json")
    image = truth.dataset["images"][0]
    rows = truth.imgToAnns[image["id"]]
    boxes = [{key: row[key] for key in ("id", "image_id", "category_id", "bbox")} for row in rows]
    (tmp_path / "boxes.json").write_text(json.dumps(truth.dataset | {"images": [image], "annotations": boxes}))

    (labels,) = detkit.convert(tmp_path / "boxes.json", tmp_path / "out", shapes / "images", add_masks=True)
    masks = [row["segmentation"] for row in json.loads(labels.read_text())["annotations"]]
    assert coco_mask.iou(masks, list(map(truth.annToRLE, rows)), [0] * len(rows)).diagonal().mean() > 0.85
