"""The shape of scores, apart from the scorer and its native code."""

from typing import Any, Literal

COCO_CAP = 100  # the detections of one class in one image that count
Kind = Literal["bbox", "segm", "keypoints"]
Metrics = dict[str, dict[str, Any]]  # kind -> COCO's figures, and `per_class`


def merit(metrics: Metrics) -> float:
    """The sum of the APs. Without a validation split it is always 0, so the best weights are the last."""
    return sum(figures["AP"] or 0 for figures in metrics.values())


def unusual_cap(metrics: Metrics) -> int | None:
    """The detection cap that the figures were counted with, unless it is COCO's."""
    cap = max(
        int(name[2:]) for figures in metrics.values() for name in figures if name[:2] == "AR" and name[2:].isdecimal()
    )
    return cap if cap > COCO_CAP else None
