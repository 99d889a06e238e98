"""`detkit.load`: a trained model, ready to predict."""

import json
import logging
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from detkit.config.resolver import DataPaths
from detkit.config.schema import Config
from detkit.config.source import read_overrides
from detkit.distributed.world import World
from detkit.engine.device import choose_device, move_to_device, warn_of_unseen_gpu
from detkit.errors import ConfigError, DetkitError, RunError, abridge
from detkit.inference.backend import ImageDetector, TorchBackend, inference_batch_size
from detkit.inference.predictor import Predictor, assemble
from detkit.inference.runner import RunnerSettings
from detkit.inference.tta import TTASettings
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

    `overrides` are KEY=VALUE texts. Unless they set `model.box_head.score_threshold`, the score
    threshold is the one that gave the best F1 in training. `device` is "cpu", "cuda" or "cuda:N";
    by default it is the first GPU, if there is one. An ONNX file runs in `inference.runtime`.
    """
    if device is not None:
        overrides = [*overrides, f"device={json.dumps(str(device))}"]
    if is_onnx(path):
        exported, config, _ = open_onnx(path, overrides)
        threshold = config.model.box_head.score_threshold if _states_a_threshold(overrides) else exported.threshold
        return Predictor(onnx_detector(exported, config), threshold)

    model, config, checkpoint = restore(path, overrides)
    threshold = threshold_for(checkpoint, config, overrides)
    return Predictor(torch_detector(model, config, TTASettings.of(config, model.classes)), threshold)


def threshold_for(checkpoint: Checkpoint, config: Config, overrides: Sequence[str]) -> float:
    """The stored score threshold, unless the user states one or the weights have none."""
    if checkpoint.threshold is None or _states_a_threshold(overrides):
        return config.model.box_head.score_threshold
    _warn_of_other_scores(config, checkpoint.config, checkpoint.threshold)
    return checkpoint.threshold


def torch_detector(model: Detector, config: Config, tta: TTASettings | None) -> ImageDetector:
    """Move a model to the config's device, ready to detect."""
    warn_of_unseen_gpu(config.device)
    move_to_device(model, config.device)
    return assemble(TorchBackend(model, RunnerSettings.of(config), inference_batch_size(config, model.device)), tta)


def open_onnx(
    path: str | Path, overrides: Sequence[str], config: str | Path | None = None, data: DataPaths = None
) -> "RestoredOnnx":
    """As `restore`, for an ONNX file. Raises a DetkitError if the packages for that are missing."""
    require_packages(ONNX_PACKAGES, "an ONNX file")
    from detkit.onnx.file import restore_onnx

    return restore_onnx(path, overrides, config, data)


def onnx_detector(model: "ExportedModel", config: Config, world: World | None = None) -> ImageDetector:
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
    return assemble(OnnxBackend(model, runtime(model.graph, device)), TTASettings.of(config, model.classes))


def require_packages(names: Sequence[str], purpose: str) -> None:
    """Raise a DetkitError unless these packages of an extra are installed."""
    if missing := [name for name in names if not find_spec(name)]:
        raise DetkitError(f"{purpose} needs {abridge(missing)}", fix=f"pip install {' '.join(names)}")


def _states_a_threshold(overrides: Sequence[str]) -> bool:
    return read_overrides(overrides).get("model.box_head.score_threshold") is not None


def _warn_of_other_scores(config: Config, trained: Config, threshold: float) -> None:
    """The stored threshold suits the scores as they were in the run's evaluation."""
    is_changed = {
        "model.mask_head.rescore": config.model.rescores != trained.model.rescores,
        "inference.flip": config.inference.flip != trained.inference.flip,
        "inference.scales": config.inference.scales != trained.inference.scales,
    }
    if keys := [key for key, changed in is_changed.items() if changed]:
        log.warning(
            "the stored threshold, %.3g, was chosen with another %s; for these scores, "
            "`detkit eval` with the same settings reports the best one",
            threshold,
            " and ".join(keys),
        )
