"""Bicubic resizing as two matrix products, for the position table of a vision transformer.

timm antialiases it, which OpenVINO would ignore. And onnxruntime's cubic Resize is so slow that it
would take a tenth of the model's time.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


class BicubicAsProducts(TorchFunctionMode):
    """While it lasts, `F.interpolate(maps, size, mode="bicubic")` is computed by matrix products."""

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
