"""Stores many objects' masks in a few flat arrays, and measures all of them at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from detkit.structures.masks import Mask, Polygons, Rle

# A mask as a file gives it: run lengths, or polygons as flat lists x, y, x, y, ...
# An object without a mask has an empty list.
WrittenMask = Rle | Sequence[Sequence[float]]
# The array of a MaskTable that each of its `ends` arrays points into.
POINTS_INTO = {"point_ends": "points", "part_ends": "point_ends", "run_ends": "runs"}
MAX_COORDINATE = 1e9  # coordinates are clipped to this, which keeps their squares finite


class Measures(NamedTuple):
    """The bounds, area and outline of N masks."""

    extent: np.ndarray  # float64 [N, 4], x0 y0 x1 y1; NaN without a mask
    area: np.ndarray  # float64 [N]
    outline: np.ndarray  # float64 [N]: the length of the polygons' edges, along x plus along y
    lost_parts: np.ndarray  # bool [N]: a polygon without an area was left out


@dataclass(frozen=True, eq=False)
class MaskTable:
    """N masks, each either polygons ("parts") or run lengths, stored end to end.

    The `ends` arrays are running totals. Mask `i` has the parts `part_ends[i - 1]:part_ends[i]`,
    and part `j` has the points `point_ends[j - 1]:point_ends[j]`. `run_ends` divides `runs` alike.
    """

    points: np.ndarray  # float32 [P, 2]
    point_ends: np.ndarray  # int64 [parts]
    part_ends: np.ndarray  # int64 [N]
    runs: np.ndarray  # int32 [R]
    run_ends: np.ndarray  # int64 [N]
    rle_sizes: np.ndarray  # int32 [N, 2]: height and width; zero where a mask is not RLE

    def __len__(self) -> int:
        return len(self.part_ends)

    def __getitem__(self, index: int) -> Mask | None:
        height, width = self.rle_sizes[index].tolist()
        if height:
            runs = self.runs[_span(self.run_ends, index)]
            return Rle((height, width), runs.astype(np.int64))

        parts = _span(self.part_ends, index)
        polygons = tuple(
            self.points[_span(self.point_ends, part)].astype(np.float64)  # [points, 2]
            for part in range(parts.start, parts.stop)
        )
        return Polygons(polygons) if polygons else None

    def scaled(self, factors: np.ndarray) -> MaskTable:
        """A copy with each mask's polygons multiplied by its `factors` [N, 2] on x and y."""
        mask_point_ends = np.append(0, self.point_ends)[self.part_ends]
        points_per_mask = np.diff(mask_point_ends, prepend=0)
        points = self.points * np.repeat(factors, points_per_mask, axis=0)
        return replace(self, points=_to_float32(points))

    @classmethod
    def join(cls, tables: Sequence[MaskTable]) -> MaskTable:
        """Concatenate tables."""
        growing = GrowingTable()
        for table in tables:
            growing.append(table)
        return growing.finish()


class GrowingTable:
    """Builds one MaskTable from many, by appending each of their arrays to one buffer.

    Concatenating many small tables at the end would leave as much memory again in freed pieces,
    which the allocator cannot give back.
    """

    def __init__(self) -> None:
        self._empty, _ = pack_masks([])  # it shows each array's dtype and shape
        self._buffers = {field.name: bytearray() for field in fields(MaskTable)}
        self._lengths = dict.fromkeys(self._buffers, 0)

    def append(self, table: MaskTable) -> None:
        """Add a table's masks after those that are already here."""
        lengths_before = dict(self._lengths)
        for name, buffer in self._buffers.items():
            array = getattr(table, name)
            if name in POINTS_INTO:
                array = array + lengths_before[POINTS_INTO[name]]
            buffer += array.tobytes()
            self._lengths[name] += len(array)

    def finish(self) -> MaskTable:
        """All the masks as one table, which shares the buffers' memory."""
        arrays = {}
        for name, buffer in self._buffers.items():
            like = getattr(self._empty, name)
            arrays[name] = np.frombuffer(buffer, like.dtype).reshape(-1, *like.shape[1:])
        return MaskTable(**arrays)


