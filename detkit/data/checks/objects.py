"""Checks the objects against their images, and makes the repaired copy that training uses."""

from dataclasses import replace
from typing import Any

import numpy as np

from detkit.data.annotations import Annotations, Objects
from detkit.data.findings import Findings
from detkit.data.limits import MAX_OBJECTS, MAX_OUTLINE, MAX_OUTLINE_PER_SIDE
from detkit.structures.masks import Rle

# A box must keep an area in float32 after it is scaled down and flipped.
MIN_SIDE = 0.1
# Files round x and width separately, which lets a box overhang by this much without meaning to.
ROUNDING = 0.02


def check_ids(annotations: Annotations, findings: Findings) -> None:
    ids = annotations.objects.ids
    if ids.dtype == object:
        numbers: dict[object, int] = {}
        ids = np.array([numbers.setdefault(id, len(numbers)) for id in ids])
    findings.add_each("duplicate_annotation_id", _repeats(ids), annotations.place)


def without_bad_objects(annotations: Annotations, findings: Findings) -> Annotations:
    """Leaves out, with an error, what can be neither trained on nor scored."""
    objects, limits = annotations.objects, annotations.limits()
    rle_sizes, corners = annotations.masks.rle_sizes[objects.mask], objects.corners
    bad = np.zeros(len(objects), bool)

    def refuse(code: str, broken: Any, details: str, values: np.ndarray) -> None:
        findings.add_objects(
            code, annotations, broken & ~bad, lambda row: f"{annotations.place(row)}: {details} {values[row].tolist()}"
        )
        bad[broken] = True

    wrong_size = (rle_sizes[:, 0] > 0) & np.isfinite(limits[:, 0]) & (rle_sizes[:, ::-1] != limits).any(1)
    refuse("bad_mask", wrong_size, "the RLE's size is not the image's [height, width], but", rle_sizes)
    too_long = objects.outline > np.minimum(MAX_OUTLINE, MAX_OUTLINE_PER_SIDE * limits.sum(1))
    refuse("bad_mask", too_long, "its outline is absurdly long, in pixels:", objects.outline)
    refuse("bad_box", (objects.boxes[:, 2:] < 0).any(1), "it is", objects.boxes)
    outside = ((corners[:, :2] >= limits) | (corners[:, 2:] <= 0)).any(1) & (objects.boxes[:, 2:] >= MIN_SIDE).all(1)
    refuse("box_outside_image", outside, "it is", objects.boxes)

    counts = np.bincount(objects.image, minlength=len(annotations.images))
    findings.add_each(
        "too_many_objects", counts > MAX_OBJECTS, lambda i: f"{annotations.images[i].place()}: {counts[i]}"
    )
    return annotations.with_objects(~bad).with_images(counts <= MAX_OBJECTS)


def repair_objects(annotations: Annotations, findings: Findings) -> Annotations:
    """A copy with the boxes clipped, and without empty or repeated objects."""
    objects, corners = annotations.objects, annotations.objects.corners
    clipped = corners.clip(0, np.tile(annotations.limits(), 2))
    sides, overhang = clipped[:, 2:] - clipped[:, :2], abs(clipped - corners).max(1)
    empty = (sides < MIN_SIDE).any(1)
    repeated = _repeated_objects(annotations) & ~empty
    kept = ~empty & ~repeated

    def describe(row: int) -> str:
        return f"{annotations.place(row)}: {objects.boxes[row].tolist()}"

    findings.add_objects("empty_box", annotations, empty, describe)
    findings.add_objects("duplicate_object", annotations, repeated, describe)
    findings.add_objects("box_overhang", annotations, kept & (overhang > ROUNDING), describe)
    findings.add_objects("mask_box_mismatch", annotations, kept & _mask_misses_box(objects))
    findings.add_objects("keypoints_box_mismatch", annotations, kept & _keypoints_miss_box(objects))
    boxes = np.where(overhang[:, None] > 0, np.hstack([clipped[:, :2], sides]), objects.boxes)
    return replace(annotations, objects=replace(objects, boxes=boxes)[kept])


def _repeats(values: np.ndarray) -> np.ndarray:
    """Which of `values` [N] an earlier one equals."""
    repeated = np.ones(len(values), bool)
    repeated[np.unique(values, return_index=True)[1]] = False
    return repeated


def _repeated_objects(annotations: Annotations) -> np.ndarray:
    """A number mixed from image and box finds the suspects, and only those are compared in full."""
    objects = annotations.objects
    mixed = objects.image * np.e**9 + (objects.boxes * np.sqrt([2, 3, 5, 7])).sum(1)
    repeated, seen = np.zeros(len(objects), bool), set()
    for row in np.flatnonzero(np.isin(mixed, mixed[_repeats(mixed)])):
        mask = annotations.masks[objects.mask[row]]
        arrays = () if mask is None else (mask.runs,) if isinstance(mask, Rle) else mask.parts
        columns = (objects.image, objects.category, objects.boxes, objects.crowd)
        identity = tuple(array.tobytes() for array in (*(column[row] for column in columns), *arrays))
        repeated[row] = identity in seen
        seen.add(identity)
    return repeated


def _mask_misses_box(objects: Objects) -> np.ndarray:
    """Boxes are often looser than their masks, so only a mask that leaves its box, or is lost in it, counts."""
    corners, extent = objects.corners, objects.extent
    shared = (
        (np.minimum(extent[:, 2:], corners[:, 2:] + 1) - np.maximum(extent[:, :2], corners[:, :2] - 1)).clip(0).prod(1)
    )
    return (shared < 0.5 * (extent[:, 2:] - extent[:, :2]).prod(1)) | (shared < 0.01 * objects.boxes[:, 2:].prod(1))


def _keypoints_miss_box(objects: Objects) -> np.ndarray:
    """A hidden keypoint may lie outside the box of what is visible, but most of them do not lie far outside."""
    points, is_labelled = objects.keypoints[..., :2], objects.keypoints[..., 2] > 0
    corners, reach = objects.corners[:, None], 0.5 * objects.boxes[:, None, 2:].max(2, keepdims=True)
    is_far = ((points < corners[..., :2] - reach) | (points > corners[..., 2:] + reach)).any(2)
    return 2 * (is_far & is_labelled).sum(1) > is_labelled.sum(1)
