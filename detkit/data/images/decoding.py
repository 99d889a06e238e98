"""The one way that an image becomes pixels, for checking, training, evaluation and prediction.

    file -> pages_of -> Stored -> choose_bands -> Picture -> render -> uint8

Pillow decodes what it reads in full. OpenCV would return a whole picture for a truncated JPEG, so it
only decodes the colours that Pillow cuts to 8 bits. tifffile decodes the other TIFFs.
"""

import base64
import io
import json
import re
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import cv2
import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from detkit.config.model import InputConfig
from detkit.data.images.bands import Picture, Stored, UnreadableBands, choose_bands, on_a_background
from detkit.data.images.geo import INSTALL, block_window, open_raster, read_window
from detkit.data.images.tiff import SIGNATURES, Tiff
from detkit.data.limits import MAX_IMAGE_BYTES, is_too_large
from detkit.data.pixel_range import to_uint8, without_no_data
from detkit.errors import DataError
from detkit.files import read_text
from detkit.structures.masks import Size

Page = Callable[[], Stored]  # decodes it, or raises one of DECODE_ERRORS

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

ALPHA_KINDS = (1, 2)  # among a TIFF's ExtraSamples
PILLOWS_MOST_BANDS = 6  # it logs an error for a TIFF with more
AS_RGB = InputConfig()
AS_MOSAIC = f"cut it into tiles, or save it as a TIFF, which is read by windows after {INSTALL}"


def read_image(path: Path, config: InputConfig) -> np.ndarray:
    """Read an image file as uint8 [H, W, bands], which are RGB unless the config asks for others.

    Raises DataError if the file cannot be read.
    """
    with reading(path):
        return render(decode(read_content(path), config), config)


def read_size(path: Path, config: InputConfig) -> Size:
    """The (height, width) that `read_image` would give, from the header."""
    content = read_content(path)
    if content.startswith(SIGNATURES):
        with _damage_as_value_error():
            tiff = Tiff(io.BytesIO(content))
            header = tiff.header(tiff.pages(config, splits_channels=True)[0][0])
        size, orientation = (header.imagelength, header.imagewidth), header.tags.valueof("Orientation")
    else:
        image = open_image(content)
        size, orientation = (image.height, image.width), config.exif == "apply" and _orientation(image)
    return (size[1], size[0]) if orientation in QUARTER_TURNS else size


def read_content(path: Path) -> bytes:
    """Read an image file's bytes, those of the image inside a LabelMe file, or a block of a mosaic as a TIFF."""
    if window := block_window(path):
        with open_raster(path.parent) as raster:
            return read_window(raster, window)
    if not path.is_file():  # reading a pipe could wait for ever
        raise ValueError("there is no such file, or it is not a regular one")
    if path.stat().st_size > MAX_IMAGE_BYTES:
        raise ValueError(f"it is larger than {MAX_IMAGE_BYTES >> 30} GiB; {AS_MOSAIC}")
    if path.suffix.lower() != ".json":
        return path.read_bytes()

    try:
        document = json.loads(read_text(path))
        return base64.b64decode(document["imageData"])
    except (KeyError, TypeError, RecursionError):
        raise ValueError("it is not an image") from None


def decode(content: bytes, config: InputConfig = AS_RGB) -> Picture:
    """Decode the first page in a file's bytes to the bands that `config` asks for. Raises one of `DECODE_ERRORS`."""
    return choose_bands(next(pages_of(io.BytesIO(content), config))(), config)


def render(picture: Picture, config: InputConfig) -> np.ndarray:
    """What the model sees, uint8 [H, W, bands]."""
    return np.ascontiguousarray(on_a_background(to_uint8(picture.pixels, config), picture.opacity))


def viewable(pixels: np.ndarray) -> np.ndarray:
    """Turn [H, W, bands] into [H, W, 3] for display: the first three bands, repeated if fewer."""
    bands = pixels.shape[2]
    if bands == 3:
        return pixels
    return np.ascontiguousarray(pixels[..., np.arange(3) % bands])


