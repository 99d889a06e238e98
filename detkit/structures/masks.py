"""One object's mask in three representations, none of which allocates a whole image.

A dataset stores a mask as `Polygons` or as an `Rle`, as COCO does. `rasterise` turns either into a
`Bitmap` at the network's input size, which holds only the pixels around the object.

Sizes are (height, width). An extent is a bounding box, `x0 y0 x1 y1`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

Size = tuple[int, int]
Extent = tuple[float, float, float, float]


class Window(NamedTuple):
    """A rectangle of whole pixels in an image: `image[y0:y1, x0:x1]`."""

    x0: int
    y0: int
    x1: int
    y1: int

    @property
    def size(self) -> Size:
        """The window's (height, width)."""
        return self.y1 - self.y0, self.x1 - self.x0


@dataclass(frozen=True, slots=True, eq=False)
class Bitmap:
    """A mask as the pixels of a window around it. Everything outside the window is background.

    `pixels` is bool [h, w], and its top left pixel lies at (x0, y0) in the image.
    """

    x0: int
    y0: int
    pixels: np.ndarray

    @classmethod
    def crop(cls, mask: np.ndarray) -> Bitmap:
        """The smallest Bitmap that holds an image-sized mask [H, W]; one pixel if it is empty."""
        rows = np.flatnonzero(mask.any(axis=1))
        columns = np.flatnonzero(mask.any(axis=0))
        if len(rows) == 0:
            return cls(0, 0, np.zeros((1, 1), dtype=bool))
        pixels = mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
        return cls(int(columns[0]), int(rows[0]), pixels.astype(bool))

    def flipped(self, image_width: int) -> Bitmap:
        """The mask after its image has been flipped horizontally."""
        width = self.pixels.shape[1]
        return Bitmap(image_width - self.x0 - width, self.y0, self.pixels[:, ::-1])

    def transposed(self) -> Bitmap:
        """The mask after its image's x and y have been swapped."""
        return Bitmap(self.y0, self.x0, self.pixels.T)

    def moved(self, x: int, y: int) -> Bitmap:
        """The mask shifted by `x` pixels to the right and `y` pixels down."""
        return Bitmap(self.x0 + x, self.y0 + y, self.pixels)

    def within(self, window: Window) -> Bitmap:
        """The mask after its image has been cropped to `window`, in the crop's coordinates."""
        local_window = np.subtract(window, (self.x0, self.y0, self.x0, self.y0))
        x0, y0, x1, y1 = np.maximum(local_window, 0).tolist()
        visible = Bitmap.crop(self.pixels[y0:y1, x0:x1])
        if not visible.pixels.any():
            return visible
        return visible.moved(self.x0 + x0 - window.x0, self.y0 + y0 - window.y0)

    def without(self, cover: np.ndarray) -> Bitmap:
        """The mask less the pixels of `cover`, bool [H, W]. It is the same object if they do not overlap."""
        hidden = self.pixels & self.under(cover)
        if not hidden.any():
            return self
        return Bitmap.crop(self.pixels ^ hidden).moved(self.x0, self.y0)

    def under(self, image: np.ndarray) -> np.ndarray:
        """The view [h, w] of `image` [H, W] that lies under `pixels`."""
        x0, y0, x1, y1 = self.extent()
        return image[y0:y1, x0:x1]

    def rasterise(self, size: Size, new_size: Size) -> Bitmap:
        """The mask after its image has been resized from `size` to `new_size`, by nearest pixel."""
        if new_size == size:
            return self
        window = _resized_window(self.extent(), size, new_size)
        rows, columns = _source_pixels(window, size, new_size)

        # A pixel outside the bitmap reads the border of background that is added here.
        padded = np.pad(self.pixels, 1)
        rows = (rows - self.y0 + 1).clip(0, padded.shape[0] - 1)
        columns = (columns - self.x0 + 1).clip(0, padded.shape[1] - 1)
        return Bitmap(window.x0, window.y0, padded[rows][:, columns])

    def area(self) -> int:
        """The number of foreground pixels."""
        return int(np.count_nonzero(self.pixels))

    def extent(self) -> Window:
        """The window that `pixels` covers, which may be larger than the mask's bounding box."""
        height, width = self.pixels.shape
        return Window(self.x0, self.y0, self.x0 + width, self.y0 + height)

    def to_array(self, size: Size) -> np.ndarray:
        """The mask over a whole image of this size, as bool [H, W]."""
        whole = np.zeros(size, dtype=bool)
        self.under(whole)[:] = self.pixels
        return whole

    def to_rle(self, size: Size) -> Rle:
        """The mask as run lengths over a whole image of this size."""
        height, width = size
        total = height * width

        # A run starts wherever the value changes on the way down a column.
        padded_columns = np.pad(self.pixels.T, ((0, 0), (1, 1)))
        columns, rows = np.nonzero(np.diff(padded_columns))
        positions = (columns + self.x0) * height + rows + self.y0

        # A run that ends at the foot of one column and restarts at the head of the next is one run.
        starts, repeats = np.unique(positions, return_counts=True)
        starts = starts[(repeats == 1) & (starts < total)]
        return Rle(size, np.diff(starts, prepend=0, append=total))


