"""Traces the detector's own code into an ONNX graph. The score threshold is one of its inputs."""

from collections.abc import Sequence
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from detkit.data.loading.padding import PAD_TO
from detkit.models.detector import Detector
from detkit.models.folding import folded_copy
from detkit.onnx.constants import fold_constants
from detkit.onnx.network import AnySizeNetwork, FixedNetwork
from detkit.onnx.ops import OPSET, TRANSLATIONS, OnnxOps
from detkit.onnx.preprocessing import Preprocessing
from detkit.onnx.quiet import quiet
from detkit.onnx.rewrites import rewrite
from detkit.onnx.shape import FixedShape

PREPARED = ["padded", "resized", "size"]  # what the preprocessing hands to the network


def trace_any_size(model: Detector) -> onnx.ModelProto:
    """The graph from an `image` of any size and a `threshold` to the outputs of `AnySizeNetwork`."""
    network = AnySizeNetwork(_exportable(model))
    size = torch.tensor([11 * PAD_TO, 13 * PAD_TO])
    padded = torch.zeros(1, *size.tolist(), model.config.input.bands)
    example = dict(zip(PREPARED, (padded, size, size.clone()), strict=True), threshold=torch.tensor(0.5))

    rows = PAD_TO * torch.export.Dim("rows", min=1, max=4096)
    columns = PAD_TO * torch.export.Dim("columns", min=1, max=4096)
    back = trace(network, example, network.object_outputs, ({1: rows, 2: columns}, None, None, None))
    for output in back.graph.output:
        output.type.tensor_type.shape.dim[0].dim_param = "objects"

    prefix = "preprocessing/"
    front = trace_preprocessing(Preprocessing(model.config.input), model.config.input.bands)
    del front.graph.value_info[:]  # its unknown lengths have the same names as others in the network
    front = onnx.compose.add_prefix(front, prefix, rename_inputs=False)
    links = [(prefix + name, name) for name in PREPARED]
    return onnx.compose.merge_models(front, back, links, name="detkit")


def trace_preprocessing(preprocessing: Preprocessing, bands: int) -> onnx.ModelProto:
    """The graph from `image`, uint8 [height, width, bands], to what is `PREPARED`."""
    example = {"image": torch.zeros(333, 411, bands, dtype=torch.uint8)}
    return trace(preprocessing, example, PREPARED, ({0: "height", 1: "width"},))


def trace_fixed(model: Detector, shape: FixedShape, half: bool) -> onnx.ModelProto:
    """The graph of `FixedNetwork` for one shape. With `half`, its layers compute in float16."""
    exportable = _exportable(model)
    if half:
        _halve(exportable)
    network = FixedNetwork(exportable)
    example = {
        "images": torch.zeros(*shape, model.config.input.bands, dtype=torch.uint8),
        "sizes": torch.ones(shape.batch, 2, dtype=torch.int32),
        "threshold": torch.tensor(0.5),
    }
    return fold_constants(trace(network, example, ["counts", *network.object_outputs]))


def _exportable(model: Detector) -> Detector:
    """A copy with ONNX's ops, and its BatchNorm layers folded while they are still float32."""
    copy = Detector(model.config, model.classes, OnnxOps())
    copy.load_state_dict(model.state_dict())
    return folded_copy(copy, torch.float32).to(memory_format=torch.contiguous_format)


def _halve(model: Detector) -> None:
    """Make the layers float16. The heads turn their outputs into float32 before any geometry."""
    for part in (model.backbone, model.neck, model.rpn.head, model.box_head, *model.object_heads):
        part.half()
    model.backbone = nn.Sequential(_ToHalf(), model.backbone)


class _ToHalf(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.half()


def trace(
    module: nn.Module, example: dict[str, Tensor], outputs: Sequence[str], dynamic_shapes: Any = None
) -> onnx.ModelProto:
    """The graph of a module, whose inputs are named as in the `example` of them."""
    # The exporter's notes are for its own developers. What counts is the check on its result.
    with quiet("torch.onnx", "onnxscript", "onnx_ir"), torch.no_grad():
        program = torch.onnx.export(
            module.eval(),
            tuple(example.values()),
            dynamic_shapes=dynamic_shapes,
            input_names=list(example),
            output_names=outputs,
            opset_version=OPSET,
            custom_translation_table=TRANSLATIONS,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    traced = program.model_proto
    rewrite(traced.graph)
    return traced
