"""Sets a run up: the config, the checks on the data, the model and one rehearsal, in that order."""

import logging
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset

from detkit.config.load import Data, gather
from detkit.config.schema import Config
from detkit.data.batches import TrainingBatches
from detkit.data.loader import load
from detkit.data.preparation import TrainingData, prepare_datasets, prepare_files
from detkit.data.shapes import SHAPES
from detkit.engine.device import choose_device, choose_dtype, describe_device
from detkit.engine.run_folder import RunFolder, choose_folder
from detkit.engine.schedule import Schedule
from detkit.engine.stepper import Stepper
from detkit.engine.trainer import Trainer
from detkit.errors import DataError, RunError
from detkit.evaluation.evaluator import Evaluator
from detkit.evaluation.metrics import Metrics
from detkit.models.detector import Detector
from detkit.weights.build import initial_model, with_weights

log = logging.getLogger(__name__)
DEFAULT_CONFIG = "faster_rcnn_r18_small"
NO_PATHS: Data = ()  # the data is a Dataset, and replaces the config's paths


@dataclass(frozen=True)
class Run:
    folder: Path
    metrics: Metrics  # the best model's; empty without a validation split

    @property
    def checkpoint(self) -> Path:
        return self.folder / "best.safetensors"


def train(
    config: str | Path | None = None,
    data: Data | Dataset[Any] = None,
    out: str | Path | None = None,
    overrides: Sequence[str] = (),
    *,
    val: Dataset[Any] | None = None,
    classes: Sequence[str] | None = None,
) -> Run:
    """Train as `detkit train` does: `config` is a file or a shipped name, `overrides` are KEY=VALUE texts.

    `data` is a path, a list of them, or a Dataset of torchvision's (image, target) pairs. With a Dataset, `val` is
    another to score, and `classes` names the labels from 1 on.
    """
    config, paths = config or DEFAULT_CONFIG, _paths(data)
    if paths is not NO_PATHS and (val is not None or classes is not None):
        raise DataError("`val` and `classes` go with a Dataset", "detkit.train", "with files, set data.val")
    settings, weights = with_weights(gather(config, overrides, paths))
    settings = _with_absolute_paths(settings)
    _check_launch(settings)
    path, device = choose_folder(out, Path(config).stem), choose_device(settings.device)
    prepared = prepare_datasets(settings, data, val, classes) if paths is NO_PATHS else prepare_files(settings)

    model = initial_model(settings, prepared.classes, weights).to(device)
    del weights  # or a second copy would stay in memory for the whole run
    evaluator = Evaluator(model, prepared.truth, prepared.val, settings.data.workers)
    evaluator.rehearse()
    return Run(path, _run(model, settings, prepared, evaluator if prepared.has_val else None, path))


def _paths(data: Any) -> Data:
    is_listed = isinstance(data, list | tuple) and all(isinstance(path, str | Path) for path in data)
    return data if data is None or isinstance(data, str | Path) or (is_listed and data) else NO_PATHS


def _run(model: Detector, settings: Config, data: TrainingData, evaluator: Evaluator | None, path: Path) -> Metrics:
    device = model.device
    schedule, dtype = (Schedule.of(settings.train, len(data.train)), choose_dtype(settings.train.precision, device))
    log.info("schedule: %s", schedule.describe())
    log.info("training on %s in %s, into %s", describe_device(device), str(dtype).removeprefix("torch."), path)
    few_shapes = device.type == "cuda" or settings.train.compile
    batches = TrainingBatches(data.train, settings, len(data.classes), schedule.steps, few_shapes)
    with closing(RunFolder(path, settings)) as folder:
        folder.record_data(data)
        trainer = Trainer(Stepper(model, settings.train, dtype), schedule, evaluator, folder)
        try:
            trainer.run(load(batches, device, settings.data.workers))
        except KeyboardInterrupt:
            folder.save_last(model)
            log.warning("interrupted; the weights so far are in %s", path / "last.safetensors")
            raise
        except torch.OutOfMemoryError:
            fix = "lower train.batch_size, or model.input.short_side and max_side"
            raise RunError("the GPU's memory ran out", describe_device(device), fix) from None
        except torch._dynamo.exc.TorchDynamoException as error:
            what = f"torch.compile failed: {' '.join(str(error).strip().splitlines()[:2])}"
            fix = "it needs a C++ compiler, and Triton for a GPU; or turn it off"
            raise RunError(what, "train.compile", fix) from error
    return trainer.best


def _check_launch(config: Config) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise RunError("detkit trains in one process, on one device", "torchrun", "start it with plain python")
    backbone_weights = "" if config.model.weights else config.model.backbone.weights or ""
    if config.train.optimizer.type == "sgd" and ".a1" in backbone_weights:
        log.warning("%s is known not to train with SGD: use adamw, or the tv_in1k weights", backbone_weights)


def _with_absolute_paths(config: Config) -> Config:
    """The saved config must find its data and its weights from any folder."""
    absolute: dict[str, object] = {key: tuple(map(_absolute, getattr(config.data, key))) for key in ("train", "val")}
    absolute["images"] = config.data.images and _absolute(config.data.images)
    model = config.model.model_copy(update={"weights": _absolute_if_file(config.model.weights)})
    backbone = model.backbone.model_copy(update={"weights": _absolute_if_file(model.backbone.weights)})
    model = model.model_copy(update={"backbone": backbone})
    return config.model_copy(update={"data": config.data.model_copy(update=absolute), "model": model})


def _absolute(path: str) -> str:
    return path if path == SHAPES else str(Path(path).expanduser().absolute())


def _absolute_if_file(source: str | None) -> str | None:
    is_file = source and "://" not in source and Path(source).expanduser().is_file()
    return _absolute(source) if source and is_file else source
