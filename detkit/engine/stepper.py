"""One training step: forward, backward, clipping and the update, all without reading from the device."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from detkit.config.schema import TrainConfig
from detkit.distributed.world import World
from detkit.engine.average import Average, live_statistics
from detkit.engine.optimizer import LossScale, Optimizer
from detkit.engine.recompute import recompute_in_backward
from detkit.models.detector import Detector
from detkit.models.losses import named_losses
from detkit.ops.onednn import fast_products, limit_kernel_cache
from detkit.structures.batch import Batch


class Stepper:
    def __init__(self, model: Detector, config: TrainConfig, dtype: torch.dtype, world: World | None = None) -> None:
        self.model, self.dtype, self.clip_norm, self.world = model, dtype, config.clip_norm, world or World()
        limit_kernel_cache(model.config.input.short_side)
        self.parameters = {name: tensor for name, tensor in model.named_parameters() if tensor.requires_grad}
        self.optimizer = Optimizer(self.parameters, config.optimizer)
        self.loss_scale = LossScale(model.device, dynamic=dtype == torch.float16)
        self.average = Average(model, config.ema) if config.ema else None
        self._statistics = live_statistics(model)
        self._network = _for_training(model, config, self.world)

    @property
    def result(self) -> Detector:
        """The model to score and to keep."""
        return self.average.model if self.average else self.model

    def __call__(self, batches: Sequence[Batch], rate: float) -> dict[str, Tensor]:
        """One update from this process's micro-batches.

        Returns, each as [micro-batches] on the device: every loss, their sum `loss`, `grad_norm`, `skipped`, and
        `overflow`, which says that only the float16 loss scale was at fault.
        """
        before, scale = [tensor.clone() for tensor in self._statistics], self.loss_scale.value
        rows = [self._backward(batch, scale / len(batches), i == len(batches)) for i, batch in enumerate(batches, 1)]
        figures = {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
        gradients = [tensor.grad for tensor in self.parameters.values() if tensor.grad is not None]
        norm = nn.utils.get_total_norm(gradients, foreach=True) / scale
        # The gradients are already the same on every rank. With this sum, all of them decide alike.
        forward_is_finite = self.world.sum_(torch.cat([figures["loss"], *self._statistics]).sum()).isfinite()
        skipped = ~(forward_is_finite & norm.isfinite())
        overflow = skipped & forward_is_finite & (scale > 1)

        divisor = scale * (norm / self.clip_norm).clamp(min=1) if self.clip_norm else scale
        self.optimizer.step(rate, divisor, skipped)
        for tensor, earlier in zip(self._statistics, before, strict=True):
            tensor.copy_(torch.where(skipped, earlier, tensor))
        if self.average:
            self.average.update(skipped)
        self.loss_scale.update(overflow)
        whole = {"grad_norm": norm, "skipped": skipped, "overflow": overflow}
        return figures | {name: value.expand(len(batches)) for name, value in whole.items()}

    def state(self) -> dict[str, Tensor]:
        """All that the next step depends on, apart from the model's own weights. These are no copies."""
        state = {"loss_scale": self.loss_scale.value} if self.loss_scale.dynamic else {}
        for name, parameter in self.parameters.items():
            state |= {f"optimizer/{name}/{key}": tensor for key, tensor in self.optimizer.state[parameter].items()}
        if self.average:
            averages = self.average.model.state_dict()
            state |= {"average_steps": self.average.steps} | {f"average/{name}": averages[name] for name in averages}
        return state

    def load_state(self, saved: Mapping[str, Tensor]) -> None:
        """What a changed config has added, such as an average, starts afresh."""
        for name, tensor in self.state().items():
            if name in saved:
                tensor.copy_(saved[name])

    def _backward(self, batch: Batch, weight: Tensor, is_last: bool) -> dict[str, Tensor]:
        network = self._network
        _seed_generators(batch.seed, self.model.device)
        sync = network.no_sync() if isinstance(network, DistributedDataParallel) and not is_last else nullcontext()
        with sync, fast_products(self.model.device):
            with torch.autocast(self.model.device.type, self.dtype, enabled=self.dtype != torch.float32):
                losses = named_losses(network(batch))
            (losses["loss"] * weight).backward()
        return {name: value.detach() for name, value in losses.items()}


def _for_training(model: Detector, config: TrainConfig, world: World) -> nn.Module:
    if config.sync_bn and world.size > 1:
        from detkit.distributed.sync_norm import synchronise_norms  # it imports torch's compiler

        synchronise_norms(model, world)
    for part in model.recomputable_parts() if config.gradient_checkpointing else ():
        recompute_in_backward(part)
    for part in model.static_parts() if config.compile else ():
        part.compile()
    if world.size == 1:
        return model
    # Every rank starts from the leader's model, and training never reads BatchNorm's running statistics.
    is_recent = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    unsynced: dict[str, Any] = {"forward_sync_buffers" if is_recent else "broadcast_buffers": False, "init_sync": False}
    return DistributedDataParallel(model, process_group=world.on_device, gradient_as_bucket_view=True, **unsynced)


def _seed_generators(seed: int, device: torch.device) -> None:
    """For dropout and its kin: with this, a step's randomness needs no saving."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)
