"""The adapter for detectron2's Faster and Mask R-CNN with a ResNet and an FPN.

Settings that the tensors do not show come from the model zoo's conventions, or from the run's config.yaml.
"""

import logging
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from detkit.config.features import PYRAMID_STRIDES
from detkit.config.heads import BoxHeadConfig
from detkit.config.source import ConfigSource, read_file
from detkit.errors import ConfigError, WeightsError
from detkit.weights.foreign.tensors import Rules, Tensors, rename_tensors, to_detkit_layout

log = logging.getLogger(__name__)


NAME = "detectron2"
FIRST_LABEL = 0
# The prefix of each level's anchors, which the model zoo's files and other old ones hold.
CELL_ANCHORS = "proposal_generator.anchor_generator.cell_anchors."
STEM_NORM = "backbone.bottom_up.stem.conv1.norm"
RULES: Rules = [
    (r"^backbone\.bottom_up\.stem\.conv1\.", "backbone.stem."),
    (r"^backbone\.bottom_up\.res(\d)\.", "backbone.stages.<n-2>."),
    (r"^backbone\.fpn_lateral(\d)\.", "neck.laterals.<n-2>."),
    (r"^backbone\.fpn_output(\d)\.", "neck.outputs.<n-2>."),
    (r"^proposal_generator\.rpn_head\.conv\.conv(\d+)\.", r"rpn.head.convs.\1."),
    (r"^proposal_generator\.rpn_head\.conv\.", "rpn.head.convs.0."),
    (r"^proposal_generator\.rpn_head\.objectness_logits\.", "rpn.head.logits."),
    (r"^proposal_generator\.rpn_head\.anchor_deltas\.", "rpn.head.deltas."),
    (r"\.conv(\d+)\.", ".convs.<n-1>."),
    (r"\.fc(\d+)\.", ".fcs.<n-1>."),
    (r"\.mask_fcn(\d+)\.", ".convs.<n-1>."),
    (r"\.deconv\.", ".upsample."),
    (r"^roi_heads\.box_predictor\.cls_score\.", "box_head.classifier."),
    (r"^roi_heads\.box_predictor\.bbox_pred\.", "box_head.regressor."),
    (r"^roi_heads\.", ""),
]
# The model zoo's settings, where they differ from detkit's defaults.
CONVENTIONS = {
    "input.channels": "bgr",
    "input.mean": [103.53, 116.28, 123.675],
    "input.std": [1, 1, 1],
    "roi_align.sampling_ratio": 0,
    "box_head.min_size": 0,
}
FROM_SCRATCH = {"input.std": [57.375, 57.12, 58.395], "backbone.stride_in_1x1": False}
LIKE_DETECTRON_1 = {"roi_align.aligned": False, "roi_align.sampling_ratio": 2}
LVIS = {"box_head.max_detections": 300, "box_head.score_threshold": 0.0001}
# The zoo's files whose configs depart from CONVENTIONS.
ZOO_EXCEPTIONS: dict[str, dict[str, Any]] = {
    "model_final_5ce33e.pkl": FROM_SCRATCH,  # 9x, SyncBN
    "model_final_da7b4c.pkl": FROM_SCRATCH,  # 9x, GroupNorm
    "model_final_7ab50c.pkl": LIKE_DETECTRON_1,  # Faster R-CNN
    "model_final_62ca52.pkl": LIKE_DETECTRON_1,  # Mask R-CNN
    "model_final_571f7c.pkl": LVIS,  # ResNet-50
    "model_final_824ab5.pkl": LVIS,  # ResNet-101
    "model_final_af9cf5.pkl": {"input.short_side": 1024, "input.max_side": 2048},  # Cityscapes
    # These follow CONVENTIONS, but have the same layers as the first two.
    "model_final_3b3c51.pkl": {},  # 3x, SyncBN
    "model_final_dc5d9e.pkl": {},  # 3x, GroupNorm
    "model_final_01ca85.pkl": {},  # 3x, GroupNorm, from scratch
}
# The keys of a run's config.yaml, and detkit's names for them.
YACS_SETTINGS = {
    "INPUT.MIN_SIZE_TEST": "input.short_side",
    "INPUT.MAX_SIZE_TEST": "input.max_side",
    "INPUT.FORMAT": "input.channels",
    "MODEL.PIXEL_MEAN": "input.mean",
    "MODEL.PIXEL_STD": "input.std",
    "MODEL.RESNETS.STRIDE_IN_1X1": "backbone.stride_in_1x1",
    "MODEL.ANCHOR_GENERATOR.SIZES": "rpn.anchors.sizes",
    "MODEL.ANCHOR_GENERATOR.ASPECT_RATIOS": "rpn.anchors.ratios",
    "MODEL.RPN.PRE_NMS_TOPK_TEST": "rpn.test_proposals.per_level",
    "MODEL.RPN.POST_NMS_TOPK_TEST": "rpn.test_proposals.per_image",
    "MODEL.RPN.NMS_THRESH": "rpn.nms_iou",
    "MODEL.ROI_BOX_HEAD.POOLER_TYPE": "roi_align.aligned",
    "MODEL.ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": "roi_align.sampling_ratio",
    "MODEL.ROI_HEADS.SCORE_THRESH_TEST": "box_head.score_threshold",
    "MODEL.ROI_HEADS.NMS_THRESH_TEST": "box_head.nms_iou",
    "TEST.DETECTIONS_PER_IMAGE": "box_head.max_detections",
    "MODEL.ROI_MASK_HEAD.POOLER_RESOLUTION": "mask_head.pool_size",
}
# The same for a run of a Python config, such as the zoo's new baselines.
LAZY_SETTINGS = {
    "model.input_format": "input.channels",
    "model.pixel_mean": "input.mean",
    "model.pixel_std": "input.std",
    "model.backbone.bottom_up.stages.stride_in_1x1": "backbone.stride_in_1x1",
    "model.proposal_generator.anchor_generator.sizes": "rpn.anchors.sizes",
    "model.proposal_generator.anchor_generator.aspect_ratios": "rpn.anchors.ratios",
    "model.proposal_generator.nms_thresh": "rpn.nms_iou",
    "model.roi_heads.box_pooler.pooler_type": "roi_align.aligned",
    "model.roi_heads.box_pooler.sampling_ratio": "roi_align.sampling_ratio",
    "model.roi_heads.box_predictor.test_score_thresh": "box_head.score_threshold",
    "model.roi_heads.box_predictor.test_nms_thresh": "box_head.nms_iou",
    "model.roi_heads.box_predictor.test_topk_per_image": "box_head.max_detections",
    "model.roi_heads.mask_pooler.output_size": "mask_head.pool_size",
}
# Settings that change the detections but no tensor's shape, and the only value that detkit computes.
FIXED_SETTINGS = {
    "MODEL.RESNETS.RES5_DILATION": 1,
    "MODEL.FPN.FUSE_TYPE": "sum",
    "MODEL.ANCHOR_GENERATOR.OFFSET": 0,
    "MODEL.RPN.BBOX_REG_WEIGHTS": [1, 1, 1, 1],
    "MODEL.ROI_BOX_HEAD.BBOX_REG_WEIGHTS": [10, 10, 5, 5],
    "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE": "false",
}


