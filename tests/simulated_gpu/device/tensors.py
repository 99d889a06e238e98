"""A GPU's tensors as the host sees them."""

import torch
from torch import Tensor

CPU = torch.device("cpu")


def map_values(change, value):
    """Apply `change` throughout an op's arguments or results."""
    if isinstance(value, list):
        return [map_values(change, one) for one in value]
    if isinstance(value, tuple):
        return tuple(map_values(change, one) for one in value)
    if isinstance(value, dict):
        return {name: map_values(change, one) for name, one in value.items()}
    return change(value)


def map_tensors(change, value):
    return map_values(lambda one: change(one) if isinstance(one, Tensor) else one, value)


def tensors_in(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for one in value for tensor in tensors_in(one)]
    return []


def on_host(tensor):
    """The same memory as a CPU tensor. Like a kernel's pointer, it keeps nothing alive."""
    if not tensor.is_cuda:
        return tensor
    if tensor.numel() == 0:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    view = torch.empty(0, dtype=tensor.dtype, device=CPU)
    return view.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def spans_of(tensors):
    """For each tensor on a GPU, the address of its first byte and the one after its last."""
    return [_span(tensor) for tensor in tensors if tensor.is_cuda and tensor.numel() > 0]


def _span(tensor):
    if tensor.is_contiguous():
        elements = tensor.numel()
    else:
        elements = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.data_ptr()
    return start, start + elements * tensor.element_size()