def pages_of(file: BinaryIO, config: InputConfig, splits_channels: bool = False) -> Iterator[Page]:
    """The pages of an open image file: one, or more of a stack or an animation. Raises one of `DECODE_ERRORS`.

    ImageJ calls the pages of any stack channels, unless it is told otherwise. With `splits_channels`,
    they are pages if the model does not take that many bands.
    """
    with _damage_as_value_error():
        file.seek(0)
        if file.read(4) in SIGNATURES:
            yield from _TiffPages(file, config).pages(splits_channels)
            return

        image: Any = open_image(file)
        page = partial(_frame, file, image, config)
        yield partial(page, 0)
        for index in range(1, getattr(image, "n_frames", 1)):
            # A JPEG's further pictures are previews or depth maps, unless a stereo camera or a burst took them.
            if image.format != "MPO" or image.mpinfo[0xB002][index]["Attribute"]["MPType"].startswith("Multi-Frame"):
                yield partial(page, index)


def stored_in(image: Image.Image, config: InputConfig) -> Stored:
    """Decode a Pillow image."""
    return _upright(_pillows_bands(image, config.bands), image, image.mode, config)


def open_image(content: bytes | BinaryIO) -> Image.Image:
    """Open a file or its bytes with Pillow, within detkit's formats and limits. Nothing is decoded yet."""
    Image.init()
    formats = [format for format in FORMATS if format in Image.OPEN]
    image = Image.open(io.BytesIO(content) if isinstance(content, bytes) else content, formats=formats)
    if is_too_large((image.height, image.width)):
        raise Image.DecompressionBombError
    return image


def has_16_bits(content: bytes, image: Image.Image) -> bool:
    """Whether the file's samples have 16 bits, which Pillow's mode does not show for colours."""
    if image.format == "PNG":
        return content[24] == 16  # the bit depth in the header
    if image.format == "TIFF":
        bits = image.getexif().get(ExifTags.Base.BitsPerSample, 8)
        return 16 in np.atleast_1d(bits)
    return bool(re.match(rb"P6\s[\d\s]+\s65535\s", content))  # a PPM


