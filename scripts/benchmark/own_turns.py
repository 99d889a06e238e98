"""What detkit does in its turns."""

from collections.abc import Callable
from pathlib import Path

import cv2
import torch

from detkit.config.schema import Config
from detkit.data.batches import TrainingBatches
from detkit.engine.device import choose_device, choose_dtype
from detkit.engine.stepper import Stepper
from scripts.benchmark.workers import Work


def steps(folder: Path, config: Config) -> Callable[[int], Work]:
    device = choose_device(config.device)
    model = torch.load(folder / "detkit", device, weights_only=False).train()
    stepper = Stepper(model, config.train, choose_dtype(config.train.precision, device))

    def work(turn: int) -> Work:
        batch = torch.load(folder / f"batch{turn}", weights_only=False)
        batch = batch.pin_memory() if device.type == "cuda" else batch
        return lambda: stepper([batch.to(device)], rate=0.0)

    return work


def epochs(batches: TrainingBatches) -> Callable[[int], Work]:
    cv2.setNumThreads(0)  # as in a loader's worker
    return lambda _: lambda: all(batches[step] for step in range(batches.order.epoch_steps))
