"""Whether tensors fit a model."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn


def without_counters(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """BatchNorm's step counter changes no output, and frozen BatchNorm has none."""
    return {name: tensor for name, tensor in tensors.items() if not name.endswith("num_batches_tracked")}


def misfits(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """What is wrong, by name, with each tensor that is missing, of another shape or left over."""
    wanted, found = without_counters(model.state_dict()), without_counters(tensors)
    faults = {}
    for name, tensor in wanted.items():
        if name not in found:
            faults[name] = f"{name} is missing"
        elif found[name].shape != tensor.shape:
            faults[name] = f"{name} is {list(found[name].shape)}, not {list(tensor.shape)}"
    return faults | {name: f"{name} has no place" for name in found if name not in wanted}


def with_adapted_stem(tensors: Mapping[str, Tensor], model: nn.Module, channels: int) -> dict[str, Tensor]:
    """A colour stem for another number of channels, which answers a gray image as it did before.

    Fewer channels share the sum of the three kernels. More take the three in turns, and share each.
    """
    adapted = dict(tensors)
    for name, wanted in model.state_dict().items():
        old = tensors.get(name, wanted)
        if old.dim() == 4 and old.shape[1] == 3 != channels and wanted.shape == (len(old), channels, *old.shape[2:]):
            colours = torch.arange(channels) % 3
            shared = old[:, colours] / colours.bincount()[colours, None, None]
            adapted[name] = shared if channels > 3 else old.sum(1, keepdim=True).expand_as(wanted) / channels
    return adapted
