"""The RoI head that predicts each object's mask, and `model.mask_head.rescore`, which scores the mask."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from detkit.config.heads import MaskHeadConfig, RoiAlignConfig
from detkit.models.layers import ConvStack, predictor
from detkit.models.losses import masked_mean
from detkit.models.roi_heads.foreground import ForegroundRois
from detkit.models.roi_heads.roi_head import RoiHead
from detkit.models.roi_heads.unet import UNet
from detkit.ops.bilinear import Grid
from detkit.ops.dispatch import Ops
from detkit.structures.batch import Batch, Detections, Targets
from detkit.structures.pyramid import Pyramid

ROIS_AT_ONCE = 4  # on a CPU, so that their upsampled pixels stay in the cache
DETAIL_CHANNELS, REFINED_CHANNELS = 16, 32  # with `refine`


class MaskHead(RoiHead):
    """Mask R-CNN's head: predicts a mask of M x M pixels over an RoI, for that RoI's class.

    In training it runs `predict` and `losses` on the foreground RoIs. M is `self.size`, and
    `channels` are the pyramid's.
    """

    CONFIG_KEY = "model.mask_head"

    def __init__(
        self, config: MaskHeadConfig, roi_align: RoiAlignConfig, channels: int, classes: int, ops: Ops
    ) -> None:
        super().__init__(config, roi_align, channels, config.channels, ops)
        self.config = config
        self.size = 2 * config.pool_size
        if config.unet and not config.is_own:
            self.convs, self.feature_channels = UNet(config, channels), config.channels

        upsample_channels = config.upsample_channels or (DETAIL_CHANNELS if config.refine else config.channels)
        self.upsample = nn.ConvTranspose2d(self.feature_channels, upsample_channels, 2, stride=2)
        nn.init.kaiming_normal_(self.upsample.weight, mode="fan_out", nonlinearity="relu")
        if config.refine:
            self.refine = ConvStack(2, upsample_channels + DETAIL_CHANNELS, REFINED_CHANNELS, "none")
        self.predictor = predictor(REFINED_CHANNELS if config.refine else upsample_channels, classes, std=0.001)
        if config.predictor_init == "shared":
            # Weights near zero turn with every step, so the layers before them chase a moving target.
            with torch.no_grad():
                self.predictor.weight.copy_(F.normalize(self.predictor.weight[:1].clone()))

    @staticmethod
    def can_learn(targets: Targets) -> Tensor:
        """Find the objects that have a mask, bool [B, G]."""
        mask_widths = targets.masks.windows[..., 3]
        return mask_widths > 0

    def forward(self, pyramid: Pyramid, rois: ForegroundRois, batch: Batch) -> dict[str, Tensor]:
        """Return the head's losses on the foreground RoIs."""
        labels = batch.targets.labels[rois.image, rois.objects]
        logits = self.predict(pyramid, rois.boxes, rois.image, labels)
        return self.checked(self.losses(logits, rois, batch))

    def detect(self, pyramid: Pyramid, detections: Detections, image: Tensor, slot: Tensor) -> Detections:
        """Return the detections with masks for those at `image` [R] and `slot` [R]."""
        boxes = detections.boxes[image, slot]
        labels = detections.labels[image, slot]
        logits = self.predict(pyramid, boxes, image, labels)

        masks = logits.new_zeros(*detections.valid.shape, self.size, self.size)
        masks.index_put_((image, slot), logits.sigmoid())
        return replace(detections, masks=masks)

    def predict(self, pyramid: Pyramid, boxes: Tensor, image: Tensor, labels: Tensor) -> Tensor:
        """Run the head's layers on the boxes [R, 4] in their `image` [R].

        Returns float32 logits [R, M, M], for each box's class in `labels` [R] alone.
        """
        features = self.roi_features(pyramid, boxes, image)
        class_weight = self.predictor.weight.index_select(0, labels)
        class_bias = self.predictor.bias.index_select(0, labels)
        count, side = features.shape[0], self.config.pool_size
        if self.config.refine:
            pixels = self._refined(features, pyramid, boxes, image)
            logits = (class_weight[:, None] @ pixels.mT).float() + class_bias[:, None, None]
            return logits.view(count, self.size, self.size)

        logits = self._upsample_and_weigh(features.permute(0, 2, 3, 1), class_weight) + class_bias[:, None]
        # From 2 x 2 pixels for each cell to rows of pixels.
        logits = logits.view(count, side, side, 2, 2).transpose(2, 3)
        return logits.reshape(count, self.size, self.size).float()

    def losses(self, logits: Tensor, rois: ForegroundRois, batch: Batch) -> dict[str, Tensor]:
        """Compute the scalar loss `mask`: binary cross entropy on the logits [R, M, M], and perhaps Dice."""
        masks, valid = self.mask_targets(rois, batch)
        errors = F.binary_cross_entropy_with_logits(logits, masks, reduction="none").mean((1, 2))
        if self.config.dice_weight:
            errors = errors + self.config.dice_weight * dice_loss(logits.sigmoid(), masks)
        return {"mask": masked_mean(errors, valid)}

    def mask_targets(self, rois: ForegroundRois, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the true masks on the RoIs, float32 [R, M, M] in 0..1, and which count, bool [R].

        An RoI counts if it is valid and its object has a mask.
        """
        if self.config.targets == "exact":
            grid = Grid(self.size, self.size, sampling_ratio=2, aligned=True)
        else:
            grid = Grid(self.size, self.size, sampling_ratio=0, aligned=False)

        packed = batch.targets.masks
        windows = packed.windows[rois.image, rois.objects]
        masks = self.ops.crop_masks(packed.pixels, windows, batch.sizes[rois.image], rois.boxes, grid)
        has_mask = self.can_learn(batch.targets)[rois.image, rois.objects]
        return masks, rois.valid & has_mask

    def _refined(self, features: Tensor, pyramid: Pyramid, boxes: Tensor, image: Tensor) -> Tensor:
        """Upsample features [R, C, S, S], and join them with the pyramid's `detail`: [R, M * M, C'].

        As in RefineMask (Zhang et al., 2021), the edges then come from finer features than the FPN has.
        """
        assert pyramid.detail is not None
        grid = Grid(self.size, self.size, sampling_ratio=1, aligned=True)
        edges = self.ops.pool_rois(pyramid.detail, boxes, image, torch.zeros_like(image), grid).permute(0, 3, 1, 2)
        upsampled = self.upsample(features).relu()
        refined = self.refine(torch.cat([upsampled, edges.to(upsampled.dtype)], 1))
        return refined.permute(0, 2, 3, 1).flatten(1, 2)

    def _upsample_and_weigh(self, features: Tensor, class_weight: Tensor) -> Tensor:
        """Upsample features [R, S, S, C], and weigh them by `class_weight` [R, C']: [R, S * S * 4].

        The upsampling's kernels do not overlap, so it is a matrix product, which gives each cell
        its 2 x 2 pixels.
        """
        assert self.upsample.bias is not None
        kernel = self.upsample.weight.permute(2, 3, 1, 0).flatten(0, 2)
        bias = self.upsample.bias.repeat(4)

        def logits_of(features: Tensor, weight: Tensor) -> Tensor:
            pixels = F.linear(features.flatten(0, 2), kernel, bias)
            pixels = pixels.view(features.shape[0], self.size**2, -1)
            return _ReluAndWeigh.apply(pixels, weight.to(pixels.dtype))

        if not features.is_cpu or torch.compiler.is_compiling():
            return logits_of(features, class_weight)

        chunks = zip(features.split(ROIS_AT_ONCE), class_weight.split(ROIS_AT_ONCE), strict=True)
        return torch.cat([logits_of(chunk, weight) for chunk, weight in chunks])


class _ReluAndWeigh(torch.autograd.Function):
    """`relu(pixels) @ weight` for each RoI: [R, P, C] and [R, C] -> [R, P].

    `pixels` is the head's largest tensor, and autograd's own backward pass would make three more of
    its size.
    """

    @staticmethod
    def forward(ctx: Any, pixels: Tensor, weight: Tensor) -> Tensor:
        activations = pixels.relu()
        ctx.save_for_backward(activations, weight)
        return (weight[:, None] @ activations.mT)[:, 0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        activations, weight = ctx.saved_tensors
        pixels_gradient = activations.sign().mul_(gradient[..., None]).mul_(weight[:, None])
        weight_gradient = (gradient[:, None] @ activations)[:, 0]
        return pixels_gradient, weight_gradient


def dice_loss(probabilities: Tensor, masks: Tensor) -> Tensor:
    """1 less the Dice coefficient, [R, M, M] -> [R]. It weighs a thin mask as much as a full one."""
    overlap = (probabilities * masks).sum((1, 2))
    sizes = (probabilities.square() + masks.square()).sum((1, 2))
    return 1 - (2 * overlap + 1) / (sizes + 1)


def mask_quality(probabilities: Tensor) -> Tensor:
    """Estimate the IoU of each thresholded mask with its object: [..., M, M] -> [...], from 0 to 1.

    If each cell is the object's with its probability, this is the expected intersection over the
    expected union. Mask Scoring R-CNN (Huang et al., 2019) trains a head for the same number.
    """
    cells = probabilities.flatten(-2)
    is_kept = cells >= 0.5
    intersection = (cells * is_kept).sum(-1)
    union = torch.where(is_kept, 1, cells).sum(-1)
    return intersection / union.clamp(min=1)


def rescore(detections: Detections, threshold: float | Tensor) -> Detections:
    """Multiply the scores by their masks' quality, apply `threshold` to the products, and sort.

    No score rises, so nothing that the box head has dropped at `threshold` could have passed.
    """
    assert detections.masks is not None
    # The slots without a detection show how near a model has come. One that NMS has suppressed
    # must not do that with a higher score than its rival now has.
    near_misses = torch.where(detections.scores > threshold, 0, detections.scores)
    quality = mask_quality(detections.masks)
    scores = torch.where(detections.valid, detections.scores * quality, near_misses)

    order = scores.argsort(dim=1, descending=True, stable=True)
    image = torch.arange(len(order), device=order.device)[:, None]
    rescored = replace(detections, scores=scores, valid=scores > threshold)
    return rescored.apply_to_slots(lambda tensor: tensor[image, order])
