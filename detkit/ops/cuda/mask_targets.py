"""The custom op for mask_targets.cu."""

import torch
from torch import Tensor

from detkit.ops.bilinear import SPARE_SAMPLES, Grid
from detkit.ops.cuda.compiler import Program
from detkit.ops.cuda.grid import checked_grid
from detkit.ops.cuda.kernel import Kernel, expect_shapes

PROGRAM = Program("mask_targets.cu", (("THREADS", 256), ("SPARE_SAMPLES", SPARE_SAMPLES)))


def crop_masks(pixels: Tensor, windows: Tensor, sizes: Tensor, boxes: Tensor, grid: Grid) -> Tensor:
    """As ops/mask_targets.py, but it never synchronises."""
    return _crop(pixels, windows, sizes, boxes, list(map(int, grid)))


@torch.library.custom_op("detkit::crop_masks", mutates_args=())
def _crop(pixels: Tensor, windows: Tensor, sizes: Tensor, boxes: Tensor, grid: list[int]) -> Tensor:
    rois, bins = len(boxes), checked_grid(grid)
    expect_shapes("crop_masks", windows=(windows, (rois, 5)), sizes=(sizes, (rois, 2)), boxes=(boxes, (rois, 4)))
    kernel, cover = Kernel(PROGRAM, "crop_masks"), boxes.new_empty(rois, bins.height, bins.width)
    masks = {"pixels": pixels, "count": pixels.numel(), "windows": windows, "sizes": sizes}
    kernel(kernel.blocks_for(cover.numel()), **masks, boxes=boxes, rois=rois, grid=bins, cover=cover)
    return cover


_crop.register_fake(lambda pixels, windows, sizes, boxes, grid: boxes.new_empty(boxes.shape[0], *grid[:2]))
_crop.register_autocast("cuda", torch.float32)
