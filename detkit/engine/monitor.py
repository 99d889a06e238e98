"""Collects the steps' figures on the device, and stops a run that has diverged."""

import logging
import math
from statistics import fmean

import torch
from torch import Tensor

from detkit.errors import RunError, abridge

log = logging.getLogger(__name__)
# Enough for a float16 loss scale to fall from its start to 1.
MAX_SKIPPED_IN_A_ROW = 12


class Monitor:
    """A non-finite step never reaches the weights, so it can wait to be noticed until the next read."""

    def __init__(self) -> None:
        self._pending: list[tuple[int, tuple[str, ...], dict[str, Tensor]]] = []
        self._skipped_in_a_row = 0
        self._ever_stepped = False

    def add(self, step: int, images: tuple[str, ...], figures: dict[str, Tensor]) -> None:
        self._pending.append((step, images, figures))

    def read(self, last: bool = False) -> dict[str, float | None]:
        """The means since the last read, over the steps that were taken, and how many were `skipped`."""
        pending, self._pending = self._pending, []
        names = list(pending[0][2])
        table = torch.stack([value.float() for _, _, figures in pending for value in figures.values()])
        rows = [dict(zip(names, values, strict=True)) for values in table.view(len(pending), -1).tolist()]
        for (step, images, _), row in zip(pending, rows, strict=True):
            self._watch(step, images, row, last and step == pending[-1][0])
        taken = [row for row in rows if not row["skipped"]]
        means = {name: fmean(row[name] for row in taken) if taken else None for name in names}
        return means | {"skipped": len(rows) - len(taken)}

    def _watch(self, step: int, images: tuple[str, ...], row: dict[str, float], last: bool) -> None:
        if not row["skipped"]:
            self._skipped_in_a_row, self._ever_stepped = 0, True
            return
        self._skipped_in_a_row += 1
        losses = [name for name, value in row.items() if name.startswith("loss_") and not math.isfinite(value)]
        cause, where = (f"{', '.join(losses) or 'the gradient'} was not finite", f"step {step}, on {abridge(images)}")
        ends_badly = last and (self._skipped_in_a_row > 1 or not self._ever_stepped)
        if self._skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW or ends_badly:
            raise RunError(
                f"training has diverged: {cause}, and the last {self._skipped_in_a_row} steps were skipped",
                where,
                "lower train.optimizer.lr, lengthen train.schedule.warmup or set train.clip_norm; "
                "under fp16, try train.precision=fp32",
            )
        if self._skipped_in_a_row == 1:
            log.warning("skipped %s: %s", where, cause)
