"""What changes the weights after the backward pass: the optimisers, the EMA and the float16 loss scale.

None of it reads from the device. Whether a step is skipped, and its learning rate, arrive as
tensors, so the CPU never waits for the GPU and a CUDA graph can replay the update.
"""

import copy
import math
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from detkit.config.train import OptimizerConfig
from detkit.models.detector import Detector

# The coefficients of x, x^3 and x^5 in the polynomial that drives each singular value towards 1.
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5

# For the float16 loss scale.
INITIAL_SCALE = 2.0**10
MAX_SCALE = 2**24
DOUBLING_STEPS = 2000


class GroupSettings(NamedTuple):
    """The settings that a group of parameters shares."""

    lr_factor: float
    weight_decay: float


class Optimizer:
    """Fused SGD or AdamW, through torch.optim's functional API; or AdamW with Muon for the hidden layers.

    torch.optim's classes make the same calls, but import torch's compiler when they are built. That
    was measured at 3 s and 150 MiB for each process.
    """

    def __init__(self, model: Detector, config: OptimizerConfig) -> None:
        self.config = config
        self.parameters = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}

        self.groups: dict[GroupSettings, list[Tensor]] = {}
        self._muon_parameters: list[Tensor] = []
        # The state is made up front. Fused SGD leaves it uninitialised if it skips its first step,
        # which is routine in float16; and made between a step's activations, it would fragment the
        # memory for the whole run.
        self.state: dict[Tensor, dict[str, Tensor]] = {}

        groups = model.parameter_groups()
        for parameter in self.parameters.values():
            is_weight, is_output, depth = groups[parameter]
            if config.type == "muon" and is_weight and not is_output and depth is None:
                self._muon_parameters.append(parameter)
                self.state[parameter] = {"momentum_buffer": torch.zeros_like(parameter)}
            else:
                lr_factor = 1.0 if depth is None else config.backbone_factor * config.layer_decay**depth
                settings = GroupSettings(lr_factor, config.weight_decay if is_weight else 0)
                self.groups.setdefault(settings, []).append(parameter)
                self.state[parameter] = self._initial_state(parameter)

    @torch.no_grad()
    def step(self, lr: Tensor, divisor: Tensor, skipped: Tensor) -> None:
        """Update the parameters from their gradients over `divisor`, or do nothing if `skipped`.

        All three are [] on the device. The fused kernel divides in the pass that it makes anyway.
        """
        update = self._sgd if self.config.type == "sgd" else self._adamw
        for group, members in self.groups.items():
            parameters = [parameter for parameter in members if parameter.grad is not None]
            gradients = cast(list[Tensor], [parameter.grad for parameter in parameters])
            options = {
                "lr": lr * group.lr_factor,
                "weight_decay": group.weight_decay,
                "grad_scale": divisor,
                "found_inf": skipped.float(),
                "fused": True,
                "maximize": False,
            }
            update(parameters, gradients, options)
        if self._muon_parameters:
            self._muon(lr, divisor, skipped)

    def state_dict(self) -> dict[str, Tensor]:
        """The live tensors, under their names in a resume state."""
        state = {}
        for name, parameter in self.parameters.items():
            for key, tensor in self.state[parameter].items():
                state[f"optimizer/{name}/{key}"] = tensor
        return state

    def _sgd(self, parameters: list[Tensor], gradients: list[Tensor], options: dict[str, Any]) -> None:
        sgd(
            parameters,
            gradients,
            self._state_of(parameters, "momentum_buffer"),
            momentum=self.config.momentum,
            dampening=0,
            nesterov=False,
            **options,
        )

    def _adamw(self, parameters: list[Tensor], gradients: list[Tensor], options: dict[str, Any]) -> None:
        adamw(
            parameters,
            gradients,
            exp_avgs=self._state_of(parameters, "exp_avg"),
            exp_avg_sqs=self._state_of(parameters, "exp_avg_sq"),
            max_exp_avg_sqs=[],
            state_steps=self._state_of(parameters, "step"),
            beta1=self.config.momentum,
            beta2=0.999,
            eps=1e-8,
            amsgrad=False,
            **options,
        )

    def _muon(self, lr: Tensor, divisor: Tensor, skipped: Tensor) -> None:
        taken = ~skipped
        for parameter in self._muon_parameters:
            if parameter.grad is not None:
                muon_step(
                    parameter,
                    parameter.grad / divisor,
                    self.state[parameter]["momentum_buffer"],
                    lr=lr,
                    beta=self.config.momentum,
                    weight_decay=self.config.weight_decay,
                    taken=taken,
                )

    def _state_of(self, parameters: list[Tensor], key: str) -> list[Any]:
        """One kind of state for each parameter. It is None for SGD without momentum."""
        return [self.state[parameter].get(key) for parameter in parameters]

    def _initial_state(self, parameter: Tensor) -> dict[str, Tensor]:
        if self.config.type == "sgd":
            return {"momentum_buffer": torch.zeros_like(parameter)} if self.config.momentum else {}
        return {
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
            "step": parameter.new_zeros(()),
        }


