"""Resizing, cropping, mirroring and turning a sample, image and objects together."""

from dataclasses import replace

import cv2
import numpy as np

from detkit.config.input import InputConfig
from detkit.data.input_size import resized_size
from detkit.data.scaling import Scale, scale_exactly
from detkit.structures.instances import Instances, Sample
from detkit.structures.masks import Bitmap, Size, Window

MIN_CUT_SIDE = 1.0  # a thinner sliver of an object is dropped


def resize(sample: Sample, config: InputConfig) -> Sample:
    """Scale a sample to the model's input size. Its masks become box-local bitmaps."""
    size = resized_size(sample.size, config)
    return view(sample, size, Window(0, 0, size[1], size[0]), config)


def view(
    sample: Sample,
    size: Size,
    window: Window,
    config: InputConfig,
    min_visible: float = 0.0,
    scale_pixels: Scale = scale_exactly,
) -> Sample:
    """The part `window` of a sample that is scaled to `size`.

    An object of which less than `min_visible` is left becomes a region to ignore: it is no background either.
    """
    old, instances = sample.size, sample.instances
    scale = size[1] / old[1], size[0] / old[0]
    boxes = (instances.boxes * np.tile(scale, 2)).astype(np.float32)
    instances = replace(instances, boxes=boxes, keypoints=(instances.keypoints * (*scale, 1)).astype(np.float32))
    if window.size != size:
        instances = instances[(boxes[:, :2] < window[2:]).all(1) & (boxes[:, 2:] > window[:2]).all(1)]
    masks = np.fromiter((mask and mask.rasterise(old, size) for mask in instances.masks), dtype=object)
    instances = replace(instances, masks=masks)
    if window.size != size:
        instances = _cut(instances, window, min_visible)
    return Sample(sample.name, scale_pixels(sample.image, size, window, config), instances)


def flip(sample: Sample) -> Sample:
    """Mirror a resized sample left to right."""
    width, instances = sample.size[1], sample.instances
    x0, y0, x1, y1 = instances.boxes.T
    boxes = np.stack([width - x1, y0, width - x0, y1], axis=1)
    masks = np.fromiter((mask and mask.flipped(width) for mask in instances.masks), dtype=object)
    keypoints = (instances.keypoints * (-1, 1, 1) + (width, 0, 0)).astype(np.float32)
    return Sample(
        sample.name, cv2.flip(sample.image, 1), replace(instances, boxes=boxes, masks=masks, keypoints=keypoints)
    )


def transpose(sample: Sample) -> Sample:
    """Swap a resized sample's x and y."""
    instances = sample.instances
    masks = np.fromiter((mask and mask.transposed() for mask in instances.masks), dtype=object)
    boxes, keypoints = instances.boxes[:, [1, 0, 3, 2]], instances.keypoints[..., [1, 0, 2]]
    image = cv2.transpose(sample.image) if sample.image.shape[2] <= 4 else sample.image.swapaxes(0, 1).copy()
    return Sample(sample.name, image, replace(instances, boxes=boxes, masks=masks, keypoints=keypoints))


def vertical_flip(sample: Sample) -> Sample:
    return transpose(flip(transpose(sample)))


def quarter_turn(sample: Sample) -> Sample:
    """Clockwise."""
    return flip(transpose(sample))


def _cut(instances: Instances, window: Window, min_visible: float) -> Instances:
    """The objects in a window's own pixels. A cut box shrinks to what is left of its mask."""
    whole = instances.boxes - np.array(window[:2] * 2, np.float32)
    boxes = whole.clip(0, np.array(window.size[::-1] * 2, np.float32))
    is_cut, visible = (boxes != whole).any(1), _area(boxes) / _area(whole)
    masks = np.fromiter((mask and mask.within(window) for mask in instances.masks), dtype=object)
    for row in np.flatnonzero(is_cut):
        before: Bitmap | None = instances.masks[row]
        if before is not None and (area := before.area()):
            visible[row], extent = masks[row].area() / area, masks[row].extent()
            boxes[row] = np.r_[np.maximum(boxes[row, :2], extent[:2]), np.minimum(boxes[row, 2:], extent[2:])]
    is_left = (boxes[:, 2:] - boxes[:, :2] >= MIN_CUT_SIDE).all(1) & (visible > 0)
    crowd = instances.crowd | (visible < min_visible)
    keypoints = instances.keypoints - np.array([*window[:2], 0], np.float32)
    keypoints[..., 2] *= ((keypoints[..., :2] >= 0) & (keypoints[..., :2] <= window.size[::-1])).all(2)
    return replace(instances, boxes=boxes, crowd=crowd, masks=masks, keypoints=keypoints)[is_left | ~is_cut]


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)
