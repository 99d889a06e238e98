"""One training step: forward, backward, clipping and the update.

What a step minimises is its `Objective`. That gets one micro-batch from each named stream of data,
so another way to train, such as with a teacher on unlabelled images, needs no change to the step.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor, nn

from detkit.config.train import TrainConfig
from detkit.distributed.world import World
from detkit.engine.optimizer import LossScaler, ModelEMA, Optimizer, bn_running_stats, copy_each_
from detkit.fast.graph import cudnn_benchmark
from detkit.fast.precision import DTYPES, autocast
from detkit.memory import unless_out_of_memory
from detkit.models.detector import Detector
from detkit.models.losses import named_losses
from detkit.ops.cpu.onednn import fast_products, limit_kernel_cache
from detkit.structures.batch import Batch

ALIGNMENT = 64  # elements: the fused optimisers read aligned gradients faster
LABELLED = "labelled"  # the stream that every run has

Streams = Mapping[str, Batch]  # one micro-batch from each stream, by the stream's name
# (model, streams, static) -> scalar losses, under the same names at every step. `static` is as for `Detector.losses`.
Objective = Callable[[Detector, Streams, bool], dict[str, Tensor]]


def supervised(model: Detector, streams: Streams, static: bool) -> dict[str, Tensor]:
    """The usual objective: the model's losses on the labelled images."""
    return model(streams[LABELLED], static)


class StepDoesNotFit(MemoryError):
    """A step ran out of memory on some rank. It is raised on all, and the step has changed nothing."""


@dataclass(frozen=True)
class StepSettings:
    """How a run takes its steps."""

    config: TrainConfig
    precision: str = "fp32"  # never `auto`
    world: World = field(default_factory=World)
    cudnn_benchmark: bool = False
    objective: Objective = supervised

    @property
    def syncs_norms(self) -> bool:
        return self.config.sync_bn and self.world.size > 1


