"""Matches detections to the ground truth by their boxes or masks at IoU 0.5, and names each error.

True positives are COCO's. The types of error follow TIDE (Bolya et al., 2020).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from detkit.data.annotations import Annotations
from detkit.evaluation import matching
from detkit.evaluation.matching import NO_OBJECT, CocoResult

FOREGROUND_IOU = 0.5
BACKGROUND_IOU = 0.1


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
        results = matching.ranked(results)
        truth = matching.maskless_as_crowds(truth) if by_masks else truth
        classes = matching.class_positions(truth, results)
        crowd = truth.objects.crowd

        pairs = matching.overlapping_pairs(truth, results, "segm" if by_masks else "bbox", BACKGROUND_IOU)
        is_own_class = classes[pairs.detections] == truth.objects.category[pairs.objects]
        is_crowd, is_on = crowd[pairs.objects], pairs.iou >= FOREGROUND_IOU

        # What each detection is unless it is a true positive. A later rule wins, and so does a later pair.
        match_types = np.full(len(results), MatchType.BACKGROUND)
        objects = np.full(len(results), NO_OBJECT)
        for match_type, applies in (
            (MatchType.LOOSE_BOX, is_own_class & ~is_crowd),
            (MatchType.WRONG_CLASS, is_on & ~is_own_class & ~is_crowd),
            (MatchType.DUPLICATE, is_on & is_own_class & ~is_crowd),
            (MatchType.IGNORED, is_on & is_own_class & is_crowd),
        ):
            match_types[pairs.detections[applies]] = match_type
            objects[pairs.detections[applies]] = pairs.objects[applies]

        is_excused = (match_types > MatchType.IGNORED) & ~matching.is_labelled_for(truth, results)
        match_types[is_excused] = MatchType.IGNORED
        objects[is_excused] = NO_OBJECT

        candidates = pairs.where(is_on & is_own_class & ~is_crowd)
        taken = matching.match(candidates, len(results), np.array([FOREGROUND_IOU]), crowd, crowd[None])[0, 0]
        is_true = taken != NO_OBJECT
        match_types[is_true] = MatchType.TRUE_POSITIVE
        objects[is_true] = taken[is_true]

        scores = np.array([result.score for result in results])
        return cls(truth, results, scores, matching.image_positions(truth, results), classes, match_types, objects)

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