@dataclass(frozen=True, slots=True, eq=False)
class Rle:
    """A mask in COCO's run-length encoding, uncompressed, over an image of `size`.

    The `runs` go down each column in turn. They alternate, and the first is background.
    """

    size: Size
    runs: np.ndarray

    def area(self) -> float:
        """The number of foreground pixels."""
        return float(self.runs[1::2].sum())

    def extent(self) -> Extent:
        """The mask's bounding box."""
        x, y, width, height = coco_mask.toBbox(self.encode(self.size)).tolist()
        return x, y, x + width, y + height

    def encode(self, size: Size) -> dict[str, Any]:
        """The mask as the compressed RLE of COCO files: `{"size": [h, w], "counts": text}`."""
        uncompressed = {"size": list(size), "counts": self.runs.tolist()}
        return _json_ready(coco_mask.frPyObjects(uncompressed, *size))

    def rasterise(self, size: Size, new_size: Size) -> Bitmap:
        """The mask after its image has been resized from `size` to `new_size`, by nearest pixel."""
        window = _resized_window(self.extent(), size, new_size)
        rows, columns = _source_pixels(window, size, new_size)

        positions = columns[:, None] * size[0] + rows  # [w, h], counted down the columns
        run_index = np.searchsorted(np.cumsum(self.runs), positions, side="right")
        return Bitmap(window.x0, window.y0, run_index.T % 2 == 1)


@dataclass(frozen=True, slots=True, eq=False)
class Polygons:
    """A mask as the union of polygons. Each part is float64 [points, 2], with 3 points or more."""

    parts: tuple[np.ndarray, ...]

    @classmethod
    def of_box(cls, x0: float, y0: float, x1: float, y1: float) -> Polygons:
        """The mask that fills a box."""
        corners = np.array([[x0, y0], [x1, y0], [x1, y1], [x0, y1]], dtype=np.float64)
        return cls((corners,))

    def area(self) -> float:
        """The sum of the parts' areas, by the shoelace formula."""
        doubled_areas = []
        for part in self.parts:
            x, y = part.T
            doubled_areas.append(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)))
        return float(sum(doubled_areas)) / 2

    def outline(self) -> float:
        """The length of all edges, each measured as |dx| + |dy|."""
        lengths = [abs(part - np.roll(part, 1, 0)).sum() for part in self.parts]
        return float(sum(lengths))

    def extent(self) -> Extent:
        """The mask's bounding box."""
        points = np.concatenate(self.parts)
        x0, y0 = points.min(axis=0).tolist()
        x1, y1 = points.max(axis=0).tolist()
        return x0, y0, x1, y1

    def encode(self, size: Size) -> dict[str, Any]:
        """The mask as the compressed RLE of COCO files: `{"size": [h, w], "counts": text}`."""
        # pycocotools walks every edge pixel by pixel, so one wild coordinate would exhaust memory.
        limit = 100_000 + max(size)
        flat_parts = [part.clip(-limit, limit).ravel().tolist() for part in self.parts]
        rles = coco_mask.frPyObjects(flat_parts, *size)
        return _json_ready(coco_mask.merge(rles))

    def rasterise(self, size: Size, new_size: Size) -> Bitmap:
        """The mask in its image resized from `size` to `new_size`, as drawn by pycocotools."""
        window = _resized_window(self.extent(), size, new_size)
        height, width = window.size

        scale = (new_size[1] / size[1], new_size[0] / size[0])  # along x and y
        origin = (window.x0, window.y0)
        in_window = Polygons(tuple(part * scale - origin for part in self.parts))

        runs = decompress_runs(in_window.encode(window.size)["counts"])
        is_foreground = np.arange(len(runs)) % 2 == 1
        pixels = np.repeat(is_foreground, runs).reshape(width, height).T
        return Bitmap(window.x0, window.y0, pixels)


