"""A model's errors in its users' terms, at one score threshold: how far the counts and the sizes are off."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from detkit.evaluation import matching
from detkit.evaluation.metrics import Kind
from detkit.evaluation.outcomes import MatchType, Outcomes
from detkit.structures.measurements import equivalent_diameter

IOUS = np.array([0.5, 0.75])


@dataclass(frozen=True)
class CountErrors:
    """What was found beside what is true, for each of I images, and for each of the M objects that were found."""

    threshold: float
    threshold_images: int | None  # that it was chosen on, if that is known
    kind: Kind  # the shapes that are matched and measured
    counts: np.ndarray  # int [I, 2]: true and found
    diameters: np.ndarray  # [M, 2]: true and found, of the circle of equal area
    matches: np.ndarray  # int [I, IOUS, 3]: true positives, false positives and false negatives

    @classmethod
    def of(cls, outcomes: Outcomes, kind: Kind, threshold: float, threshold_images: int | None) -> "CountErrors":
        truth, images = outcomes.truth, len(outcomes.truth.images)
        is_kept = (outcomes.scores > threshold) & (outcomes.match_types != MatchType.IGNORED)
        true = np.bincount(truth.objects.image[~truth.objects.crowd], minlength=images)
        counts = np.column_stack([true, np.bincount(outcomes.images[is_kept], minlength=images)])

        results = [outcomes.results[row] for row in np.flatnonzero(is_kept)]
        objects = (truth if kind == "bbox" else matching.maskless_as_crowds(truth)).objects
        pairs = matching.overlapping_pairs(truth, results, kind, IOUS[0])
        pairs = pairs.where(outcomes.classes[is_kept][pairs.detections] == objects.category[pairs.objects])
        taken = matching.match(pairs, len(results), IOUS, objects.crowd, objects.crowd[None])[0]  # [IOUS, D]
        is_true = np.append(~objects.crowd, False)[taken]

        def by_image(flags: np.ndarray) -> np.ndarray:
            return np.column_stack([np.bincount(outcomes.images[is_kept][row], minlength=images) for row in flags])

        hits = by_image(is_true)
        misses = np.bincount(objects.image[~objects.crowd], minlength=images)[:, None] - hits
        matches = np.stack([hits, by_image(taken == matching.NO_OBJECT), misses], axis=2)

        areas = []
        for row in np.flatnonzero(is_true[0]).tolist():
            result, own = results[row], taken[0, row]
            mask, size = truth.masks[objects.mask[own]], truth.images[objects.image[own]].size
            if kind != "bbox" and mask and size:  # not the file's `area`, which some tools take from the box
                areas.append(coco_mask.area([mask.encode(size), result.mask]))
            else:
                areas.append([objects.boxes[own, 2:].prod(), result.box[2] * result.box[3]])
        diameters = np.array([equivalent_diameter(area) for pair in areas for area in pair]).reshape(-1, 2)
        return cls(threshold, threshold_images, kind, counts, diameters, matches)

    def summary(self) -> dict[str, Any]:
        """The metrics' `counts`, as docs/measuring.md lists them."""
        true, found = self.counts.T
        size_errors = 100 * (self.diameters[:, 1] / self.diameters[:, 0] - 1)
        totals = self.matches.sum(2)
        is_scored = totals[:, 0] > 0
        jaccard = self.matches[is_scored, :, 0] / totals[is_scored]
        hits, false, missed = self.matches[:, 0].sum(0).tolist()
        return {
            "error": float(abs(found - true).mean()),
            "bias": float((found - true).mean()),
            "objects_per_image": float(true.mean()),
            "size_error": _mean(abs(size_errors)),
            "size_bias": _mean(size_errors),
            "jaccard50": _mean(jaccard[:, 0]),
            "jaccard75": _mean(jaccard[:, 1]),
            "f1": 200 * hits / max(2 * hits + false + missed, 1),
            "threshold": self.threshold,
            "threshold_images": self.threshold_images,
        }


def _mean(values: np.ndarray) -> float | None:
    return float(values.mean()) if len(values) else None
