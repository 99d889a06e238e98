import json

import pytest

import detkit
from detkit.cli.main import main
from tests.helpers import coco, liven, write_dataset


@pytest.fixture
def score(tmp_path):
    def score(rows, document=None, overrides=()):
        (tmp_path / "val.json").write_text(json.dumps(document or coco()))
        (tmp_path / "found.json").write_text(json.dumps(rows))
        return detkit.evaluate(detections=tmp_path / "found.json", data=tmp_path / "val.json", overrides=overrides)

    return lambda *arguments, **options: score(*arguments, **options)["bbox"]["AP"]


def predicted(name="{}.jpg"):
    """Perfect rows for `coco()` as `predict` writes them, with the ids of the wrong image and class."""
    return [
        {
            "image_id": 3 - row["image_id"],
            "file_name": name.format(row["image_id"]),
            "category_id": 20 - row["category_id"],
            "category": {3: "cat", 17: "dog"}[row["category_id"]],
            "bbox": row["bbox"],
            "score": 0.1,
        }
        for row in coco()["annotations"]
    ]


def named(*names):
    document = coco()
    for image, name in zip(document["images"], names, strict=True):
        image["file_name"] = name
    return document


def without(rows, *keys):
    return [{key: row[key] for key in row if key not in keys} for row in rows]


@pytest.mark.parametrize(
    ("in_labels", "in_rows"),
    [
        ("{}.jpg", "{}.jpg"),
        ("{}.jpg", "val/{}.jpg"),
        ("images/val/{}.jpg", "{}.jpg"),
        ("C:\\Data\\{}.JPG", "photos/{}.jpg"),
        ("cam{}/a.jpg", "all/cam{}/a.jpg"),
    ],
)
def test_the_rows_of_predict_meet_by_name(score, in_labels, in_rows, caplog):
    assert score(predicted(in_rows), named(in_labels.format(1), in_labels.format(2))) == pytest.approx(100)
    assert "detection" not in caplog.text


def test_names_need_no_ids(score):
    assert score(without(predicted(), "image_id", "category_id")) == pytest.approx(100)


def test_a_namesake_in_another_split_is_left_out(score, tmp_path, caplog):
    write_dataset(tmp_path, file="val.json", images="images/val")
    strays = [row | {"bbox": [0, 0, 2, 2], "score": 0.9} for row in predicted("train/{}.jpg")]
    assert score(strays + predicted("val/{}.jpg")) == pytest.approx(100)
    assert "3 detections are of images" in caplog.text and "train/1.jpg" in caplog.text


def test_an_unknown_class_is_left_out_whatever_its_id(score, caplog):
    rows = predicted()
    zebra = rows[0] | {"category": "zebra", "category_id": 3, "bbox": [0, 0, 2, 2], "score": 0.9}
    assert score([zebra, *rows]) == pytest.approx(100) and "zebra" in caplog.text


def test_renamed_and_merged_classes_meet(score):
    assert score(predicted(), overrides=["data.rename_classes={cat: pet, dog: pet}"]) == pytest.approx(100)


def test_ids_tell_namesakes_apart_where_they_agree_with_the_names(score):
    rows = [row | {"file_name": "a.jpg", "score": 0.1} for row in coco()["annotations"]]
    assert score(rows, named("a.jpg", "a.jpg")) == pytest.approx(100)


@pytest.mark.parametrize(
    ("rows", "document", "message"),
    [
        (without(predicted(), "category"), coco(), "file_name is '1.jpg', .* image_id 2 is '2.jpg'"),
        (without(predicted(), "file_name"), coco(), "category is 'cat', .* category_id 17 is 'dog'"),
        (without(predicted("x{}.jpg"), "category", "image_id"), coco(), "'x1.jpg' is not among the images"),
        (predicted("x{}.jpg"), coco(), r"3 detections are of images .*x1.jpg, x2.jpg\); it has 1.jpg"),
        ([row | {"category": "zebra"} for row in predicted()], coco(), "rename_classes"),
        (predicted("a.jpg"), named("cam1/a.jpg", "cam2/a.jpg"), "any of 2 images"),
        (predicted("train/{}.jpg") + predicted("val/{}.jpg"), coco(), "both fit"),
    ],
)
def test_what_is_contradictory_unknown_or_ambiguous_is_refused(score, rows, document, message):
    with pytest.raises(detkit.DetkitError, match=message):
        score(rows, document)


def test_a_file_without_low_scores_is_a_warning(score, caplog):
    score([row | {"score": 0.7} for row in predicted()])
    assert "--threshold 0.05" in caplog.text


def test_the_rows_of_predict_are_capped_in_each_image_as_in_the_models_evaluation(score):
    """The dog is its image's 101st detection."""
    rows = predicted()
    zebras = [rows[0] | {"category": "zebra", "score": 0.9}] * 99
    assert score(zebras + rows) == pytest.approx(50)
    assert score(zebras + rows, overrides=["model.box_head.max_detections=101"]) == pytest.approx(100)


@pytest.mark.slow
def test_a_file_with_more_detections_than_the_cap_scores_as_its_model_does(shapes, tmp_path):
    model = liven(detkit.build_model("quickstart", ["triangle", "square", "circle"], ["model.mask_head=null"]))
    weights, out = detkit.save(model, tmp_path / "lively.safetensors"), tmp_path / "out"
    arguments = ["--checkpoint", weights, shapes / "images/val_*", "--threshold", "0.05", "--out", out, "--no-overlays"]
    # To an untrained model every image is a crowd, for which only `predict` would take more proposals.
    settings = ["model.box_head.nms_iou=0.9", "model.rpn.test_proposals.per_image=100"]
    assert main(["predict", *map(str, arguments), *settings]) == 0
    assert len(json.loads((out / "predictions.json").read_text())) > 4 * 100
    own = detkit.evaluate(weights, shapes, overrides=settings)
    from_file = detkit.evaluate(detections=out / "predictions.json", data=shapes)
    assert own["bbox"]["AP"] > 0 and from_file["bbox"] == own["bbox"]  # a file's counts are at its own best threshold
