"""What became of each detection and each object, by their boxes at IoU 0.5.

Hits are COCO's. The kinds of mistake follow TIDE (Bolya et al., 2020).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from pycocotools import mask as codec

from detkit.data.annotations import Annotations
from detkit.evaluation.scoring import Result

HIT_IOU, NEAR_IOU = 0.5, 0.1


class Fate(IntEnum):
    HIT = 0
    IGNORED = 1  # inside a crowd region
    WRONG_CLASS = 2
    DUPLICATE = 3
    LOOSE_BOX = 4
    BACKGROUND = 5


@dataclass(frozen=True)
class Outcomes:
    """The D detections by falling score. Classes are positions in the truth's categories."""

    truth: Annotations
    results: list[Result]
    scores: np.ndarray  # [D]
    images: np.ndarray  # [D]: positions in the truth's images
    classes: np.ndarray  # [D]
    fates: np.ndarray  # [D]
    objects: np.ndarray  # [D]: the object that it hit or nearly hit, or -1

    @classmethod
    def of(cls, truth: Annotations, results: Sequence[Result]) -> Outcomes:
        results = sorted(results, key=lambda result: -result.score)
        image_position = {image.id: position for position, image in enumerate(truth.images)}
        class_position = {id: position for position, id in enumerate(truth.categories)}
        images = np.array([image_position[result.image] for result in results], np.int64)
        classes = np.array([class_position[result.category] for result in results], np.int64)
        boxes = np.array([result.box for result in results], np.float64)
        fates, objects = np.full(len(results), Fate.BACKGROUND), np.full(len(results), -1)
        count = len(truth.images)
        for rows, own in zip(_by_image(images, count), _by_image(truth.objects.image, count), strict=True):
            if len(rows) and len(own):
                crowd = truth.objects.crowd[own]
                iou = codec.iou(boxes[rows], truth.objects.boxes[own], crowd.astype(np.uint8))
                fates[rows], nearest = _judge(iou, classes[rows, None] == truth.objects.category[own], crowd)
                objects[rows] = np.where(nearest >= 0, own[nearest], -1)
        return cls(truth, results, np.array([result.score for result in results]), images, classes, fates, objects)

    @property
    def class_sizes(self) -> np.ndarray:
        """The objects of each class, without crowd regions."""
        objects = self.truth.objects
        return np.bincount(objects.category[~objects.crowd], minlength=len(self.truth.categories))

    def unmatched(self, rows: np.ndarray) -> np.ndarray:
        """Which objects none of the detections `rows` points at, bool [objects]."""
        left = ~self.truth.objects.crowd
        left[self.objects[rows & (self.objects >= 0)]] = False
        return left


def _by_image(images: np.ndarray, count: int) -> list[np.ndarray]:
    return np.split(np.argsort(images, kind="stable"), np.bincount(images, minlength=count).cumsum()[:-1])


def _judge(iou: np.ndarray, same_class: np.ndarray, crowd: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """From [detections, objects] of one image: each detection's fate, and the object that it concerns."""
    own, other = iou * (same_class & ~crowd), iou * (~same_class & ~crowd)
    fates, nearest = np.full(len(iou), Fate.BACKGROUND), np.full(len(iou), -1)
    for fate, overlap, least in (  # the later ones win
        (Fate.LOOSE_BOX, own, NEAR_IOU),
        (Fate.DUPLICATE, own, HIT_IOU),
        (Fate.WRONG_CLASS, other * (own.max(1, keepdims=True) < HIT_IOU), HIT_IOU),
        (Fate.IGNORED, iou * (same_class & crowd), HIT_IOU),
    ):
        rows = overlap.max(1) >= least
        fates[rows], nearest[rows] = fate, overlap.argmax(1)[rows]
    for row in np.flatnonzero(own.max(1) >= HIT_IOU):
        if own[row, best := own[row].argmax()] >= HIT_IOU:
            fates[row], nearest[row], own[:, best] = Fate.HIT, best, 0
    return fates, nearest
