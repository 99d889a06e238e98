"""A loader's worker processes: what they run, how they start, and how the death of one is noticed."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from multiprocessing.context import SpawnContext
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FrameType
from typing import Any, Self

import cloudpickle
import cv2
import numpy as np
from loky.backend.process import LokyProcess
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from detkit.data.loading.batches import EvaluationBatches, TrainingBatches
from detkit.errors import DetkitError, RunError
from detkit.structures.batch import Batch

POLL_SECONDS = 0.2
Batches = TrainingBatches | EvaluationBatches
Fetched = Batch | DetkitError


class BatchFetcher(Dataset[Fetched]):
    """Gives the batches at `positions` [N].

    It returns a DetkitError, which the DataLoader would bury in a traceback if it were raised.
    """

    def __init__(self, batches: Batches, positions: np.ndarray) -> None:
        self.batches = batches
        self.positions = positions

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, index: int) -> Fetched:
        try:
            batch = self.batches[int(self.positions[index])]
        except DetkitError as error:
            return error
        if get_worker_info() is None:
            return batch
        # The queue would do this too. But it drops what does not fit, and the trainer waits for ever.
        return batch.apply(Tensor.share_memory_)


class StoredFetcher(Dataset[Fetched]):
    """A BatchFetcher in a file, for workers that are not forked.

    Sent through their pipes, it would be pickled for each worker, and each would have to finish
    importing torch before the next could start.
    """

    def __init__(self, path: Path, length: int) -> None:
        self._path = path
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Fetched:
        if isinstance(self._fetcher, DetkitError):
            return self._fetcher
        try:
            return self._fetcher[index]
        except Exception as error:
            if type(error).__module__ != "__main__":
                raise
            # A class of the user's script cannot be pickled here, so its error would never arrive.
            raise RuntimeError(f"{type(error).__name__}: {error}") from error

    @cached_property
    def _fetcher(self) -> BatchFetcher | DetkitError:
        try:
            with self._path.open("rb") as file:
                return pickle.load(file)
        except Exception as error:  # a user's class can raise anything
            what = f"a loader worker cannot unpickle the dataset: {type(error).__name__}: {error}"
            return RunError(what, "data.workers", "set data.workers=0")


@contextmanager
def stored(fetcher: BatchFetcher) -> Iterator[StoredFetcher]:
    """Keep `fetcher` in a temporary file for the length of the block.

    cloudpickle also takes lambdas, and the classes of a script or a notebook.
    """
    with TemporaryDirectory(prefix="detkit-loader-", ignore_cleanup_errors=True) as folder:
        path = Path(folder) / "batches.pickle"
        with path.open("wb") as file:
            cloudpickle.dump(fetcher, file)
        yield StoredFetcher(path, len(fetcher))


def can_fork() -> bool:
    """Whether processes start by fork, by the user's choice or by Python's default here."""
    default = multiprocessing.get_all_start_methods()[0]
    return (multiprocessing.get_start_method(allow_none=True) or default) == "fork"


class FreshContext(SpawnContext):
    """Starts each worker as a new interpreter that, unlike spawn's, does not run the user's script.

    So the script needs no `__main__` guard. The queues are still spawn's, since only those send
    tensors through shared memory.
    """

    Process = LokyProcess


def start_worker(trainer_pid: int, worker_id: int) -> None:
    """The DataLoader's `worker_init_fn`, once the first argument is bound."""
    cv2.setNumThreads(0)  # the workers already share out the cores
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process, and the trainer handles it
    if sys.platform != "win32":  # there a parent's id outlives it, and torch's own watch must do
        threading.Thread(target=_exit_with, args=(trainer_pid,), daemon=True).start()


def _exit_with(parent: int) -> None:
    """A forked worker holds the run folder's lock, so it must not outlive a killed trainer."""
    while os.getppid() == parent:
        time.sleep(POLL_SECONDS)
    os._exit(0)


class DeferredWorkerDeaths:
    """A context in which a worker's death raises only while a batch is being waited for.

    torch raises it from a handler of SIGCHLD, so at any line: halfway through an update of the
    weights, or through saving them. Enter it after the workers have started, which installs that
    handler. Without one, as on Windows, torch notices a death only while it waits anyway.
    """

    def __init__(self) -> None:
        self._check_workers: Any = None  # torch's handler
        self._is_waiting = False

    def __enter__(self) -> Self:
        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and hasattr(signal, "SIGCHLD") and callable(signal.getsignal(signal.SIGCHLD)):
            self._check_workers = signal.signal(signal.SIGCHLD, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        if self._check_workers:
            with suppress(ValueError):  # an abandoned loader may be collected in another thread
                signal.signal(signal.SIGCHLD, self._check_workers)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Raise torch's RuntimeError if a worker has died, or as soon as one does."""
        try:
            self._is_waiting = True
            if self._check_workers:
                self._check_workers(signal.SIGCHLD, None)
            yield
        finally:
            self._is_waiting = False

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if self._is_waiting:
            self._check_workers(number, frame)
