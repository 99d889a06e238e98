"""How far AP would move on another split of the same size: a bootstrap over the images.

The resamples give a standard error, which Student's t makes into a 95% interval. Their own
percentiles would be too narrow for the few images that a validation split often has.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from detkit.data.grouping import rows_by_value
from detkit.evaluation.scoring import IOUS, Matches

RECALL_STEPS = 100  # COCO reads the precision at 0, 0.01, ... 1
NORMAL_QUANTILE = 1.96
# A large split gets few resamples, which t allows for. Its interval is narrow anyway.
RESAMPLES = (40, 500)
RESAMPLED_OBJECTS = 200_000  # over all resamples
VALUES_AT_A_TIME = 1 << 18


class Interval(NamedTuple):
    """A 95% interval, in points of AP."""

    low: float
    high: float


class Resampled(NamedTuple):
    """The AP of each resample of a split. Any model on the same split gets the same resamples."""

    aps: np.ndarray  # [resamples], from 0 to 100; NaN for one without objects
    images: int

    @classmethod
    def of(cls, matches: Matches, images: int) -> Resampled:
        """Draw as many images as there are, with replacement, many times."""
        count = int(np.clip(RESAMPLED_OBJECTS // max(1, len(matches.object_images)), *RESAMPLES))
        draws = np.random.default_rng(0).integers(images, size=(count, images))
        weights = np.array([np.bincount(row, minlength=images) for row in draws], np.float32)
        return cls(weighted_aps(matches, weights), images)

    def interval(self, ap: float) -> Interval | None:
        """Around the whole split's `ap`; None if there is only one image.

        It is laid out in the log-odds, so that it stays between 0 and 100. The AP of a class with few
        objects is too high on average. The resamples show by how much, and that side is widened by it.
        """
        margin = _margin(self.aps, self.images)
        if margin is None:
            return None
        if not 0 < ap < 100:
            return Interval(ap, ap)

        bias = float(np.nanmean(self.aps)) - ap
        return Interval(_moved(ap, -margin - max(bias, 0)), _moved(ap, margin - min(bias, 0)))

    def paired_interval(self, other: Resampled, difference: float) -> Interval | None:
        """Around the `difference` of this model's AP less the other's, on the same images."""
        margin = _margin(self.aps - other.aps, self.images)
        return None if margin is None else Interval(difference - margin, difference + margin)


def weighted_aps(matches: Matches, weights: np.ndarray) -> np.ndarray:
    """COCO's AP if each image counted as often as a row of `weights` [R, images] says: [R]."""
    class_count = max(matches.classes.max(initial=-1), matches.object_classes.max(initial=-1)) + 1
    best_first = np.argsort(-matches.scores, kind="stable")
    detections_by_class = rows_by_value(matches.classes[best_first], class_count)
    objects_by_class = rows_by_value(matches.object_classes, class_count)

    total = np.zeros(len(weights))
    classes_present = np.zeros(len(weights))
    for ranks, object_rows in zip(detections_by_class, objects_by_class, strict=True):
        objects = weights[:, matches.object_images[object_rows]].sum(1)
        total += _class_aps(matches, best_first[ranks], weights, objects.clip(min=1))
        classes_present += objects > 0
    return 100 * total / np.where(classes_present, classes_present, np.nan)


def _class_aps(matches: Matches, rows: np.ndarray, weights: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """One class's AP [R], from its detections' `rows` by falling score, and its `objects` [R]."""
    # Most detections are false at every IoU, and only their running count is needed.
    telling = np.flatnonzero((matches.is_matched[rows] | matches.is_ignored[rows]).any(1))
    if not len(telling):
        return np.zeros(len(weights))
    is_ignored = matches.is_ignored[rows[telling]].T  # [IoUs, T]
    is_true = matches.is_matched[rows[telling]].T & ~is_ignored
    images = matches.images[rows[: telling[-1] + 1]]

    aps = []
    step = max(1, VALUES_AT_A_TIME // max(len(images), len(IOUS) * len(telling)))
    for first in range(0, len(weights), step):
        copies = weights[first : first + step, None, images]  # [r, 1, D]
        detections = copies.cumsum(2)[..., telling]
        copies = copies[..., telling]
        if is_ignored.any():
            detections = detections - (copies * is_ignored).cumsum(2)
        aps.append(_mean_precision((copies * is_true).cumsum(2), detections, objects[first : first + step]))
    return np.concatenate(aps)


def _mean_precision(true_positives: np.ndarray, detections: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """Running counts [r, IoUs, T] and `objects` [r] -> the interpolated precision's mean [r]."""
    precision = true_positives / np.maximum(detections, 1)
    envelope = np.maximum.accumulate(precision[..., ::-1], axis=2)[..., ::-1]
    recalls_reached = np.floor(true_positives * RECALL_STEPS / objects[:, None, None]) + 1
    newly_reached = np.diff(recalls_reached, axis=2, prepend=np.float32(0))
    return (envelope * newly_reached).sum(2).mean(1) / (RECALL_STEPS + 1)


def _moved(ap: float, points: float) -> float:
    """`ap` after a step in the log-odds, which at its start is worth that many points."""
    share = ap / 100
    log_odds = math.log(share / (1 - share)) + points / 100 / (share * (1 - share))
    return 50 + 50 * math.tanh(log_odds / 2)


def _margin(values: np.ndarray, images: int) -> float | None:
    """Half of the 95% interval for what was resampled as `values`."""
    values = values[~np.isnan(values)]
    freedom = min(images, len(values)) - 1
    if freedom < 1:
        return None
    # A bootstrap's variance is too small by this factor, as a sample's is.
    error = float(values.std(ddof=1)) * math.sqrt(images / (images - 1))
    return _t_quantile(freedom) * error


def _t_quantile(freedom: int) -> float:
    """Student's t at 97.5%, by Fisher's series. It is within 1% from 3 degrees of freedom on."""
    z = NORMAL_QUANTILE
    terms = (
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
    )
    return sum(term / freedom**order for order, term in enumerate(terms))