def muon_step(
    parameter: Tensor,
    gradient: Tensor,
    momentum: Tensor,
    *,
    lr: Tensor,
    beta: float,
    weight_decay: float,
    taken: Tensor,
) -> None:
    """Update a weight [outputs, ...] and its `momentum` in place, unless the step is not `taken`.

    This is Muon (Jordan et al., 2024). A few directions dominate the gradient of a new layer, and
    AdamW learns the others slowly. Muon orthogonalises the momentum, and so moves in all of them alike.
    torch.optim.Muon refuses convolutions, cannot skip a step on the device, and computes in bfloat16,
    which is ten times slower on most CPUs.

    `lr` and the bool `taken` are [] on the device. A weight changes by about `lr`, as under AdamW.
    """
    gradient = torch.where(taken, gradient, 0)  # that of a skipped step may be NaN
    momentum.lerp_(gradient, taken * (1 - beta))
    nesterov = gradient.lerp(momentum, beta)

    direction = orthogonalise(nesterov.flatten(1))
    to_unit_rms = math.sqrt(max(direction.shape))
    update = direction.reshape(parameter.shape) * to_unit_rms + weight_decay * parameter
    parameter.sub_(update * (lr * taken).float())


def orthogonalise(matrix: Tensor) -> Tensor:
    """Bring the singular values of a matrix [m, n] near 1, by Newton-Schulz iteration.

    Each iteration multiplies the matrix by a polynomial of its Gram matrix. Only those small
    factors are computed, so the long side is passed twice in all, not twice in each iteration.
    """
    rows, columns = matrix.shape
    if rows > columns:
        return orthogonalise(matrix.T).T

    linear, cubic, quintic = NEWTON_SCHULZ
    matrix = matrix / matrix.norm().clamp(min=1e-12)
    gram = matrix @ matrix.T

    factors: list[Tensor] = []
    for _ in range(ITERATIONS):
        if factors:
            gram = factors[-1] @ gram @ factors[-1]
        factor = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        factor.diagonal().add_(linear)
        factors.append(factor)

    product = factors.pop()
    for factor in reversed(factors):
        product = product @ factor
    return product @ matrix


class ModelEMA:
    """Keeps `model`, a copy whose trainable weights and BatchNorm statistics are the EMA.

    The decay warms up: until there have been many steps, the EMA spans about the last tenth of
    them, so that it forgets the initial weights.
    """

    def __init__(self, model: Detector, decay: float) -> None:
        self.model = copy.deepcopy(model)
        self.decay = decay
        self.steps = torch.zeros((), device=model.device)
        self._sources = _changing_tensors(model)
        self._averages = _changing_tensors(self.model)

    @torch.no_grad()
    def update(self, skipped: Tensor) -> None:
        """Take in the trained model's weights, unless the step was `skipped` (bool [])."""
        taken = ~skipped
        self.steps += taken
        weight = (9 / (9 + self.steps)).clamp(min=1 - self.decay)
        lerp_each_(self._averages, self._sources, weight * taken)

    def state_dict(self) -> dict[str, Tensor]:
        """The live tensors, under their names in a resume state."""
        state = {"average_steps": self.steps}
        for name, tensor in self.model.state_dict().items():
            state[f"average/{name}"] = tensor
        return state


def bn_running_stats(model: nn.Module) -> list[Tensor]:
    """The running means and variances of every BatchNorm that is not frozen."""
    statistics = []
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            statistics += [module.running_mean, module.running_var]
    return [tensor for tensor in statistics if tensor is not None]


def _changing_tensors(model: nn.Module) -> list[Tensor]:
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return [*trainable, *bn_running_stats(model)]


class LossScaler:
    """Keeps float16 gradients in range, without reading from the device.

    The scale, `value` [], is halved when they overflow, and doubles again over 2000 good steps.
    Unless it is `dynamic`, it stays 1.
    """

    def __init__(self, device: torch.device, dynamic: bool) -> None:
        self.dynamic = dynamic
        self.value = torch.full((), INITIAL_SCALE if dynamic else 1.0, device=device)

    def update(self, overflowed: Tensor) -> None:
        """Call it after each step. `overflowed` is bool []."""
        if not self.dynamic:
            return
        halved = self.value / 2
        grown = self.value * 2 ** (1 / DOUBLING_STEPS)
        self.value.copy_(torch.where(overflowed, halved, grown).clamp(1, MAX_SCALE))

    def state_dict(self) -> dict[str, Tensor]:
        """The live tensor, under its name in a resume state."""
        return {"loss_scale": self.value} if self.dynamic else {}


def copy_each_(targets: list[Tensor], sources: list[Tensor]) -> None:
    """`target.copy_(source)` for each pair.

    A loop would launch a GPU kernel for each of a few hundred tensors, where `torch._foreach_*`
    launches a few. torch.optim is built on those, but they have no public name, so only this file uses them.
    """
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
