"""Carries a trained RPN's output layer over to other anchors."""

from torch import Tensor

from detkit.config.heads import AnchorConfig
from detkit.models.rpn import OUTPUTS, Anchors
from detkit.weights.file import Checkpoint
from detkit.weights.foreign.tensors import Tensors

PREDICTOR = ("rpn.head.predictor.weight", "rpn.head.predictor.bias")


def carry_anchors(checkpoint: Checkpoint, anchors: AnchorConfig) -> Tensors:
    """Make the RPN predictor's tensors for `anchors`. The result is empty if they are to stay as they are.

    A trained anchor keeps its rows, wherever it now stands. A new one starts from those of the most
    similar: with random rows it would score one half everywhere, and crowd out the good proposals.
    """
    trained_anchors = checkpoint.config.model.rpn.anchors
    if anchors == trained_anchors or not all(name in checkpoint.tensors for name in PREDICTOR):
        return {}

    old_shapes = _log_shapes(trained_anchors)
    new_shapes = _log_shapes(anchors)
    rows = len(checkpoint.tensors[PREDICTOR[0]])
    if rows != OUTPUTS * len(old_shapes):
        return {}  # it was trained with other anchors than its config says, so nothing can be matched
    if checkpoint.anchors_are_assumed and len(new_shapes) == len(old_shapes):
        return {}  # the user is stating the anchors that the file could not

    distances = (new_shapes[:, None] - old_shapes).square().sum(-1)  # [new, old]
    nearest = distances.argmin(1)

    carried = {}
    for name in PREDICTOR:
        by_anchor = checkpoint.tensors[name].unflatten(0, (-1, OUTPUTS))
        carried[name] = by_anchor[nearest].flatten(0, 1)
    return carried


def _log_shapes(config: AnchorConfig) -> Tensor:
    """The logarithms of a cell's anchors' widths and heights, in the predictor's order: [A, levels * 2]."""
    sides = 2 * Anchors(config).shapes[..., 2:]  # [levels, A, 2]
    return sides.clamp(min=1).log().transpose(0, 1).flatten(1)