def reason(error: Exception) -> str:
    """Say why an image could not be decoded, given one of `DECODE_ERRORS`."""
    if isinstance(error, Image.DecompressionBombError):
        return f"it has too many pixels; {AS_MOSAIC}"
    if isinstance(error, UnidentifiedImageError):
        return "it is empty, or not an image"
    return str(error)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn one of `DECODE_ERRORS` into a DataError at `path`."""
    try:
        yield
    except DECODE_ERRORS as error:
        fix = error.fix if isinstance(error, UnreadableBands) else "replace the file"
        raise DataError(f"the image cannot be read: {reason(error)}", path, fix) from None


class _TiffPages:
    """Pillow knows more compressions and colour spaces, and tifffile more bands and dtypes."""

    def __init__(self, file: BinaryIO, config: InputConfig) -> None:
        self._file = file
        self._config = config
        self._tiff = Tiff(file)
        self._image: Image.Image | None = None
        if self._tiff.header(0).samplesperpixel <= PILLOWS_MOST_BANDS:
            with suppress(*DECODE_ERRORS):
                self._image = open_image(file)

    def pages(self, splits_channels: bool) -> Iterator[Page]:
        for directories in self._tiff.pages(self._config, splits_channels):
            yield partial(self._page, directories)
        if self._tiff.is_cut_short:
            yield _lost_pages

    def _page(self, directories: list[int]) -> Stored:
        header = self._tiff.header(directories[0])
        with _damage_as_value_error():
            if len(directories) > 1:
                bands = np.dstack([self._bands(index, header.samplesperpixel)[0] for index in directories])
                return Stored(bands, has_alpha=False, mode=f"{bands.shape[2]} bands")
            bands, mode = self._bands(directories[0], self._config.bands)

        bands = without_no_data(bands, header.nodata)
        ends_in_alpha = any(kind in ALPHA_KINDS for kind in header.extrasamples[-1:])
        has_alpha = mode == "RGBA" or (ends_in_alpha and bands.shape[2] == header.samplesperpixel)
        return Stored(bands, has_alpha, is_rgb=header.photometric.name == "RGB", mode=mode)

    def _bands(self, index: int, wanted: int) -> tuple[np.ndarray, str]:
        """A directory as upright [H, W, bands], and its mode. `wanted` is as for `_pillows_bands`."""
        header = self._tiff.header(index)
        image, samples, is_rgb = self._image, header.samplesperpixel, header.photometric.name == "RGB"
        # Pillow skips the bands that it has no mode for, which is just what `ignore` asks.
        may_skip = self._config.extra_bands == "ignore" and wanted == 3 and samples > 1
        if image and (not self._tiff.is_beyond_pillow(index) or (may_skip and not is_rgb)):
            with suppress(*DECODE_ERRORS):  # tifffile may know this kind of directory, or else says what is wrong
                image.seek(index)
                if may_skip or len(image.getbands()) == samples:
                    return _pillows_bands(image, wanted), image.mode

        try:
            return _set_upright(self._tiff.bands(index), header.tags.valueof("Orientation")), f"{samples} bands"
        except UnreadableBands:
            # OpenCV knows LZW, but it scrambles planes and reads four bands at most.
            is_plain = index == 0 and is_rgb and samples <= 4 and header.planarconfig == 1
            if not (image and is_plain and header.compression.name == "LZW"):
                raise
            return _opencvs_bands(self._file, image), f"{samples} bands"


def _lost_pages() -> Stored:
    raise ValueError("the file is cut short, and any further pages are lost")


def _frame(file: BinaryIO, image: Image.Image, config: InputConfig, index: int) -> Stored:
    """A page of any format but TIFF."""
    with _damage_as_value_error():
        image.seek(index)
        image.load()  # which fails if the file is cut short
        file.seek(0)
        if image.mode in ("RGB", "RGBA") and has_16_bits(file.read(64), image) and index == 0:
            return _upright(_opencvs_bands(file, image), image, f"{image.mode};16", config)
        return stored_in(image, config)


def _pillows_bands(image: Image.Image, wanted: int) -> np.ndarray:
    """[H, W, bands]: gray or RGB, and then alpha if it has any. 16-bit or float gray keeps its depth.

    If it has the `wanted` number of bands, and that is not 3, they are not converted.
    """
    if image.mode.startswith(("I", "F")):
        gray = np.asarray(image)
        gray = gray.astype(gray.dtype.newbyteorder("="), copy=False)
        if "transparency" not in image.info:
            return gray[..., None]
        return np.dstack([gray, np.where(gray == image.info["transparency"], 0, 255).astype(gray.dtype)])

    if image.mode == "LA" or len(image.getbands()) == wanted != 3:
        return np.atleast_3d(np.asarray(image))
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return np.asarray(image if image.mode == mode else image.convert(mode))


def _opencvs_bands(file: BinaryIO, image: Image.Image) -> np.ndarray:
    """RGB and any fourth band, in their depth. Pillow keeps only the high byte, nearly black in a 12-bit picture."""
    image.load()  # which fails if the file is cut short
    file.seek(0)
    cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_ERROR)  # or it prints a warning for each GeoTIFF tag
    bands = cv2.imdecode(np.frombuffer(file.read(), np.uint8), cv2.IMREAD_UNCHANGED)
    if bands is None or bands.ndim != 3:
        raise ValueError("its colours cannot be decoded")
    return bands[..., [2, 1, 0, 3][: bands.shape[2]]]


def _upright(bands: np.ndarray, image: Image.Image, mode: str, config: InputConfig) -> Stored:
    """The `bands` of a Pillow image, rotated by its EXIF tag if the config says so."""
    orientation = _orientation(image)
    if config.exif == "apply":
        bands = _set_upright(bands, orientation)
    return Stored(bands, has_alpha=bands.shape[2] in (2, 4), orientation=orientation, mode=mode)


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


@contextmanager
def _damage_as_value_error() -> Iterator[None]:
    try:
        yield
    except (*DECODE_ERRORS, MemoryError):
        raise
    except Exception as error:  # a damaged file makes Pillow, tifffile and their codecs raise nearly anything
        raise ValueError(f"it is damaged ({type(error).__name__}: {error})") from None
