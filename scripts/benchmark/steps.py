"""The races between single training steps, and between the loaders that make their batches."""

import signal
import subprocess
import sys
from statistics import median

import numpy as np
import torch

from detkit.data.loading.batches import TrainingBatches
from detkit.data.loading.collate import training_padding
from detkit.data.loading.dataset import Dataset
from detkit.engine.fast_step.buckets import Buckets
from detkit.engine.train_step import StepSettings
from detkit.models.detector import Detector
from detkit.ops.cpu.onednn import fast_products
from detkit.structures.batch import Batch
from scripts.benchmark.floor import matmul_flops_per_second
from scripts.benchmark.setting import Setting
from scripts.benchmark.table import print_table
from scripts.benchmark.workers import Side, race
from scripts.peers.twins import as_lists


def race_steps(setting: Setting) -> None:
    """Time training steps, without the making of their batches.

    The learning rate is 0, so all sides keep the same weights.
    """
    options = setting.options
    model = setting.model()
    save_turns(setting, model)

    sides = {"detkit": detkit_steps(setting)}
    for peer in setting.peers:
        sides[peer] = peer_steps(setting, model, peer)
    with fast_products(setting.device):
        best_speed = matmul_flops_per_second(setting.device, setting.dtype)
    results = race(sides, options.warmup, options.steps, counts_flops=True)

    for result in results.values():
        result.note = f"floor {result.flops / best_speed:.2f} s for {result.flops / 1e9:.0f} GFLOP"
    batch_size = setting.config.train.batch_size
    images_per_second = batch_size / median(results["detkit"].seconds)
    speeds = f"{images_per_second:.2f} img/s; matrices multiply at {best_speed / 1e9:.0f} GFLOP/s"
    print_table(f"step: {options.steps} of {batch_size} images ({speeds})", results)


def race_beside_a_busy_process(setting: Setting) -> None:
    """Time detkit's step alone and beside a process that keeps one core busy.

    On the `spinning` sides, idle threads wait as they do in plain PyTorch.
    """
    options = setting.options
    save_turns(setting, setting.model())
    settings = StepSettings(setting.config.train, setting.precision)

    def side(rival_pid: int | None, shares_cores: bool) -> Side:
        arguments = (setting.folder, setting.config, settings, rival_pid, shares_cores)
        return Side("detkit", "steps_beside", arguments, setting.environment("detkit"))

    rival = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    rival.send_signal(signal.SIGSTOP)
    sides = {
        "spinning, alone": side(None, shares_cores=False),
        "detkit, alone": side(None, shares_cores=True),
        "spinning, beside it": side(rival.pid, shares_cores=False),
        "detkit, beside it": side(rival.pid, shares_cores=True),
    }
    try:
        results = race(sides, options.warmup, options.steps)
    finally:
        rival.kill()

    for result in results.values():
        ratios = np.divide(results["spinning, alone"].seconds, result.seconds)
        result.note = f"{np.median(ratios):.1%} of the speed"
    print_table(f"busy: {options.steps} steps, alone and beside one busy process", results)


def race_loading(setting: Setting) -> None:
    """Time the making of batches, in one thread. A turn is one epoch."""
    config = setting.config
    batches = _training_batches(setting)
    steps = batches.sampler.epoch_steps

    def side(library: str, *arguments: object) -> Side:
        environment = setting.environment(library) | {"OMP_NUM_THREADS": "1"}
        return Side(library, "epochs", arguments, environment)

    sides = {
        "detkit": side("detkit", batches),
        "torchvision": side("torchvision", setting.recipe(), steps),
    }
    results = race(sides, warmup=1, turns=setting.options.rounds)

    images = steps * config.train.batch_size
    for result in results.values():
        result.note = f"{images / median(result.seconds):.0f} img/s"
    print_table(f"loading: {images} images at {config.model.input.short_side} px", results)


def save_turns(setting: Setting, model: Detector) -> list[Batch]:
    """Save the model, and each turn's batch for detkit and for the peers. Returns the batches."""
    source = _training_batches(setting)
    turns = setting.options.warmup + setting.options.steps
    batches = [source[turn] for turn in range(turns)]

    torch.save(model, setting.folder / "detkit")
    for turn, batch in enumerate(batches):
        torch.save(batch, setting.folder / f"batch{turn}")
        torch.save(as_lists(batch), setting.folder / f"lists{turn}")
    return batches


def detkit_steps(setting: Setting, cudnn_benchmark: bool = False, buckets: Buckets | None = None) -> Side:
    """The side on which detkit trains on what `save_turns` has saved."""
    settings = StepSettings(setting.config.train, setting.precision, cudnn_benchmark=cudnn_benchmark)
    arguments = (setting.folder, setting.config, settings, buckets)
    return Side("detkit", "steps", arguments, setting.environment("detkit"))


def peer_steps(setting: Setting, model: Detector, peer: str) -> Side:
    """The side on which a peer trains its twin of `model` on what `save_turns` has saved."""
    setting.save_twin(model, peer)
    return Side(peer, "steps", (setting.folder, setting.recipe()), setting.environment(peer))


def _training_batches(setting: Setting) -> TrainingBatches:
    config = setting.config
    splits = setting.splits
    dataset = Dataset(splits.train, splits.classes, config.model.input)
    class_names = [category.name for category in splits.classes]
    pad = training_padding(config, on_gpu=setting.device.type == "cuda")
    return TrainingBatches(dataset, splits.sampler(config), config, class_names, pad=pad)
