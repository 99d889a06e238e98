"""The processes of a run, and the collective operations between them."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

T = TypeVar("T")
LONG_TIMEOUT = timedelta(hours=12)  # while rank 0 checks a dataset or scores an evaluation
SHORT_TIMEOUT = timedelta(minutes=30)  # for the rendezvous, and within a step


@dataclass
class World:
    """This process's place among all those of a run. `join_world` makes one; `World()` is alone.

    For a single process every method is trivial, so the same code runs on a laptop and on a
    cluster. Rank 0 is the main process: it alone checks the data, writes files and logs.
    A method that communicates must be called on every rank.
    """

    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among the processes on this machine
    local_size: int = 1

    phase: str = "set-up"  # what this process is doing, in words, for error messages
    step: int | None = None  # the training step, if that is what it is doing

    object_group: Any = None  # gloo, for Python objects; it waits for hours while rank 0 works
    step_group: Any = None  # gloo, for what the ranks agree on at every step; it times out sooner
    device_group: Any = None  # for tensors on the device, such as gradients; made by `use`

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def begin(self, phase: str) -> None:
        """Note the start of work that is no training step, such as "the evaluation"."""
        self.phase = phase
        self.step = None

    def begin_step(self, step: int) -> None:
        """Note the start of a training step, counted from 1."""
        self.phase = f"step {step}"
        self.step = step

    def use(self, device: torch.device) -> None:
        """Make the process group for tensors on `device`: NCCL for GPUs, or else gloo."""
        if self.size == 1:
            return
        if device.type == "cuda":
            torch.cuda.set_device(device)
        has_nccl = device.type == "cuda" and dist.is_nccl_available()
        backend = "nccl" if has_nccl else "gloo"
        # A new group does not inherit a time-out, and NCCL's own is only 10 minutes.
        self.device_group = dist.new_group(backend=backend, timeout=SHORT_TIMEOUT)

    def from_main(self, make: Callable[[], T]) -> T:
        """Call `make` on rank 0 alone, and return its result on every rank."""
        objects: list[Any] = [make() if self.is_main else None]
        if self.size > 1:
            dist.broadcast_object_list(objects, src=0, group=self.object_group)
        return objects[0]

    def wait_for_all(self) -> None:
        """Return once every rank has come this far, even if that takes hours."""
        if self.size > 1:
            dist.barrier(self.object_group)

    def gather(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and an empty list on the others."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.is_main else []
        dist.gather_object(value, values or None, dst=0, group=self.object_group)
        return values

    def all_reduce_max(self, *numbers: int) -> list[int]:
        """The maximum of each number over all ranks. It does not wait for a GPU."""
        if self.size == 1:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.step_group)
        return tensor.tolist()

    def sum_(self, tensor: Tensor) -> Tensor:
        """Add up a tensor on the device over all ranks, in place, and return it."""
        if self.size > 1:
            self._exchange(dist.all_reduce, tensor)
        return tensor

    def broadcast_(self, tensors: list[Tensor]) -> None:
        """Overwrite tensors on the device with those of rank 0."""
        if self.size == 1:
            return
        for tensor in tensors:
            self._exchange(partial(dist.broadcast, src=0), tensor)

    def _exchange(self, collective: Callable[..., object], tensor: Tensor) -> None:
        if tensor.is_cpu or dist.get_backend(self.device_group) == "nccl":
            collective(tensor, group=self.device_group)
            return
        # gloo would copy it to the CPU too, but in threads that open a context on GPU 0.
        on_cpu = tensor.cpu()
        collective(on_cpu, group=self.device_group)
        tensor.copy_(on_cpu)
