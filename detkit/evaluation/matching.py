"""Matches detections with objects by COCO's rules, for AP and for the error analysis.

Only the pairs that overlap are kept, so the memory does not grow with detections x objects.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from detkit.data.annotations import Annotations, ImageEntry, ObjectEntry, Objects, Xywh
from detkit.data.grouping import rows_by_value
from detkit.evaluation.metrics import Kind
from detkit.structures.category import Id
from detkit.structures.masks import Polygons, Rle, decompress_runs
from detkit.structures.measurements import convex_iou, corners_of, rotated_box

MOST_PAIRS = 1 << 16  # that are measured at once
NO_OBJECT = -1


@dataclass(frozen=True, slots=True)
class CocoResult:
    """One detection as a row of a COCO results file, with the ground truth's own ids."""

    image: Id
    category: Id
    score: float
    box: Xywh
    mask: dict[str, Any] | None = None  # compressed RLE
    keypoints: Sequence[float] | None = None  # x, y, confidence, in the ground truth's order


class Pairs(NamedTuple):
    """P pairs of a detection and an object, sorted by the detection and then by rising IoU."""

    detections: np.ndarray  # [P]: positions in the results
    objects: np.ndarray  # [P]: positions in the ground truth's objects
    iou: np.ndarray  # [P]. With a crowd region, it is the share of the detection that lies inside

    def where(self, kept: np.ndarray) -> Pairs:
        return Pairs(*(column[kept] for column in self))


def ranked(results: Iterable[CocoResult]) -> list[CocoResult]:
    """Sort by falling score. As in COCO, equal scores rank by image id and then by their place in the file."""
    return sorted(results, key=lambda result: (-result.score, isinstance(result.image, str), result.image))


def image_positions(truth: Annotations, results: Sequence[CocoResult]) -> np.ndarray:
    """Each detection's position in the ground truth's images, [D]."""
    positions = {image.id: position for position, image in enumerate(truth.images)}
    return np.array([positions[result.image] for result in results], np.int64)


def class_positions(truth: Annotations, results: Sequence[CocoResult]) -> np.ndarray:
    """Each detection's position in the ground truth's categories, [D]."""
    positions = {id: position for position, id in enumerate(truth.categories)}
    return np.array([positions[result.category] for result in results], np.int64)


def is_labelled_for(truth: Annotations, results: Sequence[CocoResult]) -> np.ndarray:
    """Whether each detection's image is labelled for its class, bool [D]."""
    images = {image.id: image for image in truth.images}
    return np.array([images[one.image].is_labelled_for(truth.categories[one.category]) for one in results], bool)


def maskless_as_crowds(truth: Annotations) -> Annotations:
    """By masks, an object without one can be neither found nor missed. So its box is a region to ignore."""
    return replace(truth, objects=replace(truth.objects, crowd=truth.objects.crowd | ~truth.objects.has_mask))