Mask = Polygons | Rle  # a mask as a dataset stores it


def decompress_runs(text: str) -> np.ndarray:
    """The run lengths in a compressed RLE's `counts` string. Raises ValueError if it is not one.

    pycocotools does not expose them, and its native code trusts them, so they must be checked
    first. Each character holds five bits of a signed number, lowest first, and a sixth that says
    "more follow". From the fourth on, a number is the difference from the run before last.
    """
    codes = np.frombuffer(text.encode(), dtype=np.uint8).astype(np.int64) - ord("0")
    more_follow = (codes & 0b100000) != 0
    if len(codes) == 0 or codes.min() < 0 or codes.max() > 0b111111 or more_follow[-1]:
        raise ValueError("its counts are not a compressed COCO RLE string")

    # The first and the last character of each number.
    last = np.flatnonzero(~more_follow)
    first = np.concatenate([[0], last[:-1] + 1])
    lengths = last - first + 1

    shifts = 5 * (np.arange(len(codes)) - np.repeat(first, lengths))
    unsigned = np.add.reduceat((codes & 0b11111) << shifts, first)
    sign_bits = codes[last] >> 4
    runs = unsigned - (sign_bits << (5 * lengths))  # two's complement

    runs[1::2] = np.cumsum(runs[1::2])
    runs[2::2] = np.cumsum(runs[2::2])
    return runs


def _resized_window(extent: Extent, size: Size, new_size: Size) -> Window:
    """The pixels of the resized image that cover an extent: at least one, all inside the image."""
    left, top, right, bottom = extent
    x0, x1 = _resized_span(left, right, size[1], new_size[1])
    y0, y1 = _resized_span(top, bottom, size[0], new_size[0])
    return Window(x0, y0, x1, y1)


def _resized_span(low: float, high: float, length: int, new_length: int) -> tuple[int, int]:
    """The start and stop of `_resized_window` along one axis."""
    scale = new_length / length
    start = min(max(math.floor(low * scale), 0), new_length - 1)
    stop = min(max(math.ceil(high * scale), start + 1), new_length)
    return start, stop


def _source_pixels(window: Window, size: Size, new_size: Size) -> tuple[np.ndarray, np.ndarray]:
    """The original's rows and columns under the pixel centres of a window of the resized image."""
    rows = (np.arange(window.y0, window.y1) + 0.5) * size[0] / new_size[0]
    columns = (np.arange(window.x0, window.x1) + 0.5) * size[1] / new_size[1]
    return rows.astype(np.int64), columns.astype(np.int64)


def _json_ready(rle: dict[str, Any]) -> dict[str, Any]:
    """pycocotools' RLE with plain ints and text, in place of numpy's ints and bytes."""
    return {"size": [int(side) for side in rle["size"]], "counts": rle["counts"].decode("ascii")}
