"""Turns another framework's weight file into a Checkpoint, or says what the file is instead."""

import json
import logging
from pathlib import Path
from typing import Any, Protocol

import torch

from detkit.config.resolver import validate
from detkit.config.schema import Config
from detkit.config.source import ConfigSource
from detkit.errors import ConfigError, abridge
from detkit.models.detector import Detector
from detkit.ops.dispatch import Ops
from detkit.structures.category import Category
from detkit.structures.keypoints import COCO_SKELETON
from detkit.weights.class_names import default_classes
from detkit.weights.file import Checkpoint
from detkit.weights.fit import misfits
from detkit.weights.foreign import detectron2, torchvision
from detkit.weights.foreign.architecture import infer_model
from detkit.weights.foreign.state import read_state
from detkit.weights.foreign.tensors import Tensors
from detkit.weights.foreign.unsupported import unsupported_error

log = logging.getLogger(__name__)


class Adapter(Protocol):
    """What the module for one framework provides."""

    NAME: str
    FIRST_LABEL: int  # the framework's label for its first foreground class

    def recognises(self, state: Tensors) -> bool:
        """Tell whether a state dict is one of this framework's R-CNNs."""

    def convert(self, state: Tensors) -> Tensors:
        """Convert a state dict to detkit's names and layout."""

    def conventions(self, state: Tensors, path: Path) -> dict[str, Any]:
        """Give the `model` settings that the tensors' shapes do not show, by dotted key."""


ADAPTERS: tuple[Adapter, ...] = (torchvision, detectron2)
# What no tensor's shape shows, and what ruins the detections if it is wrong.
UNSEEN_SETTINGS = (
    "input.channels",
    "input.mean",
    "input.std",
    "input.short_side",
    "input.max_side",
    "backbone.stride_in_1x1",
    "rpn.anchors.sizes",
    "rpn.anchors.ratios",
    "roi_align.aligned",
    "roi_align.sampling_ratio",
)


def read_foreign_checkpoint(path: Path, source: str) -> Checkpoint:
    """Read a torchvision or detectron2 R-CNN, with a config inferred from its tensors.

    `source` is what the user called the file at `path`. Any other model raises a WeightsError that
    says what was found.
    """
    return adapt_state(read_state(path), path, source)


def adapt_state(state: Tensors, path: Path, source: str) -> Checkpoint:
    """Do the work of `read_foreign_checkpoint` for the state dict that was read from `path`."""
    adapter = next((adapter for adapter in ADAPTERS if adapter.recognises(state)), None)
    if adapter is None:
        raise unsupported_error(state, "it has no RPN that detkit knows", source)

    try:
        checkpoint = _convert(adapter, state, path, source)
    except KeyError as error:
        raise unsupported_error(state, f"it has nothing for {error.args[0]}", source) from None
    except ConfigError as error:
        raise unsupported_error(state, error.what, source) from None
    except (ValueError, RuntimeError, IndexError, TypeError) as error:
        raise unsupported_error(state, str(error), source) from None

    _log_assumptions(checkpoint, adapter.NAME)
    return checkpoint


def _convert(adapter: Adapter, state: Tensors, path: Path, source: str) -> Checkpoint:
    tensors = adapter.convert(state)

    settings = ConfigSource({"model": infer_model(tensors) | {"weights": source}})
    conventions = adapter.conventions(state, path)
    for key, value in conventions.items():
        # Setting a key of a head that the file lacks would add that head.
        section = key.partition(".")[0]
        if section in ("mask_head", "keypoint_head") and not settings.get(f"model.{section}"):
            continue
        settings.set(f"model.{key}", value, source)
    config = validate(settings)

    classes = _classes(tensors, config, adapter.FIRST_LABEL)
    checkpoint = Checkpoint(tensors, config, classes, anchors_are_assumed="rpn.anchors.ratios" not in conventions)
    _require_fit(checkpoint)
    return checkpoint


def _classes(tensors: Tensors, config: Config, first_label: int) -> tuple[Category, ...]:
    count = len(tensors["box_head.classifier.bias"]) - 1  # less the background
    keypoint_head = config.model.keypoint_head
    if count == 1 and keypoint_head and keypoint_head.names == COCO_SKELETON.names:
        return (Category(1, "person"),)
    return default_classes(count, first_label)


def _require_fit(checkpoint: Checkpoint) -> None:
    """Raise a ValueError unless the tensors fit the model that was inferred from them."""
    with torch.device("meta"):  # only the shapes are needed
        model = Detector(checkpoint.config.model, checkpoint.classes, Ops())

    # How many anchors there are is no fault of the file: the user's settings can still name them.
    faults = misfits(model, checkpoint.tensors)
    messages = [message for name, message in faults.items() if "rpn.head.predictor" not in name]
    if messages:
        raise ValueError(abridge(messages, 3))


def _log_assumptions(checkpoint: Checkpoint, framework: str) -> None:
    """Say what was read, and which settings are assumed because the tensors cannot show them."""
    model = checkpoint.config.model
    if model.keypoint_head:
        kind = "Keypoint"
    elif model.mask_head:
        kind = "Mask"
    else:
        kind = "Faster"
    classes = len(checkpoint.classes)
    log.info("read %s's %s R-CNN, ResNet-%d, %d classes", framework, kind, model.backbone.depth, classes)

    settings = ConfigSource(model.model_dump(mode="json"))
    overrides = [f"model.{key}={_as_override(settings.get(key))}" for key in UNSEEN_SETTINGS]
    log.info(
        "its layers do not show these settings, so they are assumed unless you give others as KEY=VALUE:\n    %s",
        "\n    ".join(overrides),
    )


def _as_override(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