def overlapping_pairs(
    truth: Annotations, results: Sequence[CocoResult], kind: Kind, least_iou: float, sigmas: Sequence[float] = ()
) -> Pairs:
    """Find the detections and objects, of any classes, whose IoU is at least `least_iou`.

    For keypoints, the IoU is the OKS with these `sigmas`.
    """
    objects = truth.objects
    shapes: Any = np.array([result.box for result in results], np.float64)
    object_shapes: Any = objects.boxes
    if kind == "segm":
        shapes = np.fromiter((result.mask for result in results), object)
        object_shapes = np.fromiter((_truth_mask(entry, image) for image, entry in truth.entries()), object)

    if kind == "rotated":
        corners = np.array([_rotated_corners(result) for result in results]).reshape(-1, 4, 2)
        shapes = np.hstack([corners.min(1), np.ptp(corners, axis=1)])
        outlines = [_truth_outline(entry) for _, entry in truth.entries()]

    def iou_of(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        if kind == "keypoints":
            points = np.array([results[row].keypoints for row in rows]).reshape(len(rows), -1, 3)
            return _oks(points, objects[columns], np.array(sigmas))
        iou = coco_mask.iou(shapes[rows].tolist(), object_shapes[columns].tolist(), objects.crowd[columns].tolist())
        if kind == "rotated":  # only where the upright boxes overlap
            for row, column in np.argwhere(iou).tolist():
                own = columns[column]
                iou[row, column] = convex_iou(corners[rows[row]], outlines[own], as_share=objects.crowd[own])
        return iou

    parts = [(np.zeros(0, np.int64), np.zeros(0, np.int64), np.zeros(0))]
    detections_by_image = rows_by_value(image_positions(truth, results), len(truth.images))
    pending = list(zip(detections_by_image, rows_by_value(objects.image, len(truth.images)), strict=True))
    while pending:
        rows, columns = pending.pop()
        count = len(rows) * len(columns)
        if count > MOST_PAIRS and len(rows) > 1:
            for half, is_near in _halves(_boxes(shapes[rows]), _boxes(object_shapes[columns])):
                # Keypoints match at a distance too.
                pending.append((rows[half], columns if kind == "keypoints" else columns[is_near]))
        elif count:
            iou = iou_of(rows, columns)
            row, column = np.nonzero(iou >= least_iou)
            parts.append((rows[row], columns[column], iou[row, column]))

    pairs = Pairs(*map(np.concatenate, zip(*parts, strict=True)))
    return pairs.where(np.lexsort((pairs.objects, pairs.iou, pairs.detections)))


def match(pairs: Pairs, count: int, least_ious: np.ndarray, is_crowd: np.ndarray, is_ignored: np.ndarray) -> np.ndarray:
    """Let each of `count` ranked detections in turn take the best free object among its `pairs`.

    It is done for T `least_ious` and for A choices of objects to ignore at once. An ignored object
    (bool [A, N]) is taken only if no other is left, and a crowd region (bool [N]) is never used up.
    Returns each detection's object or NO_OBJECT, [A, T, D].
    """
    matches = np.full((len(is_ignored), len(least_ious), count), NO_OBJECT, np.int32)
    is_free = np.ones((len(is_ignored), len(least_ious), len(is_crowd)), bool)
    detections, starts, sizes = np.unique(pairs.detections, return_index=True, return_counts=True)
    for detection, start, size in zip(detections.tolist(), starts.tolist(), sizes.tolist(), strict=True):
        objects, iou = pairs.objects[start : start + size], pairs.iou[start : start + size]
        preference = np.arange(1, size + 1) + size * ~is_ignored[:, None, objects]  # the pairs are by rising IoU
        preference = preference * (is_free[..., objects] & (iou >= least_ious[:, None]))

        choice, threshold = np.nonzero(preference.any(2))
        taken = objects[preference[choice, threshold].argmax(1)]
        matches[choice, threshold, detection] = taken
        is_free[choice, threshold, taken] = is_crowd[taken]
    return matches


def _truth_mask(entry: ObjectEntry, image: ImageEntry) -> dict[str, Any]:
    """An object's mask, or else its box, as compressed RLE. An image of unknown size has no pixels."""
    x, y, width, height = entry.box
    mask = entry.mask or Polygons.of_box(x, y, x + width, y + height)
    return mask.encode(image.size) if image.size else {"size": [0, 0], "counts": "0"}


def _rotated_corners(result: CocoResult) -> np.ndarray:
    """The rotated box around a detection's mask, [4, 2]."""
    assert result.mask is not None
    size = tuple(result.mask["size"])
    return corners_of(rotated_box(Rle(size, decompress_runs(result.mask["counts"])).rasterise(size, size)))


def _truth_outline(entry: ObjectEntry) -> np.ndarray:
    """Points [N, 2] whose convex hull is an object's rotated box."""
    if isinstance(entry.mask, Rle):
        return corners_of(rotated_box(entry.mask.rasterise(entry.mask.size, entry.mask.size)))
    x, y, width, height = entry.box
    return np.concatenate((entry.mask or Polygons.of_box(x, y, x + width, y + height)).parts)


def _boxes(shapes: np.ndarray) -> np.ndarray:
    """Boxes [N, 4] or masks [N] -> boxes [N, 4], as x, y, width and height."""
    return coco_mask.toBbox(shapes.tolist()) if shapes.ndim == 1 else shapes


def _halves(boxes: np.ndarray, others: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Split the boxes [N, 4] across the direction in which they spread the most.

    Yields each half's rows, and which of the `others` [M, 4] touch the box around that half, bool [M].
    """
    starts, ends = boxes[:, :2], boxes[:, :2] + boxes[:, 2:]
    centres = (starts + ends) / 2
    for half in np.array_split(np.argsort(centres[:, np.ptp(centres, axis=0).argmax()]), 2):
        low, high = starts[half].min(0), ends[half].max(0)
        yield half, ((others[:, :2] <= high) & (others[:, :2] + others[:, 2:] >= low)).all(1)


def _oks(points: np.ndarray, objects: Objects, sigmas: np.ndarray) -> np.ndarray:
    """COCO's object keypoint similarity of D detections' `points` [D, P, 3] with N objects, [D, N]."""
    is_labelled = objects.keypoints[..., 2] > 0  # [N, P]
    has_labels: Any = np.any(is_labelled, axis=1, keepdims=True)
    # Without a labelled keypoint, the distance is to a box that is three times as large as the object's.
    corner, sides = objects.boxes[:, None, :2], objects.boxes[:, None, 2:]
    xy = points[:, None, :, :2]
    targets = np.where(has_labels[..., None], objects.keypoints[..., :2], xy.clip(corner - sides, corner + 2 * sides))

    errors = ((xy - targets) ** 2).sum(3) / (2 * sigmas) ** 2 / (objects.area[:, None] + np.spacing(1)) / 2
    is_counted = is_labelled | ~has_labels
    return (np.exp(-errors) * is_counted).sum(2) / is_counted.sum(1)
