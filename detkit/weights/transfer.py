"""Starts a model from a trained one, keeping all that fits."""

import logging
import re
from collections.abc import Iterable, Sequence

from torch import Tensor

from detkit.errors import WeightsError, abridge
from detkit.models.detector import Detector
from detkit.models.layers import FrozenBatchNorm
from detkit.weights.file import Checkpoint
from detkit.weights.fit import misfits, with_adapted_stem, without_counters

log = logging.getLogger(__name__)
# The layers with outputs for each class: how many rows a class has, and how many follow for the background.
CLASS_LAYERS = {"box_head.classifier": (1, 1), "box_head.regressor": (4, 0), "mask_head.predictor": (1, 0)}


def transfer(checkpoint: Checkpoint, model: Detector) -> None:
    """Load what fits, carry the classes' rows over by name, and report it in three lines."""
    fresh, head = without_counters(model.state_dict()), model.config.keypoint_head
    tensors = with_adapted_stem(without_counters(checkpoint.tensors), model, model.config.input.network_channels)
    tensors = _for_stages(tensors, fresh)
    old_labels = _old_places([one.name for one in checkpoint.classes], [one.name for one in model.classes])
    is_agnostic = checkpoint.config.model.box_head.agnostic_boxes or model.config.box_head.agnostic_boxes
    by_class = {name: rows for name in tensors.keys() & fresh.keys() if (rows := _class_rows(name, is_agnostic))}
    for name, rows in by_class.items():
        tensors[name] = _carry_rows(tensors[name], fresh[name], old_labels, *rows)
    if head and (old_head := checkpoint.config.model.keypoint_head):
        places = _old_places(old_head.names, head.names)
        for name in ("keypoint_head.predictor.weight", "keypoint_head.predictor.bias"):
            axis = int(name.endswith("weight"))  # a transposed convolution has its outputs second
            old, new = (tensor[name].movedim(axis, 0) for tensor in (tensors, fresh))
            tensors[name] = _carry_rows(old, new, places, 1, 0).movedim(0, axis)
    faults = misfits(model, tensors)
    _refuse_what_cannot_train(model, faults)
    loaded = {name: tensor for name, tensor in tensors.items() if name not in faults}
    model.load_state_dict(loaded, strict=False)

    log.info("loaded: %d of the model's %d tensors, from %s", len(loaded), len(fresh), model.config.weights)
    log.info("resized: %s", _describe_classes(checkpoint, model, old_labels if loaded.keys() & set(by_class) else {}))
    skipped = {"starting fresh": faults.keys() & fresh.keys(), "not used": faults.keys() - fresh.keys()}
    parts = [f"{_layers(names)} ({verdict})" for verdict, names in skipped.items() if names]
    log.log(
        logging.WARNING if skipped["starting fresh"] else logging.INFO, "skipped: %s", "; ".join(parts) or "nothing"
    )


def _for_stages(tensors: dict[str, Tensor], fresh: dict[str, Tensor]) -> dict[str, Tensor]:
    """A plain box head starts every stage of a cascade, and a cascade's first stage starts a plain head."""
    added = {}
    for name in fresh.keys() - tensors.keys():
        plain = re.sub(r"^box_head\.stages\.\d+\.", "box_head.", name)
        if source := next(
            (one for one in (plain, plain.replace("box_head.", "box_head.stages.0.")) if one in tensors), None
        ):
            added[name] = source
    kept = {name: tensor for name, tensor in tensors.items() if name in fresh or name not in added.values()}
    return kept | {name: tensors[source] for name, source in added.items()}


def _class_rows(name: str, is_agnostic: bool) -> tuple[int, int] | None:
    layer = re.sub(r"stages\.\d+\.", "", name.rpartition(".")[0])
    return None if is_agnostic and layer == "box_head.regressor" else CLASS_LAYERS.get(layer)


def _old_places(old: Sequence[str], new: Sequence[str]) -> dict[int, int]:
    """Each new name's old place. `Traffic_Light` finds `traffic light`, unless a class has its very name."""

    def plain(name: str) -> str:
        return re.sub(r"[\s_-]+", " ", name).strip().casefold()

    exact = {name: label for label, name in enumerate(old)}
    loose = {plain(name): label for name, label in exact.items()}
    found = {label: exact.get(name, loose.get(plain(name))) for label, name in enumerate(new)}
    return {label: old_label for label, old_label in found.items() if old_label is not None}


def _carry_rows(old: Tensor, fresh: Tensor, old_labels: dict[int, int], rows: int, background: int) -> Tensor:
    if old.shape[1:] != fresh.shape[1:]:
        return old  # the layer before it has another width, so it stays a misfit
    carried = fresh.clone()
    for label, old_label in old_labels.items():
        carried[label * rows : (label + 1) * rows] = old[old_label * rows : (old_label + 1) * rows]
    carried[len(fresh) - background :] = old[len(old) - background :]
    return carried


def _refuse_what_cannot_train(model: Detector, faults: dict[str, str]) -> None:
    # BatchNorm's statistics are left over under GroupNorm, which does no harm. Missing ones are refused below.
    if backbone := [fault for name, fault in faults.items() if re.match(r"backbone\.(?!.*running_)", name)]:
        raise WeightsError(
            f"the configured backbone is not the one in {model.config.weights}: {abridge(backbone, 2)}",
            "model.backbone",
            "leave model.backbone out of the config, as finetune_mask_rcnn does, and it is taken from the weights",
        )
    frozen = [name for name, module in model.named_modules() if isinstance(module, FrozenBatchNorm)]
    if random := [name for name in frozen if f"{name}.running_var" in faults]:
        raise WeightsError(
            f"{model.config.weights} has no statistics for the frozen BatchNorm in {_layers(random)}",
            f"model.{random[0].partition('.')[0]}.norm",
            "set it to gn",
        )


def _describe_classes(checkpoint: Checkpoint, model: Detector, old_labels: dict[int, int]) -> str:
    names = [category.name for category in model.classes]
    if len(old_labels) == len(names) and names == [category.name for category in checkpoint.classes]:
        return "nothing, the classes are the same"
    kept = abridge(name for label, name in enumerate(names) if label in old_labels)
    new = abridge(name for label, name in enumerate(names) if label not in old_labels)
    counts = f"the heads, from {len(checkpoint.classes)} classes to {len(names)}"
    return f"{counts}; kept by name: {kept or 'none'}; new: {new or 'none'}"


def _layers(names: Iterable[str]) -> str:
    """Tensors' names, shortened to their layers'."""
    return abridge(sorted({re.sub(r"\.(norm\b.*|weight|bias)$", "", name) for name in names}))
