"""The result of scoring a split."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from detkit.config.model import ModelConfig
from detkit.data.annotations import Annotations
from detkit.evaluation.analysis import best_threshold
from detkit.evaluation.metrics import Kind, Metrics
from detkit.evaluation.outcomes import Outcomes
from detkit.evaluation.scoring import Result, score


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics = field(default_factory=dict)
    losses: dict[str, float] = field(default_factory=dict)
    threshold: float | None = None  # with the best F1
    outcomes: Outcomes | None = None  # on the leader alone

    @classmethod
    def of(cls, truth: Annotations, results: Sequence[Result], kinds: Iterable[Kind], model: ModelConfig) -> Evaluation:
        outcomes, head = Outcomes.of(truth, results), model.box_head
        metrics = score(
            truth, results, kinds, head.max_detections, model.keypoint_head.sigmas if model.keypoint_head else None
        )
        return cls(metrics, {}, best_threshold(outcomes, head.score_threshold), outcomes)

    def flat(self) -> dict[str, float | None]:
        """With keys like `bbox/AP` and `val/loss`."""
        sections = self.metrics | {"val": {name: x if math.isfinite(x) else None for name, x in self.losses.items()}}
        return {f"{kind}/{name}": x for kind, row in sections.items() for name, x in row.items() if name != "per_class"}
