"""ImageNet weights for the backbone, with timm's and torchvision's key names."""

import logging

from torch import nn

from detkit.errors import WeightsError, abridge
from detkit.weights.fit import misfits, without_counters
from detkit.weights.foreign.state import describe, read_state
from detkit.weights.foreign.tensors import rename
from detkit.weights.foreign.torchvision import RESNET_RULES
from detkit.weights.sources import locate

log = logging.getLogger(__name__)


def load_backbone(backbone: nn.Module, source: str) -> None:
    """Fill every tensor of the backbone from `source`, or refuse."""
    state = without_counters(read_state(locate(source)))
    tensors = {rename(name, RESNET_RULES): tensor for name, tensor in state.items() if not name.startswith("fc.")}
    if "stem.norm.running_mean" in tensors and "stem.norm.running_mean" not in backbone.state_dict():
        log.warning("%s was trained with BatchNorm; under GroupNorm its features have to be relearnt", source)
        tensors = {name: tensor for name, tensor in tensors.items() if ".running_" not in name}
    if faults := misfits(backbone, tensors):
        is_detector = any("rpn" in name for name in state)
        raise WeightsError(
            f"{source} does not fit the configured ResNet: {abridge(faults.values(), 2)}\n  found: {describe(state)}",
            "model.backbone.weights",
            "this is a whole detector: give it as model.weights"
            if is_detector
            else "set model.backbone.depth, width and norm to the weights' own, or choose weights of a plain ResNet",
        )
    backbone.load_state_dict(tensors, strict=False)
