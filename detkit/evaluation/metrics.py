"""The shape of scores, apart from the scorer and its native code."""

from typing import Any, Literal

Kind = Literal["bbox", "segm"]
Metrics = dict[str, dict[str, Any]]  # kind -> the twelve COCO figures, and `per_class`
