"""Non-maximum suppression within groups, with a result of fixed size."""

import numpy as np
import torch
from torch import Tensor

ROWS_AT_ONCE = 64  # of the IoU matrix, which then stays in the cache


def suppress(boxes: Tensor, valid: Tensor, iou: float) -> Tensor:
    """Which boxes survive, bool [groups, N]. Each group of boxes [groups, N, 4] is sorted, best first.

    Only `valid` [groups, N] boxes take part. On a GPU, this synchronises for each group.
    """
    keep = torch.zeros_like(valid)
    survivors = _on_the_cpu if boxes.is_cpu else _on_a_device
    for group in valid.any(1).nonzero()[:, 0].tolist():
        index = valid[group].nonzero()[:, 0]
        keep[group, index[survivors(boxes[group, index].detach(), iou)]] = True
    return keep


def _on_a_device(boxes: Tensor, iou: float) -> Tensor:
    import torchvision

    return torchvision.ops.nms(boxes, -torch.arange(len(boxes), dtype=boxes.dtype, device=boxes.device), iou)


@np.errstate(all="ignore")
def _on_the_cpu(boxes: Tensor, iou: float) -> Tensor:
    """torchvision's arithmetic. Its own op is no faster, and importing it takes seconds and 160 MiB."""
    corners, left, kept = boxes.T.contiguous().numpy(), np.arange(len(boxes)), []
    while len(left):
        is_spared, is_alive = ~(_first_ious(*corners) > np.float32(iou)), np.ones(len(left), bool)
        for row, spared in enumerate(is_spared):
            if is_alive[row]:
                kept.append(left[row])
                is_alive &= spared
        is_alive[:ROWS_AT_ONCE] = False
        corners, left = corners.compress(is_alive, 1), left[is_alive]
    return torch.from_numpy(np.array(kept))


def _first_ious(x0: np.ndarray, y0: np.ndarray, x1: np.ndarray, y1: np.ndarray) -> np.ndarray:
    """Of the first boxes with all N, [ROWS_AT_ONCE, N]."""
    first, area = np.s_[:ROWS_AT_ONCE, None], (x1 - x0) * (y1 - y0)
    width = np.minimum(x1[first], x1) - np.maximum(x0[first], x0)
    height = np.minimum(y1[first], y1) - np.maximum(y0[first], y0)
    overlap = width.clip(min=0) * height.clip(min=0)
    return overlap / (area[first] + area - overlap)
