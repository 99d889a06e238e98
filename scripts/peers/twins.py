"""Builds a detkit model's twins in torchvision and detectron2.

A twin is the same network with the same weights, and with as many proposals and sampled RoIs.
"""

from collections.abc import Callable
from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.rpn import RPNHead

from detkit.config.features import ResNetConfig
from detkit.errors import ConfigError
from detkit.models.detector import Detector
from detkit.structures.batch import Batch
from detkit.structures.masks import Size
from detkit.weights.foreign import detectron2 as from_detectron2
from detkit.weights.foreign import torchvision as from_torchvision
from detkit.weights.foreign.tensors import Tensors

# The overrides under which detkit computes what torchvision does.
CONVENTIONS = [
    "model.rpn.anchors.placement=torchvision",
    "model.rpn.box_loss=smooth_l1",
    "model.box_head.box_loss=smooth_l1",
    f"model.rpn.smooth_l1_beta={1 / 9}",
    f"model.box_head.smooth_l1_beta={1 / 9}",
    "model.roi_align.aligned=false",
    "model.mask_head.targets=torchvision",
    "model.mask_head.paste=torchvision",
]


def torchvision_twin(model: Detector) -> Any:
    """`model` as torchvision's MaskRCNN, or as its FasterRCNN if there is no mask head."""
    config = model.config
    rpn = config.rpn
    box = config.box_head
    mask = config.mask_head
    channels = config.neck.channels
    classes = len(model.classes) + 1  # with the background

    parts = {
        "min_size": config.input.short_side,
        "max_size": config.input.max_side,
        "rpn_head": RPNHead(channels, model.rpn.anchors.per_cell, rpn.convs),
        "rpn_pre_nms_top_n_train": rpn.train_proposals.per_level,
        "rpn_post_nms_top_n_train": rpn.train_proposals.per_image,
        "rpn_pre_nms_top_n_test": rpn.test_proposals.per_level,
        "rpn_post_nms_top_n_test": rpn.test_proposals.per_image,
        "box_head": TwoMLPHead(channels * box.pool_size**2, box.fc_channels),
        "box_predictor": FastRCNNPredictor(box.fc_channels, classes),
        "box_batch_size_per_image": box.samples,
        "box_positive_fraction": box.positive_fraction,
        "box_score_thresh": box.score_threshold,
    }
    if mask:
        parts["mask_head"] = MaskRCNNHeads(channels, [mask.channels] * mask.convs, 1)
        parts["mask_predictor"] = MaskRCNNPredictor(mask.channels, mask.channels, classes)

    twin_class = detection.MaskRCNN if mask else detection.FasterRCNN
    twin = twin_class(_torchvision_backbone(model), **parts)
    _copy_weights(model, twin, from_torchvision.convert)
    return twin


def detectron2_twin(model: Detector) -> Any:
    """`model` as detectron2's GeneralizedRCNN, behind torchvision's interface."""
    from scripts.peers.detectron2_model import Detectron2  # detectron2 need not be installed

    settings = {f"MODEL.{key}": value for key, value in _detectron2_settings(model).items()}
    settings["INPUT.MIN_SIZE_TEST"] = model.config.input.short_side
    settings["INPUT.MAX_SIZE_TEST"] = model.config.input.max_side

    twin = Detectron2(settings)
    _copy_weights(model, twin.network, from_detectron2.convert)
    return twin


def as_lists(batch: Batch) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
    """A batch as torchvision's lists of images and targets, without its crowd regions."""
    images = []
    targets = []
    for row, (height, width) in enumerate(batch.sizes.tolist()):
        pixels = batch.images[row, :height, :width]
        images.append(pixels.permute(2, 0, 1).contiguous() / 255)

        valid = batch.targets.valid[row]
        windows = batch.targets.masks.windows[row, valid]
        target = {
            "boxes": batch.targets.boxes[row, valid],
            "labels": batch.targets.labels[row, valid] + 1,  # torchvision's 0 is the background
            "masks": whole_masks(batch.targets.masks.pixels, windows, (height, width)),
        }
        targets.append(target)
    return images, targets


def whole_masks(pixels: Tensor, windows: Tensor, size: Size) -> Tensor:
    """A PackedMasks' `pixels` and `windows` [N, 5] as image-sized masks, uint8 [N, H, W]."""
    masks = pixels.new_zeros(len(windows), *size)
    for mask, (start, x0, y0, width, height) in zip(masks, windows.tolist(), strict=True):
        bitmap = pixels[start : start + height * width].view(height, width)
        mask[y0 : y0 + height, x0 : x0 + width] = bitmap
    return masks


