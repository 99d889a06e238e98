"""The preloaded runtime and the run's settings, as Python sees them. It can be imported only on a simulated GPU."""

import ctypes
import os
import traceback
from functools import cache
from pathlib import Path

HOME = Path(os.environ["SIMULATED_GPU_HOME"])
IS_DRY = bool(os.environ["SIMULATED_GPU_DRY"])
SIMULATOR = Path(__file__).parent

# Unlike CDLL, it keeps the GIL, which for calls this short is quicker.
library = ctypes.PyDLL(None)


def _function(name, argument_count):
    function = getattr(library, f"sim_{name}")
    function.argtypes = [ctypes.c_long] * argument_count
    function.restype = ctypes.c_long
    return function


tick = _function("tick", 1)
is_after = _function("is_after", 3)
synchronize = _function("synchronize", 1)
capture_of = _function("capture_of", 1)
thread_is_capturing = _function("thread_is_capturing", 0)
graph_exists = _function("graph_exists", 1)


def take_memory(mib, gpu=0):
    """Let another program take so much of a GPU, for the rest of the run. A negative amount gives it back."""
    _function("take_memory", 2)(gpu, mib)


def log(kind, value):
    library.sim_log(kind.encode(), value.encode())


def report_fault(what):
    """Note something that a real GPU would let pass without an error."""
    _log_fault_once(f"{what}, at {_caller()}")


@cache
def _log_fault_once(fault):
    log("fault", fault)


def _caller():
    """The innermost line that is neither the simulator's nor a library's."""
    for frame, line in traceback.walk_stack(None):
        path = Path(frame.f_code.co_filename)
        if path.parent != SIMULATOR and "site-packages" not in path.parts:
            return f"{'/'.join(path.parts[-3:])}:{line}"
    return "a thread of torch's"
