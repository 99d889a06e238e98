"""Reads the samples of a checked split from disk."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np

from detkit.config.model import InputConfig
from detkit.data.annotations import Annotations, UnlabelledClasses
from detkit.data.images.decoding import read_image
from detkit.errors import DataError
from detkit.structures.category import Category
from detkit.structures.instances import Instances, Sample


class Source(Protocol):
    """Where batches get their samples: a Dataset of image files, or a user's own Dataset."""

    sizes: np.ndarray  # int64 [N, 2]: the images' heights and widths
    has_masks: np.ndarray  # bool [N]: the images that have an object with a mask

    def __len__(self) -> int: ...

    def sample(self, index: int, seed: Sequence[int] = ()) -> Sample:
        """An image with its objects, at its original size.

        `seed` is for a source that has random transforms of its own.
        """


class Joined:
    """Two Sources as one."""

    def __init__(self, first: Source, second: Source) -> None:
        self._first, self._second = first, second
        self.sizes = np.concatenate([first.sizes, second.sizes])
        self.has_masks = np.concatenate([first.has_masks, second.has_masks])

    def __len__(self) -> int:
        return len(self.sizes)

    def sample(self, index: int, seed: Sequence[int] = ()) -> Sample:
        count = len(self._first)
        return self._first.sample(index, seed) if index < count else self._second.sample(index - count, seed)


class Dataset:
    """The Source of a split whose images are files.

    Labels are positions in `classes`, and objects of other classes are left out.

    It holds nothing but flat arrays. Reading Python objects would write to their reference counts,
    and every forked worker would end up with its own copy.
    """

    def __init__(self, annotations: Annotations, classes: Sequence[Category], input: InputConfig) -> None:
        images = annotations.images
        self.sizes = np.array([image.size for image in images], np.int64)
        self.has_masks = annotations.images_with_masks()
        self._paths = np.array([os.fsencode(image.path or "") for image in images], np.bytes_)
        self._masks = annotations.masks
        self._input = input

        names = [category.name for category in classes]
        self._unlabelled = UnlabelledClasses(images, names)

        labels = annotations.labels(names)
        objects = replace(annotations.objects, category=labels)[labels >= 0]
        if objects.ids.dtype == object:
            objects = replace(objects, ids=objects.ids.astype("U40"))

        # Sorted by image, each image's objects are one slice.
        self._objects = objects[np.argsort(objects.image, kind="stable")]
        self._object_starts = np.searchsorted(self._objects.image, np.arange(len(images) + 1))

    def __len__(self) -> int:
        return len(self.sizes)

    def sample(self, index: int, seed: Sequence[int] = ()) -> Sample:
        """Decode an image, and give it with its objects at its original size."""
        path = Path(os.fsdecode(self._paths[index]))
        sample = Sample(str(path), read_image(path, self._input), self._instances(index), self._unlabelled[index])
        if sample.size != tuple(self.sizes[index]):
            what = "the image's size has changed since it was checked"
            raise DataError(what, path, "restore the file")
        return sample

    def _instances(self, index: int) -> Instances:
        start, end = self._object_starts[index : index + 2]
        objects = self._objects[start:end]
        masks = [
            None if is_crowd else self._masks[row]  # a crowd region is ignored by its box
            for row, is_crowd in zip(objects.mask, objects.crowd, strict=True)
        ]
        return Instances.of(
            boxes=objects.corners,
            labels=objects.category,
            crowd=objects.crowd,
            masks=masks,
            ids=objects.ids.tolist(),
            keypoints=objects.keypoints,
        )
