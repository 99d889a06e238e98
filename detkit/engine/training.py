"""Sets a run up: the config, the checks on the data, the model and one rehearsal, in that order."""

import logging
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import torch

from detkit.config.load import gather
from detkit.config.schema import Config
from detkit.data.annotations import Annotations
from detkit.data.batches import TrainingBatches
from detkit.data.dataset import Dataset
from detkit.data.inspection import Inspection, training_files
from detkit.data.loader import load
from detkit.data.shapes import SHAPES
from detkit.engine.device import choose_device, choose_dtype, describe_device
from detkit.engine.run_folder import RunFolder, choose_folder
from detkit.engine.schedule import Schedule
from detkit.engine.stepper import Stepper
from detkit.engine.trainer import Trainer
from detkit.errors import DataError, RunError, abridge
from detkit.evaluation.evaluator import Evaluator
from detkit.evaluation.metrics import Metrics
from detkit.structures.category import Category
from detkit.weights.build import initial_model, with_weights

log = logging.getLogger(__name__)
DEFAULT_CONFIG = "faster_rcnn_r18_small"


@dataclass(frozen=True)
class Run:
    folder: Path
    metrics: Metrics  # the best model's; empty without a validation split

    @property
    def checkpoint(self) -> Path:
        return self.folder / "best.safetensors"


def train(
    config: str | Path | None = None,
    data: str | Path | None = None,
    out: str | Path | None = None,
    overrides: Sequence[str] = (),
) -> Run:
    """Train as `detkit train` does: `config` is a file or a shipped name, `overrides` are KEY=VALUE texts."""
    config = config or DEFAULT_CONFIG
    settings, weights = with_weights(gather(config, overrides, data))
    settings = _with_absolute_paths(settings)
    _check_launch(settings)
    path, device = choose_folder(out, Path(config).stem), choose_device(settings.device)
    dataset, classes, held_out, has_val = _checked_data(settings)

    model = initial_model(settings, classes, weights).to(device)
    del weights  # or a second copy would stay in memory for the whole run
    evaluator = Evaluator(model, held_out, settings.data.workers)
    evaluator.rehearse()

    schedule, dtype = (Schedule.of(settings.train, len(dataset)), choose_dtype(settings.train.precision, device))
    log.info("schedule: %s", schedule.describe())
    log.info("training on %s in %s, into %s", describe_device(device), str(dtype).removeprefix("torch."), path)
    few_shapes = device.type == "cuda" or settings.train.compile
    batches = TrainingBatches(dataset, settings, len(classes), schedule.steps, few_shapes)
    with closing(RunFolder(path, settings)) as folder:
        trainer = Trainer(Stepper(model, settings.train, dtype), schedule, evaluator if has_val else None, folder)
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
            raise RunError(
                what, "train.compile", "it needs a C++ compiler, and Triton for a GPU; or turn it off"
            ) from error
    return Run(path, trainer.best)


def _checked_data(config: Config) -> tuple[Dataset, list[Category], Annotations, bool]:
    """The training set, its classes, the split to rehearse on, and whether that is a validation split."""
    white_level = config.model.input.white_level
    inspection = Inspection(config.data, white_level)
    inspection.check_all(training_files(config.data), flips=config.augment.flip > 0)
    inspection.accept()
    train, val = inspection.repaired["train"], inspection.written.get("val")
    if config.model.mask_head and not train.has_masks():
        fix = "use a faster_rcnn config, or set model.mask_head=null"
        raise DataError("the model has a mask head, but no object has a mask", train.path, fix)
    classes = train.classes()
    counts = len(train.images), sum(1 for _ in train.objects()), len(val.images) if val else 0
    log.info("data: %d training images with %d objects, %d validation images", *counts)
    log.info("classes (%d): %s", len(classes), abridge((category.name for category in classes), 10))
    if val is None:
        log.warning("there is no validation split (data.val), so nothing is scored and the last weights are best")
    held_out = val or Annotations(train.path, train.categories, train.images[:1])
    return Dataset(train, classes, white_level), classes, held_out, val is not None


def _check_launch(config: Config) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise RunError("detkit trains in one process, on one device", "torchrun", "start it with plain python")
    backbone_weights = "" if config.model.weights else config.model.backbone.weights or ""
    if config.train.optimizer.type == "sgd" and ".a1" in backbone_weights:
        log.warning("%s is known not to train with SGD: use adamw, or the tv_in1k weights", backbone_weights)


def _with_absolute_paths(config: Config) -> Config:
    """The saved config must find its data and its weights from any folder."""
    paths = {key: getattr(config.data, key) for key in ("train", "val", "images")}
    absolute = {key: str(Path(p).expanduser().absolute()) for key, p in paths.items() if p not in (None, SHAPES)}
    model = config.model.model_copy(update={"weights": _absolute_if_file(config.model.weights)})
    backbone = model.backbone.model_copy(update={"weights": _absolute_if_file(model.backbone.weights)})
    model = model.model_copy(update={"backbone": backbone})
    return config.model_copy(update={"data": config.data.model_copy(update=absolute), "model": model})


def _absolute_if_file(source: str | None) -> str | None:
    is_file = source and "://" not in source and Path(source).expanduser().is_file()
    return str(Path(source).expanduser().absolute()) if source and is_file else source
