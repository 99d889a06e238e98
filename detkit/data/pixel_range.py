"""Measures 16-bit and float pixels, finds the black and white levels that suit them, and scales them to 8 bits."""

import math
from typing import NamedTuple

import numpy as np

from detkit.config.model import InputConfig

OVERSHOOT = 0.25  # resampling and sharpening leave values this far beyond black and white
TWELVE_BITS = 4095
USUAL_WHITES = (1, 255, 1023, TWELVE_BITS, 10_000, 16383, 65535)  # satellites store a reflectance of 1 as 10,000
NO_DATA = (0, -999, -9999, -32767, -32768, 32767, 65535)  # usual marks of a missing or a saturated pixel
DIM = 0.3  # an image that uses less of the range has at least two bits fewer
MOST_MEASURED = 1 << 19  # values of one image


class Levels(NamedTuple):
    """The values that become 0 and 255."""

    black: float
    white: float

    @property
    def width(self) -> float:
        return self.white - self.black

    @classmethod
    def covering(cls, low: float, high: float) -> "Levels":
        """Round levels for values from `low` to `high`: the camera's own if the values fill half of them."""
        is_signed = low < -0.1 * abs(high)
        is_on_an_offset = 2 / 3 * high < low < high
        if is_signed or is_on_an_offset:
            margin = 0.1 * ((high - low) or abs(low))
            digits = -math.floor(math.log10(margin))
            return cls(round(low - margin, digits), round(high + margin, digits))

        usual = (white for white in USUAL_WHITES if white / 2 <= high <= 1.05 * white)
        return cls(0, next(usual, float(f"{1.1 * high:.2g}") or 1))

    def as_overrides(self) -> str:
        return f"model.input.white_level={self.white:g} model.input.black_level={self.black:g}"


class Outliers(NamedTuple):
    """Values far above the rest of an image. They may be hot pixels, missing data, or small bright objects."""

    value: float
    pixels: float  # how many there are
    place: tuple[int, int]  # the x and y of one

    def fill_one_of(self, boxes: np.ndarray) -> bool:
        """Whether they may be a good part of one of the `boxes` [N, 4], which are x, y, width and height."""
        corners, sizes = boxes[:, :2], boxes[:, 2:]
        is_inside = ((corners - 1 <= self.place) & (self.place <= corners + sizes)).all(1)
        return bool((is_inside & (sizes.prod(1) <= 8 * self.pixels)).any())


class Span(NamedTuple):
    """The values that a 16-bit or float image uses, without its outliers."""

    low: float
    median: float
    high: float
    is_float: bool
    outliers: Outliers | None = None

    @classmethod
    def of(cls, pixels: np.ndarray) -> "Span | None":
        """Measure [H, W, bands]. None for 8 bits, which are never scaled, and for an image without data."""
        if pixels.dtype == np.uint8:
            return None
        step = math.ceil(math.sqrt(pixels.size / MOST_MEASURED))
        sample = pixels[::step, ::step].astype(np.float64)
        values = sample[abs(sample) < 1e30]  # not NaN, and not the largest float, which marks missing data too
        if not values.any():
            return None

        measured = values[~np.isin(values, NO_DATA)]
        low, median, high = np.percentile(measured if measured.size else values, [0.5, 50, 99.5])
        if high > low:  # if not, the rare values are all that there is to see
            reach = 2 * (high - low)
            values = values[(low - reach <= values) & (values <= high + reach)]

        span = cls(float(values.min()), float(median), float(values.max()), pixels.dtype.kind == "f")
        is_above = (sample > span.high) & (sample < 1e30)
        rows, columns = np.nonzero(is_above.any(2))
        if not len(rows):
            return span
        place = (step * int(columns[len(rows) // 2]), step * int(rows[len(rows) // 2]))
        return span._replace(outliers=Outliers(float(np.percentile(sample[is_above], 90)), len(rows) * step**2, place))

    @property
    def levels(self) -> Levels:
        """Those that suit this image alone."""
        return Levels.covering(self.low, self.high)

    def fault(self, config: InputConfig) -> str:
        """How the config's levels would spoil the image: "white", "black", "clipped", "flat", or else ""."""
        if config.white_level == "per_image":
            return ""
        levels = stated_levels(config, self.is_float)
        slack = OVERSHOOT * levels.width
        # Stated levels may be a window that is meant to clip the rest, as in CT.
        is_stated = config.white_level is not None
        if (self.median if is_stated else self.high) > levels.white + slack:
            return "white"
        if (self.high if is_stated else self.low + slack) < levels.black:
            return "black"
        if levels.black == 0 and self.high > 3 * levels.white:
            return "clipped"
        if self.is_float and levels == (0, 1):  # dark floats are just dark
            return ""
        least = DIM if levels.white == 65535 and self.levels.black == 0 else 0.1  # few cameras fill 16 bits
        return "flat" if self.levels.width < least * levels.width else ""

    def describe(self, config: InputConfig) -> str:
        black, white = stated_levels(config, self.is_float)
        return f"its values run from {self.low:g} to {self.high:g}, and the levels from {black:g} to {white:g}"


class PixelFacts(NamedTuple):
    """What the check of an image has measured, whichever levels and bands are chosen afterwards."""

    span: Span | None = None
    stored_bands: int = 3
    band_finding: str = ""  # the code of what an RGB model would miss


def without_no_data(pixels: np.ndarray, stated: float) -> np.ndarray:
    """Turn a deep image's own no-data value, such as a drone map's -10000, into one that the levels leave out."""
    if pixels.dtype == np.uint8 or stated in NO_DATA or not abs(stated) < 1e30:
        return pixels
    usual = np.nan if pixels.dtype.kind == "f" else max(np.iinfo(pixels.dtype).min, min(NO_DATA))
    return np.where(pixels == stated, pixels.dtype.type(usual), pixels)


def stated_levels(config: InputConfig, is_float: bool) -> Levels:
    """The config's levels. Without a number for white, it is the dtype's."""
    if isinstance(config.white_level, float):
        return Levels(config.black_level, config.white_level)
    return Levels(0, 1 if is_float else 65535)


def is_white_below_1(config: InputConfig) -> bool:
    """Whether the levels are meant for floats from 0 to 1, which are otherwise taken as they are."""
    return stated_levels(config, is_float=True).white < 1


def to_uint8(pixels: np.ndarray, config: InputConfig) -> np.ndarray:
    """Scale 16-bit or float pixels to uint8. Values beyond the levels are clipped, and NaN is black."""
    if pixels.dtype == np.uint8:
        return pixels
    span = Span.of(pixels) if config.white_level == "per_image" else None
    levels = span.levels if span else stated_levels(config, pixels.dtype.kind == "f")
    scaled = np.nan_to_num(pixels.astype(np.float32), nan=levels.black).clip(*levels) - levels.black
    scaled *= 255 / levels.width
    return scaled.round().astype(np.uint8)
