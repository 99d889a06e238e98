"""The mask head's targets: RoIAlign of each RoI's object, read straight from the packed bitmaps."""

import torch
from torch import Tensor

from detkit.ops.bilinear import Axis, Grid, adaptive_groups, axes


def crop_masks(pixels: Tensor, windows: Tensor, sizes: Tensor, boxes: Tensor, grid: Grid) -> Tensor:
    """How much of each bin its mask covers, float32 [R, grid height, grid width].

    `pixels` [P] and `windows` [R, 5] are as in PackedMasks, `sizes` [R, 2] are the images' and `boxes` [R, 4]
    the RoIs. Safe on any input. Only adaptive sampling synchronises.
    """
    y, x = axes(boxes, sizes[:, 0], sizes[:, 1], grid)
    if grid.sampling_ratio > 0:
        return _crop(pixels, windows, y, x, grid.sampling_ratio, grid.sampling_ratio)
    targets = boxes.new_zeros(len(boxes), grid.height, grid.width)
    for group, along_y, along_x in adaptive_groups(y, x):
        targets[group] = _crop(pixels, windows[group], y[group], x[group], along_y, along_x)
    return targets


def _crop(pixels: Tensor, windows: Tensor, y: Axis, x: Axis, along_y: int, along_x: int) -> Tensor:
    start, x0, y0, width, height = windows[:, :, None, None].unbind(1)
    rows, row_weights = _in_window(*y.taps(along_y), y0, height)
    columns, column_weights = _in_window(*x.taps(along_x), x0, width)
    index = (start + rows * width)[:, :, :, None, None] + columns[:, None, None]
    values = pixels.take(index.clamp_(0, len(pixels) - 1))
    across = (values * column_weights[:, None, None]).sum(4)
    return (across * row_weights[..., None]).sum(2)


def _in_window(index: Tensor, weights: Tensor, first: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    """Image pixels as window pixels; outside the window the mask is empty."""
    index = index - first
    return index, torch.where((index >= 0) & (index < count), weights, 0)
