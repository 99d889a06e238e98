"""Scale jitter, random crops and rotation: chooses a training image's scale, window and angle.

All three are chosen before any pixel is touched, so that only the pixels to keep are resampled. It is
the window that rotates on the image, so a crop's corners show real pixels wherever the image has some.

A `matrix` here is float64 [2, 3], and maps the scaled image's x and y to the rotated window's.
"""

import math
from dataclasses import replace

import cv2
import numpy as np
from numpy.random import Generator

from detkit.config.augment import AugmentConfig
from detkit.config.model import InputConfig
from detkit.data.images.scaling import input_scale, resized_size, scale_quickly, scaled_size
from detkit.data.transforms.geometry import OPENCV_BANDS, crop_instances, moved_if_seen, touches_window, view
from detkit.structures.fields import Affine, move_points
from detkit.structures.instances import Instances, Sample
from detkit.structures.masks import Bitmap, Size, Window

# With tiles and in a mosaic, this share of the crops is placed on an object, since the others may all be empty.
ON_AN_OBJECT = 0.7


def happens(chance: float, random: Generator) -> bool:
    """True with the probability `chance`.

    A chance of 0 draws nothing, so an augmentation that is off leaves the others as they are.
    """
    return chance > 0 and random.random() < chance


def crop_size(config: AugmentConfig, input: InputConfig) -> Size | None:
    """The fixed size that training images are cropped to: `augment.crop`, or else a tile's."""
    if config.crop:
        return config.crop
    if input.tiles:
        return input.tiles.size, input.tiles.size
    return None


def blank_colour(input: InputConfig) -> np.ndarray:
    """The pixel, uint8 [C], for where a sample shows no image. Normalised it is zero, as padding is."""
    mean = np.array(input.for_each_channel(input.mean))
    if input.channels == "bgr":
        mean = mean[::-1]
    return np.broadcast_to(mean, input.bands).round().clip(0, 255).astype(np.uint8)


class Framing:
    """Takes samples at their original size, and returns random views with their masks as Bitmaps."""

    def __init__(self, config: AugmentConfig, input: InputConfig) -> None:
        self._config = config
        self._input = input
        self._crop = crop_size(config, input)

    def __call__(self, sample: Sample, random: Generator) -> Sample:
        """A view that is a training sample by itself."""
        return self.part(sample, None, ON_AN_OBJECT if self._input.tiles else 0, random)

    def usual_size(self, sample: Sample) -> Size:
        """The size of a sample's view without scale jitter."""
        return _smaller(resized_size(sample.size, self._input), self._crop)

    def part(self, sample: Sample, largest: Size | None, on_an_object: float, random: Generator) -> Sample:
        """A view that is no larger than `largest`, and lies on an object with the probability `on_an_object`."""
        config = self._config
        lowest, highest = config.scale_jitter
        jitter = random.uniform(lowest, highest) if lowest < highest else lowest

        fractions = np.ones(2)  # of the height and the width, which the random crop keeps
        if config.random_crop and happens(config.random_crop.chance, random):
            fractions = random.uniform(config.random_crop.min_side, 1, size=2)

        # The whole image is scaled so that the random crop's part of it gets the input size.
        height, width = sample.size
        scale = jitter * input_scale((height * fractions[0], width * fractions[1]), self._input)
        scaled = scaled_size(sample.size, scale, self._input)

        kept_height, kept_width = np.ceil(fractions * scaled).astype(int).tolist()
        kept = _smaller(_smaller((kept_height, kept_width), self._crop), largest)
        window = _random_window(sample, scale, scaled, kept, on_an_object, random)

        angle = random.uniform(-config.rotation, config.rotation) if config.rotation else 0
        if angle:
            return rotated_view(sample, scaled, window, angle, self._input, config.min_visible)
        return view(sample, scaled, window, self._input, config.min_visible, scale_quickly)


def _smaller(size: Size, limit: Size | None) -> Size:
    if limit is None:
        return size
    return min(size[0], limit[0]), min(size[1], limit[1])


def _random_window(
    sample: Sample, scale: float, scaled: Size, kept: Size, on_an_object: float, random: Generator
) -> Window:
    """Place a window of size `kept` in the sample's image, once `scale` has made it `scaled`.

    With the probability `on_an_object` it lies on an object's centre, and otherwise anywhere.
    """
    room = np.subtract(scaled, kept)  # y, x
    corner = np.array([random.integers(spare + 1) if spare else 0 for spare in room])

    boxes = sample.instances.boxes[~sample.instances.crowd]
    if len(boxes) and happens(on_an_object, random):
        box = random.choice(boxes)
        centre = box.reshape(2, 2).mean(0)[::-1] * scale  # y, x
        centre_in_window = random.uniform(0.1, 0.9, size=2) * kept
        corner = (centre - centre_in_window).clip(0, room).astype(int)

    y0, x0 = corner.tolist()
    height, width = kept
    return Window(x0, y0, x0 + width, y0 + height)


