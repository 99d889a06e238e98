"""The one way that an image becomes pixels, for checking, training, evaluation and prediction."""

import base64
import io
import json
import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from detkit.config.model import InputConfig
from detkit.data.limits import MAX_IMAGE_BYTES, is_too_large
from detkit.errors import DataError
from detkit.files import read_text
from detkit.structures.masks import Size

# What a missing or damaged image can raise. `reason` describes them to the user.
DECODE_ERRORS = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    struct.error,
    Image.DecompressionBombError,
    cv2.error,
)
# Not all that Pillow knows: for PostScript, it would start an interpreter.
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM", "JPEG2000", "AVIF")

# EXIF orientations, by what sets the image upright. The transposition comes first.
UPRIGHT = 1
QUARTER_TURNS = (5, 6, 7, 8)  # they swap height and width
HORIZONTAL_FLIPS = (2, 3, 6, 7)
VERTICAL_FLIPS = (3, 4, 7, 8)

MAX_VALUES = 2 << 30  # height x width x bands
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # TIFF and BigTIFF, in either byte order
ALPHA_KINDS = (1, 2)  # among a TIFF's ExtraSamples


class Picture(NamedTuple):
    """A decoded image, with what its file says about it."""

    pixels: np.ndarray  # [H, W, bands]: uint8, or as deep as the file
    orientation: int  # the file's EXIF tag
    mode: str  # Pillow's name for what the file holds


def read_image(path: Path, config: InputConfig) -> np.ndarray:
    """Read an image file as uint8 [H, W, bands], which are RGB unless the config asks for others.

    Raises DataError if the file cannot be read.
    """
    return to_uint8(read_stored_pixels(path, config), config.white_level)


def read_stored_pixels(path: Path, config: InputConfig) -> np.ndarray:
    """As `read_image`, but 16-bit and float pixels keep their values."""
    try:
        return decode(read_content(path), config.exif == "apply", config.bands).pixels
    except DECODE_ERRORS as error:
        what = f"the image cannot be read: {reason(error)}"
        raise DataError(what, path, "replace the file") from None


def read_size(path: Path, config: InputConfig) -> Size:
    """The (height, width) that `read_image` would give, from the header where Pillow reads that."""
    content = read_content(path)
    if _needs_tifffile(content, config.bands):
        height, width = decode(content, bands=config.bands).pixels.shape[:2]
        return height, width

    with open_image(content) as image:
        if config.exif == "apply" and _orientation(image) in QUARTER_TURNS:
            return image.width, image.height
        return image.height, image.width


def read_content(path: Path) -> bytes:
    """Read an image file's bytes, or those of the image inside a LabelMe file."""
    if not path.is_file():  # reading a pipe could wait for ever
        raise ValueError("there is no such file, or it is not a regular one")
    if path.stat().st_size > MAX_IMAGE_BYTES:
        raise ValueError(f"it is larger than {MAX_IMAGE_BYTES >> 30} GiB; cut it into tiles")
    if path.suffix.lower() != ".json":
        return path.read_bytes()

    try:
        document = json.loads(read_text(path))
        return base64.b64decode(document["imageData"])
    except (KeyError, TypeError, RecursionError):
        raise ValueError("it is not an image") from None


def decode(content: bytes, upright: bool = True, bands: int = 3) -> Picture:
    """Decode an image file's bytes. Raises one of `DECODE_ERRORS`.

    Pillow decodes rather than OpenCV, which returns a whole picture for a truncated JPEG.

    Args:
        upright: whether to apply the EXIF orientation.
        bands: with 3, any image is converted to RGB. Any other number must equal the file's.
    """
    if _needs_tifffile(content, bands):
        pixels = tiff_bands(content)
        if bands == 3:
            is_gray = count_tiff_bands(content) == 1
            pixels = pixels[..., [0, 0, 0] if is_gray else [0, 1, 2]]  # without alpha
        _require_bands(pixels, bands)
        return Picture(pixels, UPRIGHT, f"{bands} bands")

    with open_image(content) as image:
        orientation = _orientation(image)
        mode = image.mode
        if bands != 3:
            pixels = np.atleast_3d(np.asarray(image))
            _require_bands(pixels, bands)
        elif mode in ("RGB", "RGBA") and has_16_bits(content, image):
            pixels = _rgb_of_16_bits(content, image)
            mode = f"{mode};16"
        else:
            pixels = _rgb(image)
        pixels = _set_upright(pixels, orientation if upright else UPRIGHT)
        return Picture(pixels, orientation, mode)


def pixels_of(image: Image.Image, config: InputConfig) -> np.ndarray:
    """Convert a PIL image to uint8 [H, W, bands], as `read_image` would read its file."""
    return to_uint8(stored_pixels_of(image, config), config.white_level)


def stored_pixels_of(image: Image.Image, config: InputConfig) -> np.ndarray:
    """As `pixels_of`, but 16-bit and float pixels keep their values."""
    pixels = _rgb(image) if config.bands == 3 else np.atleast_3d(np.asarray(image))
    orientation = _orientation(image) if config.exif == "apply" else UPRIGHT
    return _set_upright(pixels, orientation)


def white_of(is_float: bool, white_level: float | None) -> float:
    """The value of 16-bit or float pixels that becomes 255: `white_level`, or the dtype's default."""
    if white_level:
        return white_level
    return 1.0 if is_float else 65535.0


def to_uint8(pixels: np.ndarray, white_level: float | None) -> np.ndarray:
    """Scale 16-bit or float pixels to uint8. Values above white are clipped, and NaN is black."""
    if pixels.dtype == np.uint8:
        return pixels
    white = white_of(pixels.dtype.kind == "f", white_level)
    levels = np.nan_to_num(pixels.astype(np.float32)).clip(0, white)
    levels *= 255 / white
    return levels.round().astype(np.uint8)


