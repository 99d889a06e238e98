"""Resizing and augmenting a sample, image and objects together."""

from dataclasses import replace

import cv2
import numpy as np
from PIL import Image

from detkit.config.model import InputConfig
from detkit.config.schema import AugmentConfig
from detkit.structures.instances import Sample
from detkit.structures.masks import Size


def augment(sample: Sample, input: InputConfig, config: AugmentConfig, random: np.random.Generator) -> Sample:
    sample = resize(sample, input, random.uniform(*config.scale_jitter))
    return flip(sample) if random.random() < config.flip else sample


def resized_size(size: Size, config: InputConfig, jitter: float = 1.0) -> Size:
    """The size at which the short side is as configured, or else the long side is at its limit."""
    scale = jitter * min(config.short_side / min(size), config.max_side / max(size))
    rounding = 0.0 if config.resize == "torchvision" else 0.5
    return max(1, int(size[0] * scale + rounding)), max(1, int(size[1] * scale + rounding))


def resize(sample: Sample, config: InputConfig, jitter: float = 1.0) -> Sample:
    """Scale a sample to the model's input size. Its masks become box-local bitmaps."""
    size, instances = sample.size, sample.instances
    height, width = new_size = resized_size(size, config, jitter)
    if new_size == size:
        image = sample.image
    elif config.resize == "torchvision":
        image = cv2.resize(sample.image, (width, height), interpolation=cv2.INTER_LINEAR)  # no antialiasing
    else:
        image = np.asarray(Image.fromarray(sample.image).resize((width, height), Image.Resampling.BILINEAR))
    boxes = instances.boxes * np.tile([width / size[1], height / size[0]], 2)
    masks = np.fromiter((mask and mask.rasterise(size, new_size) for mask in instances.masks), dtype=object)
    return Sample(sample.name, image, replace(instances, boxes=boxes.astype(np.float32), masks=masks))


def flip(sample: Sample) -> Sample:
    """Mirror a resized sample left to right."""
    width, instances = sample.size[1], sample.instances
    x0, y0, x1, y1 = instances.boxes.T
    boxes = np.stack([width - x1, y0, width - x0, y1], axis=1)
    masks = np.fromiter((mask and mask.flipped(width) for mask in instances.masks), dtype=object)
    return Sample(sample.name, cv2.flip(sample.image, 1), replace(instances, boxes=boxes, masks=masks))
