"""The training step as CUDA graphs, their check, and the rules for when a run uses them and `cudnn.benchmark`.

Each bucket has one graph for the forward and the backward pass, and one more does the update. So
micro-batches and processes add up their gradients between the graphs, and no graph holds NCCL.
"""

import logging
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from detkit.config.schema import Config
from detkit.data.loading.batches import TrainingBatches
from detkit.data.loading.collate import training_sizes
from detkit.data.loading.loader import default_workers, load
from detkit.distributed.world import World
from detkit.engine.fast_step.buckets import Buckets, copy_into, shape_of, static_batch
from detkit.engine.schedule import Schedule
from detkit.engine.train_step import LABELLED, StepSettings, Streams, TrainStep
from detkit.fast.check import Results, compare, excerpt, passes_check
from detkit.fast.graph import GraphPool
from detkit.memory import release_memory
from detkit.models.detector import Detector
from detkit.ops.cuda.kernel import is_nvidia
from detkit.structures.batch import Batch

log = logging.getLogger(__name__)
CHECK_LR = 1e-3
LEAST_STEPS = 1000  # a shorter run would not win back the time of the set-up
LEAST_MINUTES = 5  # likewise, where only the time is stated
MOST_BENCHMARKED_SIZES = 4  # timing cuDNN's algorithms takes seconds for each
SURVEYED_IMAGES = 256
LEAST_SURVEYED_BATCHES = 24
# Beyond this, running the mask head on every slot wastes more time than the kernel launches cost.
MOST_STATIC_ROIS = 512


class GraphedStep(TrainStep):
    """A TrainStep that replays a graph for each batch that fits one of the `buckets`."""

    def __init__(self, model: Detector, settings: StepSettings, buckets: Buckets) -> None:
        super().__init__(model, settings, keeps_gradients=True)
        self.graphs: GraphPool | None = GraphPool()  # without them, the same code runs eagerly
        self._capacity = buckets.capacity
        self._static_batches = {shape: static_batch(shape, buckets.capacity, model.device) for shape in buckets.shares}

    def release_graphs(self) -> bool:
        if self.graphs is None:
            return False
        log.info("going on without CUDA graphs: their memory is needed")
        self.graphs = None
        self._static_batches.clear()
        release_memory()
        return True

    def _forward_backward(self, streams: Streams, static: bool) -> dict[str, Tensor]:
        if streams.keys() != {LABELLED}:  # the buckets hold the shapes of that stream alone
            return super()._forward_backward(streams, static)

        batch = streams[LABELLED]
        shape = shape_of(batch)
        if shape not in self._static_batches or not self._capacity.holds(batch.targets):
            return super()._forward_backward(streams, static)

        copy_into(self._static_batches[shape], batch)
        work = partial(super()._forward_backward, {LABELLED: self._static_batches[shape]}, static=True)
        return _copies(self.graphs.run(shape, work) if self.graphs else work())

    def _update(self) -> dict[str, Tensor]:
        work = super()._update
        return _copies(self.graphs.run("update", work) if self.graphs else work())


def check_step_graphs(model: Detector, settings: StepSettings, buckets: Buckets) -> None:
    """Compare each bucket's losses and gradients, and one update, with eager mode's. It changes `model`.

    The eager steps run while all graphs hold their memory, as those on rare shapes will in the run.
    """
    device = torch.device("cuda", torch.cuda.current_device())
    step = GraphedStep(model.to(device).train(), settings, buckets)
    graphs = step.graphs
    for captured, _ in buckets.examples.values():
        for _ in range(2):  # the warm-up and the capture
            step([captured.to(device)], 0.0)
    step.loss_scaler.value.fill_(1)  # float16 may overflow at a run's first steps, which is no fault

    def gradients(batch: Batch, graphs: GraphPool | None) -> Results:
        step.graphs = graphs
        step.clear_gradients()
        results = {"losses": excerpt(*step.accumulate_gradients([batch]).values())}
        for name, part in model.named_children():
            if tensors := [tensor.grad for tensor in part.parameters() if tensor.grad is not None]:
                results[f"gradients of the {name}"] = excerpt(*tensors)
        return results

    # A graph that has kept anything of the captured batch gives wrong results on another.
    for _, other in buckets.examples.values():
        batch = other.to(device)
        compare(partial(gradients, batch, graphs), partial(gradients, batch, None))

    weights = [*step.parameters.values(), *step.eval_model.parameters()]
    state = [*step.parameters.values(), *step.state_dict().values()]
    state += [tensor.grad for tensor in step.parameters.values() if tensor.grad is not None]
    saved = [tensor.detach().to("cpu", copy=True) for tensor in state]

    def update(graphs: GraphPool | None) -> Results:
        step.graphs = graphs
        for tensor, value in zip(state, saved, strict=True):
            tensor.detach().copy_(value)
        before = excerpt(*weights)
        step.update(CHECK_LR)
        return {"updates": excerpt(*weights) - before}

    compare(partial(update, graphs), partial(update, None))


def _copies(metrics: dict[str, Tensor]) -> dict[str, Tensor]:
    """The monitor keeps several steps' metrics, and a replay overwrites a graph's results."""
    return {name: value.clone() for name, value in metrics.items()}


def wants_fast_paths(config: Config, schedule: Schedule, device: torch.device) -> bool:
    """Whether a run is on an NVIDIA GPU, and long enough for `fast_paths`."""
    if not is_nvidia(device) or config.fast_paths == "off":
        return False
    if config.fast_paths == "always":
        return True
    if config.train.max_minutes and not schedule.has_stated_length:
        return config.train.max_minutes >= LEAST_MINUTES
    return schedule.steps >= LEAST_STEPS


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
