"""Makes batches in worker processes and brings them to the device."""

import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import cv2
import torch
from torch.utils.data import DataLoader, Dataset

from detkit.data.batches import EvaluationBatches, TrainingBatches
from detkit.data.prefetch import copied_ahead
from detkit.errors import DetkitError
from detkit.structures.batch import Batch

log = logging.getLogger(__name__)
Batches = TrainingBatches | EvaluationBatches
SHARED_MEMORY = Path("/dev/shm")
PREFETCH = 2


def load(batches: Batches, device: torch.device, workers: int | None) -> Iterator[Batch]:
    """The batches in order, on `device`. With `workers` None, as many as suit the machine."""
    workers = min(_default_workers(device) if workers is None else workers, len(batches))
    loader = DataLoader(
        _ErrorsAsValues(batches),
        batch_size=None,
        num_workers=workers and _fit_shared_memory(workers, batches[0]),
        pin_memory=device.type == "cuda",
        worker_init_fn=_single_threaded,
        generator=torch.Generator(),  # or it would draw from the global one
    )
    if device.type != "cuda":
        return _raising_errors(iter(loader))
    with torch.cuda.device(device):  # the pinning thread takes the current GPU, and would otherwise start up the first
        return copied_ahead(_raising_errors(iter(loader)), device)


def _raising_errors(batches: Iterator[Batch | DetkitError]) -> Iterator[Batch]:
    for batch in batches:
        if isinstance(batch, DetkitError):
            raise batch
        yield batch


class _ErrorsAsValues(Dataset[Batch | DetkitError]):
    """The DataLoader would bury a worker's error in a traceback."""

    def __init__(self, batches: Batches) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return len(self.batches)

    def __getitem__(self, index: int) -> Batch | DetkitError:
        try:
            return self.batches[index]
        except DetkitError as error:
            return error


def _default_workers(device: torch.device) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # On a CPU the model needs the cores more than the loader does.
    return min(12, cores - 1) if device.type == "cuda" else min(2, cores // 8)


def _fit_shared_memory(workers: int, example: Batch) -> int:
    """Batches travel through shared memory, and a worker that runs out of it dies with a bus error."""
    if not SHARED_MEMORY.is_dir():
        return workers
    free = shutil.disk_usage(SHARED_MEMORY).free
    # Twice the example, since other batches have more padding or larger masks.
    per_worker = (PREFETCH + 1) * 2 * (example.images.nbytes + example.targets.masks.pixels.nbytes)
    if (fitting := free // per_worker) < workers:
        log.warning(
            "%s has %d MiB free, enough for %d of %d loader workers; in Docker, add --shm-size=8g or --ipc=host",
            *(SHARED_MEMORY, free >> 20, fitting, workers),
        )
    return min(workers, fitting)


def _single_threaded(worker: int) -> None:
    cv2.setNumThreads(0)
