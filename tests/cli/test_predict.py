import json
import shutil

import numpy as np
import pytest
from PIL import Image

import detkit
from detkit.cli.main import main
from detkit.evaluation.metrics import by_kind
from detkit.inference.inputs import find_inputs
from detkit.weights.file import read_checkpoint


def predict(run, out, *arguments):
    status = main(["predict", "--checkpoint", str(run.checkpoint), "--out", str(out), *map(str, arguments)])
    return status, json.loads((out / "predictions.json").read_text())


def test_predict_gives_the_detections_that_eval_scores(run, shapes, tmp_path):
    status, rows = predict(run, tmp_path, shapes / "images/val_*", "--threshold", "0.05", "inference.batch_size=3")
    assert status == 0 and {(row["image_id"], row["file_name"]) for row in rows} >= {(2, "val_0002.png")}
    scored = detkit.evaluate(detections=tmp_path / "predictions.json", data=shapes / "val.json")
    for kind, figures in by_kind(run.metrics).items():
        assert scored[kind]["AP"] == pytest.approx(figures["AP"], abs=1e-6)
        assert scored[kind]["per_class"]["circle"]["detections"] == figures["per_class"]["circle"]["detections"]


def test_the_stored_threshold_is_the_default(run, shapes, tmp_path):
    threshold = read_checkpoint(run.checkpoint).threshold
    rows = predict(run, tmp_path, shapes / "images", "--no-overlays")[1]
    assert 0.05 < threshold < min(row["score"] for row in rows) and not (tmp_path / "overlays").exists()
    assert {(row["category_id"], row["category"]) for row in rows} <= {(1, "triangle"), (2, "square"), (3, "circle")}


def test_an_unreadable_image_loses_no_other_and_no_result_is_overwritten(run, shapes, tmp_path, capsys):
    for name in ("a.png", "a.jpg", "x=1/a.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(shapes / "images/train_0001.png", tmp_path / name)
    (tmp_path / "bad.png").write_bytes(b"\x89PNG")
    status, rows = predict(run, tmp_path / "out", tmp_path, "--threshold", "0.05")
    assert status == 1 and {row["file_name"] for row in rows} == {"a.png", "a.jpg", "x=1/a.png"}
    assert "1 of 4 images cannot be read: bad.png" in capsys.readouterr().err
    overlays = [np.asarray(Image.open(path)) for path in (tmp_path / "out/overlays").rglob("*.jpg")]
    assert [overlay.shape for overlay in overlays] == [(384, 480, 3)] * 3
    assert predict(run, tmp_path / "out", tmp_path / "a.png") == (1, rows) and "overwrite" in capsys.readouterr().err
    assert len(find_inputs([tmp_path])) == 4


def test_files_folders_and_globs(tmp_path):
    for name in ("one/a.JPG", "one/.hidden.jpg", "one/notes.txt", "two/deep/[b].png", "empty/notes.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert list(find_inputs([tmp_path / "one", tmp_path / "**/*.png", tmp_path / "one/a.JPG"])) == [
        "one/a.JPG",
        "two/deep/[b].png",
    ]
    assert list(find_inputs([tmp_path / "two/deep/[b].png"])) == ["[b].png"]
    for name, message in (("empty", "no images in this folder"), ("none*.jpg", "matches no image")):
        with pytest.raises(detkit.DetkitError, match=message):
            find_inputs([tmp_path / name])


def test_predictions_are_scored_on_labels_with_other_ids(run, shapes, tmp_path):
    document = json.loads((shapes / "val.json").read_text())
    for row in (*document["images"], *document["categories"]):
        row["id"] = 5 - row["id"]
    for row in document["annotations"]:
        row.update(image_id=5 - row["image_id"], category_id=5 - row["category_id"])
    (tmp_path / "val.json").write_text(json.dumps(document))

    predict(run, tmp_path / "out", shapes / "images", "--threshold", "0.05", "--no-overlays")
    scored = detkit.evaluate(detections=tmp_path / "out/predictions.json", data=tmp_path / "val.json")
    assert scored["segm"]["AP"] == pytest.approx(run.metrics["segm"]["AP"], abs=1e-6)


def test_12_bit_pixels_are_refused_with_the_setting_that_reads_them(run, shapes, tmp_path, capsys):
    gray = Image.open(shapes / "images/val_0001.png").convert("L")
    gray.save(tmp_path / "8.png")
    Image.fromarray(np.asarray(gray).astype(np.uint16) * 16).save(tmp_path / "12.png")
    arguments = [tmp_path / "8.png", tmp_path / "12.png", "--threshold", "0.05", "--no-overlays"]

    status, rows = predict(run, tmp_path / "without", *arguments)
    assert status == 1 and {row["file_name"] for row in rows} == {"8.png"}
    assert "model.input.white_level" in capsys.readouterr().err
    status, both = predict(run, tmp_path / "with", *arguments[:2], "model.input.white_level=4080", *arguments[2:])
    assert status == 0 and [row["bbox"] for row in both] == 2 * [row["bbox"] for row in rows]
