import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

import detkit
from detkit.cli.main import main
from detkit.results import DOUBTFUL_SCORE, expected_mistakes
from tests.helpers import liven


def predict(checkpoint, *arguments):
    return main(["predict", "--checkpoint", str(checkpoint), "--out", "out", *map(str, arguments)])


def read(name):
    return json.loads(Path("out", name).read_text())


@pytest.fixture
def photos(shapes):
    Path("photos/deep").mkdir(parents=True)
    for number, name in enumerate(["a.png", "deep/a.png", "=1+1;b.png"], 1):
        shutil.copy(shapes / f"images/train_000{number}.png", f"photos/{name}")
    Image.open(shapes / "images/val_0001.png").save("photos/c.jpg")
    Image.new("RGB", (160, 128), "gray").save("photos/blank.png")
    return Path("photos")


def test_the_dataset_is_whole_and_its_polygons_are_the_masks(run, photos):
    assert predict(run.checkpoint, photos, "--coco", "--csv") == 0
    dataset, results = COCO("out/dataset.json"), read("predictions.json")
    assert len(dataset.imgs) == 5 > len(dataset.imgToAnns) and len(dataset.anns) == len(results) > 0
    for label, result in zip(dataset.anns.values(), results, strict=True):
        assert dataset.imgs[label["image_id"]]["file_name"] == result["file_name"]
        assert dataset.cats[label["category_id"]]["name"] == result["category"]
        assert coco_mask.iou([dataset.annToRLE(label)], [result["segmentation"]], [0]) >= 0.97

    scores = detkit.evaluate(data="out/dataset.json", detections="out/predictions.json")
    assert (scores["bbox"]["AP"], scores["segm"]["AP"]) == pytest.approx((100, 100))

    for path in ("out", "out/dataset.json"):
        summary = detkit.check(path)
        assert (summary["images"], summary["objects"]) == (5, len(results))
        assert [finding for finding in summary["findings"] if finding["level"] != "warning"] == []
        assert "out/" not in str(summary["findings"]).replace("out/dataset.json", "")

    ranking = read("ranking.json")
    mistakes = [row["expected_mistakes"] for row in ranking]
    assert len(ranking) == 5 and mistakes == sorted(mistakes, reverse=True)
    detector = detkit.load(run.checkpoint)
    for row in ranking:
        scores = detector(photos / row["file_name"], min(DOUBTFUL_SCORE, detector.threshold)).scores
        assert row["expected_mistakes"] == pytest.approx(expected_mistakes(scores, detector.threshold), abs=1e-3)

    assert predict(run.checkpoint, photos) == 0
    assert [row["bbox"] for row in read("predictions.json")] == [row["bbox"] for row in results]
    assert Path("out/images/deep/a.png").is_file() and not Path("out/predictions.csv").exists()


def test_corrected_labels_and_the_users_images_are_never_replaced(run, photos, capsys):
    shutil.copytree(photos, "out/images")
    assert predict(run.checkpoint, photos, "--coco") == 1
    assert predict(run.checkpoint, "out/images", "--coco") == predict(run.checkpoint, "out/images", "--coco") == 0
    assert len(read("dataset.json")["images"]) == 5

    Path("out/dataset.json").write_text("corrected")
    assert predict(run.checkpoint, "out/images", "--coco") == 1
    assert "changed after detkit wrote it" in capsys.readouterr().err


def test_boxes_and_keypoints_as_labels_and_as_a_table(photos):
    settings = ["model.mask_head=null", "model.keypoint_head.names=[tip,-top]", "model.box_head.max_detections=2"]
    model = liven(detkit.build_model("quickstart", ["@cat", " =dog", "кот"], settings))
    assert predict(detkit.save(model, "mine.safetensors", threshold=0), photos, "--coco", "--csv") == 0

    dataset, results = read("dataset.json"), read("predictions.json")
    assert all(row["keypoints"] == ["tip", "-top"] and row["skeleton"] == [] for row in dataset["categories"])
    for label, result in zip(dataset["annotations"], results, strict=True):
        assert label["bbox"] == pytest.approx(result["bbox"], abs=0.02) and label["segmentation"] == []
        assert all(type(flag) is int for flag in label["keypoints"][2::3])

    with Path("out/predictions.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header[:4] == ["file_name", "class", "score", "x0"] and "'-top_confidence" in header
    assert len(rows) == len(results) == 10 and rows[0][0] == "'=1+1;b.png"
    assert {row[1] for row in rows} <= {"'@cat", "' =dog", "кот"}
    assert [float(row[2]) for row in rows] == pytest.approx([row["score"] for row in results], abs=1e-4)


def test_scores_near_the_threshold_teach_the_most():
    assert expected_mistakes(np.array([0.8, 0.8]), 0.8) == 1
    assert expected_mistakes(np.array([0.2, 0.95, 1.0]), 0.8) == pytest.approx(0.125 + 0.125)
    assert expected_mistakes(np.array([]), 0.8) == 0
