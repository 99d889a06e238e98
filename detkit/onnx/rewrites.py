"""Changes to a traced graph that make it faster or acceptable to TensorRT. None changes its results."""

import math
from collections import Counter

import onnx
from onnx import helper, numpy_helper

from detkit.onnx.backend import OnnxRuntime

CHANNELS_LAST = [0, 2, 3, 1]


def rewrite(graph: onnx.GraphProto) -> None:
    """Make the small changes that every graph gets, in place."""
    for node in graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of the exporting machine
        _drop_default_reduction(node)
    _flatten_planes(graph)


def _drop_default_reduction(node: onnx.NodeProto) -> None:
    """TensorRT 10.0 refuses this attribute of ScatterND, even where it has its default value."""
    for attribute in list(node.attribute):
        if attribute.name == "reduction" and attribute.s == b"none":
            node.attribute.remove(attribute)


def _flatten_planes(graph: onnx.GraphProto) -> None:
    """Where maps are flattened with their channels last for a linear layer, reorder its weights instead.

    In PyTorch that flattening is a view. In ONNX it is a Transpose, which copies every RoI's features.
    """
    producers = {name: node for node in graph.node for name in node.output}
    readers = Counter(name for node in graph.node for name in node.input)
    weights = {tensor.name: tensor for tensor in graph.initializer}
    shapes = {value.name: value.type.tensor_type.shape.dim for value in graph.value_info}

    def own_producer(name: str, op_type: str) -> onnx.NodeProto | None:
        node = producers.get(name)
        return node if node is not None and node.op_type == op_type and readers[name] == 1 else None

    for linear in [node for node in graph.node if node.op_type == "Gemm" and _attribute(node, "transB")]:
        reshape = own_producer(linear.input[0], "Reshape")
        transpose = reshape and own_producer(reshape.input[0], "Transpose")
        weight = weights.get(linear.input[1])
        if not (reshape and transpose and weight) or _attribute(transpose, "perm") != CHANNELS_LAST:
            continue
        cell_shape = [side.dim_value for side in shapes.get(transpose.output[0], [])][1:]  # H, W and C
        if weight.dims[1] != math.prod(cell_shape) or readers[weight.name] > 1:
            continue  # it reads each cell alone, as the mask head's upsampling does

        by_plane = numpy_helper.to_array(weight).reshape(-1, *cell_shape).transpose(0, 3, 1, 2)
        weight.CopyFrom(numpy_helper.from_array(by_plane.reshape(tuple(weight.dims)), weight.name))
        reshape.input[0] = transpose.input[0]
        graph.node.remove(transpose)


def _attribute(node: onnx.NodeProto, name: str) -> object:
    return next((helper.get_attribute_value(found) for found in node.attribute if found.name == name), None)


def fold_constants(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy of the model in which each node depends on an input: the others are computed once, here.

    The exporter does that only for small tensors. What it leaves, such as the anchors and a ViT's
    positions, has operators and types that TensorRT does not document.
    """
    graph = model.graph
    known = {"", *(tensor.name for tensor in graph.initializer)}  # "" is an input that is left out
    constant_nodes = []
    other_nodes = []
    for node in graph.node:
        if known.issuperset(node.input):
            known.update(node.output)
            constant_nodes.append(node)
        else:
            other_nodes.append(node)

    needed = {name for node in other_nodes for name in node.input}
    results = [name for node in constant_nodes for name in node.output if name in needed]
    if not results:
        return model

    outputs = [helper.make_empty_tensor_value_info(name) for name in results]
    values = OnnxRuntime(_like(model, constant_nodes, [], outputs, list(graph.initializer)))({})
    computed = [numpy_helper.from_array(values[name], name) for name in results]
    return _like(model, other_nodes, list(graph.input), list(graph.output), [*graph.initializer, *computed])


def _like(
    model: onnx.ModelProto,
    nodes: list[onnx.NodeProto],
    inputs: list[onnx.ValueInfoProto],
    outputs: list[onnx.ValueInfoProto],
    tensors: list[onnx.TensorProto],
) -> onnx.ModelProto:
    """A model of these nodes, with those of the `tensors` that they read, and `model`'s versions."""
    read = {name for node in nodes for name in node.input}
    initializers = [tensor for tensor in tensors if tensor.name in read]
    written = {name for node in nodes for name in node.output}
    types = [value for value in model.graph.value_info if value.name in written]
    graph = helper.make_graph(nodes, "detkit", inputs, outputs, initializers, value_info=types)
    return helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