def reason(error: Exception) -> str:
    """Say why an image could not be decoded, given one of `DECODE_ERRORS`."""
    if isinstance(error, Image.DecompressionBombError):
        return "it has too many pixels; cut it into tiles"
    if isinstance(error, UnidentifiedImageError):
        return "it is empty, or not an image"
    return str(error)


def _needs_tifffile(content: bytes, bands: int) -> bool:
    """Whether it is a TIFF that is beyond Pillow: one with other bands than RGB, or with float colours."""
    if not is_tiff(content):
        return False
    if bands != 3:
        return True
    try:
        open_image(content).close()
    except UnidentifiedImageError:
        return True
    return False


def _require_bands(pixels: np.ndarray, bands: int) -> None:
    if pixels.shape[2] != bands:
        raise ValueError(f"it has {pixels.shape[2]} bands, and model.input.channels is {bands}")


def open_image(content: bytes) -> Image.Image:
    """Open a file's bytes with Pillow, within detkit's formats and limits. Nothing is decoded yet."""
    Image.init()
    formats = [format for format in FORMATS if format in Image.OPEN]
    try:
        image = Image.open(io.BytesIO(content), formats=formats)
    except UnidentifiedImageError:
        if is_tiff(content):
            bands = count_tiff_bands(content)
            if bands not in (1, 3):
                fault = f"it has {bands} bands, which need model.input.channels={bands}"
                raise ValueError(fault) from None
        raise

    if is_too_large((image.height, image.width)):
        raise Image.DecompressionBombError
    return image


def _orientation(image: Image.Image) -> int:
    if image.format == "TIFF":  # Pillow and OpenCV both rotate it as they read it
        return UPRIGHT
    tag = image.getexif().get(ExifTags.Base.Orientation)
    if isinstance(tag, int) and 1 <= tag <= 8:
        return tag
    return UPRIGHT


def _set_upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    if orientation in QUARTER_TURNS:
        pixels = pixels.transpose(1, 0, 2)
    if orientation in HORIZONTAL_FLIPS:
        pixels = pixels[:, ::-1]
    if orientation in VERTICAL_FLIPS:
        pixels = pixels[::-1]
    return np.ascontiguousarray(pixels)


def _rgb(image: Image.Image) -> np.ndarray:
    """[H, W, 3]. Alpha is dropped, and 16-bit or float gray keeps its depth."""
    if image.mode.startswith(("I", "F")):
        return np.repeat(np.asarray(image)[..., None], 3, axis=2)
    if image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")  # or Pillow warns
    if image.mode != "RGB":
        image = image.convert("RGB")
    return np.asarray(image)


def has_16_bits(content: bytes, image: Image.Image) -> bool:
    """Whether the file's samples have 16 bits, which Pillow's mode does not show for colours."""
    if image.format == "PNG":
        return content[24] == 16  # the bit depth in the header
    if image.format == "TIFF":
        bits = image.getexif().get(ExifTags.Base.BitsPerSample, 8)
        return 16 in np.atleast_1d(bits)
    return False


def _rgb_of_16_bits(content: bytes, image: Image.Image) -> np.ndarray:
    """Decode with OpenCV: Pillow keeps only the high byte, nearly black in a 12-bit picture."""
    image.load()  # which fails if the file is cut short

    flags = cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR
    if image.format == "PNG":
        flags |= cv2.IMREAD_IGNORE_ORIENTATION
    bgr = cv2.imdecode(np.frombuffer(content, np.uint8), flags)
    if bgr is None:
        raise ValueError("its 16-bit colours cannot be decoded")
    return bgr[..., ::-1]


def is_tiff(content: bytes) -> bool:
    """Whether a file's bytes start as a TIFF's do."""
    return content[:4] in TIFF_SIGNATURES


def tiff_bands(content: bytes) -> np.ndarray:
    """Decode a TIFF's first image to [H, W, bands], in the dtype that it is stored in.

    The bands may be samples, planes or pages.
    """
    with _first_image(content) as series:
        if series.size > MAX_VALUES:
            raise ValueError("it has too many pixels; cut it into tiles")
        stored = series.asarray()
        spatial_axes = [series.axes.index("Y"), series.axes.index("X")]
        pixels = np.moveaxis(stored, spatial_axes, [0, 1])

    height, width = pixels.shape[:2]
    return np.ascontiguousarray(pixels.reshape(height, width, -1))


def count_tiff_bands(content: bytes) -> int:
    """Count a TIFF's bands from its header, without those that it calls alpha."""
    with _first_image(content) as series:
        axes = zip(series.axes, series.shape, strict=True)
        bands = math.prod(length for axis, length in axes if axis not in "YX")
        alpha_bands = sum(kind in ALPHA_KINDS for kind in series.keyframe.extrasamples)
        return bands - alpha_bands


def viewable(pixels: np.ndarray) -> np.ndarray:
    """Turn [H, W, bands] into [H, W, 3] for display: the first three bands, repeated if fewer."""
    bands = pixels.shape[2]
    if bands == 3:
        return pixels
    return np.ascontiguousarray(pixels[..., np.arange(3) % bands])


@contextmanager
def _first_image(content: bytes) -> Iterator[Any]:
    import tifffile

    try:
        with tifffile.TiffFile(io.BytesIO(content)) as file:
            yield file.series[0]
    except (ValueError, MemoryError):
        raise
    except Exception as error:  # a damaged file makes tifffile and its codecs raise nearly anything
        raise ValueError(f"{type(error).__name__}: {error}") from None
