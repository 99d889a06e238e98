"""torchvision's ResNet, and its Faster, Mask and Keypoint R-CNN, in today's key names and in those before 0.13."""

import re
from pathlib import Path
from typing import Any

from detkit.weights.foreign.tensors import Rules, Tensors, rename, to_detkit_layout

NAME, FIRST_LABEL = "torchvision", 1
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
CONVENTIONS = {
    "input.resize": "torchvision",
    "rpn.anchors.placement": "torchvision",
    "roi_align.aligned": False,
    "mask_head.targets": "torchvision",
    "mask_head.paste": "torchvision",
    "keypoint_head.decode": "torchvision",
}


def recognises(state: Tensors) -> bool:
    return "rpn.head.cls_logits.weight" in state


def conventions(state: Tensors, path: Path) -> dict[str, Any]:
    """The `model` settings that the shapes do not show."""
    # torchvision runs its COCO v1 models, and so whatever was fine-tuned from them, with an epsilon of 0.
    # They are ResNet-50s with no norm in the FPN and with frozen BatchNorm, which has no step counters.
    is_v1 = (
        {"backbone.body.layer3.5.conv3.weight", "backbone.body.bn1.running_var"} <= state.keys()
        and not {"backbone.body.layer3.6.conv3.weight", "backbone.fpn.inner_blocks.0.1.weight"} & state.keys()
        and "backbone.body.bn1.num_batches_tracked" not in state
        and all(tensor.min() > 0 for name, tensor in state.items() if name.endswith("running_var"))
    )
    return CONVENTIONS | {"backbone.norm_eps": 0 if is_v1 else 1e-5}


def convert(state: Tensors) -> Tensors:
    """A detector's state dict in detkit's names and layout."""
    # In a conv + FC head, the linear layers are numbered by their place after the convolutions.
    places = sorted({int(m[1]) for name in state if (m := re.fullmatch(r"roi_heads\.box_head\.(\d+)\.weight", name))})
    numbered = [(rf"^roi_heads\.box_head\.{place}\.", f"box_head.fcs.{i}.") for i, place in enumerate(places)]
    # In the keypoint head, every other layer is a ReLU.
    numbered += [(rf"^roi_heads\.keypoint_head\.{2 * i}\.", f"keypoint_head.convs.{i}.") for i in range(32)]
    tensors = to_detkit_layout({rename(name, [*numbered, *RULES]): tensor for name, tensor in state.items()})
    # The background comes first in torchvision, and has boxes and masks that are never used.
    classes = len(tensors["box_head.classifier.bias"]) - 1
    for part in ("weight", "bias"):
        tensors[f"box_head.classifier.{part}"] = tensors[f"box_head.classifier.{part}"].roll(-1, 0)
        tensors[f"box_head.regressor.{part}"] = tensors[f"box_head.regressor.{part}"][4:]
        if (name := f"mask_head.predictor.{part}") in tensors:
            tensors[name] = tensors[name][1 : classes + 1]
    return tensors
