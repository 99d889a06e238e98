"""Turns each kind of image that a user may pass to a Predictor into one kind of array, and keeps the latest."""

import io
import logging
import os
import threading
import weakref
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from detkit.config.model import InputConfig
from detkit.data.images.bands import Picture, UnreadableBands, choose_bands, picture_of_array
from detkit.data.images.decoding import DECODE_ERRORS, has_16_bits, pages_of, read_content, reading, render, stored_in
from detkit.data.interop.tensor_lists import channels_last
from detkit.data.pixel_range import OVERSHOOT, TWELVE_BITS, Span, is_white_below_1
from detkit.errors import DataError, DetkitError, printable

log = logging.getLogger(__name__)

ImageLike = str | Path | Image.Image | np.ndarray | Tensor
FIX = "give a file, a Pillow image, an array [H, W, {bands}] or a tensor [{bands}, H, W], uint8 or floats from 0 to 1"

MOST_BYTES = 256 << 20


def as_pixels(image: ImageLike, config: InputConfig) -> np.ndarray:
    """A file, Pillow image, array or tensor as uint8 [H, W, bands], or else a DataError."""
    if isinstance(image, str | os.PathLike):
        path = Path(os.fsdecode(image)).expanduser()
        return checked(_from_file(path, config), config, path)

    fix = FIX.format(bands=config.bands)
    if not isinstance(image, Image.Image | np.ndarray | Tensor):
        raise DataError(f"the image is of type {type(image).__name__}", fix=fix)
    try:
        picture = _from_pillow(image, config) if isinstance(image, Image.Image) else _from_array(image, config, fix)
    except UnreadableBands as error:
        raise DataError(f"the image cannot be used: {error}", fix=f"{error.fix}; or {fix}") from None

    if isinstance(image, Tensor) and image.is_floating_point():
        if not image.isfinite().all():
            raise DataError("the image holds NaN or infinity", fix="look for a division by zero in its transforms")
        # torchvision's convention, whatever the files' depth was
        if image.max() <= 1 + OVERSHOOT and config.black_level >= 0 and not is_white_below_1(config):
            config = config.model_copy(update={"white_level": None})
    return checked(picture, config)


def checked(picture: Picture, config: InputConfig, path: Path | None = None) -> np.ndarray:
    """`render`, for an image that no dataset check has seen. If it would come out blank, a DataError names `path`.

    The levels are not guessed from one image, which would make a dark one bright.
    """
    if picture.unread_bands:
        what = "it has more bands than the colours that the model reads"
        _warn(what, path, "choose them, as in model.input.use_bands=[1,2,3], or [1] for gray")

    span = Span.of(picture.pixels)
    if span and (fault := span.fault(config)):
        what = f"the image would come out {fault}: {span.describe(config)}"
        fix = f"set {span.levels.as_overrides()}, or model.input.white_level=per_image for images that differ"
        if span.is_float and span.low < 0:
            fix = f"give pixels that are not normalised: detkit does that; or {fix}"

        has_no_level = config.white_level is None
        is_another_depth = span.levels == (0, 1) if span.is_float else has_no_level and span.high <= TWELVE_BITS
        if is_another_depth and not span.is_float:
            fix += "; or model.input.white_level=65535 if it is that dark"
        if fault in ("white", "black") or is_another_depth:
            raise DataError(what, path or "", fix)
        _warn(what, path, fix)
    return render(picture, config)


def _from_file(path: Path, config: InputConfig) -> Picture:
    with reading(path):
        first, *others = pages_of(io.BytesIO(read_content(path)), config, splits_channels=True)
        if others:
            fix = "run detkit predict on it, or give its pages: PIL.ImageSequence.all_frames(PIL.Image.open(path))"
            raise DataError("this file has several pages, and one image is needed", path, fix)
        return choose_bands(first(), config)


def _from_array(image: np.ndarray | Tensor, config: InputConfig, fix: str) -> Picture:
    what = f"the image is {image.dtype} {list(image.shape)}"
    array = channels_last(image) if isinstance(image, Tensor) and image.ndim == 3 else image
    if isinstance(array, Tensor) or array.ndim not in (2, 3) or array.dtype.kind not in "uif" or array.size == 0:
        raise DataError(what, fix=fix)
    if array.ndim == 3 and array.shape[0] <= 4 < array.shape[2] != config.bands:
        raise DataError(f"{what}, with its axes in another order", fix=fix)
    return picture_of_array(np.atleast_3d(array), config)


def _from_pillow(image: Image.Image, config: InputConfig) -> Picture:
    """Pillow opens 16-bit colours as their high bytes, which are right only if white is 65535."""
    picture = choose_bands(stored_in(image, config), config)
    file = getattr(image, "filename", "")
    if not file or image.mode not in ("RGB", "RGBA") or config.white_level == 65535:
        return picture
    if config.white_level is not None or picture.pixels.max() <= TWELVE_BITS >> 8:
        with suppress(*DECODE_ERRORS):  # the file may be gone by now
            if has_16_bits(read_content(Path(file)), image):
                what = "Pillow has kept only the high bytes of this 16-bit image"
                raise DataError(what, file, "give the file's path")
    return picture


def _warn(what: str, path: Path | None, fix: str) -> None:
    place = f"{printable(str(path))}: " if path else ""
    log.warning("%s%s\n  fix: %s", place, what, fix)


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
