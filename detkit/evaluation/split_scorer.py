"""Turns a model's Predictions on a split into an Evaluation, whatever has made them."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from detkit.data.annotations import Annotations
from detkit.distributed.world import World
from detkit.errors import DataError, abridge
from detkit.evaluation.evaluation import Evaluation
from detkit.evaluation.metrics import Kind
from detkit.evaluation.scoring import CocoResult
from detkit.inference.predictions import Prediction
from detkit.models.detector import DetectorLike
from detkit.progress import progress_bar

log = logging.getLogger(__name__)

Losses = dict[str, float]


@dataclass(frozen=True)
class ImagePrediction:
    """What the model gave for one image. Its masks are still to be pasted."""

    index: int  # its position in the split
    prediction: Prediction
    losses: Losses = field(default_factory=dict)  # of its batch


@dataclass(frozen=True)
class ImageResults:
    """One image's detections in COCO's format, as they are sent to rank 0."""

    index: int  # its position in the split
    results: list[CocoResult]
    has_detections: bool  # also if all are of other classes than the ground truth's
    best_score: float
    losses: Losses


class SplitScorer:
    """Scores a model's predictions against `truth`, the ground truth of one split.

    The model's classes meet the ground truth's categories by name, whatever their order and ids.
    """

    def __init__(self, model: DetectorLike, truth: Annotations, world: World) -> None:
        self._model = model
        self._world = world
        self._category_ids = truth.first_ids()
        self.truth = truth.with_categories(self._category_ids).with_skeleton(model.config.skeleton)
        self.kinds = _kinds_to_score(model, self.truth)
        _warn_of_unscored_keypoints(model, truth, self.kinds)
        require_a_shared_class(model, truth)

    def __call__(self, own_results: Iterable[ImageResults], count: int) -> Evaluation:
        """Each rank gives the results of its `count` images, which may be none. Rank 0 scores them all.

        Every rank gets the metrics, losses and threshold, but only rank 0 has the `outcomes`.
        """
        world = self._world
        progress = progress_bar("evaluating", own_results, total=count, leave=False, disable=not world.is_main)
        results_by_rank = world.gather(list(progress))

        evaluation = Evaluation()
        if world.is_main:
            evaluation = self._score([image for share in results_by_rank for image in share])
        summary = world.from_main(lambda: replace(evaluation, outcomes=None))
        return evaluation if world.is_main else summary

    def results_of(self, image: ImagePrediction) -> ImageResults:
        """Paste and encode the masks, and drop the classes that the ground truth does not have."""
        image_id = self.truth.images[image.index].id
        prediction = image.prediction

        results = []
        for name, row in zip(prediction.names, prediction.coco_rows(), strict=True):
            if name in self._category_ids:
                result = CocoResult(
                    image=image_id,
                    category=self._category_ids[name],
                    score=row["score"],
                    box=row["bbox"],
                    mask=row.get("segmentation"),
                    keypoints=row.get("keypoints"),
                )
                results.append(result)
        return ImageResults(image.index, results, len(prediction) > 0, prediction.best_score, image.losses)

    def _score(self, images: list[ImageResults]) -> Evaluation:
        images = sorted(images, key=lambda image: image.index)
        indices = [image.index for image in images]
        assert indices == list(range(len(self.truth.images))), "each image is scored once"

        results = [result for image in images for result in image.results]
        if not results:
            _warn_of_no_detections(images)

        evaluation = Evaluation.of(self.truth, results, self.kinds, self._model.config)
        class_names = tuple(category.name for category in self._model.classes)
        return replace(evaluation, losses=mean_losses([image.losses for image in images]), class_names=class_names)


def _warn_of_no_detections(images: Sequence[ImageResults]) -> None:
    best_score = max(image.best_score for image in images)
    if any(image.has_detections for image in images):
        log.warning("there are no detections to score, so AP is 0: all are of classes that the labels lack")
    elif best_score:
        log.warning("there are no detections to score, so AP is 0; the highest score was %.3f", best_score)
    else:  # an ONNX file does not tell the scores under its threshold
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


def mean_losses(rows: Sequence[Losses]) -> Losses:
    return {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]}
