"""The RoI head that places each object's keypoints, by a heatmap for each."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detkit.config.heads import KeypointHeadConfig, RoiAlignConfig
from detkit.errors import ConfigError
from detkit.models.losses import masked_mean
from detkit.models.roi_heads.foreground import ForegroundRois
from detkit.models.roi_heads.roi_head import RoiHead
from detkit.ops.dispatch import Ops
from detkit.structures.batch import Batch, Detections, Targets
from detkit.structures.boxes import sides
from detkit.structures.pyramid import Pyramid

PEAK_RADIUS = 3  # in cells: a keypoint's confidence is the probability this near to its peak


class KeypointHead(RoiHead):
    """Keypoint R-CNN's head: predicts a heatmap of M x M cells over an RoI for each of P keypoints.

    In training it runs `predict` and `losses` on the foreground RoIs. M is `self.size`, and
    `channels` are the pyramid's.
    """

    CONFIG_KEY = "model.keypoint_head"

    def __init__(self, config: KeypointHeadConfig, roi_align: RoiAlignConfig, channels: int, ops: Ops) -> None:
        if not config.names:
            raise ConfigError("the keypoints have no names", "model.keypoint_head.names", "list them")

        super().__init__(config, roi_align, channels, config.channels, ops)
        self.config = config
        self.size = 4 * config.pool_size
        self.predictor = nn.ConvTranspose2d(self.feature_channels, len(config.names), 4, stride=2, padding=1)
        nn.init.normal_(self.predictor.weight, std=0.001)

    def can_learn(self, targets: Targets) -> Tensor:
        """Find the objects that have a labelled keypoint, bool [B, G]."""
        return (targets.keypoints[..., 2] > 0).any(2)

    def forward(self, pyramid: Pyramid, rois: ForegroundRois, batch: Batch) -> dict[str, Tensor]:
        """Return the head's losses on the foreground RoIs."""
        logits = self.predict(pyramid, rois.boxes, rois.image)
        return self.checked(self.losses(logits, rois, batch))

    def detect(self, pyramid: Pyramid, detections: Detections, image: Tensor, slot: Tensor) -> Detections:
        """Return the detections with keypoints for those at `image` [R] and `slot` [R]."""
        logits = self.predict(pyramid, detections.boxes[image, slot], image)
        return self.decode(logits, detections, image, slot)

    def decode(self, logits: Tensor, detections: Detections, image: Tensor, slot: Tensor) -> Detections:
        """Do the rest of `detect`, given the heatmaps [R, P, M, M]."""
        boxes = detections.boxes[image, slot]
        relative, confidence = _peaks(logits)
        if self.config.decode == "exact":
            offsets = relative * sides(boxes)[:, None]
        else:
            offsets = _offsets_as_torchvision(logits, boxes)

        points = torch.cat([boxes[:, None, :2] + offsets, confidence[..., None]], 2)
        keypoints = points.new_zeros(*detections.valid.shape, *points.shape[1:])
        keypoints.index_put_((image, slot), points)
        return replace(detections, keypoints=keypoints)

    def predict(self, pyramid: Pyramid, boxes: Tensor, image: Tensor) -> Tensor:
        """Run the head's layers on the boxes [R, 4] in their `image` [R]: float32 [R, P, M, M]."""
        features = self.roi_features(pyramid, boxes, image)
        logits = self.predictor(features).float()
        return F.interpolate(logits, scale_factor=2, mode="bilinear")

    def losses(self, logits: Tensor, rois: ForegroundRois, batch: Batch) -> dict[str, Tensor]:
        """Compute the scalar loss `keypoints`: cross entropy over each heatmap [R, P, M, M]."""
        cells, valid = self.keypoint_targets(rois, batch)
        heatmaps = logits.flatten(2).flatten(0, 1)
        errors = F.cross_entropy(heatmaps, cells.flatten(), reduction="none")
        return {"keypoints": masked_mean(errors, valid.flatten())}

    def keypoint_targets(self, rois: ForegroundRois, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return each keypoint's true cell `y * M + x`, int64 [R, P], and which count, bool [R, P].

        A keypoint counts if it is labelled and lies in its RoI.
        """
        points = batch.targets.keypoints[rois.image, rois.objects]
        if points.shape[1] == 0:  # a batch of images without any keypoints has none at all
            points = F.pad(points, (0, 0, 0, len(self.config.names)))

        relative = (points[..., :2] - rois.boxes[:, None, :2]) / sides(rois.boxes)[:, None]
        is_labelled = points[..., 2] > 0
        is_inside = ((relative >= 0) & (relative <= 1)).all(2)
        valid = rois.valid[:, None] & is_labelled & is_inside

        relative = torch.where(valid[..., None], relative, 0)
        x, y = (relative * self.size).long().clamp(max=self.size - 1).unbind(2)
        return y * self.size + x, valid


def _peaks(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Find the peak of each heatmap [R, P, M, M] between its cells, as the mean position near it.

    Returns its x and y as fractions of the RoI's sides [R, P, 2], and the probability there [R, P].
    """
    size = logits.shape[-1]
    probabilities = logits.flatten(2).softmax(2)
    cells = torch.arange(size * size, device=logits.device)
    cell_y = cells // size
    cell_x = cells - cell_y * size
    positions = torch.stack([cell_x, cell_y], 1).float()

    peak = positions[probabilities.argmax(2)]
    is_near_in_x = (positions[:, 0] - peak[..., :1]).abs() <= PEAK_RADIUS
    is_near_in_y = (positions[:, 1] - peak[..., 1:]).abs() <= PEAK_RADIUS
    near = probabilities * (is_near_in_x & is_near_in_y)
    confidence = near.sum(2)

    # Not a matrix product, which autocast would round to half precision.
    weighted_sums = [(near * axis).sum(2) for axis in positions.unbind(1)]
    centres = torch.stack(weighted_sums, 2) / confidence[..., None]
    return (centres + 0.5) / size, confidence


def _offsets_as_torchvision(logits: Tensor, boxes: Tensor) -> Tensor:
    """Enlarge each heatmap to its box, and find its best pixel: [R, P, 2] from the box's corner."""
    all_sides = sides(boxes).nan_to_num(1).clamp(min=1)
    offsets = []
    for heatmaps, box_sides in zip(logits, all_sides, strict=True):
        width, height = box_sides.ceil().long().tolist()
        enlarged = F.interpolate(heatmaps[None].contiguous(), (height, width), mode="bicubic")[0]
        best = enlarged.flatten(1).argmax(1)

        pixel_centres = torch.stack([best % width, best // width], 1) + 0.5
        pixel_size = box_sides / box_sides.ceil()
        offsets.append(pixel_centres * pixel_size)
    return torch.stack(offsets)
