"""An ONNX file as a function from images to Predictions."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
import torch

from detkit.inference.predictions import Prediction, prediction_of
from detkit.inference.predictor import Predictor
from detkit.inference.tiling import TiledImage
from detkit.onnx.file import THRESHOLD, ExportedModel
from detkit.onnx.runtimes import Arrays, Runtime
from detkit.structures.batch import Detections
from detkit.structures.instances import Sample
from detkit.structures.masks import Size
from detkit.structures.threshold import checked_threshold


@dataclass(frozen=True)
class OnnxPredictor(Predictor):
    """A Predictor whose model is an exported graph, as `detkit.load` returns it for an ONNX file."""

    model: ExportedModel  # type: ignore[assignment]
    runtime: Runtime = field(kw_only=True)

    @classmethod
    def of(cls, model: ExportedModel, runtime: Runtime, threshold: float) -> "OnnxPredictor":
        return cls(model, threshold, batch_size=model.shape.batch if model.shape else 1, runtime=runtime)

    def stream(self, samples: Iterable[Sample], threshold: float | None = None) -> Iterator[tuple[Sample, Prediction]]:
        """Yield each sample with its Prediction, in order."""
        threshold = checked_threshold(self.threshold if threshold is None else threshold)
        if self.model.config.input.tiles:
            for sample in samples:
                yield sample, self._predict_in_tiles(sample, threshold)
            return

        remaining = iter(samples)
        while batch := list(islice(remaining, self.batch_size)):
            yield from zip(batch, self.wholes([sample.image for sample in batch], threshold), strict=True)

    def whole(self, pixels: np.ndarray, threshold: float) -> Prediction:
        return self.wholes([pixels], threshold)[0]

    def wholes(self, images: Sequence[np.ndarray], threshold: float) -> list[Prediction]:
        """Detect in at most `batch_size` images, uint8 [H, W, bands], in one run and without tiles."""
        inputs, sizes_in_outputs = graph_inputs(self.model, images, threshold)
        outputs = self.runtime(inputs)
        detections = _of_a_batch(outputs) if self.model.shape else _of_one_image(outputs)
        return [
            prediction_of(self.model, detections, index, image.shape[:2], sizes_in_outputs[index])
            for index, image in enumerate(images)
        ]

    def _predict_in_tiles(self, sample: Sample, threshold: float) -> Prediction:
        tiled = TiledImage(self.model, sample)
        tiles = tiled.pixels()
        predictions: list[Prediction] = []
        while batch := list(islice(tiles, self.batch_size)):
            predictions += self.wholes(batch, tiled.tile_threshold(threshold))
        return tiled.merge(predictions).above(threshold)


def graph_inputs(model: ExportedModel, images: Sequence[np.ndarray], threshold: float) -> tuple[Arrays, list[Size]]:
    """The inputs for one run, and the size that each image has in the pixels of the outputs."""
    inputs = {THRESHOLD: np.array(threshold, np.float32)}
    if model.shape is None:
        (image,) = images
        return inputs | {"image": np.ascontiguousarray(image)}, [image.shape[:2]]

    batch = model.shape.batch_of(images, model.config.input)
    return inputs | {"images": batch.images.numpy(), "sizes": batch.sizes.int().numpy()}, batch.sizes.tolist()


def _of_one_image(outputs: Arrays) -> Detections:
    """An any-size file's outputs [N, ...] as a batch of one."""
    counts = np.array([len(outputs["scores"])])
    return _of_a_batch({name: rows[None] for name, rows in outputs.items()} | {"counts": counts})


def _of_a_batch(outputs: Arrays) -> Detections:
    tensors = {name: torch.from_numpy(array) for name, array in outputs.items()}
    slots = torch.arange(tensors["scores"].shape[1])
    return Detections(
        boxes=tensors["boxes"],
        scores=tensors["scores"],
        labels=tensors["labels"].long(),
        valid=slots < tensors["counts"][:, None],
        masks=tensors.get("masks"),
        keypoints=tensors.get("keypoints"),
    )
