"""What all sides share: the config, the data and the weights, in the formats that each reads."""

import os
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch

from detkit.cli.process import tuned_environment
from detkit.config.resolver import ConfigResolver
from detkit.config.schema import Config
from detkit.data.annotations import Annotations
from detkit.data.formats.coco import write_coco
from detkit.data.preparation import Splits, check_training_data
from detkit.engine.device import choose_device, describe_device
from detkit.engine.schedule import Schedule
from detkit.fast.precision import DTYPES, choose_precision
from detkit.models.detector import Detector
from detkit.weights.build import initial_model, resolve_with_weights
from detkit.weights.file import Checkpoint
from scripts.peers.twins import detectron2_twin, torchvision_twin

TWINS = {"torchvision": torchvision_twin, "detectron2": detectron2_twin}


class Setting:
    """The conditions of every race, from the command line's `options`.

    `folder` is a temporary folder through which the sides get their models and data. The dataset is
    written there in a shape that all of them can read, and all of them use that copy.
    """

    def __init__(self, options: Namespace, folder: Path) -> None:
        self.options = options
        self.folder = folder
        self.weights = options.weights  # the `train` case leaves some, if none are given
        self.peers = [name for name in TWINS if find_spec(name)]

        self.data = folder / "data"
        given_config, _ = self._resolve(options.overrides, options.data)
        _write_dataset(check_training_data(given_config), self.data)

        self.config, _ = self._resolve(options.overrides, self.data)
        self.splits = check_training_data(self.config)
        self.device = choose_device(self.config.device)
        self.precision = choose_precision(self.config.train.precision, self.device)
        self.dtype = DTYPES[self.precision]

    def describe(self) -> str:
        job = f"{self.options.config} on {Path(self.options.data).name}"
        return f"{job}; {describe_device(self.device)}; torch {torch.__version__}, {self.dtype}"

    def model(self, *overrides: str) -> Detector:
        """A new detkit model, with the trained weights once there are some."""
        all_overrides = [*self.options.overrides, *overrides]
        if self.weights:
            all_overrides.append(f"model.weights={self.weights}")
        config, weights = self._resolve(all_overrides, self.data)
        return initial_model(config, self.splits.classes, weights)

    def save_twin(self, model: Detector, peer: str) -> Path:
        """Pickle the peer's version of `model`, in a file that is named after the peer."""
        path = self.folder / peer
        torch.save(TWINS[peer](model), path)
        return path

    def environment(self, side: str) -> dict[str, str]:
        """A side's environment variables. detkit's have the malloc settings of its command line."""
        if side == "detkit" or self.options.same_allocator:
            return tuned_environment()
        return dict(os.environ)

    def recipe(self) -> dict[str, Any]:
        """All that a peer needs to train as detkit does, as plain values that fit in JSON."""
        config = self.config
        sampler = self.splits.sampler(config)
        schedule = Schedule.of(config.train, sampler.epoch_steps)
        steps = range(1, schedule.steps + 1)
        return {
            "device": str(self.device),
            "dtype": str(self.dtype).removeprefix("torch."),
            "data": str(self.data),
            "sides": (config.model.input.short_side, config.model.input.max_side),
            "masks": config.model.mask_head is not None,
            "flip": config.augment.flip,
            "optimizer": config.train.optimizer.model_dump(),
            "clip_norm": config.train.clip_norm,
            "batches": [sampler[step - 1].tolist() for step in steps],
            "learning_rates": [schedule.rate(step) for step in steps],
            "evaluations": [step for step in steps if schedule.evaluates(step)],
        }

    def _resolve(self, overrides: Sequence[str], data: str | Path) -> tuple[Config, Checkpoint | None]:
        return resolve_with_weights(ConfigResolver.of(self.options.config, overrides, data))


def _write_dataset(splits: Splits, folder: Path) -> None:
    """Write both splits as COCO files for torchvision.

    It needs ids that count from 1, and training images that have objects but no crowds.
    """
    train = splits.train.with_objects(~splits.train.objects.crowd)
    has_objects = np.isin(np.arange(len(train.images)), train.objects.image)
    train = train.with_images(has_objects)

    class_ids = {category.name: number for number, category in enumerate(splits.classes, 1)}
    (folder / "images").mkdir(parents=True)
    _write_split("train", train, class_ids, folder)
    _write_split("val", splits.truth, class_ids, folder)


def _write_split(split: str, annotations: Annotations, class_ids: dict[str, int], folder: Path) -> None:
    has_known_class = annotations.labels(list(class_ids)) >= 0
    annotations = annotations.with_objects(has_known_class).with_categories(dict(class_ids))

    file_names = []
    for number, image in enumerate(annotations.images):
        original = Path(image.path or "").absolute()
        file_name = f"{split}{number}{original.suffix}"
        (folder / "images" / file_name).symlink_to(original)
        file_names.append(file_name)

    images = [replace(image, id=number) for number, image in enumerate(annotations.images, 1)]
    write_coco(replace(annotations, images=images), file_names, folder / f"{split}.json")
