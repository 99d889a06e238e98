"""The few shapes that a run's batches come in, and memory of a fixed size for their targets.

A CUDA graph replays on the same addresses with the same shapes, so each batch is copied there.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from detkit.fast.graph import Shape
from detkit.structures.batch import Batch, PackedMasks, Targets

MOST_BUCKETS = 12  # each costs seconds in the check, and a capture in every run


class Capacity(NamedTuple):
    """The largest targets that fit in a static batch.

    Unused room costs a GPU next to nothing, so all buckets have the same.
    """

    objects: int  # in one image
    mask_pixels: int  # in the batch
    keypoints: int  # of one object
    classes: int = 0  # in `Targets.unlabelled`, which is absent if this is 0

    @classmethod
    def of(cls, targets: Targets) -> Capacity:
        """The capacity that these targets need."""
        return cls(
            objects=targets.boxes.shape[1],
            mask_pixels=len(targets.masks.pixels),
            keypoints=targets.keypoints.shape[2],
            classes=0 if targets.unlabelled is None else targets.unlabelled.shape[1],
        )

    def holds(self, targets: Targets) -> bool:
        return all(needed <= room for needed, room in zip(Capacity.of(targets), self, strict=True))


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
        needs = []
        for batch in batches:
            shape = shape_of(batch)
            counts[shape] += 1
            needs.append(Capacity.of(batch.targets))
            if counts[shape] <= 2:
                copy = batch.apply(torch.clone)  # out of the loader's shared memory
                examples.setdefault(shape, []).append(copy)

        commonest = counts.most_common(MOST_BUCKETS)
        shares = {shape: count / counts.total() for shape, count in commonest if count >= 2}
        capacity = Capacity(
            objects=2 * max(need.objects for need in needs),
            mask_pixels=2 * max(need.mask_pixels for need in needs),
            keypoints=max(need.keypoints for need in needs),
            classes=max(need.classes for need in needs),
        )
        return cls(shares, {shape: examples[shape] for shape in shares}, capacity)


def shape_of(batch: Batch) -> Shape:
    """The padded images' [B, H, W, C]."""
    return tuple(batch.images.shape)


def static_batch(shape: Shape, capacity: Capacity, device: torch.device) -> Batch:
    """Memory for a batch of this shape, with its seed as a tensor."""

    def zeros(*sizes: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(sizes, dtype=dtype, device=device)

    batch_size = shape[0]
    slots = (batch_size, capacity.objects)
    targets = Targets(
        boxes=zeros(*slots, 4, dtype=torch.float32),
        labels=zeros(*slots, dtype=torch.int64),
        valid=zeros(*slots, dtype=torch.bool),
        crowd=zeros(*slots, dtype=torch.bool),
        masks=PackedMasks(
            zeros(capacity.mask_pixels, dtype=torch.uint8),
            zeros(*slots, 5, dtype=torch.int64),
        ),
        keypoints=zeros(*slots, capacity.keypoints, 3, dtype=torch.float32),
        unlabelled=zeros(batch_size, capacity.classes, dtype=torch.bool) if capacity.classes else None,
    )
    return Batch(
        images=zeros(*shape, dtype=torch.uint8),
        sizes=zeros(batch_size, 2, dtype=torch.int64),
        targets=targets,
        names=(),
        seed=zeros(dtype=torch.int64),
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
