"""Remembers what decoding each image showed, so that an unchanged dataset starts at once.

A record is valid while the hash of the file's content is the same. The file's stamp (inode, size
and times) only saves computing that hash again.
"""

import hashlib
import io
import time
from contextlib import suppress
from pathlib import Path

import msgspec
import PIL

from detkit.cache import cache_path
from detkit.config.model import InputConfig
from detkit.data.copies import perceptual_hash
from detkit.data.images.bands import Picture, UnknownBands, choose_bands
from detkit.data.images.decoding import pages_of, read_content, render
from detkit.data.images.geo import block_window
from detkit.data.pixel_range import PixelFacts, Span
from detkit.files import atomic_write
from detkit.structures.masks import Size

VERSION = 7  # changes with the decoder or the facts
# A file this young could be written again within its file system's tick, and keep its stamp.
SETTLED_NS = 2_000_000_000


class Facts(msgspec.Struct, array_like=True, frozen=True):
    """What the checks need to know of a decoded image."""

    size: Size  # once it is upright
    orientation: int  # its EXIF tag
    mode: str  # Pillow's name for its pixel format
    pixels: PixelFacts
    perceptual_hash: bytes
    has_pages: bool  # of which only the first is read


class _Record(msgspec.Struct, array_like=True):
    stamp: str
    digest: str
    facts: Facts


class ImageCache:
    """The facts of the images that the label file `labels` lists, kept in one cache file.

    Of `config`, only the choice of bands counts.
    """

    def __init__(self, labels: Path, config: InputConfig) -> None:
        bands = config.model_dump(include={"use_bands", "extra_bands"}) | {"channels": config.bands}
        key = repr((VERSION, PIL.__version__, bands, str(labels.absolute())))
        self._path = cache_path("images", hashlib.sha256(key.encode()).hexdigest()[:24])
        self._config = InputConfig(**bands, white_level="per_image")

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
            facts = record.facts if record and record.digest == digest else _decode_facts(content, self._config)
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
    status = (path.parent if block_window(path) else path).stat()
    age = time.time_ns() - max(status.st_ctime_ns, status.st_mtime_ns)
    if age <= SETTLED_NS:
        return ""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _decode_facts(content: bytes, config: InputConfig) -> Facts:
    """An image with more bands than its colours is measured in all of them, since a new model takes them all."""
    pages = pages_of(io.BytesIO(content), config)
    stored = next(pages)()
    try:
        picture = choose_bands(stored, config)
        finding = "unread_bands" if picture.unread_bands else ""
    except UnknownBands:
        if config.extra_bands != "auto":
            raise
        picture, finding = Picture(stored.bands), "unknown_bands"

    return Facts(
        size=picture.pixels.shape[:2],
        orientation=stored.orientation,
        mode=stored.mode,
        pixels=PixelFacts(Span.of(stored.bands if finding else picture.pixels), stored.bands.shape[2], finding),
        perceptual_hash=perceptual_hash(render(picture, config)),
        has_pages=config.extra_bands != "ignore" and any(pages),
    )
