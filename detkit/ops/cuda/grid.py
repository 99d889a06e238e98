"""bilinear.cuh's Grid."""

import ctypes
from collections.abc import Sequence

from detkit.errors import DataError

MAX_BINS, MAX_SAMPLING_RATIO = 2**15, 64  # along one side


class Grid(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int32) for name in ("height", "width", "sampling_ratio", "aligned"))


def checked_grid(grid: Sequence[int]) -> Grid:
    height, width, sampling_ratio, aligned = grid
    if not (0 < height <= MAX_BINS and 0 < width <= MAX_BINS and 0 <= sampling_ratio <= MAX_SAMPLING_RATIO):
        fix = f"keep each side from 1 to {MAX_BINS}, and the sampling ratio at most {MAX_SAMPLING_RATIO}"
        raise DataError(f"the output is {height} x {width}, with {sampling_ratio} samples", "RoIAlign", fix)
    return Grid(height, width, sampling_ratio, bool(aligned))
