"""Tells whether a split has changed between two runs."""

import hashlib
from typing import NamedTuple

import numpy as np

from detkit.data.annotations import Annotations


class Fingerprint(NamedTuple):
    images: int
    objects: int
    digest: str

    @classmethod
    def of(cls, annotations: Annotations) -> "Fingerprint":
        """From the images' content and the labels, so a dataset that has only moved keeps its fingerprint."""
        objects, names = annotations.objects, sorted(annotations.first_ids())
        digest = hashlib.sha256(ascii([names, [image.digest for image in annotations.images]]).encode())
        for column in (
            objects.image,
            annotations.labels(names),
            objects.boxes,
            objects.crowd,
            objects.extent,
            objects.keypoints,
        ):
            digest.update(np.ascontiguousarray(column).tobytes())
        digest.update(np.r_[objects.area, objects.outline].tobytes())  # they move when a mask is redrawn
        return cls(len(annotations.images), len(objects), digest.hexdigest()[:16])

    def describe(self) -> str:
        return f"{self.images} images with {self.objects} objects"
