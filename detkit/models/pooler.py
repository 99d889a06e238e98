"""Pools each RoI from the pyramid level that suits its size."""

from dataclasses import dataclass

import torch
from torch import Tensor

from detkit.config.model import RoiAlignConfig
from detkit.ops.bilinear import Grid
from detkit.ops.pooling import pool_rois
from detkit.structures.boxes import area
from detkit.structures.pyramid import Pyramid


@dataclass(frozen=True)
class Pooler:
    config: RoiAlignConfig
    size: int

    def __call__(self, pyramid: Pyramid, boxes: Tensor, image: Tensor) -> Tensor:
        """Boxes [R, 4] in their `image` [R] -> [R, C, size, size], channels last."""
        # The FPN paper's rule: a 224 px box reads stride 16. The coarsest level serves the RPN alone.
        level = torch.floor(4 + torch.log2(area(boxes).sqrt() / 224) + 1e-6) - 2
        level = level.nan_to_num(0).clamp(0, len(pyramid.levels) - 2).long()
        grid = Grid(self.size, self.size, self.config.sampling_ratio, self.config.aligned)
        return pool_rois(pyramid, boxes, image, level, grid).permute(0, 3, 1, 2)


def image_index(boxes: Tensor) -> Tensor:
    """For boxes [B, S, 4], the image that each one is in, [B * S]."""
    return torch.arange(len(boxes), device=boxes.device)[:, None].expand(boxes.shape[:2]).flatten()
