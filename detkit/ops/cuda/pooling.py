"""The custom op for pooling.cu.

Autocast leaves it alone on purpose: the kernel reads features in any precision and sums in float32, so casting
them would only copy the pyramid.
"""

import ctypes
from typing import Any

import torch
from torch import Tensor

from detkit.errors import DataError
from detkit.ops.bilinear import SPARE_SAMPLES, Grid
from detkit.ops.cuda.compiler import Program
from detkit.ops.cuda.grid import checked_grid
from detkit.ops.cuda.kernel import ALIGNMENT, Kernel, expect_shapes
from detkit.ops.pooling import has_map
from detkit.structures.pyramid import Pyramid

SCALARS = {torch.float32: "Float32", torch.float16: "Float16", torch.bfloat16: "BFloat16"}
THREADS, STRIP, MAX_LEVELS = 256, 8, 8
MAX_SIDE = 2**24  # beyond it, float32 cannot tell neighbouring pixels apart


class Level(ctypes.Structure):
    _fields_ = (
        ("start", ctypes.c_int64),
        ("height", ctypes.c_int32),
        ("width", ctypes.c_int32),
        ("scale", ctypes.c_float),
    )


class Levels(ctypes.Structure):
    _fields_ = (("at", Level * MAX_LEVELS), ("count", ctypes.c_int32), ("images", ctypes.c_int32))


def pool_rois(pyramid: Pyramid, boxes: Tensor, image: Tensor, level: Tensor, grid: Grid) -> Tensor:
    """As ops/pooling.py, but it never synchronises."""
    _, heights, widths, scales = map(list, zip(*pyramid.levels, strict=True))
    settings = (pyramid.images, heights, widths, [float(scale) for scale in scales], list(map(int, grid)))
    return torch.ops.detkit.pool_rois(pyramid.pixels, boxes.detach().float(), image, level, *settings)


def program(dtype: torch.dtype, channels: int) -> Program:
    """A thread takes 16 bytes of channels where they divide evenly, and otherwise one channel."""
    if dtype not in SCALARS:
        raise DataError(f"the features are {dtype}", "pool_rois", "use float32, float16 or bfloat16")
    macros = {"SCALAR": SCALARS[dtype], "PACK": _pack(dtype, channels), "THREADS": THREADS, "STRIP": STRIP}
    return Program("pooling.cu", (*macros.items(), ("MAX_LEVELS", MAX_LEVELS), ("SPARE_SAMPLES", SPARE_SAMPLES)))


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
    rois, channels, bins = len(boxes), pixels.shape[-1], checked_grid(grid)
    levels, rows = _levels(images, heights, widths, scales)
    expect_shapes("pool_rois", pixels=(pixels, (rows, channels)), **_roi_shapes(boxes, image, level))
    kernel = Kernel(program(pixels.dtype, channels), "pool_forward", pixels.dtype)
    pooled, packs = pixels.new_empty(rois, bins.height, bins.width, channels), channels // _pack(pixels.dtype, channels)
    blocks = kernel.blocks_for(rois * bins.height * bins.width * packs)
    kernel(
        blocks,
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
    channels, bins = gradient.shape[-1], checked_grid(grid)
    levels, rows = _levels(images, heights, widths, scales)
    shape = (len(boxes), bins.height, bins.width, channels)
    expect_shapes("pool_rois", gradient=(gradient, shape), **_roi_shapes(boxes, image, level))
    order, starts = _by_map(image, level, images, len(heights))
    kernel = Kernel(program(gradient.dtype, channels), "pool_backward", gradient.dtype)
    for_pixels, packs = gradient.new_empty(rows, channels), channels // _pack(gradient.dtype, channels)
    strips = images * sum(height * -(-width // STRIP) for height, width in zip(heights, widths, strict=True))
    blocks = strips * kernel.blocks_for(packs * STRIP)
    kernel(
        blocks,
        gradient=gradient,
        boxes=boxes,
        order=order,
        starts=starts,
        levels=levels,
        grid=bins,
        packs=packs,
        for_pixels=for_pixels,
    )
    return for_pixels


def _pack(dtype: torch.dtype, channels: int) -> int:
    return 1 if channels * dtype.itemsize % ALIGNMENT else ALIGNMENT // dtype.itemsize


def _roi_shapes(boxes: Tensor, image: Tensor, level: Tensor) -> dict[str, tuple[Tensor, tuple[int, ...]]]:
    return {"boxes": (boxes, (len(boxes), 4)), "image": (image, (len(boxes),)), "level": (level, (len(boxes),))}


def _levels(images: int, heights: list[int], widths: list[int], scales: list[float]) -> tuple[Levels, int]:
    """The levels one after another, and the rows that they fill."""
    if not 0 < len(heights) <= MAX_LEVELS or not all(0 < side <= MAX_SIDE for side in (images, *heights, *widths)):
        what = f"the pyramid has {images} images and maps of heights {heights} and widths {widths}"
        raise DataError(what, "pool_rois", f"give 1 to {MAX_LEVELS} levels, with sizes from 1 to {MAX_SIDE}")
    levels, rows = Levels(count=len(heights), images=images), 0
    for index, (height, width, scale) in enumerate(zip(heights, widths, scales, strict=True)):
        levels.at[index] = Level(rows, height, width, scale)
        rows += images * height * width
    return levels, rows


def _by_map(image: Tensor, level: Tensor, images: int, levels: int) -> tuple[Tensor, Tensor]:
    """The RoIs sorted by the map that they read, and where each map's start. Those without a map come last."""
    exists = has_map(image, level, images, levels)
    maps, order = torch.where(exists, image * levels + level, images * levels).sort(stable=True)
    return order, torch.searchsorted(maps, torch.arange(images * levels + 1, device=maps.device))


def _forward_shape(pixels: Tensor, boxes: Tensor, *rest: Any) -> Tensor:
    return pixels.new_empty(boxes.shape[0], *rest[-1][:2], pixels.shape[1])


def _backward_shape(gradient: Tensor, *rest: Any) -> Tensor:
    images, heights, widths = rest[3:6]
    return gradient.new_empty(images * sum(h * w for h, w in zip(heights, widths, strict=True)), gradient.shape[3])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:4])
    ctx.settings = inputs[4:]


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return torch.ops.detkit.pool_rois_backward(gradient, *ctx.saved_tensors, *ctx.settings), *[None] * 8


_op = torch.library.custom_op("detkit::pool_rois", forward, mutates_args=())
_op.register_fake(_forward_shape)
_op.register_autograd(_gradients, setup_context=_remember)
torch.library.custom_op("detkit::pool_rois_backward", backward, mutates_args=()).register_fake(_backward_shape)
