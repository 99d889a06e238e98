import json
import shutil

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import detkit
from detkit.config.resolver import load_config
from detkit.weights.file import read_checkpoint
from tests.engine.recipes import FEW_DETECTIONS
from tests.helpers import coco, rows_of, script_scores, write_dataset


def test_the_run_folder(run, shapes):
    rows = rows_of(run.folder)
    assert [row["step"] for row in rows] == [1, 10, 20, 30, 40, 50, 60]
    assert [row["step"] for row in rows if "segm/AP" in row] == [20, 40, 60]
    assert rows[-1]["loss_rpn_objectness"] < rows[0]["loss_rpn_objectness"] / 2
    assert json.loads((run.folder / "metrics.json").read_text()) == run.metrics
    assert load_config(run.folder / "config.yaml").data.train == (str(shapes),)
    assert rows[-1]["val/loss_rpn_objectness"] < rows[0]["loss_rpn_objectness"] / 2 and rows[-1]["val/loss_mask"] > 0
    assert all(0 < row["data_wait"] < 2 / row["images_per_second"] for row in rows)
    tags = EventAccumulator(str(run.folder)).Reload().Tags()
    assert {"train/loss", "val/loss", "bbox/AP"} <= set(tags["scalars"]) and len(tags["images"]) == 4


def test_the_weight_file_alone_gives_the_runs_scores(run, shapes, tmp_path):
    assert run.metrics["segm"]["AP50"] > 5
    assert detkit.evaluate(shutil.copy(run.checkpoint, tmp_path), shapes) == run.metrics


def test_classes_meet_by_name_whatever_their_ids_and_order(run, shapes, tmp_path):
    document = json.loads((shapes / "val.json").read_text())
    document["categories"] = [row | {"id": 90 - row["id"]} for row in reversed(document["categories"])]
    document["categories"].append({"id": 0, "name": "circle"})
    for row in document["annotations"]:
        row["category_id"] = 0 if row["category_id"] == 3 and row["id"] % 2 else 90 - row["category_id"]
    (tmp_path / "val.json").write_text(json.dumps(document))
    metrics = detkit.evaluate(run.checkpoint, tmp_path, overrides=[f"data.images={shapes / 'images'}"])
    assert metrics["segm"]["per_class"] == run.metrics["segm"]["per_class"]


def test_data_with_other_classes_is_refused(run, tmp_path):
    with pytest.raises(detkit.DetkitError, match=r"triangle.*cat, dog"):
        detkit.evaluate(run.checkpoint, write_dataset(tmp_path))


def test_no_detections_is_ap_zero_with_the_highest_score(run, caplog):
    metrics = detkit.evaluate(run.checkpoint, overrides=["model.box_head.score_threshold=0.9999"])
    assert metrics["segm"]["AP"] == 0 and "the highest score was 0." in caplog.text


def test_a_run_repeats_exactly_with_or_without_workers(shapes, tmp_path):
    recipe = ["train.max_steps=3", "train.batch_size=2", "device=cpu", FEW_DETECTIONS]
    runs = [
        detkit.train("quickstart", shapes, tmp_path / workers, [*recipe, workers])
        for workers in ("data.workers=0", "data.workers=2")
    ]
    torch.testing.assert_close(*(read_checkpoint(run.checkpoint).tensors for run in runs), atol=0, rtol=0)


def test_a_run_stops_early_and_keeps_its_best_model(shapes, tmp_path, monkeypatch):
    script_scores(monkeypatch, 30, 50, 40, 45, 90)
    recipe = ["train.epochs=9", "train.eval_every=0.5", "train.patience=2", FEW_DETECTIONS]
    run = detkit.train("quickstart", shapes, tmp_path, recipe)
    assert run.metrics["bbox"]["AP"] == 50 and rows_of(tmp_path)[-1]["step"] == 4
    best, last = (read_checkpoint(path).tensors for path in (run.checkpoint, tmp_path / "last.safetensors"))
    assert not torch.equal(best["box_head.classifier.bias"], last["box_head.classifier.bias"])


