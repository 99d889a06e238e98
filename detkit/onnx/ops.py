"""The implementations of ops that an export uses in place of PyTorch's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from onnx import TensorProto
from onnxscript import opset18
from torch import Tensor
from torch.nn import functional as F
from torch.onnx.ops import symbolic
from torch.overrides import TorchFunctionMode

from detkit.ops.bilinear import Grid
from detkit.ops.dispatch import Ops
from detkit.structures.pyramid import Pyramid

OPSET = 18
NODES: Any = opset18


@dataclass(frozen=True)
class OnnxOps(Ops):
    """ONNX's own RoiAlign and NonMaxSuppression. The portable ops would become slow loops."""

    def pool_rois(self, pyramid: Pyramid, boxes: Tensor, image: Tensor, level: Tensor, grid: Grid) -> Tensor:
        """Boxes [R, 4] -> features [R, height, width, C].

        A node for each level would need shapes that depend on the boxes, or else four times the work.
        So one node reads a mosaic of all levels.
        """
        mosaic, tops = _mosaic(pyramid.maps)
        mosaic = _with_channels_last(mosaic)
        scales = torch.tensor([layout.scale for layout in pyramid.levels])
        is_y = torch.tensor([0.0, 1.0, 0.0, 1.0])
        on_mosaic = boxes * scales[level, None] + tops[level, None] * is_y

        # The node takes boxes of its features' type, and they must stay float32.
        pooled = _roi_align(mosaic.float(), on_mosaic, image, grid)
        return pooled.to(mosaic.dtype).permute(0, 2, 3, 1)

    def batched_nms(self, boxes: Tensor, valid: Tensor, iou: float) -> Tensor:
        """Boxes [B, N, 4] by falling score, and `valid` [B, N] -> which are kept, bool [B, N]."""
        groups, count = valid.shape
        # The node wants scores. These fall along each row, and are 0 where a box is not valid.
        scores = (count - torch.arange(count)).float() * valid
        most_boxes = torch.full((1,), count)
        iou_threshold = torch.tensor([iou])
        score_threshold = torch.tensor([0.5])

        # A row of `kept` is an index along B, a class (always 0) and an index along N. The number of
        # rows is known only at run time, so they are filled up at once with a spare place's index.
        spare = groups * count
        inputs = [boxes, scores[:, None], most_boxes, iou_threshold, score_threshold]
        kept = _node("NonMaxSuppression", inputs, {}, torch.int64, (_unknown_length(valid), 3))
        places = torch.cat([kept[:, 0] * count + kept[:, 2], torch.full((spare,), spare)])[:spare]

        is_kept = torch.zeros(spare + 1).scatter(0, places, torch.ones(spare))
        return is_kept[:spare].view_as(valid) > 0


