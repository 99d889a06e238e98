"""Non-maximum suppression (NMS) within groups, with a result of fixed size.

On a CPU it runs in NumPy, and computes the IoU only of boxes that are near each other. torchvision's
op gives the same result, but computes every pair, and importing it takes seconds and 160 MiB.
"""

import numpy as np
import torch
from torch import Tensor

BLOCK = 128  # each round settles this many of the best boxes, and compares them with all the others


def batched_nms(boxes: Tensor, valid: Tensor, iou: float) -> Tensor:
    """Run NMS in each group of boxes, such as an image's level or class.

    On a GPU, this synchronises for each group.

    Args:
        boxes: [groups, N, 4], each group sorted by score, best first.
        valid: bool [groups, N], the boxes that take part.
        iou: a box is suppressed if its IoU with a better box that is kept is above this.

    Returns:
        Which boxes are kept, bool [groups, N].
    """
    nms = numpy_nms if boxes.is_cpu else _torchvision_nms
    keep = torch.zeros_like(valid)
    groups_with_boxes = valid.any(1).nonzero()[:, 0].tolist()
    for group in groups_with_boxes:
        index = valid[group].nonzero()[:, 0]
        kept = nms(boxes[group, index].detach(), iou)
        keep[group, index[kept]] = True
    return keep


def _torchvision_nms(boxes: Tensor, iou: float) -> Tensor:
    import torchvision  # slow to import, and a CPU run does without it

    falling_scores = -torch.arange(len(boxes), dtype=boxes.dtype, device=boxes.device)
    return torchvision.ops.nms(boxes, falling_scores, iou)


@np.errstate(all="ignore")
def numpy_nms(boxes: Tensor, iou: float) -> Tensor:
    """The indices of the boxes that NMS keeps, int64 [K], for N > 0 boxes [N, 4], best first."""
    corners = boxes.T.contiguous().numpy()  # [4, N]
    remaining = np.arange(len(boxes))
    kept = []
    while len(remaining):
        better, worse = _near_pairs(corners, iou)
        ious = _paired_ious(corners.take(better, 1), corners.take(worse, 1))
        overlaps = ious > np.float32(iou)
        survives = _suppress(better[overlaps], worse[overlaps], len(remaining))
        kept.append(remaining[:BLOCK][survives[:BLOCK]])

        survives[:BLOCK] = False  # these are settled
        corners = corners.compress(survives, 1)
        remaining = remaining[survives]
    return torch.from_numpy(np.concatenate(kept))


def _near_pairs(corners: np.ndarray, iou: float) -> tuple[np.ndarray, np.ndarray]:
    """The pairs (a box of the first block, a later box) whose IoU may be above `iou`, as indices.

    Such boxes share more than that part of each one's width and height. So each starts before the
    other's `reach`.
    """
    starts, ends = corners[:2], corners[2:]
    reach = ends - 0.99 * iou * (ends - starts)  # with a margin for rounding
    block_starts = starts[:, :BLOCK, None]
    block_reach = reach[:, :BLOCK, None]

    is_near = (starts[:, None] <= block_reach) & (block_starts <= reach[:, None])  # [2, BLOCK, N]
    pairs = np.flatnonzero(is_near[0] & is_near[1])
    better, worse = np.divmod(pairs, corners.shape[1])
    in_order = better < worse
    return better[in_order], worse[in_order]


def _paired_ious(one: np.ndarray, other: np.ndarray) -> np.ndarray:
    """The IoU of each of M pairs of boxes, both given as corners [4, M] -> [M]."""
    shared_sides = np.minimum(one[2:], other[2:]) - np.maximum(one[:2], other[:2])
    intersection = shared_sides.clip(min=0).prod(0)
    return intersection / (_areas(one) + _areas(other) - intersection)


def _areas(corners: np.ndarray) -> np.ndarray:
    return (corners[2:] - corners[:2]).prod(0)


def _suppress(better: np.ndarray, worse: np.ndarray, count: int) -> np.ndarray:
    """Which of `count` boxes survive, if each surviving `better` box suppresses its `worse` one."""
    survives = np.ones(count, bool)

    # Within the block the order matters, since a suppressed box suppresses no other.
    in_block = worse < BLOCK
    for one, other in zip(better[in_block].tolist(), worse[in_block].tolist(), strict=True):
        if survives[one]:
            survives[other] = False

    survives[worse[survives[better]]] = False
    return survives
