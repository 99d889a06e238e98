"""Memory that runs out in the middle of a job, planted on the CPU. tests/simulated_gpu has the real allocator."""

import logging
import signal

import pytest
import torch

import detkit
from detkit.cli.main import main
from detkit.engine.checkpoint.state_file import read_state
from detkit.engine.train_step import TrainStep
from detkit.models.detector import Detector
from detkit.models.roi_heads.mask_head import MaskHead
from tests.engine.recipes import TINY, assert_same_run, signal_in
from tests.helpers import match_as_sets, rows_of

RECIPE = [*TINY[:-2], "train.batch_size=4", "train.max_steps=4", "train.log_every=1"]
GPU_ERROR = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
CPU_ERROR = RuntimeError("DefaultCPUAllocator: can't allocate memory")


def run_out_in_training(patch, is_too_much, error=GPU_ERROR):
    """In the mask head, so that BatchNorm has already counted the batch."""

    def forward(head, pyramid, *rest, own=MaskHead.forward):
        if head.training and is_too_much(head, pyramid.images):
            raise error
        return own(head, pyramid, *rest)

    patch.setattr(MaskHead, "forward", forward)


def run_out_in_inference(patch, most_images, error=GPU_ERROR):
    def features(model, batch, own=Detector.features):
        if not model.training and len(batch.images) > most_images:
            raise error
        return own(model, batch)

    patch.setattr(Detector, "features", features)


def stop_after(step, shapes, folder, overrides):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        signal_in(patch, TrainStep, step, signal.SIGINT)
        detkit.train("quickstart", shapes, folder, overrides)


@pytest.fixture(scope="module")
def accumulated(shapes, tmp_path_factory):
    return detkit.train("quickstart", shapes, tmp_path_factory.mktemp("run"), [*RECIPE, "train.accumulate=2"]).folder


@pytest.mark.parametrize("error", [GPU_ERROR, CPU_ERROR])
def test_a_run_that_splits_its_batch_learns_what_accumulate_would(error, accumulated, shapes, tmp_path, monkeypatch):
    run_out_in_training(monkeypatch, lambda _, images: images > 2, error)
    assert_same_run(detkit.train("quickstart", shapes, tmp_path, RECIPE).folder, accumulated)


def test_it_resumes_split_also_where_the_memory_would_do(accumulated, shapes, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        run_out_in_training(patch, lambda _, images: images > 2)
        stop_after(2, shapes, tmp_path, RECIPE)
    assert_same_run(detkit.train(out=tmp_path, resume=True).folder, accumulated)


def test_a_step_that_fails_in_its_second_micro_batch_leaves_no_gradient_behind(accumulated, shapes, tmp_path, caplog):
    """BatchNorm needs two images, so the only way left is gradient checkpointing, which changes no result."""
    caplog.set_level(logging.INFO, "detkit")
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        run_out_in_training(
            patch, lambda head, _: calls.append(1) or (len(calls) > 3 and not head.gradient_checkpointing)
        )
        run = detkit.train("quickstart", shapes, tmp_path, [*RECIPE, "train.accumulate=2"])
    assert "step 2; going on with 2 images at a time (train.accumulate=2), with gradient checkpointing" in caplog.text
    assert_same_run(run.folder, accumulated)


def test_when_nothing_is_left_to_split_the_run_is_saved_and_the_fix_is_named(shapes, tmp_path, monkeypatch):
    calls = []
    run_out_in_training(monkeypatch, lambda *_: calls.append(1) or len(calls) > 1)
    with pytest.raises(detkit.DetkitError, match=r"(?s)cannot be split any further.*step 2.*a lower augment\.crop"):
        detkit.train("quickstart", shapes, tmp_path, RECIPE)
    assert read_state(max(tmp_path.glob("resume/*"))).progress.step == 1


def test_validation_halves_its_batch(accumulated, shapes, tmp_path, monkeypatch):
    run_out_in_inference(monkeypatch, most_images=1)
    run = detkit.train("quickstart", shapes, tmp_path, [*RECIPE, "train.accumulate=2", "inference.batch_size=4"])
    for row, expected in zip(rows_of(run.folder), rows_of(accumulated), strict=True):
        assert row.get("bbox/AP") == expected.get("bbox/AP")
    assert rows_of(run.folder)[-1]["val/loss"] > 0


def test_predict_halves_its_batch_once_and_finds_the_same(run, shapes, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "detkit")
    pictures = sorted(shapes.glob("images/*"))
    expected = detkit.load(run.checkpoint, ["device=cpu"])(pictures, 0.1)
    run_out_in_inference(monkeypatch, most_images=2)
    found = detkit.load(run.checkpoint, ["device=cpu", "inference.batch_size=5"])(pictures, 0.1)

    assert caplog.text.count("do not fit") == 1 and "going on with 2" in caplog.text
    for pair in zip(found, expected, strict=True):
        partner = match_as_sets(*((one.boxes, one.scores, one.labels) for one in pair))
        areas = [mask.pixels.sum() for mask in (pair[0].masks[0], pair[1].masks[int(partner[0])])]
        assert areas[0] == pytest.approx(areas[1], rel=0.01)


@pytest.mark.parametrize("verb", ["eval", "predict", "audit", "compare"])
def test_when_one_image_does_not_fit_every_verb_names_the_fix(verb, run, shapes, monkeypatch, capsys):
    run_out_in_inference(monkeypatch, most_images=0)
    arguments = [run.folder, run.folder / "last.safetensors"] if verb == "compare" else ["--checkpoint", run.checkpoint]
    arguments += [shapes / "images"] if verb == "predict" else []
    assert main([verb, *map(str, arguments)]) == 1
    errors = capsys.readouterr().err
    assert "error: one image does not fit" in errors and "lower model.input.short_side" in errors
