"""Matches detections to the ground truth by their boxes or masks at IoU 0.5, and names each error.

True positives are COCO's. The types of error follow TIDE (Bolya et al., 2020).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from detkit.data.annotations import Annotations, Objects
from detkit.evaluation.matching import nearby_blocks
from detkit.evaluation.scoring import CocoResult, truth_mask

FOREGROUND_IOU = 0.5
BACKGROUND_IOU = 0.1
NO_OBJECT = -1


class MatchType(IntEnum):
    """What a detection turned out to be. The types after IGNORED are the false positives."""

    TRUE_POSITIVE = 0
    IGNORED = 1  # inside a crowd region, or unmatched in an image that is not labelled for its class
    WRONG_CLASS = 2  # on an object of another class
    DUPLICATE = 3  # on an object that a better detection has taken
    LOOSE_BOX = 4  # on an object of its class, with an IoU between the two thresholds
    BACKGROUND = 5


@dataclass(frozen=True)
class Outcomes:
    """A split's D detections by falling score, each matched against the ground truth."""

    truth: Annotations
    results: list[CocoResult]
    scores: np.ndarray  # [D]
    images: np.ndarray  # [D]: positions in the ground truth's images
    classes: np.ndarray  # [D]: positions in its categories
    match_types: np.ndarray  # [D]: MatchType
    objects: np.ndarray  # [D]: the object that it matched or nearly matched, or NO_OBJECT

    @classmethod
    def of(cls, truth: Annotations, results: Sequence[CocoResult], by_masks: bool = False) -> Outcomes:
        """Match `results`, which may be in any order. To be matched `by_masks`, each must have one."""
        results = sorted(results, key=lambda result: -result.score)
        image_position = {image.id: position for position, image in enumerate(truth.images)}
        class_position = {id: position for position, id in enumerate(truth.categories)}

        scores = np.array([result.score for result in results])
        images = np.array([image_position[result.image] for result in results], np.int64)
        classes = np.array([class_position[result.category] for result in results], np.int64)

        if by_masks:
            # As in scoring, an object without a mask can be neither found nor missed.
            truth = replace(truth, objects=replace(truth.objects, crowd=truth.objects.crowd | ~truth.objects.has_mask))
            shapes = _Shapes.of_masks([result.mask for result in results])
            object_shapes = _Shapes.of_masks([truth_mask(entry, image) for image, entry in truth.entries()])
        else:
            shapes = _Shapes(np.array([result.box for result in results], np.float64))
            object_shapes = _Shapes(truth.objects.boxes)

        match_types, objects = _match(truth, images, classes, shapes, object_shapes)
        is_excused = (match_types > MatchType.IGNORED) & ~_is_labelled(truth, results, images)
        match_types[is_excused] = MatchType.IGNORED
        objects[is_excused] = NO_OBJECT
        return cls(truth, results, scores, images, classes, match_types, objects)

    @property
    def class_sizes(self) -> np.ndarray:
        """The number of objects in each class, without crowd regions, [classes]."""
        objects = self.truth.objects
        return np.bincount(objects.category[~objects.crowd], minlength=len(self.truth.categories))

    @property
    def is_true_positive(self) -> np.ndarray:
        """bool [D]."""
        return self.match_types == MatchType.TRUE_POSITIVE

    @property
    def is_false_positive(self) -> np.ndarray:
        """bool [D]."""
        return self.match_types > MatchType.IGNORED

    def unmatched(self, selected: np.ndarray) -> np.ndarray:
        """The objects that none of the `selected` detections (bool [D]) points at, bool [objects].

        A crowd region is never among them.
        """
        is_unmatched = ~self.truth.objects.crowd
        has_object = self.objects != NO_OBJECT
        is_unmatched[self.objects[selected & has_object]] = False
        return is_unmatched


@dataclass(frozen=True)
class _Shapes:
    """What the IoU of N detections or objects is measured on."""

    boxes: np.ndarray  # [N, 4]: x, y, w, h
    masks: np.ndarray | None = None  # object [N]: compressed RLE

    @classmethod
    def of_masks(cls, masks: list[Any]) -> _Shapes:
        boxes = np.array([coco_mask.toBbox(mask) for mask in masks]).reshape(-1, 4)
        return cls(boxes, np.fromiter(masks, object))

    def __getitem__(self, rows: np.ndarray | slice) -> _Shapes:
        return _Shapes(self.boxes[rows], None if self.masks is None else self.masks[rows])

    def iou(self, objects: _Shapes, is_crowd: np.ndarray) -> np.ndarray:
        """[N, objects]. With a crowd region, it is the share of the detection that lies inside."""
        if self.masks is None or objects.masks is None:
            return coco_mask.iou(self.boxes, objects.boxes, is_crowd.astype(np.uint8))
        return coco_mask.iou(self.masks.tolist(), objects.masks.tolist(), is_crowd.astype(np.uint8))


