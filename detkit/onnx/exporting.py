"""Traces a model and checks the result."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

import onnx
import torch
from google.protobuf.message import DecodeError

from detkit.config.model import ModelConfig
from detkit.config.schema import DataConfig
from detkit.errors import ConfigError, RunError, abridge
from detkit.inference.pixels import ImageLike
from detkit.inference.predictor import Predictor
from detkit.models.detector import Detector
from detkit.onnx.file import ExportedModel, without_paths
from detkit.onnx.shape import FixedShape
from detkit.onnx.tensorrt_limits import TOP_K_BELOW, tensorrt_faults
from detkit.onnx.tracing import trace_any_size, trace_fixed
from detkit.onnx.verification import drawn_images, verify

log = logging.getLogger(__name__)


def exported_model(
    predictor: Predictor,
    data: DataConfig,
    images: Sequence[ImageLike],
    shape: FixedShape | None,
    half: bool,
    for_tensorrt: bool,
) -> ExportedModel:
    """Export a predictor on the CPU, whose weights were trained on `data`.

    Raises a RunError unless onnxruntime agrees with PyTorch, on drawn images and on `images`.
    The predictor's keypoint head is left with `decode="exact"`, which is what the file does.
    """
    model = predictor.model
    if shape:
        shape.require_room_for_tiles(model.config.input)
        _require_few_slots(model.config)
    _use_exact_keypoint_decoding(model)

    test_images = {_name_of(image, index): predictor.pixels(image) for index, image in enumerate(images)}
    test_images |= drawn_images(model.config.input)

    graph = _trace(model, shape, half)
    exported = ExportedModel(graph, model.config, model.classes, predictor.threshold, without_paths(data))
    verify(exported, predictor, test_images, for_tensorrt)

    if for_tensorrt and (faults := tensorrt_faults(graph)):
        log.warning("TensorRT may refuse this file, which goes beyond what it documents: %s", abridge(faults))
    if shape:
        shape.warn_of_another_scale(model.config.input)
    if model.config.input.tiles:
        log.warning("the file takes one tile at a time: `detkit predict` cuts them, and your own code has to")
    return exported


def is_export_of(predictor: Predictor, path: Path) -> bool:
    """Whether a file is this predictor's, by its metadata and the biases of the RPN's predictor."""
    try:
        exported = onnx.load(path, load_external_data=False)
        metadata = {entry.key: entry.value for entry in exported.metadata_props}
        described = [json.loads(metadata[key]) for key in ("classes", "threshold")]
    except (DecodeError, KeyError, ValueError):
        return False
    if exported.producer_name != "detkit" or described != [predictor.classes, predictor.threshold]:
        return False

    stored = {tensor.raw_data for tensor in exported.graph.initializer}
    biases = [tensor for name, tensor in predictor.model.rpn.named_parameters() if name.endswith("predictor.bias")]
    return bool(biases) and all(bias.detach().numpy().tobytes() in stored for bias in biases)


def _name_of(image: ImageLike, index: int) -> str:
    return str(image) if isinstance(image, str | Path) else f"item {index} of `images`"


def _require_few_slots(config: ModelConfig) -> None:
    counts = {
        "model.rpn.test_proposals.per_level": config.rpn.test_proposals.per_level,
        "model.rpn.test_proposals.per_image": config.rpn.test_proposals.per_image,
        "model.box_head.max_detections": config.box_head.max_detections,
    }
    for key, count in counts.items():
        if count >= TOP_K_BELOW:
            what = f"a fixed file cannot rank {count} boxes: TensorRT's TopK keeps fewer than {TOP_K_BELOW}"
            raise ConfigError(what, key, f"add {key}={TOP_K_BELOW - 1}, or leave out --input-size")


def _use_exact_keypoint_decoding(model: Detector) -> None:
    """torchvision's decoding resizes each heatmap to its box, which a graph cannot do."""
    head = model.keypoint_head
    if head is None or head.config.decode == "exact":
        return

    log.warning("the file finds keypoints as model.keypoint_head.decode=exact does, which moves them slightly")
    head.config = head.config.model_copy(update={"decode": "exact"})
    model.config = model.config.model_copy(update={"keypoint_head": head.config})


def _trace(model: Detector, shape: FixedShape | None, half: bool) -> onnx.ModelProto:
    log.info("tracing the model, which takes up to a minute or two")
    try:
        return trace_fixed(model, shape, half) if shape else trace_any_size(model)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip()
        first_line = cause.partition("\n")[0]
        fix = "upgrade torch and onnxscript" if shape else "give --input-size, or upgrade torch and onnxscript"
        raise RunError(f"the model cannot be traced: {first_line}", "detkit export", fix) from error
