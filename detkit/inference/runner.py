"""Runs a model on batches: in the device's precision, within its memory, and as CUDA graphs where they pay."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from detkit.config.schema import Config
from detkit.distributed.world import World
from detkit.fast.precision import DTYPES, choose_precision
from detkit.inference.detection import Detected, DetectionGraphs, can_be_captured, detect
from detkit.inference.fitting import MemoryFitter
from detkit.memory import release_memory, unless_out_of_memory, using_device
from detkit.models.crowds import NO_GROWTH, Growth
from detkit.models.detector import Detector, folded_copy
from detkit.models.roi_heads.box_head import LOWEST_EXTRA_SCORE
from detkit.structures.batch import Batch, Detections

log = logging.getLogger(__name__)
GRAPH_AFTER = 1000  # images of one shape. With fewer, a graph would not win back the time of its check
OVERFLOW_WARNING = "the model's outputs were not finite in half precision, so such images are done again in fp32"


@dataclass(frozen=True)
class RunnerSettings:
    """The config's `fast_paths`, `inference.precision` and `model.bf16_on_cpu`."""

    fast_paths: str = "auto"
    precision: str = "auto"
    bf16_on_cpu: bool = False

    @classmethod
    def of(cls, config: Config) -> RunnerSettings:
        return cls(config.fast_paths, config.inference.precision, config.model.bf16_on_cpu)

    def resolved(self, device: torch.device, world: World | None = None) -> RunnerSettings:
        """With a precision in place of `auto`. With a `world`, call it on every rank."""
        if self.precision == "auto" and self.fast_paths == "off":
            return replace(self, precision="fp32")
        return replace(self, precision=choose_precision(self.precision, device, world, None, self.bf16_on_cpu))

    def in_training(self, trained_in: str, device: torch.device) -> RunnerSettings:
        """For validation within a run, where `auto` on a GPU is the training's precision."""
        if self.precision == "auto" and self.fast_paths != "off" and device.type == "cuda":
            return replace(self, precision=trained_in)
        return self.resolved(device)

    def dtype(self, device: torch.device) -> torch.dtype:
        return DTYPES[self.resolved(device).precision]


class Runner:
    """Does what `model.detect` does. Threads may share one, and it follows a model that is moved or changed.

    For a model that `is_training`, it also computes the losses. `free_memory` is as for a MemoryFitter.
    """

    def __init__(
        self,
        model: Detector,
        settings: RunnerSettings,
        is_training: bool = False,
        free_memory: Callable[[], bool] | None = None,
        growth: Growth = NO_GROWTH,
    ) -> None:
        self.model = model
        self.settings = settings
        self._is_training = is_training
        self._growth = growth
        self._fitter = MemoryFitter(model, free_memory)
        self._has_overflowed = False

        self._lock = threading.Lock()  # for all below
        self._tensors = [*model.parameters(), *model.buffers()]
        self._folded_version: object = None
        self._folded = model
        self._graphs: DetectionGraphs | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.model, self.settings, False, None, self._growth)  # a lock and a graph cannot be pickled

    def __call__(self, batch: Batch, threshold: float) -> Detected:
        """Find the objects that score above `threshold`. The detections are on the CPU."""
        with using_device(self.model.device):
            parts = self._fitter.in_parts(partial(self._detect_finite, threshold=threshold), batch)
        if len(parts) == 1:  # as usual; joining would copy all the masks
            return parts[0]

        by_image = [part.losses for part in parts for _ in part.detections.boxes]
        losses = {name: torch.stack([row[name] for row in by_image]).mean() for name in by_image[0]}
        return Detected(Detections.joined([part.detections for part in parts]), losses)

    def _detect_finite(self, batch: Batch, threshold: float) -> Detected:
        """Only this batch falls back to float32, so that no result depends on the images before it or on the ranks."""
        batch = batch.to(self.model.device)  # only here, since this copy can run out of memory too
        dtype = self.settings.dtype(self.model.device)
        detected = self._detect(batch, threshold, dtype)
        if dtype == torch.float32 or detected.detections.is_finite:
            return detected

        if not self._has_overflowed:
            log.warning(OVERFLOW_WARNING)
            self._has_overflowed = True
        return self._detect_eagerly(self.model, batch, threshold, torch.float32)

    def _detect(self, batch: Batch, threshold: float, dtype: torch.dtype) -> Detected:
        wants_graphs = self.settings.fast_paths != "off" and can_be_captured(self.model)
        weights_change = self._is_training or self.model.training
        if weights_change or (dtype == torch.float32 and not wants_graphs):
            return self._detect_eagerly(self.model, batch, threshold, dtype)

        # Outside inference mode, or the graphs' inputs could be filled only inside it.
        with self._lock, torch.inference_mode(False):
            self._update_folded_copy(dtype, wants_graphs)
            if self._graphs and self._graphs.inputs:
                # The graphs' memory is lost to all else, so they go before the batch is halved.
                if detected := unless_out_of_memory(partial(self._detect_folded, batch, threshold, dtype)):
                    return detected
                log.info("going on without CUDA graphs: their memory is needed")
                self._graphs = None
                release_memory()
            return self._detect_folded(batch, threshold, dtype)

    def _detect_folded(self, batch: Batch, threshold: float, dtype: torch.dtype) -> Detected:
        if self._graphs and self._graphs.accepts(batch):
            detected = _on_cpu(self._graphs(batch, threshold))
            if not self._needs_larger_caps(detected.detections):
                return detected
        return self._detect_eagerly(self._folded, batch, threshold, dtype)

    def _needs_larger_caps(self, detections: Detections) -> bool:
        """A graph's shapes are fixed, so a batch with a crowded image is done again in eager mode."""
        if detections.cut_scores is None:
            return False
        cut_score = float(detections.cut_scores.max())
        return cut_score == torch.inf or (self._growth.detections and cut_score > LOWEST_EXTRA_SCORE)

    def _detect_eagerly(self, model: Detector, batch: Batch, threshold: float, dtype: torch.dtype) -> Detected:
        return _on_cpu(detect(model, batch, threshold, dtype, with_losses=self._is_training, growth=self._growth))

    def _update_folded_copy(self, dtype: torch.dtype, wants_graphs: bool) -> None:
        version = [_version_of(tensor) for tensor in self._tensors]
        if version == self._folded_version:
            return
        self._graphs = None
        self._folded = folded_copy(self.model, dtype)
        if wants_graphs:
            after = 0 if self.settings.fast_paths == "always" else GRAPH_AFTER
            self._graphs = DetectionGraphs(self._folded, dtype, after, self._growth)
        self._folded_version = version


def _on_cpu(detected: Detected) -> Detected:
    return detected._replace(detections=detected.detections.to("cpu"))


def _version_of(tensor: torch.Tensor) -> tuple[int, int | None]:
    """A value that changes when the tensor is moved or written to."""
    if tensor.is_inference():  # such a tensor does not count its changes
        return tensor.data_ptr(), None
    # PyTorch counts the changes to a tensor in `_version`, and has no public way to ask.
    return tensor.data_ptr(), tensor._version
