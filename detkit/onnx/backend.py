"""The ONNX back end: runs an exported model on images."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch

from detkit.config.input import InputConfig
from detkit.data.transforms.resize import resize
from detkit.inference.backend import Found, ImageDetector, batched, unlabelled
from detkit.inference.predictions import prediction_of
from detkit.onnx.file import THRESHOLD, ExportedModel
from detkit.onnx.runtimes import Arrays, Runtime
from detkit.structures.batch import Detections
from detkit.structures.instances import Sample
from detkit.structures.masks import Size


class OnnxBackend(ImageDetector):
    """Runs `model` in `runtime`, on as many images at a time as its graph takes. They keep their order."""

    model: ExportedModel

    def __init__(self, model: ExportedModel, runtime: Runtime) -> None:
        self.model = model
        self._runtime = runtime

    def __call__(self, samples: Iterable[Sample], threshold: float) -> Iterator[Found]:
        for batch in batched(enumerate(samples), self.model.images_per_run):
            inputs, sizes_in_outputs = graph_inputs(self.model, [sample.image for _, sample in batch], threshold)
            detections = _as_detections(self._runtime(inputs))
            for row, (index, sample) in enumerate(batch):
                yield Found(index, prediction_of(self.model, detections, row, sample.size, sizes_in_outputs[row]))


def graph_inputs(model: ExportedModel, images: Sequence[np.ndarray], threshold: float) -> tuple[Arrays, list[Size]]:
    """The inputs for one run, and the size that each image has in the pixels of the outputs."""
    inputs = {THRESHOLD: np.array(threshold, np.float32)}
    config = model.config.input
    if model.shape:
        batch = model.shape.batch_of(images, config)
        return inputs | {"images": batch.images.numpy(), "sizes": batch.sizes.int().numpy()}, batch.sizes.tolist()

    (image,) = images
    if model.has_added_tiles:
        tile = resize(unlabelled(image), config)
        return inputs | {"image": _on_a_square(tile, config)}, [tile.size]
    return inputs | {"image": np.ascontiguousarray(image)}, [image.shape[:2]]


def _on_a_square(tile: Sample, config: InputConfig) -> np.ndarray:
    """The tile in the top left of a square of `short_side`, which the graph's own resizing leaves as it is.

    The rest has the mean colour, which normalising turns into zeros, like the padding of a batch.
    """
    mean = config.for_each_channel(config.mean)
    colour = np.round(mean[::-1] if config.channels == "bgr" else mean).clip(0, 255)
    square = np.full((config.short_side, config.short_side, config.bands), colour, np.uint8)
    height, width = tile.size
    square[:height, :width] = tile.image
    return square


def _as_detections(outputs: Arrays) -> Detections:
    if "counts" not in outputs:  # an any-size file's outputs are [N, ...], for one image
        outputs = {name: rows[None] for name, rows in outputs.items()} | {"counts": np.array([len(outputs["scores"])])}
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
