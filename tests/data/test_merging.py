"""One class under two spellings, and one image under two ids, become one in training and in scoring."""

import json
import shutil

import pytest
from PIL import Image

import detkit
from detkit.api.check import inspect
from detkit.data.merge import spelt_as
from detkit.structures.category import Category, match_names
from tests.helpers import coco, findings, write_dataset

SAME = [
    ("Circle", "circle"),
    ("traffic light", "Traffic_Light"),
    ("TrafficLight", "traffic-light"),
    ("cat", " cat."),
    ("T-shirt", "t-shirt"),
    ("Type A", "type a"),
    ("class 1", "Class_1"),
    ("St. Bernard", "st bernard"),
    ("CD4+", "cd4+"),
]
DIFFERENT = [
    ("A", "a"),
    ("Ж", "ж"),
    ("letter_A", "letter_a"),
    ("C", "C+"),
    ("C+", "C++"),
    ("C", "C#"),
    ("A+", "A-"),
    ("A", "A-"),
    ("1.5", "15"),
    ("1-5", "15"),
    ("1 5", "15"),
    ("-1", "1"),
    ("level -1", "level 1"),
    ("CD4- cell", "CD4 cell"),
    (".", ","),
    ("-", "_"),
]


def named(first, second):
    return coco() | {"categories": [{"id": 3, "name": first}, {"id": 17, "name": second}]}


def classes_of(path, *overrides):
    return detkit.check(path, overrides=overrides)["classes"]


def average_precision(labels, rows):
    results = labels.with_name("results.json")
    results.write_text(json.dumps([row | {"score": 0.9} for row in rows]))
    return detkit.evaluate(data=labels, detections=results)["bbox"]["AP"]


@pytest.mark.parametrize(("first", "second"), SAME + DIFFERENT)
def test_which_names_are_one_class(first, second):
    assert match_names([first], [second]) == ({0: 0} if (first, second) in SAME else {})


def test_spellings_are_merged_across_splits_and_datasets(tmp_path):
    write_dataset(tmp_path / "one", named("circle", "A"))
    write_dataset(tmp_path / "one", named("CIRCLE", "A"), "val.json")
    write_dataset(tmp_path / "two", named("Circle", "a"), seed=10)
    train = inspect([tmp_path / "one", tmp_path / "two"]).repaired["train"]
    assert train.class_counts() == {"circle": 4, "A": 1, "a": 1}
    assert all(image.is_labelled_for("circle") for image in train.images)
    assert inspect(tmp_path / "one").written["val"].class_counts() == {"circle": 2, "A": 1}


def test_what_the_user_states_about_spellings_wins(tmp_path):
    write_dataset(tmp_path, named("circle", "Circle"))
    assert classes_of(tmp_path) == classes_of(tmp_path, "data.keep_classes=[circle]") == {"circle": 3}
    assert classes_of(tmp_path, "data.rename_classes.circle=Circle") == {"Circle": 3}
    assert classes_of(tmp_path, "data.rename_classes.Circle=disc") == {"circle": 2, "disc": 1}
    for apart in ("data.rename_classes.Circle=Circle", "data.merge_similar_classes=false"):
        assert classes_of(tmp_path, apart) == {"circle": 2, "Circle": 1}


def test_a_category_without_objects_gives_the_class_neither_its_name_nor_its_id(tmp_path):
    document = coco()
    document["categories"].insert(0, {"id": 0, "name": "Cat"})
    assert inspect(write_dataset(tmp_path, document)).repaired["train"].classes()[0] == Category(3, "cat")


@pytest.mark.parametrize("key", [{}, {"category_id": 3}, {"category_id": 17}, {"category": "CIRCLE"}])
def test_results_may_use_any_id_or_spelling_of_a_merged_class(key, tmp_path):
    labels = write_dataset(tmp_path, named("circle", "Circle")) / "train.json"
    assert average_precision(labels, [row | key for row in coco()["annotations"]]) == pytest.approx(100)


