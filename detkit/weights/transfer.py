"""Starts a model from a trained one for fine-tuning, keeping all that fits."""

import logging
import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from detkit.config.heads import AnchorConfig
from detkit.errors import WeightsError, abridge, without_secrets
from detkit.models.detector import Detector
from detkit.models.layers import FrozenBatchNorm
from detkit.models.rpn import OUTPUTS, Anchors
from detkit.structures.category import match_names
from detkit.weights.file import Checkpoint
from detkit.weights.fit import misfits, with_adapted_stem, without_counters
from detkit.weights.foreign.tensors import Tensors

log = logging.getLogger(__name__)
# In a model that only gains classes, the new ones together start at this share of the background's score.
NEW_CLASSES_SHARE = 0.01
PREDICTOR = ("rpn.head.predictor.weight", "rpn.head.predictor.bias")


class RowLayout(NamedTuple):
    """How the rows of an output layer are shared among the classes."""

    per_class: int
    background: int = 0  # these follow the last class's


CLASS_LAYERS = {
    "box_head.classifier": RowLayout(per_class=1, background=1),
    "probe.classifier": RowLayout(per_class=1, background=1),
    "box_head.regressor": RowLayout(per_class=4),
    "mask_head.predictor": RowLayout(per_class=1),
}


def transfer(checkpoint: Checkpoint, model: Detector, source: str) -> None:
    """Load all that fits of a checkpoint into a new model, and report it in three log lines.

    Classes and keypoints that the two share by name keep their rows of the output layers, and so do
    the anchors that they share. What does not fit keeps its initial values. That is an error in the
    backbone and in a frozen BatchNorm, and raises a WeightsError.
    """
    fresh = without_counters(model.state_dict())
    tensors = without_counters(checkpoint.tensors)
    tensors = with_adapted_stem(tensors, model, model.config.input.network_channels)
    tensors = _match_cascade_stages(tensors, fresh)

    old_classes = [category.name for category in checkpoint.classes]
    new_classes = [category.name for category in model.classes]
    old_labels = match_names(old_classes, new_classes)
    layouts = _class_layouts(tensors.keys() & fresh.keys(), checkpoint, model)
    added = [label for label in range(len(new_classes)) if label not in old_labels]
    only_grows = bool(added) and len(set(old_labels.values())) == len(old_classes)
    for name, layout in layouts.items():
        tensors[name] = _carry_rows(tensors[name], fresh[name], old_labels, layout)
        if only_grows and layout.background and tensors[name].shape == fresh[name].shape:
            tensors[name][added] = _unlikely_class(tensors[name][-1], len(added))

    old_head = checkpoint.config.model.keypoint_head
    new_head = model.config.keypoint_head
    if old_head and new_head:
        tensors |= _carry_keypoints(tensors, fresh, match_names(old_head.names, new_head.names))

    rpn_rows = carry_anchors(checkpoint, model.config.rpn.anchors)
    tensors |= rpn_rows

    faults = misfits(model, tensors)
    _require_same_backbone(model, faults)
    _require_frozen_statistics(model, faults)
    loaded = {name: tensor for name, tensor in tensors.items() if name not in faults}
    model.load_state_dict(loaded, strict=False)

    any_class_layer_loaded = any(name in loaded for name in layouts)
    kept_labels = old_labels if any_class_layer_loaded else {}
    log.info("loaded: %d of the model's %d tensors, from %s", len(loaded), len(fresh), without_secrets(source))
    has_other_anchors = bool(rpn_rows) and rpn_rows.keys() <= loaded.keys()
    log.info("resized: %s", _describe_resizing(old_classes, new_classes, kept_labels, has_other_anchors))
    _log_skipped(faults, fresh)


