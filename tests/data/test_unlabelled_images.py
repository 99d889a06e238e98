"""Images that nobody has labelled yet are neither trained nor scored as background."""

import json

import pytest

import detkit
from detkit.api.check import inspect
from detkit.errors import DataError
from tests.helpers import findings, write_image


def yolo(root, labelled, without_file, empty=0, split="train"):
    (root / "labels" / split).mkdir(parents=True)
    for number in range(labelled + empty + without_file):
        write_image(root / f"images/{split}/{split}{number}.png", (number, len(split)), (16, 16))
        if number < labelled + empty:
            row = "0 0.5 0.5 0.5 0.5\n" if number < labelled else ""
            (root / f"labels/{split}/{split}{number}.txt").write_text(row)
    (root / "classes.txt").write_text("blob\n")
    return root


def coco(root, has_object, file="train.json"):
    """One image for each character: a digit is the category of its object, and a dot means none."""
    root.mkdir(exist_ok=True)
    images = [{"id": id, "file_name": f"{id}.png", "width": 16, "height": 16} for id in range(len(has_object))]
    for image in images:
        write_image(root / "images" / image["file_name"], (image["id"], *root.name.encode()), (16, 16))
    objects = [
        {"id": id + 1, "image_id": id, "category_id": int(category), "bbox": [4, 4, 8, 8]}
        for id, category in enumerate(has_object)
        if category != "."
    ]
    categories = [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}]
    (root / file).write_text(json.dumps({"images": images, "annotations": objects, "categories": categories}))
    return root


def image_counts(path, *overrides):
    summary = detkit.check(path, overrides=overrides)
    assert not [finding for finding in summary["findings"] if finding["level"] == "error"]
    return {split: counts["images"] for split, counts in summary["splits"].items()}


@pytest.mark.parametrize("has_yaml", [False, True])
def test_many_yolo_images_without_a_file_are_left_out_of_each_split(has_yaml, tmp_path):
    yolo(yolo(tmp_path, 4, 16, empty=1), 2, 8, split="val")
    if has_yaml:
        (tmp_path / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [blob]")
    assert image_counts(tmp_path) == {"train": 5, "val": 2}
    assert {code: found["level"] for code, found in findings(tmp_path).items()} == {"unlabelled_image": "repaired"}
    assert image_counts(tmp_path, "data.images_without_labels=background") == {"train": 21, "val": 10}


def test_a_few_without_a_file_and_any_number_of_empty_files_are_background(tmp_path):
    yolo(tmp_path, 3, 4, empty=13)
    assert image_counts(tmp_path) == {"train": 20}
    assert findings(tmp_path)["image_without_labels"]["count"] == 4
    assert image_counts(tmp_path, "data.images_without_labels=skip") == {"train": 16}


@pytest.mark.parametrize("has_object", ["1..1.......1...", "111111......"])
def test_an_unfinished_coco_file_is_refused_with_the_choice(has_object, tmp_path):
    coco(tmp_path, has_object)
    assert findings(tmp_path)["mostly_unlabelled"]["level"] == "error"
    assert image_counts(tmp_path, "data.images_without_labels=skip") == {"train": has_object.count("1")}
    assert image_counts(tmp_path, "data.images_without_labels=background") == {"train": len(has_object)}


def test_an_unfinished_cvat_job_is_refused(tmp_path):
    box = '<box label="cat" xtl="2" ytl="2" xbr="9" ybr="9"/>'
    images = [f'<image id="{n}" name="{n}.png" width="16" height="16">{box * (n < 2)}</image>' for n in range(10)]
    (tmp_path / "annotations.xml").write_text(f"<annotations><version>1.1</version>{''.join(images)}</annotations>")
    assert "mostly_unlabelled" in findings(tmp_path, labels_only=True)


def test_negatives_are_not_taken_for_unfinished_work(tmp_path):
    assert image_counts(coco(tmp_path / "half", "1.1..1.1..1")) == {"train": 11}
    assert image_counts(coco(tmp_path / "rare", "1222222222"), "data.keep_classes=[cat]") == {"train": 10}

    detkit.convert(yolo(tmp_path / "stated", 2, 0, empty=10), tmp_path / "converted")
    assert image_counts(tmp_path / "converted") == {"train": 12}


def test_results_for_left_out_images_are_not_scored(tmp_path):
    labels = coco(tmp_path, "11........", "val.json") / "val.json"
    rows = [{"image_id": id, "category_id": 1, "bbox": [4, 4, 8, 8], "score": 0.5 + id / 20} for id in range(10)]
    results = tmp_path / "found.json"
    results.write_text(json.dumps(rows))

    with pytest.raises(DataError, match="images_without_labels"):
        detkit.evaluate(data=labels, detections=results)
    metrics = detkit.evaluate(data=labels, detections=results, overrides=["data.images_without_labels=skip"])
    assert metrics["bbox"]["AP"] == pytest.approx(100)


@pytest.mark.parametrize(("other", "is_labelled"), [("22222222", False), ("11111112", True)])
def test_a_listed_class_that_cannot_be_absent_by_chance_is_not_background(other, is_labelled, tmp_path):
    datasets = [coco(tmp_path / "cats", "11111111"), coco(tmp_path / "other", other)]
    assert inspect(datasets).repaired["train"].images[0].is_labelled_for("dog") == is_labelled
    stated = inspect(datasets, overrides=["data.labelled_classes=listed"])
    assert stated.repaired["train"].images[0].is_labelled_for("dog")
