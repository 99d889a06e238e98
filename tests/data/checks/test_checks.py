import json

import cv2
import numpy as np
import pytest
from PIL import Image

import detkit
from detkit.api.check import inspect
from detkit.config.model import InputConfig
from detkit.data.images.decoding import read_image
from tests.helpers import SHARED, coco, findings, needs_shared, write_dataset, write_image


def test_a_clean_dataset(tmp_path):
    summary = detkit.check(write_dataset(tmp_path))
    assert summary.items() >= {"images": 2, "objects": 3, "classes": {"cat": 2, "dog": 1}, "findings": []}.items()


@pytest.mark.parametrize(
    ("change", "code", "level"),
    [
        ({"bbox": [4, 6, None, 30]}, "bad_box", "error"),
        ({"bbox": [4, 6, float("nan"), 30]}, "bad_box", "error"),
        ({"bbox": [4, 6, 20]}, "bad_box", "error"),
        ({"bbox": [24, 6, -20, 30]}, "bad_box", "error"),
        ({"bbox": None, "segmentation": []}, "bad_box", "error"),
        ({"bbox": [64, 6, 20, 30]}, "box_outside_image", "error"),
        ({"bbox": [0.1, 0.1, 0.3, 0.6]}, "normalised_boxes", "error"),
        ({"category_id": 47}, "unknown_category", "error"),
        ({"category_id": None}, "no_class", "error"),
        ({"iscrowd": "maybe"}, "bad_entry", "error"),
        ({"image_id": 888}, "unknown_image", "error"),
        ({"segmentation": [[4, 6, 24, 6, 24, 36, 4]]}, "bad_mask", "error"),
        ({"segmentation": [[4, 6, 24, 6, 24, None]]}, "bad_mask", "error"),
        ({"segmentation": "abc"}, "bad_mask", "error"),
        ({"segmentation": {"size": [48, 64], "counts": [10, 5]}}, "bad_mask", "error"),
        ({"segmentation": {"size": [48, 64], "counts": [3080, -8]}}, "bad_mask", "error"),
        ({"segmentation": {"size": [64, 48], "counts": [300, 900, 1872]}}, "bad_mask", "error"),
        ({"segmentation": {"size": [48, 64], "counts": "!!"}}, "bad_mask", "error"),
        ({"bbox": [-3, 6, 27, 30]}, "box_overhang", "repaired"),
        ({"bbox": [4, 6, 0, 30]}, "empty_box", "repaired"),
        ({"segmentation": [[1, 1, 2, 2], [4, 6, 24, 6, 24, 36]]}, "degenerate_polygon", "repaired"),
        ({"segmentation": [[1, 1, 2, 2, 3, 3], [4, 6, 24, 6, 24, 36]]}, "degenerate_polygon", "repaired"),
        ({"ignore": 1}, "ignore_flag", "repaired"),
        ({"segmentation": []}, "missing_masks", "warning"),
        ({"segmentation": [[40, 6, 60, 6, 60, 36]]}, "mask_box_mismatch", "warning"),
    ],
)
def test_a_fault_in_one_object_is_found_and_named(tmp_path, change, code, level):
    document = coco()
    document["annotations"][0] |= change
    finding = findings(write_dataset(tmp_path, document))[code]
    assert (finding["level"], finding["count"]) == (level, 1)
    assert "annotation 101" in finding["examples"][0] and "train.json" in finding["examples"][0]


def test_a_box_outside_its_image_is_shown_with_its_format_and_the_images_size(tmp_path):
    document = coco()
    document["annotations"][0]["bbox"] = [64, 6, 20, 30]
    [example] = findings(write_dataset(tmp_path, document))["box_outside_image"]["examples"]
    assert example.endswith("[x, y, width, height] in pixels, it is [64.0, 6.0, 20.0, 30.0]; the image is 64 x 48")


