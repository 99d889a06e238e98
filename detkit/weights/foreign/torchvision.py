"""The adapter for torchvision's Faster, Mask and Keypoint R-CNN, and its ResNet.

It reads today's key names and those from before torchvision 0.13.
"""

import re
from pathlib import Path
from typing import Any

from detkit.weights.foreign.tensors import Rules, Tensors, rename_tensors, to_detkit_layout

NAME = "torchvision"
FIRST_LABEL = 1
# In the keypoint head, every other layer is a ReLU.
KEYPOINT_RULES: Rules = [(rf"^roi_heads\.keypoint_head\.{2 * n}\.", f"keypoint_head.convs.{n}.") for n in range(32)]
# timm's ResNets have the same names.
RESNET_RULES: Rules = [
    (r"^(backbone\.)?conv1\.", r"\1stem."),
    (r"^(backbone\.)?bn1\.", r"\1stem.norm."),
    (r"\blayer(\d)\.", "stages.<n-1>."),
    (r"\.conv(\d)\.", ".convs.<n-1>."),
    (r"\.bn(\d)\.", ".convs.<n-1>.norm."),
    (r"\.downsample\.0\.", ".shortcut."),
    (r"\.downsample\.1\.", ".shortcut.norm."),
]
RULES: Rules = [
    (r"^backbone\.body\.", "backbone."),
    *RESNET_RULES,
    (r"^backbone\.fpn\.inner_blocks\.", "neck.laterals."),
    (r"^backbone\.fpn\.layer_blocks\.", "neck.outputs."),
    (r"^rpn\.head\.conv\.(weight|bias)", r"rpn.head.conv.0.\1"),
    (r"^rpn\.head\.conv\.", "rpn.head.convs."),
    (r"^rpn\.head\.cls_logits\.", "rpn.head.logits."),
    (r"^rpn\.head\.bbox_pred\.", "rpn.head.deltas."),
    (r"^roi_heads\.box_head\.fc6\.", "box_head.fcs.0."),
    (r"^roi_heads\.box_head\.fc7\.", "box_head.fcs.1."),
    (r"^roi_heads\.box_head\.(\d+\.\d\.)", r"box_head.convs.\1"),
    (r"^roi_heads\.box_predictor\.cls_score\.", "box_head.classifier."),
    (r"^roi_heads\.box_predictor\.bbox_pred\.", "box_head.regressor."),
    (r"^roi_heads\.mask_head\.mask_fcn(\d+)\.", "mask_head.convs.<n-1>."),
    (r"^roi_heads\.mask_head\.", "mask_head.convs."),
    (r"^roi_heads\.mask_predictor\.conv5_mask\.", "mask_head.upsample."),
    (r"^roi_heads\.mask_predictor\.mask_fcn_logits\.", "mask_head.predictor."),
    (r"^roi_heads\.keypoint_predictor\.kps_score_lowres\.", "keypoint_head.predictor."),
    # A convolution and its norm are the first two of a Sequential.
    (r"^(?!backbone)(.*\.\d+)\.0\.", r"\1."),
    (r"^(?!backbone)(.*\.\d+)\.1\.", r"\1.norm."),
]
# The settings in which torchvision differs from detkit's defaults.
CONVENTIONS = {
    "input.resize": "torchvision",
    "rpn.anchors.placement": "torchvision",
    "roi_align.aligned": False,
    "mask_head.targets": "torchvision",
    "mask_head.paste": "torchvision",
    "keypoint_head.decode": "torchvision",
}


def recognises(state: Tensors) -> bool:
    """Check whether a state dict is one of torchvision's R-CNNs."""
    return "rpn.head.cls_logits.weight" in state


def convert(state: Tensors) -> Tensors:
    """Convert a torchvision detector's state dict to detkit's names and layout."""
    rules = [*_box_fc_rules(state), *KEYPOINT_RULES, *RULES]
    tensors = to_detkit_layout(rename_tensors(state, rules))

    # The background comes first in torchvision. Its logit moves to the end, and its box and its
    # mask, which are never used, are dropped.
    classes = len(tensors["box_head.classifier.bias"]) - 1
    for part in ("weight", "bias"):
        classifier = f"box_head.classifier.{part}"
        tensors[classifier] = tensors[classifier].roll(-1, 0)

        regressor = f"box_head.regressor.{part}"
        tensors[regressor] = tensors[regressor][4:]

        mask_predictor = f"mask_head.predictor.{part}"
        if mask_predictor in tensors:
            tensors[mask_predictor] = tensors[mask_predictor][1 : classes + 1]
    return tensors


def conventions(state: Tensors, path: Path) -> dict[str, Any]:
    """Give the `model` settings that the tensors' shapes do not show, by dotted key."""
    # torchvision runs its COCO v1 models, and so whatever was fine-tuned from them, with a
    # BatchNorm epsilon of 0.
    norm_eps = 0 if _descends_from_coco_v1(state) else 1e-5
    return CONVENTIONS | {"backbone.norm_eps": norm_eps}


def _descends_from_coco_v1(state: Tensors) -> bool:
    """Check whether this is a ResNet-50 with frozen BatchNorm, and with no norm in its FPN."""
    # A ResNet-50's third stage has exactly six bottlenecks.
    has_six_blocks = "backbone.body.layer3.5.conv3.weight" in state
    has_more_blocks = "backbone.body.layer3.6.conv3.weight" in state
    if not has_six_blocks or has_more_blocks:
        return False

    # Frozen BatchNorm has statistics, but no step counter.
    has_statistics = "backbone.body.bn1.running_var" in state
    has_counter = "backbone.body.bn1.num_batches_tracked" in state
    has_fpn_norm = "backbone.fpn.inner_blocks.0.1.weight" in state
    if not has_statistics or has_counter or has_fpn_norm:
        return False

    # With a variance of 0, it cannot have run without an epsilon.
    variances = [tensor for name, tensor in state.items() if name.endswith("running_var")]
    return all(variance.min() > 0 for variance in variances)


def _box_fc_rules(state: Tensors) -> Rules:
    """Make the rules for a conv + FC box head, whose linear layers are numbered after its convs."""
    matches = [re.fullmatch(r"roi_heads\.box_head\.(\d+)\.weight", name) for name in state]
    positions = sorted({int(match[1]) for match in matches if match})
    return [(rf"^roi_heads\.box_head\.{place}\.", f"box_head.fcs.{index}.") for index, place in enumerate(positions)]
