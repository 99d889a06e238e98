"""Collects the steps' metrics and their speed, and stops a run that has diverged."""

import logging
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from detkit.distributed.world import World
from detkit.engine.schedule import Progress, Row
from detkit.errors import RunError, abridge

log = logging.getLogger(__name__)
# A run has diverged if this many of its recent steps were not finite.
MOST_BAD_STEPS = 5
RECENT_STEPS = 20
DIVERGENCE_FIX = "lower train.optimizer.lr, lengthen train.schedule.warmup or set train.clip_norm"


class _MicroBatch(NamedTuple):
    """The metrics of one micro-batch, read from the device."""

    step: int
    images: tuple[str, ...]
    metrics: Row


class Monitor:
    """Keeps each step's metrics on the device until `collect` reads them all at once.

    A step that is not finite never reaches the weights, so noticing it can wait until then.
    """

    def __init__(self, progress: Progress, world: World, dtype: torch.dtype = torch.float32) -> None:
        self._progress = progress
        self._world = world
        self._dtype = dtype
        self._pending: list[tuple[int, tuple[str, ...]]] = []  # each micro-batch's step and images
        self._unread: list[dict[str, Tensor]] = []  # each step's metrics, as [micro-batches]

    def add(self, step: int, images: list[tuple[str, ...]], metrics: dict[str, Tensor]) -> None:
        """Keep what a TrainStep returned, with the names of each micro-batch's images."""
        self._pending += [(step, names) for names in images]
        self._unread.append(metrics)

    def collect(self, is_last: bool = False) -> None:
        """Read what is pending on all ranks into rank 0's `progress.unlogged`, a row a step.

        Raises a RunError if training has diverged. `is_last` says that no more steps will follow.
        """
        by_step: dict[int, list[_MicroBatch]] = {}
        for of_one_rank in self._world.gather(self._read_pending()):
            for batch in of_one_rank:
                by_step.setdefault(batch.step, []).append(batch)

        for step, batches in by_step.items():
            names = batches[0].metrics
            row = {name: fmean(batch.metrics[name] for batch in batches) for name in names}
            is_overflow = row.pop("overflow")  # of the float16 loss scale, which is routine
            if row["skipped"] and not is_overflow:
                self._note_bad_step(step, batches, is_last and step == self._progress.step)
            self._progress.unlogged.append(row)

    def pop_means(self) -> dict[str, float | None]:
        """Empty `progress.unlogged` into one row.

        It has the means over the steps that were taken, and the number that were `skipped`.
        """
        rows = self._progress.unlogged
        self._progress.unlogged = []
        taken = [row for row in rows if not row["skipped"]]

        names = rows[-1] if rows else {}
        means: dict[str, float | None] = {}
        for name in names:
            means[name] = fmean(row.get(name, 0) for row in taken) if taken else None
        means["skipped"] = len(rows) - len(taken)
        return means

    def _read_pending(self) -> list[_MicroBatch]:
        pending, unread = self._pending, self._unread
        self._pending, self._unread = [], []
        if not pending:
            return []

        # One table [micro-batches, metrics], so that the device is read once.
        names = list(unread[0])
        columns = [torch.cat([metrics[name] for metrics in unread]).float() for name in names]
        rows = [dict(zip(names, values, strict=True)) for values in torch.stack(columns, 1).tolist()]
        return [_MicroBatch(step, images, row) for (step, images), row in zip(pending, rows, strict=True)]

    def _note_bad_step(self, step: int, batches: list[_MicroBatch], is_last: bool) -> None:
        bad_steps = [bad for bad in self._progress.bad_steps if bad > step - RECENT_STEPS]
        bad_steps.append(step)
        self._progress.bad_steps = bad_steps

        culprits = [batch for batch in batches if not math.isfinite(batch.metrics["loss"])]
        not_finite = {name for batch in culprits for name, value in batch.metrics.items() if not math.isfinite(value)}
        cause = ", ".join(name for name in sorted(not_finite) if name.startswith("loss_")) or "the gradient"
        images = [name for batch in culprits or batches for name in batch.images]
        where = f"step {step}, on {abridge(images)}"

        ends_diverged = is_last and (step == 1 or step - 1 in bad_steps)
        if len(bad_steps) >= MOST_BAD_STEPS or ends_diverged:
            how_often = f"in {len(bad_steps)} of the last {step - bad_steps[0] + 1} steps"
            what = f"training has diverged: {cause} was not finite, {how_often}"
            precision = "; or use train.precision=fp32" if self._dtype == torch.float16 else ""
            fix = f"{DIVERGENCE_FIX}{precision}; if the same images are named each time, look at their labels"
            raise RunError(what, where, fix)
        log.warning("skipped %s: %s was not finite", where, cause)


class Throughput:
    """Times the steps since its last `restart`. `batch_size` counts the images of all processes."""

    def __init__(self, batch_size: int) -> None:
        self._batch_size = batch_size
        self.restart()

    def restart(self) -> None:
        self._started_at = time.perf_counter()
        self._seconds_waited = 0.0
        self._steps = 0

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Count a step, whose data the block waits for."""
        asked_at = time.perf_counter()
        yield
        self._seconds_waited += time.perf_counter() - asked_at
        self._steps += 1

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the block's time out."""
        paused_at = time.perf_counter()
        yield
        self._started_at += time.perf_counter() - paused_at

    def read(self) -> dict[str, float | None]:
        """`images_per_second`, and `data_wait`: the seconds that a step waited for its data."""
        if not self._steps:
            return {"images_per_second": None, "data_wait": None}

        seconds = time.perf_counter() - self._started_at
        return {
            "images_per_second": self._steps * self._batch_size / seconds,
            "data_wait": self._seconds_waited / self._steps,
        }
