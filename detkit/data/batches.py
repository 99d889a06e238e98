"""A run's batches as sequences: each is a pure function of its position, whichever process makes it."""

from dataclasses import replace
from functools import partial

import numpy as np

from detkit.config.model import InputConfig
from detkit.config.schema import Config
from detkit.data.collate import collate
from detkit.data.dataset import Source
from detkit.data.padding import padded, padded_to_few_shapes
from detkit.data.sampler import epoch_batches, equal_size_batches, steps_per_epoch
from detkit.data.transforms import augment, resize, resized_size
from detkit.structures.batch import Batch
from detkit.structures.instances import Sample


class TrainingBatches:
    def __init__(self, dataset: Source, config: Config, classes: int, steps: int, few_shapes: bool = False) -> None:
        self.dataset, self.config, self.classes, self.steps = dataset, config, classes, steps
        self._pad = partial(padded_to_few_shapes, config=config.model.input) if few_shapes else padded
        self._epoch: tuple[int, np.ndarray] | None = None

    def __len__(self) -> int:
        return self.steps

    def __getitem__(self, step: int) -> Batch:
        config = self.config
        random = np.random.default_rng([config.train.seed, step, 1])
        samples = [self._sample(index) for index in self._indices(step)]
        samples = [augment(sample, config.model.input, config.augment, random) for sample in samples]
        return collate(samples, self.classes, int(random.integers(2**32)), self._pad)

    def _indices(self, step: int) -> list[int]:
        train = self.config.train
        epoch, position = divmod(step, steps_per_epoch(len(self.dataset), train.batch_size))
        if self._epoch is None or self._epoch[0] != epoch:
            self._epoch = epoch, epoch_batches(self.dataset.sizes, train.batch_size, train.seed, epoch)
        return self._epoch[1][position].tolist()

    def _sample(self, index: int) -> Sample:
        sample = self.dataset[index]
        if self.config.model.mask_head:
            return sample
        no_masks = np.full(len(sample.instances), None)
        return replace(sample, instances=replace(sample.instances, masks=no_masks))


class EvaluationBatches:
    def __init__(self, dataset: Source, input: InputConfig, batch_size: int) -> None:
        self.dataset, self.input = dataset, input
        sizes = [padded(resized_size((height, width), input)) for height, width in dataset.sizes.tolist()]
        self.indices = equal_size_batches(sizes, batch_size)

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, position: int) -> Batch:
        return collate([resize(self.dataset[index], self.input) for index in self.indices[position]], classes=0)
