"""One pass of a detector in a given precision, eagerly or as a CUDA graph."""

from collections import Counter
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from detkit.fast.check import Results, compare, excerpt, passes_check
from detkit.fast.graph import GraphPool, Shape, cudnn_benchmark
from detkit.fast.precision import autocast
from detkit.models.crowds import NO_GROWTH, Growth
from detkit.models.detector import Detector
from detkit.models.losses import named_losses
from detkit.ops.cpu.onednn import fast_products
from detkit.ops.cuda.kernel import is_nvidia
from detkit.structures.batch import Batch, Detections
from detkit.structures.pyramid import Pyramid

MOST_SHAPES = 8  # that get a graph


class Detected(NamedTuple):
    """A batch's detections, which are not `is_finite` if half precision has overflowed."""

    detections: Detections
    losses: dict[str, Tensor]  # each []; empty unless they were asked for


@torch.no_grad()
def detect(
    model: Detector,
    batch: Batch,
    threshold: float | Tensor,
    dtype: torch.dtype,
    static: bool = False,
    with_losses: bool = False,
    growth: Growth = NO_GROWTH,
) -> Detected:
    """As `model.detect`, under autocast. `static` and `growth` are as for `model.detections`."""
    with fast_products(model.device), autocast(model.device, dtype):
        pyramid = model.features(batch)
        losses = named_losses(model.losses(pyramid, batch, static)) if with_losses else {}
        detections = model.detections(pyramid, batch, threshold, static, growth)

    if dtype != torch.float32:
        detections = replace(detections, is_finite=is_all_finite(pyramid, detections, *losses.values()))
    return Detected(detections, losses)


def is_all_finite(pyramid: Pyramid, detections: Detections, *others: Tensor) -> Tensor:
    """bool []. float16 ends at 65504, and an overflow would pass for an image without objects."""
    outputs = (pyramid.pixels, detections.masks, detections.keypoints, *others)
    sums = [output.sum(dtype=torch.float32) for output in outputs if output is not None]
    assert detections.is_finite is not None
    return detections.is_finite & torch.stack(sums).sum().isfinite()


def can_be_captured(model: Detector) -> bool:
    """Whether detecting is on an NVIDIA GPU, runs none of a user's Python, and reads nothing from the device."""
    config = model.config
    if not is_nvidia(model.device) or config.has_own_features or config.has_own_heads:
        return False
    decodes_in_a_loop = config.keypoint_head and config.keypoint_head.decode == "torchvision"
    return not decodes_in_a_loop and model.ops.choice != "portable"


class DetectionGraphs:
    """Replays `detect` for each batch shape that passes its check, after `after` images of that shape."""

    def __init__(self, model: Detector, dtype: torch.dtype, after: int, growth: Growth = NO_GROWTH) -> None:
        self._model = model
        self._dtype = dtype
        self._after = after
        self._growth = growth
        self._images_seen: Counter[Shape] = Counter()
        self._has_failed = False
        self._pool = GraphPool()

        # A graph reads its inputs from fixed addresses, so each call copies them into these.
        self.inputs: dict[Shape, Batch] = {}
        self._threshold = torch.zeros((), device=model.device)

    def accepts(self, batch: Batch) -> bool:
        """Whether the batch's shape has a graph. It counts the batch, and runs the check when that is due."""
        shape = tuple(batch.images.shape)
        if shape in self.inputs or self._has_failed or len(self.inputs) >= MOST_SHAPES:
            return shape in self.inputs

        self._images_seen[shape] += len(batch.images)
        if self._images_seen[shape] <= self._after:
            return False
        check = partial(_check_graph, self._model, self._dtype, batch, self._growth)
        self._has_failed = not passes_check(check, self._model.device, f"batches of {shape[2]} x {shape[1]} px")
        return not self._has_failed

    def __call__(self, batch: Batch, threshold: float) -> Detected:
        """The next call overwrites the result's tensors."""
        shape = tuple(batch.images.shape)
        if shape not in self.inputs:
            self.inputs[shape] = replace(batch, images=batch.images.clone(), sizes=batch.sizes.clone())
        static = self.inputs[shape]
        static.images.copy_(batch.images)
        static.sizes.copy_(batch.sizes)
        self._threshold.fill_(threshold)
        work = partial(detect, self._model, static, self._threshold, self._dtype, static=True, growth=self._growth)
        with cudnn_benchmark(True):
            return self._pool.run(shape, work)


def _check_graph(model: Detector, dtype: torch.dtype, batch: Batch, growth: Growth) -> None:
    graphs = DetectionGraphs(model, dtype, after=0, growth=growth)
    # Capture other pixels and another threshold, so that a graph which keeps either gives wrong results.
    for _ in range(2):
        graphs(replace(batch, images=255 - batch.images), 0.5)

    def results(detected: Detected) -> Results:
        tensors = detected.detections.tensors()
        if "cut_scores" in tensors:  # the only one that may be infinite
            tensors["cut_scores"] = tensors["cut_scores"].clamp(max=1)
        return {f"detections' {name}": excerpt(tensor) for name, tensor in tensors.items()}

    eager = partial(detect, model, batch, 0.0, dtype, static=True, growth=growth)
    compare(lambda: results(graphs(batch, 0.0)), lambda: results(eager()))
