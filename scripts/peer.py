"""torchvision's twin of a detkit model, for the benchmarks and the parity tests."""

from typing import Any

import torch
import torchvision
from torch import Tensor, nn
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import BackboneWithFPN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.rpn import RPNHead

from detkit.models.detector import Detector
from detkit.structures.batch import Batch
from detkit.weights.foreign.torchvision import convert

# The overrides under which detkit computes what torchvision does.
CONVENTIONS = [
    "model.rpn.anchors.placement=torchvision",
    f"model.rpn.smooth_l1_beta={1 / 9}",
    f"model.box_head.smooth_l1_beta={1 / 9}",
    "model.roi_align.aligned=false",
    "model.mask_head.targets=torchvision",
    "model.mask_head.paste=torchvision",
]


def twin(model: Detector) -> Any:
    """The same network with the same weights and the same numbers of proposals and samples. It never resizes."""
    config, classes = model.config, len(model.classes) + 1
    rpn, box, mask, channels = config.rpn, config.box_head, config.mask_head, config.neck.channels
    parts = {
        "rpn_head": RPNHead(channels, model.rpn.anchors.per_cell, rpn.convs),
        "rpn_pre_nms_top_n_train": rpn.train_proposals.per_level,
        "rpn_post_nms_top_n_train": rpn.train_proposals.per_image,
        "rpn_pre_nms_top_n_test": rpn.test_proposals.per_level,
        "rpn_post_nms_top_n_test": rpn.test_proposals.per_image,
        "box_head": TwoMLPHead(channels * box.pool_size**2, box.fc_channels),
        "box_predictor": FastRCNNPredictor(box.fc_channels, classes),
        "box_batch_size_per_image": box.samples,
        "box_positive_fraction": box.positive_fraction,
    }
    if mask:
        parts["mask_head"] = MaskRCNNHeads(channels, [mask.channels] * mask.convs, 1)
        parts["mask_predictor"] = MaskRCNNPredictor(mask.channels, mask.channels, classes)
    peer = (detection.MaskRCNN if mask else detection.FasterRCNN)(_backbone(model), **parts)
    never_resize(peer)
    _copy_weights(model, peer)
    return peer


def never_resize(peer: Any) -> None:
    peer.transform.resize = _unchanged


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


def _unchanged(image: Tensor, target: object = None) -> tuple[Tensor, object]:
    return image, target


def _backbone(model: Detector) -> nn.Module:
    config = model.config.backbone
    resnet = getattr(torchvision.models, f"resnet{config.depth}")(norm_layer=torchvision.ops.FrozenBatchNorm2d)
    for part in [resnet.conv1, resnet.layer1, resnet.layer2, resnet.layer3, resnet.layer4][: config.frozen_stages]:
        part.requires_grad_(False)
    layers = {f"layer{i + 1}": str(i) for i in range(4)}
    return BackboneWithFPN(resnet, layers, model.backbone.channels, model.config.neck.channels)


def _copy_weights(model: Detector, peer: nn.Module) -> None:
    """The importer only moves numbers about, so importing their positions shows where each one came from."""
    theirs, ours = peer.state_dict(), model.state_dict()
    values = torch.cat([tensor.flatten() for tensor in theirs.values()])

    def split(flat: Tensor) -> dict[str, Tensor]:
        parts = flat.split([tensor.numel() for tensor in theirs.values()])
        return {name: part.view(theirs[name].shape) for name, part in zip(theirs, parts, strict=True)}

    for name, positions in convert(split(torch.arange(len(values)))).items():
        values[positions] = ours[name].cpu()
    peer.load_state_dict(split(values))
