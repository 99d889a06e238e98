"""Compares 16-bit and float pixels with their white level, for images that no dataset check has seen."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detkit.data.images.decoding import to_uint8, white_of
from detkit.errors import DataError, printable

log = logging.getLogger(__name__)

OVERSHOOT = 0.25  # resampling and sharpening leave values this far beyond black and white
TWELVE_BITS = 4095
FOURTEEN_BITS = 16383
USUAL_WHITES = (255, 1023, TWELVE_BITS, FOURTEEN_BITS, 65535)
FIX = "set model.input.white_level to the value that means white"


class PixelFacts(NamedTuple):
    """What the check of an image has measured, whichever levels and bands are chosen afterwards."""

    stored_bands: int = 3


def checked_uint8(pixels: np.ndarray, white_level: float | None, path: Path | None = None) -> np.ndarray:
    """`to_uint8`, but pixels that would come out white or black are a DataError at `path`.

    The range is not guessed from the image, which would make a dark one bright.
    """
    if pixels.dtype == np.uint8:
        return pixels
    if white_level is None:
        _check_default_range(pixels, path)
    else:
        _check_stated_range(pixels, white_level, path)
    return to_uint8(pixels, white_level)


def _check_default_range(pixels: np.ndarray, path: Path | None) -> None:
    is_float = pixels.dtype.kind == "f"
    white = white_of(is_float, None)
    lowest, highest = _finite_range(pixels)
    facts = f"the image's {pixels.dtype.name} values run from {lowest:g} to {highest:g}, not from 0 to {white:g}"
    likely_white = next((usual for usual in USUAL_WHITES if highest <= usual), highest)
    fix = f"{FIX}, such as {likely_white:g}"

    if lowest < -OVERSHOOT * white:
        fix = f"give pixels that are not normalised: detkit does that; or to make negative ones black, {FIX}"
        raise DataError(facts, path or "", fix)
    if highest > (1 + OVERSHOOT) * white:
        raise DataError(f"{facts}, so it would come out white", path or "", f"{fix}, or {white:g} to clip highlights")

    # Dark floats are just dark, but few cameras fill 16 bits.
    if is_float or highest <= 0 or highest > FOURTEEN_BITS:
        return
    fix = f"{fix}, or {white:g} if the image is that dark"
    if highest <= TWELVE_BITS:
        raise DataError(f"{facts}, so it would come out black", path or "", fix)
    _warn(f"{facts}, so it comes out dark", path, fix)


def _check_stated_range(pixels: np.ndarray, white: float, path: Path | None) -> None:
    """The user may mean to clip, but the level may also be one that the weights have for other images."""
    _, highest = _finite_range(pixels)
    facts = f"the image's {pixels.dtype.name} values end at {highest:g}, and white is {white:g}"

    is_from_0_to_1 = pixels.dtype.kind == "f" and 0 < highest <= 1 + OVERSHOOT
    if is_from_0_to_1 and white >= min(USUAL_WHITES):
        raise DataError(f"{facts}, so it would come out black", path or "", f"{FIX}, such as 1")
    if highest > white and np.mean(pixels > white) > 0.5:
        _warn(f"{facts}, so most of it is clipped", path, FIX)


def _finite_range(pixels: np.ndarray) -> tuple[float, float]:
    """The lowest and the highest value, without the NaN and infinity that stand for no data."""
    finite = pixels[np.isfinite(pixels)] if pixels.dtype.kind == "f" else pixels
    if not finite.size:
        return 0, 0
    return float(finite.min()), float(finite.max())


def _warn(what: str, path: Path | None, fix: str) -> None:
    place = f"{printable(str(path))}: " if path else ""
    log.warning("%s%s\n  fix: %s", place, what, fix)
