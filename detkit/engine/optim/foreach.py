"""Operations on many tensors at once. This is the only place that calls `torch._foreach_*`.

A loop would launch a GPU kernel for each of a model's few hundred tensors at every step, where
these launch a few. torch.optim is built on them, but they have no public name.
"""

import torch
from torch import Tensor


def copy_each_(targets: list[Tensor], sources: list[Tensor]) -> None:
    """`target.copy_(source)` for each pair."""
    if targets:  # torch refuses empty lists
        torch._foreach_copy_(targets, sources)


def lerp_each_(targets: list[Tensor], sources: list[Tensor], weight: Tensor) -> None:
    """`target.lerp_(source, weight)` for each pair. `weight` is []."""
    if not weight.is_cuda:
        torch._foreach_lerp_(targets, sources, [weight] * len(sources))
        return
    # With weights of another shape than the tensors, that call would launch a kernel for each.
    changes = torch._foreach_sub(sources, targets)
    torch._foreach_mul_(changes, weight)
    torch._foreach_add_(targets, changes)
