import json

import pytest
from pycocotools.coco import COCO

import detkit
from detkit.api.check import inspect
from detkit.cli.main import main
from tests.data import writers
from tests.data.writers import EXPECTED, WRITERS, objects_of, write
from tests.helpers import SHARED, coco, findings, needs_shared, write_dataset


@pytest.mark.parametrize("writer", WRITERS, ids=lambda writer: writer.__name__)
def test_any_format_becomes_clean_coco_with_its_images(writer, tmp_path):
    for seed, split in enumerate(["train", "val"]):
        write(writer, tmp_path / "set", split, seed)
    assert main(["convert", str(tmp_path / "set"), "--out", str(tmp_path / "out")]) == 0
    assert findings(tmp_path / "out") == {}
    for split in ("train", "val"):
        assert objects_of(inspect(tmp_path / "out").repaired[split]) == EXPECTED
        theirs = COCO(tmp_path / f"out/{split}.json")
        assert all((tmp_path / "out/images" / image["file_name"]).is_file() for image in theirs.imgs.values())
        assert all(theirs.annToMask(row).sum() == row["area"] for row in theirs.anns.values() if row["segmentation"])


def test_repairs_are_written_crowds_kept_and_classes_share_their_ids(tmp_path):
    train, val = coco(), coco()
    train["annotations"][0] |= {"bbox": [-3, 6, 27, 30], "id": 102}
    train["annotations"][1]["iscrowd"] = 1
    val["categories"] = [{"id": 3, "name": "dog"}, {"id": 17, "name": "fox"}]
    write_dataset(tmp_path / "set", train)
    write_dataset(tmp_path / "set", val, "val.json")
    train, val = (
        json.loads(path.read_text()) for path in detkit.convert(tmp_path / "set", tmp_path / "out", labels_only=True)
    )
    assert [(row["id"], row["bbox"][0], row["iscrowd"]) for row in train["annotations"]] == [
        (1, 0, 0),
        (2, 34, 1),
        (3, 30, 0),
    ]
    assert train["categories"] == val["categories"] and [row["category_id"] for row in val["annotations"]] == [
        17,
        18,
        17,
    ]
    assert not (tmp_path / "out/images").exists()


def test_errors_and_a_used_folder_are_refused_and_nothing_is_written(tmp_path):
    folder = write(writers.yolo, tmp_path / "set")
    with pytest.raises(detkit.DetkitError, match="overwrite"):
        detkit.convert(folder, folder)
    (folder / "images/a.jpg").unlink()
    for labels_only, message in ((False, "missing_image"), (True, "size is not known")):
        with pytest.raises(detkit.DetkitError, match=message):
            detkit.convert(folder, tmp_path / "out", labels_only=labels_only)
    assert not (tmp_path / "out").exists()


def test_a_file_name_cannot_lead_out_of_the_output_folder(tmp_path):
    document = coco()
    document["images"][0]["file_name"], document["images"][1]["file_name"] = "../../up/1.jpg", "../1.jpg"
    for folder in ("up", "a"):
        write_dataset(tmp_path / folder, file="unused.txt", images=".", seed=len(folder))
    write_dataset(tmp_path / "a/set", document)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.*")}
    detkit.convert(tmp_path / "a/set", tmp_path / "a/out")
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.*") if "out" not in path.parts} == before
    assert findings(tmp_path / "a/out") == {}


@needs_shared
@pytest.mark.parametrize("case", sorted(SHARED.glob("cases/*/expected.json")), ids=lambda path: path.parent.name)
def test_the_shared_cases_convert_as_expected(case, tmp_path):
    expected = json.loads(case.read_text())
    assert main(["convert", str(case.parent), "--out", str(tmp_path)]) == (expected["outcome"] == "error")
    if "boxes" in expected:
        document = json.loads((tmp_path / "train.json").read_text())
        names = {row["id"]: row["name"] for row in document["categories"]}
        assert sorted([names[row["category_id"]], *row["bbox"]] for row in document["annotations"]) == expected["boxes"]
        left = {code for code, finding in findings(tmp_path).items() if finding["level"] != "warning"}
        assert left <= {"crowded_image", "left_right_classes", "image_in_two_splits"}  # they change only a run
