"""Checks a graph against what TensorRT's ONNX parser documents, so that a fault shows without a GPU.

The facts are from onnx-tensorrt's docs/operators.md for TensorRT 10.0, and from the NMS page of
TensorRT's operator reference. Operators for loops, for sequences, or whose output's size depends on
values are left out, though the parser takes some: a fixed file has none but NonMaxSuppression.
"""

from collections.abc import Iterator
from typing import Any

import onnx
from onnx import TensorProto, helper, numpy_helper

TOP_K_BELOW = 3840
MOST_NMS_BOXES = 5000  # in each group; it drops the others in silence

FLOATS = {TensorProto.FLOAT, TensorProto.FLOAT16}
NUMBERS = FLOATS | {TensorProto.INT32, TensorProto.INT64}
VALUES = NUMBERS | {TensorProto.BOOL}

# The types that an operator's first input may have.
_OPERATORS = [
    (
        FLOATS,
        """Acos Acosh Asin Asinh Atan Atanh AveragePool BatchNormalization Ceil Celu Clip Conv ConvTranspose Cos Cosh
        CumSum Einsum Elu Erf Exp Floor Gemm GlobalAveragePool GlobalMaxPool GridSample GroupNormalization
        HardSigmoid HardSwish InstanceNormalization IsInf LayerNormalization LeakyRelu Log LogSoftmax LpNormalization
        LRN MatMul MaxPool Mish NonMaxSuppression Pow PRelu Reciprocal Resize RoiAlign Round Selu Sigmoid Sin Sinh
        Softmax Softplus Softsign Sqrt Tan Tanh""",
    ),
    (
        NUMBERS,
        """Abs Add ArgMax ArgMin DepthToSpace Div Equal Greater GreaterOrEqual IsNaN Less LessOrEqual Max Mean Min Mod
        Mul Neg Pad ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
        ReduceSumSquare Relu ScatterElements ScatterND Sign SpaceToDepth Sub Sum TopK""",
    ),
    (
        VALUES,
        """Concat Expand Flatten Gather GatherElements GatherND Identity Reshape Shape Slice Split Squeeze Tile
        Transpose Trilu Unsqueeze Where""",
    ),
    ({TensorProto.BOOL}, "And Not Or Xor"),
    (VALUES | {TensorProto.UINT8}, "Cast CastLike"),
]
INPUT_TYPES = {name: types for types, names in _OPERATORS for name in names.split()}

# The values that an attribute may have. With none, it must be absent.
ATTRIBUTE_VALUES: dict[tuple[str, str], list[Any]] = {
    ("AveragePool", "dilations"): [[1, 1]],
    ("MaxPool", "dilations"): [[1, 1]],
    ("Resize", "antialias"): [0],
    ("Resize", "coordinate_transformation_mode"): [
        b"half_pixel",
        b"pytorch_half_pixel",
        b"asymmetric",
        b"align_corners",
    ],
    ("Resize", "keep_aspect_ratio_policy"): [b"stretch"],
    ("Resize", "mode"): [b"nearest", b"linear"],
    ("ScatterND", "reduction"): [],
    ("TopK", "sorted"): [1],
}
# The position of the input that must be stored in the file. Each Reduce has its axes at 1, too.
CONSTANT_INPUTS = {"CumSum": 1, "Pad": 3, "Slice": 3, "Squeeze": 1, "TopK": 1, "Unsqueeze": 1}
FIRST_OUTPUT_ONLY = ("LayerNormalization", "MaxPool")


def tensorrt_faults(model: onnx.ModelProto) -> list[str]:
    """Describe each way in which the graph's nodes exceed those limits, once."""
    graph = _Graph(model)
    faults = (f"{node.op_type} {fault}" for node in model.graph.node for fault in _faults(node, graph))
    return list(dict.fromkeys(faults))


class _Graph:
    """The types and shapes of a graph's tensors, and its constants, by name."""

    def __init__(self, model: onnx.ModelProto) -> None:
        graph = onnx.shape_inference.infer_shapes(model).graph
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.types = {name: tensor.data_type for name, tensor in self.constants.items()}
        self.shapes = {}
        for value in [*graph.input, *graph.value_info, *graph.output]:
            self.types[value.name] = value.type.tensor_type.elem_type
            self.shapes[value.name] = [dimension.dim_value for dimension in value.type.tensor_type.shape.dim]


def _faults(node: onnx.NodeProto, graph: _Graph) -> Iterator[str]:
    if node.domain or node.op_type not in INPUT_TYPES:
        yield "is not among the operators"
        return

    first_type = graph.types.get(node.input[0], TensorProto.UNDEFINED)
    if first_type not in INPUT_TYPES[node.op_type]:
        yield f"reads {_type_name(first_type)}"
    output_type = graph.types.get(node.output[0], TensorProto.UNDEFINED)
    if output_type not in VALUES:
        yield f"gives {_type_name(output_type)}"
    if node.op_type in FIRST_OUTPUT_ONLY and any(node.output[1:]):
        yield "has a second output"

    for attribute in node.attribute:
        allowed = ATTRIBUTE_VALUES.get((node.op_type, attribute.name))
        value = helper.get_attribute_value(attribute)
        if allowed is not None and value not in allowed:
            yield f"has {attribute.name}={value.decode() if isinstance(value, bytes) else value}"
    yield from _input_faults(node, graph)


def _input_faults(node: onnx.NodeProto, graph: _Graph) -> Iterator[str]:
    position = 1 if node.op_type.startswith("Reduce") else CONSTANT_INPUTS.get(node.op_type)
    name = dict(enumerate(node.input)).get(position) if position else None
    if name and name not in graph.constants:
        yield f"computes its input {position}"
    elif name and node.op_type == "TopK":
        count = numpy_helper.to_array(graph.constants[name]).item()
        if count >= TOP_K_BELOW:
            yield f"keeps {count} values"

    if node.op_type == "NonMaxSuppression":
        count = graph.shapes[node.input[0]][1]
        if count > MOST_NMS_BOXES:
            yield f"compares {count} boxes"


def _type_name(data_type: int) -> str:
    return TensorProto.DataType.Name(data_type).lower()
