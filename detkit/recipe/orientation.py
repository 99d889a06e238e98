"""Tells from the masks whether a dataset may be rotated: its images have no up, as from a drone or a microscope."""

import numpy as np

from detkit.data.annotations import Annotations
from detkit.data.grouping import group_by
from detkit.data.mirrors import character_classes, directed_classes
from detkit.structures.measurements import Measurements, PixelSize

LEAST_TIGHT = 0.9  # of the objects
MOST_MEASURED = 1000  # objects
LEAST_ELONGATION = 1.5  # a rounder object's angle says little
FEWEST_ELONGATED = 40
MOST_ALIGNMENT = 0.25  # of all objects. Everyday photos have about 0.5, and aerial and microscope images up to 0.2
# Beyond these, the angle may be what defines a class. One that spans a quarter turn has 0.64 as the first.
MOST_CLASS_ALIGNMENT = (0.55, 0.75)
SIGNIFICANT = 5  # Rayleigh's statistic, which random angles exceed once in 150 times


def may_be_rotated(train: Annotations) -> bool:
    """Whether the elongated objects lie at all angles, no class keeps to one, and the boxes follow from the masks."""
    names = [category.name for category in train.classes()]
    if directed_classes(names) or character_classes(names):  # an axis does not show which way an object faces
        return False

    objects = train.objects
    # A rotated object gets the box around its mask, which would teach other boxes than loose labels have.
    margins = abs(objects.extent - objects.corners).max(1)
    is_tight = objects.has_mask & (margins <= np.maximum(2, 0.1 * objects.boxes[:, 2:].max(1)))
    if is_tight[~objects.crowd].mean() < LEAST_TIGHT:
        return False

    rows = np.flatnonzero(objects.has_mask & ~objects.crowd)
    labels = train.labels(list(train.first_ids()))

    angles = {}  # in radians, by the object's row
    for own in group_by(rows.tolist(), labels.__getitem__).values():
        for row in own[:: 1 + min(len(rows) // MOST_MEASURED, len(own) // FEWEST_ELONGATED)]:
            mask, size = train.masks[objects.mask[row]], train.images[objects.image[row]].size
            assert mask and size
            shape = Measurements.of_mask(mask.rasterise(size, size), PixelSize.square())
            if shape.length > LEAST_ELONGATION * shape.width:
                angles[row] = np.radians(shape.angle)

    if len(angles) < FEWEST_ELONGATED or _alignment(list(angles.values())).max() > MOST_ALIGNMENT:
        return False
    for own in group_by(angles, labels.__getitem__).values():
        alignment = _alignment([angles[row] for row in own])
        # The objects of one image may well be parallel, as parked cars are.
        is_in_several = len(set(objects.image[own])) >= min(4, len(train.images) / 2)
        if is_in_several and any((alignment > MOST_CLASS_ALIGNMENT) & (len(own) * alignment**2 > SIGNIFICANT)):
            return False
    return True


def _alignment(angles: list[float]) -> np.ndarray:
    """How parallel the axes are, and how near to a square grid: two mean resultant lengths, from 0 to 1."""
    return np.asarray(abs(np.exp(1j * np.outer([2, 4], angles)).mean(1)))
