"""A GeoTIFF, or a TIFF too large to decode, that tiles are read from one by one."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detkit.config.model import InputConfig, TilesConfig
from detkit.data.images.bands import Picture
from detkit.data.images.decoding import DECODE_ERRORS, decode, reading, render
from detkit.data.images.geo import has_data, has_rasterio, is_tiff, open_raster, read_window
from detkit.data.images.scaling import input_scale
from detkit.data.limits import MAX_SIDE, is_too_large
from detkit.data.pixel_range import Span
from detkit.data.seen import SeenImages
from detkit.errors import DataError
from detkit.inference.pixels import checked
from detkit.structures.masks import Size, Window

OVERVIEW_SIDE = 4096
MOST_SHRINKING = 2  # a map that is this many times as large as any training image is not scaled as they were


class MosaicTiles(NamedTuple):
    """How a model without tiles detects in a mosaic: in pieces that it scales as it did its training images."""

    tiles: TilesConfig
    largest_whole: int  # the longest side of a map that is still taken whole

    @classmethod
    def of(cls, config: InputConfig, seen: SeenImages) -> "MosaicTiles | None":
        """None if the model has tiles, or if its weights do not record the size of their images."""
        if config.tiles or not seen.longest_side:
            return None
        side = config.short_side / input_scale((seen.median_height, seen.median_width), config)
        return cls(TilesConfig(size=32 * max(2, round(side / 32))), MOST_SHRINKING * seen.longest_side)


class Mosaic:
    """Stands in for an image's array, uint8 [H, W, bands]: it has a `shape`, and slicing it reads that window."""

    def __init__(self, path: Path, raster: Any, config: InputConfig) -> None:
        self._path = path
        self._raster = raster
        self._config = config
        self.shape = (*raster.shape, config.bands)

        if raster.dtypes[0] != "uint8":  # the levels are checked, or measured, once for all tiles
            picture = self._overview(OVERVIEW_SIDE // 4)
            checked(picture, config, path)
            if config.white_level == "per_image" and (span := Span.of(picture.pixels)):
                levels = {"black_level": float(span.levels.black), "white_level": float(span.levels.white)}
                self._config = config.model_copy(update=levels)

    def __getitem__(self, index: tuple[slice, slice]) -> np.ndarray:
        rows, columns = index
        return render(self._read(Window(columns.start, rows.start, columns.stop, rows.stop)), self._config)

    def has_data(self, window: Window) -> bool:
        with reading(self._path):
            return has_data(self._raster, window)

    @cached_property
    def overview(self) -> np.ndarray:
        """The whole mosaic, small enough to draw on."""
        return render(self._overview(OVERVIEW_SIDE), self._config)

    def _overview(self, side: int) -> Picture:
        height, width = self._raster.shape
        scale = min(1, side / max(height, width))
        return self._read(Window(0, 0, width, height), (max(1, round(height * scale)), max(1, round(width * scale))))

    def _read(self, window: Window, size: Size | None = None) -> Picture:
        with reading(self._path):
            return decode(read_window(self._raster, window, size), self._config)


def open_mosaic(path: Path, config: InputConfig, cut: MosaicTiles | None) -> Mosaic | None:
    """None if the file is to be decoded whole."""
    raster = None
    if is_tiff(path) and has_rasterio():
        with suppress(*DECODE_ERRORS):  # decoding it says why
            raster = open_raster(path)
    if raster is None:
        return None

    has_tiles = config.tiles or cut
    if is_too_large(raster.shape) and (not has_tiles or max(raster.shape) > MAX_SIDE):
        fix = f"cut it into parts of up to {MAX_SIDE} px" if has_tiles else "detect in tiles, as with --tile 1024"
        raise DataError(f"the image has {raster.width} x {raster.height} pixels, which is too many", path, fix)
    is_large_map = raster.crs and max(raster.shape) > (cut.largest_whole if cut else 0)
    if has_tiles and (is_too_large(raster.shape) or is_large_map) and not raster.subdatasets:
        return Mosaic(path, raster, config)
    raster.close()
    return None
