"""Keeps PyTorch within a GPU's memory, and recognises when it has run out."""

import gc
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

T = TypeVar("T")

# cuDNN, cuBLAS and NCCL load their kernels and buffers at first use, outside PyTorch's allocator.
HEADROOM_BYTES = 512 * 2**20
MAX_HEADROOM_SHARE = 1 / 8
# A measurement must fit in this share of the limit. The rest is for fragmentation and for fuller images.
MEASURING_SHARE = 0.9
# Many of these failures are plain RuntimeErrors, which only their text tells apart.
OUT_OF_MEMORY = r"out of memory|can't allocate memory|not enough memory|ALLOC_FAILED|bad_alloc"


@contextmanager
def using_device(device: torch.device, share: float = 1.0) -> Iterator[None]:
    """Make a GPU the current one, and limit PyTorch to `share` of the memory that is free on it.

    Windows' driver never reports a full GPU: it spills into RAM, and all becomes many times slower.
    With a limit, PyTorch's allocator raises the error itself. A limit that is already set, by the
    user or by an outer block, takes the place of the free memory. On a CPU this does nothing.
    """
    if device.type != "cuda":
        yield
        return

    # Streams and pinned memory go through the current GPU, and would open a context on GPU 0.
    with torch.cuda.device(device):
        earlier = torch.cuda.get_per_process_memory_fraction(device)
        fraction = earlier if earlier < 1 else _free_fraction(device)
        torch.cuda.set_per_process_memory_fraction(share * fraction, device)
        try:
            yield
        finally:
            # Another thread's block may have ended meanwhile, and lifted the limit that this one found.
            current = torch.cuda.get_per_process_memory_fraction(device)
            torch.cuda.set_per_process_memory_fraction(max(earlier, current), device)


def describe_memory(device: torch.device) -> str:
    """The memory that may be used inside `using_device`, such as "the 4.5 GiB available on cuda:0"."""
    if device.type != "cuda":
        return "this machine's memory"
    free, total = torch.cuda.mem_get_info(device)
    limit = total * torch.cuda.get_per_process_memory_fraction(device)
    limit = min(limit, free + torch.cuda.memory_reserved(device))  # another program may have grown meanwhile
    return f"the {limit / 2**30:.2g} GiB available on {device}"


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(re.search(OUT_OF_MEMORY, str(error)))


def unless_out_of_memory(work: Callable[[], T]) -> T | None:
    """Return the result of `work`, or None if it ran out of memory. What it held is then free again."""
    try:
        return work()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    release_memory()  # only here, since the error's traceback refers to the tensors
    return None


def release_memory() -> None:
    """Give all GPU memory that nothing uses back to the driver."""
    gc.collect()
    torch.cuda.empty_cache()


def _free_fraction(device: torch.device) -> float:
    free, total = torch.cuda.mem_get_info(device)
    available = free + torch.cuda.memory_reserved(device)
    headroom = min(HEADROOM_BYTES, MAX_HEADROOM_SHARE * available)
    return min(available - headroom, total) / total
