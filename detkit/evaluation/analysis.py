"""What the outcomes say: the best threshold, precision and recall, confusions, and what costs the most AP."""

from typing import NamedTuple

import numpy as np

from detkit.evaluation.outcomes import Fate, Outcomes

RECALLS = np.linspace(0, 1, 101)


class Counts(NamedTuple):
    """For each class or each image, above a threshold."""

    hits: np.ndarray
    false: np.ndarray
    missed: np.ndarray


def f1_curve(outcomes: Outcomes) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Each distinct score, and the precision, recall and F1 of all detections down to it."""
    counted = outcomes.fates != Fate.IGNORED
    scores, hits = outcomes.scores[counted], (outcomes.fates[counted] == Fate.HIT).cumsum()
    ends = np.flatnonzero(np.diff(scores, append=-np.inf))
    hits, kept, objects = hits[ends], ends + 1, max(1, outcomes.class_sizes.sum())
    return scores[ends], hits / kept, hits / objects, 2 * hits / (kept + objects)


def best_threshold(outcomes: Outcomes, floor: float) -> float | None:
    """Halfway between the last score that the best F1 keeps and the next, or `floor`. None if nothing was hit."""
    scores, _, _, f1 = f1_curve(outcomes)
    if not f1.any():
        return None
    best = int(f1.argmax())
    return float(scores[best] + np.r_[scores, min(floor, scores[best] - 1e-6)][best + 1]) / 2


def count_by_class(outcomes: Outcomes, threshold: float) -> Counts:
    return _count(
        outcomes, threshold, outcomes.classes, outcomes.truth.objects.category, len(outcomes.truth.categories)
    )


def count_by_image(outcomes: Outcomes, threshold: float) -> Counts:
    return _count(outcomes, threshold, outcomes.images, outcomes.truth.objects.image, len(outcomes.truth.images))


def _count(outcomes: Outcomes, threshold: float, of_detection: np.ndarray, of_object: np.ndarray, size: int) -> Counts:
    kept = outcomes.scores > threshold
    hit, false = kept & (outcomes.fates == Fate.HIT), kept & (outcomes.fates > Fate.IGNORED)
    members = of_detection[hit], of_detection[false], of_object[outcomes.unmatched(hit)]
    return Counts(*(np.bincount(own, minlength=size) for own in members))


def confusion(outcomes: Outcomes, threshold: float) -> np.ndarray:
    """[true class, detected class]; the last of each is "nothing". Every object and every detection counts once."""
    nothing, categories = len(outcomes.truth.categories), outcomes.truth.objects.category
    kept = (outcomes.scores > threshold) & (outcomes.fates != Fate.IGNORED)
    paired = kept & (outcomes.fates == Fate.HIT)
    paired |= _first_at_free_objects(outcomes, kept & (outcomes.fates == Fate.WRONG_CLASS), paired)
    table, true = np.zeros((nothing + 1, nothing + 1), np.int64), np.full(len(kept), nothing)
    true[paired] = categories[outcomes.objects[paired]]
    np.add.at(table, (true[kept], outcomes.classes[kept]), 1)
    np.add.at(table, (categories[outcomes.unmatched(paired)], nothing), 1)
    return table


def precision_curves(classes: np.ndarray, fates: np.ndarray, sizes: np.ndarray) -> dict[int, np.ndarray]:
    """For each class that has objects, COCO's interpolated precision at RECALLS."""
    curves = {}
    for label in np.flatnonzero(sizes).tolist():
        hits = (fates[(classes == label) & (fates != Fate.IGNORED)] == Fate.HIT).cumsum()
        precision = np.maximum.accumulate(np.r_[hits / np.arange(1, len(hits) + 1), 0][::-1])[::-1]
        curves[label] = precision[np.searchsorted(hits / sizes[label], RECALLS)]
    return curves


def costs(outcomes: Outcomes) -> tuple[float, dict[str, tuple[float, int]]]:
    """AP50; and for each kind of mistake, the AP50 that mending it alone would gain, and how often it occurs."""
    sizes, hit, categories = outcomes.class_sizes, outcomes.fates == Fate.HIT, outcomes.truth.objects.category

    def mean_ap(classes: np.ndarray, fates: np.ndarray, sizes: np.ndarray) -> float:
        return 100 * float(np.mean(list(precision_curves(classes, fates, sizes).values()) or 0))

    base, gains = mean_ap(outcomes.classes, outcomes.fates, sizes), {}
    is_near_miss = np.isin(outcomes.fates, (Fate.WRONG_CLASS, Fate.LOOSE_BOX))
    for fate in (Fate.WRONG_CLASS, Fate.LOOSE_BOX, Fate.DUPLICATE, Fate.BACKGROUND):
        own, classes = outcomes.fates == fate, outcomes.classes.copy()
        mended = _first_at_free_objects(outcomes, own & is_near_miss, hit)
        classes[mended] = categories[outcomes.objects[mended]]
        fates = np.select([mended, own], [Fate.HIT, Fate.IGNORED], outcomes.fates)
        gains[fate.name.lower().replace("_", " ")] = mean_ap(classes, fates, sizes) - base, int(own.sum())
    missed = outcomes.unmatched(hit | is_near_miss)
    found = sizes - np.bincount(categories[missed], minlength=len(sizes))
    # A class that was missed altogether stays in the mean, at 0.
    gains["missed"] = mean_ap(outcomes.classes, outcomes.fates, np.maximum(found, sizes > 0)) - base, int(missed.sum())
    return base, gains


def _first_at_free_objects(outcomes: Outcomes, candidates: np.ndarray, taken: np.ndarray) -> np.ndarray:
    """Of the `candidates`, the best one at each object that none of the detections `taken` points at."""
    rows = np.flatnonzero(candidates)
    rows = rows[outcomes.unmatched(taken)[outcomes.objects[rows]]]
    first = np.zeros(len(candidates), bool)
    first[rows[np.unique(outcomes.objects[rows], return_index=True)[1]]] = True
    return first
