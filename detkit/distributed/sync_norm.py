"""BatchNorm over the images of all processes. torch's own runs on GPUs alone, and waits for them in every layer."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from detkit.distributed.world import World


def synchronise_norms(model: nn.Module, world: World) -> None:
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            vars(module)["forward"] = partial(_forward, module, world)


@torch.compiler.disable
def _forward(norm: Any, world: World, input: Tensor) -> Tensor:
    """[B, C, H, W] -> the same. The ranks' B, H and W may differ."""
    if not norm.training:
        return type(norm).forward(norm, input)
    variance, mean = (part.double() for part in torch.var_mean(input.float(), (0, 2, 3), correction=0))
    sums = torch.stack([torch.ones_like(mean), mean, variance + mean**2]) * input[:, 0].numel()
    count, total, squares = _Sum.apply(sums, world)
    mean = total / count
    variance = (squares / count - mean**2).clamp(min=0)
    with torch.no_grad():
        norm.running_mean.lerp_(mean.float(), norm.momentum)
        norm.running_var.lerp_((variance * count / (count - 1)).float(), norm.momentum)
    scale = norm.weight * (variance + norm.eps).rsqrt()
    shift = norm.bias - mean * scale
    output = torch.addcmul(shift.float()[:, None, None], input, scale.float()[:, None, None]).to(input.dtype)
    return norm.act(norm.drop(output)) if hasattr(norm, "act") else output  # timm's norms hold their activation


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, world: World) -> Tensor:
        ctx.world = world
        return world.sum_(tensor.clone())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.world.sum_(gradient.clone(memory_format=torch.contiguous_format)), None
