"""The rules for when a training run uses `cudnn.benchmark` and CUDA graphs."""

import logging
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import nn

from detkit.config.schema import Config
from detkit.data.loading.batches import TrainingBatches
from detkit.data.loading.loader import default_workers, load
from detkit.data.loading.padding import training_sizes
from detkit.distributed.world import World
from detkit.engine.fast_step.buckets import Buckets
from detkit.engine.fast_step.step import check_step_graphs
from detkit.engine.optim.schedule import Schedule
from detkit.engine.train_step import StepSettings
from detkit.fast.check import passes_check
from detkit.models.detector import Detector
from detkit.ops.cuda.kernel import is_nvidia

log = logging.getLogger(__name__)

LEAST_STEPS = 1000  # a shorter run would not win back the time of the set-up
LEAST_MINUTES = 5  # likewise, where only the time is stated
MOST_BENCHMARKED_SIZES = 4  # timing cuDNN's algorithms takes seconds for each
SURVEYED_IMAGES = 256
LEAST_SURVEYED_BATCHES = 24
# Beyond this, running the mask head on every slot wastes more time than the kernel launches cost.
MOST_STATIC_ROIS = 512


def wants_fast_paths(config: Config, schedule: Schedule, device: torch.device) -> bool:
    """Whether a run is on an NVIDIA GPU, and long enough for `fast_paths`."""
    if not is_nvidia(device) or config.fast_paths == "off":
        return False
    if config.fast_paths == "always":
        return True
    if config.train.max_minutes and not schedule.has_stated_length:
        return config.train.max_minutes >= LEAST_MINUTES
    return schedule.most_steps >= LEAST_STEPS


def has_few_sizes(config: Config, image_sizes: np.ndarray) -> bool:
    """Whether `cudnn.benchmark` pays for training on images of these heights and widths, [N, 2]."""
    return len(training_sizes(config, image_sizes)) <= MOST_BENCHMARKED_SIZES


def checked_buckets(
    model: Detector, config: Config, settings: StepSettings, batches: TrainingBatches, device: torch.device
) -> Buckets | None:
    """The buckets to replay graphs for, or None if the step must run eagerly. `model` is on the CPU."""
    if obstacle := _obstacle_to_graphs(model, config, settings, batches.images_each):
        log.info("no CUDA graphs, because of %s", obstacle)
        return None

    buckets = _survey(batches, config, device, settings.world)
    if not buckets.shares:
        log.info("no CUDA graphs, because no batch shape comes twice")
        return None

    check = partial(check_step_graphs, model, replace(settings, world=World()), buckets)
    purpose = f"{sum(buckets.shares.values()):.0%} of the batches (shapes: {len(buckets.shares)})"
    return buckets if passes_check(check, device, purpose) else None


def _obstacle_to_graphs(model: Detector, config: Config, settings: StepSettings, images: int) -> str | None:
    head_layers = [layer for head in model.heads for layer in head.modules()]
    static_rois = images * config.model.box_head.most_positives if model.object_heads else 0
    obstacles = {
        # A graph would no longer run their Python, which may do anything later on.
        "the model's custom parts": config.model.has_own_features or config.model.has_own_heads,
        "train.compile": settings.config.compile,
        # It saves the generator's state and puts it back, which a graph would not repeat.
        "gradient checkpointing": settings.config.gradient_checkpointing,
        "train.sync_bn": settings.syncs_norms,  # it waits for the other ranks inside the forward pass
        "ops=portable": config.ops == "portable",  # its NMS reads from the device
        # It would learn the statistics of the unused slots.
        "BatchNorm in a head": any(isinstance(layer, nn.BatchNorm2d) for layer in head_layers),
        f"the size of a micro-batch, {images} images": static_rois > MOST_STATIC_ROIS,
    }
    return next((name for name, is_present in obstacles.items() if is_present), None)


def _survey(batches: TrainingBatches, config: Config, device: torch.device, world: World) -> Buckets:
    """Find the common shapes among the run's first batches, so that every rank and every resume finds the same."""
    positions = np.arange(max(SURVEYED_IMAGES // batches.images_each, LEAST_SURVEYED_BATCHES))
    workers = config.data.workers
    if workers is None:
        workers = default_workers(device, world.local_size, len(positions))
    with closing(load(batches, positions, torch.device("cpu"), workers, world.local_size)) as loaded:
        return Buckets.survey(loaded)
