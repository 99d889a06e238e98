"""Times a training step of detkit against torchvision's: same weights, same real batches, taking turns.

    python -m scripts.benchmark_step --config mask_rcnn_r18_small --data DATASET [KEY=VALUE ...]

Each side has its own process, so that its peak memory is its own. A step is the copy to the device, forward,
backward and the update; making the batch is not timed. The rate is 0, so the weights stay the same.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch

from detkit.cli.allocator import keep_freed_memory
from detkit.config.load import gather
from detkit.config.schema import Config
from detkit.data.batches import TrainingBatches
from detkit.data.padding import training_padding
from detkit.data.preparation import TrainingData, check_training_data
from detkit.engine.device import choose_device, choose_dtype, describe_device
from detkit.engine.stepper import Stepper
from detkit.structures.batch import Batch
from detkit.weights.build import initial_model, with_weights
from detkit.weights.file import Checkpoint
from scripts import peer

SIDES = ("detkit", "torchvision")
Step = Callable[[], object]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--config", required=True)
    parser.add_argument("--data", required=True)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--warmup", type=int, default=2)
    parser.add_argument("--same-allocator", action="store_true", help="give torchvision detkit's malloc settings")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_intermixed_args()
    config, weights = with_weights(gather(options.config, options.overrides, options.data))
    with tempfile.TemporaryDirectory() as folder:
        prepare(config, weights, Path(folder), options.warmup + options.steps)
        times, peaks = race(config, Path(folder), options.warmup + options.steps, options.same_allocator)
    report(config, {side: values[options.warmup :] for side, values in times.items()}, peaks)


def prepare(config: Config, weights: Checkpoint | None, folder: Path, steps: int) -> None:
    """Save both models and the batches, so that neither side's memory peaks while it sets up."""
    splits = check_training_data(config)
    config = splits.completed(config)
    model = initial_model(config, splits.classes, weights)
    torch.save(model, folder / "detkit")
    torch.save(peer.twin(model), folder / "torchvision")
    pad = training_padding(config, on_gpu=choose_device(config.device).type == "cuda")
    source, names = TrainingData.of(splits, config).train, [category.name for category in splits.classes]
    batches = TrainingBatches(source, splits.order(config), config, names, pad=pad)
    for step in range(steps):
        torch.save(batches[step], folder / str(step))


def race(config: Config, folder: Path, steps: int, same_allocator: bool) -> tuple[dict[str, Any], dict[str, Any]]:
    context = multiprocessing.get_context("spawn")
    pipes = {}
    for side in SIDES:
        pipes[side], theirs = context.Pipe()
        tuned = same_allocator or side == "detkit"
        context.Process(target=serve, args=(side, config, folder, tuned, theirs), daemon=True).start()
        theirs.close()

    def ask(side: str, step: int | None) -> Any:
        pipes[side].send(step)
        return pipes[side].recv()

    times: dict[str, list[float]] = {side: [] for side in SIDES}
    for step in range(steps):
        for side in SIDES if step % 2 else reversed(SIDES):
            times[side].append(ask(side, step))
    return times, {side: ask(side, None) for side in SIDES}


def serve(side: str, config: Config, folder: Path, tuned_allocator: bool, pipe: Connection) -> None:
    """Answer a step's number with its time, and None with the peak memory and the mask head's mean load."""
    if tuned_allocator:
        keep_freed_memory()
    device = choose_device(config.device)
    model = torch.load(folder / side, weights_only=False).to(device).train()
    loads: list[int] = []
    if config.model.mask_head:
        head = model.mask_head.convs if side == "detkit" else model.roi_heads.mask_head
        head.register_forward_pre_hook(lambda _, inputs: loads.append(len(inputs[0])))
    make_step = (detkit_steps if side == "detkit" else torchvision_steps)(model, config, device)
    while (number := pipe.recv()) is not None:
        step = make_step(torch.load(folder / str(number), weights_only=False))
        start = time.perf_counter()
        step()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        pipe.send(time.perf_counter() - start)
    pipe.send((peak_memory(device), fmean(loads or [0])))


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # Not getrusage, whose figure starts at the parent's.
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def detkit_steps(model: Any, config: Config, device: torch.device) -> Callable[[Batch], Step]:
    stepper = Stepper(model, config.train, choose_dtype(config.train.precision, device))

    def make_step(batch: Batch) -> Step:
        batch = batch.pin_memory() if device.type == "cuda" else batch
        return lambda: stepper([batch.to(device)], rate=0.0)

    return make_step


def torchvision_steps(model: Any, config: Config, device: torch.device) -> Callable[[Batch], Step]:
    """The step of torchvision's reference training script."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    settings, dtype = config.train.optimizer, choose_dtype(config.train.precision, device)
    optimizer = (
        torch.optim.SGD(parameters, 0.0, settings.momentum, weight_decay=settings.weight_decay)
        if settings.type == "sgd"
        else torch.optim.AdamW(parameters, 0.0, weight_decay=settings.weight_decay)
    )

    def step(images: list[torch.Tensor], targets: list[dict[str, torch.Tensor]]) -> None:
        images = [image.to(device) for image in images]
        targets = [{name: value.to(device) for name, value in target.items()} for target in targets]
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            losses = model(images, targets)
        torch.stack(list(losses.values())).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return lambda batch: partial(step, *peer.as_lists(batch))


def report(config: Config, times: dict[str, list[float]], peaks: dict[str, tuple[int, float]]) -> None:
    print(
        f"{len(times['detkit'])} steps of {config.train.batch_size} on {describe_device(choose_device(config.device))}"
    )
    for side in SIDES:
        seconds, (memory, rois) = fmean(times[side]), peaks[side]
        speed = f"{seconds:7.3f} s a step, {config.train.batch_size / seconds:6.2f} img/s"
        print(f"{side:12} {speed}, peak {memory / 2**20:6.0f} MiB, {rois:.0f} mask RoIs a step")
    ratios = [theirs / ours for ours, theirs in zip(*times.values(), strict=True)]
    total = sum(times["torchvision"]) / sum(times["detkit"])
    print(
        f"detkit is {total:.2f}x as fast (by step: {min(ratios):.2f} to {max(ratios):.2f}, median {median(ratios):.2f})"
    )


if __name__ == "__main__":
    main()
