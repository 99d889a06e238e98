"""Cuts a large image into tiles to detect in, and puts their predictions together again."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from detkit.data.loading.collate import collate
from detkit.data.transforms.tiles import tile_windows, tiles_of
from detkit.inference.predictions import Prediction
from detkit.models.detector import DetectorLike
from detkit.progress import progress_bar
from detkit.structures.batch import Batch
from detkit.structures.instances import Sample
from detkit.structures.masks import Size


class TiledImage:
    """One image as overlapping tiles, for a model that has `input.tiles`.

    Predict on each of its `batches` or `pixels`, and hand all the tiles' predictions to `merge`.
    """

    def __init__(self, model: DetectorLike, sample: Sample) -> None:
        assert model.config.input.tiles
        self._model = model
        self._sample = sample
        self._windows = tile_windows(sample.size, model.config.input.tiles)

    def batches(self, batch_size: int) -> Iterator[tuple[Batch, list[Size]]]:
        """Each batch of tiles on the model's device, with the tiles' sizes before resizing."""
        tiles = tiles_of(self._sample, self._windows, self._model.config.input)
        progress = progress_bar("tiles", tiles, total=len(self._windows), leave=False, delay=3)
        remaining = iter(progress)

        tile_size = self._windows[0].size
        while samples := list(islice(remaining, batch_size)):
            batch = collate(samples, len(self._model.classes))
            yield batch.to(self._model.device), [tile_size] * len(samples)

    def pixels(self) -> Iterator[np.ndarray]:
        """Each tile before resizing, uint8 [h, w, bands]."""
        for x0, y0, x1, y1 in progress_bar("tiles", self._windows, total=len(self._windows), leave=False, delay=3):
            yield self._sample.image[y0:y1, x0:x1]

    def tile_threshold(self, threshold: float) -> float:
        """The threshold in each tile. A piece of an object may score low, and still belong to it."""
        return min(threshold, self._model.config.box_head.score_threshold)

    def merge(self, predictions: Sequence[Prediction]) -> Prediction:
        """The whole image's Prediction, from one for each tile in the order of `batches`."""
        # Imported here because it needs torchvision, which takes seconds to import.
        from detkit.inference.seams import merge_tiles

        nms_iou = self._model.config.box_head.nms_iou
        return merge_tiles(predictions, self._windows, self._sample.size, nms_iou)
