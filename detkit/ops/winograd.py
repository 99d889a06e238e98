"""3x3 convolution by Winograd's F(4x4, 3x3), for training on a CPU.

It needs a quarter of the multiplications. cuDNN has such algorithms, but PyTorch's CPU backend does not, and
these convolutions are most of a step. Results differ from the direct ones by about 2e-6 of their size.

Each 6x6 input tile and the kernel are transformed; 36 matrix products then sum over the channels; and the result
is transformed into a 4x4 output tile.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F


def _both_axes(*rows: tuple[float, ...]) -> Tensor:
    matrix = torch.tensor(rows, dtype=torch.float64, device="cpu")
    return torch.kron(matrix, matrix).float()


# The transforms, for the points 0, 1, -1, 1/2, -2 and infinity, which round less than the usual 0, 1, -1, 2, -2.
INPUT = _both_axes(
    (1, -1.5, -2, 1.5, 1, 0),
    (0, -1, 0.5, 2.5, 1, 0),
    (0, 1, -2.5, 0.5, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 0.5, -1, -0.5, 1, 0),
    (0, 1, -1.5, -2, 1.5, 1),
)
KERNEL = _both_axes(
    (1, 0, 0),
    (1 / 3, 1 / 3, 1 / 3),
    (-1 / 3, 1 / 3, -1 / 3),
    (-16 / 15, -8 / 15, -4 / 15),
    (1 / 15, -2 / 15, 4 / 15),
    (0, 0, 1),
)
OUTPUT = _both_axes((1, 1, 1, 1, 1, 0), (0, 1, -1, 0.5, -2, 0), (0, 1, 1, 0.25, 4, 0), (0, 1, -1, 0.125, -8, 1))
# Tiles are worked on a lot at a time, so that the intermediate results stay in the cache.
TILES_AT_ONCE = 192
MIN_CHANNELS, MIN_PIXELS = 128, 1024


def is_worthwhile(input: Tensor, weight: Tensor) -> bool:
    """With few channels the tiles' transforms cost more than they save, and with few pixels the kernel's."""
    is_plain = not torch.is_autocast_enabled("cpu") and not torch.compiler.is_compiling()
    plain_cpu = input.is_cpu and input.dtype == torch.float32 and is_plain
    return plain_cpu and min(weight.shape[:2]) >= MIN_CHANNELS and input[:, 0].numel() >= MIN_PIXELS


def conv3x3(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The same as `F.conv2d(input, weight, bias, padding=1)`, channels last."""
    return _Convolution.apply(input, weight, bias)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input, weight)
        output, kernels = _empty_map(input, len(weight)), _transformed_kernels(weight)
        for lot, rows in _lots(input):
            products = torch.bmm(_transformed(input, lot, rows, INPUT, margin=1), kernels)
            if bias is not None:
                products[7] += bias  # the point (1, 1), which counts once in every output pixel
            _store(products, output[lot, :, rows])
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The input's gradient is a convolution with the mirrored kernel, and the kernel's reuses its tiles."""
        input, weight = ctx.saved_tensors
        for_input, kernels = _empty_map(input, input.shape[1]), _transformed_kernels(weight.flip(2, 3).transpose(0, 1))
        for_kernels = torch.zeros_like(kernels)
        for lot, rows in _lots(input):
            tiles = _transformed(gradient, lot, rows, INPUT, margin=1)
            _store(torch.bmm(tiles, kernels), for_input[lot, :, rows])
            for_kernels.baddbmm_(tiles.transpose(1, 2), _transformed(input, lot, rows, OUTPUT.T, margin=0))
        for_weight = (KERNEL.T @ for_kernels.flatten(1)).flip(0).view(3, 3, *weight.shape[:2]).permute(2, 3, 0, 1)
        return for_input, for_weight, gradient.sum((0, 2, 3)) if ctx.needs_input_grad[2] else None


def _empty_map(like: Tensor, channels: int) -> Tensor:
    shape = (len(like), channels, *like.shape[2:])
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


def _transformed_kernels(weight: Tensor) -> Tensor:
    """[outputs, inputs, 3, 3] -> [36, inputs, outputs]."""
    return (KERNEL @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(36, weight.shape[1], -1)


def _store(products: Tensor, target: Tensor) -> None:
    """Turn a lot's products [36, tiles, C] into its pixels [images, C, rows, W]."""
    images, channels, height, width = target.shape
    tiles = _each(OUTPUT, products.transpose(0, 1)).view(images, -1, -(-width // 4), 4, 4, channels)
    pixels = tiles.transpose(2, 3).flatten(3, 4).flatten(1, 2)
    target.permute(0, 2, 3, 1).copy_(pixels[:, :height, :width])


def _lots(maps: Tensor) -> Iterator[tuple[slice, slice]]:
    """The images and the rows of each lot: several small images, or a band of a large one."""
    images, _, height, width = maps.shape
    tile_rows = max(1, TILES_AT_ONCE // -(-width // 4))
    at_once = max(1, tile_rows // -(-height // 4))
    for image in range(0, images, at_once):
        for row in range(0, height, 4 * tile_rows):
            yield slice(image, image + at_once), slice(row, min(row + 4 * tile_rows, height))


def _transformed(maps: Tensor, lot: slice, rows: slice, transform: Tensor, margin: int) -> Tensor:
    """A lot's 4x4 tiles with `margin` pixels around them, zero beyond the map, transformed: [36, tiles, C]."""
    _, channels, height, width = maps.shape
    top, bottom = rows.start - margin, rows.stop + -(rows.stop - rows.start) % 4 + margin
    band = maps[lot, :, max(top, 0) : bottom].permute(0, 2, 3, 1)
    band = F.pad(band, (0, 0, margin, -width % 4 + margin, max(-top, 0), max(bottom - height, 0)))
    side = 4 + 2 * margin
    tiles = band.unfold(1, side, 4).unfold(2, side, 4).permute(0, 1, 2, 4, 5, 3)
    return _each(transform, tiles.reshape(-1, side * side, channels)).transpose(0, 1)


def _each(transform: Tensor, tiles: Tensor) -> Tensor:
    """[m, n] times each of [tiles, n, C]. Many small products are twice as fast as one very wide one."""
    return torch.bmm(transform.expand(len(tiles), -1, -1), tiles)
