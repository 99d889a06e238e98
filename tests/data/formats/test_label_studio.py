from itertools import groupby

import numpy as np
import pytest

from tests.data.formats.reading import boxes_of, masks_of, read_files
from tests.data.writers import write_text

SIZE = {"original_width": 200, "original_height": 100}
BOX = {"x": 10, "y": 20, "width": 25, "height": 10, "rotation": 0}
CAT = BOX | {"rectanglelabels": ["cat"]}
CAT_BOX = ("a.jpg", "cat", 20, 20, 50, 10)


def result(value, control="label", **more):
    return {"from_name": control, "to_name": "image", "value": value} | SIZE | more


def task(*results, image="a.jpg", **more):
    return {"id": 1, "data": {"image": image}, "annotations": [{"result": list(results)}]} | more


def read(folder, *tasks, **settings):
    write_text(folder / "export.json", list(tasks))
    return read_files(folder / "export.json", **settings)


def brush(mask):
    """Short runs as single values and long ones as repeats, as the editor writes them."""
    picture = np.zeros((*mask.shape, 4), int)
    picture[mask] = 90, 0, 30, 255
    bits = f"{picture.size:032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"
    for level, run in groupby(picture.ravel().tolist()):
        length = len(list(run))
        if length < 8:
            bits += f"000{length - 1:03b}" + f"{level:08b}" * length
        else:
            bits += f"111{length - 1:016b}{level:08b}"
    return [int(bits[start : start + 8].ljust(8, "0"), 2) for start in range(0, len(bits), 8)]


def test_a_rectangle_is_in_percent_and_turns_about_its_top_left_corner(tmp_path):
    annotations, found = read(tmp_path, task(result(CAT), result(CAT | {"rotation": 90})))
    assert boxes_of(annotations) == [CAT_BOX, ("a.jpg", "cat", 10, 20, 10, 50)]
    assert found == {} and not annotations.has_masks()

    annotations, _ = read(tmp_path, task(result(CAT), result(CAT | {"rotation": 20})))
    assert annotations.has_rotated_boxes() and annotations.masks[1].area() == pytest.approx(annotations.masks[0].area())


def test_polygons_and_ellipses(tmp_path):
    polygon = {"points": [[10, 20], [35, 20], [35, 30]], "polygonlabels": ["cat"]}
    ellipse = {"x": 50, "y": 50, "radiusX": 15, "radiusY": 10, "rotation": 90, "ellipselabels": ["egg"]}
    annotations, found = read(tmp_path, task(result(polygon), result(ellipse)))
    assert boxes_of(annotations) == [CAT_BOX, ("a.jpg", "egg", 90, 20, 20, 60)] and found == {}


def test_a_brush_mask(tmp_path):
    mask = np.zeros((100, 200), bool)
    mask[30:60, 20:70] = np.random.default_rng(0).random((30, 50)) < 0.7
    value = {"format": "rle", "rle": brush(mask), "brushlabels": ["cat"]}
    annotations, found = read(tmp_path, task(result(value)))
    assert boxes_of(annotations) == [("a.jpg", "cat", 20, 30, 50, 30)] and found == {}
    assert (masks_of(annotations)[0] == mask).all()

    assert "cut short" in read(tmp_path, task(result(value | {"rle": value["rle"][:-9]})))[1]["bad_entry"]
    assert "its image has 100" in read(tmp_path, task(result(value, original_width=1)))[1]["bad_entry"]


def test_the_results_of_one_region_are_one_object(tmp_path):
    results = [
        result(BOX, "box", id="r"),
        result(BOX | {"labels": ["cat"]}, id="r"),
        result(BOX | {"choices": ["old"]}, "age", id="r"),
        result({"choices": ["indoors"]}, "scene", id="s"),
        {"type": "relation", "from_id": "r", "to_id": "r"},
    ]
    assert boxes_of(read(tmp_path, task(*results))[0]) == [CAT_BOX]
    assert boxes_of(read(tmp_path, task(*results), class_attribute="age")[0])[0][1] == "old"
    results[2] = result(BOX | {"labels": ["old"]}, "age", id="r")
    assert "data.class_attribute to one of label, age" in read(tmp_path, task(*results))[1]["bad_entry"]


