"""A trained model takes on another class, and keeps those that it has."""

import json
import logging
import shutil

import numpy as np
import pytest
import torch

import detkit
from detkit.cli.main import main
from detkit.config.resolver import load_config
from detkit.data.merge import with_trained_classes
from detkit.structures.category import Category
from detkit.weights.file import Checkpoint, read_checkpoint, write_checkpoint
from tests.helpers import coco, liven, tiny_model, write_dataset

STANDING_STILL = ["train.max_steps=1", "train.optimizer.lr=1e-12", "train.batch_size=2", "data.val_fraction=0"]


def fine_tune(weights, data, out, *overrides):
    arguments = ["--config", "quickstart", "--data", str(data), "--out", str(out), "device=cpu"]
    assert main(["train", *arguments, f"model.weights={weights}", *STANDING_STILL, *overrides]) == 0
    return out / "last.safetensors"


def assert_same_detections(old_weights, new_weights, image):
    old, new = (detkit.load(path, ["device=cpu"])(image, threshold=0.05) for path in (old_weights, new_weights))
    assert "hexagon" not in new.names

    sure = np.flatnonzero(old.scores > 0.1)
    assert len(sure) > 2
    for row in sure:
        distances = abs(new.boxes - old.boxes[row]).max(1) + [name != old.names[row] for name in new.names]
        twin = distances.argmin()
        assert distances[twin] < 1e-3
        assert new.scores[twin] == pytest.approx(old.scores[row], rel=0.01)
        assert np.array_equal(new.masks[twin].pixels, old.masks[row].pixels)


def test_with_one_more_class_the_old_ones_detect_as_before(run, shapes, tmp_path):
    document = json.loads((shapes / "train.json").read_text())
    document["categories"] = [{"id": 9, "name": "hexagon"}, *reversed(document["categories"])]
    document["annotations"][0].update(category_id=9, keypoints=[])
    shutil.copytree(shapes / "images", tmp_path / "data/images")
    (tmp_path / "data/train.json").write_text(json.dumps(document))

    grown = fine_tune(run.checkpoint, tmp_path / "data/train.json", tmp_path / "run")
    assert [name for _, name in read_checkpoint(grown).classes] == ["hexagon", "circle", "square", "triangle"]
    assert_same_detections(run.checkpoint, grown, shapes / "images/val_0001.png")


def test_data_with_only_the_new_class_can_keep_the_old_ones_and_resume(run, shapes, tmp_path, caplog):
    document = coco()
    document["categories"] = [{"id": 3, "name": "hexagon"}, {"id": 17, "name": "hexagon"}]
    data = write_dataset(tmp_path / "data", document)
    grown = fine_tune(run.checkpoint, data, tmp_path / "run", "model.keep_weights_classes=true")
    classes = read_checkpoint(grown).classes
    assert classes == ((1, "triangle"), (2, "square"), (4, "circle"), (3, "hexagon"))
    assert_same_detections(run.checkpoint, grown, shapes / "images/val_0001.png")

    detkit.train(out=tmp_path / "run", overrides=["train.max_steps=2"], resume=True)
    assert read_checkpoint(grown).classes == classes

    # The key belongs to that run, and not to its weights.
    with caplog.at_level(logging.INFO, "detkit"):
        detkit.build_model(None, ["hexagon"], [f"model.weights={grown}"])
    assert "dropped: triangle, square, circle" in caplog.text


def test_every_stage_of_a_cascade_keeps_its_rows(tmp_path):
    cascade = ["model.box_head.cascade_ious=[0.6, 0.7]"]
    old = liven(tiny_model(*cascade))
    write_checkpoint(Checkpoint(old.state_dict(), load_config("quickstart", cascade), old.classes), tmp_path / "old")
    new = detkit.build_model(None, ["c", "x", "a", "b", "y"], [f"model.weights={tmp_path / 'old'}"])

    features = torch.rand(50, 192, generator=torch.Generator().manual_seed(0))
    for before, after in zip(old.box_head.stages, new.box_head.stages, strict=True):
        torch.testing.assert_close(after.classifier(features)[:, [2, 3, 0, 5]], before.classifier(features))
        deltas = after.regressor(features).view(50, 5, 4)[:, [2, 3, 0]]
        torch.testing.assert_close(deltas.flatten(1), before.regressor(features))
        assert after.classifier(features).softmax(1)[:, [1, 4]].sum(1).max() < 0.01


def test_a_shared_class_keeps_its_place_and_takes_the_datas_name_and_id():
    trained = [Category(1, "cat"), Category(2, "traffic light"), Category(5, "dog")]
    classes = [Category(1, "bus"), Category(7, "Traffic_Light")]
    assert with_trained_classes(classes, trained) == [(8, "cat"), (7, "Traffic_Light"), (5, "dog"), (1, "bus")]


def test_keeping_classes_is_refused_where_it_cannot_be_done(run):
    with pytest.raises(detkit.DetkitError, match="no weights whose classes"):
        load_config("quickstart", ["model.keep_weights_classes=true"])
    with pytest.raises(detkit.DetkitError, match="lacks the weights' triangle, square"):
        detkit.build_model(None, ["circle"], [f"model.weights={run.checkpoint}", "model.keep_weights_classes=true"])
