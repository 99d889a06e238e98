"""How large the objects are once their images are resized, and whether the anchors suit them."""

from typing import Any

import numpy as np

from detkit.config.model import ModelConfig
from detkit.config.rpn import AnchorConfig
from detkit.data.annotations import Annotations
from detkit.data.findings import Findings

WORRYING_SHARE = 0.25  # of a class's objects


def measure_sizes(annotations: Annotations, model: ModelConfig, findings: Findings) -> dict[str, dict[str, Any]]:
    """For each class: its objects' `smallest`, `median` and `largest` side (the root of the area), and `no_anchor`.

    `no_anchor` counts those that even a centred anchor overlaps so little that it would be background.
    """
    names, limits = list(annotations.first_ids()), annotations.limits()
    known = np.isfinite(limits[:, 0]) & ~annotations.objects.crowd
    limits, labels = limits[known], annotations.labels(names)[known]
    scale = np.minimum(model.input.short_side / limits.min(1), model.input.max_side / limits.max(1))
    scale = np.full_like(scale, model.input.tiles.scale) if model.input.tiles else scale
    width, height = annotations.objects.boxes[known, 2:].T * scale
    order, ends = np.argsort(labels, kind="stable"), np.bincount(labels, minlength=len(names)).cumsum()
    side, unfit = np.sqrt(width * height), _best_anchor_iou(width, height, model.rpn.anchors) < model.rpn.negative_iou
    sizes = {}
    for name, rows in zip(names, np.split(order, ends[:-1]), strict=False):
        if len(rows):
            smallest, median, largest = np.percentile(side[rows], [0, 50, 100]).round(1).tolist()
            count = int(unfit[rows].sum())
            sizes[name] = {"smallest": smallest, "median": median, "largest": largest, "no_anchor": count}
            if count > WORRYING_SHARE * len(rows):
                row = int(np.flatnonzero(known)[first := rows[unfit[rows].argmax()]])
                example = f"{annotations.place(row)} becomes {width[first]:.0f} x {height[first]:.0f} px"
                findings.add("no_anchor_fits", f"{count} of {len(rows)} {name!r}; {example}")
                findings.add_spot("no_anchor_fits", annotations, row)
    return sizes


def _best_anchor_iou(width: np.ndarray, height: np.ndarray, anchors: AnchorConfig) -> np.ndarray:
    best, area = np.zeros(len(width)), width * height
    for size in {size for level in anchors.sizes for size in level}:
        for stretch in np.sqrt(anchors.ratios):
            shared = np.minimum(width, size / stretch) * np.minimum(height, size * stretch)
            best = np.maximum(best, shared / (area + size**2 - shared))
    return best
