"""Checks each object. Unusable ones are left out, and training gets a repaired copy of the rest."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from detkit.data.annotations import Annotations, Objects
from detkit.data.findings import Findings
from detkit.data.limits import MAX_OBJECTS, MAX_OUTLINE, MAX_OUTLINE_PER_SIDE
from detkit.structures.masks import Polygons, Rle

MIN_SIDE = 0.1  # a box must keep an area in float32 after it is scaled down and flipped
ROUNDING = 0.02  # files round x and width separately, so a box can overhang by this much by accident
FEW_MISMATCHES = 3


def check_ids(annotations: Annotations, findings: Findings) -> None:
    """Look for annotations that share an id. detkit goes by position, but pycocotools would lose all but one."""
    ids = annotations.objects.ids
    if ids.dtype == object:  # a mix of text and numbers cannot be sorted
        numbers: dict[object, int] = {}
        ids = np.array([numbers.setdefault(id, len(numbers)) for id in ids])
    findings.add_each("duplicate_annotation_id", _repeats(ids), annotations.place)


def without_bad_objects(annotations: Annotations, findings: Findings) -> Annotations:
    """Leave out what can be neither trained on nor scored. Each object is reported for its first fault."""
    objects = annotations.objects
    limits = annotations.limits()
    is_bad = np.zeros(len(objects), bool)

    def refuse(code: str, found: np.ndarray | np.bool_, details: Callable[[int], str]) -> None:
        findings.add_objects(
            code, annotations, found & ~is_bad, lambda row: f"{annotations.place(row)}: {details(row)}"
        )
        is_bad[found] = True

    def box_and_image(row: int) -> str:
        width, height = limits[row]
        image = f"; the image is {width:.0f} x {height:.0f}" if np.isfinite(width) else ""
        return f"as [x, y, width, height] in pixels, it is {objects.boxes[row].tolist()}{image}"

    # An RLE of another size than its image would decode to the wrong pixels.
    rle_sizes = annotations.masks.rle_sizes[objects.mask]
    is_rle = rle_sizes[:, 0] > 0
    has_wrong_size = is_rle & np.isfinite(limits[:, 0]) & (rle_sizes[:, ::-1] != limits).any(1)
    refuse(
        "bad_mask",
        has_wrong_size,
        lambda row: f"the RLE's size is not the image's [height, width], but {rle_sizes[row].tolist()}",
    )

    # Drawing such a polygon would exhaust the memory.
    is_too_long = objects.outline > np.minimum(MAX_OUTLINE, MAX_OUTLINE_PER_SIDE * limits.sum(1))
    refuse("bad_mask", is_too_long, lambda row: f"its outline is absurdly long: {objects.outline[row]:.0f} pixels")

    # The regression target is the logarithm of a side, which would be NaN.
    sides = objects.boxes[:, 2:]
    refuse("bad_box", (sides < 0).any(1), box_and_image)

    corners = objects.corners
    is_outside = ((corners[:, :2] >= limits) | (corners[:, 2:] <= 0)).any(1)
    has_area = (sides >= MIN_SIDE).all(1)  # an empty box is a repair, wherever it lies
    refuse("box_outside_image", is_outside & has_area, box_and_image)

    counts = np.bincount(objects.image, minlength=len(annotations.images))
    is_overfull = counts > MAX_OBJECTS
    findings.add_each("too_many_objects", is_overfull, lambda at: f"{annotations.images[at].place()}: {counts[at]}")
    return annotations.with_objects(~is_bad).with_images(~is_overfull)


def repair_objects(annotations: Annotations, findings: Findings) -> Annotations:
    """A copy of a split with its boxes clipped to their images, and without empty or repeated objects.

    Only training uses it. Scoring keeps the split as written, so that AP equals pycocotools'.
    """
    objects = annotations.objects
    corners = objects.corners
    clipped = corners.clip(0, np.tile(annotations.limits(), 2))
    clipped_sides = clipped[:, 2:] - clipped[:, :2]
    overhang = abs(clipped - corners).max(1)

    is_empty = (clipped_sides < MIN_SIDE).any(1)
    is_duplicate = _duplicate_objects(annotations) & ~is_empty
    kept = ~is_empty & ~is_duplicate

    describe = describe_box(annotations)
    findings.add_objects("empty_box", annotations, is_empty, describe)
    findings.add_objects("duplicate_object", annotations, is_duplicate, describe)
    findings.add_objects("box_overhang", annotations, kept & (overhang > ROUNDING), describe)
    for code, misses_box, is_measured in [
        ("mask_box_mismatch", _mask_misses_box(objects), objects.has_mask),
        ("keypoints_box_mismatch", _keypoints_miss_box(objects), objects.keypoints[..., 2].any(1)),
    ]:
        findings.add_objects(code, annotations, kept & misses_box)
        # A few are slips of the hand, or boxes around the visible part. So many are a faulty export.
        count, total = (kept & misses_box).sum(), (kept & is_measured).sum()
        if count > max(FEW_MISMATCHES, total / 2):
            findings.add("mostly_mismatched", f"{annotations.path}: {count} of {total} objects; see {code}")

    # A box inside its image keeps its exact numbers, which converting to corners and back could round.
    clipped_boxes = np.hstack([clipped[:, :2], clipped_sides])
    boxes = np.where(overhang[:, None] > 0, clipped_boxes, objects.boxes)
    return replace(annotations, objects=replace(objects, boxes=boxes)[kept])


def describe_box(annotations: Annotations) -> Callable[[int], str]:
    """A `describe` for `Findings.add_objects` that names an object and gives its box."""
    return lambda row: f"{annotations.place(row)}: {annotations.objects.boxes[row].tolist()}"


def _mask_misses_box(objects: Objects) -> np.ndarray:
    """Which masks lie mostly outside their box, or are tiny in it, bool [N].

    The mask head sees only the box, so it would learn a cut or nearly empty mask. A box that is
    merely loose around its mask is common, and does not count.
    """
    corners = objects.corners
    extent = objects.extent

    low = np.maximum(extent[:, :2], corners[:, :2] - 1)  # with a pixel of slack
    high = np.minimum(extent[:, 2:], corners[:, 2:] + 1)
    intersection = (high - low).clip(0).prod(1)

    extent_area = (extent[:, 2:] - extent[:, :2]).prod(1)
    box_area = objects.boxes[:, 2:].prod(1)
    leaves_box = intersection < 0.5 * extent_area
    is_tiny_in_box = intersection < 0.01 * box_area
    return leaves_box | is_tiny_in_box


def _keypoints_miss_box(objects: Objects) -> np.ndarray:
    """Which objects have most of their keypoints far outside their box, bool [N].

    The keypoint head learns only those inside an RoI. A few may be outside, since a box often
    covers only the visible part of an object.
    """
    points = objects.keypoints[..., :2]  # [N, P, 2]
    is_labelled = objects.keypoints[..., 2] > 0

    corners = objects.corners[:, None]  # [N, 1, 4]
    margin = 0.5 * objects.boxes[:, None, 2:].max(2, keepdims=True)  # half the longer side
    is_far = ((points < corners[..., :2] - margin) | (points > corners[..., 2:] + margin)).any(2)
    return 2 * (is_far & is_labelled).sum(1) > is_labelled.sum(1)


def _duplicate_objects(annotations: Annotations) -> np.ndarray:
    """Which objects are exact copies of an earlier one, bool [N].

    Comparing millions of objects in Python would be slow. So one number, mixed from the image and
    the box, finds the suspects, and only those are compared in full.
    """
    objects = annotations.objects
    mixed = objects.image * np.e**9 + (objects.boxes * np.sqrt([2, 3, 5, 7])).sum(1)
    is_suspect = np.isin(mixed, mixed[_repeats(mixed)])

    is_duplicate = np.zeros(len(objects), bool)
    seen = set()
    for row in np.flatnonzero(is_suspect).tolist():
        identity = _identity(annotations, row)
        is_duplicate[row] = identity in seen
        seen.add(identity)
    return is_duplicate


def _identity(annotations: Annotations, row: int) -> tuple[bytes, ...]:
    """An object's image, category, box, crowd flag and mask, in a form that can be hashed."""
    objects = annotations.objects
    arrays = [objects.image[row], objects.category[row], objects.boxes[row], objects.crowd[row]]

    mask = annotations.masks[objects.mask[row]]
    if isinstance(mask, Rle):
        arrays.append(mask.runs)
    elif isinstance(mask, Polygons):
        arrays.extend(mask.parts)
    return tuple(array.tobytes() for array in arrays)


def _repeats(values: np.ndarray) -> np.ndarray:
    """Which of `values` [N] equal an earlier one, bool [N]."""
    _, first_rows = np.unique(values, return_index=True)
    is_repeat = np.ones(len(values), bool)
    is_repeat[first_rows] = False
    return is_repeat
