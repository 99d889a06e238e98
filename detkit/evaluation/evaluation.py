"""The result of scoring a split."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from detkit.config.model import ModelConfig
from detkit.data.annotations import Annotations
from detkit.errors import abridge
from detkit.evaluation.analysis import choose_threshold, hidden_classes
from detkit.evaluation.bootstrap import Resampled
from detkit.evaluation.counts import CountErrors
from detkit.evaluation.matching import CocoResult
from detkit.evaluation.metrics import COUNTS, INTERVAL_KEYS, Kind, Metrics, by_kind, coco_figures
from detkit.evaluation.outcomes import Outcomes
from detkit.evaluation.scoring import exceeds_cap, score
from detkit.structures.threshold import FALLBACK_THRESHOLD

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    """A model's COCO metrics on one split, and what else was learned on the way.

    A run that has no validation split has no `metrics`, `losses` or `outcomes`.
    """

    metrics: Metrics = field(default_factory=dict)
    losses: dict[str, float] = field(default_factory=dict)  # validation losses, during training
    threshold: float | None = None  # the score threshold to predict with
    hidden: dict[str, float] = field(default_factory=dict)  # the classes under it, with their best right scores
    mask_quality: float | None = None  # the ratio of the thresholds with and without rescoring
    outcomes: Outcomes | None = None  # only on rank 0
    count_errors: CountErrors | None = None  # which the metrics' COUNTS sum up
    resampled: dict[str, Resampled] = field(default_factory=dict)  # the bootstrap's APs, by kind
    class_names: tuple[str, ...] = ()  # by the model's label, which decides a class's colour
    low_caps: tuple[str, ...] = ()  # the config keys whose caps may have cost objects in a crowded image

    @classmethod
    def of(
        cls, truth: Annotations, results: Sequence[CocoResult], kinds: Iterable[Kind], model: ModelConfig
    ) -> Evaluation:
        """Score `results` against the ground truth, with the model's detection cap and sigmas."""
        sigmas = model.keypoint_head.sigmas if model.keypoint_head else None
        kinds = list(kinds)
        if "segm" in kinds and "rotated" not in kinds and truth.has_rotated_boxes():
            kinds.insert(kinds.index("segm") + 1, "rotated")
        metrics, matches = score(truth, results, kinds, model.box_head.max_detections, sigmas)

        resampled = {kind: Resampled.of(matches[kind], len(truth.images)) for kind in metrics}
        for kind, summary in metrics.items():
            interval = None if summary["AP"] is None else resampled[kind].interval(summary["AP"])
            summary.update(zip(INTERVAL_KEYS, interval or (None, None), strict=True))

        outcomes = Outcomes.of(truth, results)
        threshold = choose_threshold(outcomes, floor=model.box_head.score_threshold)
        hidden = hidden_classes(outcomes, threshold or 0)
        names = tuple(category.name for category in truth.classes())  # as a model of this data has them
        low_caps = ("model.box_head.max_detections",) if exceeds_cap(truth, model.box_head.max_detections) else ()
        evaluation = cls(
            metrics,
            threshold=threshold,
            hidden=hidden,
            outcomes=outcomes,
            resampled=resampled,
            class_names=names,
            low_caps=low_caps,
        )
        return evaluation.counted_at(FALLBACK_THRESHOLD if threshold is None else threshold, len(truth.images))

    def counted_at(self, threshold: float, threshold_images: int | None) -> Evaluation:
        """With the errors of the counts and the sizes above a threshold that was chosen on so many images."""
        assert self.outcomes
        kind: Kind = "rotated" if "rotated" in self.metrics else "segm" if "segm" in self.metrics else "bbox"
        errors = CountErrors.of(self.outcomes, kind, threshold, threshold_images)
        return replace(self, metrics=self.metrics | {COUNTS: errors.summary()}, count_errors=errors)

    def warn_of_hidden_classes(self) -> None:
        """A threshold that found them would add more wrong detections than right ones, so the user chooses."""
        if self.hidden:
            log.warning(
                "at the threshold %.2f, nothing is found of %s; to find them, predict with a lower --threshold, "
                "or train with more of their objects",
                self.threshold,
                abridge(f"{name} (which scores up to {score:.2f})" for name, score in self.hidden.items()),
            )

    def flat(self) -> dict[str, float | None]:
        """The metrics and losses as one row of a log, with keys like `bbox/AP` and `val/loss`."""
        row: dict[str, float | None] = {}
        for kind, summary in by_kind(self.metrics).items():
            for name, value in coco_figures(summary).items():
                row[f"{kind}/{name}"] = value

        for name, loss in self.losses.items():
            row[f"val/{name}"] = loss if math.isfinite(loss) else None
        return row
