"""The RoI head that classifies proposals and refines their boxes."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detkit.config.model import BoxHeadConfig, RoiAlignConfig
from detkit.models.layers import ConvStack, predictor
from detkit.models.losses import masked_mean, regression_loss
from detkit.models.pooler import Pooler, image_index
from detkit.models.postprocess import select_detections
from detkit.models.proposals import Proposals
from detkit.models.sampling import Samples, sample
from detkit.ops.forms import Ops
from detkit.ops.matching import IGNORED, MatchRule
from detkit.structures.batch import Batch, Detections
from detkit.structures.boxes import clip, decode, encode, take
from detkit.structures.pyramid import Pyramid

DELTA_WEIGHTS = (10, 5)


class Rois(NamedTuple):
    """The proposals sampled for training."""

    boxes: Tensor  # [B, S, 4]
    objects: Tensor  # int64 [B, S]: each one's best object, which means something where it is positive
    samples: Samples


class BoxHead(nn.Module):
    """Its logits are the K classes and then the background."""

    def __init__(self, config: BoxHeadConfig, roi_align: RoiAlignConfig, channels: int, classes: int, ops: Ops) -> None:
        super().__init__()
        self.config, self.background, self.ops = config, classes, ops
        self.pooler = Pooler(roi_align, config.pool_size, ops)
        self.convs = ConvStack(config.convs, channels, config.conv_channels, config.norm)
        inputs, width = self.convs.channels * config.pool_size**2, config.fc_channels
        self.fcs = nn.ModuleList(nn.Linear(width if i else inputs, width) for i in range(config.fcs))
        self.classifier = predictor(width, classes + 1, std=0.01)
        self.regressor = predictor(width, classes * 4, std=0.001)

    def forward(self, pyramid: Pyramid, proposals: Proposals, batch: Batch) -> tuple[Rois, dict[str, Tensor]]:
        """The sampled RoIs, and the head's two losses on them."""
        rois = self._sample(proposals, batch)
        logits, deltas = self._predict(pyramid, rois.boxes)
        labels = batch.targets.labels.gather(1, rois.objects)
        wanted_class = torch.where(rois.samples.positive, labels, self.background)
        errors = F.cross_entropy(logits.flatten(0, 1), wanted_class.flatten(), reduction="none")
        own_deltas = deltas.gather(2, labels[..., None, None].expand(-1, -1, 1, 4)).squeeze(2)
        wanted = encode(take(batch.targets.boxes, rois.objects), rois.boxes, DELTA_WEIGHTS)
        return rois, {
            "class": masked_mean(errors, rois.samples.valid.flatten()),
            "box": regression_loss(own_deltas, wanted, rois.samples, self.config.smooth_l1_beta),
        }

    def detect(self, pyramid: Pyramid, proposals: Proposals, sizes: Tensor, threshold: float) -> Detections:
        logits, deltas = self._predict(pyramid, proposals.boxes)
        scores = torch.where(proposals.valid[..., None], logits.softmax(-1)[..., : self.background], 0)
        boxes = clip(decode(deltas, proposals.boxes[:, :, None], DELTA_WEIGHTS), sizes)
        return select_detections(boxes, scores, threshold, self.config, self.ops)

    def _sample(self, proposals: Proposals, batch: Batch) -> Rois:
        config, targets = self.config, batch.targets
        # The objects' own boxes join in, so that there are positives before the RPN has learnt anything.
        boxes = torch.cat([proposals.boxes, targets.boxes], 1)
        rule = MatchRule(config.positive_iou, config.positive_iou, low_quality=False)
        objects, state = self.ops.match_boxes(boxes, targets.boxes, targets.valid, targets.crowd, rule)
        state = torch.where(torch.cat([proposals.valid, targets.valid], 1), state, IGNORED)
        samples = sample(state, config.samples, config.positive_fraction, batch.seed + 1)
        return Rois(take(boxes, samples.index), objects.gather(1, samples.index), samples)

    def _predict(self, pyramid: Pyramid, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Boxes [B, S, 4] -> logits [B, S, K + 1] and deltas [B, S, K, 4], in float32."""
        features = self.convs(self.pooler(pyramid, boxes.flatten(0, 1), image_index(boxes)))
        features = features.permute(0, 2, 3, 1).flatten(1)
        for fc in self.fcs:
            features = fc(features).relu_()
        logits, deltas = self.classifier(features).float(), self.regressor(features).float()
        return logits.view(*boxes.shape[:2], -1), deltas.view(*boxes.shape[:2], -1, 4)
