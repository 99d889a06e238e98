"""The one way that an image becomes pixels, for checking, training, evaluation and prediction."""

import base64
import io
import json
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from detkit.config.model import InputConfig
from detkit.data.images.bands import Picture, UnreadableBands, choose_bands, on_a_background, takes_stored_bands
from detkit.data.limits import MAX_IMAGE_BYTES, is_too_large
from detkit.data.pixel_range import to_uint8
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
AS_RGB = InputConfig()


class TiffBands(NamedTuple):
    """What a TIFF's header says of its bands."""

    stored: int
    are_pages: bool  # as the channels of ImageJ's and OME's files are
    is_gray: bool  # which is also what GDAL calls bands that have no colours
    is_rgb: bool
    has_alpha: bool  # as its last band
    orientation: int
    has_codec: bool  # in tifffile, which without imagecodecs lacks LZW and JPEG


def read_image(path: Path, config: InputConfig) -> np.ndarray:
    """Read an image file as uint8 [H, W, bands], which are RGB unless the config asks for others.

    Raises DataError if the file cannot be read.
    """
    return render(read_picture(path, config), config)


def read_picture(path: Path, config: InputConfig) -> Picture:
    """As `read_image`, but before the pixels are scaled or blended."""
    try:
        return decode(read_content(path), config)
    except DECODE_ERRORS as error:
        fix = error.fix if isinstance(error, UnreadableBands) else "replace the file"
        raise DataError(f"the image cannot be read: {reason(error)}", path, fix) from None


def render(picture: Picture, config: InputConfig) -> np.ndarray:
    """What the model sees, uint8 [H, W, bands]."""
    return np.ascontiguousarray(on_a_background(to_uint8(picture.pixels, config), picture.opacity))


def read_size(path: Path, config: InputConfig) -> Size:
    """The (height, width) that `read_image` would give, from the header where Pillow reads that."""
    content = read_content(path)
    if _needs_tifffile(content, config):
        height, width = decode(content, config).pixels.shape[:2]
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


def decode(content: bytes, config: InputConfig = AS_RGB, upright: bool = True) -> Picture:
    """Decode an image file's bytes to the bands that `config` asks for. Raises one of `DECODE_ERRORS`.

    Pillow decodes rather than OpenCV, which returns a whole picture for a truncated JPEG.
    Unless `upright`, the EXIF orientation is not applied, whatever the config says.
    """
    if _needs_tifffile(content, config):
        bands = _tiff_header(content)
        stored = tiff_bands(content, first_page=not takes_stored_bands(config) and not bands.are_pages)
        if config.extra_bands != "ignore":
            stored = _set_upright(stored, bands.orientation)
        picture = choose_bands(stored, config, bands.has_alpha, bands.is_rgb)
        return picture._replace(mode=f"{picture.stored_bands} bands")

    with open_image(content) as image:
        is_deep = image.mode in ("RGB", "RGBA") and has_16_bits(content, image)
        picture = picture_of(image, config, upright, _colours_of_16_bits(content, image) if is_deep else None)

    if is_tiff(content) and config.extra_bands != "ignore":
        with suppress(ValueError):  # Pillow has read it, which is what counts
            bands = _tiff_header(content)
            if bands.is_rgb and bands.stored - bands.has_alpha > 3:  # Pillow skips the others
                picture = picture._replace(stored_bands=bands.stored, has_unread_bands=True)
    return picture


def picture_of(
    image: Image.Image, config: InputConfig, upright: bool = True, deep: np.ndarray | None = None
) -> Picture:
    """Decode a PIL image as `decode` would its file. `deep` [H, W, bands] replaces pixels that Pillow cuts."""
    stored = _stored_bands(image, config) if deep is None else deep
    orientation = _orientation(image)
    if upright and config.exif == "apply":
        stored = _set_upright(stored, orientation)
    picture = choose_bands(stored, config, has_alpha=stored.shape[2] in (2, 4))
    return picture._replace(orientation=orientation, mode=image.mode if deep is None else f"{image.mode};16")


def reason(error: Exception) -> str:
    """Say why an image could not be decoded, given one of `DECODE_ERRORS`."""
    if isinstance(error, Image.DecompressionBombError):
        return "it has too many pixels; cut it into tiles"
    if isinstance(error, UnidentifiedImageError):
        return "it is empty, or not an image"
    return str(error)


