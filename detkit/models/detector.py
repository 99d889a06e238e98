"""Faster R-CNN; and with more heads or stages, Mask, Keypoint and Cascade R-CNN."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor, nn

from detkit.config.features import PYRAMID_STRIDES
from detkit.config.model import ModelConfig
from detkit.models.backbone.build import build_backbone, build_neck
from detkit.models.backbone.vit import ViTBackbone
from detkit.models.crowds import (
    NO_GROWTH,
    Growth,
    confident_count,
    in_parts,
    is_crowded,
    lacks_proposals,
    more_proposals,
    noting_lack,
)
from detkit.models.custom_parts import BaseHead, build_head
from detkit.models.gradient_checkpointing import checkpoint_blocks
from detkit.models.layers import ConvNorm, Normalise, ParameterGroup, parameter_groups, unstride_narrow_convolutions
from detkit.models.losses import add_losses
from detkit.models.roi_heads.box_head import BoxHead
from detkit.models.roi_heads.cascade import Cascade
from detkit.models.roi_heads.foreground import compact, every_slot, select_foreground
from detkit.models.roi_heads.keypoint_head import KeypointHead
from detkit.models.roi_heads.mask_head import DETAIL_CHANNELS, MaskHead, rescore
from detkit.models.roi_heads.probe import LinearProbe
from detkit.models.roi_heads.roi_head import RoiHead
from detkit.models.rpn import RPN
from detkit.ops.cpu.onednn import fast_products
from detkit.ops.dispatch import Ops
from detkit.structures.batch import Batch, Detections
from detkit.structures.category import Category
from detkit.structures.pyramid import Pyramid


class DetectorLike(Protocol):
    """What the code before and after a model reads of it. A Detector has it, and so has an ONNX file."""

    @property
    def config(self) -> ModelConfig: ...

    @property
    def classes(self) -> tuple[Category, ...]: ...

    @property
    def device(self) -> torch.device: ...


class Detector(nn.Module):
    """A two-stage detector, which detectron2 calls GeneralizedRCNN.

        images -> backbone -> neck -> RPN -> box head -> mask head, keypoint head

    Calling it on a Batch gives the losses, and `detect` gives the detections. Label k is the class
    `classes[k]`. `ops` chooses the implementations of RoIAlign, NMS and matching.
    """

    def __init__(self, config: ModelConfig, classes: Sequence[Category], ops: Ops) -> None:
        super().__init__()
        self.config = config
        self.classes = tuple(classes)
        self.ops = ops

        self.normalise = Normalise(config.input)
        self.backbone, backbone_channels = build_backbone(config.backbone, config.input.network_channels)
        self.neck = build_neck(config.neck, backbone_channels)
        channels = config.neck.channels
        self.rpn = build_head(RPN, config.rpn, channels, ops)

        stages = [
            build_head(BoxHead, config.box_head, config.roi_align, channels, len(classes), ops, stage)
            for stage in range(len(config.box_head.stage_ious))
        ]
        self.box_head = Cascade(config.box_head, stages, ops) if len(stages) > 1 else stages[0]
        self.probe: LinearProbe | None = None
        if isinstance(self.backbone, ViTBackbone) and self.backbone.probe_channels:
            self.probe = LinearProbe(self.backbone.probe_channels, len(classes))
        self.mask_head: MaskHead | None = None
        if config.mask_head:
            self.mask_head = build_head(MaskHead, config.mask_head, config.roi_align, channels, len(classes), ops)
        self.detail: nn.Module | None = None  # the features with which the mask head refines its masks
        if config.mask_head and config.mask_head.refine:
            stem = ConvNorm(config.input.network_channels, DETAIL_CHANNELS, kernel=3, stride=2, norm="gn")
            self.detail = nn.Sequential(stem, nn.ReLU())
        self.keypoint_head: KeypointHead | None = None
        if config.keypoint_head:
            self.keypoint_head = build_head(KeypointHead, config.keypoint_head, config.roi_align, channels, ops)
        self.to(memory_format=torch.channels_last)
        unstride_narrow_convolutions(self)

    def forward(self, batch: Batch, static: bool = False) -> dict[str, Tensor]:
        """Compute the scalar losses, by name. The names are the same for every batch."""
        return self.losses(self.features(batch), batch, static)

    @torch.no_grad()
    def detect(self, batch: Batch, threshold: float | None = None) -> Detections:
        """Find the objects that score above `threshold`, by default the config's.

        Call `eval()` first.
        """
        with fast_products(self.device):
            return self.detections(self.features(batch), batch, threshold)

    def features(self, batch: Batch) -> Pyramid:
        """Run the backbone and the neck: five maps [B, C, h, w], at strides 4 to 64."""
        images = self.normalise(batch.images, batch.sizes)
        maps = self.backbone(images)
        logits = self.probe(maps.pop(), images) if self.probe else None
        pyramid = Pyramid.of(self.neck(maps), [1 / stride for stride in PYRAMID_STRIDES])
        detail = Pyramid.of([self.detail(images)], [1 / 2]) if self.detail else None
        return replace(pyramid, detail=detail, logits=logits)

    def losses(self, pyramid: Pyramid, batch: Batch, static: bool = False) -> dict[str, Tensor]:
        """Compute the losses from the batch's `features`.

        If `static`, the mask and keypoint heads run on as many RoIs as could be foreground, so that
        no shape depends on the data, as a CUDA graph needs.
        """
        proposals, rpn_losses = self.rpn(pyramid, batch)
        rois, box_losses = self.box_head(pyramid, proposals, batch)
        losses = add_losses(rpn_losses, box_losses, "model.box_head")
        if not self.object_heads:
            return losses

        is_annotated = torch.stack([head.can_learn(batch.targets) for head in self.object_heads]).any(0)
        capacity = pyramid.images * self.config.box_head.most_positives if static else None
        foreground = select_foreground(rois, is_annotated, capacity)
        for head in self.object_heads:
            losses = add_losses(losses, head(pyramid, foreground, batch), head.CONFIG_KEY)
        return losses

    def detections(
        self,
        pyramid: Pyramid,
        batch: Batch,
        threshold: float | Tensor | None = None,
        static: bool = False,
        growth: Growth = NO_GROWTH,
    ) -> Detections:
        """Compute the detections from the batch's `features`.

        If `static`, the mask and keypoint heads also run on the slots that hold no detection.
        `growth` is as for `box_detections`.
        """
        if threshold is None:
            threshold = self.config.box_head.score_threshold

        detections = self.box_detections(pyramid, batch, threshold, static, growth)
        if not self.object_heads:
            return detections

        def with_heads(part: Detections) -> Detections:
            image, slot = every_slot(part.valid) if static else compact(part.valid)
            for head in self.object_heads:
                part = head.detect(pyramid, part, image, slot)
            return part

        is_whole = static or torch.compiler.is_exporting()
        detections = with_heads(detections) if is_whole else in_parts(with_heads, detections)
        return rescore(detections, threshold) if self.config.rescores else detections

    def box_detections(
        self, pyramid: Pyramid, batch: Batch, threshold: float | Tensor, static: bool, growth: Growth
    ) -> Detections:
        """Compute the detections' boxes, class scores and labels alone.

        The caps in `growth` grow for the images that need it. Where they cannot, as when all shapes
        are `static`, the result's `cut_scores` say so.
        """
        most = growth.most_detections(self.config.box_head, static)
        anchors = self.rpn.score(pyramid, batch.sizes)
        proposals = self.rpn.propose(anchors, self.config.rpn.test_proposals)
        found = self.box_head.detect(pyramid, proposals, batch.sizes, threshold, most)
        if not growth.proposals:
            return found
        if static or torch.compiler.is_exporting():
            return noting_lack(found, anchors, proposals)
        if not is_crowded(found).any():
            return found

        by_image = [found.of_image(image) for image in range(pyramid.images)]
        for image in lacks_proposals(found, anchors, proposals).nonzero()[:, 0].tolist():
            alone = anchors._replace(outputs=anchors.outputs[image, None], sizes=batch.sizes[image, None])
            more = more_proposals(self.rpn, alone)
            again = self.box_head.detect(pyramid.of_image(image), more, alone.sizes, threshold, most)
            if confident_count(again) > confident_count(by_image[image]):
                by_image[image] = noting_lack(again, alone, more)
        return Detections.joined(by_image)

    @property
    def device(self) -> torch.device:
        return self.normalise.mean.device

    @property
    def object_heads(self) -> list[MaskHead | KeypointHead]:
        """The mask and keypoint heads, if it has them. They run only on foreground RoIs."""
        return [head for head in (self.mask_head, self.keypoint_head) if head is not None]

    @property
    def heads(self) -> list[nn.Module]:
        """All the parts that read the feature pyramid."""
        return [self.rpn, self.box_head, *self.object_heads]

    def parameter_groups(self) -> dict[nn.Parameter, ParameterGroup]:
        """Say how each parameter learns. Each head decides for its own, and the backbone gives their depths."""
        groups = parameter_groups(self)
        for head in self.modules():
            if isinstance(head, BaseHead):
                groups |= head.parameter_groups()

        # What `depths` leaves out, such as the ViT's adapter, is not pretrained and learns like a head.
        depths_of = getattr(self.backbone, "depths", None)
        depths = depths_of() if callable(depths_of) else dict.fromkeys(self.backbone.parameters(), 0)
        return groups | {parameter: groups[parameter]._replace(depth=depth) for parameter, depth in depths.items()}

    def static_parts(self) -> list[nn.Module]:
        """List the parts that can be compiled: their shapes depend only on the padded images'."""
        return [self.normalise, self.backbone, self.neck, self.rpn.head]

    def enable_gradient_checkpointing(self) -> None:
        """Save memory by running the backbone's blocks and the heads' convolutions again in the backward pass."""
        checkpoint_blocks(self.backbone)
        for head in self.modules():
            if isinstance(head, RoiHead) and any(parameter.requires_grad for parameter in head.convs.parameters()):
                head.gradient_checkpointing = True