def recognises(state: Tensors) -> bool:
    """Check whether a state dict is one of detectron2's R-CNNs."""
    return any(name.startswith("proposal_generator.rpn_head.") for name in state)


def convert(state: Tensors) -> Tensors:
    """Convert a detectron2 detector's state dict to detkit's names and layout."""
    not_weights = (CELL_ANCHORS, "pixel_")  # `conventions` turns these into settings
    weights = {name: tensor for name, tensor in state.items() if not name.startswith(not_weights)}
    tensors = to_detkit_layout(rename_tensors(weights, RULES))

    # A class-agnostic head is the same as one that gives every class the same rows.
    classes = len(tensors["box_head.classifier.bias"]) - 1
    for layer, rows_per_class in (("box_head.regressor", 4), ("mask_head.predictor", 1)):
        for name in (f"{layer}.weight", f"{layer}.bias"):
            if name in tensors and len(tensors[name]) == rows_per_class:
                tensors[name] = torch.cat([tensors[name]] * classes)
    return tensors


def conventions(state: Tensors, path: Path) -> dict[str, Any]:
    """Give the `model` settings that the tensors' shapes do not show, by dotted key.

    They are the model zoo's, unless the file, its name or a config.yaml beside it says otherwise.
    """
    stated = _zoo_settings(path.name)
    if stated is None:
        stated = _run_settings(path.parent / "config.yaml") or None

    in_file = _pixel_settings(state) | _anchor_settings(state)
    # GroupNorm's ImageNet weights stride in the 3x3 convolution, and the usual ones in the 1x1.
    settings = CONVENTIONS | {"backbone.stride_in_1x1": f"{STEM_NORM}.running_var" in state}
    if stated is None:
        stated = _likeliest_settings(state, path)
    return settings | stated | in_file


def _zoo_settings(file_name: str) -> dict[str, Any] | None:
    """Look a file up in ZOO_EXCEPTIONS. A download has a prefix before its name."""
    return next((settings for name, settings in ZOO_EXCEPTIONS.items() if file_name.endswith(name)), None)


