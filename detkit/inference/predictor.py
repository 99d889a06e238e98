"""A trained model as a function from images to Predictions."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, overload

import numpy as np
import torch
from torch import Tensor

from detkit.config.schema import Config
from detkit.data.loading.collate import collate
from detkit.data.loading.padding import padded
from detkit.data.transforms.resize import resize
from detkit.inference.overlap import helper_threads, map_ahead
from detkit.inference.pixels import ImageLike, as_pixels
from detkit.inference.predictions import Prediction, predictions_of
from detkit.inference.recent_images import RecentImages
from detkit.inference.runner import Runner, RunnerSettings
from detkit.inference.tiling import TiledImage
from detkit.inference.tta import DetectorWithTTA
from detkit.inference.views import TTASettings
from detkit.models.detector import Detector
from detkit.structures.instances import Instances, Sample
from detkit.structures.masks import Size
from detkit.structures.threshold import checked_threshold

GPU_BATCH_SIZE = 8
MOST_WAITING_BATCHES = 4  # bounds the memory of the images that wait for others of their size


def inference_batch_size(config: Config, device: torch.device) -> int:
    """The config's `inference.batch_size`, or if that is not set, the default for the device."""
    default = GPU_BATCH_SIZE if device.type == "cuda" else 1
    return config.inference.batch_size or default


class _Decoded(NamedTuple):
    pixels: np.ndarray
    read_again: Callable[[], np.ndarray]


class _Input(NamedTuple):
    original: Sample
    resized: Sample


@dataclass(frozen=True)
class Predictor:
    """A trained model with its pre- and postprocessing, as `detkit.load` returns it.

    Call it with an image for a `Prediction`, or with several for a list of them.
    """

    model: Detector
    threshold: float  # the score that detections must pass, unless a call gives another
    batch_size: int = 1
    settings: RunnerSettings = field(default_factory=RunnerSettings)
    tta: TTASettings | None = None
    _recent_images: RecentImages = field(default_factory=RecentImages, init=False, repr=False, compare=False)

    @property
    def classes(self) -> list[str]:
        """The class names, which a Prediction's `labels` index."""
        return [category.name for category in self.model.classes]

    @property
    def keypoints(self) -> list[str]:
        """The keypoint names, in the order of a Prediction's `keypoints`."""
        return list(self.model.config.keypoint_names)

    @overload
    def __call__(self, image: ImageLike, threshold: float | None = None) -> Prediction: ...

    @overload
    def __call__(self, image: list[Any] | tuple[Any, ...], threshold: float | None = None) -> list[Prediction]: ...

    def __call__(self, image: Any, threshold: float | None = None) -> Prediction | list[Prediction]:
        """Detect the objects in one image, or in a list or a batch of them, which gives a list.

        An image is a file, a Pillow image, an array [H, W, 3] or a tensor [3, H, W]. Its pixels are
        uint8, uint16 or floats from 0 to 1, unless `model.input.white_level` gives another range.
        """
        if _is_one_image(image):
            return self._predict_in_order([self._decode(image)], threshold)[0]
        decoded = map_ahead(self._decode, image, helper_threads(self.model))
        return self._predict_in_order(decoded, threshold)

    def stream(self, samples: Iterable[Sample], threshold: float | None = None) -> Iterator[tuple[Sample, Prediction]]:
        """Yield each sample with its Prediction as soon as its batch is full, so not in order."""
        threshold = checked_threshold(self.threshold if threshold is None else threshold)
        if self._with_tta:
            for sample in samples:
                yield sample, self._with_tta(sample, threshold)
            return
        if self.model.config.input.tiles:
            for sample in samples:
                yield sample, self._predict_in_tiles(sample, threshold)
            return

        for inputs in self._grouped_by_size(samples):
            predictions = self._predict_batch(inputs, threshold)
            for input, prediction in zip(inputs, predictions, strict=True):
                yield input.original, prediction

    def whole(self, pixels: np.ndarray, threshold: float) -> Prediction:
        """Detect in uint8 [H, W, bands] in a single pass, without tiles or further views."""
        input = self._resize(Sample("", pixels, Instances.of()))
        return self._predict_batch([input], threshold)[0]

    def pixels(self, image: ImageLike) -> np.ndarray:
        """Read or convert an image to uint8 [H, W, bands]. A gray image serves for RGB."""
        return as_pixels(image, self.model.config.input)

    @cached_property
    def _runner(self) -> Runner:
        return Runner(self.model, self.settings)

    @cached_property
    def _with_tta(self) -> DetectorWithTTA | None:
        return DetectorWithTTA(self.model, self.tta, self.settings) if self.tta else None

    def _decode(self, image: ImageLike) -> _Decoded:
        """A file is read again for drawing, so that its Prediction stays small."""
        pixels = self.pixels(image)
        if not isinstance(image, str | os.PathLike):
            return _Decoded(pixels, self._recent_images.hold(pixels))
        path = Path(os.fsdecode(image)).expanduser().absolute()
        return _Decoded(pixels, partial(as_pixels, path, self.model.config.input))

    def _predict_in_order(self, images: Iterable[_Decoded], threshold: float | None) -> list[Prediction]:
        readers = []

        def samples() -> Iterator[Sample]:
            # A sample's name is its position, which restores the order after batching by size.
            for index, image in enumerate(images):
                readers.append(image.read_again)
                yield Sample(str(index), image.pixels, Instances.of())

        by_index = {int(sample.name): prediction for sample, prediction in self.stream(samples(), threshold)}
        return [replace(by_index[index], read_image=reader) for index, reader in enumerate(readers)]

    def _predict_batch(self, inputs: Sequence[_Input], threshold: float) -> list[Prediction]:
        batch = collate([input.resized for input in inputs], classes=0).to(self.model.device)
        detections = self._runner(batch, threshold).detections
        original_sizes = [input.original.size for input in inputs]
        return predictions_of(self.model, detections, batch, original_sizes)

    def _predict_in_tiles(self, sample: Sample, threshold: float) -> Prediction:
        tiled = TiledImage(self.model, sample)
        predictions: list[Prediction] = []
        for batch, sizes in tiled.batches(self.batch_size):
            detections = self._runner(batch, tiled.tile_threshold(threshold)).detections
            predictions += predictions_of(self.model, detections, batch, sizes)
        return tiled.merge(predictions).above(threshold)

    def _grouped_by_size(self, samples: Iterable[Sample]) -> Iterator[list[_Input]]:
        """Resize the samples, and batch only those of equal padded size, as evaluation does."""
        waiting: dict[Size, list[_Input]] = {}
        for input in map_ahead(self._resize, samples, helper_threads(self.model)):
            waiting.setdefault(padded(input.resized.size), []).append(input)

            fullest = max(waiting, key=lambda size: len(waiting[size]))
            is_full = len(waiting[fullest]) == self.batch_size
            waiting_images = sum(len(group) for group in waiting.values())
            if is_full or waiting_images >= MOST_WAITING_BATCHES * self.batch_size:
                yield waiting.pop(fullest)
        yield from waiting.values()

    def _resize(self, sample: Sample) -> _Input:
        return _Input(sample, resize(sample, self.model.config.input))


def _is_one_image(image: object) -> bool:
    if isinstance(image, np.ndarray | Tensor):
        return image.ndim != 4
    return isinstance(image, str | bytes | os.PathLike | dict) or not isinstance(image, Iterable)