def _match(
    truth: Annotations, images: np.ndarray, classes: np.ndarray, shapes: _Shapes, object_shapes: _Shapes
) -> tuple[np.ndarray, np.ndarray]:
    """The detections' `match_types` and `objects`."""
    match_types = np.full(len(images), MatchType.BACKGROUND)
    objects = np.full(len(images), NO_OBJECT)

    detections_by_image = rows_by_value(images, len(truth.images))
    objects_by_image = rows_by_value(truth.objects.image, len(truth.images))
    for rows, object_rows in zip(detections_by_image, objects_by_image, strict=True):
        if not len(rows) or not len(object_rows):
            continue
        types_in_image, columns = _match_in_image(
            shapes[rows], classes[rows], truth.objects[object_rows], object_shapes[object_rows]
        )
        match_types[rows] = types_in_image
        objects[rows] = np.where(columns == NO_OBJECT, NO_OBJECT, object_rows[columns])
    return match_types, objects


def _is_labelled(truth: Annotations, results: Sequence[CocoResult], images: np.ndarray) -> np.ndarray:
    """Whether each detection's image is labelled for its class, bool [D]."""
    pairs = zip(images.tolist(), results, strict=True)
    flags = (truth.images[image].is_labelled_for(truth.categories[result.category]) for image, result in pairs)
    return np.fromiter(flags, bool)


def rows_by_value(values: np.ndarray, count: int) -> list[np.ndarray]:
    """For each number below `count`, the positions in `values` that hold it, in their order."""
    order = np.argsort(values, kind="stable")
    ends = np.bincount(values, minlength=count).cumsum()
    return np.split(order, ends)[:count]


def _match_in_image(
    shapes: _Shapes, classes: np.ndarray, objects: Objects, object_shapes: _Shapes
) -> tuple[np.ndarray, np.ndarray]:
    """Each of one image's detections' MatchType, and its position in the image's `objects`."""
    match_types = np.full(len(classes), MatchType.BACKGROUND)
    matches = np.full(len(classes), NO_OBJECT)
    best_choices = np.full(len(classes), NO_OBJECT)
    choice_counts = np.zeros(len(classes), np.int64)

    # First, what each detection is unless it proves to be a true positive.
    for rows, columns in nearby_blocks(shapes.boxes, object_shapes.boxes):
        block_iou = shapes[rows].iou(object_shapes[columns], objects.crowd[columns])
        overlaps = _Overlaps.of(block_iou, classes[rows], objects, columns)
        for match_type, iou, least_iou in overlaps.rules():
            applies = iou.max(1) >= least_iou
            match_types[rows[applies]] = match_type
            matches[rows[applies]] = columns[iou[applies].argmax(1)]
        best_choices[rows] = columns[overlaps.same_class.argmax(1)]
        choice_counts[rows] = (overlaps.same_class >= FOREGROUND_IOU).sum(1)

    # Then COCO's greedy matching: by falling score, each detection takes its best free object.
    is_free = ~objects.crowd
    for row in np.flatnonzero(choice_counts):
        choice = best_choices[row]
        if not is_free[choice] and choice_counts[row] > 1:
            # Measured anew, since all detections' other choices could fill the memory.
            iou = shapes[row : row + 1].iou(object_shapes, objects.crowd)[0]
            choice = _best_object(iou, among=is_free & (objects.category == classes[row]))
        if choice != NO_OBJECT and is_free[choice]:
            match_types[row] = MatchType.TRUE_POSITIVE
            matches[row] = choice
            is_free[choice] = False
    return match_types, matches


class _Overlaps(NamedTuple):
    """The IoU [detections, objects] in three parts, each of which is 0 for all other pairs."""

    same_class: np.ndarray
    other_class: np.ndarray  # only for a detection that is on no object of its own class
    crowd: np.ndarray  # with the crowd regions of its class

    @classmethod
    def of(cls, iou: np.ndarray, classes: np.ndarray, objects: Objects, columns: np.ndarray) -> _Overlaps:
        is_crowd = objects.crowd[columns]
        is_same_class = classes[:, None] == objects.category[columns]

        same_class = iou * (is_same_class & ~is_crowd)
        misses_its_class = same_class.max(1, keepdims=True) < FOREGROUND_IOU
        other_class = iou * (~is_same_class & ~is_crowd & misses_its_class)
        return cls(same_class, other_class, crowd=iou * (is_same_class & is_crowd))

    def rules(self) -> list[tuple[MatchType, np.ndarray, float]]:
        """Each MatchType, with the IoU that decides it and the least that it takes. A later one wins."""
        return [
            (MatchType.LOOSE_BOX, self.same_class, BACKGROUND_IOU),
            (MatchType.DUPLICATE, self.same_class, FOREGROUND_IOU),
            (MatchType.WRONG_CLASS, self.other_class, FOREGROUND_IOU),
            (MatchType.IGNORED, self.crowd, FOREGROUND_IOU),
        ]


def _best_object(iou: np.ndarray, among: np.ndarray) -> int:
    """The best match by `iou` [objects] `among` the objects (bool [objects]), or NO_OBJECT."""
    iou = iou * among
    best = int(iou.argmax())
    return best if iou[best] >= FOREGROUND_IOU else NO_OBJECT
