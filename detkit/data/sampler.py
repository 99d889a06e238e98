"""Which images make each batch."""

from collections.abc import Sequence

import numpy as np

from detkit.structures.masks import Size


def epoch_batches(sizes: np.ndarray, batch_size: int, seed: int, epoch: int) -> np.ndarray:
    """The dataset indices of one epoch, [steps, batch_size], for images of `sizes` [N, 2].

    Wide images go with wide and tall with tall, which saves padding. Every image comes once, and a few come
    again to fill the last batch.
    """
    random = np.random.default_rng([seed, epoch])
    order = np.resize(random.permutation(len(sizes)), steps_per_epoch(len(sizes), batch_size) * batch_size)
    is_wide = sizes[order, 1] > sizes[order, 0]
    return random.permutation(order[np.argsort(is_wide, kind="stable")].reshape(-1, batch_size))


def steps_per_epoch(images: int, batch_size: int) -> int:
    return -(-images // batch_size)


def equal_size_batches(padded_sizes: Sequence[Size], batch_size: int) -> list[list[int]]:
    """Every index once. Padding changes the features, so an image must not get more of it from its batch."""
    groups: dict[Size, list[int]] = {}
    for index, size in enumerate(padded_sizes):
        groups.setdefault(size, []).append(index)
    return [group[i : i + batch_size] for group in groups.values() for i in range(0, len(group), batch_size)]
