"""Joins the boxes that several views of one image have given, by weighted box fusion.

After Solovyev et al. (2021). Here a view has one vote for each object, so an object's score is
its mean over all the views, in which a view that has missed it counts as 0.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from detkit.inference.predictions import Prediction

SAME_IOU = 0.5


class Votes(NamedTuple):
    """What each of V views says about each of N objects."""

    labels: np.ndarray  # int64 [N]
    boxes: np.ndarray  # float64 [N, V, 4]; zeros where the view has missed the object
    scores: np.ndarray  # float64 [N, V]; likewise
    rows: np.ndarray  # int64 [N, V]: the detection's position in its view, or -1

    def fused_boxes(self) -> np.ndarray:
        """The mean of each object's boxes, weighted by their scores: float32 [N, 4]."""
        weights = self.scores / self.scores.sum(1, keepdims=True)
        return (weights[..., None] * self.boxes).sum(1).astype(np.float32)

    def fused_scores(self) -> np.ndarray:
        """The mean of each object's scores, float32 [N]."""
        return self.scores.mean(1).astype(np.float32)


def match_views(by_view: Sequence[Prediction]) -> Votes:
    """Group the detections of all views into objects. Their boxes must be in the same pixels.

    The best detection that is still free starts an object. Each other view adds its free detection
    of that class with the highest product of score and IoU, among those above SAME_IOU.
    """
    boxes = np.concatenate([found.boxes for found in by_view]).astype(np.float64)
    scores = np.concatenate([found.scores for found in by_view])
    labels = np.concatenate([found.labels for found in by_view])
    view_of_row = np.repeat(np.arange(len(by_view)), [len(found.boxes) for found in by_view])
    row_in_view = np.concatenate([np.arange(len(found)) for found in by_view])

    # There are at most as many objects as detections. An object takes its first one's row.
    voted_boxes = np.zeros((len(boxes), len(by_view), 4))
    voted_scores = np.zeros((len(boxes), len(by_view)))
    voted_rows = np.full((len(boxes), len(by_view)), -1)
    is_free = np.ones(len(boxes), bool)
    leaders = []
    for leader in np.argsort(-scores, kind="stable"):
        if not is_free[leader]:
            continue
        candidates = np.flatnonzero(is_free & (labels == labels[leader]))
        iou = box_iou(boxes[leader, None], boxes[candidates])[0]
        best_first = np.argsort(-iou * scores[candidates], kind="stable")
        matches = candidates[best_first][iou[best_first] > SAME_IOU]

        views, first_of_view = np.unique(view_of_row[matches], return_index=True)
        members = matches[first_of_view]
        voted_boxes[leader, views] = boxes[members]
        voted_scores[leader, views] = scores[members]
        voted_rows[leader, views] = row_in_view[members]
        is_free[members] = False
        leaders.append(leader)
    return Votes(labels[leaders], voted_boxes[leaders], voted_scores[leaders], voted_rows[leaders])


def box_iou(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """[N, 4] and [M, 4] -> [N, M]. It is 0 for two boxes without an area."""
    overlap = np.minimum(boxes[:, None, 2:], others[:, 2:]) - np.maximum(boxes[:, None, :2], others[:, :2])
    intersection = overlap.clip(min=0).prod(2)
    areas = (boxes[:, None, 2:] - boxes[:, None, :2]).prod(2) + (others[:, 2:] - others[:, :2]).prod(1)
    return intersection / np.where(areas > 0, areas - intersection, 1)


def surest_keypoints(keypoints: np.ndarray) -> np.ndarray:
    """[V, P, 3] -> [P, 3]: each keypoint from the view or tile that is surest of it.

    A mean would not do, since there may be nothing between two views' points.
    """
    surest = keypoints[:, :, 2].argmax(0)
    return keypoints[surest, np.arange(len(surest))]


def after_nms(found: Prediction, iou: float, agnostic: bool = False) -> Prediction:
    """What NMS keeps, by falling score. It works within each class, unless it is `agnostic`."""
    from torchvision.ops import batched_nms  # here, since it takes seconds to import

    groups = np.zeros_like(found.labels) if agnostic else found.labels
    return found[batched_nms(*map(torch.from_numpy, (found.boxes, found.scores, groups)), iou).numpy()]
