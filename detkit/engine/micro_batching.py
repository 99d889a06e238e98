"""Chooses how a training step is split so that it fits in a GPU's memory."""

import copy
import logging
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from detkit.config.model import SIZES
from detkit.config.schema import Config
from detkit.data.images.scaling import resized_size
from detkit.data.loading.collate import padded, training_sizes
from detkit.distributed.world import World
from detkit.engine.train_step import StepSettings, TrainStep
from detkit.errors import RunError
from detkit.fast.precision import DTYPES
from detkit.inference.detection import detect
from detkit.inference.runner import RunnerSettings
from detkit.memory import MEASURING_SHARE, describe_memory, release_memory, unless_out_of_memory, using_device
from detkit.models.detector import Detector
from detkit.structures.batch import Batch
from detkit.structures.masks import Size

log = logging.getLogger(__name__)
SMALLER_SCALES = (0.75, 0.5, 0.25)  # of the input size, to find one that can be advised
NEXT_SMALLER_SIZE = {larger: smaller for smaller, larger in pairwise(SIZES)}


class MicroBatching(NamedTuple):
    """One way for a process to take its share of a step."""

    accumulate: int  # the number of micro-batches
    images: int  # in each
    gradient_checkpointing: bool

    def describe(self) -> str:
        text = f"{self.images} image{'s' if self.images > 1 else ''} at a time (train.accumulate={self.accumulate})"
        return f"{text}, with gradient checkpointing" if self.gradient_checkpointing else text

    def applied_to(self, settings: StepSettings) -> StepSettings:
        """The step needs no more than this, as it takes whatever micro-batches it is given."""
        changes = {"gradient_checkpointing": self.gradient_checkpointing}
        return replace(settings, config=settings.config.model_copy(update=changes))


def micro_batchings(config: Config, processes: int, least_parts: int) -> list[MicroBatching]:
    """The ways to take a step, from the configured one to the one that needs the least memory.

    A resumed run that was split into `least_parts` micro-batches, over all processes, stays so.
    """
    train = config.train
    own_images = train.batch_size // processes
    needs_two_images = config.model.backbone.norm == "bn" and not (train.sync_bn and processes > 1)
    most = own_images // 2 if needs_two_images else own_images

    counts = [count for count in range(train.accumulate, most + 1) if own_images % count == 0]
    counts = [count for count in counts if count * processes >= least_parts] or counts[-1:]
    ways = [MicroBatching(count, own_images // count, train.gradient_checkpointing) for count in counts]
    if not train.gradient_checkpointing:  # it comes last, since it repeats a third of the work
        ways.append(ways[-1]._replace(gradient_checkpointing=True))
    return ways


@dataclass(frozen=True)
class MemoryProbe:
    """Tries a run's worst case on a copy of its model: the largest images, with every RoI in the mask head."""

    model: Detector  # on the CPU
    config: Config
    settings: StepSettings
    device: torch.device
    example: Batch  # any one of the run, for its targets
    train_sizes: np.ndarray  # [N, 2]: the images' heights and widths, as they are stored
    val_sizes: np.ndarray

    def fitting(self, ways: list[MicroBatching]) -> list[MicroBatching]:
        """The `ways` from the first that fits every rank's GPU. Raises a RunError if none does."""
        first = next((index for index, way in enumerate(ways) if self._fits(way, self.config)), None)
        if first is None:
            what = f"training does not fit in {describe_memory(self.device)}, even on {ways[-1].describe()}"
            raise RunError(what, "device", self._fix(ways[-1]))

        (first,) = self.settings.world.all_reduce_max(first)
        if first > 0:
            log.info("to fit in %s, a step takes %s", describe_memory(self.device), ways[first].describe())
        return ways[first:]

    def _fits(self, way: MicroBatching, config: Config) -> bool:
        with using_device(self.device, MEASURING_SHARE):
            fits = unless_out_of_memory(lambda: self._step_and_validate(way, config))
        release_memory()
        return bool(fits)

    def _step_and_validate(self, way: MicroBatching, config: Config) -> bool:
        settings = way.applied_to(self.settings)
        # Compiling would take minutes, and compiled code needs no more memory.
        settings = replace(settings, config=settings.config.model_copy(update={"compile": False}), world=World())
        step = TrainStep(copy.deepcopy(self.model).to(self.device).train(), settings, keeps_gradients=True)

        sizes = training_sizes(config, self.train_sizes)
        # Where a wide and a tall image meet in a batch, it is padded to hold both.
        heights, widths = zip(*sizes, strict=True)
        size = (max(heights), max(widths)) if way.images > 1 else max(sizes, key=_area)
        step.accumulate_gradients([self._blank_batch(way.images, size)], static=True)
        step.update(0.0)

        if len(self.val_sizes):
            precision = RunnerSettings.of(config).in_training(settings.precision, self.device).precision
            batch = self._blank_batch(1, _largest_validation_size(config, self.val_sizes))
            detect(step.eval_model.eval(), batch, 0.0, DTYPES[precision], static=True, with_losses=True)
        return True

    def _blank_batch(self, images: int, size: Size) -> Batch:
        pixels = torch.zeros(images, *size, self.example.images.shape[3], dtype=torch.uint8)
        batch = replace(self.example.select([0] * images), images=pixels, sizes=torch.tensor([size] * images))
        return batch.to(self.device)

    def _fix(self, way: MicroBatching) -> str:
        for scale in SMALLER_SCALES:
            smaller, overrides = _at_a_smaller_size(self.config, scale)
            if self._fits(way, smaller):
                return f"set {overrides}, which fits; or close other programs that use the GPU"

        # The weights, their gradients and the optimiser's state are too much at any input size.
        model = self.config.model
        if model.size in NEXT_SMALLER_SIZE and not model.weights:
            return f"set model.size={NEXT_SMALLER_SIZE[model.size]}, or close other programs that use the GPU"
        return "close other programs that use the GPU, choose a smaller model, or set device=cpu"


def _largest_validation_size(config: Config, image_sizes: np.ndarray) -> Size:
    input = config.model.input
    scale = max(config.inference.scales)
    if input.tiles:
        side = round(scale * input.tiles.size)
        return padded((side, side))
    sizes = [resized_size((height, width), input, scale) for height, width in np.unique(image_sizes, axis=0).tolist()]
    return padded(max(sizes, key=_area))


def _at_a_smaller_size(config: Config, scale: float) -> tuple[Config, str]:
    """A config whose inputs are smaller by `scale`, and the KEY=VALUE texts that give it."""

    def scaled(side: int) -> int:
        return max(64, round(scale * side / 32) * 32)

    input = config.model.input
    if input.tiles:
        tiles = input.tiles.model_copy(update={"size": scaled(input.tiles.size)})
        input = input.model_copy(update={"tiles": tiles})
        overrides = f"model.input.tiles.size={tiles.size}"
    else:
        input = input.model_copy(update={"short_side": scaled(input.short_side), "max_side": scaled(input.max_side)})
        overrides = f"model.input.short_side={input.short_side} model.input.max_side={input.max_side}"

    augment = config.augment
    if augment.crop:
        height, width = map(scaled, augment.crop)
        augment = augment.model_copy(update={"crop": (height, width)})
        overrides += f' "augment.crop=[{height},{width}]"'

    model = config.model.model_copy(update={"input": input})
    return config.model_copy(update={"model": model, "augment": augment}), overrides


def _area(size: Size) -> int:
    return size[0] * size[1]
