import json
from dataclasses import replace

import numpy as np
import pytest

import detkit
from detkit.evaluation.metrics import format_metrics
from detkit.structures.masks import Polygons
from detkit.structures.measurements import corners_of
from detkit.weights.file import read_checkpoint, write_checkpoint

SIZE = (400, 400)


def square(x, side):
    return Polygons.of_box(x, 10, x + side, 10 + side)


def rotated(*box):
    return Polygons((corners_of(np.array(box, float)),))


def scored(folder, labels, detections):
    """Each is a list of (image, Polygons)."""

    def row(image, shape):
        x0, y0, x1, y1 = shape.extent()
        return {"image_id": image, "category_id": 1, "bbox": [x0, y0, x1 - x0, y1 - y0]}

    images = [{"id": id, "file_name": f"{id}.png", "height": 400, "width": 400} for id in (1, 2, 3)]
    annotations = [
        row(*one) | {"id": id, "segmentation": [one[1].parts[0].ravel().tolist()]} for id, one in enumerate(labels, 1)
    ]
    results = [row(*one) | {"score": 0.9, "segmentation": one[1].encode(SIZE)} for one in detections]
    document = {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": "cell"}]}
    (folder / "val.json").write_text(json.dumps(document))
    (folder / "found.json").write_text(json.dumps(results))
    return detkit.evaluate(data=folder / "val.json", detections=folder / "found.json", report=folder / "report.html")


def test_counts_and_sizes_against_a_case_worked_by_hand(tmp_path):
    labels = [(1, square(x, 50)) for x in (10, 110, 210, 310)] + [(2, square(10, 50))]
    # Image 1: one exact, one too small (IoU 0.64) and two missed. Image 2: exact, and one too many. Image 3: empty.
    detections = [(1, square(10, 50)), (1, square(110, 40)), (2, square(10, 50)), (2, square(200, 50))]
    metrics = scored(tmp_path, labels, detections)
    expected = {"error": 1, "bias": -1 / 3, "objects_per_image": 5 / 3, "size_error": 20 / 3, "size_bias": -20 / 3}
    expected |= {"jaccard50": (2 / 4 + 1 / 2) / 2, "jaccard75": (1 / 5 + 1 / 2) / 2, "f1": 200 * 3 / 9}
    assert {key: metrics["counts"][key] for key in expected} == pytest.approx(expected)
    assert "rotated" not in metrics

    for text in (format_metrics(metrics), (tmp_path / "report.html").read_text()):
        assert "off by 1.0 of 1.7 objects" in text and "-0.3 (-20%)" in text and "too few images (3)" in text


def test_rotated_labels_are_scored_by_the_box_around_each_mask(tmp_path):
    labels = [(1, rotated(200, 200, 300, 30, 45)), (2, rotated(200, 200, 300, 30, -45))]
    outline = labels[0][1].parts[0]
    hollow = Polygons((np.vstack([outline[:3], outline.mean(0), outline[3:]]),))  # it lacks a quarter of the pixels
    metrics = scored(tmp_path, labels, [(1, hollow), (2, rotated(200, 200, 300, 30, 45))])
    assert metrics["bbox"]["AP"] == pytest.approx(100)  # the upright boxes cannot tell the two diagonals apart
    assert metrics["rotated"]["AP50"] == metrics["rotated"]["AP75"] == pytest.approx(50.5, abs=0.1)
    assert metrics["segm"]["AP"] < metrics["rotated"]["AP"] and metrics["counts"]["f1"] == 50


def test_eval_counts_at_the_threshold_that_predict_would_use(run, shapes, tmp_path):
    weights = tmp_path / "strict.safetensors"
    write_checkpoint(replace(read_checkpoint(run.checkpoint), threshold=0.999), weights)
    counts = detkit.evaluate(weights, shapes)["counts"]
    assert counts["threshold"] == 0.999 and counts["bias"] == -counts["objects_per_image"] == -counts["error"]
    assert detkit.evaluate(run.checkpoint)["counts"] == run.metrics["counts"]
