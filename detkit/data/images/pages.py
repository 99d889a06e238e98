"""The pages of a TIFF stack or an animation, which are frames as a video's are.

A pyramid's levels, a thumbnail, a mask and a phone's preview are no pages. Pages that hold the
bands of one picture count as one.
"""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any, BinaryIO

import cv2
import numpy as np
from PIL import Image

from detkit.config.model import InputConfig
from detkit.data.images.bands import Picture, takes_stored_bands
from detkit.data.images.decoding import DECODE_ERRORS, FORMATS, MAX_VALUES, decode, is_tiff, picture_of

Page = Callable[[], Picture]  # decodes it, or raises one of DECODE_ERRORS

SLIDE_KINDS = ("svs", "ndpi", "scn", "qpi", "bif", "philips")  # their other pages show the label and the glass
THUMBNAIL = (16, 16)
COPY_ERROR = 0.25  # the most by which the thumbnails of a page and of its smaller copy differ, of their range


def pages_of(file: BinaryIO, config: InputConfig) -> list[Page]:
    """The pages of an open image file, to be decoded one at a time. Raises one of `DECODE_ERRORS`.

    The list is empty if `decode` gives all that the file shows, and if it is no image.
    """
    try:
        starts_as_tiff = is_tiff(file.read(4))
        file.seek(0)
        source = _Tiff(file, config) if starts_as_tiff else _open(file)
    except DECODE_ERRORS:
        return []  # `decode` says why

    with _damage_as_value_error():
        if isinstance(source, _Tiff):
            return source.pages()
        indices = _views(source) if source.format == "MPO" else range(getattr(source, "n_frames", 1))
        return [partial(_with_pillow, source, index, config) for index in indices] if len(indices) > 1 else []


def _open(file: BinaryIO) -> Image.Image:
    return Image.open(file, formats=[name for name in FORMATS if name in Image.registered_extensions().values()])


def _views(image: Any) -> list[int]:
    """A JPEG's further pictures are previews or depth maps, unless a stereo camera or a burst took them."""
    kinds = [entry["Attribute"]["MPType"] for entry in image.mpinfo[0xB002]]
    return [index for index, kind in enumerate(kinds) if index == 0 or kind.startswith("Multi-Frame")]


def _with_pillow(image: Image.Image, index: int, config: InputConfig) -> Picture:
    with _damage_as_value_error():
        image.seek(index)
        return picture_of(image, config)


