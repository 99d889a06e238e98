"""Faster R-CNN, and with a mask head Mask R-CNN."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from detkit.config.model import PYRAMID_STRIDES, InputConfig, ModelConfig
from detkit.models.box_head import BoxHead
from detkit.models.fpn import FPN
from detkit.models.mask_head import MaskHead
from detkit.models.resnet import ResNet
from detkit.models.rpn import RPN
from detkit.ops.forms import Ops
from detkit.structures.batch import Batch, Detections
from detkit.structures.category import Category
from detkit.structures.pyramid import Pyramid


class Detector(nn.Module):
    def __init__(self, config: ModelConfig, classes: Sequence[Category], ops: Ops) -> None:
        super().__init__()
        self.config, self.classes = config, tuple(classes)
        channels, count = config.neck.channels, len(classes)
        self.normalise = Normalise(config.input)
        self.backbone = ResNet(config.backbone)
        self.neck = FPN(config.neck, self.backbone.channels)
        self.rpn = RPN(config.rpn, channels, ops)
        self.box_head = BoxHead(config.box_head, config.roi_align, channels, count, ops)
        mask = config.mask_head
        self.mask_head = MaskHead(mask, config.roi_align, channels, count, ops) if mask else None
        self.to(memory_format=torch.channels_last)

    @property
    def device(self) -> torch.device:
        return self.backbone.stem.weight.device

    def static_parts(self) -> list[nn.Module]:
        """The parts whose shapes depend on nothing but the padded images', so that they can be compiled."""
        return [self.normalise, self.backbone, self.neck, self.rpn.head]

    def recomputable_parts(self) -> list[nn.Module]:
        """The parts that hold most of a step's activations, for gradient checkpointing."""
        parts = [*self.backbone.blocks(), self.box_head.convs, *([self.mask_head.convs] if self.mask_head else [])]
        return [part for part in parts if any(parameter.requires_grad for parameter in part.parameters())]

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        """The losses, by name: the same ones for every batch."""
        return self.losses(self.features(batch), batch)

    @torch.no_grad()
    def detect(self, batch: Batch, threshold: float | None = None) -> Detections:
        """The detections that score above `threshold`, by default the config's. Call `eval()` first."""
        return self.detections(self.features(batch), batch, threshold)

    def features(self, batch: Batch) -> Pyramid:
        maps = self.neck(self.backbone(self.normalise(batch.images, batch.sizes)))
        return Pyramid.of(maps, [1 / stride for stride in PYRAMID_STRIDES])

    def losses(self, pyramid: Pyramid, batch: Batch) -> dict[str, Tensor]:
        proposals, rpn_losses = self.rpn(pyramid, batch)
        rois, box_losses = self.box_head(pyramid, proposals, batch)
        mask_losses = self.mask_head(pyramid, rois, batch) if self.mask_head else {}
        return rpn_losses | box_losses | mask_losses

    def detections(self, pyramid: Pyramid, batch: Batch, threshold: float | None = None) -> Detections:
        threshold = self.config.box_head.score_threshold if threshold is None else threshold
        proposals = self.rpn.propose(pyramid, batch)
        detections = self.box_head.detect(pyramid, proposals, batch.sizes, threshold)
        if self.mask_head is None:
            return detections
        return replace(detections, masks=self.mask_head.detect(pyramid, detections))


class Normalise(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, config: InputConfig) -> None:
        super().__init__()
        self.bgr = config.channels == "bgr"
        self.register_buffer("mean", torch.tensor(config.mean, dtype=torch.float32), persistent=False)
        self.register_buffer("std", torch.tensor(config.std, dtype=torch.float32), persistent=False)

    def forward(self, images: Tensor, sizes: Tensor) -> Tensor:
        """uint8 [B, H, W, 3] -> float32 [B, 3, H, W], channels last, and zero in the padding."""
        rows = torch.arange(images.shape[1], device=images.device) < sizes[:, :1]
        columns = torch.arange(images.shape[2], device=images.device) < sizes[:, 1:]
        inside = rows[:, :, None, None] & columns[:, None, :, None]
        images = images.flip(3) if self.bgr else images
        return (images - self.mean).div_(self.std).mul_(inside).permute(0, 3, 1, 2)
