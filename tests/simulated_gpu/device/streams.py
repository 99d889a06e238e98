"""What becomes of the work that a stream is given: it is done at once or, in a capture, taped for the replays."""

import ctypes
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch

from tests.simulated_gpu.device import runtime
from tests.simulated_gpu.device.races import History

# For `torch.cuda.set_sync_debug_mode`.
SYNC_IS_AN_ERROR = 2
SYNC_MESSAGE = "called a synchronizing CUDA operation"


class Work(NamedTuple):
    name: str
    reads: list  # spans of addresses
    writes: list
    replay: Callable  # it must hold no GPU tensor, as a real graph does not keep its memory from being freed


history = History()
tapes = {}  # for each graph, its work
# A capture computes nothing on a real GPU. Here it must, to learn the results' shapes, and is then undone.
overwritten = defaultdict(dict)  # for each running capture, what each span held before


def current_stream(device):
    """The runtime's id of this thread's stream on a GPU."""
    return torch._C._cuda_getCurrentRawStream(device.index) or device.index


def before_writing(stream, spans):
    """Call it before any work changes the GPU's memory."""
    if capture := runtime.capture_of(stream):
        saved = overwritten[capture]
        for start, end in spans:
            if (start, end) not in saved:
                saved[start, end] = ctypes.string_at(start, end - start)


def submit(stream, work):
    """Give a stream some work, which the caller has just done."""
    if capture := runtime.capture_of(stream):
        tapes.setdefault(capture, []).append(work)
        return
    if runtime.thread_is_capturing():
        runtime.report_fault(f"beside a capture: {work.name} runs on another stream, so no replay will repeat it")
    history.note(work.name, stream, work.reads, work.writes)


def wait_for(stream, name):
    """Let the host wait for a stream, as an op does that returns a value."""
    debug_mode = torch.cuda.get_sync_debug_mode()
    if debug_mode == SYNC_IS_AN_ERROR:
        raise RuntimeError(SYNC_MESSAGE)
    if debug_mode:
        warnings.warn(SYNC_MESSAGE, stacklevel=1)
    if runtime.synchronize(stream):
        runtime.library.cudaGetLastError()
        raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({name})")


@ctypes.CFUNCTYPE(None, ctypes.c_long)
def on_capture_end(capture):
    for (start, _), content in reversed(overwritten.pop(capture, {}).items()):
        ctypes.memmove(start, content, len(content))

    # Not when a graph is destroyed, which may be after Python has shut down.
    for graph in [graph for graph in tapes if not runtime.graph_exists(graph)]:
        del tapes[graph]


@ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_long, ctypes.c_long)
def on_replay(graph, stream):
    """Returns whether it has worked, as no exception can pass through the runtime."""
    try:
        with torch.inference_mode():  # in which any tensor may be written to
            for work in tapes.get(graph, []):
                history.note(work.name, stream, work.reads, work.writes)
                work.replay()
    except BaseException:
        traceback.print_exc()
        return False
    return True
