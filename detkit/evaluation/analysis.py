"""Error analysis: the best threshold, precision and recall, confusions, and what costs AP."""

import math
from typing import Literal, NamedTuple

import numpy as np

from detkit.data.grouping import rows_by_value
from detkit.evaluation.outcomes import MatchType, Outcomes
from detkit.evaluation.scoring import precision_at_recalls
from detkit.structures.threshold import FALLBACK_THRESHOLD

FEW_OBJECTS = 100
FALLBACK_WEIGHT = 2  # FALLBACK_THRESHOLD counts as much as this many objects
FEWEST_KEPT = 0.85  # detections for each object
GOOD_AP50 = 0.25

# A detection of these types is on an object, and would be a true positive if it were corrected.
NEAR_MISSES = (MatchType.WRONG_CLASS, MatchType.LOOSE_BOX)
ERROR_NAMES = {
    MatchType.WRONG_CLASS: "wrong class",
    MatchType.LOOSE_BOX: "loose box",
    MatchType.DUPLICATE: "duplicate",
    MatchType.BACKGROUND: "background",
}


class F1Curve(NamedTuple):
    """For each distinct score, from high to low: the metrics of all detections down to it."""

    scores: np.ndarray
    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray


class Counts(NamedTuple):
    """The right and wrong answers above a threshold, for each class or for each image."""

    true_positives: np.ndarray
    false_positives: np.ndarray
    false_negatives: np.ndarray


class Confusions(NamedTuple):
    """The entries of a confusion matrix, one by one. The label after the last class is the background."""

    true: np.ndarray
    detected: np.ndarray


class ErrorCost(NamedTuple):
    """What one type of error costs."""

    gain: float  # in AP50, if only this type were corrected
    occurrences: int


def f1_curve(outcomes: Outcomes) -> F1Curve:
    """Precision, recall and F1 over all classes, at every threshold that changes them."""
    is_counted = outcomes.match_types != MatchType.IGNORED
    scores = outcomes.scores[is_counted]
    last_of_each_score = np.flatnonzero(np.diff(scores, append=-np.inf))

    true_positives = outcomes.is_true_positive[is_counted].cumsum()[last_of_each_score]
    detections = last_of_each_score + 1
    objects = max(1, outcomes.class_sizes.sum())
    return F1Curve(
        scores=scores[last_of_each_score],
        precision=true_positives / detections,
        recall=true_positives / objects,
        f1=2 * true_positives / (detections + objects),
    )


def best_threshold(outcomes: Outcomes, floor: float) -> float | None:
    """The score threshold with the best F1, or None if there is no true positive.

    It is halfway between the last score that it keeps and the next, or `floor` if it keeps all.
    """
    curve = f1_curve(outcomes)
    if not curve.f1.any():
        return None

    best = int(curve.f1.argmax())
    last_kept = curve.scores[best]
    keeps_all = best == len(curve.scores) - 1
    first_dropped = min(floor, last_kept - 1e-6) if keeps_all else curve.scores[best + 1]
    return float(last_kept + first_dropped) / 2


def choose_threshold(outcomes: Outcomes, floor: float) -> float | None:
    """The `best_threshold`, or among few objects one that keeps about as many detections as there are objects.

    There the F1's peak is mostly chance, and the count gives a better F1 on new images. It is drawn
    towards FALLBACK_THRESHOLD, and taken only if its F1 is within the noise of the best.
    """
    best = best_threshold(outcomes, floor)
    objects = int(outcomes.class_sizes.sum())
    if best is None or objects >= FEW_OBJECTS:
        return best

    scores = outcomes.scores[outcomes.match_types != MatchType.IGNORED]
    padded = np.r_[scores, np.full(objects, min(floor, best))]
    by_count = padded[objects - 1 : objects + 1].mean()
    threshold = float(np.average([by_count, FALLBACK_THRESHOLD], weights=[objects, FALLBACK_WEIGHT]))
    # A model that has had little training has all its scores close together, and far under the fallback.
    fewest = math.ceil(FEWEST_KEPT * objects)
    threshold = min(threshold, float(padded[fewest - 1] - 1e-6))

    curve = f1_curve(outcomes)
    f1 = np.r_[0, curve.f1][(curve.scores > threshold).sum()]
    return threshold if f1 > curve.f1.max() * (1 - objects**-0.5) else best


def hidden_classes(outcomes: Outcomes, threshold: float) -> dict[str, float]:
    """The classes that the model finds well, but only under `threshold`, each with its best right score."""
    names = list(outcomes.truth.categories.values())
    best_scores = np.zeros(len(names))
    is_true = outcomes.is_true_positive
    np.maximum.at(best_scores, outcomes.classes[is_true], outcomes.scores[is_true])
    return {
        names[label]: float(best_scores[label])
        for label, curve in precision_curves(outcomes.classes, outcomes.match_types, outcomes.class_sizes).items()
        if best_scores[label] <= threshold and curve.mean() >= GOOD_AP50
    }


