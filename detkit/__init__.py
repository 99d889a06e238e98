"""Train Faster and Mask R-CNN on your own COCO dataset."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from detkit.errors import DetkitError

if TYPE_CHECKING:
    from detkit import ops, parts
    from detkit.api.audit import audit
    from detkit.api.check import check
    from detkit.api.compare import compare
    from detkit.api.convert import convert
    from detkit.api.custom_loop import build_model, make_batch, save, validate_targets
    from detkit.api.draw_shapes import draw_shapes
    from detkit.api.evaluate import evaluate
    from detkit.api.export import export
    from detkit.api.import_weights import import_weights
    from detkit.api.load import load
    from detkit.api.train import train
    from detkit.inference.predictions import Prediction

__all__ = [
    "DetkitError",
    "Prediction",
    "audit",
    "build_model",
    "check",
    "compare",
    "convert",
    "draw_shapes",
    "evaluate",
    "export",
    "import_weights",
    "load",
    "make_batch",
    "ops",
    "parts",
    "save",
    "train",
    "validate_targets",
]


def __getattr__(name: str) -> Any:
    """Import on first use, because torch takes seconds to load and `check` and `--help` do without it."""
    if name in ("ops", "parts"):
        return import_module(f"detkit.{name}")
    if name == "Prediction":
        return import_module("detkit.inference.predictions").Prediction
    if name in ("build_model", "make_batch", "save", "validate_targets"):
        return getattr(import_module("detkit.api.custom_loop"), name)
    if name in __all__:
        return getattr(import_module(f"detkit.api.{name}"), name)
    raise AttributeError(f"module 'detkit' has no attribute {name!r}")
