"""Finds the labels that are probably wrong, by comparing them with a trained model's detections.

Labels and detections are paired one to one. Each label, and each detection without one, gets a score
from 0 to 1. It only ranks them, and is no probability.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from detkit.config.schema import Config
from detkit.data.annotations import Annotations
from detkit.data.transforms.geometry import SideSwap
from detkit.evaluation.matching import CocoResult
from detkit.inference.predictions import Prediction
from detkit.inference.tta import TTASettings, View
from detkit.structures.category import Category

LOWEST_SCORE = 0.05
SCALES = (1.0, 0.8, 1.25)

UNPAIRED = -1
LEAST_IOU = 0.15  # of a label with a detection of its own object
NEIGHBOUR_IOU = 1 / 3  # under it, boxes whose masks hardly touch are those of two objects
SAME_PLACE_IOU = 0.5
LEAST_SUSPICION = 0.1  # to be listed
LIKELY = 0.5  # to be counted in a summary
FEWEST_FOR_A_CLASS = 20  # pairs; a rarer class is compared with the fit of all classes
LEAST_SPREAD = 0.05  # of IoU. However exact the other labels are, nobody redraws one for less
EDGE_NOISE = 1.0  # pixels, by which any two outlines of an object differ
# A model overlooks small and hidden objects much more often than a person labels nothing.
NO_OBJECT_SUSPICION = 0.3


def audit_views(config: Config, classes: Sequence[Category]) -> TTASettings:
    """The views to detect in, unless the config has its own.

    A model may have learnt a wrong label by heart, but seldom at every scale and in the mirror too.
    """
    stated = TTASettings.of(config, classes)
    if stated:
        return stated
    views = tuple(View(scale, is_flipped=scale != 1 and config.augment.flip > 0) for scale in SCALES)
    names = [category.name for category in classes]
    return TTASettings(views, SideSwap(config.augment, names, config.model.keypoint_names))


@dataclass(frozen=True)
class Evidence:
    """An image's L labels, without crowd regions, and its D detections. A class is a name."""

    image: int  # its position in the split
    rows: np.ndarray  # [L]: positions in the split's objects
    names: np.ndarray  # str [L]
    sides: np.ndarray  # [L]: the shorter side of each label's box
    detections: list[CocoResult]  # by falling score, with the class's name as the category
    confidences: np.ndarray  # [D]: the scores, stretched so that the model's threshold is 0.5
    may_be_unlabelled: np.ndarray  # bool [D]: in a crowd region, or of a class that the image is not labelled for
    box_iou: np.ndarray  # [L, D]
    mask_iou: np.ndarray  # [L, D]; NaN where either has no mask
    label_iou: np.ndarray  # [L, L]: of the masks, or else of the boxes
    detection_overlap: np.ndarray  # [D, D]: the share of a row's mask, or else box, that lies in a column's

    @classmethod
    def of(cls, truth: Annotations, image: int, rows: np.ndarray, found: Prediction, threshold: float) -> Evidence:
        """`rows` are the positions of the image's objects, with its crowd regions."""
        entry = truth.images[image]
        objects = truth.objects
        crowds = rows[objects.crowd[rows]]
        rows = rows[~objects.crowd[rows]]
        detections = [
            CocoResult(entry.id, name, row["score"], row["bbox"], row.get("segmentation"))
            for name, row in zip(found.names, found.coco_rows(), strict=True)
        ]

        label_boxes = objects.boxes[rows]
        boxes = np.array([one.box for one in detections]).reshape(-1, 4)
        label_masks = [mask and mask.encode(found.size) for mask in map(truth.masks.__getitem__, objects.mask[rows])]
        masks = [one.mask for one in detections]

        is_in_crowd = (_box_iou(boxes, objects.boxes[crowds], as_shares=True) > 0.5).any(1)
        is_labelled_for = np.array([entry.is_labelled_for(name) for name in found.names], bool)
        return cls(
            image,
            rows,
            names=np.array(list(truth.categories.values()))[objects.category[rows]],
            sides=label_boxes[:, 2:].min(1),
            detections=detections,
            confidences=np.interp(found.scores, [0, threshold, 1], [0, 0.5, 1]),
            may_be_unlabelled=is_in_crowd | ~is_labelled_for,
            box_iou=_box_iou(label_boxes, boxes),
            mask_iou=_mask_iou(label_masks, masks),
            label_iou=_among_themselves(label_boxes, label_masks),
            detection_overlap=_among_themselves(boxes, masks, as_shares=True),
        )

    @property
    def is_same_class(self) -> np.ndarray:
        """bool [L, D]."""
        return self.names[:, None] == np.array([one.category for one in self.detections], str)


def _among_themselves(boxes: np.ndarray, masks: Sequence[object], as_shares: bool = False) -> np.ndarray:
    """[N, N], by the masks where there are any: the boxes of crowded objects overlap, though the objects do not."""
    by_masks = _mask_iou(masks, masks, as_shares)
    return np.where(np.isnan(by_masks), _box_iou(boxes, boxes, as_shares), by_masks)


