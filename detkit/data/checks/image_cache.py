"""Remembers what decoding each image showed, so that an unchanged dataset starts at once.

A record is valid while the hash of the file's content is the same. The file's stamp (inode, size
and times) only saves computing that hash again.
"""

import hashlib
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np
import PIL

from detkit.cache import cache_path
from detkit.data.copies import perceptual_hash
from detkit.data.images.decoding import count_tiff_bands, decode, is_tiff, read_content
from detkit.files import atomic_write
from detkit.structures.masks import Size

VERSION = 3  # changes with the decoder or the facts
# A file this young could be written again within its file system's tick, and keep its stamp.
SETTLED_NS = 2_000_000_000


class Facts(msgspec.Struct, array_like=True, frozen=True):
    """What the checks need to know of a decoded image."""

    size: Size  # once it is upright
    orientation: int  # its EXIF tag
    mode: str  # Pillow's name for its pixel format
    brightest: float | None  # of 16-bit or float pixels
    is_float: bool
    bands: int  # of a TIFF that is read as RGB or gray although it has more; otherwise 0
    perceptual_hash: bytes


class _Record(msgspec.Struct, array_like=True):
    stamp: str
    digest: str
    facts: Facts


class ImageCache:
    """The facts of the images that the label file `labels` lists, kept in one cache file.

    `bands` is the number of channels that the model reads.
    """

    def __init__(self, labels: Path, bands: int = 3) -> None:
        key = repr((VERSION, PIL.__version__, bands, str(labels.absolute())))
        self._path = cache_path("images", hashlib.sha256(key.encode()).hexdigest()[:24])
        self._bands = bands

        self._old: dict[bytes, _Record] = {}
        self._new: dict[bytes, _Record] = {}
        with suppress(OSError, msgspec.MsgspecError):
            self._old = msgspec.msgpack.decode(self._path.read_bytes(), type=dict[bytes, _Record])

    def examine(self, path: Path) -> tuple[str, Facts]:
        """An image file's hash and facts. Raises one of DECODE_ERRORS; failures are not cached."""
        key = bytes(path.absolute())
        record = self._old.get(key)
        stamp = _stamp(path)
        if record is None or not stamp or record.stamp != stamp:
            content = read_content(path)
            digest = hashlib.sha256(content).hexdigest()[:32]
            facts = record.facts if record and record.digest == digest else _decode_facts(content, self._bands)
            record = _Record(stamp, digest, facts)

        self._new[key] = record
        return record.digest, record.facts

    def save(self) -> None:
        """Replace the cache file with the images that were examined, if they differ from it."""
        if self._new == self._old:
            return
        # A read-only cache only costs time.
        with suppress(OSError), atomic_write(self._path) as temporary:
            temporary.write_bytes(msgspec.msgpack.encode(self._new))


def _stamp(path: Path) -> str:
    """A text that changes whenever the file does. It is empty while the file is too new to be sure of that.

    It includes the change time, because tools such as `cp -p` restore the modification time.
    """
    status = path.stat()
    age = time.time_ns() - max(status.st_ctime_ns, status.st_mtime_ns)
    if age <= SETTLED_NS:
        return ""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _decode_facts(content: bytes, bands: int) -> Facts:
    pixels, orientation, mode = decode(content, bands=bands)

    stored_bands = 0
    with suppress(ValueError):  # Pillow has read it, which is what counts
        if bands == 3 and is_tiff(content):
            stored_bands = count_tiff_bands(content)

    bands_read = 4 if mode == "CMYK" else 3 if mode.startswith(("RGB", "YCbCr", "LAB")) else 1
    return Facts(
        size=pixels.shape[:2],
        orientation=orientation,
        mode=mode,
        brightest=None if pixels.dtype == np.uint8 else float(np.nan_to_num(pixels).max()),
        is_float=pixels.dtype.kind == "f",
        bands=stored_bands if stored_bands > bands_read else 0,
        perceptual_hash=perceptual_hash(pixels),
    )