def _match_cascade_stages(tensors: Tensors, fresh: Tensors) -> Tensors:
    """Let a plain box head start every stage of a cascade, and a first stage start a plain head."""
    source_of = {}
    for name in fresh.keys() - tensors.keys():
        in_plain_head = re.sub(r"^box_head\.stages\.\d+\.", "box_head.", name)
        in_first_stage = in_plain_head.replace("box_head.", "box_head.stages.0.")
        if in_plain_head in tensors:
            source_of[name] = in_plain_head
        elif in_first_stage in tensors:
            source_of[name] = in_first_stage

    # A tensor that lives on under another name is not to be reported as unused.
    moved = set(source_of.values()) - fresh.keys()
    kept = {name: tensor for name, tensor in tensors.items() if name not in moved}
    return kept | {name: tensors[source] for name, source in source_of.items()}


def _class_layouts(names: Iterable[str], checkpoint: Checkpoint, model: Detector) -> dict[str, RowLayout]:
    """Pick the tensors that have rows for each class in both models, and give their layouts."""
    layers = dict(CLASS_LAYERS)
    if checkpoint.config.model.box_head.agnostic_boxes or model.config.box_head.agnostic_boxes:
        del layers["box_head.regressor"]

    layouts = {}
    for name in names:
        layer = name.rpartition(".")[0]
        layer = re.sub(r"stages\.\d+\.", "", layer)  # a cascade's stages are all alike
        if layer in layers:
            layouts[name] = layers[layer]
    return layouts


def _carry_rows(old: Tensor, fresh: Tensor, old_labels: dict[int, int], layout: RowLayout) -> Tensor:
    """Copy `fresh`, with the rows of the matched classes and of the background taken from `old`."""
    if old.shape[1:] != fresh.shape[1:]:
        return old  # the layer before it has another width, so it stays a misfit

    def rows_of(label: int) -> slice:
        return slice(label * layout.per_class, (label + 1) * layout.per_class)

    carried = fresh.clone()
    for label, old_label in old_labels.items():
        carried[rows_of(label)] = old[rows_of(old_label)]
    if layout.background:
        carried[-layout.background :] = old[-layout.background :]
    return carried


def _unlikely_class(background: Tensor, added: int) -> Tensor:
    """The classifier's weights [C] or bias [] for each of `added` new classes, from the background's.

    A fresh row would take an unknown share of every RoI's softmax. This one follows the background
    at a fixed distance, so that no trained class loses more than NEW_CLASSES_SHARE of its score.
    """
    is_bias = background.dim() == 0
    return background + math.log(NEW_CLASSES_SHARE / added) if is_bias else background.clone()


def _carry_keypoints(tensors: Tensors, fresh: Tensors, old_indices: dict[int, int]) -> Tensors:
    """Make the keypoint predictor's tensors, with the matched keypoints' outputs carried over."""
    # A transposed convolution's weight has its outputs second.
    output_axes = {"keypoint_head.predictor.weight": 1, "keypoint_head.predictor.bias": 0}

    carried = {}
    for name, axis in output_axes.items():
        old_rows = tensors[name].movedim(axis, 0)
        fresh_rows = fresh[name].movedim(axis, 0)
        rows = _carry_rows(old_rows, fresh_rows, old_indices, RowLayout(per_class=1))
        carried[name] = rows.movedim(0, axis)
    return carried


def _require_same_backbone(model: Detector, faults: dict[str, str]) -> None:
    # BatchNorm's statistics are left over under GroupNorm, which does no harm. Missing ones are
    # refused by `_require_frozen_statistics`.
    in_backbone = [name for name in faults if name.startswith("backbone.")]
    messages = [faults[name] for name in in_backbone if "running_" not in name]
    if messages:
        raise WeightsError(
            f"the configured backbone is not the one in {model.config.weights}: {abridge(messages, 2)}",
            "model.backbone",
            "leave model.backbone out of the config, as finetune_mask_rcnn does, and it is taken from the weights",
        )


