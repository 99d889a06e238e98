"""Images that have other bands than red, green and blue."""

import io

import numpy as np

MAX_VALUES = 2 << 30


def tiff_bands(content: bytes) -> np.ndarray:
    """A TIFF's first image as it is stored, [H, W, bands]. The bands may be samples, planes or pages."""
    import tifffile

    try:
        with tifffile.TiffFile(io.BytesIO(content)) as file:
            series = file.series[0]
            if series.size > MAX_VALUES:
                raise ValueError("it has too many pixels; cut it into tiles")
            pixels, axes = series.asarray(), series.axes
    except (ImportError, KeyError, IndexError) as error:
        raise ValueError(f"{error}; for some compressions, pip install imagecodecs") from None
    pixels = np.moveaxis(pixels, [axes.index("Y"), axes.index("X")], [0, 1])
    return np.ascontiguousarray(pixels.reshape(*pixels.shape[:2], -1))


def is_tiff(content: bytes) -> bool:
    return content[:4] in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def viewable(pixels: np.ndarray) -> np.ndarray:
    """The first three bands, as RGB."""
    return pixels if pixels.shape[2] == 3 else np.ascontiguousarray(pixels[..., np.arange(3) % pixels.shape[2]])
