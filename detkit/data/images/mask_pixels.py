"""Decodes a mask image, in any image format, to an integer id for each pixel.

In a painted mask each value is an object. Resizing or JPEG blends the edges into many values that are
not objects: such a mask is thresholded if it has two levels, and refused otherwise.

`colours` are always [H, W, C], and `ids` [H, W] number their distinct values.
"""

import io
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from detkit.config.model import InputConfig
from detkit.data.images.decoding import DECODE_ERRORS, has_16_bits, open_image, pages_of, read_content, reason

Colour = tuple[int, int, int]  # a gray level or an id is the same number three times

VOID = 255  # in a palette image, as VOC draws it around its objects
JPEG_DRIFT = 12  # how far from its true colour JPEG may leave a flat area

MIN_CONTRAST = 32  # levels that lie closer together are ids, not shades
MIN_BLENDED_SHARE = 0.05  # of the pixels at edges; a blended edge has a third or more
MIN_RAMP_LEVELS = 32
RAMP_STEP = 2

# As shares of the contrast between a mask's two levels:
NOISE = 0.025
GRAY_TOLERANCE = 0.08
COLOUR_TOLERANCE = 0.16  # JPEG keeps hue less well than brightness
BLEED_TOLERANCE = 0.25  # near an outline, where JPEG's colours run

# A soft edge reaches this far to either side: in pixels, or as a share of the longer side.
EDGE_REACH = 8
EDGE_REACH_SHARE = 0.01
MAX_THIRD_LEVEL = 32  # flat pixels
MAX_STRAY_SHARE = 0.02  # of the smaller level's area

SAVE_AGAIN = "export it as PNG, and resize it only with nearest-neighbour interpolation"


class MaskPixels(NamedTuple):
    """A decoded mask, in which each object and the background have an id of their own."""

    ids: np.ndarray  # integers [H, W]
    channel_bits: int = 0  # if each id packs an RGB colour
    is_thresholded: bool = False

    def colour_of(self, id: int) -> Colour:
        """What the id stands for, in a form that compares between files of different modes."""
        if not self.channel_bits:
            return id, id, id
        red_green, blue = divmod(id, 1 << self.channel_bits)
        red, green = divmod(red_green, 1 << self.channel_bits)
        return red, green, blue

    def shows(self, id: int, colour: Colour) -> bool:
        """Whether the id stands for `colour`."""
        return is_same_colour(self.colour_of(id), colour, self.is_thresholded)


class _Decoded(NamedTuple):
    colours: np.ndarray  # [H, W, 1 or 3], black where it is transparent
    indices: np.ndarray | None = None  # [H, W], if a palette's indices are the ids
    is_lossy: bool = False


def read_mask(path: Path) -> MaskPixels:
    """Read a mask, and threshold it if its edges are soft. Raises ValueError if it is no mask."""
    try:
        colours, indices, is_lossy = _decode(read_content(path))
    except DECODE_ERRORS as error:
        raise ValueError(reason(error)) from None

    channel_bits = 8 * colours.itemsize if colours.shape[2] == 3 else 0
    ids = _packed(colours, channel_bits)
    if colours.dtype not in (np.uint8, np.uint16):
        colours = colours.astype(np.float64)  # OpenCV filters no wider integers

    is_uniform = ids.min() == ids.max()
    if not is_uniform and (is_lossy or _is_blended(colours, ids)):
        levels = _two_levels(colours, ids)
        common, other = (_packed(_snapped(level), channel_bits) for level in (levels.common, levels.other))
        return MaskPixels(np.where(levels.is_other, other, common), channel_bits, is_thresholded=True)

    if indices is not None:
        return MaskPixels(_without_void(indices))
    return MaskPixels(ids, channel_bits, is_thresholded=is_lossy and bool(ids.any()))


def is_same_colour(first: Colour, second: Colour, is_thresholded: bool) -> bool:
    """Whether two colours are equal. That of a thresholded mask may be a little off."""
    tolerance = JPEG_DRIFT if is_thresholded else 0
    return all(abs(one - other) <= tolerance for one, other in zip(first, second, strict=True))


def most_of_border(ids: np.ndarray) -> tuple[int, float]:
    """The id that has the most pixels along the image's four sides, and its share of them."""
    border = np.concatenate([ids[0], ids[-1], ids[:, 0], ids[:, -1]])
    values, counts = np.unique(border, return_counts=True)
    return int(values[counts.argmax()]), float(counts.max() / len(border))


