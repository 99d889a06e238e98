"""The public versions of the ops. They check their arguments first, which synchronises a GPU."""

import math
from collections.abc import Sequence
from numbers import Integral

import torch
from torch import Tensor
from torch.nn import functional as F

from detkit.errors import DataError
from detkit.ops.bilinear import Grid
from detkit.ops.dispatch import Ops
from detkit.public import public
from detkit.structures.pyramid import Pyramid


@public
def roi_align(
    input: Tensor,
    rois: Tensor | Sequence[Tensor],
    output_size: int | Sequence[int],
    spatial_scale: float,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """torchvision's `roi_align`, but bad arguments raise a DetkitError and the scale is required.

    `input` is [B, C, H, W]. `rois` is [R, 5] (batch index, x0, y0, x1, y1) or a list of B tensors
    [r, 4], in image pixels, which `spatial_scale` turns into feature pixels.
    Returns [R, C, *output_size].
    """
    if input.dim() != 4 or 0 in input.shape:
        raise _error(f"input is {_describe(input)}", "give a feature map [batch, channels, height, width]")
    if not input.is_floating_point():
        raise _error(f"input has type {input.dtype}", "convert it with .float()")
    if not 0 < spatial_scale < math.inf:
        raise _error(f"spatial_scale is {spatial_scale!r}", "give the map's width over the image's, like 1/16")

    grid = _checked_grid(output_size, sampling_ratio, aligned)
    table = _roi_table(rois, input)
    _check_rois(table, input, spatial_scale)

    pyramid = Pyramid.of([input], [spatial_scale])
    image = table[:, 0].long()
    level = torch.zeros_like(image)
    pooled = Ops().pool_rois(pyramid, table[:, 1:], image, level, grid)
    return pooled.permute(0, 3, 1, 2).contiguous()


def _checked_grid(output_size: int | Sequence[int], sampling_ratio: int, aligned: bool) -> Grid:
    sides = list(output_size) if isinstance(output_size, Sequence) else [output_size] * 2
    if len(sides) != 2 or not all(isinstance(side, Integral) and side > 0 for side in sides):
        fix = "give a positive whole number, or (height, width)"
        raise _error(f"output_size is {output_size!r}", fix)
    if sampling_ratio > 64:
        fix = "give 1 to 64, or -1 to adapt it to each RoI"
        raise _error(f"sampling_ratio is {sampling_ratio!r}", fix)

    height, width = sides
    return Grid(int(height), int(width), max(int(sampling_ratio), 0), bool(aligned))


def _roi_table(rois: Tensor | Sequence[Tensor], input: Tensor) -> Tensor:
    """The RoIs as one tensor [R, 5], in at least float32, whichever way they were given."""
    if not isinstance(rois, list | tuple):
        return _checked_rows(rois, 5, input)

    if len(rois) != len(input):
        what = f"rois lists {len(rois)} images, but input has a batch of {len(input)}"
        raise _error(what, "give one tensor for each image, an empty one [0, 4] where it has no boxes")
    tables = []
    for image, boxes in enumerate(rois):
        rows = _checked_rows(boxes, 4, input)
        tables.append(F.pad(rows, (1, 0), value=image))
    return torch.cat(tables)


def _checked_rows(rows: object, columns: int, input: Tensor) -> Tensor:
    if not isinstance(rows, Tensor) or rows.dim() != 2 or rows.shape[1] != columns:
        fix = "give [R, 5] rows of (batch index, x0, y0, x1, y1), or a list with [r, 4] for each image"
        raise _error(f"rois holds {_describe(rows)}", fix)
    if rows.device != input.device:
        what = f"rois is on {rows.device}, and input on {input.device}"
        raise _error(what, "use rois.to(input.device)")
    return rows.detach().to(torch.promote_types(input.dtype, torch.float32))


def _check_rois(table: Tensor, input: Tensor, scale: float) -> None:
    images, _, height, width = input.shape
    image, x0, y0, x1, y1 = table.unbind(1)

    def refuse_first(is_bad: Tensor, what: str, fix: str) -> None:
        if is_bad.any():
            row = int(is_bad.nonzero()[0])
            raise _error(f"RoI {row}, {table[row].tolist()}, {what}", fix)

    refuse_first(
        ~table.isfinite().all(1),
        what="is not finite",
        fix="drop such boxes; if a model made them, it has diverged",
    )
    refuse_first(
        (image < 0) | (image >= images) | (image != image.floor()),
        what=f"has a batch index outside 0..{images - 1} (input has a batch of {images})",
        fix="the first column is the image's position in this batch, not a score, a label or the box's number",
    )
    refuse_first(
        (x1 < x0) | (y1 < y0),
        what="ends before it starts",
        fix="give corners x0, y0, x1, y1, not width and height",
    )

    # Some RoIs may lie outside the map. If all do, the scale is wrong.
    outside = (x0 * scale > width) | (y0 * scale > height) | (x1 * scale < -1) | (y1 * scale < -1)
    if outside.all():
        refuse_first(
            outside,
            what=f"lies outside the {height} x {width} map at spatial_scale {scale:g}, as do all the others",
            fix="set spatial_scale to the map's width over the image's, like 1/16",
        )


def _describe(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of shape {list(value.shape)}"
    return f"a {type(value).__name__}"


def _error(what: str, fix: str) -> DataError:
    return DataError(what, "detkit.ops.roi_align", fix)
