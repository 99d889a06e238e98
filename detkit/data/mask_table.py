"""Many objects' masks in a few flat arrays, and their measures, worked out for all of them at once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from detkit.structures.masks import Mask, Polygons, Rle

# As a file gives it: run lengths, or polygons as flat lists x, y, x, y, ... Without a mask, an empty list.
WrittenMask = Rle | Sequence[Sequence[float]]
COUNTED = {"point_ends": "points", "part_ends": "point_ends", "run_ends": "runs"}  # what each `ends` array counts
FAR = 1e9  # coordinates are cut to this, which keeps their squares finite


class Measures(NamedTuple):
    extent: np.ndarray  # float64 [N, 4], x0 y0 x1 y1; NaN without a mask
    area: np.ndarray  # float64 [N]
    outline: np.ndarray  # float64 [N]: the length of the polygons' edges, along x plus along y
    lost_parts: np.ndarray  # bool [N]: a polygon without an area was left out


@dataclass(frozen=True, eq=False)
class MaskTable:
    """N masks. Each `ends` array says where each one's share of the array before it ends."""

    points: np.ndarray  # float32 [P, 2]
    point_ends: np.ndarray  # int64 [parts]
    part_ends: np.ndarray  # int64 [N]
    runs: np.ndarray  # int32 [R]
    run_ends: np.ndarray  # int64 [N]
    rle_sizes: np.ndarray  # int32 [N, 2]; zero where a mask is no RLE

    def __len__(self) -> int:
        return len(self.part_ends)

    def __getitem__(self, index: int) -> Mask | None:
        height, width = self.rle_sizes[index].tolist()
        if height:
            return Rle((height, width), self.runs[_share(self.run_ends, index)].astype(np.int64))
        own = _share(self.part_ends, index)
        parts = [self.points[_share(self.point_ends, part)].astype(np.float64) for part in range(own.start, own.stop)]
        return Polygons(tuple(parts)) if parts else None

    def scaled(self, factors: np.ndarray) -> MaskTable:
        """With each mask's polygons multiplied by its factors on x and y, [N, 2]."""
        points_of_each = np.diff(np.append(0, self.point_ends)[self.part_ends], prepend=0)
        return replace(self, points=_compact(self.points * np.repeat(factors, points_of_each, axis=0)))

    @classmethod
    def join(cls, tables: Sequence[MaskTable]) -> MaskTable:
        growing = GrowingTable()
        for table in tables:
            growing.append(table)
        return growing.finish()


class GrowingTable:
    """Appends tables to one buffer for each array. Joining many small ones at the end would leave as much memory
    again in freed pieces, which the allocator cannot give back."""

    def __init__(self) -> None:
        self._empty = pack_masks([])[0]
        self._buffers = {field.name: bytearray() for field in fields(MaskTable)}
        self._rows = dict.fromkeys(self._buffers, 0)

    def append(self, table: MaskTable) -> None:
        before = dict(self._rows)
        for name, buffer in self._buffers.items():
            array = getattr(table, name)
            buffer += (array + before[COUNTED[name]] if name in COUNTED else array).tobytes()
            self._rows[name] += len(array)

    def finish(self) -> MaskTable:
        def array(name: str, like: np.ndarray) -> np.ndarray:
            return np.frombuffer(self._buffers[name], like.dtype).reshape(-1, *like.shape[1:])

        return MaskTable(*(array(name, getattr(self._empty, name)) for name in self._buffers))


def pack_masks(masks: Sequence[WrittenMask]) -> tuple[MaskTable, Measures]:
    """Every polygon must have one point or more."""
    rles = {index: mask for index, mask in enumerate(masks) if isinstance(mask, Rle)}
    polygons = [() if isinstance(mask, Rle) else mask for mask in masks]
    parts = list(chain.from_iterable(polygons))
    counts = np.fromiter(map(len, parts), np.int64, len(parts)) // 2
    owner = np.repeat(np.arange(len(masks)), np.fromiter(map(len, polygons), np.int64, len(masks)))
    points = np.fromiter(chain.from_iterable(parts), np.float64, 2 * counts.sum()).clip(-FAR, FAR).reshape(-1, 2)
    extent, area, outline, kept = _measure_polygons(points, counts)

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(owner[kept], values[kept], len(masks)).astype(np.float64)

    lost_parts = np.bincount(owner[~kept], minlength=len(masks)) > 0
    measures = Measures(np.full((len(masks), 4), np.nan), total(area), total(outline), lost_parts)
    np.fmin.at(measures.extent[:, :2], owner[kept], extent[kept, :2])
    np.fmax.at(measures.extent[:, 2:], owner[kept], extent[kept, 2:])
    run_counts, rle_sizes = np.zeros(len(masks), np.int64), np.zeros((len(masks), 2), np.int32)
    for index, rle in rles.items():
        run_counts[index], rle_sizes[index] = len(rle.runs), rle.size
        measures.extent[index], measures.area[index] = rle.extent(), rle.area()
    table = MaskTable(
        _compact(points if kept.all() else points[np.repeat(kept, counts)]),
        counts[kept].cumsum(),
        np.bincount(owner[kept], minlength=len(masks)).cumsum(),
        np.concatenate([np.zeros(0), *(rle.runs for rle in rles.values())]).astype(np.int32),
        run_counts.cumsum(),
        rle_sizes,
    )
    return table, measures


def _measure_polygons(points: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, ...]:
    """For polygons of `counts` points: extents [parts, 4], areas, outlines, and whether they have an area at all."""
    starts = counts.cumsum() - counts
    both = np.ascontiguousarray(points.T)
    extent = np.concatenate([np.minimum.reduceat(both, starts, 1), np.maximum.reduceat(both, starts, 1)]).T

    def total(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, starts)

    # Measured from its first point, a polygon's last edge ends at zero, which is where the next polygon starts.
    x, y = both - np.repeat(both[:, starts], counts, axis=1)
    next_x, next_y = np.roll(x, -1), np.roll(y, -1)
    # Its points leave a straight line. A signed area would miss a figure of eight.
    has_area = total(x * x) * total(y * y) > (1 + 1e-12) * total(x * y) ** 2
    return extent, abs(total(x * next_y - y * next_x)) / 2, total(abs(next_x - x) + abs(next_y - y)), has_area


def _compact(points: np.ndarray) -> np.ndarray:
    """float32, with each coordinate on the same fifth of a pixel, so that pycocotools draws the very same mask."""
    compact = points.astype(np.float32)
    moved = np.floor(5 * points + 0.5) != np.floor(5 * compact.astype(np.float64) + 0.5)
    towards = np.where(points[moved] > compact[moved], np.inf, -np.inf).astype(np.float32)
    compact[moved] = np.nextafter(compact[moved], towards)
    return compact


def _share(ends: np.ndarray, index: int) -> slice:
    return slice(int(ends[index - 1]) if index else 0, int(ends[index]))
