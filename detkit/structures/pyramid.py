"""The FPN's feature maps as one table, so that RoIAlign is one lookup for a whole batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor


class Level(NamedTuple):
    """Where one feature map lies in a Pyramid's table.

    Its pixel (image, y, x) is the row `start + (image * height + y) * width + x`.
    """

    start: int
    height: int
    width: int
    scale: float  # feature pixels per image pixel, which is 1 / stride


@dataclass(frozen=True, eq=False)
class Pyramid:
    """A batch's feature maps at several resolutions, finest first.

    `pixels` holds all levels and images in one table, for RoIAlign. `maps` holds the same values
    level by level, for convolutions.
    """

    pixels: Tensor  # [rows, C]
    levels: tuple[Level, ...]
    images: int  # B, the number of images
    maps: tuple[Tensor, ...] = ()  # one [B, C, h, w] for each level
    detail: Pyramid | None = None  # one map at stride 2, if the mask head refines its masks
    logits: Pyramid | None = None  # one map of class logits, if the model has a linear probe

    @classmethod
    def of(cls, maps: Sequence[Tensor], scales: Sequence[float]) -> Pyramid:
        """A pyramid of feature maps [B, C, h, w], finest first. Each one's scale is 1 / stride."""
        tables = [feature.permute(0, 2, 3, 1).flatten(0, 2) for feature in maps]  # [B * h * w, C]
        pixels = torch.cat(tables) if len(tables) > 1 else tables[0].contiguous()

        levels = []
        start = 0
        for feature, table, scale in zip(maps, tables, scales, strict=True):
            height, width = feature.shape[2:]
            levels.append(Level(start, height, width, scale))
            start += table.shape[0]

        pyramid = cls(pixels, tuple(levels), images=maps[0].shape[0], maps=tuple(maps))
        if pixels.requires_grad:
            # Unless the maps are views of the table, the backward pass holds every value twice.
            return pyramid.over(pixels)
        return pyramid

    def over(self, pixels: Tensor) -> Pyramid:
        """The same levels in the table `pixels` [rows, C], with maps that are views of it."""
        rows_per_level = [self.images * level.height * level.width for level in self.levels]
        maps = []
        for table, level in zip(pixels.split(rows_per_level), self.levels, strict=True):
            channels_last = table.view(self.images, level.height, level.width, -1)
            maps.append(channels_last.permute(0, 3, 1, 2))
        return Pyramid(pixels, self.levels, self.images, tuple(maps))

    def of_image(self, image: int) -> Pyramid:
        """What the box head reads of one image, as a batch of one."""
        alone = Pyramid.of([feature[image, None] for feature in self.maps], [level.scale for level in self.levels])
        return replace(alone, logits=self.logits.of_image(image) if self.logits else None)

    def describe(self, level: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The start, height, width and scale of the level at each index in `level`, all [...]."""
        starts, heights, widths, scales = zip(*self.levels, strict=True)
        scale_dtype = torch.promote_types(self.pixels.dtype, torch.float32)
        return (
            pick(starts, level),
            pick(heights, level),
            pick(widths, level),
            pick(scales, level, scale_dtype),
        )


def pick(values: Sequence[float], index: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    """`values[index]` for a few Python numbers and an index tensor [...] -> [...].

    `torch.tensor(values)` would be a copy from the host, which stalls a GPU.
    """
    picked = torch.full_like(index, values[0], dtype=dtype)
    for position in range(1, len(values)):
        picked.masked_fill_(index == position, values[position])
    return picked
