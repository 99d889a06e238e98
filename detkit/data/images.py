"""The one way that an image becomes pixels, for checking, training, evaluation and prediction alike."""

import io
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from detkit.errors import DataError

# Pillow rather than OpenCV, which returns a whole picture for a truncated JPEG.
DECODE_ERRORS = (OSError, ValueError, SyntaxError, Image.DecompressionBombError, cv2.error)


class Picture(NamedTuple):
    pixels: np.ndarray  # [H, W, 3], RGB, upright: uint8, or as deep as the file
    orientation: int  # the EXIF tag that turned it; 1 is none


def read_image(path: Path, white_level: float | None = None) -> np.ndarray:
    """An image file as upright RGB, uint8 [H, W, 3]."""
    try:
        return to_uint8(decode(path.read_bytes()).pixels, white_level)
    except DECODE_ERRORS as error:
        raise DataError(f"the image cannot be read: {reason(error)}", path, "replace the file") from None


def decode(content: bytes) -> Picture:
    with Image.open(io.BytesIO(content)) as image:
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        if image.mode in ("RGB", "RGBA") and _has_16_bits(content, image):
            image.load()
            # Pillow would keep only the high byte, which is nearly black in a 12-bit picture.
            pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_COLOR)
            if pixels is None:
                raise ValueError("its 16-bit colours cannot be decoded")
            return Picture(pixels[..., ::-1], orientation)
        return Picture(pixels_of(image), orientation)


def pixels_of(image: Image.Image) -> np.ndarray:
    """Upright RGB [H, W, 3]. Alpha is dropped, and 16-bit or float gray keeps its depth."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        return np.repeat(np.asarray(image)[..., None], 3, axis=2)
    return np.asarray(image.convert("RGB"))


def white_of(pixels: np.ndarray, white_level: float | None) -> float:
    """The value of 16-bit or float pixels that becomes 255."""
    return white_level or (1.0 if pixels.dtype.kind == "f" else 65535.0)


def to_uint8(pixels: np.ndarray, white_level: float | None) -> np.ndarray:
    if pixels.dtype == np.uint8:
        return pixels
    scaled = np.nan_to_num(pixels.astype(np.float32)) * (255 / white_of(pixels, white_level))
    return scaled.round().clip(0, 255).astype(np.uint8)


def reason(error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return "it has too many pixels; cut it into tiles"
    return "it is empty, or not an image" if isinstance(error, UnidentifiedImageError) else str(error)


def _has_16_bits(content: bytes, image: Image.Image) -> bool:
    if image.format == "PNG":
        return content[24] == 16  # the bit depth in the header
    return image.format == "TIFF" and 16 in np.atleast_1d(image.getexif().get(ExifTags.Base.BitsPerSample, 8))
