"""Chooses a validation split for a dataset that has none."""

import hashlib

import numpy as np

from detkit.config.schema import DataConfig
from detkit.data.annotations import Annotations


def choose_held_out(annotations: Annotations, config: DataConfig) -> np.ndarray:
    """Which images to hold out, bool [images]. It may be none, since every class keeps some training objects.

    Images rank by a hash of the seed and their content. So the file's order does not matter, copies of an image
    stay together, and new images move few of the others.
    """
    objects, labels = annotations.objects, annotations.labels(list(annotations.first_ids()))
    rows = np.flatnonzero(~objects.crowd)
    rows = rows[np.argsort(objects.image[rows], kind="stable")]
    by_image = np.split(labels[rows], np.bincount(objects.image[rows], minlength=len(annotations.images)).cumsum())
    copies: dict[bytes, list[int]] = {}
    for index, image in enumerate(annotations.images):
        key = f"{config.split_seed} {image.digest or image.file_name}"
        copies.setdefault(hashlib.sha256(key.encode(errors="replace")).digest(), []).append(index)

    held, left = np.zeros(len(annotations.images), bool), np.bincount(labels[rows])
    wanted, held_objects = max(1, round(config.val_fraction * len(held))) if config.val_fraction else 0, 0
    for _, group in sorted(copies.items()):
        if wanted <= 0 and (held_objects or not config.val_fraction):
            break
        own = np.bincount(np.concatenate([by_image[index] for index in group]), minlength=len(left))
        if ((own < left) | (own == 0)).all() and (wanted > 0 or own.any()):
            held[group] = True
            left, wanted, held_objects = left - own, wanted - len(group), held_objects + own.sum()
    return held & bool(held_objects)
