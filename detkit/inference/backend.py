"""The one interface from images to detections, and its PyTorch back end.

    Tiled( Augmented( TorchBackend or OnnxBackend ) )

Each of these is an ImageDetector, and either wrapper may be left out. `predictor.assemble` puts
them together, for `predict`, evaluation and the audit alike.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from detkit.config.schema import Config
from detkit.data.loading.batches import EvaluationBatches
from detkit.data.loading.collate import collate, padded
from detkit.data.loading.loader import load
from detkit.data.transforms.geometry import resize
from detkit.inference.predictions import Prediction, predictions_of
from detkit.inference.runner import Runner, RunnerSettings
from detkit.models.crowds import NO_GROWTH, Growth
from detkit.models.detector import Detector, DetectorLike
from detkit.structures.batch import Batch
from detkit.structures.instances import Instances, Sample
from detkit.structures.masks import Size

In = TypeVar("In")
Out = TypeVar("Out")
Losses = dict[str, float]

GPU_BATCH_SIZE = 8
MOST_WAITING_BATCHES = 4  # limits the memory of the images that wait for others of their size
THREADS = {"cuda": 8}  # a CPU has no core to spare


@dataclass(frozen=True)
class Found:
    """What was found in one image."""

    index: int  # the image's position among those that were given
    prediction: Prediction
    losses: Losses = field(default_factory=dict)  # of its batch, if the model is still training


class ImageDetector(ABC):
    """Finds the objects in images of any size, in the images' own pixels."""

    model: DetectorLike
    batch_size: int = 1  # the images in each of the batches that `in_split` is given
    is_training: bool = False  # whether it also computes the losses, from the samples' labels
    growth: Growth = NO_GROWTH  # the caps that must not decide how many objects it finds

    @abstractmethod
    def __call__(self, samples: Iterable[Sample], threshold: float) -> Iterator[Found]:
        """Yield the objects that score above `threshold`, as soon as each image is done.

        Only images of one size are sure to keep their order.
        """

    def in_order(self, samples: Iterable[Sample], threshold: float) -> list[Found]:
        return sorted(self(samples, threshold), key=lambda found: found.index)

    def in_split(
        self, batches: EvaluationBatches, positions: np.ndarray, threshold: float, workers: int | None, neighbours: int
    ) -> Iterator[Found]:
        """Detect in the batches at `positions`. Each result's index is its image's position in the split.

        `workers` and `neighbours` are as for `load`, for a back end that can use loader workers.
        """
        indices = [index for position in positions for index in batches.indices[position]]
        for found in self(map(batches.sample, indices), threshold):
            yield replace(found, index=indices[found.index])

    def passes(self, size: Size) -> int:
        """How many inputs go through the model for an image of `size`."""
        return 1


class _Resized(NamedTuple):
    position: int
    original_size: Size
    sample: Sample


@dataclass
class TorchBackend(ImageDetector):
    """Resizes and batches images for a PyTorch model. `is_training` and `free_memory` are as for a Runner."""

    model: Detector
    settings: RunnerSettings = field(default_factory=RunnerSettings)
    batch_size: int = 1
    is_training: bool = False
    free_memory: Callable[[], bool] | None = None
    growth: Growth = NO_GROWTH

    def __post_init__(self) -> None:
        self.growth = self.growth.for_weights(self.model.config.box_head)

    def __call__(self, samples: Iterable[Sample], threshold: float) -> Iterator[Found]:
        for group in self._grouped_by_size(samples):
            positions, sizes, resized = zip(*group, strict=True)
            batch = collate(resized, len(self.model.classes))
            yield from self._in_batch(batch, positions, sizes, threshold)

    def in_split(
        self, batches: EvaluationBatches, positions: np.ndarray, threshold: float, workers: int | None, neighbours: int
    ) -> Iterator[Found]:
        """A split's sizes are known beforehand, so loader workers can decode, resize and batch its images."""
        loaded = load(batches, positions, self.model.device, workers, neighbours)
        with closing(loaded):  # or after an error, its traceback would keep the workers alive
            for batch, position in zip(loaded, positions, strict=True):
                indices = batches.indices[position]
                sizes = [(height, width) for height, width in batches.source.sizes[indices].tolist()]
                yield from self._in_batch(batch, indices, sizes, threshold)

    @cached_property
    def _runner(self) -> Runner:
        return Runner(self.model, self.settings, self.is_training, self.free_memory, self.growth)

    def _in_batch(self, batch: Batch, indices: Iterable[int], sizes: Sequence[Size], threshold: float) -> list[Found]:
        detections, loss_tensors = self._runner(batch, threshold)
        losses = {name: float(value) for name, value in loss_tensors.items()}
        predictions = predictions_of(self.model, detections, batch, sizes)
        return [Found(index, prediction, losses) for index, prediction in zip(indices, predictions, strict=True)]

    def _grouped_by_size(self, samples: Iterable[Sample]) -> Iterator[list[_Resized]]:
        """Resize the samples, and batch only those of equal padded size, since padding changes the features."""

        def resized(numbered: tuple[int, Sample]) -> _Resized:
            position, sample = numbered
            return _Resized(position, sample.size, resize(sample, self.model.config.input))

        waiting: dict[Size, list[_Resized]] = {}
        for image in map_ahead(resized, enumerate(samples), helper_threads(self.model)):
            waiting.setdefault(padded(image.sample.size), []).append(image)

            fullest = max(waiting, key=lambda size: len(waiting[size]))
            is_full = len(waiting[fullest]) == self.batch_size
            waiting_images = sum(len(group) for group in waiting.values())
            if is_full or waiting_images >= MOST_WAITING_BATCHES * self.batch_size:
                yield waiting.pop(fullest)
        yield from waiting.values()


def inference_batch_size(config: Config, device: torch.device) -> int:
    """The config's `inference.batch_size`, or if that is not set, the default for the device."""
    return config.inference.batch_size or (GPU_BATCH_SIZE if device.type == "cuda" else 1)


def unlabelled(pixels: np.ndarray, name: str = "") -> Sample:
    """An image, uint8 [H, W, bands], as a Sample without objects."""
    return Sample(name, pixels, Instances.of())


def mean_losses(rows: Sequence[Losses]) -> Losses:
    return {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]}


def batched(items: Iterable[In], size: int) -> Iterator[list[In]]:
    """Consecutive lists of `size` items, of which the last may be shorter. Python 3.11's itertools lacks this."""
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def helper_threads(model: DetectorLike) -> int:
    """How many threads should decode, resize and paste while `model` detects. It may be 0."""
    if model.config.input.tiles:
        return 0  # large images would wait in memory
    return THREADS.get(model.device.type, 0)


def map_ahead(work: Callable[[In], Out], items: Iterable[In], threads: int) -> Iterator[Out]:
    """Like `map(work, items)`, in `threads` threads that each run at most one item ahead.

    The results keep their order. With 0 threads, the caller's own does the work.
    """
    if not threads:
        yield from map(work, items)
        return

    with ThreadPoolExecutor(threads) as pool:
        running: deque[Future[Out]] = deque()
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) > threads:
                yield running.popleft().result()
        for future in running:
            yield future.result()
