import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

import detkit
from detkit.engine.checkpoint.checkpointer import Checkpointer
from detkit.engine.checkpoint.run_folder import RunFolder
from detkit.engine.checkpoint.state_file import read_state
from detkit.weights import file as weight_file
from detkit.weights.file import read_checkpoint
from tests.engine.recipes import TINY


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="needs /proc")
def test_tensors_are_written_once_and_after_the_rows_that_they_count(shapes, tmp_path, monkeypatch):
    synced = []

    def noting(descriptor, fsync=os.fsync):
        name = Path(f"/proc/self/fd/{descriptor}").resolve().name
        synced.append(name[1:].rsplit(".", 2)[0] if name.endswith(".part") else name)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noting)
    detkit.train("quickstart", shapes, tmp_path, [*TINY, "train.max_steps=2"])
    assert synced[synced.index("step-0000000.safetensors") + 1 :] == [
        "metrics.jsonl",
        "step-0000002.safetensors",
        "last.safetensors",
        "best.safetensors",
        "metrics.json",
        "metrics.jsonl",
        "step-0000002.finished.json",
        "report.html",
    ]


def test_a_finished_runs_state_and_last_weights_know_of_its_last_evaluation(run):
    folder = RunFolder(run.folder, resumes=True)
    progress = read_state(folder.states()[0]).progress
    assert progress.is_finished and progress.logged_step == 60
    assert progress.threshold is not None and read_checkpoint(folder.last).threshold == progress.threshold


def test_the_best_scores_come_from_the_header_without_the_tensors(run, tmp_path, monkeypatch):
    shutil.copy(run.checkpoint, tmp_path)
    monkeypatch.setattr(weight_file, "read_safetensors", lambda path: pytest.fail(f"all of {path} was read"))
    splits = SimpleNamespace(fingerprints={}, seen=None)
    checkpointer = Checkpointer(RunFolder(tmp_path, resumes=True), None, splits, None, None)
    assert checkpointer.best_metrics == run.metrics == json.loads((tmp_path / "metrics.json").read_text())
