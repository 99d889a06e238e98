"""Chooses the bands of an image that a model gets, and shows transparency as a viewer does."""

from typing import NamedTuple

import cv2
import numpy as np

from detkit.config.model import InputConfig

BACKGROUNDS = (255, 0, 128)  # behind transparency, in the order of preference
LEAST_CONTRAST = 48  # of a shape's outline with the background


class Stored(NamedTuple):
    """A decoded page, with all its bands."""

    bands: np.ndarray  # [H, W, bands]: uint8, or as deep as the file
    has_alpha: bool  # whether the last band is called alpha
    is_rgb: bool = False  # whether the first three are known to be red, green and blue
    orientation: int = 1  # the file's EXIF tag
    mode: str = ""  # Pillow's name for what the file holds


class Picture(NamedTuple):
    """A decoded page, with the bands that the model gets."""

    pixels: np.ndarray  # [H, W, bands]: uint8, or as deep as the file
    opacity: np.ndarray | None = None  # float32 [H, W], from 0 to 1; None if nothing shows through
    unread_bands: int = 0  # those with data that the model does not get, and the user has not left out


class UnreadableBands(ValueError):
    """A sound image does not give the bands that the config asks for."""

    def __init__(self, what: str, fix: str) -> None:
        super().__init__(what)
        self.fix = fix


class UnknownBands(UnreadableBands):
    """An image has `count` bands, and nothing says which of them are its colours."""

    def __init__(self, count: int) -> None:
        fix = f"choose three or one, as in model.input.use_bands={'[3,2,1]' if count > 2 else '[1]'}"
        super().__init__(f"it has {count} bands, and the model takes RGB", fix)
        self.count = count


def takes_stored_bands(config: InputConfig) -> bool:
    """Whether the config counts or numbers the bands. Alpha is then a band like the others."""
    return config.bands != 3 or config.use_bands is not None


def choose_bands(stored: Stored, config: InputConfig) -> Picture:
    """The bands that `config` asks for. Raises UnreadableBands if the page lacks them."""
    bands = stored.bands
    if takes_stored_bands(config):
        return Picture(_numbered_bands(bands, config))

    others = bands.shape[2] - stored.has_alpha
    if others not in (1, 3) and not stored.is_rgb:
        raise UnknownBands(bands.shape[2])
    colours = _as_rgb(bands[..., :3] if others > 1 else bands[..., :1])
    if config.extra_bands == "ignore":
        return Picture(colours)

    unread = max(0, others - 3)
    opacity = _opacity(bands[..., -1]) if stored.has_alpha else None
    if opacity is not None and config.extra_bands == "auto" and _is_data(opacity, colours):
        return Picture(colours, None, unread + bool(np.ptp(opacity)))
    if opacity is not None and colours.dtype != np.uint8:
        colours = np.where(opacity[..., None] > 0, colours, 0)  # what is hidden must not decide the levels
    return Picture(colours, opacity, unread)


def picture_of_array(array: np.ndarray, config: InputConfig) -> Picture:
    """As `choose_bands`, for [H, W, bands]. An array does not name its bands, so alpha must look like transparency."""
    picture = choose_bands(Stored(array, has_alpha=array.shape[2] in (2, 4)), config)
    if picture.unread_bands:
        raise UnknownBands(array.shape[2])
    return picture


def on_a_background(colours: np.ndarray, opacity: np.ndarray | None) -> np.ndarray:
    """Blend uint8 `colours` [H, W, 3] with white, or with black or gray if shapes would vanish on that."""
    if opacity is None:
        return colours

    is_solid = (opacity > opacity.max() / 2).astype(np.uint8)
    outlines = colours[is_solid > cv2.erode(is_solid, np.ones((7, 7), np.uint8))].astype(np.int16)
    vanishing = [np.sum(abs(outlines - gray).max(1) < LEAST_CONTRAST) for gray in BACKGROUNDS]
    background = BACKGROUNDS[np.maximum(vanishing, 0.05 * len(outlines)).argmin()]

    weights = opacity[..., None]
    return (colours * weights + background * (1 - weights)).round().astype(np.uint8)


def _numbered_bands(stored: np.ndarray, config: InputConfig) -> np.ndarray:
    count = stored.shape[2]
    if config.use_bands is None:
        if count != config.bands:
            fix = f"give images with {config.bands}, or name {config.bands} of these in model.input.use_bands"
            raise UnreadableBands(f"it has {count} bands, and model.input.channels is {config.bands}", fix)
        return stored

    if count == 1 and config.bands == 3:
        return _as_rgb(stored)
    if max(config.use_bands) > count:
        what = f"it has {count} bands, and model.input.use_bands names band {max(config.use_bands)}"
        raise UnreadableBands(what, "name bands that it has, counted from 1")
    return _as_rgb(stored.take(np.array(config.use_bands) - 1, axis=2))


def _as_rgb(pixels: np.ndarray) -> np.ndarray:
    return pixels.repeat(3, axis=2) if pixels.shape[2] == 1 else pixels


def _opacity(alpha: np.ndarray) -> np.ndarray | None:
    """Alpha [H, W] of any depth as fractions, or None if all of it is opaque."""
    highest = alpha.max()
    if alpha.dtype == np.uint8 or highest == 255:  # some tools write an 8-bit mask beside deeper colours
        opaque = 255
    else:
        opaque = 1 if alpha.dtype.kind == "f" and not highest > 1 else 65535
    return None if alpha.min() >= opaque else np.nan_to_num(alpha.astype(np.float32) / opaque).clip(0, 1)


def _is_data(opacity: np.ndarray, colours: np.ndarray) -> bool:
    """Whether alpha holds a measurement, as when GDAL saves near-infrared as a fourth band.

    True transparency is mostly opaque or clear, or else it is all that draws the picture.
    """
    is_partial = (opacity > 0) & (opacity < 1)
    if is_partial.mean() > 0.5 and (np.ptp(opacity) > 0 or opacity.max() < 0.25):
        return _varies(colours[is_partial])
    return opacity.max() < 1 and _varies(colours[opacity == 0])


def _varies(colours: np.ndarray) -> bool:
    """Whether [N, 3] holds more than one colour."""
    return bool((colours != colours[:1]).any())
