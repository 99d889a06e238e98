import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import detkit
from detkit.api.load import open_predictor, threshold_for
from detkit.cli.main import main
from detkit.config.resolver import load_config
from detkit.data.preparation import read_truth
from detkit.evaluation import analysis
from detkit.evaluation.evaluation import Evaluation
from detkit.evaluation.matching import CocoResult
from detkit.evaluation.outcomes import Outcomes
from detkit.weights.file import read_checkpoint, write_checkpoint
from tests.helpers import coco, tiny_model, write_dataset

RESCORE = "model.mask_head.rescore=true"
WIDE_SCALES = "inference.scales=[0.3,1]"


def count(predictor, paths):
    return sum(map(len, predictor(sorted(paths))))


@pytest.fixture
def truth(tmp_path):
    return read_truth(load_config("quickstart", [], write_dataset(tmp_path, file="val.json")))


def scored(right, wrong):
    """Detections on the three objects of `coco()`, and cats on the background."""
    rows = zip(coco()["annotations"], right, strict=True)
    hits = [CocoResult(row["image_id"], row["category_id"], score, row["bbox"]) for row, score in rows]
    return hits + [CocoResult(2, 3, score, (0, 0, 4, 4)) for score in wrong]


def test_without_a_validation_split_the_training_images_choose(run, shapes, tmp_path):
    settings = [f"model.weights={run.checkpoint}", "train.max_steps=1", "train.batch_size=2", "data.val_fraction=0"]
    more = detkit.train("quickstart", shapes / "train.json", tmp_path, [*settings, "train.optimizer.lr=1e-9"])
    objects = len(json.loads((shapes / "train.json").read_text())["annotations"])
    assert not more.metrics
    for name in ("best", "last"):
        predictor = detkit.load(tmp_path / f"{name}.safetensors")
        assert count(predictor, shapes.glob("images/train_*")) == pytest.approx(objects, rel=0.4)


@pytest.mark.parametrize(("settings", "expected"), [([], 0.5), (["model.box_head.score_threshold=0.3"], 0.3)])
def test_weights_without_a_threshold_keep_what_is_likelier_than_not(settings, expected):
    assert detkit.load(detkit.save(tiny_model(*settings), "mine.safetensors")).threshold == expected


def test_imported_weights_keep_their_frameworks_threshold_only_in_python():
    path = detkit.save(tiny_model("model.input.resize=torchvision"), "imported.safetensors")
    assert (detkit.load(path).threshold, open_predictor(path, []).threshold) == (0.05, 0.5)


@pytest.mark.parametrize(("setting", "tolerance"), [(RESCORE, 0.25), ("inference.flip=true", 0.25), (WIDE_SCALES, 0)])
def test_other_score_settings_find_as_many_objects(run, shapes, setting, tolerance):
    images = list(shapes.glob("images/train_*"))
    expected = count(detkit.load(run.checkpoint), images)
    assert expected > 5
    assert count(detkit.load(run.checkpoint, [setting]), images) == pytest.approx(expected, rel=tolerance)


def test_a_threshold_that_the_user_gives_meets_the_scores_as_they_are(run, shapes):
    image = shapes / "images/val_0001.png"
    given = detkit.load(run.checkpoint, [WIDE_SCALES])(image, 0.05)
    stated = detkit.load(run.checkpoint, [WIDE_SCALES, "model.box_head.score_threshold=0.05"])(image)
    assert given and np.array_equal(given.scores, stated.scores)


def test_an_export_refuses_a_threshold_for_views_that_it_leaves_out(run):
    config = load_config("quickstart", [WIDE_SCALES])
    with pytest.raises(detkit.DetkitError, match="eval --save"):
        threshold_for(replace(read_checkpoint(run.checkpoint), config=config), config, [])


def test_few_objects_do_not_leave_the_threshold_to_chance(truth):
    """One weak hit takes the best F1 down among the wrong detections."""
    outcomes = Outcomes.of(truth, scored([0.9, 0.8, 0.08], [0.4, 0.06]))
    assert analysis.best_threshold(outcomes, 0.05) < 0.1 < 0.3 < analysis.choose_threshold(outcomes, 0.05) < 0.8


def test_a_model_with_low_scores_keeps_its_low_threshold(truth):
    assert 0.06 < analysis.choose_threshold(Outcomes.of(truth, scored([0.12, 0.11, 0.1], [0.06])), 0.05) < 0.1


def test_a_class_under_the_threshold_is_named(truth, caplog):
    results = scored([0.9, 0.1, 0.8], [0.3, 0.25, 0.2, 0.15])
    Evaluation.of(truth, results, ["bbox"], load_config("quickstart").model).warn_of_hidden_classes()
    assert "nothing is found of dog (which scores up to 0.10)" in caplog.text


def test_eval_saves_a_better_threshold_with_its_settings(run, shapes, tmp_path):
    trained = read_checkpoint(run.checkpoint)
    write_checkpoint(replace(trained, threshold=0.99), stale := tmp_path / "stale.safetensors")
    before, copy = stale.read_bytes(), tmp_path / "new/copy.safetensors"
    for _ in range(2):  # it may replace its own copy
        assert (
            main(["eval", "--checkpoint", str(stale), "--data", str(shapes), "--json", "--save", str(copy), RESCORE])
            == 0
        )

    saved = read_checkpoint(copy)
    assert saved.config.model.rescores and saved.seen == trained.seen and stale.read_bytes() == before
    objects = len(json.loads((shapes / "val.json").read_text())["annotations"])
    assert count(detkit.load(copy), shapes.glob("images/val_*")) == pytest.approx(objects, rel=0.5)


def test_eval_saves_over_no_other_file(run, shapes, tmp_path):
    other = shutil.copy(run.checkpoint, tmp_path / "other.safetensors")
    for target in (other, run.checkpoint):
        with pytest.raises(detkit.DetkitError, match="another --save"):
            detkit.evaluate(run.checkpoint, shapes, save=target)
    with pytest.raises(detkit.DetkitError, match="only a weight file"):
        detkit.evaluate(data=shapes, detections="found.json", save="new.safetensors")
