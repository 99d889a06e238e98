"""Computes, once, the part of a graph that depends on no input.

The exporter does that only for small tensors. What it leaves, such as the anchors and a ViT's
positions, has operators and types that TensorRT does not document.
"""

import onnx
from onnx import helper, numpy_helper

from detkit.onnx.runtimes import OnnxRuntime


def fold_constants(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy of the model in which each node depends on an input."""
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
