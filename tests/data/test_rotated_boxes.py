import csv
import json
from pathlib import Path

import numpy as np
import pytest

import detkit
from detkit.api.check import inspect
from detkit.cli.main import main
from detkit.structures.measurements import convex_iou, corners_of
from tests.helpers import findings, write_image

BOXES = np.array([[50, 40, 60, 16, 30], [100, 70, 40, 20, 0]], float)


def dota(folder, separator=" "):
    for number in range(4):
        write_image(folder / f"images/P{number}.png", number, (96, 128))
        rows = [[*corners_of(box).ravel().round(2).tolist(), "small ship", 0] for box in BOXES]
        rows += [[2, 2, 9, 2, 9, 9, 2, 9, "small ship", 1]] * (number == 0)
        lines = ["imagesource:GoogleEarth", "gsd:0.14", "", *(separator.join(map(str, row)) for row in rows)]
        (folder / "labelTxt").mkdir(exist_ok=True)
        (folder / f"labelTxt/P{number}.txt").write_text("\r\n".join(lines))
    return folder


def with_angles(folder):
    images = [{"id": number, "file_name": f"P{number}.png"} for number in range(4)]
    rows = [
        {"image_id": image["id"], "category_id": 1, "bbox": [x - w / 2, y - h / 2, w, h], "attributes": {"rotation": a}}
        for image in images
        for x, y, w, h, a in BOXES.tolist()
    ]
    document = {"images": images, "annotations": rows, "categories": [{"id": 1, "name": "small ship"}]}
    (dota(folder) / "cvat.json").write_text(json.dumps(document))
    return folder / "cvat.json"


def as_yolo(folder):
    return detkit.convert(dota(folder / "dota"), folder / "yolo", to="yolo-obb")[0]


def as_coco(folder):
    return detkit.convert(with_angles(folder / "cvat"), folder / "coco")[0]


@pytest.mark.parametrize("write", [dota, lambda folder: dota(folder, "\t"), with_angles, as_yolo, as_coco])
def test_every_way_in_keeps_the_corners(write, tmp_path):
    inspection = inspect(write(tmp_path))
    assert not inspection.findings.errors() and inspection.config.model.mask_head.rotated_boxes
    objects = [entry for _, entry in inspection.repaired["train"].entries() if not entry.crowd]
    assert len(objects) == 8 and list(inspection.repaired["train"].categories.values()) == ["small ship"]
    for entry, box in zip(objects, np.tile(BOXES, (4, 1)), strict=True):
        assert convex_iou(entry.mask.parts[0], corners_of(box)) > 0.995


def test_one_rotated_box_among_many_does_not_make_a_mask_model(tmp_path):
    path = with_angles(tmp_path)
    document = json.loads(path.read_text())
    upright = document["annotations"][1]
    document["annotations"][1:] = [upright | {"bbox": [x, 5, 9, 9], "image_id": x % 4} for x in range(40)]
    path.write_text(json.dumps(document))
    assert findings(path)["turned_box"]["count"] == 1 and inspect(path).config.model.mask_head is None


def test_a_model_of_rotated_boxes_gives_them_back(run, photo_file):
    image, rotated = photo_file, "model.mask_head.rotated_boxes=true"
    main(["predict", "--checkpoint", str(run.checkpoint), str(image), "--csv", "--coco", "--out", "out", rotated])
    found = detkit.load(run.checkpoint, [rotated])(image)
    assert found.rotated_boxes.shape == (len(found), 5) and found.rotated_boxes.dtype == np.float32 and len(found)

    with Path("out/predictions.csv").open(encoding="utf-8-sig") as file:
        rows = [[float(row[key]) for key in row if key.startswith("rotated_")] for row in csv.DictReader(file)]
    assert rows == pytest.approx(found.rotated_boxes, abs=1e-3)
    assert inspect("out/dataset.json", labels_only=True).written["train"].masks[0].parts[0].shape == (4, 2)
    assert found.to_supervision().data["xyxyxyxy"].shape == (len(found), 4, 2)
