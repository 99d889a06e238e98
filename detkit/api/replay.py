"""`detkit replay`: takes the batches of a failed step through the model on the CPU."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import nn

from detkit.config.resolver import ConfigResolver
from detkit.engine.checkpoint.failed_step import read_record
from detkit.engine.checkpoint.resuming import newest_state
from detkit.engine.checkpoint.run_folder import RunFolder
from detkit.errors import RunError
from detkit.models.detector import Detector
from detkit.models.losses import named_losses
from detkit.structures.batch import Batch
from detkit.weights.build import restore_model


@dataclass(frozen=True)
class Replayed:
    """One micro-batch, and what it gave on the CPU."""

    step: int
    batch: Batch
    figures: dict[str, float]  # the losses, and `grad_norm`

    @property
    def is_finite(self) -> bool:
        return all(math.isfinite(value) for value in self.figures.values())


def replay(path: str | Path, overrides: Sequence[str] = ()) -> Iterator[Replayed]:
    """Replay a run's failed-step-N.safetensors from its newest resume state.

    The forward and backward passes are in float32 with the portable ops, to rule the device out.
    """
    path = Path(path).expanduser()
    batches = read_record(path)
    state = newest_state(RunFolder(path.parent, resumes=True))
    if state is None:
        fix = "leave the record in its run's folder"
        raise RunError("the record's run has no resume state", path.parent, fix)

    saved = state.weights.config.model_copy(update={"ops": "portable"})
    config = ConfigResolver.of(None, overrides).with_saved_run(saved).resolve()
    model = restore_model(state.weights, config, str(path.parent)).train()
    for step, batch in batches:
        yield Replayed(step, batch, _forward_and_backward(model, batch))


def _forward_and_backward(model: Detector, batch: Batch) -> dict[str, float]:
    model.zero_grad()
    metrics = named_losses(model(batch))
    metrics["loss"].backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    metrics["grad_norm"] = nn.utils.get_total_norm(gradients)
    return {name: value.item() for name, value in metrics.items()}