def test_labels_are_scored_in_the_models_spelling(tmp_path):
    truth = inspect(write_dataset(tmp_path, named("Circle", "A"))).written["train"]
    assert spelt_as(truth, [Category(1, "circle"), Category(2, "a")]).class_counts() == {"circle": 2, "A": 1}


def listed_twice(root, name):
    """Image 1 again as image 9, with one of its objects redrawn and a new one. Returns the file and the objects."""
    document = coco()
    new = {"id": 1, "image_id": 9, "category_id": 3, "bbox": [30, 2, 10, 10]}
    redrawn = {"id": 2, "image_id": 9, "category_id": 3, "bbox": [5, 7, 20, 29]}
    document["images"].insert(0, document["images"][0] | {"id": 9, "file_name": name})
    document["annotations"] += [new, redrawn]
    write_dataset(root, document)
    shutil.copy(root / "images/1.jpg", root / "images/copy.jpg")
    return root / "train.json", [{key: row[key] for key in new} for row in [*coco()["annotations"], new]]


@pytest.mark.parametrize("name", ["1.jpg", "copy.jpg"])
def test_an_image_under_two_ids_has_the_objects_of_both_once(name, tmp_path):
    labels, objects = listed_twice(tmp_path, name)
    inspection = inspect(labels)
    for split in (inspection.written["train"], inspection.repaired["train"]):
        assert [image.id for image in split.images] == [9, 2]
        assert split.objects.image.tolist() == [0, 0, 1, 0]
        assert split.objects.boxes.tolist() == [row["bbox"] for row in objects]  # the one with a mask stays
    assert findings(labels)["image_listed_twice"]["level"] == "repaired"
    assert detkit.check(labels, overrides=["data.merge_repeated_images=false"])["images"] == 3


@pytest.mark.parametrize("ids", [[1], [9], [1, 9]])
def test_results_may_use_either_id_of_an_image_or_both(ids, tmp_path):
    labels, objects = listed_twice(tmp_path, "1.jpg")
    rows = [row | {"image_id": id} for row in objects for id in ([2] if row["image_id"] == 2 else ids)]
    assert average_precision(labels, rows) == pytest.approx(100)

    files = {1: "1.jpg", 2: "2.jpg", 9: "1.jpg"}
    names = {3: "cat", 17: "dog"}
    rows = [row | {"file_name": files[row["image_id"]], "category": names[row["category_id"]]} for row in rows]
    assert average_precision(labels, rows) == pytest.approx(100)


def test_an_image_in_two_datasets_is_labelled_for_the_classes_of_both(tmp_path):
    datasets = [write_dataset(tmp_path / "one"), write_dataset(tmp_path / "two", named("cat", "bird"))]
    train = inspect(datasets).repaired["train"]
    assert train.class_counts() == {"cat": 2, "dog": 1, "bird": 1}
    assert [image.labelled for image in train.images] == [{"cat", "dog", "bird"}] * 2


def test_objects_that_cross_stay_two(tmp_path):
    document = coco()
    document["images"].append(document["images"][0] | {"id": 9})
    diagonals = {1: [0, 0, 4, 0, 40, 40, 36, 40], 9: [40, 0, 36, 0, 0, 40, 4, 40]}
    document["annotations"] = [
        {"id": id, "image_id": id, "category_id": 3, "bbox": [0, 0, 40, 40], "segmentation": [polygon]}
        for id, polygon in diagonals.items()
    ]
    summary = detkit.check(write_dataset(tmp_path, document))
    assert (summary["images"], summary["objects"]) == (2, 2)


def test_blank_placeholders_stay_apart(tmp_path):
    for file in (write_dataset(tmp_path) / "images").iterdir():
        Image.new("RGB", (64, 48), "gray").save(file)
    assert detkit.check(tmp_path)["images"] == 2
