"""Runs a model over a split and scores it."""

import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from tqdm import tqdm

from detkit.config.schema import Config
from detkit.data.annotations import Annotations
from detkit.data.batches import EvaluationBatches
from detkit.data.dataset import Source
from detkit.data.loader import load
from detkit.distributed.world import World
from detkit.errors import DataError, abridge
from detkit.evaluation.metrics import Kind, Metrics
from detkit.evaluation.scoring import Result, score
from detkit.inference.predictions import Prediction, predictions_of
from detkit.models.detector import Detector
from detkit.models.losses import named_losses

log = logging.getLogger(__name__)
GPU_BATCH_SIZE = 8


@dataclass(frozen=True)
class Evaluation:
    metrics: Metrics = field(default_factory=dict)
    losses: dict[str, float] = field(default_factory=dict)
    # On the leader alone:
    truth: Annotations | None = None
    results: list[Result] = field(default_factory=list)

    def flat(self) -> dict[str, float | None]:
        """With keys like `bbox/AP` and `val/loss`."""
        sections = self.metrics | {"val": {name: x if math.isfinite(x) else None for name, x in self.losses.items()}}
        return {f"{kind}/{name}": x for kind, row in sections.items() for name, x in row.items() if name != "per_class"}


@dataclass(frozen=True)
class _Found:
    """In one image."""

    index: int
    results: list[Result]
    best_score: float
    losses: dict[str, float]  # its batch's


class Evaluator:
    """The model's classes meet the file's categories by name, whatever their order and ids."""

    def __init__(
        self, model: Detector, truth: Annotations, images: Source, config: Config, world: World, with_losses: bool
    ) -> None:
        self._category_ids = truth.first_ids()
        self.model, self.truth, self.world = model, truth.with_categories(self._category_ids), world
        self.kinds: list[Kind] = ["bbox", "segm"] if model.mask_head and truth.has_masks() else ["bbox"]
        self._workers, self._with_losses = config.data.workers, with_losses
        batch_size = config.inference.batch_size or (GPU_BATCH_SIZE if model.device.type == "cuda" else 1)
        names = [category.name for category in model.classes]
        self._batches = EvaluationBatches(images, model.config.input, batch_size, len(names), bool(model.mask_head))
        if not self._category_ids.keys() & set(names):
            raise DataError(
                f"the model's classes ({abridge(names)}) are not the data's ({abridge(self._category_ids)})",
                truth.path,
                "score the data that the model was trained for, or set data.rename_classes.DATA_NAME=MODEL_NAME",
            )

    def __call__(self) -> Evaluation:
        """Each rank takes its share of the batches, which may be none, and the leader scores them all."""
        world = self.world
        positions = np.arange(len(self._batches))[world.rank :: world.size]
        count = sum(len(self._batches.indices[position]) for position in positions)
        own = self._find(positions, self._workers)
        shares = world.gather(list(tqdm(own, "evaluating", count, leave=False, disable=None if world.leads else True)))
        evaluation = self._score([found for share in shares for found in share]) if world.leads else Evaluation()
        metrics, losses = world.from_leader(lambda: (evaluation.metrics, evaluation.losses))
        return replace(evaluation, metrics=metrics, losses=losses)

    def rehearse(self) -> None:
        """Take one batch through detection, masks and scoring, so that a fault shows before training.

        The threshold is 0, since an untrained model might detect nothing and leave most of the way untried.
        """
        results = [one for found in self._find(np.arange(1), workers=0, threshold=0.0) for one in found.results]
        seen = np.isin(np.arange(len(self.truth.images)), self._batches.indices[0])
        score(self.truth.with_images(seen), results, self.kinds)

    def _score(self, found: list[_Found]) -> Evaluation:
        found.sort(key=lambda one: one.index)
        assert [one.index for one in found] == list(range(len(self.truth.images))), "each image is scored once"
        results = [result for one in found for result in one.results]
        if not results:
            best_score = max(one.best_score for one in found)
            log.warning("there are no detections to score, so AP is 0; the highest score was %.3f", best_score)
        metrics = score(self.truth, results, self.kinds, self.model.config.box_head.max_detections)
        losses = {name: sum(one.losses[name] for one in found) / len(found) for name in found[0].losses}
        return Evaluation(metrics, losses, self.truth, results)

    def _find(self, positions: np.ndarray, workers: int | None, threshold: float | None = None) -> Iterator[_Found]:
        model = self.model.eval()
        batches = load(self._batches, positions, model.device, workers, self.world.local_size)
        for batch, position in zip(batches, positions, strict=True):
            with torch.no_grad():
                features = model.features(batch)
                detections = model.detections(features, batch, threshold)
                losses = named_losses(model.losses(features, batch)) if self._with_losses else {}
            indices, figures = self._batches.indices[position], {name: float(x) for name, x in losses.items()}
            sizes = [(height, width) for height, width in self._batches.source.sizes[indices].tolist()]
            for index, found in zip(indices, predictions_of(model, detections, batch, sizes), strict=True):
                yield _Found(index, list(self._results(index, found)), found.best_score, figures)

    def _results(self, index: int, prediction: Prediction) -> Iterator[Result]:
        image, size, masks = self.truth.images[index].id, prediction.size, prediction.masks
        for row, name in enumerate(prediction.names):
            if name in self._category_ids:
                x0, y0, x1, y1 = prediction.boxes[row].tolist()
                mask = masks[row].to_rle(size).encode(size) if masks else None
                confidence = float(prediction.scores[row])
                yield Result(image, self._category_ids[name], confidence, (x0, y0, x1 - x0, y1 - y0), mask)
