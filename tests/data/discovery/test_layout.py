import pytest

import detkit
from detkit.api.check import inspect
from detkit.config.resolver import load_config
from detkit.data.discovery.sources import validation_labels
from detkit.data.findings import Findings
from tests.helpers import coco, write_dataset, write_image


def validation_file(folder):
    return validation_labels([str(folder)], load_config("quickstart"), Findings())[0].path


@pytest.mark.parametrize(
    ("file", "images"),
    [
        ("{split}.json", "images/{split}"),
        ("{split}.json", "{split}/images"),
        ("annotations/instances_{split}2017.json", "{split}2017"),
        ("annotations/instances_{split}.json", "images/{split}"),
        ("{split}/_annotations.coco.json", "{split}"),
        ("{split}/labels.json", "{split}/data"),
        ("{split}/annotations/instances_default.json", "{split}/images/default"),
    ],
)
def test_each_split_finds_its_own_images_although_the_names_repeat(tmp_path, file, images):
    for seed, split in enumerate(["train", "valid"]):
        write_dataset(tmp_path, None, file.format(split=split), images.format(split=split), 10 * seed)
    inspection = inspect(tmp_path)
    assert list(inspection.findings) == []
    assert inspection.written["train"].images[0].path == tmp_path / images.format(split="train") / "1.jpg"
    assert inspection.written["val"].images[0].path == tmp_path / images.format(split="valid") / "1.jpg"


@pytest.mark.parametrize(
    ("listed", "on_disk"),
    [
        ("C:\\Users\\me\\images\\a.jpg", "images/a.jpg"),
        ("/gone/day1/a.jpg", "images/day1/a.jpg"),
        ("a.jpg", "images/A.JPG"),
        ("caf\u00e9.jpg", "images/cafe\u0301.jpg"),
        ("a%20b.jpg", "a b.jpg"),
    ],
)
def test_paths_from_other_machines(tmp_path, listed, on_disk):
    document = coco()
    document["images"][0]["file_name"] = listed
    write_image(tmp_path / on_disk)
    assert inspect(write_dataset(tmp_path, document)).written["train"].images[0].path == tmp_path / on_disk


def test_two_names_never_share_one_file(tmp_path):
    document = coco()
    document["images"][0]["file_name"], document["images"][1]["file_name"] = "day1/1.jpg", "day2/1.jpg"
    assert detkit.check(write_dataset(tmp_path, document))["findings"][0]["code"] == "ambiguous_image"


def test_other_files_beside_the_annotations_are_passed_over(tmp_path):
    write_dataset(tmp_path, file="result.json")
    (tmp_path / "notes.json").write_text("{}")
    assert validation_file(tmp_path).name == "result.json"
    for name in ("val.json", "person_keypoints_val.json"):
        write_dataset(tmp_path, file=name)
    assert validation_file(tmp_path).name == "val.json"


def test_two_candidates_for_a_split_are_refused(tmp_path):
    for name in ("val_a.json", "val_b.json"):
        write_dataset(tmp_path, file=name)
    with pytest.raises(detkit.DetkitError, match=r"val_a\.json, val_b\.json"):
        validation_file(tmp_path)
