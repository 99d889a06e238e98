"""Copies a converted dataset's images so that other programs see the pixels that the labels belong to.

Ultralytics skips some file types, and decodes the rest with OpenCV. That applies the EXIF orientation,
drops transparency, and keeps only the high byte of 16 bits.
"""

import io
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from detkit.config.model import InputConfig
from detkit.data.images.decoding import DECODE_ERRORS, UPRIGHT, has_16_bits, open_image, read_content, read_image

# The formats that every version of Ultralytics reads, each with its usual suffix first.
JPEG_SUFFIXES = (".jpg", ".jpeg")
SUFFIXES = {"JPEG": JPEG_SUFFIXES, "MPO": JPEG_SUFFIXES, "PNG": (".png",), "BMP": (".bmp",), "WEBP": (".webp",)}


def plain_copy(source: Path, config: InputConfig) -> bytes:
    """The file's bytes. With `exif: ignore`, a JPEG loses the orientation that its labels do not follow."""
    content = read_content(source)
    if config.exif == "apply" or not content.startswith(b"\xff\xd8"):
        return content

    with open_image(content) as image:
        if image.getexif().get(ExifTags.Base.Orientation, UPRIGHT) != UPRIGHT:
            # Decoders skip a segment that they do not know, so the pixels need no new compression.
            for segment in filter(None, map(image.info.get, ("exif", "xmp"))):
                content = content.replace(segment, bytes(len(segment)), 1)
    return content


def yolo_suffix(source: Path, config: InputConfig) -> str:
    """The suffix of the file that `yolo_copy` gives."""
    if suffixes := _suffixes_if_plain(source, config):
        return source.suffix if source.suffix.lower() in suffixes else suffixes[0]
    return ".png" if config.bands in (1, 3) else ".tif"


def yolo_copy(source: Path, config: InputConfig) -> bytes:
    """A file in which Ultralytics sees what detkit sees in `source`: a copy, or else 8 bits without loss."""
    if _suffixes_if_plain(source, config):
        return plain_copy(source, config)

    pixels = read_image(source, config)
    file = io.BytesIO()
    if config.bands == 3:
        Image.fromarray(pixels).save(file, "PNG")
    else:  # Ultralytics takes a TIFF's pages as channels
        first, *others = map(Image.fromarray, np.moveaxis(pixels, 2, 0))
        first.save(file, "TIFF" if others else "PNG", save_all=bool(others), append_images=others)
    return file.getvalue()


def _suffixes_if_plain(source: Path, config: InputConfig) -> tuple[str, ...]:
    """The suffixes that a `plain_copy` may have. There are none if Ultralytics would see other pixels in it."""
    content = read_content(source)
    try:
        image = open_image(content)
    except DECODE_ERRORS:  # a TIFF that is beyond Pillow
        return ()

    with image:
        suffixes = SUFFIXES.get(image.format or "", ())
        is_opaque = image.mode in ("RGB", "L", "P") and "transparency" not in image.info
        if not is_opaque or has_16_bits(content, image) or config.bands != 3 or config.use_bands:
            return ()
        # OpenCV's versions agree only on a JPEG's EXIF segment. Pillow also finds an orientation elsewhere.
        is_rotated = image.getexif().get(ExifTags.Base.Orientation, UPRIGHT) != UPRIGHT
        return () if is_rotated and not (suffixes == JPEG_SUFFIXES and "exif" in image.info) else suffixes
