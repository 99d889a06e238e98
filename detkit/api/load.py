"""`detkit.load`: a trained model, ready to predict."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from detkit.api.threshold import Calibrated, WithFrameworksCaps, is_imported, stored_threshold
from detkit.config.resolver import DataPaths
from detkit.config.schema import Config
from detkit.config.source import read_overrides
from detkit.distributed.world import World
from detkit.engine.device import choose_device, move_to_device, warn_of_unseen_gpu
from detkit.errors import ConfigError, RunError, require_packages
from detkit.inference.backend import ImageDetector, TorchBackend, inference_batch_size
from detkit.inference.predictor import Predictor, assemble
from detkit.inference.runner import RunnerSettings
from detkit.inference.tta import TTASettings
from detkit.models.crowds import NO_GROWTH, Growth
from detkit.models.detector import Detector
from detkit.public import public
from detkit.weights.build import restore
from detkit.weights.file import Checkpoint
from detkit.weights.sources import is_onnx

if TYPE_CHECKING:
    from detkit.onnx.file import ExportedModel, RestoredOnnx

log = logging.getLogger(__name__)


ONNX_PACKAGES = ("onnx", "onnxruntime")


@public
def load(path: str | Path, overrides: Sequence[str] = (), *, device: str | torch.device | None = None) -> Predictor:
    """Open a weight file or an exported .onnx file as a function from images to their Predictions.

    `overrides` are KEY=VALUE texts. Unless they set `model.box_head.score_threshold`, the score threshold
    is the stored one; without one 0.5, or for imported weights their framework's. `device` is "cpu", "cuda"
    or "cuda:N"; by default it is the first GPU, if there is one. An ONNX file runs in `inference.runtime`.
    """
    if device is not None:
        overrides = [*overrides, f"device={json.dumps(str(device))}"]
    return open_predictor(path, overrides, in_python=True)


def open_predictor(
    path: str | Path, overrides: Sequence[str], threshold: float | None = None, in_python: bool = False
) -> Predictor:
    """As `load`. A `threshold` takes the place of the stored one.

    `in_python`, imported weights keep their framework's low threshold, and so give its detections.
    """
    chosen_at: tuple[float, ...] = (1.0,)  # the scales
    capped = None
    growth = Growth.unless_stated(read_overrides(overrides))
    if is_onnx(path):
        exported, config, _ = open_onnx(path, overrides)
        backend = onnx_backend(exported, config, growth)
        stored, seen = exported.threshold, exported.seen
    else:
        model, config, checkpoint = restore(path, overrides)
        backend = torch_backend(model, config, growth)
        stored, seen = stored_threshold(checkpoint, config), checkpoint.seen
        if in_python and is_imported(checkpoint):
            stored = config.model.box_head.score_threshold
            capped = assemble(torch_backend(model, config, NO_GROWTH), TTASettings.of(config, model.classes))
        chosen_at = checkpoint.config.inference.scales

    detector = assemble(backend, TTASettings.of(config, backend.model.classes))
    if capped:
        detector = WithFrameworksCaps(detector, capped, checkpoint.config.model.box_head.score_threshold)
    if threshold is None and _states_a_threshold(overrides):
        threshold = config.model.box_head.score_threshold
    if threshold is not None:
        return Predictor(detector, threshold, seen)

    if set(chosen_at) != set(config.inference.scales):
        log.info(
            "the stored threshold is for inference.scales=%s, so each image gets an extra pass at those scales; "
            "to avoid it, store a threshold for the new scales with `detkit eval --save`",
            list(chosen_at),
        )
        inference = config.inference.model_copy(update={"scales": chosen_at, "flip": False})
        views = TTASettings.of(config.model_copy(update={"inference": inference}), backend.model.classes)
        # `predict` asks for lower scores too, and then applies the stored threshold itself.
        detector = Calibrated(detector, assemble(backend, views), stored, always=not in_python)
    return Predictor(detector, stored, seen)


def threshold_for(checkpoint: Checkpoint, config: Config, overrides: Sequence[str]) -> float:
    """The threshold for an exported file, which has one view: the stored one, unless the user states one."""
    if _states_a_threshold(overrides):
        return config.model.box_head.score_threshold
    if checkpoint.threshold is not None and checkpoint.config.inference.scales != (1,):
        what = "the stored threshold was chosen with inference.scales, which an exported file leaves out"
        fix = "give --threshold, or export the copy from `detkit eval --save FILE 'inference.scales=[1]'`"
        raise ConfigError(what, "--threshold", fix)
    return stored_threshold(checkpoint, config)


def torch_backend(model: Detector, config: Config, growth: Growth) -> TorchBackend:
    """Move a model to the config's device, ready to detect."""
    warn_of_unseen_gpu(config.device)
    move_to_device(model, config.device)
    return TorchBackend(model, RunnerSettings.of(config), inference_batch_size(config, model.device), growth=growth)


def open_onnx(
    path: str | Path, overrides: Sequence[str], config: str | Path | None = None, data: DataPaths = None
) -> "RestoredOnnx":
    """As `restore`, for an ONNX file. Raises a DetkitError if the packages for that are missing."""
    require_packages(ONNX_PACKAGES, "an ONNX file")
    from detkit.onnx.file import restore_onnx

    return restore_onnx(path, overrides, config, data)


def onnx_backend(model: "ExportedModel", config: Config, growth: Growth, world: World | None = None) -> ImageDetector:
    """Start the config's runtime for an exported model."""
    from detkit.onnx.backend import CPU, RUNTIMES, OnnxBackend, TensorRt

    runtime = RUNTIMES[config.inference.runtime or ("openvino" if model.is_int8 else "onnxruntime")]
    device = CPU
    if runtime is TensorRt:
        if model.shape is None or model.is_int8:
            what = f"TensorRT does not take {'an int8 file' if model.is_int8 else 'a file for images of any size'}"
            raise ConfigError(what, "inference.runtime", "export the weights with --input-size, and without --int8")
        if config.device == "cpu":
            raise ConfigError("TensorRT does not run on a CPU", "device", "leave it out")
        if not torch.cuda.is_available():
            what = "TensorRT needs an NVIDIA GPU, and PyTorch sees none"
            raise RunError(what, "inference.runtime", "run `detkit doctor`, or choose onnxruntime or openvino")
        device = choose_device("cuda" if config.device == "auto" else config.device, world)
    elif config.device not in ("auto", "cpu"):
        fix = "leave it out, or set inference.runtime=tensorrt"
        raise ConfigError(f"detkit runs {runtime.NAME} on the CPU only", "device", fix)
    return OnnxBackend(model, runtime(model.graph, device), growth)


def _states_a_threshold(overrides: Sequence[str]) -> bool:
    return read_overrides(overrides).get("model.box_head.score_threshold") is not None
