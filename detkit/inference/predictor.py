"""A trained model as a function from images to Predictions."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, overload

import numpy as np
from torch import Tensor

from detkit.inference.backend import (
    ImageDetector,
    TorchBackend,
    helper_threads,
    map_ahead,
    unlabelled,
)
from detkit.inference.pixels import ImageLike, RecentImages, as_pixels
from detkit.inference.predictions import Prediction
from detkit.inference.tiling import Tiled
from detkit.inference.tta import Augmented, AugmentedInModel, TTASettings
from detkit.structures.instances import Sample
from detkit.structures.threshold import checked_threshold


def assemble(backend: ImageDetector, tta: TTASettings | None = None) -> ImageDetector:
    """Wrap a back end in test-time augmentation, and then in the model's tiles, so that each tile has its views."""
    detector = backend
    if tta:
        detector = AugmentedInModel(backend, tta) if isinstance(backend, TorchBackend) else Augmented(backend, tta)
    tiles = backend.model.config.input.tiles
    return Tiled(detector, tiles) if tiles else detector


class Predictor:
    """A trained model with its pre- and postprocessing, as `detkit.load` returns it.

    Call it with an image for a `Prediction`, or with several for a list of them. Detections must
    score above `threshold`, unless a call gives another.
    """

    def __init__(self, detector: ImageDetector, threshold: float) -> None:
        self.detector = detector
        self.model = detector.model
        self.threshold = threshold
        self._recent_images = RecentImages()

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
        is_one = _is_one_image(image)
        readers = []

        def samples() -> Iterator[Sample]:
            decoded = [self._decode(image)] if is_one else map_ahead(self._decode, image, helper_threads(self.model))
            for pixels, reader in decoded:
                readers.append(reader)
                yield unlabelled(pixels)

        results = self.detector.in_order(samples(), self._threshold(threshold))
        predictions = [replace(found.prediction, read_image=readers[found.index]) for found in results]
        return predictions[0] if is_one else predictions

    def stream(self, samples: Iterable[Sample], threshold: float | None = None) -> Iterator[tuple[Sample, Prediction]]:
        """Yield each sample with its Prediction as soon as its batch is done, so not in order."""
        waiting = {}

        def remembered() -> Iterator[Sample]:
            for index, sample in enumerate(samples):
                waiting[index] = sample
                yield sample

        for found in self.detector(remembered(), self._threshold(threshold)):
            yield waiting.pop(found.index), found.prediction

    def pixels(self, image: ImageLike) -> np.ndarray:
        """Read or convert an image to uint8 [H, W, bands]. A gray image serves for RGB."""
        return as_pixels(image, self.model.config.input)

    def _threshold(self, given: float | None) -> float:
        return checked_threshold(self.threshold if given is None else given)

    def _decode(self, image: ImageLike) -> tuple[np.ndarray, Callable[[], np.ndarray]]:
        """The pixels, and how to get them again for drawing. A file is read again, so its Prediction stays small."""
        pixels = self.pixels(image)
        if not isinstance(image, str | os.PathLike):
            return pixels, self._recent_images.hold(pixels)
        path = Path(os.fsdecode(image)).expanduser().absolute()
        return pixels, partial(as_pixels, path, self.model.config.input)


def _is_one_image(image: object) -> bool:
    if isinstance(image, np.ndarray | Tensor):
        return image.ndim != 4
    return isinstance(image, str | bytes | os.PathLike | dict) or not isinstance(image, Iterable)
