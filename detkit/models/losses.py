"""Losses over padded samples: a slot that does not count is masked, never indexed away."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from detkit.config.heads import BoxLossConfig
from detkit.errors import ConfigError
from detkit.models.sampling import SampledIndices
from detkit.structures.boxes import decode, encode, generalised_iou


def named_losses(losses: dict[str, Tensor]) -> dict[str, Tensor]:
    """Name a model's losses as the logs do: `loss` for their sum, and `loss_NAME` for each."""
    total = torch.stack(list(losses.values())).sum()
    return {"loss": total} | {f"loss_{name}": loss for name, loss in losses.items()}


def add_losses(losses: dict[str, Tensor], added: dict[str, Tensor], key: str) -> dict[str, Tensor]:
    """Join two dicts of losses, and refuse a name that is in both. `key` is the part that adds."""
    for name in added:
        if name in losses:
            what = f"two losses are named {name!r}: one from {key}, and one from an earlier head or stage"
            raise ConfigError(what, f"{key}.type", "rename the one that your own class returns from `losses`")
    return losses | added


def masked_mean(values: Tensor, valid: Tensor) -> Tensor:
    """Average `values` where `valid`, a bool tensor of the same shape.

    If nothing is valid, the result is a zero that still has a gradient.
    """
    total = torch.where(valid, values, 0).sum()
    return total / valid.sum().clamp(min=1)


class BoxLoss(NamedTuple):
    """The box regression loss that the config chooses: L1, smooth L1 or GIoU."""

    config: BoxLossConfig
    delta_weights: tuple[float, float]  # on the shift and on the growth
    giou_weight: float  # GIoU's default weight, as its errors are smaller than the deltas' are

    def __call__(self, deltas: Tensor, references: Tensor, boxes: Tensor, samples: SampledIndices) -> Tensor:
        """Measure how far `deltas` are from moving `references` onto `boxes`, all [B, S, 4].

        Only the foreground counts. The sum is divided by the number of all samples, so that an
        object weighs the same in a batch with few objects as in a batch with many.
        """
        is_foreground = samples.positive[..., None]
        if self.config.box_loss == "giou":
            predicted = decode(deltas * is_foreground, references, self.delta_weights)
            errors = 1 - generalised_iou(predicted, boxes)
            default_weight = self.giou_weight
        else:
            targets = encode(boxes, references, self.delta_weights)
            targets = torch.where(is_foreground, targets, 0)  # the others may be NaN
            errors = F.smooth_l1_loss(deltas.float(), targets, beta=self.config.beta, reduction="none").sum(-1)
            default_weight = 1

        foreground_errors = torch.where(samples.positive, errors, 0)
        weight = self.config.box_loss_weight or default_weight
        return masked_mean(foreground_errors, samples.valid) * weight
