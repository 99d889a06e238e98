"""Non-maximum suppression within groups, with a result of fixed size."""

import numpy as np
import torch
import torchvision
from torch import Tensor


def suppress(boxes: Tensor, valid: Tensor, iou: float) -> Tensor:
    """Which boxes survive, bool [groups, N]. Each group of boxes [groups, N, 4] is sorted, best first.

    Only `valid` [groups, N] boxes take part. On a GPU, torchvision's op synchronises for each group.
    """
    keep = torch.zeros_like(valid)
    iou = float(np.float32(iou))  # or on a CPU, an IoU of exactly 0.4 would be above 0.4
    for group in valid.any(1).nonzero()[:, 0].tolist():
        index = valid[group].nonzero()[:, 0]
        survivors = torchvision.ops.nms(boxes[group, index], -index.to(boxes.dtype), iou)
        keep[group, index[survivors]] = True
    return keep
