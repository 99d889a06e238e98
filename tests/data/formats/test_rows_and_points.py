"""Text rows that are nearly YOLO's, and points in and outside a group."""

import numpy as np
import pytest

from detkit.api.check import inspect
from tests.data import writers
from tests.data.formats.reading import boxes_of, read_files
from tests.data.writers import EXPECTED, objects_of, write_text
from tests.helpers import findings, write_image


@pytest.mark.parametrize("options", [{}, {"fmt": "%.6E"}, {"fmt": "%f"}, {"delimiter": ","}, {"header": "c x y w h"}])
@pytest.mark.parametrize("writer", [writers.yolo, writers.yolo_polygons], ids=["boxes", "polygons"])
def test_yolo_rows_as_numpy_saves_them(writer, options, tmp_path):
    writers.write(writer, tmp_path)
    for stem in ("a", "b.2"):
        path = tmp_path / f"labels/{stem}.txt"
        np.savetxt(path, np.loadtxt(path, ndmin=2), **options)
    inspection = inspect(tmp_path)
    assert objects_of(inspection.written["train"]) == EXPECTED and not list(inspection.findings)


def test_a_class_over_9_has_an_exponent(tmp_path):
    np.savetxt(tmp_path / "a.txt", [[12, 0.5, 0.5, 0.2, 0.2]])
    write_image(tmp_path / "a.jpg")
    assert inspect(tmp_path).summary()["classes"] == {"12": 1}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("10 17 38 43 2", "class last"),
        ("10,17,38,43,2", "class last"),
        ("10 17 38 43 cat", "class last"),
        ("0.25 0.5 0.2 0.2 1", "class last"),
        ("2 10 17 38 43", "in pixels"),
    ],
)
def test_rows_in_another_order_are_not_to_be_divided_but_written_as_a_table(row, cause, tmp_path):
    write_image(tmp_path / "images/a.jpg")
    write_text(tmp_path / "labels/a.txt", row)
    said = str([finding for finding in findings(tmp_path).values() if finding["level"] == "error"])
    assert cause in said and "divide" not in said and "filename, class, xmin, ymin, xmax, ymax" in said

    (tmp_path / "labels/a.txt").unlink()
    write_text(tmp_path / "boxes.csv", "filename, class, xmin, ymin, xmax, ymax\na.jpg,cat,10,17,38,43")
    assert objects_of(inspect(tmp_path).written["train"]) == [("a.jpg", "cat", 10, 17, 28, 26)]


def shape(label, kind, points, group=None, **flags):
    return {"label": label, "shape_type": kind, "points": points, "group_id": group, "flags": flags}


def test_labelmes_grouped_points_are_keypoints(tmp_path):
    shapes = [
        shape("head", "point", [[8, 9]], 0),
        shape("bug", "rectangle", [[4, 6], [24, 36]], 0),
        shape("tail", "point", [[20, 30]], 0, occluded=True),
        shape("bug", "polygon", writers.ring(30, 10, 20, 20), 1),
        shape("tail", "point", [[35, 15]], 1),
        shape("bug", "rectangle", [[50, 30], [60, 40]]),
        shape("dot", "point", [[55, 35]]),
    ]
    write_text(tmp_path / "a.json", {"shapes": shapes, "imageHeight": 48, "imageWidth": 64})
    annotations, found = read_files(tmp_path / "a.json")
    assert annotations.skeleton.names == ("head", "tail")
    assert annotations.objects.keypoints.reshape(3, 6).tolist() == [[8, 9, 2, 20, 30, 1], [0, 0, 0, 35, 15, 2], [0] * 6]
    assert list(found) == ["not_an_object"] and found["not_an_object"].endswith("'dot'")

    without, _ = read_files(tmp_path / "a.json", grouped_points="ignore")
    assert not without.has_keypoints() and boxes_of(without) == boxes_of(annotations)


@pytest.mark.parametrize("tool", ["cvat", "labelme"])
def test_labels_that_are_only_points_say_so(tool, tmp_path):
    write_image(tmp_path / "a.jpg")
    if tool == "cvat":
        image = '<image name="a.jpg" width="64" height="48"><points label="dot" points="3,4"/></image>'
        write_text(tmp_path / "annotations.xml", f"<annotations>{image}</annotations>")
    else:
        write_text(tmp_path / "a.json", {"shapes": [shape("dot", "point", [[3, 4]])]})
    found = findings(tmp_path)
    assert "'dot'" in found["only_points"]["examples"][0] and "no_objects" not in found
