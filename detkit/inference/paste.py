"""Pastes a mask's grid of probabilities onto its box, as a box-local bitmap."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from detkit.structures.masks import Bitmap, Size, Window

Style = Literal["exact", "torchvision"]


@dataclass(frozen=True, eq=False)
class GridMask:
    """A mask that is still to be pasted. Call it for its Bitmap."""

    grid: np.ndarray  # [M, M]: probabilities over the box
    box: np.ndarray  # float32 [4]
    size: Size  # the image's
    style: Style

    def __call__(self) -> Bitmap:
        """Resize the grid to its box, bilinearly, and keep the pixels of at least 0.5."""
        window = self.window()
        return Bitmap(window.x0, window.y0, self.resized(window) >= 0.5)

    def window(self) -> Window:
        """The pixels that the mask can reach: at least one, and all of them inside the image."""

        def reach(axis: int, image_side: int) -> tuple[int, int]:
            start, cell_size = self._cells(axis)
            first = min(max(math.floor(start), 0), image_side - 1)
            end = start + len(self.grid) * cell_size
            return first, min(max(math.ceil(end), first + 1), image_side)

        (x0, x1), (y0, y1) = reach(0, self.size[1]), reach(1, self.size[0])
        return Window(x0, y0, x1, y1)

    def resized(self, window: Window) -> np.ndarray:
        """The probabilities at the pixels of `window`, float32 [h, w]. They are 0 beyond the grid."""

        def weights(axis: int, first: int, stop: int) -> np.ndarray:
            start, cell_size = self._cells(axis)
            in_cells = (np.arange(first, stop) + 0.5 - start) / cell_size - 0.5
            distances = np.abs(in_cells[:, None] - np.arange(len(self.grid)))
            return (1 - distances).clip(min=0).astype(np.float32)  # [pixels, M]

        return weights(1, window.y0, window.y1) @ self.grid @ weights(0, window.x0, window.x1).T

    def _cells(self, axis: int) -> tuple[float, float]:
        """Along x (0) or y (1): where the first cell starts, and the size of a cell."""
        low, high = self.box[axis], self.box[axis + 2]
        cells = len(self.grid)
        if self.style == "torchvision":
            return _torchvision_grid(low, high, cells)
        return float(low), float(high - low) / cells


def mean_mask(masks: Sequence[GridMask], weights: np.ndarray, box: np.ndarray) -> Bitmap:
    """Average the probabilities of masks whose boxes differ, pixel by pixel within `box`, and keep those of 0.5."""
    window = replace(masks[0], box=box).window()
    mean = np.average([mask.resized(window) for mask in masks], axis=0, weights=weights)
    return Bitmap(window.x0, window.y0, mean >= 0.5)


def _torchvision_grid(low: np.float32, high: np.float32, cells: int) -> tuple[float, float]:
    """Where torchvision's first cell starts, and the size of a cell.

    It pads the grid by a cell, grows the box to match, truncates it to whole pixels and adds one.
    """
    padded_cells = cells + 2
    centre = (high + low) / 2
    half_side = (high - low) / 2 * np.float32(padded_cells / cells)
    first = int(centre - half_side)
    stop = int(centre + half_side) + 1

    cell_size = (stop - first) / padded_cells
    return first + cell_size, cell_size
