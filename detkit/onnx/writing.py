"""Joins the preprocessing and the network into one file, which is written only if it passes its check."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

import onnx
import torch

from detkit.errors import RunError
from detkit.files import write_bytes
from detkit.inference.predictor import Predictor
from detkit.models.detector import Detector
from detkit.onnx.network import INPUTS, network
from detkit.onnx.preprocessing import preprocessing
from detkit.onnx.verification import trial_images, verify

log = logging.getLogger(__name__)
FORMAT_VERSION = 1


def write_onnx(predictor: Predictor, path: Path, images: Sequence[str | Path]) -> None:
    _decode_exactly(predictor.model)
    trials = {str(image): predictor.pixels(image) for image in images} | trial_images(predictor.model.config.input)
    predictor(next(iter(trials.values())))  # a bad threshold shows before the long part
    log.info("tracing the model, which takes a minute or two")
    try:
        traced = network(predictor.model)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise RunError(f"the model cannot be traced: {cause}", path, "upgrade torch and onnxscript") from error
    # At its own threshold a good model finds nothing in the drawn images, which would prove little.
    compared = verify(_whole(predictor, traced, 0.0), predictor, 0.0, trials)
    compared += verify(
        content := _whole(predictor, traced, predictor.threshold), predictor, predictor.threshold, trials
    )
    log.info("onnxruntime agrees with PyTorch on %d detections in %d images", compared, len(trials))
    if predictor.model.config.input.tiles:
        log.warning("the file does not cut an image into tiles: give it one tile at a time")
    write_bytes(path, content)


def _decode_exactly(model: Detector) -> None:
    """The other way resizes each heatmap to its box, which a graph cannot do."""
    if (head := model.keypoint_head) and head.config.decode != "exact":
        log.warning("the file finds keypoints as model.keypoint_head.decode=exact does, which moves them slightly")
        head.config = head.config.model_copy(update={"decode": "exact"})
        model.config = model.config.model_copy(update={"keypoint_head": head.config})


def _whole(predictor: Predictor, traced: onnx.ModelProto, threshold: float) -> bytes:
    model = predictor.model
    first = preprocessing(model.config.input, threshold)
    first.ir_version = traced.ir_version = min(first.ir_version, traced.ir_version)
    first = onnx.compose.add_prefix(first, "preprocessing/", rename_inputs=False)
    whole = onnx.compose.merge_models(
        first, traced, [(f"preprocessing/{name}", name) for name in INPUTS], name="detkit", producer_name="detkit"
    )
    for output in whole.graph.output:
        output.type.tensor_type.shape.dim[0].dim_param = "objects"
    for node in whole.graph.node:
        del node.metadata_props[:]  # stack traces, with this machine's paths
    metadata = {
        "format_version": FORMAT_VERSION,
        "classes": predictor.classes,
        "category_ids": [category.id for category in model.classes],
        "keypoints": predictor.keypoints,
        "threshold": threshold,
        "input": model.config.input.model_dump(mode="json"),
    }
    onnx.helper.set_model_props(
        whole, {name: json.dumps(value, ensure_ascii=False) for name, value in metadata.items()}
    )
    return whole.SerializeToString()
