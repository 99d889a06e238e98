"""Writes a run's metrics to metrics.jsonl, and to TensorBoard, Weights & Biases or MLflow.

A new destination is a `Writer`, and a line in `build_writers`. Each imports its library when it is
opened, since those imports are slow and two of the libraries are optional.
"""

import json
import logging
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from detkit.config.schema import Config
from detkit.config.source import Tree
from detkit.drawing.picture import as_jpeg
from detkit.errors import DetkitError, as_detkit_error
from detkit.files import write_text
from detkit.outputs import Output
from detkit.sharing import shareable, shareable_text
from detkit.system_errors import explained_system_errors

log = logging.getLogger(__name__)
ROWS_FILE = "metrics.jsonl"
RUN_ID = "run_id.txt"
MLFLOW_ID_TAG = "detkit_run_id"


@dataclass(frozen=True)
class LogEntry:
    """What is logged after one step. A value is None where it is undefined."""

    step: int
    train_metrics: dict[str, float | None]  # `epoch`, `lr`, the mean losses, the speed
    scores: dict[str, float | None] = field(default_factory=dict)  # `bbox/AP`, `val/loss`, ...
    pictures: dict[str, np.ndarray] = field(default_factory=dict)  # RGB, uint8 [H, W, 3]

    def scalars(self) -> dict[str, float]:
        """The values that are defined, by their name in a dashboard: training metrics are under `train/`."""
        training = {f"train/{name}": value for name, value in self.train_metrics.items()}
        return {tag: value for tag, value in (training | self.scores).items() if value is not None}


class Writer:
    """A destination for a run's metrics. Only rank 0 has any; `build_writers` lists them."""

    def write(self, entry: LogEntry) -> None:
        """Log an entry. After a resume, steps that were logged before may come again."""
        raise NotImplementedError

    def close(self, is_finished: bool) -> None:
        """It is called once, however the run ends."""


class JsonLinesWriter(Writer):
    """Appends a row to metrics.jsonl for each entry, without its pictures."""

    def __init__(self, folder: Path, logged_step: int) -> None:
        self._path = folder / ROWS_FILE

        # A run that was killed has logged steps that it will now take again.
        kept = [row for row in read_rows(self._path) if row["step"] <= logged_step]
        write_text(self._path, "".join(json.dumps(row) + "\n" for row in kept))

    def write(self, entry: LogEntry) -> None:
        row = {"step": entry.step, **entry.train_metrics, **entry.scores}
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")


def read_rows(path: Path) -> list[dict[str, Any]]:
    """The whole rows of a metrics.jsonl, or none if there is no such file."""
    if not path.is_file():
        return []

    rows = []
    for line in path.read_bytes().splitlines():
        try:
            row = json.loads(line)
        except ValueError:  # a kill or a full disk has cut it short
            continue
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            rows.append(row)
    return rows


def build_writers(folder: Path, logged_step: int, config: Config) -> list[Writer]:
    """Open the logs of the run in `folder`, to continue after `logged_step` (0 for a new run)."""
    title = shareable_text(str(folder.resolve()))
    settings = shareable(config.model_dump(mode="json"))
    openers: dict[str, Callable[[], Writer]] = {
        "tensorboard": lambda: TensorBoardWriter(folder, logged_step),
        "wandb": lambda: WandbWriter(folder, _run_id(folder), title, settings),
        "mlflow": lambda: MLflowWriter(_run_id(folder), title, settings),
    }
    chosen = [FailsafeWriter(name, openers[name]) for name in dict.fromkeys(config.train.writers)]
    return [JsonLinesWriter(folder, logged_step), *chosen]


def _run_id(folder: Path) -> str:
    """The name under which a resumed run finds its entry in a tracker again."""
    path = folder / RUN_ID
    if not path.exists():
        Output(folder, "train").write_text(path, uuid.uuid4().hex + "\n")
    return path.read_text(encoding="utf-8").strip()


class FailsafeWriter(Writer):
    """Keeps the writer `name` from ending the run: after its first failure, it warns and stops writing."""

    def __init__(self, name: str, open_writer: Callable[[], Writer]) -> None:
        self._name = name
        self._writer: Writer | None = None
        self._has_failed = False
        with self._guarded():
            self._writer = open_writer()

    def write(self, entry: LogEntry) -> None:
        if self._writer and not self._has_failed:
            with self._guarded():
                self._writer.write(entry)

    def close(self, is_finished: bool) -> None:
        if self._writer:
            with self._guarded():
                self._writer.close(is_finished)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with explained_system_errors():
                yield
        except Exception as error:  # another project's client may raise anything
            if not self._has_failed:
                cause = as_detkit_error(error)
                fix = cause.fix or f"fix that before the next run or resume; {ROWS_FILE} has every metric"
                if isinstance(error, ImportError):
                    fix = f"install detkit's `{self._name}` extra"
                what = f"the run goes on without its {self._name} log ({cause.what})"
                log.warning("%s", DetkitError(what, cause.where, fix))
            self._has_failed = True


