"""Multi-level RoIAlign on a GPU: the PyTorch custom ops around pooling.cu.

Autocast leaves them alone on purpose: the kernel reads features in any precision and sums in
float32, so casting them would only copy the pyramid.
"""

import ctypes
import math
from typing import Any

import torch
from torch import Tensor

from detkit.errors import DataError
from detkit.ops.bilinear import SPARE_SAMPLES, Grid
from detkit.ops.cuda.compiler import Program
from detkit.ops.cuda.kernel import ALIGNMENT, Kernel, checked_grid, expect_shapes
from detkit.ops.pooling import has_map
from detkit.structures.pyramid import Pyramid

SCALARS = {torch.float32: "Float32", torch.float16: "Float16", torch.bfloat16: "BFloat16"}
THREADS = 256
STRIP = 8  # the neighbouring pixels that one block of the backward pass works on
MAX_LEVELS = 8
MAX_SIDE = 2**24  # beyond it, float32 cannot tell neighbouring pixels apart


class Level(ctypes.Structure):
    """The struct of the same name in pooling.cu."""

    _fields_ = (
        ("start", ctypes.c_int64),
        ("height", ctypes.c_int32),
        ("width", ctypes.c_int32),
        ("scale", ctypes.c_float),
    )


class Levels(ctypes.Structure):
    """The struct of the same name in pooling.cu."""

    _fields_ = (
        ("at", Level * MAX_LEVELS),
        ("count", ctypes.c_int32),
        ("images", ctypes.c_int32),
    )


def pool_rois(pyramid: Pyramid, boxes: Tensor, image: Tensor, level: Tensor, grid: Grid) -> Tensor:
    """The kernel for `ops.pooling.pool_rois`. It never synchronises."""
    # A custom op takes only tensors, numbers and lists of them.
    return torch.ops.detkit.pool_rois(
        pyramid.pixels,
        boxes.detach().float(),
        image,
        level,
        pyramid.images,
        [one.height for one in pyramid.levels],
        [one.width for one in pyramid.levels],
        [float(one.scale) for one in pyramid.levels],
        [int(value) for value in grid],
    )


def program(dtype: torch.dtype, channels: int) -> Program:
    """The variant of pooling.cu for features of this type and number of channels."""
    if dtype not in SCALARS:
        fix = "use float32, float16 or bfloat16"
        raise DataError(f"the features are {dtype}", "pool_rois", fix)

    macros = {
        "SCALAR": SCALARS[dtype],
        "PACK": _pack_size(dtype, channels),
        "THREADS": THREADS,
        "STRIP": STRIP,
        "MAX_LEVELS": MAX_LEVELS,
        "SPARE_SAMPLES": SPARE_SAMPLES,
    }
    return Program("pooling.cu", tuple(macros.items()))


def forward(
    pixels: Tensor,
    boxes: Tensor,
    image: Tensor,
    level: Tensor,
    images: int,
    heights: list[int],
    widths: list[int],
    scales: list[float],
    grid: list[int],
) -> Tensor:
    """The op `detkit::pool_rois`: pixels [rows, C] -> pooled [R, grid height, grid width, C]."""
    rois = len(boxes)
    channels = pixels.shape[-1]
    bins = checked_grid(grid)
    levels, rows = _checked_levels(images, heights, widths, scales)
    expect_shapes("pool_rois", pixels=(pixels, (rows, channels)))
    _expect_roi_shapes(boxes, image, level)

    kernel = Kernel(program(pixels.dtype, channels), "pool_forward", pixels.dtype)
    pooled = pixels.new_empty(rois, bins.height, bins.width, channels)
    packs = channels // _pack_size(pixels.dtype, channels)
    kernel(
        kernel.blocks_for(rois * bins.height * bins.width * packs),
        pixels=pixels,
        boxes=boxes,
        image=image,
        level=level,
        levels=levels,
        grid=bins,
        rois=rois,
        packs=packs,
        pooled=pooled,
    )
    return pooled


