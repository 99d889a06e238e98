"""`detkit.train`: a whole training run."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detkit.config.resolver import ConfigResolver, DataPaths
from detkit.data.interop.own_dataset import OwnDatasets
from detkit.data.preparation import TrainingData
from detkit.distributed.launch import Launch, join_world
from detkit.engine.checkpoint.run_folder import claim_folder
from detkit.engine.folds import run_folds
from detkit.engine.run import run_training
from detkit.engine.setup import RunSetup, set_up
from detkit.errors import DataError
from detkit.evaluation.metrics import Metrics
from detkit.public import DatasetLike, is_dataset, public


@dataclass(frozen=True)
class Run:
    """A finished run."""

    folder: Path
    metrics: Metrics  # the best model's, or the folds' pooled ones; empty without a validation split

    @property
    def checkpoint(self) -> Path:
        """The best weights, for `detkit.load`."""
        return self.folder / "best.safetensors"


@public
def train(
    config: str | Path | None = None,
    data: DataPaths | DatasetLike = None,
    out: str | Path | None = None,
    overrides: Sequence[str] = (),
    *,
    val: DatasetLike | None = None,
    classes: Sequence[str] | None = None,
    resume: bool = False,
    started_at: float | None = None,
) -> Run:
    """Train a model into the folder `out`, as `detkit train` does. Under torchrun, call it on every rank.

    `config` is a file or a shipped name, and `overrides` are KEY=VALUE texts. With a size such as
    "small", or a config that names no model, the other settings are chosen from the data and the device.

    `data` is a path, a list of them, or a Dataset of torchvision's (image, target) pairs. With a
    Dataset, `val` is another to score, and `classes` names the labels from 1 on.

    `train.max_minutes` counts from this call, or from `started_at`, an earlier `time.monotonic()`.
    """
    if started_at is None:
        started_at = time.monotonic()
    paths, own_datasets = _paths_or_datasets(data, val, classes)
    with join_world() as world, ExitStack() as stack:
        launches = world.gather(Launch.current())

        def set_up_on_main() -> RunSetup:
            resolver = ConfigResolver.of(config, overrides, paths)
            run_name = Path(config).stem if config else None
            folder = stack.enter_context(claim_folder(out, run_name, resume, launches))
            return set_up(resolver, folder, own_datasets, world)

        start = world.from_main(set_up_on_main)
        if start.config.train.folds and not start.config.train.fold:
            evaluation = run_folds(start, own_datasets, world, launches, started_at)
        else:
            training_data = TrainingData.of(start.splits, start.config, own_datasets)
            evaluation = run_training(start, training_data, world, started_at)
        return Run(start.folder.path, evaluation.metrics)


def _paths_or_datasets(data: Any, val: Any, classes: Sequence[str] | None) -> tuple[DataPaths, OwnDatasets | None]:
    if is_dataset(data):
        return (), OwnDatasets(data, val, classes)  # they replace the config's paths
    if val is not None or classes is not None:
        raise DataError("`val` and `classes` go with a Dataset", "detkit.train", "with files, set data.val")
    return data, None
