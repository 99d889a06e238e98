"""SyncBN: BatchNorm over the images of all processes.

torch's own SyncBatchNorm runs on GPUs alone, and waits for them in every layer.
"""

from typing import Any

import torch
from torch import Tensor, nn

from detkit.distributed.world import World


def synchronise_norms(model: nn.Module, world: World) -> None:
    """Replace every BatchNorm2d inside `model` with a SyncBatchNorm. The state_dict stays the same."""
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if isinstance(module, nn.BatchNorm2d):
            model.set_submodule(name, SyncBatchNorm(module, world))


class SyncBatchNorm(nn.BatchNorm2d):
    """Takes the place of `norm`, and trains on the statistics of all ranks.

    `norm` may be a subclass from timm or from the user. So this layer shares all of its tensors,
    children and settings, as a shallow copy does, and leaves evaluation to it.
    """

    running_mean: Tensor
    running_var: Tensor
    momentum: float

    def __init__(self, norm: nn.BatchNorm2d, world: World) -> None:
        super().__init__(norm.num_features)
        vars(self).update(vars(norm))
        norm.training = False  # not `eval()`, which would reach the shared children
        self._evaluate = norm.forward
        self._world = world

    @torch.compiler.disable
    def forward(self, input: Tensor) -> Tensor:
        """[B, C, H, W] -> [B, C, H, W]. The ranks' B, H and W may differ."""
        if not self.training:
            return self._evaluate(input)

        count, mean, variance = _statistics_of_all_ranks(input, self._world)
        with torch.no_grad():
            unbiased_variance = variance * count / (count - 1)
            self.running_mean.lerp_(mean.float(), self.momentum)
            self.running_var.lerp_(unbiased_variance.float(), self.momentum)

        scale = self.weight * (variance + self.eps).rsqrt()
        shift = self.bias - mean * scale
        output = torch.addcmul(shift.float()[:, None, None], input, scale.float()[:, None, None])
        output = output.to(input.dtype)

        if hasattr(self, "act"):  # timm's norms hold their dropout and their activation
            return self.get_submodule("act")(self.get_submodule("drop")(output))
        return output


def _statistics_of_all_ranks(input: Tensor, world: World) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's number of values, mean and biased variance, as float64 [C]."""
    own_variance, own_mean = torch.var_mean(input.float(), (0, 2, 3), correction=0)
    own_variance = own_variance.double()
    own_mean = own_mean.double()
    own_count = input[:, 0].numel()

    own_moments = torch.stack([torch.ones_like(own_mean), own_mean, own_variance + own_mean**2])
    count, total, squares = _AllReduce.apply(own_moments * own_count, world)

    mean = total / count
    variance = (squares / count - mean**2).clamp(min=0)
    return count, mean, variance


class _AllReduce(torch.autograd.Function):
    """The sum over all ranks, with a gradient."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, world: World) -> Tensor:
        ctx.world = world
        return world.sum_(tensor.clone())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.world.sum_(gradient.clone(memory_format=torch.contiguous_format)), None