def backward(
    gradient: Tensor,
    boxes: Tensor,
    image: Tensor,
    level: Tensor,
    images: int,
    heights: list[int],
    widths: list[int],
    scales: list[float],
    grid: list[int],
) -> Tensor:
    """The op `detkit::pool_rois_backward`: the pooled features' gradient -> the pixels'."""
    channels = gradient.shape[-1]
    bins = checked_grid(grid)
    levels, rows = _checked_levels(images, heights, widths, scales)
    expect_shapes("pool_rois", gradient=(gradient, (len(boxes), bins.height, bins.width, channels)))
    _expect_roi_shapes(boxes, image, level)

    order, starts = _sort_by_map(image, level, images, len(heights))
    kernel = Kernel(program(gradient.dtype, channels), "pool_backward", gradient.dtype)
    grad_pixels = gradient.new_empty(rows, channels)
    packs = channels // _pack_size(gradient.dtype, channels)
    sizes = zip(heights, widths, strict=True)
    strips = images * sum(height * math.ceil(width / STRIP) for height, width in sizes)
    kernel(
        strips * kernel.blocks_for(packs * STRIP),
        gradient=gradient,
        boxes=boxes,
        order=order,
        starts=starts,
        levels=levels,
        grid=bins,
        packs=packs,
        for_pixels=grad_pixels,
    )
    return grad_pixels


def _pack_size(dtype: torch.dtype, channels: int) -> int:
    """The channels that a thread takes: 16 bytes of them where they divide evenly, or else one."""
    if (channels * dtype.itemsize) % ALIGNMENT == 0:
        return ALIGNMENT // dtype.itemsize
    return 1


def _expect_roi_shapes(boxes: Tensor, image: Tensor, level: Tensor) -> None:
    rois = len(boxes)
    expect_shapes(
        "pool_rois",
        boxes=(boxes, [rois, 4]),
        image=(image, [rois]),
        level=(level, [rois]),
    )


def _checked_levels(images: int, heights: list[int], widths: list[int], scales: list[float]) -> tuple[Levels, int]:
    """The struct for levels that lie one after another in a table, and that table's rows."""
    sizes_fit = all(0 < size <= MAX_SIDE for size in (images, *heights, *widths))
    if not sizes_fit or not 0 < len(heights) <= MAX_LEVELS:
        what = f"the pyramid has {images} images and maps of heights {heights} and widths {widths}"
        fix = f"give 1 to {MAX_LEVELS} levels, with sizes from 1 to {MAX_SIDE}"
        raise DataError(what, "pool_rois", fix)

    levels = Levels(count=len(heights), images=images)
    rows = 0
    for index, (height, width, scale) in enumerate(zip(heights, widths, scales, strict=True)):
        levels.at[index] = Level(rows, height, width, scale)
        rows += images * height * width
    return levels, rows


def _sort_by_map(image: Tensor, level: Tensor, images: int, levels: int) -> tuple[Tensor, Tensor]:
    """Sort the RoIs by the feature map that they read. Those without a map come last.

    Returns their order, int64 [R], and where each map's RoIs start in it, int64 [maps + 1].
    """
    maps = images * levels
    exists = has_map(image, level, images, levels)
    map_index = torch.where(exists, image * levels + level, maps)
    sorted_maps, order = map_index.sort(stable=True)
    starts = torch.searchsorted(sorted_maps, torch.arange(maps + 1, device=order.device))
    return order, starts


def _fake_forward(pixels: Tensor, boxes: Tensor, image: Tensor, level: Tensor, *settings: Any) -> Tensor:
    *_, grid = settings
    height, width = grid[:2]
    return pixels.new_empty(boxes.shape[0], height, width, pixels.shape[1])


def _fake_backward(gradient: Tensor, boxes: Tensor, image: Tensor, level: Tensor, *settings: Any) -> Tensor:
    images, heights, widths, *_ = settings
    rows = images * sum(height * width for height, width in zip(heights, widths, strict=True))
    return gradient.new_empty(rows, gradient.shape[3])


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, boxes, image, level, *settings = inputs
    ctx.save_for_backward(boxes, image, level)
    ctx.settings = settings


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    other_inputs = (*ctx.saved_tensors, *ctx.settings)
    grad_pixels = torch.ops.detkit.pool_rois_backward(gradient, *other_inputs)
    return grad_pixels, *(None for _ in other_inputs)


_forward_op = torch.library.custom_op("detkit::pool_rois", forward, mutates_args=())
_forward_op.register_fake(_fake_forward)
_forward_op.register_autograd(_gradients, setup_context=_setup_context)

_backward_op = torch.library.custom_op("detkit::pool_rois_backward", backward, mutates_args=())
_backward_op.register_fake(_fake_backward)
