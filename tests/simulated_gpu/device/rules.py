"""What torch's CUDA kernels demand and the CPU's do not."""

import torch
from torch import Tensor

from tests.simulated_gpu.device import runtime

INDEXING = {"index", "index_put_", "_index_put_impl_"}
# Like the pointwise ops, these take a CPU tensor without dimensions as a number.
TAKE_CPU_SCALARS = {"fill_", "masked_fill_", "index_put_", "_index_put_impl_", "where"}
# The host needs their result, or its size.
WAITING = {
    "_local_scalar_dense",
    "_unique2",
    "bincount",
    "equal",
    "masked_select",
    "nms",
    "nonzero",
    "repeat_interleave",
    "unique_consecutive",
    "unique_dim",
}


def check_devices(op, name, args, tensors, device):
    if name == "copy_":
        return
    for tensor in tensors:
        if tensor.device != device and not (tensor.is_cpu and _may_be_on_the_cpu(tensor, op, name, args)):
            found = f"found at least two devices, {device} and {tensor.device}"
            raise RuntimeError(f"Expected all tensors to be on the same device, but {found} ({op})")


def _may_be_on_the_cpu(tensor, op, name, args):
    if name in INDEXING and any(tensor is index for index in args[1]):
        return True
    return tensor.dim() == 0 and (name in TAKE_CPU_SCALARS or torch.Tag.pointwise in op.tags)


def check_lists(op, name, args):
    """The ops on lists of tensors have one kernel for all only if they are alike: see torch's ForeachUtils.h."""
    if not name.startswith(("_foreach_", "_fused_")):
        return
    lists = [value for value in args if isinstance(value, list) and value and isinstance(value[0], Tensor)]
    if name.startswith("_fused_adam"):
        lists.pop()  # the step counts

    share_layouts = all(_layout(tensor) == _layout(row[0]) for row in zip(*lists, strict=True) for tensor in row)
    dtypes = [{tensor.dtype for tensor in tensors} for tensors in lists]
    share_dtypes = all(len(own) == 1 and (own == dtypes[0] or name == "_foreach_copy_") for own in dtypes)
    if share_layouts and share_dtypes:
        return
    if name.startswith("_fused_"):
        raise RuntimeError(f"params, grads and their state must have same dtype, device, and layout ({op})")
    runtime.report_fault(f"slow foreach: {name} takes one launch for each of {len(lists[0])} tensors")


def _layout(tensor):
    strides = [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return tensor.shape, strides


def check_capturable(name, args):
    if name == "copy_" and any(tensor.is_cpu and not tensor.is_pinned() for tensor in args[:2]):
        raise RuntimeError(
            "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless the CPU tensor is pinned"
        )


def makes_the_host_wait(name, args):
    if name in INDEXING:  # a mask is counted first, and an index on the CPU is copied
        return any(index is not None and (index.is_cpu or index.dtype == torch.bool) for index in args[1])
    if name == "copy_" and args[0].is_cuda != args[1].is_cuda:
        target, _, *non_blocking = args
        return not any(non_blocking) or (target.is_cpu and not target.is_pinned())
    return name in WAITING
