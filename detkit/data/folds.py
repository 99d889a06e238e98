"""Divides a dataset into folds for cross-validation. Copies of a photo, and the frames of a video, share a fold."""

from collections.abc import Sequence

import numpy as np

from detkit.config.data import DataConfig
from detkit.data.annotations import Annotations
from detkit.data.copies import PixelReader
from detkit.data.holdout import Group, flat, related_images, shuffled
from detkit.errors import DataError


def assign_folds(annotations: Annotations, count: int, config: DataConfig, read: PixelReader) -> np.ndarray:
    """Each image's fold, from 1 to `count`: int [images]. Raises a DataError if some fold would have no object."""
    identical, videos = related_images(annotations.images, config, read)
    groups = [flat(video) for video in videos] if config.group_related else identical
    groups = shuffled(groups, annotations.images, config.split_seed)
    objects = _objects_by_class(annotations, groups)  # [groups, classes]

    usable = int(objects.any(1).sum())
    if usable < count:
        what = f"{count} folds need {count} unrelated images with objects, and there are {usable}"
        fix = f"use --folds {usable} or fewer" if usable > 1 else "label more images"
        if len(groups) < len(identical):
            what += ", since the copies of a photo, and the frames of a video, count as one"
            fix += "; if they are unrelated, set data.group_related=false"
        raise DataError(what, annotations.path, fix)

    # The groups of the rarest class are dealt out first, so that every fold's model can learn that class.
    rarity = np.where(objects > 0, (objects > 0).sum(0), len(groups) + 1)
    folds = np.zeros(len(annotations.images), int)
    fold_classes = np.zeros((count, objects.shape[1]), int)  # the images of each class
    fold_sizes = np.zeros(count, int)
    for index in sorted(range(len(groups)), key=lambda index: (rarity[index].min(), -len(groups[index]))):
        alike = fold_classes[:, rarity[index].argmin()] * objects[index].any()
        fold = np.lexsort((fold_sizes, alike))[0]
        folds[groups[index]] = fold + 1
        fold_classes[fold] += (objects[index] > 0) * len(groups[index])
        fold_sizes[fold] += len(groups[index])
    return folds


def _objects_by_class(annotations: Annotations, groups: Sequence[Group]) -> np.ndarray:
    """How many objects of each class each group has, without crowd regions: int [groups, classes]."""
    group_of = np.zeros(len(annotations.images), int)
    for index, group in enumerate(groups):
        group_of[group] = index

    names = list(annotations.first_ids())
    is_counted = ~annotations.objects.crowd
    counts = np.zeros((len(groups), len(names)), int)
    np.add.at(counts, (group_of[annotations.objects.image[is_counted]], annotations.labels(names)[is_counted]), 1)
    return counts