@pytest.mark.parametrize(
    "change",
    [
        {"bbox": ["4", "6", "20.0", "30"], "image_id": "1", "category_id": 3.0, "iscrowd": "0", "area": "600"},
        {"bbox": [], "id": None, "area": None, "iscrowd": None},
        {"segmentation": [4, 6, 24, 6, 24, 36, 4, 36]},
        {"segmentation": [[4, 6], [24, 6], [24, 36], [4, 36]]},
        {"segmentation": [[[4, 6], [24, 6], [24, 36], [4, 36]]]},
        {"bbox": None, "segmentation": {"size": [48, 64], "counts": [198, *[30, 18] * 19, 30, 1932]}},
    ],
)
def test_other_spellings_mean_the_same(tmp_path, change):
    document = coco()
    document["annotations"][0] |= change
    inspection = inspect(write_dataset(tmp_path, document))
    entry = next(inspection.repaired["train"].entries())[1]
    assert list(inspection.findings) == []
    assert (entry.box, entry.category, entry.area, entry.crowd) == ((4, 6, 20, 30), 3, 600, False)
    assert entry.mask.rasterise((48, 64), (48, 64)).pixels.sum() == 600


@pytest.mark.parametrize("with_masks", [True, False])
@pytest.mark.parametrize(
    ("write", "name"),
    [(lambda x, y, w, h: [x, y, x + w, y + h], "x1"), (lambda x, y, w, h: [x + w / 2, y + h / 2, w, h], "centre")],
)
def test_another_box_convention_is_an_error(tmp_path, write, name, with_masks):
    document = coco()
    document["annotations"] += [row | {"id": -row["id"], "category_id": 17} for row in document["annotations"]]
    for row in document["annotations"]:
        row |= {"bbox": write(*row["bbox"])} | ({} if with_masks else {"segmentation": []})
    assert name in findings(write_dataset(tmp_path, document))["box_convention"]["examples"][0]


def test_scoring_keeps_the_files_own_objects_and_training_gets_them_repaired(tmp_path):
    document = coco()
    document["annotations"][0]["bbox"] = [-3, 6, 27, 30]
    document["annotations"].append(document["annotations"][1] | {"id": 104})
    before = (write_dataset(tmp_path, document) / "train.json").read_bytes()
    inspection = inspect(tmp_path)
    assert [entry.box[0] for _, entry in inspection.written["train"].entries()] == [-3, 34, 30, 34]
    assert [entry.box[0] for _, entry in inspection.repaired["train"].entries()] == [0, 34, 30]
    assert (tmp_path / "train.json").read_bytes() == before


@pytest.mark.parametrize(
    ("rules", "classes"),
    [
        (["data.drop_classes=[47, dog]"], {"cat": 1}),
        (["data.rename_classes={47: fox, dog: cat}"], {"cat": 2, "fox": 1}),
        (["data.keep_classes=[dog]"], {"dog": 1}),
        (["data.keep_classes=[pet]", "data.rename_classes={cat: pet, 17: pet}"], {"pet": 2}),
    ],
)
def test_the_config_can_drop_or_rename_classes_listed_or_not(tmp_path, rules, classes):
    document = coco()
    document["annotations"][0]["category_id"] = 47
    inspection = inspect(write_dataset(tmp_path, document), overrides=rules)
    assert not inspection.findings.errors() and inspection.summary()["classes"] == classes


def test_a_rule_for_a_misspelt_class_is_refused(tmp_path):
    inspection = inspect(write_dataset(tmp_path), overrides=["data.drop_classes=[dogs]"])
    with pytest.raises(detkit.DetkitError, match="did you mean 'dog'"):
        inspection.accept()


@pytest.mark.parametrize("names", [("left_glove", "right_glove"), ("TurnLeft", "TurnRight"), ("eye L", "eye R")])
def test_left_and_right_classes(tmp_path, names):
    document = coco()
    for category, name in zip(document["categories"], names, strict=True):
        category["name"] = name
    assert list(findings(write_dataset(tmp_path, document))) == ["left_right_classes"]


def test_leakage_is_found_by_content_not_by_name(tmp_path):
    write_dataset(tmp_path / "train")
    write_dataset(tmp_path / "val", file="val.json", seed=1)  # its 1.jpg is the other's 2.jpg
    assert findings(tmp_path)["image_in_two_splits"]["count"] == 1


@pytest.mark.parametrize(
    ("harm", "code"),
    [
        (lambda path: path.unlink(), "missing_image"),
        (lambda path: path.write_bytes(b""), "unreadable_image"),
        (lambda path: path.write_bytes(path.read_bytes()[:-500]), "unreadable_image"),
        (lambda path: write_image(path, size=(64, 48)), "image_size_differs"),
    ],
)
def test_bad_image_files(tmp_path, harm, code):
    harm(write_dataset(tmp_path) / "images/2.jpg")
    assert "2.jpg" in findings(tmp_path)[code]["examples"][0]
    assert findings(tmp_path, labels_only=True) == {}