def _decode(content: bytes) -> _Decoded:
    page, *others = pages_of(io.BytesIO(content), InputConfig(channels=1, exif="ignore"))
    if others:
        raise ValueError("it has several pages; save one image in which each object has its own value")
    try:
        image = open_image(content)
    except OSError:  # Pillow reads no 64-bit pixels
        return _Decoded(_as_integers(page().bands))

    with image:
        if image.mode == "P":
            return _decode_palette(image)
        if image.mode == "RGB" and has_16_bits(content, image):
            return _Decoded(np.ascontiguousarray(page().bands[..., :3]))

        is_plain = image.mode.startswith(("1", "I", "F")) or image.mode in ("L", "LA", "RGB", "RGBA")
        pixels = np.atleast_3d(np.asarray(image if is_plain else image.convert("RGB")))
        if image.mode in ("LA", "RGBA"):
            pixels = _without_alpha(pixels)
        return _Decoded(_as_integers(pixels), is_lossy=_is_lossy(content, image))


def _is_lossy(content: bytes, image: Image.Image) -> bool:
    if image.format == "WEBP":
        return b"VP8L" not in content  # the chunk of lossless pixels
    return image.format in ("JPEG", "MPO")


def _decode_palette(image: Image.Image) -> _Decoded:
    indices = np.asarray(image)
    palette = np.zeros((256, 3), np.uint8)
    listed = np.reshape(image.getpalette() or [], (-1, 3))
    palette[: len(listed)] = listed
    colours = palette.take(indices, axis=0)

    # GIF writers and PNG optimisers order a palette as they like, so 0 need not be the background.
    at_border, _ = most_of_border(indices)
    is_reordered = palette[0].any() and not palette[at_border].any() and at_border < len(listed)
    return _Decoded(colours, None if is_reordered else indices)


def _without_alpha(pixels: np.ndarray) -> np.ndarray:
    """Transparent pixels become black. If all then are, the mask is in the alpha channel alone."""
    alpha = pixels[..., -1:]
    colours = pixels[..., :-1] * (alpha > 0)
    if not colours.any() and alpha.min() != alpha.max():
        return np.ascontiguousarray(alpha)
    return colours


def _as_integers(pixels: np.ndarray) -> np.ndarray:
    """Floats are ids if they are whole numbers, and otherwise shades of gray."""
    if pixels.dtype == bool:
        return pixels.astype(np.uint8)
    if pixels.dtype.kind != "f":
        return pixels.astype(pixels.dtype.newbyteorder("="), copy=False)

    pixels = np.nan_to_num(pixels, posinf=0, neginf=0)
    if (pixels != pixels.round()).any():
        pixels = pixels * (255 / np.abs(pixels).max())
    return pixels.round().astype(np.int64)


def _without_void(indices: np.ndarray) -> np.ndarray:
    is_object = (indices > 0) & (indices != VOID)
    if is_object.any():  # otherwise, 255 is the one object
        return np.where(indices == VOID, 0, indices)
    return indices


def _snapped(level: np.ndarray) -> np.ndarray:
    """A level [C] as integers, in which what is nearly black or white is exactly so."""
    for pure in (0, 255):
        if np.abs(level - pure).max() <= JPEG_DRIFT:
            return np.full(level.shape, pure)
    return level.round().astype(np.int64)


def _packed(colours: np.ndarray, channel_bits: int) -> np.ndarray:
    """One integer for each colour of [..., C]."""
    if not channel_bits:
        return colours[..., 0]
    red, green, blue = np.moveaxis(colours, -1, 0).astype(np.int32 if channel_bits == 8 else np.int64)
    return (red << 2 * channel_bits) | (green << channel_bits) | blue


class _TwoLevels(NamedTuple):
    """A mask with only two colours, each [C]."""

    common: np.ndarray
    other: np.ndarray
    is_other: np.ndarray  # bool [H, W]


def _is_blended(colours: np.ndarray, ids: np.ndarray) -> bool:
    """Whether many of the image's values are shades between their neighbours, and not objects."""
    if int(colours.max()) - int(colours.min()) < MIN_CONTRAST:
        return False

    darkest, brightest = _extremes_nearby(colours, size=3)
    if _is_ramp(ids, brightest - darkest):
        return True

    is_between = _in_any_channel((darkest < colours) & (colours < brightest))
    enough = MIN_BLENDED_SHARE * np.count_nonzero(_in_any_channel(darkest != brightest))
    if np.count_nonzero(is_between) <= enough:
        return False

    # Where three objects meet, one lies between the others too, but its value has a body.
    is_thick = _is_thick(ids)
    thin_values, thin_counts = np.unique(ids[~is_thick], return_counts=True)
    thick_ids = np.sort(ids[is_thick])
    thick_counts = thick_ids.searchsorted(thin_values, "right") - thick_ids.searchsorted(thin_values)
    is_shade = np.isin(ids[is_between], thin_values[thin_counts > thick_counts])
    return bool(np.count_nonzero(is_shade) > enough)


