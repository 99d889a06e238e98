"""A detkit model's twins: the same network with the same weights, and as many proposals and samples."""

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

from detkit.errors import ConfigError
from detkit.models.detector import Detector
from detkit.structures.batch import Batch
from detkit.weights.foreign import detectron2 as from_detectron2
from detkit.weights.foreign import torchvision as from_torchvision
from detkit.weights.foreign.tensors import Tensors

# The overrides under which detkit computes what torchvision does.
CONVENTIONS = [
    "model.rpn.anchors.placement=torchvision",
    f"model.rpn.smooth_l1_beta={1 / 9}",
    f"model.box_head.smooth_l1_beta={1 / 9}",
    "model.roi_align.aligned=false",
    "model.mask_head.targets=torchvision",
    "model.mask_head.paste=torchvision",
]


def torchvision_twin(model: Detector) -> Any:
    config, classes = model.config, len(model.classes) + 1
    rpn, box, mask, channels = config.rpn, config.box_head, config.mask_head, config.neck.channels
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
    peer = (detection.MaskRCNN if mask else detection.FasterRCNN)(_backbone(model), **parts)
    _copy_weights(model, peer, from_torchvision.convert)
    return peer


def detectron2_twin(model: Detector) -> Any:
    from scripts.peers.detectron2_model import Detectron2

    config, levels = model.config, ["p2", "p3", "p4", "p5"]
    rpn, box, mask, stages = config.rpn, config.box_head, config.mask_head, ["res2", "res3", "res4", "res5"]
    settings = {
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
    } | ({"ROI_MASK_HEAD.NUM_CONV": mask.convs, "ROI_MASK_HEAD.CONV_DIM": mask.channels} if mask else {})
    sides = {"INPUT.MIN_SIZE_TEST": config.input.short_side, "INPUT.MAX_SIZE_TEST": config.input.max_side}
    peer = Detectron2({f"MODEL.{key}": value for key, value in settings.items()} | sides)
    _copy_weights(model, peer.network, from_detectron2.convert)
    return peer


def as_lists(batch: Batch) -> tuple[list[Tensor], list[dict[str, Tensor]]]:
    """A batch as torchvision takes it, without its crowd regions."""
    images, targets = [], []
    for row, (height, width) in enumerate(batch.sizes.tolist()):
        valid = batch.targets.valid[row]
        masks = torch.zeros(int(valid.sum()), height, width, dtype=torch.uint8)
        for mask, (start, x, y, w, h) in zip(masks, batch.targets.masks.windows[row, valid].tolist(), strict=True):
            mask[y : y + h, x : x + w] = batch.targets.masks.pixels[start : start + w * h].view(h, w)
        images.append(batch.images[row, :height, :width].permute(2, 0, 1).contiguous() / 255)
        boxes, labels = batch.targets.boxes[row, valid], batch.targets.labels[row, valid] + 1
        targets.append({"boxes": boxes, "labels": labels, "masks": masks})
    return images, targets


def _backbone(model: Detector) -> nn.Module:
    config = model.config.backbone
    if config.type != "resnet" or config.depth < 18 or (config.width, config.norm) != (64, "frozen_bn"):
        fix = "choose a standard ResNet with frozen BatchNorm, as in mask_rcnn_r18_small"
        raise ConfigError("torchvision has no twin of this backbone", "model.backbone", fix)
    resnet = getattr(torchvision.models, f"resnet{config.depth}")(norm_layer=torchvision.ops.FrozenBatchNorm2d)
    for part in [resnet.conv1, resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4][: config.frozen_stages]:
        part.requires_grad_(False)
    layers = {f"layer{i + 1}": str(i) for i in range(4)}
    return BackboneWithFPN(resnet, layers, model.backbone.channels, model.config.neck.channels)


def _copy_weights(model: Detector, peer: nn.Module, convert: Callable[[Tensors], Tensors]) -> None:
    """The importer only moves numbers about, so importing their positions shows where each one came from."""
    theirs, ours = peer.state_dict(), model.state_dict()
    values = torch.cat([tensor.flatten() for tensor in theirs.values()])

    def split(flat: Tensor) -> dict[str, Tensor]:
        parts = flat.split([tensor.numel() for tensor in theirs.values()])
        return {name: part.view(theirs[name].shape) for name, part in zip(theirs, parts, strict=True)}

    for name, positions in convert(split(torch.arange(len(values)))).items():
        values[positions] = ours[name].cpu()
    peer.load_state_dict(split(values))
