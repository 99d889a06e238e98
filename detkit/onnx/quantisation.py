"""Quantises a graph's layers to int8 with NNCF, which is OpenVINO's calibration tool.

The heads' output layers, the norms and all geometry stay float32.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import redirect_stdout
from dataclasses import replace

import numpy as np
import onnx

from detkit.data.loading.dataset import Source
from detkit.data.transforms.geometry import tile_windows
from detkit.errors import RunError
from detkit.inference.backend import batched
from detkit.onnx.backend import graph_inputs
from detkit.onnx.file import ExportedModel
from detkit.quiet import quiet

CALIBRATION_IMAGES = 64


def quantised(model: ExportedModel, source: Source) -> ExportedModel:
    """The model with int8 layers, whose ranges come from images that are spread over `source`."""
    import nncf

    runs = []
    for batch in batched(_calibration_images(model, source), model.images_per_run):
        filled = [batch[index % len(batch)] for index in range(model.images_per_run)]
        runs.append(graph_inputs(model, filled, model.config.box_head.score_threshold)[0])

    nodes = model.graph.graph.node
    layers = {node.name for node in _layers(model.graph.graph)}
    ignored = nncf.IgnoredScope(names=[node.name for node in nodes if node.name not in layers], validate=False)
    try:
        # It lists each node that it leaves alone, looks for a CUDA compiler, and draws progress bars.
        with quiet("nncf", "torch.utils.cpp_extension"), redirect_stdout(io.StringIO()):
            graph = nncf.quantize(
                model.graph,
                nncf.Dataset(runs),
                preset=nncf.QuantizationPreset.MIXED,  # what follows a ReLU gets all 8 bits
                subset_size=len(runs),
                ignored_scope=ignored,
            )
    except Exception as error:  # most of its errors are not its own kind
        what = f"NNCF cannot quantise the model: {type(error).__name__}: {error}"
        raise RunError(what, "--int8", "upgrade nncf, or leave out --int8") from error
    return replace(model, graph=graph)


def _calibration_images(model: ExportedModel, source: Source) -> Iterator[np.ndarray]:
    """Whole images, or for a model with tiles a few tiles of each."""
    count = min(len(source), CALIBRATION_IMAGES)
    tiles = model.config.input.tiles
    for index in _spread(len(source), count):
        sample = source.sample(index)
        if not tiles:
            yield sample.image
            continue

        windows = tile_windows(sample.size, tiles)
        for position in _spread(len(windows), CALIBRATION_IMAGES // count):
            x0, y0, x1, y1 = windows[position]
            yield sample.image[y0:y1, x0:x1].copy()  # or the whole image would stay in memory


def _spread(length: int, count: int) -> list[int]:
    """At most `count` evenly spaced positions in a list of `length`."""
    return np.unique(((np.arange(count) + 0.5) * length / count).astype(int)).tolist()


def _layers(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    """The nodes to run in int8: the weighted layers, and what lies between two of a ResNet's."""
    weights = {tensor.name for tensor in graph.initializer}
    producers = {name: node for node in graph.node for name in node.output}
    pooled = [node.input[0] for node in graph.node if node.op_type == "RoiAlign"]
    before_heads = _ancestors(pooled, producers)
    before_a_relu = {node.input[0] for node in graph.node if node.op_type == "Relu"}

    def has_weights(node: onnx.NodeProto) -> bool:
        return len(node.input) > 1 and node.input[1] in weights

    def follows_a_convolution(node: onnx.NodeProto) -> bool:
        return any(name in producers and producers[name].op_type == "Conv" for name in node.input)

    for node in graph.node:
        match node.op_type:
            case "Conv":
                is_layer = has_weights(node) and node.output[0] not in pooled
            case "Gemm" | "MatMul":
                is_layer = has_weights(node) and (node.name in before_heads or node.output[0] in before_a_relu)
            case "Add":
                is_layer = node.name in before_heads and follows_a_convolution(node)
            case other:
                is_layer = other in ("Relu", "MaxPool")
        if is_layer:
            yield node


def _ancestors(names: Sequence[str], producers: dict[str, onnx.NodeProto]) -> set[str]:
    """The names of all the nodes that the tensors `names` depend on."""
    found = set()
    waiting = list(names)
    while waiting:
        node = producers.get(waiting.pop())
        if node is not None and node.name not in found:
            found.add(node.name)
            waiting.extend(node.input)
    return found
