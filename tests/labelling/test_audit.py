import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import detkit
from detkit.cli.main import main
from detkit.inference.predictions import Masks, Prediction
from detkit.labelling.suspects import Evidence, find_suspects
from detkit.structures.masks import Polygons
from scripts.benchmark_audit import is_found, plant
from tests.evaluation.test_analysis import truth_of

SIZE = (100, 900)


def square(place, side=40, x=0):
    return [60 * place + x, 20, 60 * place + x + side, 20 + side]


def label(id, corners, category=1, mask=None, crowd=0):
    x0, y0, x1, y1 = corners
    polygon = Polygons.of_box(*mask or corners).parts[0].ravel().tolist()
    box = [x0, y0, x1 - x0, y1 - y0]
    return {"id": id, "image_id": 1, "category_id": category, "bbox": box, "segmentation": [polygon], "iscrowd": crowd}


def suspects_of(labels, detections, tmp_path, **image):
    document = {
        "images": [{"id": 1, "file_name": "1.jpg", "height": SIZE[0], "width": SIZE[1], **image}],
        "categories": [{"id": id, "name": name} for id, name in enumerate(["cat", "dog", "new"], 1)],
        "annotations": labels,
    }
    truth = truth_of(document, tmp_path)
    boxes = np.array([box for box, _ in detections], np.float32).reshape(-1, 4)
    masks = Masks([lambda box=box: Polygons.of_box(*box).rasterise(SIZE, SIZE) for box in boxes], SIZE)
    names = [name for _, name in detections]
    found = Prediction(SIZE, boxes, np.full(len(boxes), 0.9), np.zeros(len(boxes), int), names, masks, 0.9)
    evidence = Evidence.of(truth, 0, np.arange(len(labels)), found, threshold=0.5)
    suspects = find_suspects([evidence], ["cat", "dog"])
    return {(one.kind, None if one.row is None else labels[one.row]["id"]) for one in suspects}


def test_each_kind_of_fault_and_no_good_label(tmp_path):
    labels = [label(100 + place, square(place)) for place in range(5)]
    labels += [
        label(1, square(5), category=2),
        label(2, square(6, side=56)),
        label(3, square(7), mask=square(7, side=25)),
        label(4, square(0, x=2)),
        label(5, square(9)),
        label(6, square(10), category=3),
        label(7, square(11, side=60), crowd=1),
    ]
    detections = [(square(place), "cat") for place in (*range(9), 10, 11)]
    expected = {"wrong_class": 1, "loose_box": 2, "loose_mask": 3, "duplicate": 4, "no_object": 5, "missing": None}
    assert suspects_of(labels, detections, tmp_path) == set(expected.items())


def test_a_hidden_objects_label_does_not_explain_its_unlabelled_neighbour(tmp_path):
    hidden = label(1, square(0), mask=[0, 20, 20, 60])
    assert suspects_of([hidden], [(square(0, x=24), "cat")], tmp_path) == {("no_object", 1), ("missing", None)}


def test_no_detections_and_a_class_that_the_image_is_not_labelled_for(tmp_path):
    labels = [label(1, square(0))]
    assert suspects_of(labels, [], tmp_path) == {("no_object", 1)}
    detections = [(square(0), "cat"), (square(1), "dog")]
    assert suspects_of(labels, detections, tmp_path, not_exhaustive_category_ids=[2]) == set()


def test_the_command_finds_planted_faults(run, shapes, capsys):
    shutil.copytree(shapes, "data")
    document = json.loads((shapes / "train.json").read_text())
    faults = plant(document, seed=0, share=0.2)
    document["annotations"] = [row for row in document["annotations"] if row["image_id"] != 8]
    Path("data/train.json").write_text(json.dumps(document))
    assert main(["audit", "--checkpoint", str(run.checkpoint), "--data", "data", "--out", "out"]) == 0

    rows = json.loads(Path("out/audit.json").read_text())
    assert f"{len(rows)} suspects" in capsys.readouterr().out
    assert [row["score"] for row in rows] == sorted((row["score"] for row in rows), reverse=True)
    assert sum(is_found(fault, rows) for fault in faults) >= len(faults) - 1
    boxes = {row["id"]: row["bbox"] for row in document["annotations"]}
    assert all(row["bbox"] == boxes.get(row["annotation_id"]) or row["kind"] == "missing" for row in rows)
    assert Path("out/audit.html").read_text().count("<img") == 2 * len(rows)

    assert detkit.audit(run.checkpoint, "data", "out") == rows
    with pytest.raises(detkit.DetkitError, match="would overwrite"):
        detkit.audit(run.checkpoint, "data", "out", split="val")
