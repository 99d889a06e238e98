"""Whether tensors fit a model."""

from collections.abc import Mapping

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