def test_points_are_the_keypoints_of_the_region_above_them(tmp_path):
    nose = {"x": 15, "y": 25, "width": 0.2, "keypointlabels": ["nose"]}
    annotations, found = read(tmp_path, task(result(nose, parentID="r"), result(CAT, id="r"), result(nose)))
    assert annotations.skeleton.names == ("nose",) and list(found) == ["not_an_object"]
    assert np.allclose(annotations.objects.keypoints, [[[30, 25, 2]]])


def test_only_submitted_annotations_are_labels(tmp_path):
    annotations, found = read(
        tmp_path,
        task(image="empty.jpg"),
        task(image="predicted.jpg", annotations=[], predictions=[{"result": [result(CAT)]}]),
        task(image="skipped.jpg", annotations=[{"result": [result(CAT)], "was_cancelled": True}]),
    )
    assert [image.file_name for image in annotations.images] == ["empty.jpg"] and not len(annotations.objects)
    assert "predicted.jpg" in found["unlabelled_task"] and "skipped.jpg" in found["unlabelled_task"]


@pytest.mark.parametrize("mark", [{"updated_at": "2025-03"}, {"updated_at": "2025-01", "ground_truth": True}])
def test_of_several_annotations_the_ground_truth_or_the_latest_is_used(mark, tmp_path):
    several = [{"result": [result(CAT)]} | mark, {"result": [], "updated_at": "2025-02"}]
    annotations, found = read(tmp_path, task(annotations=several))
    assert boxes_of(annotations) == [CAT_BOX] and list(found) == ["several_annotations"]


def test_json_min(tmp_path):
    row = {"photo": "a.jpg", "id": 1, "annotator": 1, "annotation_id": 5, "updated_at": "2025-02"}
    annotations, found = read(
        tmp_path,
        row | {"box": [BOX | SIZE], "label": [BOX | SIZE | {"labels": ["cat"]}], "words": ["meow"]},
        row | {"annotation_id": 4, "updated_at": "2025-01"},
        row | {"photo": "b.jpg", "id": 2, "annotation_id": None},
    )
    assert boxes_of(annotations) == [CAT_BOX] and set(found) == {"several_annotations", "unlabelled_task"}


def test_a_file_for_each_annotation(tmp_path):
    for id, name in enumerate(["a", "b"]):
        about = {"id": id, "data": {"image": f"{name}.jpg"}}
        write_text(tmp_path / f"{id}.json", {"result": [result(CAT)], "task": about})
    annotations, found = read_files(tmp_path / "0.json", tmp_path / "1.json")
    assert boxes_of(annotations) == [CAT_BOX, ("b.jpg", *CAT_BOX[1:])] and found == {}


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("/data/upload/3/0a1b2c3d-my_cat.jpg", "my_cat.jpg"),
        ("/data/upload/3/0a1b2c3d-my_cat.jpg", "my cat.jpg"),
        ("http://host:8080/data/local-files/?d=set%2Fmy%20cat.jpg", "set/my cat.jpg"),
        ("https://host/a.jpg?signature=x.y", "https://host/a.jpg"),
    ],
)
def test_the_image_is_looked_for_under_the_name_that_the_user_has(url, name, tmp_path):
    (image,) = read(tmp_path, task(image=url))[0].images
    assert name in (image.file_name, *image.other_names)


def test_a_shape_that_is_not_read_is_an_error(tmp_path):
    _, found = read(tmp_path, task(result({"vertices": [], "vectorlabels": ["cat"]})))
    assert "vertices" in found["bad_entry"]