def test_an_earlier_run_is_never_overwritten(run, shapes):
    with pytest.raises(detkit.DetkitError, match="overwrite"):
        detkit.train("quickstart", shapes, run.folder)


def test_a_diverging_run_stops_and_saves_no_nan(shapes, tmp_path):
    with pytest.raises(detkit.DetkitError, match="diverged"):
        detkit.train("quickstart", shapes, tmp_path, ["train.optimizer.lr=1e12", "train.eval_every=1", FEW_DETECTIONS])
    for path in tmp_path.glob("*.safetensors"):
        assert all(tensor.isfinite().all() for tensor in read_checkpoint(path).tensors.values())


def test_a_mask_head_needs_masks(tmp_path):
    document = coco()
    for row in document["annotations"]:
        del row["segmentation"]
    write_dataset(tmp_path, document)
    with pytest.raises(detkit.DetkitError, match=r"model\.mask_head=null"):
        detkit.train("quickstart", tmp_path, tmp_path / "run")
    run = detkit.train("quickstart", tmp_path, tmp_path / "run", ["model.mask_head=null", "train.max_steps=1"])
    assert "loss_mask" not in rows_of(run.folder)[0] and run.checkpoint.is_file()


@pytest.mark.parametrize(
    "overrides",
    [
        ["train.precision=bf16", "train.ema=0.99", "train.accumulate=2", "train.gradient_checkpointing=true"],
        ["model.backbone.norm=bn", "model.neck.norm=gn", "model.box_head.convs=1", "model.box_head.norm=bn"],
        ["train.optimizer={type: sgd, weight_decay: 1e-4}", "train.schedule.type=step"],
    ],
)
def test_other_recipes_train_and_reload(shapes, tmp_path, overrides):
    recipe = ["train.max_steps=2", "train.batch_size=2", FEW_DETECTIONS, *overrides]
    run = detkit.train("quickstart", shapes, tmp_path, recipe)
    assert rows_of(run.folder)[-1]["skipped"] == 0
    assert detkit.evaluate(run.checkpoint) == run.metrics


def test_a_gpu_that_is_not_there_is_refused(shapes, tmp_path):
    with pytest.raises(detkit.DetkitError, match="cuda:99 cannot be used"):
        detkit.train("quickstart", shapes, tmp_path, ["device=cuda:99"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.accumulate=3"], "4 images cannot be split into 3"),
        (["train.accumulate=4", "model.backbone.norm=bn"], "one image at a time"),
        (["augment.swap_classes=[[circle, sqare]]"], "did you mean 'square'"),
        (["augment.swap_classes=[[circle, circle]]"], "more than one mirror image"),
    ],
)
def test_a_refused_run_leaves_no_folder(shapes, tmp_path, overrides, message):
    with pytest.raises(detkit.DetkitError, match=message):
        detkit.train("quickstart", shapes, tmp_path / "runs/mine", overrides)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.exhaustive
def test_quickstart_learns(tmp_path):
    assert detkit.train("quickstart", out=tmp_path, overrides=["train.epochs=3"]).metrics["segm"]["AP50"] >= 70


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "ops"), [("bf16", "cuda"), ("fp16", "cuda"), ("fp32", "portable")])
def test_a_gpu_trains_and_its_weights_score_the_same_on_the_cpu(precision, ops, shapes, tmp_path):
    device = f"device=cuda:{torch.cuda.device_count() - 1}"
    overrides = ["train.max_steps=80", "train.eval_every=99", f"train.precision={precision}", f"ops={ops}", device]
    run = detkit.train("quickstart", shapes, tmp_path, [*overrides, "data.workers=2"])
    on_the_cpu = detkit.evaluate(run.checkpoint, overrides=["device=cpu"])
    assert run.metrics["segm"]["AP50"] > 5 and on_the_cpu["segm"]["AP50"] == pytest.approx(
        run.metrics["segm"]["AP50"], abs=3
    )
