"""Where RoIAlign samples, shared by feature pooling and mask targets.

Bilinear sampling on a grid is separable, so each axis is worked out alone.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

# Adaptive sampling takes one sample a pixel, but no more in a bin than the map's side plus this,
# which bounds the work for a box that is absurdly larger than its map.
SPARE_SAMPLES = 64
TAPS_AT_ONCE = 1 << 22


class Grid(NamedTuple):
    height: int
    width: int
    sampling_ratio: int  # samples along each side of a bin; 0 adapts to the box
    aligned: bool  # pixel i is centred at i + 0.5, not at i


@dataclass(frozen=True)
class Axis:
    """R boxes along one axis of their maps."""

    start: Tensor  # [R], from the centre of the first pixel
    length: Tensor  # [R]
    size: Tensor  # int64 [R]: pixels in the map
    bins: int

    def __getitem__(self, index: Tensor) -> Axis:
        return Axis(self.start[index], self.length[index], self.size[index], self.bins)

    def adaptive_samples(self) -> Tensor:
        wanted = (self.length / self.bins).ceil().nan_to_num(0).clamp(min=0)
        return torch.minimum(wanted, self.size + SPARE_SAMPLES).long()

    def taps(self, samples: int) -> tuple[Tensor, Tensor]:
        """The pixels that each bin averages and their weights, both [R, bins, 2 * samples].

        Every index is inside the map. A sample outside it, or at NaN, has weight 0.
        """
        bins = torch.arange(self.bins, device=self.start.device)[:, None]
        within = torch.arange(samples, device=self.start.device) + 0.5
        start, step, size = (value[:, None, None] for value in (self.start, self.length / self.bins, self.size))
        position = start + bins * step + within * step / samples
        inside = (position >= -1) & (position <= size)
        position = torch.where(inside, position, 0).clamp(min=0)
        low = torch.minimum(position.long(), size - 1)
        high = torch.minimum(low + 1, size - 1)
        fraction = torch.where(low == high, 0, position - low)
        weights = torch.cat([(1 - fraction) * inside, fraction], -1) / samples
        return torch.cat([low, high], -1), weights


def axes(boxes: Tensor, height: Tensor, width: Tensor, grid: Grid) -> tuple[Axis, Axis]:
    """The y and x axes of boxes [R, 4], given in the pixels of maps of `height` [R] and `width` [R]."""
    boxes = boxes - 0.5 if grid.aligned else boxes
    lengths = boxes[:, 2:] - boxes[:, :2]
    lengths = lengths if grid.aligned else lengths.clamp(min=1)
    return (Axis(boxes[:, 1], lengths[:, 1], height, grid.height), Axis(boxes[:, 0], lengths[:, 0], width, grid.width))


def adaptive_groups(y: Axis, x: Axis) -> Iterator[tuple[Tensor, int, int]]:
    """The boxes with the same numbers of samples, a bounded lot at a time: (indices, along y, along x).

    Boxes that get no sample are left out. The groups depend on the data, so this synchronises a GPU.
    """
    counts = torch.stack([y.adaptive_samples(), x.adaptive_samples()], 1)
    for along_y, along_x in sorted(set(map(tuple, counts.tolist()))):
        if taps := 4 * y.bins * x.bins * along_y * along_x:
            members = ((counts[:, 0] == along_y) & (counts[:, 1] == along_x)).nonzero()[:, 0]
            for lot in members.split(max(1, TAPS_AT_ONCE // taps)):
                yield lot, along_y, along_x