def _box_iou(boxes: np.ndarray, others: np.ndarray, as_shares: bool = False) -> np.ndarray:
    """Both are x, y, w, h: [N, 4] and [M, 4] -> [N, M]. `as_shares` divides by the first's area alone."""
    if not len(boxes) or not len(others):
        return np.zeros((len(boxes), len(others)))
    return coco_mask.iou(boxes, others, [int(as_shares)] * len(others))


def _mask_iou(masks: Sequence[object], others: Sequence[object], as_shares: bool = False) -> np.ndarray:
    """Compressed RLEs or None: N and M -> [N, M], with NaN for None."""
    iou = np.full((len(masks), len(others)), np.nan)
    rows = [row for row, mask in enumerate(masks) if mask]
    columns = [column for column, mask in enumerate(others) if mask]
    if rows and columns:
        measured = coco_mask.iou(
            [masks[row] for row in rows], [others[at] for at in columns], [int(as_shares)] * len(columns)
        )
        iou[np.ix_(rows, columns)] = measured
    return iou


class Kind(StrEnum):
    """What is wrong."""

    MISSING = "missing"
    WRONG_CLASS = "wrong_class"
    LOOSE_BOX = "loose_box"
    LOOSE_MASK = "loose_mask"
    DUPLICATE = "duplicate"
    NO_OBJECT = "no_object"


class Suspect(NamedTuple):
    """A label that is probably wrong, or a detection that probably lacks one."""

    score: float
    kind: Kind
    image: int  # its position in the split
    row: int | None  # the label's position in the split's objects
    detection: CocoResult | None  # what the model sees there
    twin: int | None = None  # for a duplicate, the position of the object's other label


class _Fit(NamedTuple):
    """How well labels usually overlap their detections."""

    median: float
    spread: float

    @classmethod
    def of(cls, ious: Sequence[float]) -> _Fit:
        """By the median and its absolute deviation, which the bad labels among `ious` hardly move."""
        median = float(np.median(ious))
        return cls(median, max(LEAST_SPREAD, 1.5 * float(np.median(np.abs(np.subtract(ious, median))))))

    def looseness(self, iou: float, side: float) -> float:
        """From 0 to 1: a half for an IoU that is three spreads under the median. A small object may stray more."""
        spreads = max(0, self.median - iou) / math.hypot(self.spread, EDGE_NOISE / max(side, 1))
        return spreads**3 / (spreads**3 + 3**3)


Fits = dict[tuple[Kind, str], _Fit]  # by the kind of looseness and the class


def find_suspects(images: Sequence[Evidence], known_classes: Collection[str]) -> list[Suspect]:
    """The suspects of all images, the most suspect first. A label is listed once, for its likeliest fault.

    A label of a class that the model does not know can only be a duplicate.
    """
    pairings = [_pair(evidence) for evidence in images]
    fits = _usual_fits(images, pairings)

    suspects = []
    for evidence, partners in zip(images, pairings, strict=True):
        for label, name in enumerate(evidence.names):
            faults = [_as_duplicate(evidence, partners, label)]
            if name in known_classes:
                faults += [_as_wrong_class(evidence, partners, label), *_as_loose(evidence, partners, label, fits)]
            suspects.append(max(faults, key=lambda fault: fault.score))
        suspects += _missing_labels(evidence, partners)
    return sorted((one for one in suspects if one.score >= LEAST_SUSPICION), key=lambda one: -one.score)


def _pair(evidence: Evidence) -> np.ndarray:
    """Each label's detection [L], or UNPAIRED. Sure and close pairs come first, and then those of one class."""
    iou = evidence.box_iou
    worth = iou**2 * np.sqrt(evidence.confidences) * np.where(evidence.is_same_class, 1, 0.5)
    # Or a hidden object's label would take the detection of its neighbour, whose own label is missing.
    are_neighbours = (iou < NEIGHBOUR_IOU) & (evidence.mask_iou < 0.05)
    labels, detections = np.nonzero((iou >= LEAST_IOU) & ~are_neighbours)

    partners = np.full(len(evidence.rows), UNPAIRED)
    is_free = np.ones(len(evidence.detections), bool)
    for pair in np.argsort(-worth[labels, detections], kind="stable"):
        label, detection = labels[pair], detections[pair]
        if partners[label] == UNPAIRED and is_free[detection]:
            partners[label] = detection
            is_free &= ~_of_same_object(evidence, detection)
    return partners


def _of_same_object(evidence: Evidence, detection: int) -> np.ndarray:
    """The detections that have nearly the shape of this one, such as its second-best class: bool [D]."""
    overlap = evidence.detection_overlap
    return np.minimum(overlap[detection], overlap[:, detection]) > 0.8