class TrainStep:
    """Trains a model by one step at each call, without reading from the device.

    It holds the optimiser, the loss scaler and the EMA, and sets the model up for SyncBN, gradient
    checkpointing and torch.compile. `model` must be on its device. A step whose loss or gradient is
    not finite changes nothing, on any rank.

    With several processes, or if it `keeps_gradients`, they stay in one flat tensor, which is
    all-reduced after the last micro-batch. DDP would do that during the backward pass, where no
    CUDA graph could follow it, and where a rank that runs out of memory would leave the others hanging.
    """

    def __init__(self, model: Detector, settings: StepSettings, keeps_gradients: bool = False) -> None:
        config = settings.config
        self.model = model
        self.settings = settings
        self.dtype = DTYPES[settings.precision]
        self.world = settings.world
        limit_kernel_cache(model.config.input.short_side)

        self.optimizer = Optimizer(model, config.optimizer)
        self.parameters = self.optimizer.parameters
        self.loss_scaler = LossScaler(model.device, dynamic=self.dtype == torch.float16)
        self.ema = ModelEMA(model, config.ema) if config.ema else None
        self._norm_statistics = bn_running_stats(model)
        _prepare_model(model, settings)

        self._gradients = None
        if keeps_gradients or self.world.size > 1:
            self._gradients = _flat_gradients(list(self.parameters.values()))

        # All that changes between steps is read from these tensors, so that a CUDA graph can replay
        # the step. The learning rate has the dtype in which the fused optimisers read it.
        lr_dtype = torch.float64 if model.device.type == "cpu" else torch.float32
        self._lr = torch.zeros((), dtype=lr_dtype, device=model.device)
        self._loss_weight = torch.ones((), device=model.device)
        self._forward_sum = torch.zeros((), device=model.device)
        self._earlier_statistics = [tensor.clone() for tensor in self._norm_statistics]

    @property
    def eval_model(self) -> Detector:
        """The model to evaluate and to save: the EMA if there is one."""
        return self.ema.model if self.ema else self.model

    def __call__(self, batches: Sequence[Streams | Batch], rate: float) -> dict[str, Tensor]:
        """Make one update from this process's micro-batches, at the learning rate `rate`.

        A bare Batch stands for the labelled stream alone.

        Returns, each as [micro-batches] on the device: every loss, their sum `loss`, `grad_norm`,
        `skipped`, and `overflow`, which says that only the float16 loss scale was at fault.
        No later step changes these tensors. It may raise StepDoesNotFit.
        """
        copy_each_(self._earlier_statistics, self._norm_statistics)  # to undo the step
        losses = self._accumulate_on_every_rank(batches)

        # This is finite only if every rank's forward pass was. The gradients will be the same on
        # every rank too, so all of them decide alike whether to skip the step.
        forward_sum = torch.cat([losses["loss"], *self._norm_statistics]).sum()
        self._forward_sum.copy_(self.world.sum_(forward_sum))
        if self._gradients is not None:
            self.world.sum_(self._gradients)

        outcome = self.update(rate)
        return losses | {name: value.expand(len(batches)) for name, value in outcome.items()}

    def accumulate_gradients(self, batches: Sequence[Streams | Batch], static: bool = False) -> dict[str, Tensor]:
        """Forward and backward on each micro-batch. Returns each loss as [micro-batches].

        `static` is as for `Detector.losses`.
        """
        torch.div(self.loss_scaler.value, len(batches) * self.world.size, out=self._loss_weight)
        rows = []
        for batch in batches:
            streams = {LABELLED: batch} if isinstance(batch, Batch) else batch
            _seed_generators(int(streams[LABELLED].seed), self.model.device)
            rows.append(self._forward_backward(streams, static))
        return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}

    def update(self, rate: float) -> dict[str, Tensor]:
        """Apply the gradients and clear them. Returns `grad_norm`, `skipped` and `overflow`, each []."""
        self._lr.fill_(rate)
        with fast_products(self.model.device):  # Muon is nearly all matrix products
            outcome = self._update()
        self.clear_gradients()
        return outcome

    def clear_gradients(self) -> None:
        if self._gradients is None:
            self.model.zero_grad()
        else:
            self._gradients.zero_()

    def release_graphs(self) -> bool:
        """Go on without CUDA graphs, to free their memory. Returns whether there were any."""
        return False

    def state_dict(self) -> dict[str, Tensor]:
        """All that the next step depends on, apart from the model's weights. None is a copy."""
        state = self.loss_scaler.state_dict() | self.optimizer.state_dict()
        if self.ema:
            state |= self.ema.state_dict()
        return state

    def load_state_dict(self, saved: Mapping[str, Tensor]) -> None:
        """Copy a saved state in. What a changed config has added, such as an EMA, starts afresh."""
        for name, tensor in self.state_dict().items():
            if name in saved:
                tensor.copy_(saved[name])

    def _accumulate_on_every_rank(self, batches: Sequence[Streams | Batch]) -> dict[str, Tensor]:
        if self.settings.syncs_norms:  # the other ranks wait inside the forward pass, so there is no way back
            return self.accumulate_gradients(batches)

        losses = unless_out_of_memory(partial(self.accumulate_gradients, batches))
        (any_rank_failed,) = self.world.all_reduce_max(losses is None)
        if losses is None or any_rank_failed:
            copy_each_(self._norm_statistics, self._earlier_statistics)
            self.clear_gradients()
            raise StepDoesNotFit
        return losses

    def _forward_backward(self, streams: Streams, static: bool) -> dict[str, Tensor]:
        """Add a micro-batch's gradients to the parameters'. Returns its losses."""
        device = self.model.device
        with fast_products(device), cudnn_benchmark(self.settings.cudnn_benchmark):
            with autocast(device, self.dtype):
                losses = named_losses(self.settings.objective(self.model, streams, static))
            (losses["loss"] * self._loss_weight).backward()
        return {name: value.detach() for name, value in losses.items()}

    def _update(self) -> dict[str, Tensor]:
        """Clip, and step the optimiser, the EMA and the loss scaler; or skip, if not finite."""
        scale = self.loss_scaler.value
        gradients = [tensor.grad for tensor in self.parameters.values() if tensor.grad is not None]
        grad_norm = nn.utils.get_total_norm(gradients, foreach=True) / scale

        forward_is_finite = self._forward_sum.isfinite()
        skipped = ~(forward_is_finite & grad_norm.isfinite())
        overflow = skipped & forward_is_finite & (scale > 1)

        # One division both unscales and clips.
        divisor = scale
        if clip_norm := self.settings.config.clip_norm:
            divisor = scale * (grad_norm / clip_norm).clamp(min=1)
        self.optimizer.step(self._lr, divisor, skipped)

        for current, earlier in zip(self._norm_statistics, self._earlier_statistics, strict=True):
            current.copy_(torch.where(skipped, earlier, current))
        if self.ema:
            self.ema.update(skipped)
        self.loss_scaler.update(overflow)
        return {"grad_norm": grad_norm, "skipped": skipped, "overflow": overflow}


def _flat_gradients(parameters: list[nn.Parameter]) -> Tensor:
    """Give each parameter a gradient of zeros with its own strides, as a view of the result."""
    sizes = [math.ceil(parameter.numel() / ALIGNMENT) * ALIGNMENT for parameter in parameters]
    flat = parameters[0].new_zeros(sum(sizes))
    for parameter, part in zip(parameters, flat.split(sizes), strict=True):
        parameter.grad = part.as_strided(parameter.shape, parameter.stride())
    return flat


def _prepare_model(model: Detector, settings: StepSettings) -> None:
    config = settings.config
    if settings.syncs_norms:
        from detkit.distributed.sync_norm import synchronise_norms  # it imports torch's compiler

        synchronise_norms(model, settings.world)
    if config.gradient_checkpointing:
        model.enable_gradient_checkpointing()
    if config.compile:
        for part in model.static_parts():
            part.compile()


def _seed_generators(seed: int, device: torch.device) -> None:
    """Seed dropout and the like from the batch, so that a resume needs no generator's state."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