def rotated_view(
    sample: Sample, size: Size, window: Window, angle: float, input: InputConfig, min_visible: float
) -> Sample:
    """Like `view`, but the image is rotated anticlockwise by `angle` degrees about the window's centre."""
    centre = ((window.x0 + window.x1) / 2, (window.y0 + window.y1) / 2)
    matrix = cv2.getRotationMatrix2D(centre, angle, 1)
    matrix[:, 2] -= (window.x0, window.y0)

    height, width = window.size
    frame = Window(0, 0, width, height)
    source = _source_window(matrix, frame, size)
    pixels = scale_quickly(sample.image, size, source, input)
    image = _warp_image(pixels, _between_pixels(matrix, source[:2], (0, 0)), window.size, blank_colour(input))

    scaled = moved_if_seen(sample.instances, Affine.resize(sample.size, size), source)
    rotated = _rotate_instances(scaled, matrix)
    instances = crop_instances(rotated[touches_window(rotated.boxes, frame)], frame, min_visible)
    return replace(sample, image=image, instances=instances)


def _source_window(matrix: np.ndarray, frame: Window, size: Size) -> Window:
    """The part of an image of `size` that the rotated `frame` covers, and a pixel more to interpolate."""
    x0, y0, x1, y1 = _around_corners(np.array([frame]), cv2.invertAffineTransform(matrix))[0].tolist()
    return Window(
        max(math.floor(x0) - 1, 0),
        max(math.floor(y0) - 1, 0),
        min(math.ceil(x1) + 1, size[1]),
        min(math.ceil(y1) + 1, size[0]),
    )


def _rotate_instances(instances: Instances, matrix: np.ndarray) -> Instances:
    """Rotate objects whose masks are Bitmaps. They are not yet cut to the window.

    A box alone does not say how its object fills it, so the rotated box is only an estimate. The
    object's keypoints improve on that, and its mask replaces it.
    """
    rotated = instances.moved(Affine(matrix, lambda mask: _rotate_mask(mask, matrix)))
    boxes = _around_keypoints(rotated.boxes, rotated.keypoints, _is_in_its_box(instances))
    for row, mask in enumerate(rotated.masks):
        if mask is not None and mask.area():
            boxes[row] = mask.extent()
    # A region to ignore may be full to its corners.
    boxes[instances.crowd] = _around_corners(instances.boxes[instances.crowd], matrix)
    return replace(rotated, boxes=boxes)


def _around_corners(boxes: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """The boxes [N, 4] around the rotated `boxes` [N, 4]."""
    corners = move_points(boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]], matrix)  # [N, 4, 2]
    return np.hstack([corners.min(1), corners.max(1)])


def _around_keypoints(boxes: np.ndarray, keypoints: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Grow `boxes` [N, 4] to hold those of their `keypoints` [N, P, 3] for which `counts` [N, P]."""
    points = keypoints[..., :2]
    lowest = points.min(1, where=counts[..., None], initial=np.inf)
    highest = points.max(1, where=counts[..., None], initial=-np.inf)
    return np.hstack([np.minimum(boxes[:, :2], lowest), np.maximum(boxes[:, 2:], highest)])


def _is_in_its_box(instances: Instances) -> np.ndarray:
    """Which keypoints are labelled and lie in their object's box, bool [N, P]."""
    points = instances.keypoints[..., :2]
    boxes = instances.boxes[:, None]
    is_inside = ((points >= boxes[..., :2]) & (points <= boxes[..., 2:])).all(2)
    return is_inside & (instances.keypoints[..., 2] > 0)


def _rotate_mask(mask: Bitmap, matrix: np.ndarray) -> Bitmap:
    """The smallest Bitmap that holds the rotated mask. It may reach beyond the window."""
    around = _around_corners(np.array([mask.extent()]), matrix)[0]
    x0, y0 = np.floor(around[:2]).astype(int).tolist()
    x1, y1 = np.ceil(around[2:]).astype(int).tolist()

    levels = np.ascontiguousarray(mask.pixels) * np.uint8(255)
    warped = cv2.warpAffine(levels, _between_pixels(matrix, (mask.x0, mask.y0), (x0, y0)), (x1 - x0, y1 - y0))
    return Bitmap.crop(warped > 127).moved(x0, y0)


def _warp_image(image: np.ndarray, matrix: np.ndarray, size: Size, blank: np.ndarray) -> np.ndarray:
    """Warp uint8 [H, W, C] to `size`. What lies outside the image gets the colour `blank` [C]."""
    groups = []
    for start in range(0, image.shape[2], OPENCV_BANDS):
        bands = slice(start, start + OPENCV_BANDS)
        groups.append(cv2.warpAffine(image[..., bands], matrix, size[::-1], borderValue=blank[bands].tolist()))
    return np.dstack(groups)


def _between_pixels(matrix: np.ndarray, old_origin: tuple[int, ...], new_origin: tuple[int, ...]) -> np.ndarray:
    """`matrix` for OpenCV: between the indices of two arrays whose corners lie at these x and y."""
    first_centre = move_points(np.add(old_origin, 0.5), matrix)
    return np.c_[matrix[:, :2], first_centre - new_origin - 0.5]