class TensorBoardWriter(Writer):
    """Writes an event file into the run's folder, with TensorBoard's own messages and record writer.

    It does without `SummaryWriter`, whose thread dies with a traceback on a full disk, and which
    stores pictures only as PNG. TensorBoard computes its checksums in Python, so the larger files
    would cost about a second at each evaluation.
    """

    def __init__(self, folder: Path, logged_step: int) -> None:
        # TensorBoard reads a folder's files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self._path = folder / f"events.out.tfevents.{seconds:010}.detkit.{nanoseconds:09}"

        self._append(file_version="brain.Event:2")
        # TensorBoard then hides the later steps of a run that was killed.
        self._append(step=logged_step + 1, session_log={"status": "START"})

    def write(self, entry: LogEntry) -> None:
        values: list[dict[str, Any]] = [{"tag": tag, "simple_value": value} for tag, value in entry.scalars().items()]
        for tag, pixels in entry.pictures.items():
            height, width = pixels.shape[:2]
            image = {"height": height, "width": width, "encoded_image_string": as_jpeg(pixels)}
            values.append({"tag": tag, "image": image})
        self._append(step=entry.step, summary={"value": values})

    def _append(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        try:
            with self._path.open("ab") as file:
                RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
        except OSError as error:
            error.filename = str(self._path)  # a failed write names no file
            raise


class WandbWriter(Writer):
    """One W&B run, which a resume continues. The WANDB_ variables say where it goes."""

    def __init__(self, folder: Path, run_id: str, title: str, settings: Tree) -> None:
        import wandb

        self._image = wandb.Image
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "detkit"),
            name=os.environ.get("WANDB_NAME", title),
            dir=os.environ.get("WANDB_DIR", folder),
            id=run_id,
            resume="allow",
            reinit="create_new",  # the caller may have a run of their own
            config=settings,
            settings=wandb.Settings(
                console="off",  # or it would replace sys.stderr
                # By itself, W&B records the command line, the folders, the git remote, the user and the host.
                x_disable_meta=True,
                disable_git=True,
                program="detkit",
                host=os.environ.get("WANDB_HOST", "hidden"),
            ),
        )
        # W&B's own step may only rise, and a resumed run repeats some.
        self._run.define_metric("*", step_metric="step")

    def write(self, entry: LogEntry) -> None:
        row: dict[str, Any] = {"step": entry.step, **entry.scalars()}
        row |= {tag: self._image(pixels, file_type="jpg") for tag, pixels in entry.pictures.items()}
        self._run.log(row)

    def close(self, is_finished: bool) -> None:
        debug_log = Path(self._run.settings.log_user)
        self._run.finish(exit_code=0 if is_finished else 1)
        if debug_log.is_file():  # it names its own folder, and people share that with the run's
            write_text(debug_log, shareable_text(debug_log.read_text("utf-8", "replace")))


class MLflowWriter(Writer):
    """One MLflow run, which a resume continues. The MLFLOW_ variables say where. The caller's own run is left alone."""

    def __init__(self, run_id: str, title: str, settings: Tree) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        self._client = MlflowClient()
        experiment = self._experiment_id()
        earlier = self._client.search_runs([experiment], f"tags.{MLFLOW_ID_TAG} = '{run_id}'", max_results=1)
        if earlier:
            self._id = earlier[0].info.run_id
            self._client.update_run(self._id, status="RUNNING")
        else:
            run = self._client.create_run(experiment, tags={MLFLOW_ID_TAG: run_id}, run_name=title)
            self._id = run.info.run_id
            # Only a new run gets the settings, since MLflow lets no parameter change.
            self._client.log_batch(self._id, params=[Param(key, str(value)) for key, value in _flattened(settings)])

    def write(self, entry: LogEntry) -> None:
        from mlflow.entities import Metric

        milliseconds = round(1000 * time.time())
        metrics = [Metric(tag, value, milliseconds, entry.step) for tag, value in entry.scalars().items()]
        self._client.log_batch(self._id, metrics=metrics)
        for tag, pixels in entry.pictures.items():
            self._client.log_image(self._id, pixels, f"{tag}/step-{entry.step:07}.jpg")

    def close(self, is_finished: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if is_finished else "KILLED")

    def _experiment_id(self) -> str:
        if stated := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return stated
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", "detkit")
        experiment = self._client.get_experiment_by_name(name)
        return experiment.experiment_id if experiment else self._client.create_experiment(name)


def _flattened(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Keys that a user chose, such as class names, stay inside a value, since MLflow refuses many characters."""
    for key, value in tree.items():
        if isinstance(value, dict) and all(name.isidentifier() for name in value):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