def pack_masks(masks: Sequence[WrittenMask]) -> tuple[MaskTable, Measures]:
    """Pack N masks into a table, and measure them.

    Every polygon must have one point or more. Those without an area are left out.
    """
    parts_by_mask = [() if isinstance(mask, Rle) else mask for mask in masks]
    part_counts = np.fromiter(map(len, parts_by_mask), np.int64, len(masks))
    owner = np.repeat(np.arange(len(masks)), part_counts)  # [parts]: the mask that each belongs to

    parts = list(chain.from_iterable(parts_by_mask))
    point_counts = np.fromiter(map(len, parts), np.int64, len(parts)) // 2
    coordinates = np.fromiter(chain.from_iterable(parts), np.float64, 2 * point_counts.sum())
    points = coordinates.clip(-MAX_COORDINATE, MAX_COORDINATE).reshape(-1, 2)

    part_measures = _measure_parts(points, point_counts)
    measures = _measure_masks(part_measures, owner, len(masks))

    runs = [np.zeros(0)]
    run_counts = np.zeros(len(masks), np.int64)
    rle_sizes = np.zeros((len(masks), 2), np.int32)
    for index, mask in enumerate(masks):
        if isinstance(mask, Rle):
            runs.append(mask.runs)
            run_counts[index] = len(mask.runs)
            rle_sizes[index] = mask.size
            measures.extent[index] = mask.extent()
            measures.area[index] = mask.area()

    kept = ~part_measures.lost_parts
    points = points if kept.all() else points[np.repeat(kept, point_counts)]
    table = MaskTable(
        points=_to_float32(points),
        point_ends=point_counts[kept].cumsum(),
        part_ends=np.bincount(owner[kept], minlength=len(masks)).cumsum(),
        runs=np.concatenate(runs).astype(np.int32),
        run_ends=run_counts.cumsum(),
        rle_sizes=rle_sizes,
    )
    return table, measures


def _measure_parts(points: np.ndarray, point_counts: np.ndarray) -> Measures:
    """Measure polygons as if each were a mask. Their `points` [P, 2] lie end to end, `point_counts` [parts] each."""
    starts = point_counts.cumsum() - point_counts

    def sum_by_part(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, starts)

    xy = np.ascontiguousarray(points.T)  # [2, P]
    lowest = np.minimum.reduceat(xy, starts, axis=1)
    highest = np.maximum.reduceat(xy, starts, axis=1)
    extent = np.concatenate([lowest, highest]).T

    # Measured from its first point, a polygon's last edge ends at zero. That is also where the next
    # polygon starts, so one roll closes all of them.
    x, y = xy - np.repeat(xy[:, starts], point_counts, axis=1)
    next_x, next_y = np.roll(x, -1), np.roll(y, -1)
    area = abs(sum_by_part(x * next_y - y * next_x)) / 2  # the shoelace formula
    outline = sum_by_part(abs(next_x - x) + abs(next_y - y))

    # A polygon has an area if its points leave a straight line, which the Cauchy-Schwarz inequality detects.
    # The signed area would miss a figure of eight.
    has_area = sum_by_part(x * x) * sum_by_part(y * y) > (1 + 1e-12) * sum_by_part(x * y) ** 2
    return Measures(extent, area, outline, lost_parts=~has_area)


def _measure_masks(parts: Measures, owner: np.ndarray, mask_count: int) -> Measures:
    """Combine the measures of each mask's polygons, apart from those that have no area."""
    kept = ~parts.lost_parts
    kept_owner = owner[kept]

    def sum_by_mask(values: np.ndarray) -> np.ndarray:
        return np.bincount(kept_owner, values[kept], mask_count).astype(np.float64)

    extent = np.full((mask_count, 4), np.nan)
    np.fmin.at(extent[:, :2], kept_owner, parts.extent[kept, :2])
    np.fmax.at(extent[:, 2:], kept_owner, parts.extent[kept, 2:])
    lost_parts = np.bincount(owner[~kept], minlength=mask_count) > 0
    return Measures(extent, sum_by_mask(parts.area), sum_by_mask(parts.outline), lost_parts)


def _to_float32(points: np.ndarray) -> np.ndarray:
    """Convert coordinates so that pycocotools still draws the very same mask.

    It rounds to fifths of a pixel. A coordinate that float32 has pushed onto another fifth is moved
    back by one last digit.
    """
    rounded = points.astype(np.float32)
    moved = np.floor(5 * points + 0.5) != np.floor(5 * rounded.astype(np.float64) + 0.5)
    towards = np.where(points[moved] > rounded[moved], np.inf, -np.inf).astype(np.float32)
    rounded[moved] = np.nextafter(rounded[moved], towards)
    return rounded


def _span(ends: np.ndarray, index: int) -> slice:
    """The rows that entry `index` owns, from the running totals `ends`."""
    start = int(ends[index - 1]) if index else 0
    return slice(start, int(ends[index]))
