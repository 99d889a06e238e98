"""Runs a model over a split and scores it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from tqdm import tqdm

from detkit.config.schema import Config
from detkit.data.annotations import Annotations
from detkit.data.batches import EvaluationBatches
from detkit.data.dataset import Source
from detkit.data.loader import load
from detkit.data.tiles import tile_windows
from detkit.distributed.world import World
from detkit.errors import DataError, abridge
from detkit.evaluation.evaluation import Evaluation
from detkit.evaluation.metrics import Kind
from detkit.evaluation.scoring import Result, score
from detkit.inference.predictions import Prediction, predictions_of
from detkit.inference.predictor import inference_batch_size
from detkit.inference.tiling import detect_in_tiles
from detkit.models.detector import Detector
from detkit.models.losses import named_losses
from detkit.ops.onednn import fast_products
from detkit.structures.batch import Batch
from detkit.structures.masks import Size

log = logging.getLogger(__name__)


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
        self.model, self.world = model, world
        self.truth = truth.with_categories(self._category_ids).with_skeleton(model.config.skeleton)
        self.kinds: list[Kind] = ["bbox", "segm"] if model.mask_head and truth.has_masks() else ["bbox"]
        if self.truth.has_keypoints():
            self.kinds.append("keypoints")
            if unlisted := [name for name in model.config.keypoint_names if name not in truth.skeleton.names]:
                log.warning("%s lacks the model's keypoints %s, so they are not scored", truth.path, abridge(unlisted))
        elif model.keypoint_head:
            log.warning("%s has none of the model's keypoints, so they are not scored", truth.path)
        self._workers, self._with_losses = config.data.workers, with_losses
        self._is_compiled = with_losses and config.train.compile
        self._batch_size = inference_batch_size(config, model.device)
        batch_size = 1 if model.config.input.tiles else self._batch_size  # a batch is then some tiles of one image
        names = [category.name for category in model.classes]
        self._batches = EvaluationBatches(images, model.config.input, batch_size, len(names), bool(model.mask_head))
        if not self._category_ids.keys() & set(names):
            raise DataError(
                f"the model's classes ({abridge(names)}) are not the data's ({abridge(self._category_ids)})",
                truth.path,
                "score the data that the model was trained for, or set data.rename_classes.DATA_NAME=MODEL_NAME",
            )

    @property
    def inputs(self) -> int:
        """The images or tiles that go through the model."""
        tiles, sizes = self.model.config.input.tiles, self._batches.source.sizes.tolist()
        return sum(len(tile_windows((height, width), tiles)) if tiles else 1 for height, width in sizes)

    def __call__(self) -> Evaluation:
        """Each rank takes its share of the batches, which may be none, and the leader scores them all."""
        world = self.world
        positions = np.arange(len(self._batches))[world.rank :: world.size]
        count = sum(len(self._batches.indices[position]) for position in positions)
        own = self._find(positions, self._workers)
        shares = world.gather(list(tqdm(own, "evaluating", count, leave=False, disable=None if world.leads else True)))
        evaluation = self._score([found for share in shares for found in share]) if world.leads else Evaluation()
        summary = world.from_leader(lambda: replace(evaluation, outcomes=None))
        return evaluation if world.leads else summary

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
        losses = _means([one.losses for one in found])
        return replace(Evaluation.of(self.truth, results, self.kinds, self.model.config), losses=losses)

    def _find(self, positions: np.ndarray, workers: int | None, threshold: float | None = None) -> Iterator[_Found]:
        model, batches, losses = self.model.eval(), self._batches, []

        @torch.no_grad()
        def detect(batch: Batch, sizes: Sequence[Size]) -> list[Prediction]:
            eager = torch.compiler.set_stance("force_eager") if self._is_compiled else nullcontext()  # too many shapes
            with eager, fast_products(model.device):
                pyramid = model.features(batch)
                own = named_losses(model.losses(pyramid, batch)) if self._with_losses else {}
                detections = model.detections(pyramid, batch, threshold)
            losses.append({name: float(value) for name, value in own.items()})
            return predictions_of(model, detections, batch, sizes)

        lots = [batches.indices[position] for position in positions]
        if model.config.input.tiles:
            found = ([detect_in_tiles(model, batches.sample(lot[0]), self._batch_size, detect)] for lot in lots)
        else:
            loaded = load(batches, positions, model.device, workers, self.world.local_size)
            sizes = ([(height, width) for height, width in batches.source.sizes[lot].tolist()] for lot in lots)
            found = (detect(*pair) for pair in zip(loaded, sizes, strict=True))
        for predictions, lot in zip(found, lots, strict=True):
            for index, prediction in zip(lot, predictions, strict=True):
                yield _Found(index, list(self._results(index, prediction)), prediction.best_score, _means(losses))
            losses.clear()

    def _results(self, index: int, prediction: Prediction) -> Iterator[Result]:
        image, ids = self.truth.images[index].id, self._category_ids
        for name, row in zip(prediction.names, prediction.coco_rows(), strict=True):
            if name in ids:
                yield Result(image, ids[name], row["score"], row["bbox"], row.get("segmentation"), row.get("keypoints"))


def _means(rows: Sequence[dict[str, float]]) -> dict[str, float]:
    return {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]}
