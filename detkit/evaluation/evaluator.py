"""Runs a model over a split and scores it."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from typing import Any

import numpy as np
import torch

from detkit.config.schema import Config
from detkit.data.annotations import Annotations
from detkit.data.loading.batches import EvaluationBatches
from detkit.data.loading.collate import collate
from detkit.data.loading.dataset import Source
from detkit.data.loading.loader import load
from detkit.data.transforms.resize import resize
from detkit.data.transforms.tiles import tile_windows
from detkit.distributed.world import World
from detkit.evaluation.evaluation import Evaluation
from detkit.evaluation.scoring import score
from detkit.evaluation.split_scorer import ImagePrediction, ImageResults, Losses, SplitScorer, mean_losses
from detkit.inference.overlap import helper_threads, map_ahead
from detkit.inference.predictions import Prediction, predictions_of
from detkit.inference.predictor import Predictor, inference_batch_size
from detkit.inference.runner import Runner, RunnerSettings
from detkit.inference.tiling import TiledImage
from detkit.inference.tta import DetectorWithTTA
from detkit.inference.views import TTASettings
from detkit.memory import using_device
from detkit.models.detector import Detector
from detkit.structures.batch import Batch, Detections
from detkit.structures.instances import Instances, Sample


class Evaluator:
    """Scores a model on one split. Call it on every rank, for an `Evaluation`.

    `truth` is the split's ground truth, and `images` gives its images in the same order.

    For a model that is still training, pass the precision that it is `trained_in`. Its validation
    losses are then computed too. `free_memory` is called if a single image does not fit.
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
    ) -> None:
        self.model = model
        self.world = world
        self._config = config
        self._is_training = trained_in is not None

        settings = RunnerSettings.of(config)
        if trained_in:
            settings = settings.in_training(trained_in, model.device)
        self.settings = settings.resolved(model.device, world)

        self._scorer = SplitScorer(model, truth, world)
        self._runner = Runner(model, self.settings, self._is_training, free_memory)
        tta = TTASettings.of(config, model.classes)
        self._tta = DetectorWithTTA(model, tta, self.settings, free_memory) if tta else None
        self._batch_size = inference_batch_size(config, model.device)
        # With tiles or several views, images are loaded one by one, and a batch is from one image.
        images_per_batch = 1 if model.config.input.tiles or self._tta else self._batch_size
        self._batches = EvaluationBatches(
            images, model.config.input, images_per_batch, len(model.classes), bool(model.mask_head)
        )

    @property
    def inputs(self) -> int:
        """How many images or tiles go through the model in an evaluation. Each view counts."""
        sizes = self._batches.source.sizes.tolist()
        tiles = self.model.config.input.tiles
        views = len(self._tta.settings.views) if self._tta else 1
        if not tiles:
            return views * len(sizes)
        return views * sum(len(tile_windows((height, width), tiles)) for height, width in sizes)

    @property
    def batches_per_rank(self) -> int:
        """How many batches like that of `rehearse` the busiest rank takes in an evaluation."""
        return math.ceil(len(self._batches) / self.world.size)

    def __call__(self) -> Evaluation:
        """Each rank detects in its share of the batches. The result is as `SplitScorer` gives it."""
        world = self.world
        positions = np.arange(len(self._batches))[world.rank :: world.size]
        image_count = sum(len(self._batches.indices[position]) for position in positions)

        threshold = self.model.config.box_head.score_threshold
        with using_device(self.model.device):
            return self._scorer(self._results_in(positions, threshold, self._config.data.workers), image_count)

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
        self._score_batches(positions, self.model.config.box_head.score_threshold)
        self.model.train(was_training)

    def _score_batches(self, positions: np.ndarray, threshold: float) -> None:
        with using_device(self.model.device):
            images = list(self._results_in(positions, threshold, workers=0))
        results = [result for image in images for result in image.results]
        truth = self._scorer.truth
        is_scored = np.isin(np.arange(len(truth.images)), [image.index for image in images])
        score(truth.with_images(is_scored), results, self._scorer.kinds)

    def _results_in(self, positions: np.ndarray, threshold: float, workers: int | None) -> Iterator[ImageResults]:
        """The results for each image of the batches at `positions`."""
        self.model.eval()
        if self._tta:
            predictions = self._predict_with_tta(self._tta, positions, threshold)
        elif self.model.config.input.tiles:
            predictions = self._predict_in_tiles(positions, threshold)
        else:
            predictions = self._predict_in_batches(positions, threshold, workers)
        return map_ahead(self._scorer.results_of, predictions, helper_threads(self.model))

    def _predict_in_batches(
        self, positions: np.ndarray, threshold: float, workers: int | None
    ) -> Iterator[ImagePrediction]:
        batches = load(self._batches, positions, self.model.device, workers, self.world.local_size)
        with closing(batches):  # or after an error, its traceback would keep the workers alive
            for batch, position in zip(batches, positions, strict=True):
                indices = self._batches.indices[position]
                size_rows = self._batches.source.sizes[indices].tolist()
                sizes = [(height, width) for height, width in size_rows]

                detections, losses = self._detect(batch, threshold)
                predictions = predictions_of(self.model, detections, batch, sizes)
                for index, prediction in zip(indices, predictions, strict=True):
                    yield ImagePrediction(index, prediction, losses)

    def _predict_in_tiles(self, positions: np.ndarray, threshold: float) -> Iterator[ImagePrediction]:
        for position in positions:
            (index,) = self._batches.indices[position]
            prediction, losses = self._predict_tiled_image(index, threshold)
            yield ImagePrediction(index, prediction, losses)

    def _predict_tiled_image(self, index: int, threshold: float) -> tuple[Prediction, Losses]:
        tiled = TiledImage(self.model, self._batches.sample(index))
        predictions: list[Prediction] = []
        losses_by_batch = []
        for batch, sizes in tiled.batches(self._batch_size):
            detections, losses = self._detect(batch, threshold)
            predictions += predictions_of(self.model, detections, batch, sizes)
            losses_by_batch.append(losses)
        return tiled.merge(predictions), mean_losses(losses_by_batch)

    def _predict_with_tta(
        self, predict: DetectorWithTTA, positions: np.ndarray, threshold: float
    ) -> Iterator[ImagePrediction]:
        for position in positions:
            (index,) = self._batches.indices[position]
            sample = self._batches.sample(index)
            with self._uncompiled():
                prediction = predict(sample, threshold)
            yield ImagePrediction(index, prediction, self._plain_losses(sample))

    def _plain_losses(self, sample: Sample) -> Losses:
        """If the model is still training, its losses on an image without test-time augmentation."""
        model = self.model
        if not self._is_training:
            return {}

        batches: Iterable[Batch]
        if model.config.input.tiles:
            batches = (batch for batch, _ in TiledImage(model, sample).batches(self._batch_size))
        else:
            batches = [collate([resize(sample, model.config.input)], len(model.classes)).to(model.device)]
        # No score is above 1, so the mask and keypoint heads have next to nothing to detect.
        return mean_losses([self._detect(batch, threshold=1.0)[1] for batch in batches])

    def _detect(self, batch: Batch, threshold: float) -> tuple[Detections, Losses]:
        """The detections, and if the model is still training, its losses."""
        with self._uncompiled():
            detections, losses = self._runner(batch, threshold)
        return detections, {name: float(value) for name, value in losses.items()}

    def _uncompiled(self) -> AbstractContextManager[Any]:
        """Validation has too many shapes to compile."""
        if self._is_training and self._config.train.compile:
            return torch.compiler.set_stance("force_eager")
        return nullcontext()


def evaluate_predictor(predictor: Predictor, truth: Annotations, images: Source, world: World) -> Evaluation:
    """As an Evaluator, for a model that can only be reached through its Predictor, such as an ONNX file."""
    scorer = SplitScorer(predictor.model, truth, world)
    indices = range(world.rank, len(images), world.size)
    samples = (Sample(str(index), images.sample(index).image, Instances.of()) for index in indices)
    found = predictor.stream(samples, predictor.model.config.box_head.score_threshold)
    results = (scorer.results_of(ImagePrediction(int(sample.name), prediction)) for sample, prediction in found)
    return scorer(results, len(indices))
