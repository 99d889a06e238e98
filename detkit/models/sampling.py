"""Sampling anchors and RoIs by random keys and top-k, which gives the same shapes at every step."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from detkit.ops.matching import NEGATIVE, POSITIVE

LOW_32_BITS = 0xFFFFFFFF
NOT_A_CANDIDATE = -1  # ranks below every random key


@dataclass(frozen=True, eq=False)
class SampledIndices:
    """Which candidates were sampled, in S slots for each image.

    `sample` puts the foreground first, then the background, and leaves the other slots empty.
    """

    index: Tensor  # int64 [B, S]: the candidate in each slot
    positive: Tensor  # bool [B, S]: it is foreground
    valid: Tensor  # bool [B, S]: it is foreground or background, and the slot is not empty


class SampledBoxes(NamedTuple):
    """The anchors or RoIs that a loss is computed on, S for each image, and their ground truth."""

    boxes: Tensor  # float32 [B, S, 4]
    objects: Tensor  # int64 [B, S]: for the foreground, the matched object in `batch.targets`
    samples: SampledIndices

    def where(self, keep: Tensor) -> SampledBoxes:
        """Return a copy in which the slots outside `keep`, bool [B, S], are empty."""
        old = self.samples
        kept = SampledIndices(old.index, old.positive & keep, old.valid & keep)
        return SampledBoxes(self.boxes, self.objects, kept)


def sample(
    state: Tensor, count: int, positive_fraction: float, seed: int | Tensor, width: Tensor | None = None
) -> SampledIndices:
    """Draw `count` candidates for each image, of which at most `positive_fraction` are foreground.

    `state` [B, N] is the Matcher's result for each candidate: POSITIVE, NEGATIVE or IGNORED. If the
    rows were padded with ignored candidates, `width` is N as it was before, and the draw stays the
    same.
    """
    keys = _keys_for(state, seed, width)
    slots = min(count, state.shape[1])
    most_positives = min(int(count * positive_fraction), slots)

    positives = torch.where(state == POSITIVE, keys, NOT_A_CANDIDATE).topk(most_positives)
    negatives = torch.where(state == NEGATIVE, keys, NOT_A_CANDIDATE).topk(slots)
    positive_count = (positives.values >= 0).sum(1, keepdim=True)
    negative_count = (negatives.values >= 0).sum(1, keepdim=True)

    # Close the gap between an image's last positive and its first negative.
    drawn = torch.cat([positives.indices, negatives.indices], 1)
    slot = torch.arange(slots, device=state.device)
    is_positive = slot < positive_count
    column = torch.where(is_positive, slot, slot - positive_count + most_positives)
    is_valid = slot < positive_count + negative_count
    return SampledIndices(drawn.gather(1, column), is_positive, is_valid)


def random_keys(positions: Tensor, seed: int | Tensor) -> Tensor:
    """Hash int64 `positions` to pseudo-random integers in 0..2^32-1, distinct for distinct ones.

    A hash of seed and position needs no generator state, and draws the same samples on every device.
    """
    offset = _hash(seed & LOW_32_BITS)
    return _hash((positions + offset) & LOW_32_BITS)


def _keys_for(state: Tensor, seed: int | Tensor, width: Tensor | None) -> Tensor:
    """A random key for each candidate, int64 [B, N]."""
    images, candidates = state.shape
    row_length = candidates if width is None else width
    row_starts = torch.arange(images, device=state.device) * row_length
    positions = row_starts[:, None] + torch.arange(candidates, device=state.device)
    return random_keys(positions, seed)


def _hash(value: Any) -> Any:
    """A bijection of 32-bit integers, for a number or a tensor.

    The multipliers are under 2^31, so int64 never overflows.
    """
    value = ((value ^ (value >> 16)) * 0x21F0AAAD) & LOW_32_BITS
    value = ((value ^ (value >> 15)) * 0x735A2D97) & LOW_32_BITS
    return value ^ (value >> 15)