def _require_frozen_statistics(model: Detector, faults: dict[str, str]) -> None:
    """Refuse a frozen BatchNorm that the weights have no statistics for: it can never learn any."""
    frozen = [name for name, module in model.named_modules() if isinstance(module, FrozenBatchNorm)]
    unfilled = [name for name in frozen if f"{name}.running_var" in faults]
    if unfilled:
        part = unfilled[0].partition(".")[0]
        what = f"{model.config.weights} has no statistics for the frozen BatchNorm in {_layer_names(unfilled)}"
        raise WeightsError(what, f"model.{part}.norm", "set it to gn")


def _describe_resizing(old: list[str], new: list[str], kept_labels: dict[int, int], has_other_anchors: bool) -> str:
    parts = []
    if old != new or len(kept_labels) != len(new):
        parts.append(_describe_classes(old, new, kept_labels))
    if has_other_anchors:
        parts.append("the RPN, in which each anchor starts from the same or the most similar trained one")
    return "; ".join(parts) or "nothing, the classes are the same"


def _describe_classes(old: list[str], new: list[str], kept_labels: dict[int, int]) -> str:
    kept = abridge(name for label, name in enumerate(new) if label in kept_labels)
    added = abridge(name for label, name in enumerate(new) if label not in kept_labels)
    counts = f"the heads, from {len(old)} classes to {len(new)}"
    description = f"{counts}; kept by name: {kept or 'none'}; new: {added or 'none'}"

    matched = set(match_names(old, new).values())
    dropped = abridge(name for label, name in enumerate(old) if label not in matched)
    if not dropped:
        return description
    return f"{description}; dropped: {dropped} (model.keep_weights_classes=true keeps those that the data lacks)"


def _log_skipped(faults: dict[str, str], fresh: Tensors) -> None:
    """Name the layers that were not loaded. It is a warning if any of them stays random."""
    starting_fresh = faults.keys() & fresh.keys()
    unused = faults.keys() - fresh.keys()

    parts = []
    if starting_fresh:
        parts.append(f"{_layer_names(starting_fresh)} (starting fresh)")
    if unused:
        parts.append(f"{_layer_names(unused)} (not used)")

    level = logging.WARNING if starting_fresh else logging.INFO
    log.log(level, "skipped: %s", "; ".join(parts) or "nothing")


def _layer_names(tensor_names: Iterable[str]) -> str:
    """List the layers that some tensors belong to, for a message."""
    layers = {re.sub(r"\.(norm\b.*|weight|bias)$", "", name) for name in tensor_names}
    return abridge(sorted(layers))


def carry_anchors(checkpoint: Checkpoint, anchors: AnchorConfig) -> Tensors:
    """Make the RPN predictor's tensors for `anchors`. The result is empty if they are to stay as they are.

    A trained anchor keeps its rows, wherever it now stands. A new one starts from those of the most
    similar: with random rows it would score one half everywhere, and crowd out the good proposals.
    """
    trained_anchors = checkpoint.config.model.rpn.anchors
    if anchors == trained_anchors or not all(name in checkpoint.tensors for name in PREDICTOR):
        return {}

    old_shapes = _log_shapes(trained_anchors)
    new_shapes = _log_shapes(anchors)
    rows = len(checkpoint.tensors[PREDICTOR[0]])
    if rows != OUTPUTS * len(old_shapes):
        return {}  # it was trained with other anchors than its config says, so nothing can be matched
    if checkpoint.anchors_are_assumed and len(new_shapes) == len(old_shapes):
        return {}  # the user is stating the anchors that the file could not

    distances = (new_shapes[:, None] - old_shapes).square().sum(-1)  # [new, old]
    nearest = distances.argmin(1)

    carried = {}
    for name in PREDICTOR:
        by_anchor = checkpoint.tensors[name].unflatten(0, (-1, OUTPUTS))
        carried[name] = by_anchor[nearest].flatten(0, 1)
    return carried


def _log_shapes(config: AnchorConfig) -> Tensor:
    """The logarithms of a cell's anchors' widths and heights, in the predictor's order: [A, levels * 2]."""
    sides = 2 * Anchors(config).shapes[..., 2:]  # [levels, A, 2]
    return sides.clamp(min=1).log().transpose(0, 1).flatten(1)
