"""The training step as CUDA graphs, and their check.

Each bucket has one graph for the forward and the backward pass, and one more does the update. So
micro-batches and processes add up their gradients between the graphs, and no graph holds NCCL.
"""

import logging
from functools import partial

import torch
from torch import Tensor

from detkit.engine.fast_step.buckets import Buckets, copy_into, shape_of, static_batch
from detkit.engine.train_step import StepSettings, TrainStep
from detkit.fast.check import Results, compare, excerpt
from detkit.fast.graph import GraphPool
from detkit.memory import release_memory
from detkit.models.detector import Detector
from detkit.structures.batch import Batch

log = logging.getLogger(__name__)
CHECK_LR = 1e-3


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

    def _forward_backward(self, batch: Batch, static: bool) -> dict[str, Tensor]:
        shape = shape_of(batch)
        if shape not in self._static_batches or not self._capacity.holds(batch.targets):
            return super()._forward_backward(batch, static)

        copy_into(self._static_batches[shape], batch)
        work = partial(super()._forward_backward, self._static_batches[shape], static=True)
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
