"""Pastes a mask's grid of probabilities onto its box, as a box-local bitmap."""

import math
from typing import Literal

import numpy as np

from detkit.structures.masks import Bitmap, Size

Style = Literal["exact", "torchvision"]


def paste(probabilities: np.ndarray, box: np.ndarray, size: Size, style: Style) -> Bitmap:
    """The pixels at which the grid [M, M] over `box` [4], interpolated bilinearly, reaches one half."""
    cells = len(probabilities)
    y0, rows = _axis(box[1], box[3], size[0], cells, style)
    x0, columns = _axis(box[0], box[2], size[1], cells, style)
    return Bitmap(x0, y0, rows @ probabilities @ columns.T >= 0.5)


def _axis(low: np.float32, high: np.float32, size: int, cells: int, style: Style) -> tuple[int, np.ndarray]:
    """The first pixel that the mask can reach, and each such pixel's weights on the cells [pixels, cells]."""
    if style == "torchvision":
        # It pads the grid by a cell, grows the box to match, truncates it to whole pixels and adds one.
        centre, half = (high + low) / 2, (high - low) / 2 * np.float32((cells + 2) / cells)
        first, last = int(centre - half), int(centre + half) + 1
        step = (last - first) / (cells + 2)
        start = first + step
    else:
        start, step = float(low), float(high - low) / cells
    first = min(max(math.floor(start), 0), size - 1)
    last = min(max(math.ceil(start + cells * step), first + 1), size)
    position = (np.arange(first, last) + 0.5 - start) / step - 0.5
    return first, (1 - np.abs(position[:, None] - np.arange(cells))).clip(min=0).astype(np.float32)