def count_by(outcomes: Outcomes, group: Literal["class", "image"], threshold: float) -> Counts:
    """Count the detections above `threshold`, and the objects that they miss. Each is [classes] or [images]."""
    truth = outcomes.truth
    if group == "class":
        detection_bins, object_bins, bins = outcomes.classes, truth.objects.category, len(truth.categories)
    else:
        detection_bins, object_bins, bins = outcomes.images, truth.objects.image, len(truth.images)

    is_kept = outcomes.scores > threshold
    is_true = is_kept & outcomes.is_true_positive
    is_false = is_kept & outcomes.is_false_positive
    is_missed = outcomes.unmatched(is_true)
    return Counts(
        true_positives=np.bincount(detection_bins[is_true], minlength=bins),
        false_positives=np.bincount(detection_bins[is_false], minlength=bins),
        false_negatives=np.bincount(object_bins[is_missed], minlength=bins),
    )


def confusions(outcomes: Outcomes, threshold: float) -> Confusions:
    """What was taken for what above `threshold`. Every object and every detection counts once.

    It is no matrix, since that would grow with the square of the number of classes.
    """
    background = len(outcomes.truth.categories)
    object_classes = outcomes.truth.objects.category

    is_kept = (outcomes.scores > threshold) & (outcomes.match_types != MatchType.IGNORED)
    is_true = is_kept & outcomes.is_true_positive
    is_wrong_class = is_kept & (outcomes.match_types == MatchType.WRONG_CLASS)
    is_paired = is_true | _best_at_free_objects(outcomes, is_wrong_class, taken_by=is_true)

    true_classes = np.full(len(is_kept), background)
    true_classes[is_paired] = object_classes[outcomes.objects[is_paired]]
    missed_classes = object_classes[outcomes.unmatched(is_paired)]

    return Confusions(
        true=np.concatenate([true_classes[is_kept], missed_classes]),
        detected=np.concatenate([outcomes.classes[is_kept], np.full(len(missed_classes), background)]),
    )


def precision_curves(classes: np.ndarray, match_types: np.ndarray, class_sizes: np.ndarray) -> dict[int, np.ndarray]:
    """COCO's interpolated precision at RECALLS, for each class that has objects.

    `classes` and `match_types` are [D], by falling score, as in `Outcomes`.
    """
    rows_by_class = rows_by_value(classes, len(class_sizes))
    curves = {}
    for label in np.flatnonzero(class_sizes).tolist():
        types = match_types[None, rows_by_class[label]]
        is_true, is_counted = types == MatchType.TRUE_POSITIVE, types != MatchType.IGNORED
        curves[label] = precision_at_recalls(is_true, is_counted, class_sizes[label])[0]
    return curves


def costs(outcomes: Outcomes) -> tuple[float, dict[str, ErrorCost]]:
    """The box AP50, and by the name of each type of error, what it costs."""
    ap50 = _ap50(outcomes.classes, outcomes.match_types, outcomes.class_sizes)

    by_name = {}
    for error, name in ERROR_NAMES.items():
        occurrences = int((outcomes.match_types == error).sum())
        by_name[name] = ErrorCost(_ap50_without_error(outcomes, error) - ap50, occurrences)

    is_on_an_object = outcomes.is_true_positive | np.isin(outcomes.match_types, NEAR_MISSES)
    is_missed = outcomes.unmatched(is_on_an_object)
    gain = _ap50_without_objects(outcomes, is_missed) - ap50
    by_name["missed"] = ErrorCost(gain, int(is_missed.sum()))
    return ap50, by_name


def _ap50(classes: np.ndarray, match_types: np.ndarray, class_sizes: np.ndarray) -> float:
    curves = list(precision_curves(classes, match_types, class_sizes).values())
    return 100 * float(np.mean(curves)) if curves else 0.0


def _ap50_without_error(outcomes: Outcomes, error: MatchType) -> float:
    """The best near miss at each free object becomes a true positive. The others are ignored."""
    has_error = outcomes.match_types == error
    classes = outcomes.classes.copy()
    match_types = outcomes.match_types.copy()
    match_types[has_error] = MatchType.IGNORED

    if error in NEAR_MISSES:
        corrected = _best_at_free_objects(outcomes, has_error, taken_by=outcomes.is_true_positive)
        classes[corrected] = outcomes.truth.objects.category[outcomes.objects[corrected]]
        match_types[corrected] = MatchType.TRUE_POSITIVE
    return _ap50(classes, match_types, outcomes.class_sizes)


def _ap50_without_objects(outcomes: Outcomes, is_removed: np.ndarray) -> float:
    sizes = outcomes.class_sizes
    removed = np.bincount(outcomes.truth.objects.category[is_removed], minlength=len(sizes))
    # A class that loses all its objects keeps one, so that it stays in the mean, at 0.
    remaining = np.maximum(sizes - removed, sizes > 0)
    return _ap50(outcomes.classes, outcomes.match_types, remaining)


def _best_at_free_objects(outcomes: Outcomes, candidates: np.ndarray, taken_by: np.ndarray) -> np.ndarray:
    """The best of the `candidates` at each object that no detection in `taken_by` points at.

    Both, and the result, are bool [D].
    """
    is_free = outcomes.unmatched(taken_by)
    rows = np.flatnonzero(candidates)
    rows = rows[is_free[outcomes.objects[rows]]]

    # The rows are by falling score, so an object's first is its best.
    _, first_at_each_object = np.unique(outcomes.objects[rows], return_index=True)
    is_best = np.zeros(len(candidates), bool)
    is_best[rows[first_at_each_object]] = True
    return is_best
