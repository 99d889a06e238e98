"""Losses over padded samples: a slot that does not count is masked, never indexed away."""

import torch
from torch import Tensor
from torch.nn import functional as F

from detkit.models.sampling import Samples


def named_losses(losses: dict[str, Tensor]) -> dict[str, Tensor]:
    """A model's losses as the logs name them: their sum `loss`, and `loss_NAME` for each."""
    return {"loss": torch.stack(list(losses.values())).sum()} | {f"loss_{name}": losses[name] for name in losses}


def masked_mean(values: Tensor, counts: Tensor) -> Tensor:
    """The mean of `values` where `counts`; without any, a zero that still has a gradient."""
    return torch.where(counts, values, 0).sum() / counts.sum().clamp(min=1)


def regression_loss(deltas: Tensor, wanted: Tensor, samples: Samples, beta: float) -> Tensor:
    """Smooth L1 between deltas [B, S, 4] on the positives.

    It is divided by all samples, not by the positives, so that an object weighs the same in a batch with few
    objects as in a batch with many.
    """
    positive = samples.positive[..., None]
    wanted = torch.where(positive, wanted, 0)  # the other slots' targets may be NaN
    errors = F.smooth_l1_loss(deltas.float(), wanted, beta=beta, reduction="none")
    return masked_mean(torch.where(positive, errors, 0).sum(-1), samples.valid)