class _Tiff:
    """TIFF calls each stored picture a directory. They are numbered here as Pillow numbers them."""

    def __init__(self, file: BinaryIO, config: InputConfig) -> None:
        import tifffile

        self._file = file
        self._config = config
        with _damage_as_value_error():
            self._tiff: Any = tifffile.TiffFile(file, _multifile=False)

    def pages(self) -> list[Page]:
        tiff = self._tiff
        may_hide_pages = tiff.is_imagej or tiff.is_stk or tiff.is_shaped
        groups = self._grouped(self._shown()) if len(tiff.pages) > 1 or may_hide_pages else [[0]]
        pages: list[Page] = [partial(self._decode, group, self._config) for group in groups]
        if self._is_cut_short():
            return [*pages, _lost_pages]
        return pages if len(groups) > 1 or groups[0][0] > 0 else []

    def _shown(self) -> list[int]:
        """The directories that are pictures in their own right."""
        if self._series.is_truncated:  # ImageJ's large stacks have one directory for all pages
            return list(range(self._series.size // self._directories[0].size))
        if self._series.kind in SLIDE_KINDS:
            return [page.index for page in self._series.pages]

        shown: list[int] = []
        for index, directory in enumerate(self._directories):
            is_marked = directory.keyframe.is_reduced or directory.keyframe.is_mask
            if not is_marked and not (shown and self._is_smaller_copy(index, shown[-1])):
                shown.append(index)
        return shown or [0]

    def _grouped(self, shown: list[int]) -> list[list[int]]:
        """The directories of each page: one, or one for each band."""
        lengths = dict(zip(self._series.axes, self._series.shape, strict=True))
        samples = self._directory(shown[0]).samplesperpixel
        counts_bands = takes_stored_bands(self._config) and self._config.bands != 1

        if samples == 1 and "C" in lengths and (counts_bands or lengths["C"] == self._config.bands):
            axes = [axis for axis in lengths if axis not in "YXS"]
            table = np.reshape(shown, [-1, *(lengths[axis] for axis in axes)])
            return np.moveaxis(table, 1 + axes.index("C"), -1).reshape(-1, lengths["C"]).tolist()
        is_unnamed = samples == 1 and lengths.keys().isdisjoint("TZ")
        if counts_bands and (is_unnamed or samples * len(shown) == self._config.bands):
            return [shown]
        return [[index] for index in shown]

    def _is_smaller_copy(self, index: int, original: int) -> bool:
        """Not every writer marks a pyramid's levels, and a scan's pages may differ in size too."""
        small, large = self._directory(index), self._directory(original)
        if small.imagewidth >= large.imagewidth or small.imagelength >= large.imagelength:
            return False
        with suppress(*DECODE_ERRORS):
            pictures = (self._decode([page], self._config).pixels for page in (index, original))
            copy, whole = (cv2.resize(np.float32(p), THUMBNAIL, interpolation=cv2.INTER_AREA) for p in pictures)
            return bool(abs(copy - whole).max() <= COPY_ERROR * np.ptp(whole))
        return False

    def _is_cut_short(self) -> bool:
        """Whether the last directory that was found leads on to another."""
        self._file.seek(self._tiff.pages.next_page_offset)
        return any(self._file.read(self._tiff.tiff.offsetsize))

    def _decode(self, group: list[int], config: InputConfig) -> Picture:
        """Pillow knows more compressions, and tifffile more kinds of pixels."""
        import tifffile

        first = self._directory(group[0])
        is_plain = first.samplesperpixel == 1 and first.compression != tifffile.COMPRESSION.NONE
        is_colour = first.bitspersample <= 8 and first.photometric != tifffile.PHOTOMETRIC.MINISBLACK
        if len(group) == 1 and (is_plain or is_colour) and not self._series.is_truncated:
            with suppress(*DECODE_ERRORS):
                return _with_pillow(self._image, group[0], config)

        if first.size * len(group) > MAX_VALUES:
            raise Image.DecompressionBombError
        with _damage_as_value_error():
            alone = io.BytesIO()
            tifffile.imwrite(
                alone,
                np.dstack([self._pixels(index) for index in group]).squeeze(),
                photometric="rgb" if len(group) == 1 and first.photometric.name == "RGB" else "minisblack",
                planarconfig="contig" if first.samplesperpixel * len(group) > 1 else None,
                extrasamples=first.extrasamples or None,
            )
        return decode(alone.getvalue(), config)

    def _pixels(self, index: int) -> np.ndarray:
        """[H, W] or [H, W, samples]."""
        first = self._directory(index)
        if self._series.is_truncated:
            self._tiff.filehandle.seek(self._series.dataoffset + index * first.nbytes)
            pixels = self._tiff.filehandle.read_array(self._tiff.byteorder + first.dtype.char, first.size)
        else:
            pixels = self._directories[index].asarray()
        return np.moveaxis(pixels.reshape(first.shape), [first.axes.index("Y"), first.axes.index("X")], [0, 1])

    def _directory(self, index: int) -> Any:
        return self._directories[0 if self._series.is_truncated else index].keyframe

    @cached_property
    def _directories(self) -> list[Any]:
        return list(self._tiff.pages)

    @cached_property
    def _series(self) -> Any:
        return self._tiff.series[0]

    @cached_property
    def _image(self) -> Image.Image:
        return _open(self._file)


def _lost_pages() -> Picture:
    raise ValueError("the file is cut short, and any further pages are lost")


@contextmanager
def _damage_as_value_error() -> Iterator[None]:
    try:
        yield
    except (*DECODE_ERRORS, MemoryError):
        raise
    except Exception as error:  # a damaged list of pages makes Pillow and tifffile raise nearly anything
        raise ValueError(f"{type(error).__name__}: {error}") from None
