"""Loads each step's micro-batches, and smaller ones once the memory has run out."""

import logging
from collections.abc import Generator, Iterator
from contextlib import closing

import torch

from detkit.data.loading.batches import TrainingBatches
from detkit.data.loading.loader import load
from detkit.distributed.world import World
from detkit.engine.micro_batching import MicroBatching
from detkit.engine.schedule import Progress
from detkit.engine.train_step import LABELLED, Streams, TrainStep

log = logging.getLogger(__name__)
LOADER_STEPS = 100_000  # a loader needs a list of its steps, so a run with no fixed end takes one after another


class StepLoader(Iterator[list[Streams]]):
    """Gives this rank's micro-batches on its device, for each step from `progress` to `last_step`.

    It makes the streams that the step's objective reads, which is the labelled one alone.
    """

    def __init__(
        self,
        batches: TrainingBatches,
        progress: Progress,
        last_step: int,
        device: torch.device,
        workers: int | None,
        world: World,
    ) -> None:
        self.batches = batches
        self._configured_parts = batches.parts
        self._progress = progress
        self._last_step = last_step
        self._device = device
        self._workers = workers
        self._world = world
        self._leaner_ways: list[MicroBatching] = []
        self._steps = self._load_steps()

    def __next__(self) -> list[Streams]:
        return next(self._steps)

    def split(self, ways: list[MicroBatching]) -> None:
        """Split the steps in the first of these `ways`, and keep the others for `make_room`."""
        way, *self._leaner_ways = ways
        self.batches = self.batches.in_parts(self._world.size * way.accumulate)
        if self.batches.parts > self._configured_parts:
            self._progress.micro_batches = self.batches.parts
        self._restart()

    def make_room(self, train_step: TrainStep) -> bool:
        """Prepare to repeat a step with less memory. Call it on every rank. False if there is no way left."""
        (had_graphs,) = self._world.all_reduce_max(train_step.release_graphs())
        if had_graphs:
            self._restart()
            return True
        if not self._leaner_ways:
            return False

        way = self._leaner_ways[0]
        log.info("the memory ran out in step %d; going on with %s", self._progress.step + 1, way.describe())
        if way.gradient_checkpointing and not train_step.settings.config.gradient_checkpointing:
            train_step.model.enable_gradient_checkpointing()
        self.split(self._leaner_ways)
        return True

    def close(self) -> None:
        """Stop the loader's workers."""
        self._steps.close()

    def _restart(self) -> None:
        self._steps.close()
        self._steps = self._load_steps()

    def _load_steps(self) -> Generator[list[Streams], None, None]:
        world = self._world
        for first in range(self._progress.step, self._last_step, LOADER_STEPS):
            steps = range(first, min(first + LOADER_STEPS, self._last_step))
            positions = self.batches.positions(steps, world.rank, world.size)  # [steps, micro-batches]

            loader = load(self.batches, positions.ravel(), self._device, self._workers, world.local_size)
            with closing(loader):
                for step_positions in positions:
                    yield [{LABELLED: next(loader)} for _ in step_positions]
