"""What the adapters share: renaming tensors, and the layouts in which detkit differs from every peer."""

import math
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from detkit.weights.fit import without_counters

Tensors = dict[str, Tensor]
Rules = Sequence[tuple[str, str]]  # (pattern, replacement), applied one after another


def rename(name: str, rules: Rules) -> str:
    """In a replacement, `<n-1>` stands for the pattern's first group less 1: peers count from 1 or 2."""
    for pattern, replacement in rules:
        if match := re.search(pattern, name):
            if offset := re.search(r"<n-(\d)>", replacement):
                replacement = replacement.replace(offset[0], str(int(match[1]) - int(offset[1])))
            name = name[: match.start()] + match.expand(replacement) + name[match.end() :]
    return name


def to_detkit_layout(tensors: Tensors) -> Tensors:
    """From tensors that have detkit's names but a peer's shapes, with the RPN's `logits` and `deltas` apart."""
    tensors = without_counters(tensors)
    for part in ("weight", "bias"):
        logits, deltas = tensors.pop(f"rpn.head.logits.{part}"), tensors.pop(f"rpn.head.deltas.{part}")
        anchors = len(logits)
        joined = torch.cat([logits.reshape(anchors, 1, -1), deltas.reshape(anchors, 4, -1)], 1).flatten(0, 1)
        tensors[f"rpn.head.predictor.{part}"] = joined if part == "weight" else joined[:, 0]
    if "mask_head.predictor.weight" in tensors:
        tensors["mask_head.predictor.weight"] = tensors["mask_head.predictor.weight"].flatten(1)
    # The peers flatten pooled features channel by channel, and detkit pixel by pixel.
    weight, side = tensors["box_head.fcs.0.weight"], box_pool_size(tensors)
    tensors["box_head.fcs.0.weight"] = weight.unflatten(1, (-1, side * side)).transpose(1, 2).flatten(1)
    return tensors


def box_pool_size(tensors: Tensors) -> int:
    convs = layer_count(tensors, "box_head.convs")
    channels = len(tensors[f"box_head.convs.{convs - 1}.weight" if convs else "neck.outputs.0.weight"])
    return math.isqrt(tensors["box_head.fcs.0.weight"].shape[1] // channels)


def layer_count(tensors: Tensors, prefix: str) -> int:
    """How many of `prefix.0`, `prefix.1` and so on there are."""
    return len({name.removeprefix(prefix).split(".")[1] for name in tensors if name.startswith(f"{prefix}.")})
