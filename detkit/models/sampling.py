"""Sampling anchors and RoIs by random keys and top-k, which gives the same shapes at every step."""

from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from detkit.ops.matching import NEGATIVE, POSITIVE

Integers = TypeVar("Integers", int, Tensor)


@dataclass(frozen=True, eq=False)
class Samples:
    """S slots for each image: the positives first, then the negatives, then whatever stays empty."""

    index: Tensor  # int64 [B, S]
    positive: Tensor  # bool [B, S]
    valid: Tensor  # bool [B, S]


def sample(state: Tensor, count: int, positive_fraction: float, seed: int) -> Samples:
    """Draw `count` candidates from each row of match states [B, N], at most a fraction of them positive."""
    keys = random_keys(state.numel(), seed, state.device).view_as(state)
    slots = min(count, state.shape[1])
    positives = torch.where(state == POSITIVE, keys, -1).topk(min(int(count * positive_fraction), slots))
    negatives = torch.where(state == NEGATIVE, keys, -1).topk(slots)
    positive_count = (positives.values >= 0).sum(1, keepdim=True)
    negative_count = (negatives.values >= 0).sum(1, keepdim=True)

    slot = torch.arange(slots, device=state.device)
    positive = slot < positive_count
    source = torch.where(positive, slot, slot - positive_count + positives.indices.shape[1])
    index = torch.cat([positives.indices, negatives.indices], 1).gather(1, source)
    return Samples(index, positive, slot < positive_count + negative_count)


def random_keys(count: int, seed: int, device: torch.device) -> Tensor:
    """`count` distinct pseudo-random integers, int64 in 0..2^32-1.

    A hash of seed and position needs no generator state, and draws the same samples on every device.
    """
    offset = _hash(seed & 0xFFFFFFFF)
    return _hash((torch.arange(count, device=device) + offset) & 0xFFFFFFFF)


def _hash(value: Integers) -> Integers:
    """A bijection of 32-bit integers. The multipliers are under 2^31, so int64 never overflows."""
    value = ((value ^ (value >> 16)) * 0x21F0AAAD) & 0xFFFFFFFF
    value = ((value ^ (value >> 15)) * 0x735A2D97) & 0xFFFFFFFF
    return value ^ (value >> 15)
