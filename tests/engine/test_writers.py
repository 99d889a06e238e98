import io
import sys

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import detkit
from detkit.config.resolver import load_config
from detkit.engine.writers import LogEntry, build_writers, read_rows
from tests.engine.recipes import TINY

PICTURE = np.full((24, 32, 3), (200, 100, 0), np.uint8)
ENTRY = LogEntry(3, {"loss": 0.5, "data_wait": None}, {"bbox/AP": 25.0}, {"predictions/1": PICTURE})


@pytest.fixture(autouse=True)
def local_trackers(tmp_path_factory, monkeypatch):
    """Nothing is sent anywhere, and nothing is left in the home folder."""
    home = tmp_path_factory.mktemp("trackers")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(home))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{home}/mlflow.db")


def log(folder, logged_step, *entries, writers="tensorboard", is_finished=True):
    config = load_config("quickstart", [f"train.writers={writers}", "data.rename_classes={'a (b)': c}"])
    for writer in build_writers(folder, logged_step, config):
        for entry in entries:
            writer.write(entry)
        writer.close(is_finished)


def test_an_entry_reaches_every_destination(tmp_path):
    log(tmp_path, 0, ENTRY)
    assert read_rows(tmp_path / "metrics.jsonl") == [{"step": 3, "loss": 0.5, "data_wait": None, "bbox/AP": 25.0}]

    events = EventAccumulator(str(tmp_path)).Reload()
    scalars = {tag: [(one.step, one.value) for one in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    assert scalars == {"train/loss": [(3, 0.5)], "bbox/AP": [(3, 25.0)]}
    (image,) = events.Images("predictions/1")
    stored = Image.open(io.BytesIO(image.encoded_image_string))
    assert stored.format == "JPEG"
    np.testing.assert_allclose(np.asarray(stored, int), PICTURE, atol=3)


def test_a_resume_drops_the_rows_after_its_state(tmp_path):
    log(tmp_path, 0, *(LogEntry(step, {"loss": 1.0}) for step in (1, 2, 3)))
    log(tmp_path, 1, LogEntry(2, {"loss": 2.0}))
    assert read_rows(tmp_path / "metrics.jsonl") == [{"step": 1, "loss": 1.0}, {"step": 2, "loss": 2.0}]
    shown = EventAccumulator(str(tmp_path)).Reload().Scalars("train/loss")
    assert [(one.step, one.value) for one in shown] == [(1, 1.0), (2, 2.0)]


def test_mlflow_gets_one_run_across_a_resume(tmp_path, caplog):
    client = pytest.importorskip("mlflow").MlflowClient()
    log(tmp_path, 0, ENTRY, writers="mlflow", is_finished=False)
    experiments = [client.get_experiment_by_name("detkit").experiment_id]
    assert [run.info.status for run in client.search_runs(experiments)] == ["KILLED"]
    log(tmp_path, 3, LogEntry(4, {"loss": 0.25}), writers="[mlflow,mlflow]")

    (run,) = client.search_runs(experiments)
    assert run.info.status == "FINISHED" and run.data.metrics == {"train/loss": 0.25, "bbox/AP": 25}
    assert run.data.params["train.seed"] == "0" and "goes on without" not in caplog.text
    assert [one.step for one in client.get_metric_history(run.info.run_id, "train/loss")] == [3, 4]
    assert [one.path for one in client.list_artifacts(run.info.run_id, "predictions/1")] == [
        "predictions/1/step-0000003.jpg"
    ]
    assert not list(tmp_path.glob("events.*"))


def test_wandb_stores_the_rows_and_the_pictures_offline(tmp_path, caplog):
    wandb = pytest.importorskip("wandb")
    log(tmp_path, 0, ENTRY, writers="wandb")
    wandb.teardown()
    (stored,) = tmp_path.glob(f"wandb/offline-run-*/run-{(tmp_path / 'run_id.txt').read_text().strip()}.wandb")
    assert all(part in stored.read_bytes() for part in (b"train/loss", b"bbox/AP", b"25", b"box_head"))
    assert len(list(stored.parent.rglob("*.jpg"))) == 1 and "goes on without" not in caplog.text


def test_writers_that_cannot_start_end_no_run(shapes, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://")
    run = detkit.train("quickstart", shapes, "run", [*TINY, "train.max_steps=2", "train.writers=[wandb,mlflow]"])
    assert run.checkpoint.is_file() and caplog.text.count("the run goes on without") == 2
    assert "install detkit's `wandb` extra" in caplog.text


def test_a_writer_that_fails_later_warns_once(tmp_path, caplog):
    rows, tensorboard = build_writers(tmp_path, 0, load_config("quickstart"))
    (events,) = tmp_path.glob("events.*")
    events.unlink()
    events.mkdir()
    for writer in (rows, tensorboard) * 2:
        writer.write(ENTRY)
    assert len(read_rows(tmp_path / "metrics.jsonl")) == 2 and caplog.text.count("without its tensorboard log") == 1
