"""The size at which the model sees an image, and the scaling of its pixels to that size."""

import math
from collections.abc import Callable

import cv2
import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F

from detkit.config.model import InputConfig
from detkit.structures.masks import Size, Window

Scale = Callable[[np.ndarray, Size, Window, InputConfig], np.ndarray]


def resized_size(size: Size, config: InputConfig, jitter: float = 1.0) -> Size:
    """The (height, width) at which the model sees an image of `size`, times the scale `jitter`."""
    return scaled_size(size, jitter * input_scale(size, config), config)


def input_scale(size: tuple[float, float], config: InputConfig) -> float:
    """The factor that brings the short side to `short_side`, or the long side to `max_side`.

    The smaller one wins. With tiles, it is their scale, whatever the size.
    """
    if config.tiles:
        return config.tiles.scale
    return min(config.short_side / min(size), config.max_side / max(size))


def scaled_size(size: Size, scale: float, config: InputConfig) -> Size:
    """Multiply (height, width) by `scale`, and round as `config.resize` does, to at least 1."""
    rounding = 0.0 if config.resize == "torchvision" else 0.5  # torchvision rounds down
    height = int(size[0] * scale + rounding)
    width = int(size[1] * scale + rounding)
    return max(1, height), max(1, width)


def scale_exactly(image: np.ndarray, size: Size, window: Window, config: InputConfig) -> np.ndarray:
    """Scale uint8 [H, W, C] to `size`, and return the `window` of the result, as [h, w, C].

    This is for inference, where the bytes must equal those of the ONNX file and other frameworks.
    """
    if size == image.shape[:2]:
        return _crop(image, window)
    if config.resize == "pillow":
        return _scale_with_pillow(image, size, window)

    height, width = size
    scaled = cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)  # no antialiasing
    return _crop(scaled.reshape(height, width, -1), window)


def scale_quickly(image: np.ndarray, size: Size, window: Window, config: InputConfig) -> np.ndarray:
    """Scale an image for training, like `scale_exactly` but with torch's vectorised filter.

    It is the same filter as Pillow's, but it rounds some bytes differently.
    """
    needs_filter = config.resize == "pillow" and size != image.shape[:2]
    is_rgb = image.shape[2] == 3
    is_small_part = 4 * math.prod(window.size) < math.prod(size)  # only Pillow can skip the rest
    if not needs_filter or not is_rgb or is_small_part:
        return scale_exactly(image, size, window, config)

    writable = np.require(image, requirements=["C", "W"])
    batch = torch.from_numpy(writable)[None].permute(0, 3, 1, 2)  # [1, 3, H, W]
    scaled = F.interpolate(batch, size, mode="bilinear", antialias=True)
    return _crop(scaled[0].permute(1, 2, 0).numpy(), window)


def _crop(image: np.ndarray, window: Window) -> np.ndarray:
    return image[window.y0 : window.y1, window.x0 : window.x1]


def _scale_with_pillow(image: np.ndarray, size: Size, window: Window) -> np.ndarray:
    height, width = image.shape[:2]
    new_height, new_width = size
    source_box = (
        window.x0 * width / new_width,
        window.y0 * height / new_height,
        window.x1 * width / new_width,
        window.y1 * height / new_height,
    )

    def resize(pixels: np.ndarray) -> np.ndarray:
        picture = Image.fromarray(pixels)
        if window.size != size:
            return np.asarray(picture.resize(window.size[::-1], Image.Resampling.BILINEAR, source_box))
        # The width first. Left to itself, Pillow 13 begins with a tall image's height, and rounds differently.
        picture = picture.resize((new_width, height), Image.Resampling.BILINEAR)
        return np.asarray(picture.resize((new_width, new_height), Image.Resampling.BILINEAR))

    if image.shape[2] == 3:
        return resize(image)
    # One band at a time, since Pillow takes a fourth band for alpha.
    bands = [resize(band) for band in np.moveaxis(image, 2, 0)]
    return np.dstack(bands) if len(bands) > 1 else bands[0]