def _mosaic(maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Stack maps [B, C, h, w], finest first, into one. Also returns each one's first row, float32 [levels].

    RoIAlign repeats a map's border for a cell beyond it, so the map is framed by such cells. Only
    an unaligned box of less than a cell reaches further. That is on the finest map, which lies in
    the mosaic's own bottom right corner.
    """
    finest, *coarser = maps
    width = finest.shape[3]
    framed = [F.pad(finest, (0, 0, 1, 0), mode="replicate")]
    framed += [F.pad(feature, (0, width - feature.shape[3], 1, 1), mode="replicate") for feature in coarser]

    heights = [feature.shape[2] for feature in framed]
    tops = [1 + sum(heights[level + 1 :]) for level in range(len(maps))]
    return torch.cat(framed[::-1], 2), torch.tensor(tops).float()


def _with_channels_last(features: Tensor) -> Tensor:
    """The same values [B, C, H, W], through a convolution that changes nothing.

    ONNX cannot ask for a memory layout. OpenVINO keeps a convolution's output with its channels last,
    and its RoiAlign reads that several times as fast as planes.
    """
    channels = features.shape[1]
    return F.conv2d(features, features.new_ones(channels, 1, 1, 1), groups=channels)


def _roi_align(features: Tensor, boxes: Tensor, image: Tensor, grid: Grid) -> Tensor:
    """Features [B, C, H, W], boxes [R, 4] in their cells, and the boxes' images [R] -> [R, C, height, width]."""
    attributes = {
        "output_height": grid.height,
        "output_width": grid.width,
        "sampling_ratio": grid.sampling_ratio,
        "coordinate_transformation_mode": "half_pixel" if grid.aligned else "output_half_pixel",
    }
    shape = (boxes.shape[0], features.shape[1], grid.height, grid.width)
    return _node("RoiAlign", [features, boxes, image], attributes, features.dtype, shape)


def _unknown_length(flags: Tensor) -> int:
    """A length that the tracer cannot know. Nothing reads it, so it leaves no node behind."""
    return flags.nonzero().shape[0]


def _node(name: str, inputs: list[Tensor], attributes: dict, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    """Put one standard ONNX node into the traced graph. `dtype` and `shape` are its output's."""
    return symbolic(f"::{name}", inputs, attributes, dtype=dtype, shape=shape, version=OPSET)


def _stable_sort(self: Any, stable: bool | None = None, dim: int = -1, descending: bool = False) -> tuple[Any, Any]:
    """The exporter has no stable sort, although ONNX's TopK is one."""
    count = NODES.Gather(NODES.Shape(self), NODES.Constant(value_ints=[dim]))
    floats = NODES.Cast(self, to=TensorProto.FLOAT)
    ordered, index = NODES.TopK(floats, count, axis=dim, largest=descending)
    return NODES.CastLike(ordered, self), index


def _remainder(self: Any, other: Any) -> Any:
    """The exporter's own remainder fails on a divisor that depends on the image's size."""
    return NODES.Mod(self, other)


def _floor_divide(self: Any, other: Any) -> Any:
    """The exporter's own compares bools, which TensorRT does not document."""
    other = NODES.CastLike(other, self)
    if self.dtype.is_floating_point():
        return NODES.Floor(NODES.Div(self, other))
    return NODES.Div(NODES.Sub(self, NODES.Mod(self, other)), other)


def _nan_to_num(self: Any, nan: float | None = None, posinf: float | None = None, neginf: float | None = None) -> Any:
    """Without IsNaN. On a CPU with only AVX2, OpenVINO 2026.5 fuses that wrongly, and every score becomes 0."""
    largest = float(np.finfo(self.dtype.numpy()).max)

    def constant(number: float) -> Any:
        return NODES.CastLike(NODES.Constant(value_float=float(number)), self)

    for infinity, stand_in in ((-np.inf, neginf), (np.inf, posinf)):
        if stand_in is not None:
            self = NODES.Where(NODES.Equal(self, constant(infinity)), constant(stand_in), self)
    finite = NODES.Clip(self, constant(-largest), constant(largest))
    return NODES.Where(NODES.Equal(self, self), finite, constant(nan or 0))


# For `torch.onnx.export(custom_translation_table=...)`. The parameters are named as in each op's schema, even
# `self`: torch 2.10 passes over a function with other names.
TRANSLATIONS: dict[Any, Any] = {
    torch.ops.aten.sort.stable: _stable_sort,
    torch.ops.aten.floor_divide.default: _floor_divide,
    torch.ops.aten.nan_to_num.default: _nan_to_num,
    torch.ops.aten.remainder.Scalar: _remainder,
}


class BicubicAsProducts(TorchFunctionMode):
    """While it lasts, `F.interpolate(maps, size, mode="bicubic")` is computed by two matrix products.

    It is for the position table of a vision transformer. timm antialiases that, which OpenVINO would
    ignore. And onnxruntime's cubic Resize is so slow that it would take a tenth of the model's time.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        has_two_sides = isinstance(kwargs.get("size"), Sequence)
        if function is F.interpolate and kwargs["mode"] == "bicubic" and has_two_sides and not kwargs["align_corners"]:
            return _resized(args[0], kwargs["size"], kwargs["antialias"])
        return function(*args, **kwargs)


def _resized(maps: Tensor, size: Sequence[int], antialias: bool) -> Tensor:
    """Maps [B, C, H, W] -> [B, C, *size]."""
    weights_of = _antialiased_weights if antialias else _plain_weights
    row_weights = weights_of(maps.shape[2], size[0])
    column_weights = weights_of(maps.shape[3], size[1])
    return (row_weights @ maps.float() @ column_weights.T).to(maps.dtype)


def _plain_weights(old: int, new: int) -> Tensor:
    """What each new cell takes of each old one, [new, old]. Beyond the border, the last cell is repeated."""
    cells = torch.arange(old + 4) - 2
    weights = _cubic(_distances(cells, old, new), slope=-0.75)
    is_read = cells.clamp(0, old - 1)[:, None] == torch.arange(old)
    return weights @ is_read.float()


def _antialiased_weights(old: int, new: int) -> Tensor:
    """As Pillow has them: the kernel widens by the factor of shrinking, and ends at the border."""
    shrinking = (torch.full((), old).float() / new).clamp(min=1)
    weights = _cubic(_distances(torch.arange(old), old, new) / shrinking, slope=-0.5)
    return weights / weights.sum(1, keepdim=True)


def _distances(cells: Tensor, old: int, new: int) -> Tensor:
    """From the centre of each new cell to those of the old `cells` [N], in old cells: [new, N]."""
    centres = (torch.arange(new) + 0.5) * old / new
    return (centres[:, None] - (cells + 0.5)).abs()


def _cubic(distances: Tensor, slope: float) -> Tensor:
    """Keys' kernel, which has this `slope` at a distance of 1, and is 0 from 2 on."""
    near = ((slope + 2) * distances - (slope + 3)) * distances * distances + 1
    far = slope * (((distances - 5) * distances + 8) * distances - 4)
    return torch.where(distances < 1, near, far * (distances < 2))
