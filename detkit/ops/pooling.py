"""Multi-level RoIAlign: each output bin is a weighted sum of rows of the pyramid, so one `embedding_bag`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from detkit.ops.bilinear import Axis, Grid, adaptive_groups, axes
from detkit.structures.pyramid import Pyramid


def pool_rois(pyramid: Pyramid, boxes: Tensor, image: Tensor, level: Tensor, grid: Grid) -> Tensor:
    """Pool boxes [R, 4] from their `image` [R] and `level` [R] -> [R, grid height, grid width, C].

    Safe on any input: a box with a bad index or a NaN pools zeros. Only adaptive sampling synchronises.
    """
    exists = has_map(image, level, pyramid.images, len(pyramid.levels))
    start, height, width, scale = pyramid.describe(level)
    origin = start + torch.where(exists, image, 0) * height * width
    boxes = torch.where(exists[:, None], boxes.detach() * scale[:, None], torch.nan)
    y, x = axes(boxes, height, width, grid)
    # In half precision the backward pass would also sum in half precision.
    pixels = pyramid.pixels.to(scale.dtype)
    if grid.sampling_ratio > 0:
        rows, weights = _bags(origin, y, x, grid.sampling_ratio, grid.sampling_ratio)
        pooled = _EqualBags.apply(pixels, rows, weights.to(pixels.dtype))
    else:
        pooled = _pool_adaptively(pixels, origin, y, x)
    return pooled.view(len(boxes), grid.height, grid.width, pixels.shape[1]).to(pyramid.pixels.dtype)


def has_map(image: Tensor, level: Tensor, images: int, levels: int) -> Tensor:
    """Which RoIs name an image and a level that exist, bool [R]."""
    return (image >= 0) & (image < images) & (level >= 0) & (level < levels)


class _EqualBags(torch.autograd.Function):
    """Its gradient is the same sum the other way round, which is faster than `embedding_bag`'s own."""

    @staticmethod
    def forward(ctx: Any, pixels: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weights)
        ctx.pixels = len(pixels)
        return embedding_bag(rows, pixels.detach(), per_sample_weights=weights, mode="sum")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        rows, weights = ctx.saved_tensors
        in_order, taps = rows.flatten().sort(stable=True)
        offsets = torch.searchsorted(in_order, torch.arange(ctx.pixels, device=rows.device))
        bins, weights = taps // rows.shape[1], weights.take(taps)
        return embedding_bag(bins, gradient.contiguous(), offsets, per_sample_weights=weights, mode="sum"), None, None


def _bags(origin: Tensor, y: Axis, x: Axis, along_y: int, along_x: int) -> tuple[Tensor, Tensor]:
    """The rows that each bin sums and their weights, both [R * bins, 4 * along_y * along_x]."""
    (rows, row_weights), (columns, column_weights) = y.taps(along_y), x.taps(along_x)
    rows = origin[:, None, None] + rows * x.size[:, None, None]
    index = rows[:, :, None, :, None] + columns[:, None, :, None, :]
    weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]
    return index.flatten(3).flatten(0, 2), weights.flatten(3).flatten(0, 2)


def _pool_adaptively(pixels: Tensor, origin: Tensor, y: Axis, x: Axis) -> Tensor:
    """Bags of different lengths, still in one call, because each call's gradient is a whole pyramid."""
    none = origin[:0]
    members, rows, lengths, weights = [none], [none], [none], [pixels.new_empty(0)]
    for group, along_y, along_x in adaptive_groups(y, x):
        group_rows, group_weights = _bags(origin[group], y[group], x[group], along_y, along_x)
        used = group_weights != 0
        members.append(group)
        rows.append(group_rows[used])
        lengths.append(used.sum(1))
        weights.append(group_weights[used].to(pixels.dtype))
    length = torch.cat(lengths)
    offsets = length.cumsum(0) - length
    pooled = embedding_bag(torch.cat(rows), pixels, offsets, per_sample_weights=torch.cat(weights), mode="sum")
    shape = (y.bins * x.bins, pixels.shape[1])
    return pooled.new_zeros(len(origin), *shape).index_copy(0, torch.cat(members), pooled.view(-1, *shape))
