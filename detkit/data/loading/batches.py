"""A run's batches as sequences. Each depends only on its position, whichever process makes it."""

import copy
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np

from detkit.config.model import InputConfig
from detkit.config.schema import Config
from detkit.data.images.scaling import resized_size
from detkit.data.loading.collate import collate, padded
from detkit.data.loading.dataset import Source
from detkit.data.loading.sampler import RandomImages, TrainingSampler, equal_size_batches
from detkit.data.transforms.augmentation import Augmentation
from detkit.data.transforms.geometry import resize
from detkit.structures.batch import Batch
from detkit.structures.instances import Sample
from detkit.structures.masks import Size


class TrainingBatches:
    """The endless sequence of a run's augmented micro-batches: `batches[position]` is a Batch.

    A step's images are divided into `parts` micro-batches, over all ranks and accumulation steps.
    Part `p` of step `s`, both from 0, is at position `s * parts + p`. `classes` are the class
    names, and `pad` gives the size that a batch is padded to.
    """

    def __init__(
        self,
        source: Source,
        sampler: TrainingSampler,
        config: Config,
        classes: Sequence[str],
        parts: int = 1,
        pad: Callable[[Size], Size] = padded,
    ) -> None:
        self.source = source
        self.sampler = sampler
        self.classes = classes
        self.parts = parts
        self._pad = pad

        model = config.model
        self._batch_size = config.train.batch_size
        self._seed = config.train.seed
        self._wants_masks = model.mask_head is not None
        self._loads_masks = self._wants_masks or config.augment.uses_masks
        others = RandomImages(source, sampler.repeats, self._loads_masks)
        self._augment = Augmentation(config.augment, model.input, classes, model.keypoint_names, others)

    @property
    def images_each(self) -> int:
        """The number of images in a micro-batch."""
        return self._batch_size // self.parts

    def in_parts(self, parts: int) -> Self:
        """The same steps, divided into another number of micro-batches."""
        divided = copy.copy(self)
        divided.parts = parts
        return divided

    def __getitem__(self, position: int) -> Batch:
        samples, seed = self.samples(position)
        return collate(samples, len(self.classes), seed, self._pad)

    def samples(self, position: int) -> tuple[list[Sample], int]:
        """A micro-batch's augmented samples, and the seed for sampling its anchors and RoIs."""
        step, part = divmod(position, self.parts)
        indices = self.sampler[step].reshape(self.parts, -1)[part].tolist()

        samples = []
        for slot, index in enumerate(indices):
            sample = self.source.sample(index, (self._seed, position, slot))
            samples.append(sample if self._loads_masks else sample.without_masks())

        random = np.random.default_rng([self._seed, step, 1 + part])
        augmented = [self._augment(sample, random) for sample in samples]
        if self._loads_masks and not self._wants_masks:
            augmented = [sample.without_masks() for sample in augmented]
        batch_seed = int(random.integers(2**32))
        return augmented, batch_seed

    def positions(self, steps: range, rank: int = 0, processes: int = 1) -> np.ndarray:
        """The positions that one rank trains on in these steps, int [steps, parts / processes]."""
        own_parts = np.arange(self.parts).reshape(processes, -1)[rank]
        step_starts = np.arange(steps.start, steps.stop) * self.parts
        return step_starts[:, None] + own_parts


class EvaluationBatches:
    """Every image of a source once, resized but not augmented, in batches of equal padded size.

    `classes` is the number of classes, and `masks` says whether the batches need masks.
    `indices[position]` lists the source's images that are in a batch.
    """

    def __init__(
        self,
        source: Source,
        input: InputConfig,
        batch_size: int,
        classes: int,
        masks: bool,
    ) -> None:
        self.source = source
        self._input = input
        self._classes = classes
        self._wants_masks = masks

        resized = [resized_size((height, width), input) for height, width in source.sizes.tolist()]
        self.indices = equal_size_batches([padded(size) for size in resized], batch_size)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> Batch:
        samples = [resize(self.sample(index), self._input) for index in self.indices[position]]
        return collate(samples, self._classes)

    def sample(self, index: int) -> Sample:
        """One of the source's samples, at its original size."""
        sample = self.source.sample(index)
        return sample if self._wants_masks else sample.without_masks()
