"""A linear probe on a ViT's tokens, whose logits the box head adds to its own.

A pretrained ViT's tokens already tell classes apart, so a linear layer learns a class from a few objects.
The neck and the box head, which start from nothing, need many more.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detkit.ops.bilinear import Grid
from detkit.ops.dispatch import Ops
from detkit.structures.pyramid import Pyramid

STRIDE = 16
MARGIN = 0.125  # of a box's side, at each edge. The tokens there mostly show the object's surroundings
MEAN = Grid(height=1, width=1, sampling_ratio=4, aligned=True)


class LinearProbe(nn.Module):
    """Gives each token of `channels` a logit for each of the `classes`, and one for the background."""

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.classifier = nn.Linear(channels, classes + 1, bias=False)
        nn.init.zeros_(self.classifier.weight)

    def forward(self, tokens: Tensor, images: Tensor) -> Pyramid:
        """The tokens [B, D, rows, columns] of the images [B, C, H, W] -> one map of logits, with K + 1 channels."""
        # At one scale, every ViT's probe learns at the same pace.
        normed = F.layer_norm(tokens.permute(0, 2, 3, 1), self.classifier.weight.shape[1:])
        logits = self.classifier(normed).permute(0, 3, 1, 2)
        size = [side // STRIDE for side in images.shape[2:]]
        return Pyramid.of([F.interpolate(logits, size, mode="bilinear")], [1 / STRIDE])


def mean_logits(logits: Pyramid, boxes: Tensor, image: Tensor, ops: Ops) -> Tensor:
    """Average a probe's map over the middle of the boxes [R, 4] in their `image` [R]: float32 [R, K + 1]."""
    margins = MARGIN * (boxes[:, 2:] - boxes[:, :2])
    middles = boxes + torch.cat([margins, -margins], 1)
    return ops.pool_rois(logits, middles, image, torch.zeros_like(image), MEAN).flatten(1).float()
