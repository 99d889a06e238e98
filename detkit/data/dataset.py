"""A checked split, packed so that worker processes share it."""

import pickle
from collections.abc import Sequence

import numpy as np

from detkit.data.annotations import Annotations, ImageEntry
from detkit.data.images import read_image
from detkit.errors import DataError
from detkit.structures.category import Category, Id
from detkit.structures.instances import Instances, Sample


class Dataset:
    """One buffer holds all records. Reading a list of objects would write to their reference counts, and
    every forked worker would end up with its own copy."""

    def __init__(
        self, annotations: Annotations, classes: Sequence[Category] | None, white_level: float | None = None
    ) -> None:
        """Labels are positions in `classes`. Without classes, only the images are kept."""
        by_name = {category.name: label for label, category in enumerate(classes or ())}
        labels = {id: by_name[name] for id, name in annotations.categories.items() if name in by_name}
        records = [
            pickle.dumps((image.path, _instances(image, labels) if classes else Instances.of()))
            for image in annotations.images
        ]
        self._ends = np.cumsum([0, *map(len, records)])
        self._buffer = np.frombuffer(b"".join(records), dtype=np.uint8)
        self.sizes = np.array([image.size for image in annotations.images], dtype=np.int64)  # [N, 2]
        self.white_level = white_level

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, index: int) -> Sample:
        path, instances = pickle.loads(self._buffer[self._ends[index] : self._ends[index + 1]].data)
        sample = Sample(str(path), read_image(path, self.white_level), instances)
        if sample.size != tuple(self.sizes[index]):
            raise DataError("the image's size has changed since it was checked", path, "restore the file")
        return sample


def _instances(image: ImageEntry, labels: dict[Id, int]) -> Instances:
    entries = image.objects
    return Instances.of(
        boxes=[(x, y, x + width, y + height) for x, y, width, height in (entry.box for entry in entries)],
        labels=[labels[entry.category] for entry in entries],
        crowd=[entry.crowd for entry in entries],
        masks=[None if entry.crowd else entry.mask for entry in entries],
        ids=[entry.id for entry in entries],
    )
