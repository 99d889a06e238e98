"""The optimiser, and the loss scale that float16 needs."""

import torch
from torch import Tensor, nn

from detkit.config.schema import OptimizerConfig


class LossScale:
    """Keeps float16 gradients in range: halved when they overflow, and doubled again over 2000 good steps."""

    def __init__(self, device: torch.device, dynamic: bool) -> None:
        self.dynamic = dynamic
        self.value = torch.full((), 2.0**10 if dynamic else 1.0, device=device)

    def update(self, overflowed: Tensor) -> None:
        if self.dynamic:
            self.value.copy_(torch.where(overflowed, self.value / 2, self.value * 2 ** (1 / 2000)).clamp(1, 2**24))


def make_optimizer(parameters: dict[str, nn.Parameter], config: OptimizerConfig) -> torch.optim.Optimizer:
    """Each group has a `factor` on the learning rate. Weight decay spares biases, norms, position tables and tokens."""
    members: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in parameters.items():
        factor = config.backbone_factor if name.startswith("backbone.") else 1.0
        decays = parameter.dim() > 1 and name.endswith("weight")
        members.setdefault((factor, config.weight_decay if decays else 0.0), []).append(parameter)
    groups = [{"params": own, "factor": factor, "weight_decay": decay} for (factor, decay), own in members.items()]
    optimizer: torch.optim.Optimizer
    if config.type == "adamw":
        optimizer = torch.optim.AdamW(groups, config.lr, betas=(config.momentum, 0.999), fused=True)
    else:
        optimizer = torch.optim.SGD(groups, config.lr, config.momentum, fused=True)
    # The state is made up front. Fused SGD leaves it uninitialised if it skips its first step, which is routine
    # in float16; and made between a step's activations, it would fragment the memory for the whole run.
    for parameter in parameters.values():
        state = optimizer.state[parameter]
        if config.type == "adamw":
            state.update(exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
            state["step"] = parameter.new_zeros(())
        elif config.momentum:
            state["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer
