"""An object's mask as polygons, run lengths or a box-local bitmap. None of them allocates a whole image.

Sizes are (height, width). An extent is `x0 y0 x1 y1`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as codec

Size = tuple[int, int]
Extent = tuple[float, float, float, float]


class Window(NamedTuple):
    """Whole pixels of an image."""

    x0: int
    y0: int
    x1: int
    y1: int

    @property
    def size(self) -> Size:
        return self.y1 - self.y0, self.x1 - self.x0


@dataclass(frozen=True, slots=True, eq=False)
class Bitmap:
    """The window of an image that holds a mask: `pixels` is bool [h, w] and starts at (x0, y0)."""

    x0: int
    y0: int
    pixels: np.ndarray

    @classmethod
    def crop(cls, mask: np.ndarray) -> Bitmap:
        """The smallest window around an image-sized mask [H, W]."""
        rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
        if len(rows) == 0:
            return cls(0, 0, np.zeros((1, 1), dtype=bool))
        window = mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        return cls(int(columns[0]), int(rows[0]), window.astype(bool))

    def flipped(self, image_width: int) -> Bitmap:
        return Bitmap(image_width - self.x0 - self.pixels.shape[1], self.y0, self.pixels[:, ::-1])

    def transposed(self) -> Bitmap:
        return Bitmap(self.y0, self.x0, self.pixels.T)

    def moved(self, x: int, y: int) -> Bitmap:
        return Bitmap(self.x0 + x, self.y0 + y, self.pixels)

    def within(self, window: Window) -> Bitmap:
        """What a window shows of the mask, in the window's own pixels."""
        x0, y0, x1, y1 = np.maximum(np.subtract(window, (self.x0, self.y0) * 2), 0).tolist()
        part = Bitmap.crop(self.pixels[y0:y1, x0:x1])
        return part.moved(self.x0 + x0 - window.x0, self.y0 + y0 - window.y0) if part.pixels.any() else part

    def rasterise(self, size: Size, new_size: Size) -> Bitmap:
        """The mask in the image resized from `size` to `new_size`, read at the pixels' centres."""
        if new_size == size:
            return self
        window = _window(self.extent(), size, new_size)
        rows, columns = _centres(window, size, new_size)
        around = np.pad(self.pixels, 1)
        rows, columns = (
            (rows - self.y0 + 1).clip(0, len(around) - 1),
            (columns - self.x0 + 1).clip(0, around.shape[1] - 1),
        )
        return Bitmap(*window[:2], around[rows][:, columns])

    def area(self) -> int:
        return int(np.count_nonzero(self.pixels))

    def extent(self) -> Window:
        """Of the window, which may be larger than the mask."""
        return Window(self.x0, self.y0, self.x0 + self.pixels.shape[1], self.y0 + self.pixels.shape[0])

    def to_array(self, size: Size) -> np.ndarray:
        """The mask over the whole image, bool [H, W]."""
        height, width = self.pixels.shape
        whole = np.zeros(size, dtype=bool)
        whole[self.y0 : self.y0 + height, self.x0 : self.x0 + width] = self.pixels
        return whole

    def to_rle(self, size: Size) -> Rle:
        columns, rows = np.nonzero(np.diff(np.pad(self.pixels.T, ((0, 0), (1, 1)))))
        edges, repeats = np.unique((columns + self.x0) * size[0] + rows + self.y0, return_counts=True)
        # A run that ends at the foot of one column and restarts at the head of the next is one run.
        edges = edges[(repeats == 1) & (edges < size[0] * size[1])]
        return Rle(size, np.diff(edges, prepend=0, append=size[0] * size[1]))


@dataclass(frozen=True, slots=True, eq=False)
class Rle:
    """COCO run lengths: column by column, alternating, background first."""

    size: Size
    runs: np.ndarray

    def area(self) -> float:
        return float(self.runs[1::2].sum())

    def extent(self) -> Extent:
        x, y, width, height = codec.toBbox(self.encode(self.size)).tolist()
        return x, y, x + width, y + height

    def encode(self, size: Size) -> dict[str, Any]:
        """The compressed form that COCO files and scorers use."""
        return _with_text_counts(codec.frPyObjects({"size": list(size), "counts": self.runs.tolist()}, *size))

    def rasterise(self, size: Size, new_size: Size) -> Bitmap:
        """The mask in the image resized from `size` to `new_size`, read at the pixels' centres."""
        window = _window(self.extent(), size, new_size)
        rows, columns = _centres(window, size, new_size)
        run = np.searchsorted(np.cumsum(self.runs), columns[:, None] * size[0] + rows, side="right")
        return Bitmap(*window[:2], run.T % 2 == 1)


