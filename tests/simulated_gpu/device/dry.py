"""A dry run: torch's allocator sees every tensor, but only the small ones have values.

Those are the losses, flags and counters that steer a run, and ops among them are computed. A small result of large
tensors gets a harmless value instead, and so does a large tensor that is read back to the host.
"""

from functools import partial

import torch
from torch import Tensor

from tests.simulated_gpu.device.rules import WAITING
from tests.simulated_gpu.device.tensors import map_tensors, map_values, tensors_in

MOST_ELEMENTS = 1024  # in the storage of a tensor that has values
META = torch.device("meta")
NUMBER = 0.75  # it does for a loss, a weight, a variance, a score and a mask's probability
BOX = (8.0, 8.0, 40.0, 40.0)

known_shapes = {}


def has_values(tensor):
    return tensor.untyped_storage().nbytes() <= MOST_ELEMENTS * tensor.element_size()


def make_up_values(tensor):
    """Stand in for the work that writes a tensor, given as the host sees it."""
    if has_values(tensor):
        _fill(tensor)


def _fill(tensor):
    if not tensor.is_floating_point():
        tensor.fill_(tensor.dtype == torch.bool)  # everything is valid and finite, and 0 is always an index
    elif tensor.shape[-1:] == (len(BOX),):
        tensor.copy_(torch.tensor(BOX, device=tensor.device))
    else:
        tensor.fill_(NUMBER)
    return tensor


def cheap_version(name, args, compute, changed):
    """What takes the place of `compute`, which is the op on the host's views of `args` and writes to `changed`."""
    operands = tensors_in((compute.args, compute.keywords))
    if name == "copy_" and args[0].is_cpu:
        return compute if has_values(args[1]) else partial(_fill, args[0])
    if name == "copy_" and args[0].dtype == torch.uint8 and args[0].nbytes <= MOST_ELEMENTS * 8:
        return compute  # `deepcopy` copies a small tensor as bytes
    if name == "copy_" and args[1].is_cpu and has_values(args[0]):
        return compute

    # The result of an op that makes the host wait may have no shape without the values.
    if all(map(has_values, operands)) and (changed or name in WAITING or _has_small_results(compute)):
        return compute
    if name == "_local_scalar_dense":
        return _fill(torch.empty_like(operands[0])).item
    if name == "equal":
        return lambda: True

    is_in_place = name.endswith("_") and bool(changed)  # not so `__rshift__`
    if is_in_place:  # no shape changes
        results = None if name.startswith(("_foreach_", "_fused_")) else changed[0]
    else:
        results = _shapes_of(compute, changed) if changed else _remembered_shapes_of(compute)

    def pretend():
        for tensor in changed:
            make_up_values(tensor)
        return results

    return pretend


def _has_small_results(compute):
    return all(map(has_values, tensors_in(_remembered_shapes_of(compute))))


def _remembered_shapes_of(compute):
    """Most of torch's meta kernels are slow Python, and every step asks the same."""
    layouts = map_tensors(lambda one: (one.shape, one.stride(), one.dtype), (compute.args, compute.keywords))
    question = compute.func, repr(layouts)
    if question not in known_shapes:
        known_shapes[question] = _shapes_of(compute, [])
    return known_shapes[question]


def _shapes_of(compute, changed):
    """The results as meta tensors, apart from those among `changed` that keep their shape."""
    originals = {}

    def to_meta(value):
        if isinstance(value, torch.device):
            return META
        if not isinstance(value, Tensor):
            return value
        meta = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=META)
        if any(value is tensor for tensor in changed):
            originals[id(meta)] = value
        return meta

    def restore(result):
        original = originals.get(id(result))
        if original is None:
            return result
        return original if original.shape == result.shape else original.resize_(result.shape)

    args, kwargs = map_values(to_meta, (compute.args, compute.keywords))
    return map_tensors(restore, compute.func(*args, **kwargs))
