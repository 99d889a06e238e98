"""The few shapes that a run's batches come in, and memory of a fixed size for their targets.

A CUDA graph replays on the same addresses with the same shapes, so each batch is copied there.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from detkit.fast.graph import Shape
from detkit.structures.batch import Batch, Targets

MOST_BUCKETS = 12  # each costs seconds in the check, and a capture in every run


class Capacity(NamedTuple):
    """The largest targets that fit in a static batch.

    Unused room costs a GPU next to nothing, so all buckets have the same.
    """

    objects: int  # in one image
    mask_pixels: int  # in the batch
    example: Targets  # only says which tensors there are, with what dtypes and shapes of rows

    def holds(self, targets: Targets) -> bool:
        return (
            targets.boxes.shape[1] <= self.objects
            and len(targets.masks.pixels) <= self.mask_pixels
            and (targets.unlabelled is None or self.example.unlabelled is not None)
            and _layout(targets) == _layout(self.example)
        )


def _layout(targets: Targets) -> dict[str, tuple[torch.Size, torch.dtype]]:
    """The shape of an object's row and the dtype, for each tensor that cannot be left as zeros when it is missing."""
    tensors = targets.tensors()
    return {name: (tensor.shape[2:], tensor.dtype) for name, tensor in tensors.items() if name != "unlabelled"}


@dataclass(frozen=True)
class Buckets:
    """The padded image shapes [B, H, W, C] that get a graph. Any other runs eagerly."""

    shares: dict[Shape, float]  # each one's fraction of the surveyed batches, the commonest first
    examples: dict[Shape, list[Batch]]  # two of each
    capacity: Capacity

    @classmethod
    def survey(cls, batches: Iterable[Batch]) -> Buckets:
        """The commonest shapes that come at least twice, and room for twice any targets."""
        counts: Counter[Shape] = Counter()
        examples: dict[Shape, list[Batch]] = {}
        surveyed = []
        for batch in batches:
            shape = shape_of(batch)
            counts[shape] += 1
            surveyed.append(batch.targets.to("meta"))  # the shapes without the values
            if counts[shape] <= 2:
                copy = batch.apply(torch.clone)  # out of the loader's shared memory
                examples.setdefault(shape, []).append(copy)

        commonest = counts.most_common(MOST_BUCKETS)
        shares = {shape: count / counts.total() for shape, count in commonest if count >= 2}
        capacity = Capacity(
            objects=2 * max(targets.boxes.shape[1] for targets in surveyed),
            mask_pixels=2 * max(len(targets.masks.pixels) for targets in surveyed),
            example=max(surveyed, key=lambda targets: len(targets.tensors())),
        )
        return cls(shares, {shape: examples[shape] for shape in shares}, capacity)


def shape_of(batch: Batch) -> Shape:
    """The padded images' [B, H, W, C]."""
    return tuple(batch.images.shape)


def static_batch(shape: Shape, capacity: Capacity, device: torch.device) -> Batch:
    """Memory for a batch of this shape, with its seed as a tensor."""
    example = capacity.example

    def room_for(tensor: Tensor) -> Tensor:
        if tensor is example.masks.pixels:
            sizes = [capacity.mask_pixels]
        elif tensor is example.unlabelled:
            sizes = [shape[0], tensor.shape[1]]
        else:  # a row for each object
            sizes = [shape[0], capacity.objects, *tensor.shape[2:]]
        return torch.zeros(sizes, dtype=tensor.dtype, device=device)

    return Batch(
        images=torch.zeros(shape, dtype=torch.uint8, device=device),
        sizes=torch.zeros(shape[0], 2, dtype=torch.int64, device=device),
        targets=example.apply(room_for),
        names=(),
        seed=torch.zeros((), dtype=torch.int64, device=device),
    )


def copy_into(static: Batch, batch: Batch) -> None:
    """Fill a `static_batch` with one that its capacity holds. The rest is zeroed, as padding."""
    destinations = static.tensors()
    for name, tensor in batch.tensors().items():
        if destinations[name].shape != tensor.shape:
            destinations[name].zero_()
        used = tuple(slice(size) for size in tensor.shape)
        destinations[name][used].copy_(tensor)
    destinations["seed"].fill_(batch.seed)
    if static.targets.unlabelled is not None and batch.targets.unlabelled is None:
        static.targets.unlabelled.zero_()