def _two_levels(colours: np.ndarray, ids: np.ndarray) -> _TwoLevels:
    """Cut a blended image halfway between its two levels. Raises ValueError if it has not just two."""
    values, counts = np.unique(ids, return_counts=True)
    first_common = np.argmax(ids == values[counts.argmax()])
    common = colours[np.unravel_index(first_common, ids.shape)].astype(np.float32)

    distance = _distance(colours, common)
    if distance.max() < MIN_CONTRAST:
        raise ValueError(f"its values lie too close together to be distinguished from noise; {SAVE_AGAIN}")

    contrast = float(np.percentile(distance[distance > distance.max() / 2], 90))  # without ringing
    other = np.median(colours[distance >= contrast], axis=0)
    levels = _TwoLevels(common, other, is_other=distance > contrast / 2)
    if colours.dtype == np.float64:
        colours = colours.astype(np.float32)  # as OpenCV's median filter needs
    _require_two_levels(colours, levels, contrast)
    return levels


def _require_two_levels(colours: np.ndarray, levels: _TwoLevels, contrast: float) -> None:
    """Only the slopes along the outlines may differ from both levels."""
    smooth = np.atleast_3d(cv2.medianBlur(colours, 5))  # without JPEG's ringing
    distance = np.minimum(_distance(smooth, levels.common), _distance(smooth, levels.other)) / contrast
    is_mostly_level = (distance <= NOISE).mean() > 0.5

    darkest, brightest = _extremes_nearby(smooth, size=3)
    is_flat = ~_in_any_channel(darkest != brightest)
    has_third_level = np.count_nonzero(is_flat & (distance > BLEED_TOLERANCE)) > MAX_THIRD_LEVEL

    tolerance = COLOUR_TOLERANCE if np.ptp(levels.common) or np.ptp(levels.other) else GRAY_TOLERANCE
    is_stray = (distance > tolerance) & ~_is_near_outline(levels.is_other)
    smaller_area = min(levels.is_other.sum(), (~levels.is_other).sum())
    has_strays = is_stray.sum() > MAX_STRAY_SHARE * smaller_area
    if has_third_level or has_strays or not is_mostly_level:
        fault = "its values blend into each other, as in a photo, a smooth map, or several levels with soft edges"
        raise ValueError(f"{fault}; if it is a mask, {SAVE_AGAIN}")


def _is_near_outline(is_inside: np.ndarray) -> np.ndarray:
    reach = max(EDGE_REACH, round(EDGE_REACH_SHARE * max(is_inside.shape)))
    lowest, highest = _extremes_nearby(is_inside.astype(np.uint8), size=2 * reach + 1)
    return (lowest != highest)[..., 0]


def _is_ramp(ids: np.ndarray, local_range: np.ndarray) -> bool:
    """Whether the image climbs through many levels in tiny steps, as a depth map does."""
    steps = local_range[local_range > 0]
    has_tiny_steps = np.count_nonzero(steps <= 2 * RAMP_STEP) > 0.9 * len(steps)
    return bool(has_tiny_steps) and len(np.unique(ids)) >= MIN_RAMP_LEVELS


def _is_thick(ids: np.ndarray) -> np.ndarray:
    """Which pixels belong to a 2 x 2 block of one value, bool [H, W]."""
    corner = ids[:-1, :-1]
    is_block = (corner == ids[1:, :-1]) & (corner == ids[:-1, 1:]) & (corner == ids[1:, 1:])
    padded = np.pad(is_block, 1)
    return padded[:-1, :-1] | padded[1:, :-1] | padded[:-1, 1:] | padded[1:, 1:]


def _extremes_nearby(colours: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Each channel's minimum and maximum in the square around each pixel, both [H, W, C]."""
    square = np.ones((size, size), np.uint8)
    return np.atleast_3d(cv2.erode(colours, square)), np.atleast_3d(cv2.dilate(colours, square))


def _distance(colours: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The largest difference in any channel, [H, W]."""
    return np.maximum.reduce(list(np.moveaxis(np.abs(colours - others), 2, 0)))


def _in_any_channel(flags: np.ndarray) -> np.ndarray:
    """As `flags.any(2)`, which is several times slower."""
    return np.logical_or.reduce(list(np.moveaxis(flags, 2, 0)))
