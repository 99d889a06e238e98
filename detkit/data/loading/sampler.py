"""Chooses which images make up each batch."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from detkit.data.grouping import group_by
from detkit.data.loading.dataset import Source
from detkit.structures.instances import Sample
from detkit.structures.masks import Size

LEAST_LABELLED_SHARE = 0.25  # of the samples, however many images a teacher has labelled


class TrainingSampler:
    """Shuffles a dataset for each epoch: `sampler[step]` is a step's indices, int [batch_size].

    They depend only on the seed and the step, so there is no state to save. `sizes` [N, 2] are the
    images' heights and widths. `repeats` [N] says how often each image comes in an epoch, on
    average and at least once; None means once.
    """

    def __init__(self, sizes: np.ndarray, batch_size: int, seed: int, repeats: np.ndarray | None = None) -> None:
        self._is_wide = sizes[:, 1] > sizes[:, 0]
        self._batch_size = batch_size
        self._seed = seed
        self.repeats = repeats

        epoch_images = len(sizes) if repeats is None else int(repeats.sum())
        self.epoch_steps = math.ceil(epoch_images / batch_size)
        self._latest_epoch: dict[int, np.ndarray] = {}  # a cache of one entry

    def __getitem__(self, step: int) -> np.ndarray:
        epoch, position = divmod(step, self.epoch_steps)
        if epoch not in self._latest_epoch:
            self._latest_epoch = {epoch: self.epoch(epoch)}
        return self._latest_epoch[epoch][position]

    def epoch(self, number: int) -> np.ndarray:
        """The indices of a whole epoch, int [epoch_steps, batch_size]."""
        random = np.random.default_rng([self._seed, number])
        order = random.permutation(len(self._is_wide))

        if self.repeats is not None:
            # Rounding the running sum repeats each image as often as it should on average, in
            # epochs that all have one length.
            running_total = self.repeats[order].cumsum().astype(np.int64)
            counts = np.maximum(np.diff(running_total, prepend=0), 1)
            order = random.permutation(order.repeat(counts))

        # A few images come once more, to fill the last batch.
        order = np.resize(order, self.epoch_steps * self._batch_size)

        # Aspect ratio grouping: wide images go with wide and tall with tall, which saves padding.
        grouped = order[np.argsort(self._is_wide[order], kind="stable")]
        return random.permutation(grouped.reshape(-1, self._batch_size))


class RandomImages:
    """Draws the further images that a mosaic or copy-paste mixes into a training sample.

    Each comes as often as in an epoch: in proportion to `repeats` [N], if given.
    Without `keeps_masks`, their objects come as boxes alone.
    """

    def __init__(self, source: Source, repeats: np.ndarray | None, keeps_masks: bool) -> None:
        weights = np.ones(len(source)) if repeats is None else repeats
        self._source = source
        self._keeps_masks = keeps_masks
        self._running_total = weights.cumsum()
        self._running_total_with_masks = (weights * source.has_masks).cumsum()

    def any(self, random: Generator) -> Sample:
        """Any sample, at its original size."""
        return self._draw(self._running_total, random)

    def with_masks(self, random: Generator) -> Sample:
        """A sample that has an object with a mask. The source must have one."""
        return self._draw(self._running_total_with_masks, random)

    def _draw(self, running_total: np.ndarray, random: Generator) -> Sample:
        index = np.searchsorted(running_total, random.random() * running_total[-1], side="right")
        sample = self._source.sample(int(index), (int(random.integers(2**32)),))
        return sample if self._keeps_masks else sample.without_masks()


def repeat_factors(
    object_images: np.ndarray, object_labels: np.ndarray, image_count: int, threshold: float
) -> np.ndarray:
    """LVIS's repeat factor sampling: how often each image comes in an epoch, float64 [images].

    A class that is in a fraction f of the images repeats them sqrt(threshold / f) times, if that is
    more than once. An image's rarest class decides. The arrays, int [N], give each object's image and class.
    """
    # Each (image, class) pair as one number, so that a class counts once for each image.
    pairs = object_labels.astype(np.int64) * image_count + object_images
    labels, images = np.divmod(np.unique(pairs), image_count)
    frequencies = np.bincount(labels)[labels] / image_count

    factors = np.ones(image_count)
    np.maximum.at(factors, images, np.sqrt(threshold / frequencies))
    return factors


def equal_size_batches(padded_sizes: Sequence[Size], batch_size: int) -> list[list[int]]:
    """Batches for evaluation: every index once, together only with images of its own padded size.

    Padding changes the features, so an image must not get more of it from its batch.
    """
    groups = group_by(range(len(padded_sizes)), padded_sizes.__getitem__).values()
    return [group[start : start + batch_size] for group in groups for start in range(0, len(group), batch_size)]
