"""Runs a model over a split and scores it."""

import logging
from collections.abc import Iterator
from itertools import islice

from tqdm import tqdm

from detkit.data.annotations import Annotations
from detkit.data.batches import EvaluationBatches
from detkit.data.dataset import Source
from detkit.data.loader import load
from detkit.errors import DataError, abridge
from detkit.evaluation.metrics import Kind, Metrics
from detkit.evaluation.scoring import Result, score
from detkit.inference.predictions import Prediction, predict
from detkit.models.detector import Detector
from detkit.structures.category import Id

log = logging.getLogger(__name__)
GPU_BATCH_SIZE = 8


class Evaluator:
    """The model's classes meet the file's categories by name, whatever their order and ids."""

    def __init__(self, model: Detector, truth: Annotations, images: Source, workers: int | None = None) -> None:
        self._category_ids = truth.first_ids()
        self.model, self.truth, self.workers = model, truth.with_categories(self._category_ids), workers
        self.kinds: list[Kind] = ["bbox", "segm"] if model.mask_head and truth.has_masks() else ["bbox"]
        batch_size = GPU_BATCH_SIZE if model.device.type == "cuda" else 1
        self._batches = EvaluationBatches(images, model.config.input, batch_size)
        names = [category.name for category in model.classes]
        if not self._category_ids.keys() & set(names):
            raise DataError(
                f"the model's classes ({abridge(names)}) are not the data's ({abridge(self._category_ids)})",
                truth.path,
                "score the data that the model was trained for, or set data.rename_classes.DATA_NAME=MODEL_NAME",
            )

    def __call__(self) -> Metrics:
        results: list[Result] = []
        best_score = 0.0
        predictions = self._predictions(self.workers)
        for image, prediction in tqdm(predictions, "evaluating", len(self.truth.images), leave=False, disable=None):
            results.extend(self._results(image, prediction))
            best_score = max(best_score, prediction.best_score)
        if not results:
            log.warning("there are no detections to score, so AP is 0; the highest score was %.3f", best_score)
        return score(self.truth, results, self.kinds, self.model.config.box_head.max_detections)

    def rehearse(self) -> None:
        """Take one batch through detection, masks and scoring, so that a fault shows before training.

        The threshold is 0, since an untrained model might detect nothing and leave most of the way untried.
        """
        first = islice(self._predictions(workers=0, threshold=0.0), len(self._batches.indices[0]))
        by_image = dict(first)
        results = [result for image, found in by_image.items() for result in self._results(image, found)]
        score(self.truth.with_images([image.id in by_image for image in self.truth.images]), results, self.kinds)

    def _predictions(self, workers: int | None, threshold: float | None = None) -> Iterator[tuple[Id, Prediction]]:
        self.model.eval()
        batches = load(self._batches, self.model.device, workers)
        for batch, indices in zip(batches, self._batches.indices, strict=True):
            sizes = [(height, width) for height, width in self._batches.dataset.sizes[indices].tolist()]
            ids = [self.truth.images[index].id for index in indices]
            yield from zip(ids, predict(self.model, batch, sizes, threshold), strict=True)

    def _results(self, image: Id, prediction: Prediction) -> Iterator[Result]:
        size, masks = prediction.size, prediction.masks
        for row, name in enumerate(prediction.names):
            if name in self._category_ids:
                x0, y0, x1, y1 = prediction.boxes[row].tolist()
                mask = masks[row].to_rle(size).encode(size) if masks else None
                confidence = float(prediction.scores[row])
                yield Result(image, self._category_ids[name], confidence, (x0, y0, x1 - x0, y1 - y0), mask)
