"""The RoI head that classifies proposals and refines their boxes, and the NMS that makes detections of them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detkit.config.heads import BoxHeadConfig, RoiAlignConfig
from detkit.models.layers import predictor
from detkit.models.losses import BoxLoss, masked_mean
from detkit.models.roi_heads.probe import mean_logits
from detkit.models.roi_heads.roi_head import RoiHead
from detkit.models.rpn import Proposals
from detkit.models.sampling import SampledBoxes, sample
from detkit.ops.dispatch import Ops
from detkit.ops.matching import IGNORED, Matcher
from detkit.structures.batch import Batch, Detections
from detkit.structures.boxes import clip, decode, of_class, sides, take
from detkit.structures.pyramid import Pyramid

# Nearly every proposal passes a lower threshold, in some class. So only higher scores go beyond `max_detections`.
LOWEST_EXTRA_SCORE = 0.05


class BoxOutputs(NamedTuple):
    """What the box head predicts for the S RoIs of each image, for K classes."""

    logits: Tensor  # float32 [B, S, K + 1]: the classes, and then the background
    deltas: Tensor  # float32 [B, S, K, 4]


class BoxHead(RoiHead):
    """Fast R-CNN's head: classifies each proposal, and refines its box for each class.

    In training it runs `sample`, `predict` and `losses`. `channels` are the pyramid's, `classes`
    does not count the background, and `stage` is the head's place in a cascade, from 0.
    """

    CONFIG_KEY = "model.box_head"

    def __init__(
        self, config: BoxHeadConfig, roi_align: RoiAlignConfig, channels: int, classes: int, ops: Ops, stage: int = 0
    ) -> None:
        super().__init__(config, roi_align, channels, config.conv_channels, ops, custom_layers_flatten=True)
        self.config = config
        self.stage = stage
        self.background = classes  # the background's label
        self.positive_iou = config.stage_ious[stage]
        # A later stage makes smaller corrections.
        delta_weights = (10 * (stage + 1), 5 * (stage + 1))
        self.box_loss = BoxLoss(config, delta_weights, giou_weight=10)

        self.fcs = nn.ModuleList()
        width = self.feature_channels
        if not config.is_own:  # a user's layers return flat features, and replace these too
            width *= config.pool_size**2
            for _ in range(config.fcs):
                self.fcs.append(nn.Linear(width, config.fc_channels))
                width = config.fc_channels

        boxes_per_roi = 1 if config.agnostic_boxes else classes
        self.classifier = predictor(width, classes + 1, std=0.01)
        self.regressor = predictor(width, 4 * boxes_per_roi, std=0.001)

    def forward(self, pyramid: Pyramid, proposals: Proposals, batch: Batch) -> tuple[SampledBoxes, dict[str, Tensor]]:
        """Return the sampled RoIs, and the head's losses on them."""
        rois = self.sample(proposals, batch)
        outputs = self.predict(pyramid, rois.boxes)
        return rois, self.checked(self.losses(outputs, rois, batch))

    def detect(
        self, pyramid: Pyramid, proposals: Proposals, sizes: Tensor, threshold: float | Tensor, most: int | None = None
    ) -> Detections:
        """Turn proposals into detections above `threshold`, in images of `sizes` [B, 2]. See `select_detections`."""
        outputs = self.predict(pyramid, proposals.boxes)
        class_scores = outputs.logits.softmax(-1)[..., :-1]
        scores = torch.where(proposals.valid[..., None], class_scores, 0)
        boxes = self.moved(outputs, proposals.boxes, sizes)
        return select_detections(boxes, scores, threshold, self.config, self.ops, most)

    def sample(self, proposals: Proposals, batch: Batch) -> SampledBoxes:
        """Match the proposals to the ground truth, and draw `config.samples` RoIs for each image.

        The mask and keypoint heads learn on the foreground among them. In a cascade, only the
        first stage samples.
        """
        # The ground truth joins in, so that there is foreground before the RPN has learnt anything.
        targets = batch.targets
        boxes = torch.cat([proposals.boxes, targets.boxes], 1)
        valid = torch.cat([proposals.valid, targets.valid], 1)
        objects, state = self.match(boxes, valid, batch)

        seed = batch.seed + 1  # the RPN draws with the batch's own
        unpadded_width = proposals.boxes.shape[1] + targets.most_objects()
        samples = sample(state, self.config.samples, self.config.positive_fraction, seed, unpadded_width)
        return SampledBoxes(take(boxes, samples.index), objects.gather(1, samples.index), samples)

    def match(self, boxes: Tensor, valid: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Match the boxes [B, S, 4] that are `valid` [B, S] to the ground truth.

        Returns each one's best object and its state, both [B, S]. The state is 1 for foreground,
        0 for background and -1 for a box to ignore.
        """
        targets = batch.targets
        matcher = Matcher(self.positive_iou, self.positive_iou, low_quality=False)
        objects, state = self.ops.match_boxes(boxes, targets.boxes, targets.valid, targets.crowd, matcher)
        return objects, torch.where(valid, state, IGNORED)

    def predict(self, pyramid: Pyramid, boxes: Tensor) -> BoxOutputs:
        """Run the head's layers on the boxes [B, S, 4]."""
        image = torch.arange(len(boxes), device=boxes.device)[:, None].expand(boxes.shape[:2]).flatten()
        features = self.roi_features(pyramid, boxes.flatten(0, 1), image)
        if not self.config.is_own:
            features = features.permute(0, 2, 3, 1).flatten(1)
        for fc in self.fcs:
            features = fc(features).relu_()

        logits = self.classifier(features).float()
        if pyramid.logits:
            logits = logits + mean_logits(pyramid.logits, boxes.flatten(0, 1), image, self.ops)

        images, rois = boxes.shape[:2]
        deltas = self.regressor(features).float().view(images, rois, -1, 4)
        # A class-agnostic box is repeated for every class.
        return BoxOutputs(logits.view(images, rois, -1), deltas.expand(-1, -1, self.background, -1))

    def losses(self, outputs: BoxOutputs, rois: SampledBoxes, batch: Batch) -> dict[str, Tensor]:
        """Compute the scalar losses `class` and `box` on the sampled RoIs."""
        errors = self.class_errors(outputs.logits, rois, batch)
        class_loss = masked_mean(errors, rois.samples.valid)

        object_labels = batch.targets.labels.gather(1, rois.objects)
        object_boxes = take(batch.targets.boxes, rois.objects)
        deltas = of_class(outputs.deltas, object_labels)
        box_loss = self.box_loss(deltas, rois.boxes, object_boxes, rois.samples)
        return {"class": class_loss, "box": box_loss}

    def class_errors(self, logits: Tensor, rois: SampledBoxes, batch: Batch) -> Tensor:
        """Compute each RoI's cross-entropy [B, S] from the `logits` [B, S, K + 1].

        An RoI on no object may be on one that has no label. So its target is "the background or any
        class that its image leaves unlabelled", whose probability is the sum of theirs. Leaving
        those classes out of the softmax instead would still raise the background on their objects.
        """
        class_targets = self.class_targets(rois, batch)
        errors = F.cross_entropy(logits.flatten(0, 1), class_targets.flatten(), reduction="none")
        errors = errors.view_as(class_targets)

        unlabelled = batch.targets.unlabelled
        if unlabelled is None:
            return errors

        is_possible = F.pad(unlabelled, (0, 1), value=True)[:, None]  # [B, 1, K + 1]
        possible_logits = torch.where(is_possible, logits, -torch.inf)
        errors_in_doubt = logits.logsumexp(-1) - possible_logits.logsumexp(-1)
        is_in_doubt = (class_targets == self.background) & unlabelled.any(1, keepdim=True)
        return torch.where(is_in_doubt, errors_in_doubt, errors)

    def class_targets(self, rois: SampledBoxes, batch: Batch) -> Tensor:
        """Return each RoI's true label, int64 [B, S]: its object's, or else `self.background`."""
        object_labels = batch.targets.labels.gather(1, rois.objects)
        return torch.where(rois.samples.positive, object_labels, self.background)

    def moved(self, outputs: BoxOutputs, boxes: Tensor, sizes: Tensor) -> Tensor:
        """Apply each class's deltas to the boxes [B, S, 4], and clip to the image: [B, S, K, 4]."""
        decoded = decode(outputs.deltas, boxes[:, :, None], self.box_loss.delta_weights)
        return clip(decoded, sizes)


def select_detections(
    boxes: Tensor, scores: Tensor, threshold: float | Tensor, config: BoxHeadConfig, ops: Ops, most: int | None = None
) -> Detections:
    """Run class-wise NMS on boxes [B, R, K, 4] with scores [B, R, K], and keep each image's best.

    With `most`, the slots grow from `config.max_detections` up to that many as an image needs them,
    and the result has `cut_scores`.

    An RoI's row, a class and a position in the class-by-rank table are three different indices.
    Mixing them up reads out of bounds, so each has its own name.
    """
    is_finite = scores.sum().isfinite()
    scores = scores.nan_to_num(0)
    if config.agnostic_nms:
        # Each RoI keeps only its best class, and NMS sees them all as one class.
        scores, best_class = scores.max(2)
        scores = scores[..., None]
        boxes = of_class(boxes, best_class)[:, :, None]
    images, rois, classes = scores.shape

    # The table [B, K, R] has a row for each class, in which the RoIs are ranked by score.
    scores, roi_row = scores.transpose(1, 2).sort(dim=2, descending=True, stable=True)
    boxes = boxes.transpose(1, 2).gather(2, roi_row[..., None].expand(-1, -1, -1, 4))
    valid = (scores > threshold) & (sides(boxes) >= config.min_size).all(-1)
    keep = ops.batched_nms(boxes.flatten(0, 1), valid.flatten(0, 1), config.nms_iou)

    keep = keep.reshape(images, classes * rois)
    boxes = boxes.flatten(1, 2)
    scores = scores.flatten(1)
    # Survivors rank above all others. Those still rank by score, to show how near a model has come.
    priority = torch.where(keep, scores, scores - 2)
    slots = min(config.max_detections, classes * rois)
    if most is not None and most > config.max_detections:
        needed: Any = (keep & (scores > LOWEST_EXTRA_SCORE)).long().sum(1).amax(0).clamp(max=most).item()
        slots = torch.sym_max(slots, needed)
    table_position = priority.topk(slots).indices
    best_scores = scores.gather(1, table_position)
    is_detection = keep.gather(1, table_position)

    cut_scores = None
    if most is not None:
        # An image gets no more for being in a batch with a crowded one.
        is_usual_slot = torch.arange(slots, device=scores.device) < config.max_detections
        is_detection = is_detection & (is_usual_slot | (best_scores > LOWEST_EXTRA_SCORE))
        is_returned = torch.zeros_like(scores).scatter(1, table_position, is_detection.float())
        cut_scores = torch.where(keep, scores * (1 - is_returned), 0).amax(1)

    if config.agnostic_nms:
        detected_row = roi_row[:, 0].gather(1, table_position)
        labels = best_class.gather(1, detected_row)
    else:
        labels = table_position // rois

    return Detections(
        boxes=take(boxes, table_position),
        scores=best_scores,
        labels=labels,
        valid=is_detection,
        is_finite=is_finite,
        cut_scores=cut_scores,
    )
