"""3x3 convolution by Winograd's F(4x4, 3x3), for a CPU.

It needs a quarter of the multiplications. cuDNN has such algorithms, but PyTorch's CPU backend
does not, and these convolutions are most of a step. Results differ from the direct ones by about
2e-6 of their size.

Each 6x6 input tile and the kernel are transformed; 36 matrix products then sum over the channels;
and the result is transformed into a 4x4 output tile. The maps are read as a table [B * H * W, C],
and a tile is a list of its rows: gathering rows is four times as fast as padding and unfolding a map.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from detkit.ops.cpu import onednn

TILES_AT_ONCE = 256  # in a chunk, so that the intermediate results stay in the cache
OUTSIDE = -1  # stands for the row of a pixel in the zero padding


class Tiles(NamedTuple):
    """The rows of a table that make up some square tiles."""

    rows: Tensor  # int64 [side * side, tiles], after `swap_memory_order`
    outside: Tensor  # int64: the positions in the flat `rows` that lie beyond the map


class Layout(NamedTuple):
    """How a chunk is cut into tiles."""

    wide: Tiles  # 6 x 6, overlapping
    narrow: Tiles  # their inner 4 x 4
    places: Tensor  # int64 [pixels]: each pixel's position in the narrow tiles


class Chunk(NamedTuple):
    """The pixels that are convolved together: several small images, or a band of a large one."""

    reads: slice  # of the table's rows
    writes: slice
    layout: Layout


def chunks(maps: Tensor) -> Iterator[Chunk]:
    """Cut maps [B, C, H, W] into chunks of about TILES_AT_ONCE tiles."""
    images, _, height, width = maps.shape
    tile_rows_at_once = max(1, TILES_AT_ONCE // _tiles_along(width))
    images_at_once = max(1, tile_rows_at_once // _tiles_along(height))
    band_height = 4 * tile_rows_at_once

    for image in range(0, images, images_at_once):
        count = min(images_at_once, images - image)
        for top in range(0, height, band_height):
            lines = min(band_height, height - top)
            start = (image * height + top) * width
            stop = start + count * lines * width

            # A band also reads one line of each neighbouring band.
            above = int(top > 0)
            below = int(top + lines < height)
            reads = slice(start - above * width, stop + below * width)
            yield Chunk(reads, slice(start, stop), _layout(count, lines, width, above, below))


def swap_memory_order(tiles: Tensor) -> Tensor:
    """Convert either way between [n, tiles, ...] and the order that the matrix library prefers."""
    return tiles if onednn.is_faster() else tiles.transpose(0, 1)


@lru_cache(128)
def _layout(images: int, height: int, width: int, above: int, below: int) -> Layout:
    """The layout of a chunk that reads 0 or 1 lines `above` and `below` its own."""
    pixel_count = images * (above + height + below) * width
    rows = torch.arange(pixel_count, device="cpu").view(images, -1, width)
    if images > 1:
        mosaics = [_mosaic(rows, columns) for columns in range(1, images + 1)]
        rows = min([rows, *mosaics], key=_tile_count)
        height, width = rows.shape[1:]

    # The convolution's own padding, and more to fill the last tiles.
    right = 1 + (-width) % 4
    bottom = 1 - below + (-height) % 4
    padded = F.pad(rows, (1, right, 1 - above, bottom), value=OUTSIDE)
    squares = padded.unfold(1, 6, 4).unfold(2, 6, 4)
    wide_rows = _flatten_tiles(squares)
    narrow_rows = _flatten_tiles(squares[..., 1:5, 1:5])

    narrow = _tiles(narrow_rows)
    places = narrow_rows.flatten().argsort()[len(narrow.outside) :]  # OUTSIDE sorts first
    return Layout(_tiles(wide_rows), narrow, places)


def _mosaic(maps: Tensor, columns: int) -> Tensor:
    """Lay maps [B, H, W] side by side as one, [1, H', W'], with a line of padding between them.

    A side that is no multiple of 4 wastes part of its last tile. As a mosaic, sixteen RoIs of
    14 x 14 take 225 tiles, not 256.
    """
    empty_cells = (-len(maps)) % columns
    spaced = F.pad(maps, (0, 1, 0, 1, 0, empty_cells), value=OUTSIDE)
    grid = spaced.unflatten(0, (-1, columns)).transpose(1, 2)  # [rows, H + 1, columns, W + 1]
    return grid.flatten(0, 1).flatten(1)[None, :-1, :-1]


def _tile_count(maps: Tensor) -> int:
    images, height, width = maps.shape
    return images * _tiles_along(height) * _tiles_along(width)


def _tiles_along(side: int) -> int:
    return math.ceil(side / 4)


def _flatten_tiles(squares: Tensor) -> Tensor:
    """[..., side, side] -> [side * side, tiles], after `swap_memory_order`."""
    rows = squares.flatten(-2).flatten(0, -2).T
    # With an even number of tiles, the rows would share cache sets. An empty tile makes it odd.
    empty_tiles = 1 - rows.shape[1] % 2
    return swap_memory_order(F.pad(rows, (0, empty_tiles), value=OUTSIDE))


def _tiles(rows: Tensor) -> Tiles:
    outside = (rows.flatten() == OUTSIDE).nonzero()[:, 0]
    return Tiles(rows.clamp(min=0).contiguous(), outside)


def _both_axes(*rows: tuple[float, ...]) -> Tensor:
    """A 1D transform [m, n] as the 2D transform [m * m, n * n] of a flattened tile."""
    matrix = torch.tensor(rows, dtype=torch.float64, device="cpu")
    return torch.kron(matrix, matrix).float()


# The transforms, for the points 0, 1, -1, 1/2, -2 and infinity.
# These round less than the usual 0, 1, -1, 2, -2.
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
OUTPUT = _both_axes(
    (1, 1, 1, 1, 1, 0),
    (0, 1, -1, 0.5, -2, 0),
    (0, 1, 1, 0.25, 4, 0),
    (0, 1, -1, 0.125, -8, 1),
)
BIAS_POINT = 7  # of the 36, the point (1, 1), which counts once in every output pixel

MIN_CHANNELS = 128
MIN_PIXELS = 1024
# With a backward pass. Arithmetic is dearer with AVX2 than with AVX-512, and memory is not.
MIN_PIXELS_FOR_AVX2 = 384


def is_worthwhile(input: Tensor, weight: Tensor) -> bool:
    """Whether `conv3x3` applies to input [B, C, H, W] and weight [C', C, 3, 3], and is faster.

    With few channels, the tiles' transforms cost more than they save. With few pixels, the
    kernel's transform does.
    """
    if torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling():
        return False
    if not input.is_cpu or input.dtype != torch.float32:
        return False
    if min(weight.shape[:2]) < MIN_CHANNELS:
        return False

    trains_on_avx2 = input.requires_grad and torch.backends.cpu.get_cpu_capability() == "AVX2"
    min_pixels = MIN_PIXELS_FOR_AVX2 if trains_on_avx2 else MIN_PIXELS
    return input[:, 0].numel() >= min_pixels


def conv3x3(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.conv2d(input, weight, bias, padding=1)`: [B, C, H, W] -> [B, C', H, W], channels last."""
    return _Convolution.apply(input, weight, bias)


class _Convolution(torch.autograd.Function):
    """Some large intermediate results have no name, so that their memory is reused at once."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(input, weight)
        output = _empty_maps(input, channels=len(weight))
        kernels = _transform(KERNEL, _taps(weight)).mT  # [36, C, C']
        input_table = _table(input)
        output_table = _table(output)

        for chunk in chunks(input):
            pixels = input_table[chunk.reads]
            products = torch.bmm(_load_tiles(INPUT, pixels, chunk.layout.wide), kernels)
            if bias is not None:
                products[BIAS_POINT] += bias
            _store_tiles(products, chunk, output_table)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        input, weight = ctx.saved_tensors
        mirrored = KERNEL.flip(1)
        grad_input = _empty_maps(input, channels=input.shape[1])
        kernels = _transform(mirrored, _taps(weight))  # [36, C', C]
        input_table = _table(input)
        gradient_table = _table(gradient)
        grad_input_table = _table(grad_input)
        grad_kernels = kernels.new_empty(kernels.shape)

        for number, chunk in enumerate(chunks(input)):
            # The input's gradient is a convolution with the mirrored kernel.
            gradient_tiles = _load_tiles(INPUT, gradient_table[chunk.reads], chunk.layout.wide)
            _store_tiles(torch.bmm(gradient_tiles, kernels), chunk, grad_input_table)

            # The kernel's gradient reuses those tiles. The first chunk overwrites the empty sum.
            input_tiles = _load_tiles(OUTPUT.T, input_table[chunk.reads], chunk.layout.narrow)
            grad_kernels.baddbmm_(gradient_tiles.mT, input_tiles, beta=0 if number == 0 else 1)

        grad_weight = _from_taps(_transform(mirrored.T, grad_kernels))
        grad_bias = gradient_table.sum(0) if ctx.needs_input_grad[2] else None
        return grad_input, grad_weight, grad_bias


def _load_tiles(transform: Tensor, table: Tensor, tiles: Tiles) -> Tensor:
    """Gather tiles from a table [pixels, C], and transform them -> [36, tiles, C]."""
    pixels = table.index_select(0, tiles.rows.flatten())
    pixels.index_fill_(0, tiles.outside, 0)
    return _transform(transform, swap_memory_order(pixels.unflatten(0, tiles.rows.shape)))


def _store_tiles(products: Tensor, chunk: Chunk, table: Tensor) -> None:
    """Transform a chunk's products [36, tiles, C] into pixels, and write them to the table."""
    pixels = swap_memory_order(_transform(OUTPUT, products)).flatten(0, 1)
    torch.index_select(pixels, 0, chunk.layout.places, out=table[chunk.writes])


def _transform(transform: Tensor, tiles: Tensor) -> Tensor:
    """Multiply each tile of [n, tiles, C] by a transform [m, n] -> [m, tiles, C].

    oneDNN is faster with one wide product, and MKL with many small ones.
    """
    if onednn.is_faster():
        return (transform @ tiles.flatten(1)).unflatten(1, tiles.shape[1:])
    for_each_tile = transform.expand(tiles.shape[1], -1, -1)
    return torch.bmm(for_each_tile, tiles.transpose(0, 1)).transpose(0, 1)


def _table(maps: Tensor) -> Tensor:
    """[B, C, H, W] -> [B * H * W, C]: a view, if the maps are channels last."""
    return maps.permute(0, 2, 3, 1).contiguous().flatten(0, 2)


def _taps(weight: Tensor) -> Tensor:
    """[C', C, 3, 3] -> [9, C', C]."""
    return _table(weight).view(len(weight), 9, -1).transpose(0, 1)


def _from_taps(taps: Tensor) -> Tensor:
    """[9, C', C] -> [C', C, 3, 3], channels last."""
    return taps.transpose(0, 1).contiguous().unflatten(1, (3, 3)).permute(0, 3, 1, 2)


def _empty_maps(like: Tensor, channels: int) -> Tensor:
    shape = (len(like), channels, *like.shape[2:])
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)