def _detectron2_settings(model: Detector) -> dict[str, Any]:
    """The keys under `MODEL` in detectron2's config."""
    config = model.config
    assert isinstance(config.backbone, ResNetConfig)
    rpn = config.rpn
    box = config.box_head
    mask = config.mask_head
    stages = ["res2", "res3", "res4", "res5"]
    levels = ["p2", "p3", "p4", "p5"]

    settings: dict[str, Any] = {
        "DEVICE": "cpu",
        "PIXEL_MEAN": list(config.input.mean),
        "PIXEL_STD": list(config.input.std),
        "MASK_ON": bool(mask),
        "BACKBONE.NAME": "build_resnet_fpn_backbone",
        "BACKBONE.FREEZE_AT": config.backbone.frozen_stages,
        "RESNETS.DEPTH": config.backbone.depth,
        "RESNETS.OUT_FEATURES": stages,
        "RESNETS.RES2_OUT_CHANNELS": model.backbone.channels[0],  # type: ignore[index]
        "RESNETS.STRIDE_IN_1X1": config.backbone.stride_in_1x1,
        "FPN.IN_FEATURES": stages,
        "FPN.OUT_CHANNELS": config.neck.channels,
        "ANCHOR_GENERATOR.SIZES": [list(sizes) for sizes in rpn.anchors.sizes],
        "RPN.IN_FEATURES": [*levels, "p6"],
        "RPN.PRE_NMS_TOPK_TRAIN": rpn.train_proposals.per_level,
        "RPN.POST_NMS_TOPK_TRAIN": rpn.train_proposals.per_image,
        "RPN.PRE_NMS_TOPK_TEST": rpn.test_proposals.per_level,
        "RPN.POST_NMS_TOPK_TEST": rpn.test_proposals.per_image,
        "ROI_HEADS.NAME": "StandardROIHeads",
        "ROI_HEADS.IN_FEATURES": levels,
        "ROI_HEADS.NUM_CLASSES": len(model.classes),
        "ROI_HEADS.BATCH_SIZE_PER_IMAGE": box.samples,
        "ROI_HEADS.POSITIVE_FRACTION": box.positive_fraction,
        "ROI_HEADS.SCORE_THRESH_TEST": box.score_threshold,
        "ROI_BOX_HEAD.NAME": "FastRCNNConvFCHead",
        "ROI_BOX_HEAD.NUM_FC": box.fcs,
        "ROI_BOX_HEAD.FC_DIM": box.fc_channels,
        "ROI_BOX_HEAD.POOLER_RESOLUTION": box.pool_size,
        "ROI_BOX_HEAD.POOLER_SAMPLING_RATIO": config.roi_align.sampling_ratio,
        "ROI_MASK_HEAD.POOLER_SAMPLING_RATIO": config.roi_align.sampling_ratio,
    }
    if mask:
        settings["ROI_MASK_HEAD.NUM_CONV"] = mask.convs
        settings["ROI_MASK_HEAD.CONV_DIM"] = mask.channels
    return settings


def _torchvision_backbone(model: Detector) -> nn.Module:
    config = model.config.backbone
    if not isinstance(config, ResNetConfig) or config.depth < 18 or config.width != 64 or config.norm != "frozen_bn":
        fix = "choose a standard ResNet with frozen BatchNorm, as in mask_rcnn_r18_small"
        raise ConfigError("torchvision has no twin of this backbone", "model.backbone", fix)

    build_resnet = getattr(torchvision.models, f"resnet{config.depth}")
    resnet = build_resnet(norm_layer=torchvision.ops.FrozenBatchNorm2d)
    stages = [resnet.conv1, resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4]
    for stage in stages[: config.frozen_stages]:
        stage.requires_grad_(False)

    outputs = {"layer1": "0", "layer2": "1", "layer3": "2", "layer4": "3"}
    return BackboneWithFPN(resnet, outputs, model.backbone.channels, model.config.neck.channels)


def _copy_weights(model: Detector, twin: nn.Module, convert: Callable[[Tensors], Tensors]) -> None:
    """Give `twin` the weights of `model`, although `convert` imports weights the other way.

    `convert` only moves numbers about. So converting the twin's weights' positions, in place of
    their values, shows where in the twin each of detkit's weights belongs.
    """
    ours = model.state_dict()
    theirs = twin.state_dict()

    def as_their_state_dict(flat: Tensor) -> dict[str, Tensor]:
        parts = flat.split([tensor.numel() for tensor in theirs.values()])
        return {name: part.view(theirs[name].shape) for name, part in zip(theirs, parts, strict=True)}

    their_values = torch.cat([tensor.flatten() for tensor in theirs.values()])
    their_positions = as_their_state_dict(torch.arange(len(their_values)))
    for name, positions in convert(their_positions).items():
        their_values[positions] = ours[name].cpu()
    twin.load_state_dict(as_their_state_dict(their_values))
