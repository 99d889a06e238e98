"""What a TIFF holds, through tifffile: its pages, and their bands in the dtype that they are stored in.

TIFF calls each stored picture a directory, and they are numbered here as Pillow numbers them. A page
is one directory, or one for each band. A pyramid's levels, a thumbnail and a mask are no pages.
"""

import logging
import math
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from detkit.config.model import InputConfig
from detkit.data.images.bands import UnreadableBands, takes_stored_bands

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # TIFF and BigTIFF, in either byte order
SLIDE_KINDS = ("svs", "ndpi", "scn", "qpi", "bif", "philips")  # their other directories show the label and the glass
MAX_VALUES = 2 << 30  # of a page: height x width x bands


class Tiff:
    """An open TIFF file."""

    def __init__(self, file: BinaryIO) -> None:
        import tifffile

        logging.getLogger("tifffile").setLevel(logging.ERROR)  # or it warns of GDAL's no-data values at each read
        tiff: Any = tifffile.TiffFile(file, offset=0, _multifile=False)
        self._tiff = tiff
        self._directories = list(self._tiff.pages)
        self._series = self._tiff.series[0]

        file.seek(self._tiff.pages.next_page_offset)
        self.is_cut_short = any(file.read(self._tiff.tiff.offsetsize))  # the last directory leads on to another

    def pages(self, config: InputConfig, splits_channels: bool) -> list[list[int]]:
        """The directories of each page. `splits_channels` is as for `pages_of`."""
        shown = self._shown()
        samples = self.header(shown[0]).samplesperpixel
        counts_bands = takes_stored_bands(config) and config.bands != 1

        # ImageJ and OME name the axes along which the directories lie. An editor may have left a stale description.
        lengths = zip(self._series.axes, self._series.shape, strict=True)
        axes = {axis: length for axis, length in lengths if axis not in "YXS"}
        has_channels = samples == 1 and "C" in axes and len(shown) % math.prod(axes.values()) == 0
        is_one_picture = len(axes) == 1 and not splits_channels and config.extra_bands != "ignore"
        if has_channels and (counts_bands or is_one_picture or axes["C"] == config.bands):
            table = np.reshape(shown, [-1, *axes.values()])
            return np.moveaxis(table, 1 + list(axes).index("C"), -1).reshape(-1, axes["C"]).tolist()

        may_be_bands = samples == 1 and axes.keys().isdisjoint("TZ")
        if counts_bands and (may_be_bands or samples * len(shown) == config.bands):
            return [shown]
        return [[index] for index in shown]

    def header(self, index: int) -> Any:
        """A directory's tags, as a tifffile.TiffPage."""
        return self._directories[0 if self._series.is_truncated else index].keyframe

    def bands(self, index: int) -> np.ndarray:
        """Decode a directory to [H, W, bands], as it is stored. Raises UnreadableBands if that needs imagecodecs."""
        header = self.header(index)
        if header.size > MAX_VALUES:
            raise Image.DecompressionBombError
        try:
            if self._series.is_truncated:
                self._tiff.filehandle.seek(self._series.dataoffset + index * header.nbytes)
                pixels = self._tiff.filehandle.read_array(self._tiff.byteorder + header.dtype.char, header.size)
            else:
                pixels = self._directories[index].asarray()
        except (ValueError, NotImplementedError, ImportError) as error:
            if isinstance(error, ImportError) or "imagecodecs" in str(error):
                raise UnreadableBands(
                    "its compression needs the package imagecodecs", "pip install imagecodecs"
                ) from None
            raise
        pixels = np.moveaxis(pixels.reshape(header.shape), [header.axes.index("Y"), header.axes.index("X")], [0, 1])
        return pixels.reshape(*pixels.shape[:2], -1)

    def is_beyond_pillow(self, index: int) -> bool:
        """Whether Pillow would give other values than the directory holds, and raise no error."""
        header = self.header(index)
        if header.samplesperpixel > 1:  # it cuts colours to 8 bits, and loses the alpha plane of gray
            return header.bitspersample > 8 or (header.samplesperpixel == 2 and header.planarconfig == 2)
        # It swaps the bytes of these twice.
        return self._tiff.byteorder == ">" and header.compression != 1 and header.dtype.kind in "if"

    def _shown(self) -> list[int]:
        """The directories that are pictures in their own right."""
        if self._series.is_truncated:  # ImageJ's large stacks have one directory for all pages
            return list(range(self._series.size // self.header(0).size))
        if self._series.kind in SLIDE_KINDS:
            return [page.index for page in self._series.pages]
        headers = map(self.header, range(len(self._directories)))
        return [index for index, header in enumerate(headers) if not (header.is_reduced or header.is_mask)] or [0]
