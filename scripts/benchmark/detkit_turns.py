"""What detkit does in its turns. These functions run in a worker: see `workers.Side`."""

import os
import signal
from contextlib import ExitStack
from pathlib import Path

import cv2
import torch

from detkit.config.schema import Config
from detkit.data.loading.batches import TrainingBatches
from detkit.engine.device import choose_device
from detkit.engine.fast_step.buckets import Buckets
from detkit.engine.fast_step.step import GraphedStep
from detkit.engine.train_step import StepSettings, TrainStep
from detkit.inference.backend import TorchBackend
from detkit.inference.predictor import Predictor, assemble
from detkit.inference.runner import RunnerSettings
from detkit.ops.cpu.openmp import sharing_the_cores
from scripts.benchmark.workers import Turns, Work

UNTIL_EXIT = ExitStack()  # keeps a context open for the rest of the worker's life


def steps(folder: Path, config: Config, settings: StepSettings, buckets: Buckets | None = None) -> Turns:
    """Each turn copies its batch to the device, and takes one training step: as graphs, if there are `buckets`."""
    device = choose_device(config.device)
    model = torch.load(folder / "detkit", device, weights_only=False).train()
    train_step = GraphedStep(model, settings, buckets) if buckets else TrainStep(model, settings)

    def prepare(turn: int) -> Work:
        batch = torch.load(folder / f"batch{turn}", weights_only=False)
        if device.type == "cuda":
            batch = batch.pin_memory()
        return lambda: train_step([batch.to(device)], 0.0)

    return prepare


def steps_beside(
    folder: Path, config: Config, settings: StepSettings, rival_pid: int | None, shares_cores: bool
) -> Turns:
    """The turns of `steps`, during which the stopped process `rival_pid` runs, if there is one."""
    if shares_cores:
        UNTIL_EXIT.enter_context(sharing_the_cores(torch.device("cpu")))
    prepare_step = steps(folder, config, settings)
    if rival_pid is None:
        return prepare_step

    def prepare(turn: int) -> Work:
        step = prepare_step(turn)

        def step_beside_the_rival() -> None:
            os.kill(rival_pid, signal.SIGCONT)
            step()
            os.kill(rival_pid, signal.SIGSTOP)

        return step_beside_the_rival

    return prepare


def predictions(folder: Path, config: Config, settings: RunnerSettings) -> Turns:
    """Each turn goes from an image's pixels on the host to its boxes and pasted masks there."""
    model = torch.load(folder / "detkit", choose_device(config.device), weights_only=False).eval()
    predictor = Predictor(assemble(TorchBackend(model, settings)), model.config.box_head.score_threshold)
    image = torch.load(folder / "image").permute(1, 2, 0).contiguous().numpy()

    def predict() -> object:
        masks = predictor(image).masks or ()
        return list(masks)  # a mask is pasted only when it is read

    return lambda turn: predict


def epochs(batches: TrainingBatches) -> Turns:
    """Each turn makes the batches of one epoch."""
    cv2.setNumThreads(0)  # as in a loader's worker

    def load_epoch() -> None:
        for step in range(batches.sampler.epoch_steps):
            batches[step]

    return lambda turn: load_epoch
