"""A trained model as a function from images to Predictions."""

import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast, overload

import numpy as np
from torch import Tensor

from detkit.config.model import InputConfig
from detkit.data.seen import NOTHING_SEEN, SeenImages
from detkit.inference.backend import (
    ImageDetector,
    TorchBackend,
    helper_threads,
    map_ahead,
    unlabelled,
)
from detkit.inference.mosaic import MosaicTiles, open_mosaic
from detkit.inference.pixels import ImageLike, RecentImages, as_pixels
from detkit.inference.predictions import Prediction
from detkit.inference.tiling import Tiled, TiledInMosaics
from detkit.inference.tta import Augmented, AugmentedInModel, TTASettings
from detkit.models.crowds import MOST_DETECTIONS, MOST_PROPOSALS
from detkit.models.detector import Detector
from detkit.models.roi_heads.box_head import LOWEST_EXTRA_SCORE
from detkit.structures.instances import Sample
from detkit.structures.threshold import checked_threshold

log = logging.getLogger(__name__)
LARGEST_EXPORTED_CAP = 3800  # TensorRT ranks fewer than 3840 boxes


def assemble(backend: ImageDetector, tta: TTASettings | None = None) -> ImageDetector:
    """Wrap a back end in test-time augmentation, and then in the model's tiles, so that each tile has its views."""
    detector = backend
    if tta:
        detector = AugmentedInModel(backend, tta) if isinstance(backend, TorchBackend) else Augmented(backend, tta)
    tiles = backend.model.config.input.tiles
    return Tiled(detector, tiles) if tiles else detector


def warn_of_a_cut(detector: ImageDetector, cut_score: float, threshold: float, name: str) -> bool:
    """Warn if a cap that the user has not set has cost an image objects above `threshold`, and say if it has."""
    lacks_proposals = cut_score == math.inf
    if cut_score <= threshold or not (detector.growth.proposals if lacks_proposals else detector.growth.detections):
        return False

    config = detector.model.config
    caps = {f"model.rpn.test_proposals.{key}": cap for key, cap in config.rpn.test_proposals}
    if isinstance(detector.model, Detector):
        what = (
            f"the limit of {MOST_PROPOSALS.per_image} proposals"
            if lacks_proposals
            else f"the limit of {MOST_DETECTIONS} detections"
        )
        fix = "detect in tiles, with a model.input.tiles.size that is smaller than the model's input"
        if not lacks_proposals and cut_score <= LOWEST_EXTRA_SCORE:
            what = f"the cap on detections that score under {LOWEST_EXTRA_SCORE}"
            fix = f"add model.box_head.max_detections={MOST_DETECTIONS}"
    else:
        what = f"the ONNX file's cap on {'proposals' if lacks_proposals else 'detections'}"
        caps["model.box_head.max_detections"] = config.box_head.max_detections
        larger = " ".join(f"{key}={max(cap, min(4 * cap, LARGEST_EXPORTED_CAP))}" for key, cap in caps.items())
        fix = f"use the .safetensors file, or export it again with {larger}"
    log.warning("%s reaches %s, so objects are missing; later images are not reported\n  fix: %s", name, what, fix)
    return True


class Predictor:
    """A trained model with its pre- and postprocessing, as `detkit.load` returns it.

    Call it with an image for a `Prediction`, or with several for a list of them. Detections must
    score above `threshold`, unless a call gives another.
    """

    def __init__(self, detector: ImageDetector, threshold: float, seen: SeenImages = NOTHING_SEEN) -> None:
        self.detector = detector
        self.model = detector.model
        self._cut = MosaicTiles.of(self.model.config.input, seen)
        self.threshold = threshold
        self._recent_images = RecentImages()
        self._has_warned = False

    @property
    def classes(self) -> list[str]:
        """The class names, which a Prediction's `labels` index."""
        return [category.name for category in self.model.classes]

    @property
    def keypoints(self) -> list[str]:
        """The keypoint names, in the order of a Prediction's `keypoints`."""
        return list(self.model.config.keypoint_names)

    @property
    def is_rotated(self) -> bool:
        """Whether it was trained on rotated boxes."""
        head = self.model.config.mask_head
        return head is not None and head.rotated_boxes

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

        threshold = self._threshold(threshold)
        results = self._for_mosaics_too.in_order(samples(), threshold)
        for found in results:
            self._check_for_a_cut(found.prediction, threshold, "an image")
        input = self.model.config.input
        predictions = [
            replace(found.prediction, read_image=readers[found.index], input=input, is_rotated=self.is_rotated)
            for found in results
        ]
        return predictions[0] if is_one else predictions

    def stream(self, samples: Iterable[Sample], threshold: float | None = None) -> Iterator[tuple[Sample, Prediction]]:
        """Yield each sample with its Prediction as soon as its batch is done, so not in order."""
        waiting = {}

        def remembered() -> Iterator[Sample]:
            for index, sample in enumerate(samples):
                waiting[index] = sample
                yield sample

        threshold = self._threshold(threshold)
        for found in self._for_mosaics_too(remembered(), threshold):
            name = waiting[found.index].name
            self._check_for_a_cut(found.prediction, threshold, f"frame {name}" if name.isdigit() else name)
            yield waiting.pop(found.index), replace(found.prediction, is_rotated=self.is_rotated)

    def pixels(self, image: ImageLike) -> np.ndarray:
        """Read or convert an image to uint8 [H, W, bands]. A gray image serves for RGB."""
        return _pixels_or_mosaic(image, self.model.config.input, self._cut)

    @property
    def _for_mosaics_too(self) -> ImageDetector:
        return TiledInMosaics(self.detector, self._cut.tiles) if self._cut else self.detector

    def _check_for_a_cut(self, prediction: Prediction, threshold: float, name: str) -> None:
        # A threshold of 0 asks for the best `max_detections`, whatever they score.
        if not self._has_warned:
            self._has_warned = warn_of_a_cut(self.detector, prediction.cut_score, threshold or LOWEST_EXTRA_SCORE, name)

    def _threshold(self, given: float | None) -> float:
        return checked_threshold(self.threshold if given is None else given)

    def _decode(self, image: ImageLike) -> tuple[np.ndarray, Callable[[], np.ndarray]]:
        """The pixels, and how to get them again for drawing. A file is read again, so its Prediction stays small."""
        pixels = self.pixels(image)
        if not isinstance(image, str | os.PathLike):
            return pixels, self._recent_images.hold(pixels)
        path = Path(os.fsdecode(image)).expanduser().absolute()
        return pixels, partial(_pixels_or_mosaic, path, self.model.config.input, self._cut)


def _pixels_or_mosaic(image: ImageLike, config: InputConfig, cut: MosaicTiles | None) -> np.ndarray:
    """A Mosaic is only ever cut into tiles, which uses no more of an array than a Mosaic has."""
    if isinstance(image, str | os.PathLike):
        mosaic = open_mosaic(Path(os.fsdecode(image)).expanduser(), config, cut)
        if mosaic:
            return cast(np.ndarray, mosaic)
    return as_pixels(image, config)


def _is_one_image(image: object) -> bool:
    if isinstance(image, np.ndarray | Tensor):
        return image.ndim != 4
    return isinstance(image, str | bytes | os.PathLike | dict) or not isinstance(image, Iterable)
