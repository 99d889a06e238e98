"""The check itself. test_export.py holds real files to it."""

import onnx
import pytest

from detkit.onnx.tensorrt_limits import tensorrt_faults

GRAPH = """
<ir_version: 10, opset_import: ["": 18]>
graph (uint8[1, 1, 6000, 4] bytes, int64[1] given) => (float[1, 1, 6000, 4] x)
<int64[1] few = {{3839}}, int64[1] many = {{3840}}, int64[1] zero = {{0}}, int64[1] two = {{2}},
 float[4] scales = {{1, 1, 2, 2}}>
{{
    x = Cast<to = 1>(bytes)
    {}
}}
"""


@pytest.mark.parametrize(
    ("nodes", "fault"),
    [
        ('v, i = TopK<axis = 2>(x, few) y = Resize<mode = "linear">(x, , scales)', None),
        ("v, i = TopK<axis = 2>(x, many)", "TopK keeps 3840 values"),
        ("v, i = TopK<axis = 2>(x, given)", "TopK computes its input 1"),
        ("v, i = TopK<axis = 2, sorted = 0>(x, few)", "TopK has sorted=0"),
        ('y = Resize<mode = "linear", antialias = 1>(x, , scales)', "Resize has antialias=1"),
        ('y = Resize<mode = "cubic">(x, , scales)', "Resize has mode=cubic"),
        ("y = Transpose(bytes)", "Transpose reads uint8"),
        ("y = Cast<to = 2>(x)", "Cast gives uint8"),
        ("y = Cast<to = 11>(x)", "Cast gives double"),
        ("y = Clip(given, , )", "Clip reads int64"),
        ("b = Less(x, x) y = Equal(b, b)", "Equal reads bool"),
        ("y = ReduceSum(x, given)", "ReduceSum computes its input 1"),
        ("y, i = MaxPool<kernel_shape = [2, 2]>(x)", "MaxPool has a second output"),
        ("y = NonZero(x)", "NonZero is not among the operators"),
        ("y = SplitToSequence(x)", "SplitToSequence is not among the operators"),
        (
            "b = Squeeze(x, zero) s = Transpose<perm = [0, 2, 1]>(b) y = NonMaxSuppression(b, s)",
            "NonMaxSuppression compares 6000 boxes",
        ),
    ],
)
def test_a_node_beyond_the_limits_is_named(nodes, fault):
    faults = tensorrt_faults(onnx.parser.parse_model(GRAPH.format(nodes)))
    assert faults[:1] == ([fault] if fault else [])
