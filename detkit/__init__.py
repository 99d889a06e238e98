"""Train Faster and Mask R-CNN on your own COCO dataset."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from detkit.errors import DetkitError

if TYPE_CHECKING:
    from detkit import ops, parts
    from detkit.data.conversion import convert
    from detkit.data.inspection import check
    from detkit.data.tensor_lists import make_batch, validate_targets
    from detkit.engine.building import build_model
    from detkit.engine.trained import evaluate, export, import_weights, load
    from detkit.engine.training import train
    from detkit.inference.predictions import Prediction

__all__ = [
    "DetkitError",
    "Prediction",
    "build_model",
    "check",
    "convert",
    "evaluate",
    "export",
    "import_weights",
    "load",
    "make_batch",
    "ops",
    "parts",
    "train",
    "validate_targets",
]

# Imported on first use, because torch takes seconds to load and `check` and `--help` do without it.
_HOMES = {
    "Prediction": "inference.predictions",
    "build_model": "engine.building",
    "check": "data.inspection",
    "convert": "data.conversion",
    "evaluate": "engine.trained",
    "export": "engine.trained",
    "import_weights": "engine.trained",
    "load": "engine.trained",
    "make_batch": "data.tensor_lists",
    "train": "engine.training",
    "validate_targets": "data.tensor_lists",
}


def __getattr__(name: str) -> Any:
    if name in ("ops", "parts"):
        return import_module(f"detkit.{name}")
    if name in _HOMES:
        return getattr(import_module(f"detkit.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'detkit' has no attribute {name!r}")
