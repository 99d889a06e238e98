import shlex

import pytest
import torch

import detkit
from detkit.cli.main import main
from detkit.engine.train_step import TrainStep
from detkit.evaluation.evaluator import Evaluator
from tests.engine.recipes import TINY
from tests.helpers import rows_of


def fail_with(error, patch, kind, call):
    calls, original = [], kind.__call__

    def failing(*arguments):
        calls.append(None)
        if len(calls) == call:
            raise error
        return original(*arguments)

    patch.setattr(kind, "__call__", failing)


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), "train.gradient_checkpointing=true"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "a lower augment.crop"),
        (RuntimeError("CUDA error: an illegal memory access was encountered\nmore"), "ops=portable"),
    ],
)
def test_a_failed_step_is_recorded_and_its_command_replays_it(error, advice, shapes, tmp_path, monkeypatch, capsys):
    fail_with(error, monkeypatch, TrainStep, 2)
    with pytest.raises(detkit.DetkitError, match=r"step 2, on .*train_\d+\.png") as caught:
        detkit.train("quickstart", shapes, folder := tmp_path / "it's $mine", TINY)
    assert advice in caught.value.fix
    assert main(shlex.split(caught.value.fix.rpartition("on the CPU: detkit")[2])) == 0
    out = capsys.readouterr().out
    assert f"loss {rows_of(folder)[0]['loss']:.4g}" in out and "step 2:" in out


def test_running_out_of_memory_in_an_evaluation_loses_no_training(shapes, tmp_path, monkeypatch):
    fail_with(torch.OutOfMemoryError("out of memory"), monkeypatch, Evaluator, 1)
    with pytest.raises(detkit.DetkitError, match=r"(?s)evaluation after step 2.*--resume"):
        detkit.train("quickstart", shapes, tmp_path, [*TINY, "train.max_steps=2"])
    monkeypatch.delattr(TrainStep, "__call__")
    assert detkit.train(out=tmp_path, resume=True).metrics["bbox"]["AP"] is not None


def test_only_a_record_is_replayed(run, capsys):
    assert main(["replay", "missing.safetensors"]) == 1 and "no such file" in capsys.readouterr().err
    assert main(["replay", str(run.checkpoint)]) == 1
    assert "not a record of a failed step" in capsys.readouterr().err
