"""Decodes, resizes and pastes in threads, while the GPU works on another batch."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from detkit.models.detector import DetectorLike

In = TypeVar("In")
Out = TypeVar("Out")
THREADS = {"cuda": 8}  # a CPU has no core to spare


def helper_threads(model: DetectorLike) -> int:
    """How many threads should prepare and finish images while `model` detects. It may be 0."""
    if model.config.input.tiles:
        return 0  # large images would wait in memory
    return THREADS.get(model.device.type, 0)


def map_ahead(work: Callable[[In], Out], items: Iterable[In], threads: int) -> Iterator[Out]:
    """Like `map(work, items)`, in `threads` threads that each run at most one item ahead.

    The results keep their order. With 0 threads, the caller's own does the work.
    """
    if not threads:
        yield from map(work, items)
        return

    with ThreadPoolExecutor(threads) as pool:
        running: deque[Future[Out]] = deque()
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) > threads:
                yield running.popleft().result()
        for future in running:
            yield future.result()
