"""The training augmentations in order: crop or mosaic, paste, flip, rotate, colour, then the user's own."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Protocol

import cv2
import numpy as np
from numpy.random import Generator

from detkit.config.augment import AugmentConfig, ColourConfig
from detkit.config.importing import build_part
from detkit.config.model import InputConfig
from detkit.data.transforms.framing import Framing, blank_colour, happens
from detkit.data.transforms.geometry import SideSwap, flip, quarter_turn, vertical_flip
from detkit.data.transforms.mixing import copy_paste, mosaic
from detkit.errors import ConfigError
from detkit.structures.instances import LUMA_WEIGHTS, Sample

LUMA = np.array(LUMA_WEIGHTS)
Transform = Callable[[Sample, Generator], Sample]


class OtherImages(Protocol):
    """Draws the training samples, at their original size, that a sample is mixed with."""

    def any(self, random: Generator) -> Sample: ...

    def with_masks(self, random: Generator) -> Sample: ...


class Augmentation:
    """Resizes a training sample and changes it at random, as the config's `augment` section says.

    `classes` and `keypoints` are the model's names, from which a flip knows what to swap. Without
    `others` there is nothing to mix a sample with, so there is neither mosaic nor copy-paste.
    """

    def __init__(
        self,
        config: AugmentConfig,
        input: InputConfig,
        classes: Sequence[str],
        keypoints: Sequence[str] = (),
        others: OtherImages | None = None,
    ) -> None:
        self._config = config
        self._input = input
        self._others = others
        self._frame = Framing(config, input)
        self._swap_sides = SideSwap(config, classes, keypoints)
        self._user_transforms = [_load_albumentations(config, classes, keypoints)] if config.albumentations else []
        self._user_transforms += [build_part(part, "augment.transforms", object) for part in config.transforms]

    def __call__(self, sample: Sample, random: Generator) -> Sample:
        """Take a sample at its original size. Return it resized, with its masks as Bitmaps.

        All the steps draw from `random`, so reordering them changes every seeded run.
        """
        config = self._config
        if self._others is not None and happens(config.mosaic, random):
            others = [self._others.any(random) for _ in range(3)]
            sample = mosaic([sample, *others], self._frame, blank_colour(self._input), random)
        else:
            sample = self._frame(sample, random)

        if self._others is not None and happens(config.copy_paste, random):
            donor = self._frame.part(self._others.with_masks(random), sample.size, on_an_object=1, random=random)
            sample = copy_paste(sample, self._random_flips(donor, random), config.min_visible, random)

        sample = self._random_flips(sample, random)
        if happens(config.quarter_turn, random):
            for _ in range(random.integers(1, 4)):
                sample = quarter_turn(sample)

        if config.colour != ColourConfig():
            sample = replace(sample, image=jitter_colour(sample.image, config.colour, random))
        for transform in self._user_transforms:
            sample = _apply_user_transform(transform, sample, random)
        return sample

    def _random_flips(self, sample: Sample, random: Generator) -> Sample:
        if happens(self._config.flip, random):
            sample = self._swap_sides(flip(sample))
        if happens(self._config.vertical_flip, random):
            sample = self._swap_sides(vertical_flip(sample))
        return sample


def jitter_colour(image: np.ndarray, config: ColourConfig, random: Generator) -> np.ndarray:
    """Change the colours of an image, uint8 [H, W, C], by random amounts.

    All four changes are affine in RGB, so together they take one pass over the pixels. An image
    with other bands than RGB has no saturation or hue.
    """
    brightness = random.uniform(1 - config.brightness, 1 + config.brightness)
    contrast = random.uniform(1 - config.contrast, 1 + config.contrast)
    saturation = random.uniform(1 - config.saturation, 1 + config.saturation)
    if image.shape[2] != 3:
        levels = brightness * (contrast * np.arange(256) + (1 - contrast) * image.mean())
        lookup_table = levels.round().clip(0, 255).astype(np.uint8)
        return lookup_table[image]

    # A shift of hue is a rotation about the gray axis, (1, 1, 1).
    angle = 2 * np.pi * random.uniform(-config.hue, config.hue)
    rotation, _ = cv2.Rodrigues(np.full(3, angle / np.sqrt(3)))
    # Saturation blends each pixel with its own gray, and contrast with the image's mean gray.
    saturate = saturation * np.eye(3) + (1 - saturation) * LUMA
    matrix = (contrast * saturate) @ rotation
    offset = ((1 - contrast) * LUMA) @ cv2.mean(image)[:3]

    affine = np.c_[matrix, np.full(3, offset)]  # [3, 4]
    return cv2.transform(image, brightness * affine)


def _apply_user_transform(transform: Transform, sample: Sample, random: Generator) -> Sample:
    changed = transform(sample, random)
    if not isinstance(changed, Sample):
        what = f"{type(transform).__name__} returned a {type(changed).__name__}"
        raise ConfigError(what, "augment.transforms", "return the sample, changed with dataclasses.replace")
    if changed.unlabelled is None:  # it may have built a new Sample, and forgotten these
        return replace(changed, unlabelled=sample.unlabelled)
    return changed


def _load_albumentations(config: AugmentConfig, classes: Sequence[str], keypoints: Sequence[str]) -> Transform:
    """The user's Albumentations pipeline. The library is optional and slow to import, so only this imports it."""
    # Otherwise each import asks the internet for a newer version. Loader workers inherit the variable.
    os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
    try:
        import_module("albumentations")
    except ImportError as error:
        fix = "pip install 'albumentations>=2.0.8', which is detkit's `albumentations` extra"
        raise ConfigError(f"Albumentations cannot be imported: {error}", "augment.albumentations", fix) from None

    from detkit.data.transforms.albumentations import load_pipeline

    return load_pipeline(config, classes, keypoints)