def _usual_fits(images: Sequence[Evidence], pairings: Sequence[np.ndarray]) -> Fits:
    """People draw some classes more tightly than others, and each dataset differently."""
    ious: dict[Kind, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for evidence, partners in zip(images, pairings, strict=True):
        for label in np.flatnonzero(partners != UNPAIRED).tolist():
            for kind, iou in _ious(evidence, label, partners[label]):
                ious[kind][evidence.names[label]].append(iou)

    fits = {}
    for kind, by_class in ious.items():
        overall = _Fit.of([iou for own in by_class.values() for iou in own])
        for name, own in by_class.items():
            fits[kind, name] = _Fit.of(own) if len(own) >= FEWEST_FOR_A_CLASS else overall
    return fits


def _ious(evidence: Evidence, label: int, detection: int) -> Iterator[tuple[Kind, float]]:
    yield Kind.LOOSE_BOX, evidence.box_iou[label, detection]
    if not np.isnan(evidence.mask_iou[label, detection]):
        yield Kind.LOOSE_MASK, evidence.mask_iou[label, detection]


def _suspect(evidence: Evidence, label: int | None, detection: int, kind: Kind, score: float) -> Suspect:
    row = None if label is None else int(evidence.rows[label])
    seen = None if detection == UNPAIRED else evidence.detections[detection]
    return Suspect(float(score), kind, evidence.image, row, seen)


def _support(evidence: Evidence, partners: np.ndarray, label: int) -> float:
    """From 0 to 1: how clearly the model sees an object of this label's own."""
    detection = partners[label]
    return 0 if detection == UNPAIRED else evidence.confidences[detection] * evidence.box_iou[label, detection]


def _as_duplicate(evidence: Evidence, partners: np.ndarray, label: int) -> Suspect:
    """It lies on a label that has more support, and the model sees no second object for it."""
    support = _support(evidence, partners, label)
    twins = [
        other
        for other in np.flatnonzero(evidence.label_iou[label] > SAME_PLACE_IOU).tolist()
        if (_support(evidence, partners, other), -other) > (support, -label)
    ]
    if not twins:
        return _suspect(evidence, label, UNPAIRED, Kind.DUPLICATE, 0)

    twin = max(twins, key=lambda other: evidence.label_iou[label, other])
    likeness = np.interp(evidence.label_iou[label, twin], [SAME_PLACE_IOU, 0.7, 1], [0.5, 0.95, 1])
    suspect = _suspect(evidence, label, partners[twin], Kind.DUPLICATE, likeness * (1 - support / 2))
    return suspect._replace(twin=int(evidence.rows[twin]))


def _as_wrong_class(evidence: Evidence, partners: np.ndarray, label: int) -> Suspect:
    """In its place, the model gives another class a large share of its confidence."""
    detection = partners[label]
    if detection == UNPAIRED or evidence.box_iou[label, detection] < SAME_PLACE_IOU:
        return _suspect(evidence, label, UNPAIRED, Kind.WRONG_CLASS, 0)

    confidences = evidence.confidences * _of_same_object(evidence, detection)
    is_same_class = evidence.is_same_class[label]
    own = (confidences * is_same_class).max()
    rival = int((confidences * ~is_same_class).argmax())
    other = confidences[rival] * ~is_same_class[rival]
    return _suspect(evidence, label, rival, Kind.WRONG_CLASS, other / max(own + other, 1e-9) * _sureness(other))


def _as_loose(evidence: Evidence, partners: np.ndarray, label: int, fits: Fits) -> Iterator[Suspect]:
    """It fits its detection much worse than labels usually do, or it has none."""
    detection = partners[label]
    if detection == UNPAIRED:
        yield _suspect(evidence, label, UNPAIRED, Kind.NO_OBJECT, NO_OBJECT_SUSPICION)
        return
    for kind, iou in _ious(evidence, label, detection):
        looseness = fits[kind, evidence.names[label]].looseness(iou, evidence.sides[label])
        yield _suspect(evidence, label, detection, kind, looseness * _sureness(evidence.confidences[detection]))


def _sureness(confidence: float) -> float:
    """Whether there is an object. A label says so too, so a detection at the threshold is enough."""
    return float(np.interp(confidence, [0, 0.5, 1], [0, 0.9, 1]))


def _missing_labels(evidence: Evidence, partners: np.ndarray) -> Iterator[Suspect]:
    """A detection without a label counts less, the more it is a part of a better one, or the sum of some."""
    explained = partners[partners != UNPAIRED].tolist()
    overlap = evidence.detection_overlap
    for detection in np.flatnonzero(~evidence.may_be_unlabelled).tolist():
        if detection in explained:
            continue
        shared = np.maximum(overlap[detection, explained], overlap[explained, detection]).max(initial=0)
        novelty = np.interp(shared, [0.4, 1], [1, 0.3])
        if not _of_same_object(evidence, detection)[explained].any():
            yield _suspect(evidence, None, detection, Kind.MISSING, evidence.confidences[detection] * novelty)
            explained.append(detection)
