"""Merges the entries of an image that a split has more than once.

Each entry would teach that the other's objects are background, and count their detections as false.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
from pycocotools import mask as coco_mask

from detkit.data.annotations import Annotations, ImageEntry
from detkit.data.findings import Findings
from detkit.data.grouping import group_by, rows_by_value

SAME_OBJECT_IOU = 0.5  # as in scoring: two people's outlines of one object differ


def with_repeats_merged(split: Annotations, findings: Findings) -> Annotations:
    """Give each image's first entry the objects of all its entries, each object once."""
    images = list(split.images)
    # Without the files their names must do, unless those are mere placeholders.
    has_real_names = len({image.file_name for image in images}) >= max(2, len(images) / 2)
    by_identity = group_by(range(len(images)), lambda position: _identity(images[position], has_real_names))
    groups = [group for group in by_identity.values() if len(group) > 1]
    if not groups:
        return split

    firsts = np.arange(len(images), dtype=np.int32)
    rows = rows_by_value(split.objects.image, len(images))
    is_kept = np.ones(len(split.objects), bool)
    for group in groups:
        first, *copies = entries = [images[position] for position in group]
        for copy in copies:
            findings.add_image("image_listed_twice", copy, f"it is also image {first.id} ({first.file_name})")
        images[group[0]] = replace(first, copies=tuple(copies), labelled=_labelled_in_any(entries))
        firsts[group] = group[0]
        is_kept[_doubles(split, [rows[position] for position in group])] = False

    objects = replace(split.objects, image=firsts[split.objects.image])[is_kept]
    return replace(split, images=images, objects=objects).with_images(firsts == np.arange(len(images)))


def _identity(image: ImageEntry, has_real_names: bool) -> Hashable:
    """What the entries for one image share. Files of one plain colour only stand in for images, so they stay apart."""
    if image.path:
        return image.size, image.digest if image.perceptual_hash else image.path
    return (image.source, image.file_name, image.size, image.video) if has_real_names else image.id


def _labelled_in_any(entries: Sequence[ImageEntry]) -> frozenset[str] | None:
    sets = [entry.labelled for entry in entries if entry.labelled is not None]
    return frozenset().union(*sets) if len(sets) == len(entries) else None


def _doubles(split: Annotations, rows_by_entry: Sequence[np.ndarray]) -> list[int]:
    """The rows of the objects that another entry has too. Of two, the one with a mask or keypoints stays."""
    objects = split.objects
    names = np.array(list(split.categories.values()))

    def detail(row: int) -> int:
        return int(objects.keypoints[row, :, 2].any()) + int(not np.isnan(objects.extent[row, 0]))

    kept, *others = rows_by_entry
    doubles = []
    for rows in others:
        overlaps = _overlaps(split, kept, rows)
        overlaps[names[objects.category[kept], None] != names[objects.category[rows]]] = 0
        # The closest pairs first, and each object in one pair, so that neighbours stay two objects.
        while overlaps.max(initial=0) >= SAME_OBJECT_IOU:
            old, new = np.unravel_index(overlaps.argmax(), overlaps.shape)
            doubles.append(min(rows[new], kept[old], key=detail))
            overlaps[old] = overlaps[:, new] = 0
        kept = np.setdiff1d(np.r_[kept, rows], doubles)
    return doubles


def _overlaps(split: Annotations, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The IoU [rows, others] of their boxes; or of their masks, since objects that cross have much the same box."""
    objects = split.objects
    overlaps = coco_mask.iou(objects.boxes[rows], objects.boxes[others], [0] * len(others))
    overlaps = np.reshape(overlaps, (len(rows), len(others)))
    for one, other in np.argwhere(overlaps >= SAME_OBJECT_IOU):
        size = split.images[objects.image[rows[one]]].size
        first, second = (split.masks[objects.mask[row]] for row in (rows[one], others[other]))
        if size and first and second:
            overlaps[one, other] = coco_mask.iou([first.encode(size)], [second.encode(size)], [0])[0, 0]
    return overlaps
