"""Turns each kind of image that a user may pass to a Predictor into one kind of array, and keeps the latest."""

import os
import threading
import weakref
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from detkit.config.model import InputConfig
from detkit.data.images.decoding import DECODE_ERRORS, has_16_bits, read_content, read_stored_pixels, stored_pixels_of
from detkit.data.images.pixel_range import OVERSHOOT, TWELVE_BITS, checked_uint8
from detkit.errors import DataError, DetkitError

ImageLike = str | Path | Image.Image | np.ndarray | Tensor
FIX = "give a file, a Pillow image, an array [H, W, {bands}] or a tensor [{bands}, H, W], uint8 or floats from 0 to 1"

MOST_BYTES = 256 << 20


def as_pixels(image: ImageLike, config: InputConfig) -> np.ndarray:
    """A file, Pillow image, array or tensor as uint8 [H, W, bands], or else a DataError.

    16-bit or float pixels that would come out white or black are refused.
    """
    if isinstance(image, str | os.PathLike):
        path = Path(os.fsdecode(image)).expanduser()
        return checked_uint8(read_stored_pixels(path, config), config.white_level, path)
    if isinstance(image, Image.Image):
        pixels = stored_pixels_of(image, config)
        _refuse_lost_low_bytes(image, pixels)
        return checked_uint8(pixels, config.white_level)

    fix = FIX.format(bands=config.bands)
    if not isinstance(image, np.ndarray | Tensor):
        raise DataError(f"the image is of type {type(image).__name__}", fix=fix)

    array = _from_array_or_tensor(image, config.bands)
    if array is None:
        raise DataError(f"the image is {image.dtype} {list(image.shape)}", fix=fix)

    white_level = config.white_level
    if isinstance(image, Tensor) and image.is_floating_point():
        if not np.isfinite(array).all():
            raise DataError("the image holds NaN or infinity", fix="look for a division by zero in its transforms")
        if array.max() <= 1 + OVERSHOOT:  # torchvision's convention, whatever the files' depth was
            white_level = None
    return checked_uint8(array, white_level)


def _from_array_or_tensor(image: np.ndarray | Tensor, bands: int) -> np.ndarray | None:
    """[H, W, bands] with the image's own values, or None if its shape or dtype does not suit."""
    if isinstance(image, np.ndarray):
        pixels = image
    elif image.ndim == 3:
        pixels = _from_tensor(image)
    else:
        return None

    is_gray = pixels.ndim == 2 or pixels.shape[2:] == (1,)
    if is_gray and bands == 3:
        pixels = np.atleast_3d(pixels).repeat(3, axis=2)

    is_usable = pixels.dtype.kind in "uif" and pixels.shape[2:] == (bands,) and pixels.size > 0
    return pixels if is_usable else None


def _from_tensor(image: Tensor) -> np.ndarray:
    """[C, H, W] -> [H, W, C]."""
    image = image.detach().cpu()
    if image.is_floating_point():
        image = image.to(torch.float32)  # NumPy has no bfloat16
    return image.permute(1, 2, 0).contiguous().numpy()


def _refuse_lost_low_bytes(image: Image.Image, pixels: np.ndarray) -> None:
    """Pillow opens 16-bit colours as their high bytes, which leaves 12-bit data nearly black."""
    file = getattr(image, "filename", "")
    if not file or image.mode not in ("RGB", "RGBA") or pixels.max() > TWELVE_BITS >> 8:
        return
    with suppress(*DECODE_ERRORS):  # the file may be gone by now
        if has_16_bits(read_content(Path(file)), image):
            what = "Pillow has kept only the high bytes of this 16-bit image, which are nearly black"
            raise DataError(what, file, "give the file's path, and set model.input.white_level")


class HeldImage:
    """Call it for the pixels, uint8 [H, W, bands], until `RecentImages` has taken them away."""

    def __init__(self, pixels: np.ndarray) -> None:
        self.pixels: np.ndarray | None = pixels

    def __call__(self) -> np.ndarray:
        pixels = self.pixels
        if pixels is None:
            what = f"this prediction's image is gone: only the last {MOST_BYTES >> 20} MiB of images are kept"
            raise DetkitError(what, fix="give the image again, as in found.plot(image)")
        return pixels


class RecentImages:
    """Holds the images that came as pixels, not as files, so that their Predictions can draw themselves.

    It keeps within MOST_BYTES, or the Predictions of a long video would keep all its frames. Threads may share it.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held: deque[tuple[weakref.ref[HeldImage], int]] = deque()  # oldest first, with their bytes
        self._bytes = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return RecentImages, ()  # a lock cannot be pickled

    def hold(self, pixels: np.ndarray) -> HeldImage:
        """Keep a copy, since a camera's loop fills the same array again. The newest is always kept."""
        image = HeldImage(pixels.copy())
        with self._lock:
            self._held.append((weakref.ref(image), pixels.nbytes))
            self._bytes += pixels.nbytes
            while self._bytes > MOST_BYTES and len(self._held) > 1:
                self._release_oldest()
        return image

    def _release_oldest(self) -> None:
        reference, size = self._held.popleft()
        self._bytes -= size
        if image := reference():
            image.pixels = None