def test_exif_turns_an_image_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    stored = np.zeros((64, 48, 3), np.uint8)
    stored[:16] = 255
    Image.fromarray(stored).save(write_dataset(tmp_path) / "images/2.jpg", exif=exif)
    assert list(findings(tmp_path)) == ["exif_rotation"]
    assert read_image(tmp_path / "images/2.jpg", InputConfig())[:, 50:].min() > 200


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("shape", [(48, 64), (48, 64, 3)])
def test_sixteen_bits_are_scaled_not_cut(tmp_path, shape, suffix):
    document, path = coco(), tmp_path / f"deep{suffix}"
    document["images"][0]["file_name"] = path.name
    cv2.imwrite(str(path), np.full(shape, 2048, np.uint16))
    assert "white_level=4095" in findings(write_dataset(tmp_path, document))["pixel_levels"]["examples"][0]
    assert (read_image(path, InputConfig()) == 8).all() and (
        read_image(path, InputConfig(white_level=4095)) == 128
    ).all()


@pytest.mark.parametrize("text", ["", "{", "[]", "3", '{"images": 3}', '{"images": [3], "annotations": [[]]}'])
def test_a_file_that_is_no_dataset_is_a_finding(tmp_path, text):
    (tmp_path / "train.json").write_text(text)
    first = detkit.check(tmp_path)["findings"][0]
    assert first["level"] == "error" and "train.json" in first["examples"][0]


@needs_shared
@pytest.mark.parametrize(
    "case", sorted(path.parent for path in SHARED.glob("cases/*/expected.json")), ids=lambda p: p.name
)
def test_shared_cases(case):
    expected = json.loads((case / "expected.json").read_text())
    inspection = inspect(case)
    summary = inspection.summary()
    levels = {finding["level"] for finding in summary["findings"]}
    assert ("error" in levels) == (expected["outcome"] == "error")
    is_repaired = case.name in ("crowded_image", "left_right_classes", "same_image_in_val")  # they ask for a warning
    assert ("repaired" if is_repaired else expected["outcome"]) in levels | {"clean"}
    assert all(text in json.dumps(summary["findings"]).replace(str(case), "") for text in expected["mentions"])
    if "objects" in expected:
        train = inspection.repaired["train"]
        assert summary["objects"] == expected["objects"]
        assert {name: count for name, count in summary["classes"].items() if count} == expected["classes"]
        assert sorted([train.categories[e.category], *e.box] for _, e in train.entries()) == expected["boxes"]


@pytest.mark.parametrize(
    ("change", "code"),
    [({"iscrowd": 1}, "many_crowds"), ({"segmentation": [[50, 40, 60, 40, 60, 46]]}, "mostly_mismatched")],
)
def test_a_fault_in_most_objects_is_refused_until_it_is_accepted(change, code, tmp_path):
    document = coco()
    first = document["annotations"][0]
    document["annotations"] += [first | change | {"id": x, "bbox": [x, 6, 20, 30]} for x in range(4)]
    write_dataset(tmp_path, document)
    assert findings(tmp_path)[code]["level"] == "error"
    assert findings(tmp_path, overrides=[f"data.accept=[{code}]"])[code]["level"] == "warning"


def test_two_numberings_of_the_same_classes_are_refused_until_one_is_chosen(tmp_path):
    write_image(tmp_path / "images/train/a.png")
    labels = tmp_path / "labels/train"
    labels.mkdir(parents=True)
    (labels / "a.txt").write_text("0 0.5 0.5 0.5 0.5")
    (labels / "classes.txt").write_text("dog\ncat")
    (tmp_path / "data.yaml").write_text("train: images/train\nnames: [cat, dog]")
    assert findings(tmp_path)["class_order_differs"]["level"] == "error"

    chosen = detkit.check(tmp_path, overrides=[f"data.names={labels / 'classes.txt'}"])
    assert chosen["classes"] == {"dog": 1, "cat": 0}
    assert all(finding["level"] != "error" for finding in chosen["findings"])
    (labels / "classes.txt").write_text("kitten\npuppy")
    assert findings(tmp_path)["class_names_differ"]["level"] == "warning"
