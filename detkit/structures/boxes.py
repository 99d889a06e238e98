"""Arithmetic on boxes: float32 `x0 y0 x1 y1` in continuous pixels. Leading dimensions broadcast."""

import math

import torch
from torch import Tensor

# A box may grow by this much in one step (16 px to 1000), which keeps exp() finite.
MAX_LOG_GROWTH = math.log(1000 / 16)


def sides(boxes: Tensor) -> Tensor:
    """[..., 4] -> width and height [..., 2]."""
    return boxes[..., 2:] - boxes[..., :2]


def area(boxes: Tensor) -> Tensor:
    """[..., 4] -> [...]."""
    width, height = sides(boxes).unbind(-1)
    return width * height


def generalised_iou(boxes: Tensor, others: Tensor) -> Tensor:
    """Of each pair: [..., 4] -> [...]. Finite, with its gradient, also for empty boxes."""
    low, high = (boxes[..., :2], others[..., :2]), (boxes[..., 2:], others[..., 2:])
    shared = torch.mul(*(torch.minimum(*high) - torch.maximum(*low)).clamp(min=0).unbind(-1))
    hull = area(torch.cat([torch.minimum(*low), torch.maximum(*high)], -1))
    union = area(boxes) + area(others) - shared
    return shared / (union + 1e-7) - (hull - union) / (hull + 1e-7)


def clip(boxes: Tensor, sizes: Tensor) -> Tensor:
    """Boxes [B, ..., 4] cut to their images' sizes [B, 2] (height, width)."""
    limits = sizes.flip(1).repeat(1, 2).to(boxes.dtype)
    return torch.minimum(boxes.clamp(min=0), limits.view(-1, *[1] * (boxes.dim() - 2), 4))


def take(values: Tensor, index: Tensor) -> Tensor:
    """Each image's own rows: values [B, N, C] at index [B, S] -> [B, S, C]."""
    return values.gather(1, index[..., None].expand(-1, -1, values.shape[-1]))


def of_class(boxes: Tensor, labels: Tensor) -> Tensor:
    """Of boxes [B, S, K, 4], those of the classes `labels` [B, S] -> [B, S, 4]."""
    return boxes.gather(2, labels[..., None, None].expand(-1, -1, 1, 4)).squeeze(2)


def encode(boxes: Tensor, references: Tensor, weights: tuple[float, float] = (1, 1)) -> Tensor:
    """The deltas [..., 4] that move `references` onto `boxes`; `weights` scale the shift and the growth."""
    size, reference_size = sides(boxes), sides(references)
    shift = (boxes[..., :2] + 0.5 * size) - (references[..., :2] + 0.5 * reference_size)
    return torch.cat([weights[0] * shift / reference_size, weights[1] * (size / reference_size).log()], -1)


def decode(deltas: Tensor, references: Tensor, weights: tuple[float, float] = (1, 1)) -> Tensor:
    """The inverse of `encode`."""
    deltas, size = deltas.float(), sides(references)
    centre = deltas[..., :2] / weights[0] * size + (references[..., :2] + 0.5 * size)
    half = 0.5 * (deltas[..., 2:] / weights[1]).clamp(max=MAX_LOG_GROWTH).exp() * size
    return torch.cat([centre - half, centre + half], -1)
