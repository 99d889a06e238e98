"""The command line on simulated GPUs. `gpu.run` also fails on a tensor on the wrong device, and on a race."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import detkit
from detkit.evaluation.metrics import by_kind
from detkit.weights.file import read_checkpoint
from tests.helpers import ROOT, rows_of, write_image

pytestmark = [pytest.mark.simulated_gpu, pytest.mark.slow]
TRAIN, EVAL = ROOT / "tools/train.py", ROOT / "tools/eval.py"


def fine_tuning(run, shapes):
    """A few small steps from trained weights, so that there is something to detect."""
    settings = ["train.max_steps=4", "train.batch_size=2", "train.log_every=1", "train.optimizer.lr=1e-5"]
    settings += ["train.ema=0.9", "ops=cuda", "model.box_head.max_detections=10", f"model.weights={run.checkpoint}"]
    return [TRAIN, "--config", "quickstart", "--data", shapes, *settings]


def assert_scores_as_on_the_cpu(printed, weights, tolerance):
    expected = detkit.evaluate(weights, overrides=["device=cpu", "ops=auto"])
    for kind, metrics in by_kind(json.loads(printed)).items():
        assert metrics["AP"] == pytest.approx(expected[kind]["AP"], abs=tolerance) and metrics["AP"] > 5


def test_train_eval_and_predict_in_fp16_on_the_second_gpu(gpu, run, shapes, tmp_path):
    gpu, weights = replace(gpu, gpus=2), tmp_path / "graphs/last.safetensors"
    train = [*fine_tuning(run, shapes), "device=cuda:1"]
    graphs = gpu.run(*train, "--out", tmp_path / "graphs", "fast_paths=always", "data.workers=1")
    assert "in float16" in graphs.stderr and (graphs.graphs, graphs.replays) == (2, 6) and graphs.kernel_launches

    eager = gpu.run(*train, "--out", tmp_path / "eager", "data.workers=0")
    assert eager.graphs == 0 and not any(row["skipped"] for row in rows_of(tmp_path / "eager"))
    for row, expected in zip(rows_of(tmp_path / "graphs"), rows_of(tmp_path / "eager"), strict=True):
        assert row["loss"] == pytest.approx(expected["loss"], rel=1e-4)
    both = (read_checkpoint(tmp_path / name / "last.safetensors").tensors for name in ("graphs", "eager"))
    torch.testing.assert_close(*both, atol=1e-6, rtol=0)

    scored = gpu.run(EVAL, "--checkpoint", weights, "--json", "device=cuda:1")
    assert "in fp16" in scored.stderr
    assert_scores_as_on_the_cpu(scored.stdout, weights, tolerance=2)

    predict = ["-m", "detkit", "predict", "--checkpoint", weights, shapes / "images/val_*", "--threshold", "0.05"]
    predict += ["device=cuda:1", "inference.batch_size=1"]
    replayed = gpu.run(*predict, "--out", tmp_path / "replayed", "fast_paths=always")
    direct = gpu.run(*predict, "--out", tmp_path / "direct")
    assert (replayed.replays, direct.replays) == (3, 0)
    rows, expected_rows = ((tmp_path / name / "predictions.json").read_text() for name in ("replayed", "direct"))
    assert rows == expected_rows and len(json.loads(rows)) > 4

    assert [job.contexts for job in (graphs, eager, scored, replayed, direct)] == [{1}] * 5


@pytest.mark.exhaustive  # in CI, test_memory.py trains a size
def test_a_size_learns_alike_in_graphs_and_in_eager_mode(gpu, shapes, tmp_path):
    """With all that the recipe gives `small`, but a tiny ViT and random weights."""
    train = [Path(__file__).with_name("offline.py"), "train", "--config", "small", "--data", shapes, "ops=cuda"]
    train += ["model.backbone.name=test_vit", "model.input.short_side=64", "model.keypoint_head=null"]
    train += ["model.box_head.max_detections=2", "model.box_head.samples=8", "model.rpn.test_proposals.per_image=8"]
    train += ["train.max_steps=3", "train.log_every=1", "train.eval_every=100", "data.workers=0"]
    train += ["model.backbone.linear_probe=true"]
    graphs = gpu.run(*train, "--out", tmp_path / "graphs", "fast_paths=always")
    gpu.run(*train, "--out", tmp_path / "eager")

    model = read_checkpoint(tmp_path / "graphs/last.safetensors").config.model
    assert model.backbone.cnn_weights and model.box_head.shared_layers and model.mask_head.refine
    assert "in float16" in graphs.stderr and graphs.replays
    for row, expected in zip(rows_of(tmp_path / "graphs"), rows_of(tmp_path / "eager"), strict=True):
        assert row["loss"] == pytest.approx(expected["loss"], rel=1e-2)


def test_two_ranks_train_and_score_in_bf16_each_on_its_own_gpu(gpu, run, shapes, tmp_path):
    gpu, weights = replace(gpu, gpus=2, sm=90), tmp_path / "last.safetensors"
    trained = gpu.run_ranks(2, *fine_tuning(run, shapes), "--out", tmp_path, "fast_paths=always")
    assert "and 1 more in bfloat16" in trained[0].stderr and [rank.replays for rank in trained] == [6, 6]

    scored = gpu.run_ranks(2, EVAL, "--checkpoint", weights, "--json", "inference.batch_size=2")
    assert "in bf16" in scored[0].stderr
    assert_scores_as_on_the_cpu(scored[0].stdout, weights, tolerance=5)
    assert [rank.contexts for rank in (*trained, *scored)] == [{0}, {1}, {0}, {1}]

    found = gpu.run("-m", "detkit", "predict", "--checkpoint", weights, shapes / "images/val_*")
    assert found.contexts == {0} and found.kernel_launches


def test_ranks_on_unlike_gpus_agree_on_a_precision(gpu, run):
    gpu = replace(gpu, gpus=2, sm=(90, 75))
    scored = gpu.run_ranks(2, EVAL, "--checkpoint", run.checkpoint, "inference.batch_size=2")
    assert "detecting on cuda:0 (Simulated sm_90) in fp16" in scored[0].stderr


@pytest.mark.parametrize("folder", ["engine/fast_step", "inference"])
def test_the_tests_that_need_a_gpu(folder, gpu):
    tests = gpu.run("-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "gpu", ROOT / "tests" / folder)
    assert " passed" in tests.stdout and "skipped" not in tests.stdout and tests.replays


@pytest.mark.exhaustive
def test_two_ranks_learn_from_a_teacher_in_graphs_and_pool_their_folds(gpu, run, shapes, tmp_path):
    write_image(tmp_path / "unlabelled/a.png")
    *train, weights = fine_tuning(run, shapes)
    train += ["data.allow_leaks=true", "data.workers=0"]
    teacher = [f"train.teacher={run.checkpoint}", f"data.unlabelled={tmp_path / 'unlabelled'}", "fast_paths=always"]
    taught = replace(gpu, gpus=2).run_ranks(2, *train, *teacher, "--out", tmp_path / "taught")
    assert all(rank.replays for rank in taught) and rows_of(tmp_path / "taught")[-1]["loss_teacher"] > 0

    folded = replace(gpu, gpus=2).run_ranks(2, *train, weights, "--folds", 2, "--out", tmp_path / "folds")
    assert json.loads((tmp_path / "folds/metrics.json").read_text())["counts"]["threshold_images"] == 12
    assert [rank.contexts for rank in (*taught, *folded)] == [{0}, {1}, {0}, {1}]
