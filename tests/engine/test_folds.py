import json
import logging
import shutil
import signal

import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detkit
from detkit.api.check import inspect
from detkit.cli.main import main
from detkit.config.resolver import load_config
from detkit.data.folds import assign_folds
from detkit.engine.schedule import Schedule
from detkit.engine.train_step import TrainStep
from detkit.errors import DataError, Stopped
from detkit.weights.file import read_checkpoint
from tests.engine.recipes import TINY, assert_same_run, signal_in
from tests.helpers import rows_of, write_image

SETTINGS = [*TINY, "train.max_steps=3", "train.folds=2", "model.box_head.score_threshold=0"]


@pytest.fixture(scope="module")
def folded(shapes, tmp_path_factory):
    """A run with two folds, and the images of each of their batches."""
    learnt, step = [], TrainStep.__call__

    def noting(self, batches, rate):
        learnt.append({name for streams in batches for name in streams["labelled"].names})
        return step(self, batches, rate)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainStep, "__call__", noting)
        run = detkit.train("quickstart", shapes, tmp_path_factory.mktemp("folds"), SETTINGS)
    return run, learnt


def held_out(folder):
    return json.loads((folder / "held_out.json").read_text())


def test_each_image_is_scored_once_by_a_model_that_did_not_learn_from_it(folded, shapes):
    run, learnt = folded
    scored = [
        {image["file_name"].rpartition("/")[2] for image in held_out(run.folder / f"fold-{fold}")["images"]}
        for fold in (1, 2)
    ]
    assert sorted([*scored[0], *scored[1]]) == sorted(path.name for path in shapes.glob("images/*"))
    for names, steps in zip(scored, (learnt[3:6], learnt[6:]), strict=True):
        assert {name.rpartition("/")[2] for step in steps for name in step} == set().union(*scored) - names

    weights = read_checkpoint(run.checkpoint)
    assert weights.metrics == run.metrics == json.loads((run.folder / "metrics.json").read_text())
    assert "12 images" in (run.folder / "report.html").read_text()


def test_the_pooled_ap_is_pycocotools_on_the_joined_detections(run, shapes, tmp_path):
    start = [f"model.weights={run.checkpoint}", "data.allow_leaks=true", "train.optimizer.lr=1e-5", "device=cpu"]
    settings = [*start, "train.max_steps=1", "train.batch_size=2", "train.folds=2"]
    pooled = detkit.train("quickstart", shapes / "train.json", tmp_path, settings)

    truth, rows = COCO(shapes / "train.json"), []
    for fold in (tmp_path / "fold-1", tmp_path / "fold-2"):
        detector = detkit.load(fold / "last.safetensors")
        for id in (image["id"] for image in held_out(fold)["images"]):
            found = detector(shapes / "images" / truth.imgs[id]["file_name"], 0.05)
            ids = [{"image_id": id, "category_id": detector.model.classes[label].id} for label in found.labels]
            rows += [own | row | {"bbox": list(row["bbox"])} for own, row in zip(ids, found.coco_rows(), strict=True)]
    for kind in ("bbox", "segm"):
        reference = COCOeval(truth, truth.loadRes(rows), kind)
        reference.evaluate(), reference.accumulate(), reference.summarize()
        assert pooled.metrics[kind]["AP"] == pytest.approx(100 * reference.stats[0]) and reference.stats[0] > 0.05
    assert detkit.load(pooled.checkpoint).threshold == pooled.metrics["counts"]["threshold"]


def test_it_goes_on_where_it_stopped(folded, shapes, tmp_path, monkeypatch, caplog):
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        signal_in(patch, TrainStep, 5, signal.SIGTERM)
        detkit.train("quickstart", shapes, tmp_path, SETTINGS)
    assert caplog.messages[-1].endswith(f"--resume --out {tmp_path}")
    detkit.train(out=tmp_path, resume=True)
    for name in ("", "fold-1", "fold-2"):
        assert_same_run(tmp_path / name, folded[0].folder / name)

    detkit.train(out=tmp_path, resume=True, overrides=["train.max_steps=4"])
    for name in ("", "fold-1", "fold-2"):
        best, last = (read_checkpoint(tmp_path / name / f"{which}.safetensors").tensors for which in ("best", "last"))
        assert rows_of(tmp_path / name)[-1]["step"] == 4 and all(best[key].equal(last[key]) for key in last)


def test_the_audit_asks_the_fold_that_did_not_see_an_image(folded, shapes, tmp_path, caplog):
    run, _ = folded
    caplog.set_level(logging.WARNING)
    with_folds = detkit.audit(run.checkpoint, shapes, tmp_path / "a")
    assert "--folds" not in caplog.text

    alone = shutil.copy(run.checkpoint, tmp_path)
    assert detkit.audit(alone, shapes, tmp_path / "b") != with_folds and "--folds" in caplog.text


def test_the_time_limit_is_shared():
    config = load_config("quickstart", ["train.folds=4", "train.max_minutes=10"])
    assert Schedule.of(config.train, epoch_steps=3).config.max_minutes == 2


def test_a_video_stays_in_one_fold_and_a_rare_class_is_spread(tmp_path):
    names = [f"{video}_frame_{frame}.png" for video in "abc" for frame in range(3)] + ["x.png", "y.png", "z.png"]
    for seed, name in enumerate(names):
        write_image(tmp_path / name, seed)
    rows = [f"{name},{'cat' if 'frame' in name else 'lynx'},2,2,20,20" for name in names]
    (tmp_path / "labels.csv").write_text("\n".join(["filename,class,xmin,ymin,xmax,ymax", *rows]))
    inspection = inspect(tmp_path)
    labels, config = inspection.repaired["train"], inspection.config.data

    folds = assign_folds(labels, 3, config, inspection.pixels)
    assert (folds[:9:3] == folds[:9].reshape(3, 3).T).all() and set(folds[:9]) == set(folds[9:]) == {1, 2, 3}
    with pytest.raises(DataError, match="there are 6, since the copies of a photo, and the frames of a video"):
        assign_folds(labels, 7, config, inspection.pixels)


def test_what_cannot_be_folded_is_refused_before_any_training(run, shapes, tmp_path, capsys):
    train = ["train", "--config", "quickstart", "--data", str(shapes), "--out", str(tmp_path / "run")]
    for arguments, message in [
        (["--folds", "13"], "use --folds 12 or fewer"),
        (["--folds", "1"], "train.folds"),
        (["--folds", "2", f"model.weights={run.checkpoint}"], "have learnt from"),
    ]:
        assert main([*train, *arguments]) == 1 and message in capsys.readouterr().err
        assert not (tmp_path / "run").exists()
