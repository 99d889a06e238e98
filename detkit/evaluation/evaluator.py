"""Runs a detector over a split and scores it."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch

from detkit.config.schema import Config
from detkit.data.annotations import Annotations
from detkit.data.loading.batches import EvaluationBatches
from detkit.data.loading.dataset import Source
from detkit.distributed.world import World
from detkit.errors import DataError, abridge
from detkit.evaluation.evaluation import Evaluation
from detkit.evaluation.matching import CocoResult
from detkit.evaluation.metrics import COCO_CAP, Kind
from detkit.evaluation.scoring import exceeds_cap, score
from detkit.inference.backend import (
    Found,
    ImageDetector,
    Losses,
    TorchBackend,
    helper_threads,
    inference_batch_size,
    map_ahead,
    mean_losses,
)
from detkit.inference.paste import GridMask
from detkit.inference.predictions import Prediction
from detkit.inference.predictor import assemble, warn_of_a_cut
from detkit.inference.runner import RunnerSettings
from detkit.inference.tta import TTASettings
from detkit.memory import using_device
from detkit.models.crowds import CONFIDENT_SCORE, CROWD, Growth
from detkit.models.detector import Detector, DetectorLike
from detkit.models.roi_heads.mask_head import mask_quality
from detkit.progress import progress_bar

log = logging.getLogger(__name__)
# A run's `max_detections` comes from its data or its user. How many proposals it needs depends on the model too.
IN_VALIDATION = Growth(proposals=True)


@dataclass(frozen=True)
class ImageResults:
    """One image's detections in COCO's format, as they are sent to rank 0."""

    index: int  # its position in the split
    results: list[CocoResult]
    has_detections: bool  # also if all are of other classes than the ground truth's
    best_score: float
    losses: Losses
    mask_qualities: list[tuple[float, float]]  # each detection's score, and its mask's quality
    cut_score: float


class SplitEvaluator:
    """Scores a detector on one split. Call it on every rank, for an `Evaluation`.

    `truth` is the split's ground truth, and `images` gives its images in the same order. The model's
    classes are matched with the ground truth's categories by name, whatever their order and ids.
    """

    def __init__(
        self, detector: ImageDetector, truth: Annotations, images: Source, world: World, workers: int | None = 0
    ) -> None:
        model = detector.model
        self.world = world
        self._detector = detector
        self._workers = workers
        self._category_ids = truth.first_ids()
        self._truth = truth.with_categories(self._category_ids).with_skeleton(model.config.skeleton)
        self._kinds = _kinds_to_score(model, self._truth)
        _warn_of_unscored_keypoints(model, truth, self._kinds)
        require_a_shared_class(model, truth)

        self._threshold = model.config.box_head.score_threshold
        # Only the losses read the labels' masks.
        needs_masks = detector.is_training and model.config.mask_head is not None
        self._batches = EvaluationBatches(
            images, model.config.input, detector.batch_size, len(model.classes), needs_masks
        )

    def __call__(self) -> Evaluation:
        """Each rank detects in its share of the batches, which may be none. Rank 0 scores them all.

        Every rank gets the metrics, losses and threshold, but only rank 0 has the `outcomes`.
        """
        world = self.world
        positions = np.arange(len(self._batches))[world.rank :: world.size]
        count = sum(len(self._batches.indices[position]) for position in positions)
        with self._detecting():
            own_results = self._results_in(positions, self._threshold, self._workers)
            progress = progress_bar("evaluating", own_results, total=count, leave=False, disable=not world.is_main)
            results_by_rank = world.gather(list(progress))

        evaluation = Evaluation()
        if world.is_main:
            evaluation = self._score([image for share in results_by_rank for image in share])
        summary = world.from_main(lambda: replace(evaluation, outcomes=None))
        return evaluation if world.is_main else summary

    @contextmanager
    def _detecting(self) -> Iterator[None]:
        with using_device(self._detector.model.device):
            yield

    def _results_in(self, positions: np.ndarray, threshold: float, workers: int | None) -> Iterator[ImageResults]:
        """The results for each image of the batches at `positions`."""
        found = self._detector.in_split(self._batches, positions, threshold, workers, self.world.local_size)
        return map_ahead(self._results_of, found, helper_threads(self._detector.model))

    def _results_of(self, image: Found) -> ImageResults:
        """Paste and encode the masks, and drop the classes that the ground truth does not have."""
        image_id = self._truth.images[image.index].id
        prediction = image.prediction

        results = []
        for name, row in zip(prediction.names, prediction.coco_rows(), strict=True):
            if name in self._category_ids:
                shapes = row["bbox"], row.get("segmentation"), row.get("keypoints")
                results.append(CocoResult(image_id, self._category_ids[name], row["score"], *shapes))
        qualities = _mask_qualities(prediction)
        best_score, cut_score = prediction.best_score, prediction.cut_score
        return ImageResults(image.index, results, bool(prediction), best_score, image.losses, qualities, cut_score)

    def _score(self, images: list[ImageResults]) -> Evaluation:
        images = sorted(images, key=lambda image: image.index)
        indices = [image.index for image in images]
        assert indices == list(range(len(self._truth.images))), "each image is scored once"

        results = [result for image in images for result in image.results]
        if not results:
            _warn_of_no_detections(images)
        fullest = max(images, key=lambda image: image.cut_score)
        warn_of_a_cut(self._detector, fullest.cut_score, CONFIDENT_SCORE, self._truth.images[fullest.index].file_name)

        model = self._detector.model
        evaluation = Evaluation.of(self._truth, results, self._kinds, model.config)
        # Where the proposals cannot grow, nothing measures whether they run out. The labels show if they may.
        are_fixed = not self._detector.growth.proposals and _has_few_proposals(self._truth, model)
        if are_fixed or fullest.cut_score == math.inf:
            evaluation = replace(evaluation, low_caps=(*evaluation.low_caps, "model.rpn.test_proposals"))
        class_names = tuple(category.name for category in model.classes)
        losses = mean_losses([image.losses for image in images])
        qualities = np.array([pair for image in images for pair in image.mask_qualities]).reshape(-1, 2)
        quality = _quality_at(evaluation.threshold, qualities[:, 0], qualities[:, 1], model.config.rescores)
        return replace(evaluation, losses=losses, class_names=class_names, mask_quality=quality)


class Evaluator(SplitEvaluator):
    """Scores a PyTorch model as `config` says.

    For a model that is still training, pass the precision that it is `trained_in`. Its validation
    losses are then computed too. `free_memory` is called if a single image does not fit.
    The caps in `growth` grow if the split is crowded.
    """

    def __init__(
        self,
        model: Detector,
        truth: Annotations,
        images: Source,
        config: Config,
        world: World,
        trained_in: str | None = None,
        free_memory: Callable[[], bool] | None = None,
        growth: Growth = IN_VALIDATION,
    ) -> None:
        settings = RunnerSettings.of(config)
        if trained_in:
            settings = settings.in_training(trained_in, model.device)
        self.settings = settings.resolved(model.device, world)
        self.model = model
        self._is_compiled = bool(trained_in and config.train.compile)

        batch_size = inference_batch_size(config, model.device)
        growth = growth_for(truth, model, growth)
        backend = TorchBackend(model, self.settings, batch_size, bool(trained_in), free_memory, growth)
        detector = assemble(backend, TTASettings.of(config, model.classes))
        super().__init__(detector, truth, images, world, config.data.workers)

    @property
    def inputs(self) -> int:
        """How many images or tiles go through the model in an evaluation. Each view counts."""
        return sum(self._detector.passes((height, width)) for height, width in self._batches.source.sizes.tolist())

    @property
    def batches_per_rank(self) -> int:
        """How many batches like that of `rehearse` the busiest rank takes in an evaluation."""
        return math.ceil(len(self._batches) / self.world.size)

    def rehearse(self) -> None:
        """Take one batch through detection, masks and scoring, to show a fault before training.

        The threshold is 0, since an untrained model might detect nothing and skip most of the code.
        """
        self._score_batches(np.arange(1), threshold=0.0)

    def sample(self, batches: int) -> None:
        """Do an evaluation's work on this many batches, evenly spread, so that it can be timed.

        One rank may call it alone. It leaves the model in the mode that it was in.
        """
        was_training = self.model.training
        positions = np.linspace(0, len(self._batches) - 1, batches).astype(int)
        self._score_batches(positions, self._threshold)
        self.model.train(was_training)

    def _score_batches(self, positions: np.ndarray, threshold: float) -> None:
        with self._detecting():
            images = list(self._results_in(positions, threshold, workers=0))
        results = [result for image in images for result in image.results]
        is_scored = np.isin(np.arange(len(self._truth.images)), [image.index for image in images])
        score(self._truth.with_images(is_scored), results, self._kinds)

    @contextmanager
    def _detecting(self) -> Iterator[None]:
        self.model.eval()
        # Validation has too many shapes to compile.
        with super()._detecting(), torch.compiler.set_stance("force_eager") if self._is_compiled else nullcontext():
            yield


def _mask_qualities(prediction: Prediction) -> list[tuple[float, float]]:
    """Empty if the masks were joined from tiles, and so have no grid of probabilities."""
    grids = [mask.grid for mask in prediction.masks.makers if isinstance(mask, GridMask)] if prediction.masks else []
    if not grids or len(grids) < len(prediction):
        return []
    qualities = mask_quality(torch.from_numpy(np.stack(grids)))
    return list(zip(prediction.scores.tolist(), qualities.tolist(), strict=True))


def _quality_at(threshold: float | None, scores: np.ndarray, qualities: np.ndarray, is_rescored: bool) -> float | None:
    """The ratio of the thresholds with and without rescoring that keep as many detections as `threshold` does."""
    if not threshold or not (kept := int((scores > threshold).sum())):
        return None
    other_scores = scores / qualities.clip(min=1e-6) if is_rescored else scores * qualities
    other_threshold = float(np.r_[np.sort(other_scores)[::-1], 0][kept - 1 : kept + 1].mean())
    return min(threshold / other_threshold if is_rescored else other_threshold / threshold, 1)


def growth_for(truth: Annotations, model: DetectorLike, allowed: Growth) -> Growth:
    """The `allowed` caps that a split is too crowded for. One like COCO's is scored with the caps that others use."""
    has_more_objects = exceeds_cap(truth, model.config.box_head.max_detections)
    is_crowded = _has_few_proposals(truth, model) or (~truth.objects.crowd).sum() >= CROWD * len(truth.images)
    return Growth(allowed.detections and has_more_objects, allowed.proposals and bool(is_crowded))