def _likeliest_settings(state: Tensors, path: Path) -> dict[str, Any]:
    """Detect the zoo's long from-scratch recipe from the tensors, and warn if that is only a guess."""
    if "pixel_std" in state:
        # Only the usual ImageNet weights, which stride in the 1x1 convolution, need a deviation of 1.
        divides_pixels = bool((state["pixel_std"] != 1).any())
        return {"backbone.stride_in_1x1": False} if divides_pixels else {}

    has_norm_in_heads = "roi_heads.box_head.conv1.norm.weight" in state
    has_plain_rpn = "proposal_generator.rpn_head.conv.weight" in state  # the new baselines' has two layers
    if not (has_norm_in_heads and has_plain_rpn):
        return {}

    # A frozen stem's BatchNorm counts no batches. GroupNorm leaves no such trace.
    stem_was_trained = int(state.get(f"{STEM_NORM}.num_batches_tracked", 0)) > 0
    log.warning(
        "%s does not say whether it follows detectron2's 9x from-scratch recipe, and is taken %s.\n"
        "  That recipe has model.input.std=[57.375,57.12,58.395] and model.backbone.stride_in_1x1=false;\n"
        "  the others have [1,1,1] and, with BatchNorm, true.\n"
        "  fix: give these as KEY=VALUE, keep the zoo's file name, or put the run's config.yaml beside the file",
        path,
        "to do so" if stem_was_trained else "not to",
    )
    return FROM_SCRATCH if stem_was_trained else {}


def _pixel_settings(state: Tensors) -> dict[str, Any]:
    """Take the pixels' mean and deviation from the file. Those from 2020 and early 2021 hold them."""
    if "pixel_mean" not in state:
        return {}
    return {
        "input.mean": state["pixel_mean"].flatten().tolist(),
        "input.std": state["pixel_std"].flatten().tolist(),
    }


def _anchor_settings(state: Tensors) -> dict[str, Any]:
    """Recover the anchors' sizes and ratios from the file's cell anchors, if it has any."""
    levels = [state[name] for name in sorted(state) if name.startswith(CELL_ANCHORS)]
    if not levels:
        return {}

    boxes = torch.stack(levels).double()  # [levels, anchors, 4], centred on the origin
    widths, heights = (2 * boxes[..., 2:]).unbind(-1)
    sizes = (widths * heights).sqrt()
    ratios = heights / widths
    return {
        "rpn.anchors.sizes": [_distinct(level) for level in sizes],
        "rpn.anchors.ratios": _distinct(ratios[0]),
    }


def _distinct(values: Tensor) -> list[float]:
    """List the values that differ in their first five digits, in their order."""
    rounded = [float(f"{value:.5g}") for value in values.tolist()]
    return list(dict.fromkeys(rounded))


def _run_settings(path: Path) -> dict[str, Any]:
    """Read a detectron2 config as detkit's `model` settings, by dotted key. Any other file gives none.

    Raises a WeightsError if it sets something that detkit cannot compute.
    """
    if not path.is_file():
        return {}
    try:
        run = read_file(path)
    except ConfigError:
        return {}  # detectron2's is written by a program, so it would have been readable

    if run.get("MODEL.META_ARCHITECTURE") == "GeneralizedRCNN" or run.get("_BASE_"):
        keys = YACS_SETTINGS
    elif str(run.get("model._target_")).endswith("GeneralizedRCNN"):
        keys = LAZY_SETTINGS
    else:
        return {}
    _require_fixed_settings(run)

    settings = {}
    for their_key, key in keys.items():
        value = run.get(their_key)
        is_reference = str(value).startswith("${")  # to another key of a Python config
        if value is not None and not is_reference:
            settings[key] = _translate(key, value)
    log.info("taking %d settings from %s", len(settings), path)
    return settings


def _require_fixed_settings(run: ConfigSource) -> None:
    for key, supported in FIXED_SETTINGS.items():
        value = run.get(key)
        if value is not None and _typed(value) != supported:
            what = f"these weights were trained with {key} {_typed(value)}, and detkit computes only {supported}"
            fix = "use them in detectron2; or, if this config is another run's, move the weights away from it"
            raise WeightsError(what, run.origin(key), fix)


def _typed(value: Any) -> Any:
    """Turn YAML's text into numbers where it is such, and into lower case otherwise."""
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if str(value).startswith("("):  # yacs reads a Python tuple too
        return _typed(value.strip("(),").split(","))
    try:
        return float(value)
    except ValueError:
        return value.lower()


def _translate(key: str, value: Any) -> Any:
    """Turn detectron2's value for a setting into detkit's. One that has no match stays as it is."""
    match key:
        case "input.channels":
            return value.lower()
        case "roi_align.aligned":
            return {"ROIAlignV2": True, "ROIAlign": False}.get(value, value)
        case "box_head.score_threshold":
            return min(float(value), BoxHeadConfig().score_threshold)  # a demo's high one would cost AP
        case "rpn.anchors.sizes" if len(value) == 1:
            return value * len(PYRAMID_STRIDES)  # one list serves all levels
        case "rpn.anchors.ratios" if isinstance(value[0], list) and all(level == value[0] for level in value):
            return value[0]
    return value