@torch.no_grad()
def folded_copy(model: Detector, dtype: torch.dtype) -> Detector:
    """Copy a detector for inference, with its BatchNorm layers folded into the convolutions.

    The large weights are cast to `dtype`, which autocast would otherwise do on every call. The copy
    is in evaluation mode and cannot be trained. `model` is left as it is.
    """
    folded = copy.deepcopy(model).eval().requires_grad_(False)
    for name, module in list(folded.named_modules()):
        if isinstance(module, ConvNorm):
            _fold(module, dtype)
        elif isinstance(module, BoxHead):
            module.fcs.to(dtype)
        elif isinstance(module, nn.Linear) and name.startswith("backbone.vit."):
            module.to(dtype)
    return folded


def _fold(conv: ConvNorm, dtype: torch.dtype) -> None:
    """Move a convolution's BatchNorm, frozen or not, into its weight and bias, and cast those."""
    norm = conv.norm
    weight, bias = conv.folded()  # this covers frozen BatchNorm
    if isinstance(norm, nn.BatchNorm2d):
        assert norm.running_mean is not None and norm.running_var is not None
        weight, bias = nn.utils.fuse_conv_bn_weights(
            weight, bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        )

    # GroupNorm's scale depends on its input, so it cannot be folded.
    if not isinstance(norm, nn.GroupNorm):
        conv.norm = None
    conv.weight = nn.Parameter(weight.to(dtype), requires_grad=False)
    conv.bias = None if bias is None else nn.Parameter(bias.to(dtype), requires_grad=False)