def _has_few_proposals(truth: Annotations, model: DetectorLike) -> bool:
    """Whether an image has fewer than CROWD proposals for each object, or more objects than COCO's have."""
    return exceeds_cap(truth, min(COCO_CAP, model.config.rpn.test_proposals.per_image // CROWD))


def _warn_of_no_detections(images: Sequence[ImageResults]) -> None:
    best_score = max(image.best_score for image in images)
    if any(image.has_detections for image in images):
        log.warning("there are no detections to score, so AP is 0: all are of classes that the labels lack")
    elif best_score:
        log.warning("there are no detections to score, so AP is 0; the highest score was %.3f", best_score)
    else:  # an ONNX file does not give the scores under its threshold
        log.warning("there are no detections to score, so AP is 0")


def _kinds_to_score(model: DetectorLike, truth: Annotations) -> list[Kind]:
    """`truth` must already have the model's skeleton."""
    kinds: list[Kind] = ["bbox"]
    if model.config.mask_head and truth.has_masks():
        kinds.append("segm")
    if truth.has_keypoints():
        kinds.append("keypoints")
    return kinds


def _warn_of_unscored_keypoints(model: DetectorLike, truth: Annotations, kinds: Sequence[Kind]) -> None:
    if "keypoints" in kinds:
        missing = [name for name in model.config.keypoint_names if name not in truth.skeleton.names]
        if missing:
            log.warning("%s lacks the model's keypoints %s, so they are not scored", truth.path, abridge(missing))
    elif model.config.keypoint_head:
        log.warning("%s has none of the model's keypoints, so they are not scored", truth.path)


def require_a_shared_class(model: DetectorLike, truth: Annotations) -> None:
    """Raise a DataError if the labels have none of the model's classes."""
    model_names = [category.name for category in model.classes]
    data_names = list(truth.first_ids())
    if set(model_names).isdisjoint(data_names):
        raise DataError(
            f"the model's classes ({abridge(model_names)}) are not the data's ({abridge(data_names)})",
            truth.path,
            "score the data that the model was trained for, or set data.rename_classes.DATA_NAME=MODEL_NAME",
        )