def _needs_tifffile(content: bytes, config: InputConfig) -> bool:
    """Whether it is a TIFF that is beyond Pillow: one with other bands than RGB, or with float colours."""
    if not is_tiff(content):
        return False
    try:
        with open_image(content) as image:
            is_one_page, in_pillow = not getattr(image, "is_animated", False), len(image.getbands())
    except UnidentifiedImageError:
        return True

    with suppress(ValueError):
        bands = _tiff_header(content)
        if takes_stored_bands(config):
            return bands.has_codec or not is_one_page or bands.stored != in_pillow
        # Pillow would give only the first of them.
        return bands.is_gray and bands.stored - bands.has_alpha > 1 and config.extra_bands != "ignore"
    return False


def open_image(content: bytes) -> Image.Image:
    """Open a file's bytes with Pillow, within detkit's formats and limits. Nothing is decoded yet."""
    Image.init()
    formats = [format for format in FORMATS if format in Image.OPEN]
    image = Image.open(io.BytesIO(content), formats=formats)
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


def _stored_bands(image: Image.Image, config: InputConfig) -> np.ndarray:
    """[H, W, bands]: gray or RGB, and then alpha if it has any. 16-bit or float gray keeps its depth."""
    if image.mode.startswith(("I", "F")):
        gray = np.asarray(image)
        if "transparency" not in image.info:
            return gray[..., None]
        return np.dstack([gray, np.where(gray == image.info["transparency"], 0, 255).astype(gray.dtype)])

    if image.mode == "LA" or len(image.getbands()) == config.bands != 3:
        return np.asarray(image)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return np.asarray(image if image.mode == mode else image.convert(mode))


def has_16_bits(content: bytes, image: Image.Image) -> bool:
    """Whether the file's samples have 16 bits, which Pillow's mode does not show for colours."""
    if image.format == "PNG":
        return content[24] == 16  # the bit depth in the header
    if image.format == "TIFF":
        bits = image.getexif().get(ExifTags.Base.BitsPerSample, 8)
        return 16 in np.atleast_1d(bits)
    return False


def _colours_of_16_bits(content: bytes, image: Image.Image) -> np.ndarray:
    """RGB or RGBA. Pillow keeps only the high byte, nearly black in a 12-bit picture."""
    if image.format == "TIFF":
        bands = _tiff_header(content)
        is_in_planes = image.getexif().get(ExifTags.Base.PlanarConfiguration) == 2  # which OpenCV scrambles
        if bands.has_codec or is_in_planes:
            return _set_upright(tiff_bands(content, first_page=True)[..., : len(image.mode)], bands.orientation)

    image.load()  # which fails if the file is cut short
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)  # or it prints a warning for each GeoTIFF tag
    stored = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if stored is None or stored.ndim != 3:
        raise ValueError("its 16-bit colours cannot be decoded")
    return stored[..., [2, 1, 0, 3] if image.has_transparency_data else [2, 1, 0]]


def is_tiff(content: bytes) -> bool:
    """Whether a file's bytes start as a TIFF's do."""
    return content[:4] in TIFF_SIGNATURES


def tiff_bands(content: bytes, first_page: bool = False) -> np.ndarray:
    """Decode a TIFF's first image to [H, W, bands], in the dtype that it is stored in.

    The bands may be samples, planes or, unless only the `first_page` is wanted, pages.
    """
    with _first_image(content) as whole:
        series = whole.keyframe if first_page else whole
        if series.size > MAX_VALUES:
            raise ValueError("it has too many pixels; cut it into tiles")
        stored = series.asarray()
        spatial_axes = [series.axes.index("Y"), series.axes.index("X")]
        pixels = np.moveaxis(stored, spatial_axes, [0, 1])

    height, width = pixels.shape[:2]
    return np.ascontiguousarray(pixels.reshape(height, width, -1))


def _tiff_header(content: bytes) -> TiffBands:
    import tifffile

    with _first_image(content) as series:
        page = series.keyframe
        are_pages = sorted(series.axes) == ["C", "X", "Y"] and page.samplesperpixel == 1
        return TiffBands(
            stored=series.shape[series.axes.index("C")] if are_pages else page.samplesperpixel,
            are_pages=are_pages,
            is_gray=page.photometric.name.startswith("MINIS"),
            is_rgb=page.photometric.name == "RGB",
            has_alpha=any(kind in ALPHA_KINDS for kind in page.extrasamples[-1:]),
            orientation=page.tags.valueof("Orientation", UPRIGHT),
            has_codec=page.compression in tifffile.TIFF.DECOMPRESSORS,
        )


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
    except (ValueError, MemoryError) as error:
        if "imagecodecs" in str(error):
            raise UnreadableBands(str(error), "pip install imagecodecs") from None
        raise
    except Exception as error:  # a damaged file makes tifffile and its codecs raise nearly anything
        raise ValueError(f"{type(error).__name__}: {error}") from None
