"""Makes batches in worker processes and brings them to the device."""

import logging
import os
import re
import shutil
import traceback
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, nullcontext
from functools import partial

import loky
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from detkit.data.loading.workers import (
    Batches,
    BatchFetcher,
    DeferredWorkerDeaths,
    Fetched,
    FreshContext,
    can_fork,
    start_worker,
    stored,
)
from detkit.errors import DetkitError, RunError
from detkit.files import SHARED_MEMORY
from detkit.structures.batch import Batch

log = logging.getLogger(__name__)
PREFETCH = 2  # the batches that each worker makes ahead: the DataLoader's default
BATCHES_PER_FRESH_WORKER = 50  # fewer take less time to make than the worker takes to start

# torch raises plain RuntimeErrors, which only their text tells apart.
WORKER_DIED = r"DataLoader worker \(pid|Pin memory thread exited"
NO_SHARED_MEMORY = r"shared (memory|file mapping)"
WORKER_FIX = "lower data.workers, or in Docker add --shm-size=8g"


def load(
    batches: Batches,
    positions: np.ndarray,
    device: torch.device,
    workers: int | None,
    neighbours: int = 1,
) -> Generator[Batch, None, None]:
    """Yield the batches at `positions` [N], in that order, on `device`.

    With `workers` None, it starts as many worker processes as suit the machine. `neighbours` is the
    number of ranks that share this machine's cores and memory, this one included.

    A worker's death is a RunError, raised when a batch is asked for. The workers stop with the
    generator.
    """
    if workers is None:
        workers = default_workers(device, neighbours, len(positions))
    workers = min(workers, len(positions))
    if workers:
        workers = _fit_shared_memory(workers, batches[int(positions[0])], neighbours)

    on_gpu = device.type == "cuda"
    with ExitStack() as stack:
        loader = _data_loader(BatchFetcher(batches, positions), workers, on_gpu, stack)
        loaded = stack.enter_context(closing(_batches_of(loader, device)))
        yield from copied_ahead(loaded, device) if on_gpu else loaded


def default_workers(device: torch.device, neighbours: int, batches: int) -> int:
    """How many workers suit one of the `neighbours` ranks that share this machine, for so many batches."""
    cores = max(1, loky.cpu_count() // neighbours)  # loky knows a container's quota
    # On a CPU the model needs the cores more than the loader does.
    workers = min(12, cores - 1) if device.type == "cuda" else min(2, cores // 8)
    if can_fork():
        return workers
    # A worker that is not forked imports torch for itself, which takes seconds and 300 MiB.
    return min(workers, max(1, cores // 4), batches // BATCHES_PER_FRESH_WORKER)


def _fit_shared_memory(workers: int, example: Batch, neighbours: int) -> int:
    """Lower the number of workers to what the shared memory can hold.

    Batches travel through it, and a worker that runs out of it dies with a bus error.
    """
    if not SHARED_MEMORY.is_dir():
        return workers

    # Twice the example, since other batches have more padding or larger masks.
    batch_bytes = 2 * (example.images.nbytes + example.targets.masks.pixels.nbytes)
    worker_bytes = (PREFETCH + 1) * batch_bytes
    free_bytes = shutil.disk_usage(SHARED_MEMORY).free
    fitting = free_bytes // (worker_bytes * neighbours)
    if fitting >= workers:
        return workers

    log.warning(
        "%s has %d MiB free, enough for %d of %d loader workers; in Docker, add --shm-size=8g or --ipc=host",
        SHARED_MEMORY,
        free_bytes >> 20,
        fitting,
        workers,
    )
    return fitting


def _data_loader(fetcher: BatchFetcher, workers: int, pin_memory: bool, stack: ExitStack) -> DataLoader[Fetched]:
    """A DataLoader that can be used until `stack` is closed."""
    dataset: Dataset[Fetched] = fetcher
    context = None
    if workers and not can_fork():
        try:
            dataset = stack.enter_context(stored(fetcher))
            context = FreshContext()
        except Exception as error:  # a full disk, or a user's Dataset that holds an open file
            log.warning("loading without workers, since the dataset cannot be pickled for them: %s", error)
            workers = 0

    return DataLoader(
        dataset,
        batch_size=None,
        num_workers=workers,
        pin_memory=pin_memory,
        worker_init_fn=partial(start_worker, os.getpid()),
        multiprocessing_context=context,
        generator=torch.Generator(),  # or it would draw from the global one
    )


def _batches_of(loader: DataLoader[Fetched], device: torch.device) -> Generator[Batch, None, None]:
    """Start the workers, yield their batches, and stop them."""
    # The thread that pins memory takes the current GPU, and would otherwise start up GPU 0.
    with torch.cuda.device(device) if loader.pin_memory else nullcontext():
        results = iter(loader)

    if not loader.num_workers:
        yield from map(_batch_or_raise, results)
        return

    with DeferredWorkerDeaths() as deaths:
        try:
            for _ in range(len(loader)):
                with deaths.waiting():
                    fetched = next(results)
                yield _batch_or_raise(fetched)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they refer to `results`
            if explanation := _explain(error):
                raise explanation from None
            raise
        finally:
            del results  # torch stops the workers once nothing refers to it


def _explain(error: BaseException) -> RunError | None:
    """The cause and the fix, if torch's error says that the workers have failed."""
    if not isinstance(error, RuntimeError):
        return None

    last_line = str(error).strip().rpartition("\n")[2]  # a worker's error starts with its traceback
    if re.search(WORKER_DIED, last_line):
        what = "a DataLoader worker has died, most likely for lack of memory"
    elif re.search(NO_SHARED_MEMORY, last_line):
        what = "the loader's workers have run out of shared memory"
    else:
        return None
    return RunError(f"{what}: {last_line}", "data.workers", WORKER_FIX)


def _batch_or_raise(fetched: Fetched) -> Batch:
    if isinstance(fetched, DetkitError):
        raise fetched
    return fetched


def copied_ahead(batches: Iterable[Batch], device: torch.device) -> Iterator[Batch]:
    """Yield `batches` on `device`, each after the next one's copy has been queued.

    They are in pinned memory, so their copies run on a side stream without holding up the host.
    """
    side_stream = torch.cuda.Stream(device)
    previous: tuple[Batch, torch.cuda.Event] | None = None
    for batch in batches:
        with torch.cuda.stream(side_stream):
            upcoming = (batch.to(device), side_stream.record_event())
        if previous is not None:
            yield _hand_over(*previous, device)
        previous = upcoming

    if previous is not None:
        yield _hand_over(*previous, device)


def _hand_over(batch: Batch, has_arrived: torch.cuda.Event, device: torch.device) -> Batch:
    """Make a batch whose copy may still be under way safe to use on the current stream."""
    stream = torch.cuda.current_stream(device)
    stream.wait_event(has_arrived)

    def keep_until_used(tensor: Tensor) -> Tensor:
        # Otherwise the side stream could reuse its memory as soon as Python lets go of it.
        tensor.record_stream(stream)
        return tensor

    return batch.apply(keep_until_used)
