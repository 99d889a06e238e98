"""One training step: forward, backward, clipping and the update, all without reading from the device."""

import torch
from torch import Tensor, nn

from detkit.config.schema import OptimizerConfig, TrainConfig
from detkit.models.detector import Detector
from detkit.structures.batch import Batch


class Stepper:
    def __init__(self, model: Detector, config: TrainConfig, dtype: torch.dtype) -> None:
        self.model, self.dtype, self.clip_norm = model, dtype, config.clip_norm
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = make_optimizer(self.parameters, config.optimizer)
        self.loss_scale = LossScale(model.device, dynamic=dtype == torch.float16)
        for part in model.static_parts() if config.compile else ():
            part.compile()

    def __call__(self, batch: Batch, rate: float) -> dict[str, Tensor]:
        """Returns scalars on the device: each loss, their sum `loss`, `grad_norm` and `skipped`."""
        with torch.autocast(self.model.device.type, self.dtype, enabled=self.dtype != torch.float32):
            losses = self.model(batch)
        loss = torch.stack(list(losses.values())).sum()
        scale = self.loss_scale.value
        (loss * scale).backward()
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=True) / scale
        skipped = ~(norm + loss.detach()).isfinite()
        self._update(rate, scale * (norm / self.clip_norm).clamp(min=1) if self.clip_norm else scale, skipped)
        self.loss_scale.update(skipped)
        figures = {"loss": loss, **{f"loss_{name}": value for name, value in losses.items()}}
        return {name: value.detach() for name, value in figures.items()} | {"grad_norm": norm, "skipped": skipped}

    def _update(self, rate: float, divisor: Tensor, skipped: Tensor) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        # A fused optimiser reads these two attributes, as it does under torch's GradScaler. So it unscales and
        # clips in the pass that it makes anyway, and leaves the weights alone after a non-finite step.
        vars(self.optimizer).update(grad_scale=divisor, found_inf=skipped.float())
        self.optimizer.step()
        self.optimizer.zero_grad()


class LossScale:
    """Keeps float16 gradients in range: halved when they overflow, and doubled again over 2000 good steps."""

    def __init__(self, device: torch.device, dynamic: bool) -> None:
        self.dynamic = dynamic
        self.value = torch.full((), 2.0**10 if dynamic else 1.0, device=device)

    def update(self, skipped: Tensor) -> None:
        if self.dynamic:
            self.value = torch.where(skipped, self.value / 2, self.value * 2 ** (1 / 2000)).clamp(1, 2**24)


def make_optimizer(parameters: list[nn.Parameter], config: OptimizerConfig) -> torch.optim.Optimizer:
    """Weight decay spares biases and norms."""
    groups = [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0},
    ]
    optimizer: torch.optim.Optimizer
    if config.type == "adamw":
        optimizer = torch.optim.AdamW(groups, config.lr, betas=(config.momentum, 0.999), fused=True)
    else:
        optimizer = torch.optim.SGD(groups, config.lr, config.momentum, fused=True)
    # The state is made up front. Fused SGD leaves it uninitialised if it skips its first step, which is routine
    # in float16; and made between a step's activations, it would fragment the memory for the whole run.
    for parameter in parameters:
        state = optimizer.state[parameter]
        if config.type == "adamw":
            state.update(exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
            state["step"] = parameter.new_zeros(())
        elif config.momentum:
            state["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer
