"""Resizing, cropping, flips and tiles. Each changes a sample's image and objects together, and none is random."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import cv2
import numpy as np

from detkit.config.augment import AugmentConfig
from detkit.config.model import InputConfig, TilesConfig
from detkit.data.images.scaling import Scale, resized_size, scale_exactly
from detkit.data.mirrors import keypoint_pairs, swapped
from detkit.structures.fields import Affine, Boxes
from detkit.structures.instances import Instances, Sample
from detkit.structures.masks import Bitmap, Size, Window

MIN_CUT_SIDE = 1.0  # in pixels; a thinner sliver of an object is dropped
OPENCV_BANDS = 4  # the most bands that all of OpenCV's functions take


def resize(sample: Sample, config: InputConfig) -> Sample:
    """Scale a sample to the model's input size. Its masks become box-local Bitmaps."""
    height, width = resized_size(sample.size, config)
    return view(sample, (height, width), Window(0, 0, width, height), config)


def view(
    sample: Sample,
    size: Size,
    window: Window,
    config: InputConfig,
    min_visible: float = 0.0,
    scale_pixels: Scale = scale_exactly,
) -> Sample:
    """Scale a sample to `size`, and keep `window` of the result. Its masks become Bitmaps.

    An object of which the window leaves less than `min_visible` becomes a region to ignore.
    """
    scaling = Affine.resize(sample.size, size)
    if window.size == size:
        instances = sample.instances.moved(scaling)
    else:
        instances = crop_instances(moved_if_seen(sample.instances, scaling, window), window, min_visible)
    return replace(sample, image=scale_pixels(sample.image, size, window, config), instances=instances)


def moved_if_seen(instances: Instances, affine: Affine, window: Window) -> Instances:
    """Move the objects whose boxes then reach into `window`, and drop the others without drawing their masks."""
    return instances[touches_window(Boxes().moved(instances.boxes, affine), window)].moved(affine)


def touches_window(boxes: np.ndarray, window: Window) -> np.ndarray:
    """Which of `boxes` [N, 4] reach into the window, bool [N]."""
    starts_before_its_end = (boxes[:, :2] < (window.x1, window.y1)).all(1)
    ends_after_its_start = (boxes[:, 2:] > (window.x0, window.y0)).all(1)
    return np.logical_and(starts_before_its_end, ends_after_its_start)


def crop_instances(instances: Instances, window: Window, min_visible: float) -> Instances:
    """Cut objects, whose masks are Bitmaps, to a window, and move them into its coordinates.

    A cut box shrinks to what is left of its mask. An object of which less than `min_visible` is
    left becomes a region to ignore, since it is not background either.
    """
    cropped = instances.cropped(window)
    uncut = instances.boxes - np.array([window.x0, window.y0, window.x0, window.y0], np.float32)
    is_cut = (cropped.boxes != uncut).any(1)

    visible = _area(cropped.boxes) / _area(uncut)
    remnants = {}
    for row in np.flatnonzero(is_cut).tolist():
        mask: Bitmap | None = instances.masks[row]
        if mask is not None and (area := mask.area()):
            remnants[row] = cropped.masks[row]
            visible[row] = remnants[row].area() / area
    return keep_visible(cropped, remnants, is_cut, visible, min_visible)


def keep_visible(
    instances: Instances, remnants: dict[int, Bitmap], is_cut: np.ndarray, visible: np.ndarray, min_visible: float
) -> Instances:
    """Decide what becomes of objects of which a crop or a paste has left the share `visible` [N].

    `remnants` are the pixels that are left, by row, and those boxes shrink to them. An object with
    less than `min_visible` becomes a region to ignore. One that `is_cut` [N] to a sliver is dropped.
    """
    boxes = instances.boxes.copy()
    for row, remnant in remnants.items():
        extent = remnant.extent()
        boxes[row, :2] = np.maximum(boxes[row, :2], extent[:2])
        boxes[row, 2:] = np.minimum(boxes[row, 2:], extent[2:])

    survives_cut = (boxes[:, 2:] - boxes[:, :2] >= MIN_CUT_SIDE).all(1) & (visible > 0)
    return replace(instances, boxes=boxes, crowd=instances.crowd | (visible < min_visible))[survives_cut | ~is_cut]


def _area(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2:] - boxes[:, :2]).prod(1)


def flip(sample: Sample) -> Sample:
    """Mirror a resized sample left to right. Labels and the keypoints' order are left to `SideSwap`."""
    _, width, bands = sample.image.shape
    image = cv2.flip(sample.image, 1) if bands <= OPENCV_BANDS else sample.image[:, ::-1].copy()
    return replace(sample, image=image, instances=sample.instances.moved(Affine.flip(width)))


def vertical_flip(sample: Sample) -> Sample:
    """Mirror a resized sample top to bottom. Labels and the keypoints' order are left to `SideSwap`."""
    instances = sample.instances.moved(Affine.vertical_flip(len(sample.image)))
    return replace(sample, image=sample.image[::-1].copy(), instances=instances)


def quarter_turn(sample: Sample) -> Sample:
    """Rotate a resized sample clockwise by 90 degrees."""
    height, _, bands = sample.image.shape
    if bands <= OPENCV_BANDS:
        image = cv2.rotate(sample.image, cv2.ROTATE_90_CLOCKWISE)
    else:
        image = np.rot90(sample.image, -1).copy()
    return replace(sample, image=image, instances=sample.instances.moved(Affine.quarter_turn(height)))


class SideSwap:
    """Exchanges a flipped sample's left and right classes and keypoints.

    Either flip turns a right hand into a left one. A rotation does not.
    """

    def __init__(self, config: AugmentConfig, classes: Sequence[str], keypoints: Sequence[str]) -> None:
        self.new_labels = swapped(classes, config.swap_classes, "augment.swap_classes")
        pairs = keypoint_pairs(keypoints, config.swap_keypoints) if keypoints else []
        self.keypoint_order = swapped(keypoints, pairs, "augment.swap_keypoints")

    def __call__(self, sample: Sample) -> Sample:
        instances = sample.instances
        labels = self.new_labels[instances.labels]
        keypoints = instances.keypoints[:, self.keypoint_order]
        instances = replace(instances, labels=labels, keypoints=keypoints)

        # A swap is its own inverse, so the same table reorders the classes.
        unlabelled = None if sample.unlabelled is None else sample.unlabelled[self.new_labels]
        return replace(sample, instances=instances, unlabelled=unlabelled)


def tile_windows(size: Size, config: TilesConfig) -> list[Window]:
    """The windows that cover an image of `size`, in its own pixels: row by row, evenly spaced.

    Once scaled, none is larger than the configured size.
    """
    height, width = size
    side = math.floor(config.size / config.scale)
    rows = _spans(height, side, config.overlap)
    columns = _spans(width, side, config.overlap)
    return [Window(x0, y0, x1, y1) for y0, y1 in rows for x0, x1 in columns]


def tiles_of(sample: Sample, windows: Sequence[Window], config: InputConfig) -> Iterator[Sample]:
    """Cut each window out of a sample and resize it, one at a time.

    For the validation loss, cut objects count as they do in training by default.
    """
    min_visible = AugmentConfig().min_visible
    for window in windows:
        tile = view(sample, sample.size, window, config, min_visible)
        yield resize(tile, config)


def _spans(length: int, side: int, overlap: float) -> list[tuple[int, int]]:
    """The start and end of each tile along one axis. Neighbours share at least `overlap`."""
    longest_stride = math.floor(side * (1 - overlap))
    last_start = max(0, length - side)
    count = 1 + math.ceil(last_start / longest_stride)
    starts = np.linspace(0, last_start, count).round().astype(int).tolist()
    return [(start, min(start + side, length)) for start in starts]
