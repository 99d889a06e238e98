"""The mask head's targets on a GPU: the PyTorch custom op around mask_targets.cu."""

import torch
from torch import Tensor

from detkit.ops.bilinear import SPARE_SAMPLES, Grid
from detkit.ops.cuda.compiler import Program
from detkit.ops.cuda.kernel import Kernel, checked_grid, expect_shapes

PROGRAM = Program("mask_targets.cu", (("THREADS", 256), ("SPARE_SAMPLES", SPARE_SAMPLES)))


def crop_masks(pixels: Tensor, windows: Tensor, sizes: Tensor, boxes: Tensor, grid: Grid) -> Tensor:
    """The kernel for `ops.mask_targets.crop_masks`. It never synchronises."""
    return _crop_masks(pixels, windows, sizes, boxes, [int(value) for value in grid])


@torch.library.custom_op("detkit::crop_masks", mutates_args=())
def _crop_masks(pixels: Tensor, windows: Tensor, sizes: Tensor, boxes: Tensor, grid: list[int]) -> Tensor:
    rois = len(boxes)
    bins = checked_grid(grid)
    expect_shapes(
        "crop_masks",
        windows=(windows, (rois, 5)),
        sizes=(sizes, (rois, 2)),
        boxes=(boxes, (rois, 4)),
    )

    cover = boxes.new_empty(rois, bins.height, bins.width)
    kernel = Kernel(PROGRAM, "crop_masks")
    kernel(
        kernel.blocks_for(cover.numel()),
        pixels=pixels,
        count=pixels.numel(),
        windows=windows,
        sizes=sizes,
        boxes=boxes,
        rois=rois,
        grid=bins,
        cover=cover,
    )
    return cover


def _fake(pixels: Tensor, windows: Tensor, sizes: Tensor, boxes: Tensor, grid: list[int]) -> Tensor:
    height, width = grid[:2]
    return boxes.new_empty(boxes.shape[0], height, width)


_crop_masks.register_fake(_fake)
_crop_masks.register_autocast("cuda", torch.float32)
