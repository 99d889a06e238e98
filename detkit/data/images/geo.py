"""Where an image lies on the map, and mosaics that are read by windows. Both through rasterio, the extra `geo`.

A block of a mosaic has a path of its own, `mosaic.tif/mosaic_X0_Y0_X1_Y1.tif`, so that it is an image like any other.
"""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from detkit.structures.masks import Size, Window
from detkit.structures.measurements import PixelSize

# Not all that GDAL knows: a VRT would make it open other files, or URLs.
DRIVERS = {".tif": "GTiff", ".tiff": "GTiff", ".png": "PNG", ".jpg": "JPEG", ".jpeg": "JPEG", ".jp2": "JP2OpenJPEG"}
INSTALL = "pip install rasterio"
CACHE_BYTES = 256 << 20  # GDAL's default is a twentieth of the machine's memory
LON_LAT = "OGC:CRS84"
BLOCK_NAME = re.compile(r".*_(\d+)_(\d+)_(\d+)_(\d+)\.tif")
UNITS = {"metre": "m", "foot": "ft", "US survey foot": "US ft"}
MOST_DISTORTION = 0.01  # of a map's lengths, for them to count as those on the ground


def has_rasterio() -> bool:
    return find_spec("rasterio") is not None


def is_tiff(path: Path) -> bool:
    return DRIVERS.get(path.suffix.lower()) == "GTiff"


def open_raster(path: Path) -> Any:
    """A rasterio dataset. Raises an OSError or a ValueError, as the other decoders do."""
    if not has_rasterio():
        raise ValueError(f"maps and mosaics need the package rasterio; {INSTALL}")
    import rasterio

    if path.suffix.lower() not in DRIVERS or not path.is_file():
        raise ValueError("it is no GeoTIFF")
    with warnings.catch_warnings(action="ignore"):  # that it has no place on the map
        return rasterio.open(path.absolute(), driver=DRIVERS[path.suffix.lower()])


@dataclass(frozen=True)
class Georeference:
    """An image's affine `matrix` [2, 3] from pixels to its map's coordinates, and that map's `crs`, if it names one."""

    matrix: np.ndarray
    crs: Any
    size: Size

    @classmethod
    def of(cls, path: Path) -> "Georeference | None":
        """None if neither the file nor a world file beside it places the image."""
        if path.suffix.lower() in DRIVERS:
            with suppress(OSError), open_raster(path) as raster:  # an image that GDAL cannot open is no map
                if raster.crs or not raster.transform.is_identity:
                    return cls(np.reshape(tuple(raster.transform)[:6], (2, 3)), raster.crs, raster.shape)
        return None

    @property
    def earth_crs(self) -> Any:
        """The `crs`, unless it is a site's own, which no other can be converted to."""
        return self.crs if self.crs and (self.crs.is_projected or self.crs.is_geographic) else None

    def to_map(self, points: np.ndarray, crs: Any = LON_LAT) -> np.ndarray:
        """Pixels [N, 2] in the coordinates of `crs`. An image without an `earth_crs` keeps its own."""
        return _reprojected(points @ self.matrix[:, :2].T + self.matrix[:, 2], self.earth_crs, crs)

    def to_pixels(self, points: np.ndarray, crs: Any) -> np.ndarray:
        """The inverse of `to_map`."""
        return (_reprojected(points, crs, self.earth_crs) - self.matrix[:, 2]) @ np.linalg.inv(self.matrix[:, :2]).T

    def pixel_size(self) -> PixelSize | None:
        """In the map's unit. Degrees, and a stretched map such as Web Mercator, give metres on the ground."""
        if not self.crs:
            return None
        steps, unit = self.matrix[:, :2], self.crs.units_factor[0]
        if self.earth_crs:
            middle = np.array(self.size[::-1]) / 2
            ((lon, lat),) = self.to_map(middle[None])
            on_ground = self.to_map(middle + np.eye(2), f"+proj=aeqd +lon_0={lon} +lat_0={lat} +datum=WGS84").T
            stretch = np.linalg.norm(steps, axis=0) * self.crs.units_factor[1] / np.linalg.norm(on_ground, axis=0)
            if self.crs.is_geographic or abs(stretch - 1).max() > MOST_DISTORTION:
                steps, unit = on_ground, "metre"
        # The factor with the same lengths and angles, and the x axis where the image has it.
        return PixelSize(np.linalg.cholesky(steps.T @ steps).T, UNITS.get(unit, unit))


def _reprojected(points: np.ndarray, source: Any, target: Any) -> np.ndarray:
    from rasterio.warp import transform

    if not source or not target:
        return points
    try:
        return np.column_stack(transform(source, target, points[:, 0], points[:, 1]))
    except Exception as error:  # PROJ's errors have no public base class
        raise ValueError(f"its coordinates cannot be converted from {source} to {target}: {error}") from None


def block_path(mosaic: Path, window: Window) -> Path:
    return mosaic / f"{mosaic.stem}_{'_'.join(map(str, window))}.tif"


def block_window(path: Path) -> Window | None:
    """The window that a `block_path` stands for, or None for any other path."""
    match = BLOCK_NAME.fullmatch(path.name) if is_tiff(path.parent) else None
    return Window(*map(int, match.groups())) if match and path.parent.is_file() else None


def read_window(raster: Any, window: Window, size: Size | None = None) -> bytes:
    """A window of an open raster as a plain TIFF, for the one decoder. With `size`, it is scaled to that."""
    import tifffile

    with _small_cache():
        shape = size and (raster.count, *size)
        bands = np.moveaxis(raster.read(window=_slices(window), out_shape=shape), 0, 2)
    kinds = [kind.name for kind in raster.colorinterp]
    if kinds == ["palette"]:
        colours = raster.colormap(1)
        bands = np.array([colours[index][:3] for index in range(len(colours))], np.uint8)[bands[..., 0]]
        kinds = ["red", "green", "blue"]

    is_rgb = kinds[:3] == ["red", "green", "blue"]
    extras = ["unassalpha" if kind == "alpha" else "unspecified" for kind in kinds[3 if is_rgb else 1 :]]
    layout: dict[str, Any] = {"planarconfig": "contig", "extrasamples": extras} if len(kinds) > 1 else {}
    file = io.BytesIO()
    pixels = bands if layout else bands[..., 0]
    if raster.nodata is not None:
        layout["extratags"] = [("GDAL_NODATA", "s", 0, f"{raster.nodata:.17g}")]
    tifffile.imwrite(file, pixels, photometric="rgb" if is_rgb else "minisblack", metadata=None, **layout)
    return file.getvalue()


def has_data(raster: Any, window: Window) -> bool:
    """False if the file marks all of a window as no data, or if it has one colour, as a mosaic's margin does."""
    with _small_cache():
        bands = raster.read(window=_slices(window))
        return bool((bands != bands[:, :1, :1]).any() and raster.dataset_mask(window=_slices(window)).any())


def _slices(window: Window) -> tuple[tuple[int, int], tuple[int, int]]:
    return (window.y0, window.y1), (window.x0, window.x1)


@contextmanager
def _small_cache() -> Iterator[None]:
    import rasterio

    with rasterio.Env(GDAL_CACHEMAX=CACHE_BYTES), warnings.catch_warnings(action="ignore"):
        yield