@dataclass(frozen=True, slots=True, eq=False)
class Polygons:
    """The union of `parts`, each float64 [points, 2] with three points or more."""

    parts: tuple[np.ndarray, ...]

    @classmethod
    def of_box(cls, x0: float, y0: float, x1: float, y1: float) -> Polygons:
        return cls((np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]], dtype=np.float64),))

    def area(self) -> float:
        twice = (x @ np.roll(y, 1) - y @ np.roll(x, 1) for x, y in (part.T for part in self.parts))
        return float(sum(abs(value) for value in twice)) / 2

    def outline(self) -> float:
        """The edges' length, along x plus along y."""
        return float(sum(abs(part - np.roll(part, 1, 0)).sum() for part in self.parts))

    def extent(self) -> Extent:
        points = np.concatenate(self.parts)
        (x0, y0), (x1, y1) = points.min(axis=0).tolist(), points.max(axis=0).tolist()
        return x0, y0, x1, y1

    def encode(self, size: Size) -> dict[str, Any]:
        """The compressed form that COCO files and scorers use."""
        # pycocotools walks every edge pixel by pixel, so one wild coordinate would exhaust the memory.
        reach = 100_000 + max(size)
        parts = [part.clip(-reach, reach).ravel().tolist() for part in self.parts]
        return _with_text_counts(codec.merge(codec.frPyObjects(parts, *size)))

    def rasterise(self, size: Size, new_size: Size) -> Bitmap:
        """The mask in the image resized from `size` to `new_size`, drawn as pycocotools draws it."""
        x0, y0, x1, y1 = _window(self.extent(), size, new_size)
        scale = (new_size[1] / size[1], new_size[0] / size[0])
        local = Polygons(tuple(part * scale - (x0, y0) for part in self.parts))
        runs = decompress_runs(local.encode((y1 - y0, x1 - x0))["counts"])
        pixels = np.repeat(np.arange(len(runs)) % 2 == 1, runs)
        return Bitmap(x0, y0, pixels.reshape(x1 - x0, y1 - y0).T)


Mask = Polygons | Rle


def decompress_runs(text: str) -> np.ndarray:
    """The run lengths in a compressed `counts` string. Raises ValueError if it is not one.

    pycocotools does not expose them, and its native code trusts them, so they must be checked first.
    Each character holds five bits of a signed number, lowest first, and a sixth that says "more follow".
    From the fourth on, a number is the difference from the run before last.
    """
    codes = np.frombuffer(text.encode(), dtype=np.uint8).astype(np.int64) - 48
    if len(codes) == 0 or codes.min() < 0 or codes.max() > 63 or codes[-1] & 32:
        raise ValueError("its counts are not a compressed COCO RLE string")
    last = np.flatnonzero(codes & 32 == 0)
    first = np.concatenate([[0], last[:-1] + 1])
    lengths = last - first + 1
    shifts = 5 * (np.arange(len(codes)) - np.repeat(first, lengths))
    runs = np.add.reduceat((codes & 31) << shifts, first) - ((codes[last] >> 4) << (5 * lengths))
    runs[1::2] = np.cumsum(runs[1::2])
    runs[2::2] = np.cumsum(runs[2::2])
    return runs


def _window(extent: Extent, size: Size, new_size: Size) -> Window:
    """The pixels of the resized image that cover an extent: at least one, all inside the image."""

    def span(low: float, high: float, axis: int) -> tuple[int, int]:
        scale = new_size[axis] / size[axis]
        start = min(max(math.floor(low * scale), 0), new_size[axis] - 1)
        return start, min(max(math.ceil(high * scale), start + 1), new_size[axis])

    (x0, x1), (y0, y1) = span(extent[0], extent[2], 1), span(extent[1], extent[3], 0)
    return Window(x0, y0, x1, y1)


def _centres(window: Window, size: Size, new_size: Size) -> tuple[np.ndarray, np.ndarray]:
    """The original's rows and columns under the centres of the pixels in a window of the resized image."""
    rows = (np.arange(window.y0, window.y1) + 0.5) * size[0] / new_size[0]
    columns = (np.arange(window.x0, window.x1) + 0.5) * size[1] / new_size[1]
    return rows.astype(np.int64), columns.astype(np.int64)


def _with_text_counts(rle: dict[str, Any]) -> dict[str, Any]:
    return {"size": [int(side) for side in rle["size"]], "counts": rle["counts"].decode("ascii")}
