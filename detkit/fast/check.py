"""Checks CUDA graphs against the same code without graphs, before they are used.

The check has a process of its own, since a failed capture can leave the CUDA context unusable.
"""

import faulthandler
import logging
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from detkit.memory import MEASURING_SHARE, is_out_of_memory, release_memory, using_device

log = logging.getLogger(__name__)
Results = dict[str, Tensor]  # each float32 [N] on the CPU, by a name for messages

TIMEOUT = 600  # seconds
TOLERANCE = 1e-4  # of a result's norm
# cuDNN may add in another order in each run. A graph may differ by this many times what two eager runs do.
NOISE_FACTOR = 4
EXCERPT_SIZE = 2048  # about this many values of a large tensor are compared


class GraphMismatch(Exception):
    """A graph has given other results than eager mode."""


def passes_check(check: Callable[[], None], device: torch.device, purpose: str) -> bool:
    """Whether `check`, which is pickled, returns in another process. If not, log why."""
    log.info("checking the CUDA graphs for %s", purpose)
    release_memory()  # the other process needs it
    try:
        fault = _fault_in_another_process(check, device)
    except subprocess.TimeoutExpired:
        fault = f"their check did not end within {TIMEOUT} s"
    except Exception as error:  # a full disk, or a hook that cannot be pickled
        fault = f"their check could not be run: {error}"

    if fault:
        log.info("going on without CUDA graphs: %s", fault)
    else:
        log.info("using CUDA graphs for %s", purpose)
    return not fault


def compare(with_graphs: Callable[[], Results], eagerly: Callable[[], Results]) -> None:
    """Raise a GraphMismatch if the two differ by more than cuDNN's own noise."""
    found, expected, repeated = with_graphs(), eagerly(), eagerly()
    for name, values in expected.items():
        if not values.isfinite().all():
            raise GraphMismatch(f"the {name} were not finite even in eager mode")
        error = (found[name] - values).norm()
        noise = (repeated[name] - values).norm()
        if not error <= TOLERANCE * values.norm() + NOISE_FACTOR * noise:  # also for NaN
            raise GraphMismatch(f"the {name} differed from eager mode's by {error / values.norm():.2%}")


def excerpt(*tensors: Tensor) -> Tensor:
    """Copy evenly spaced values of each tensor into one, float32 [N] on the CPU."""
    # The step is odd, since an even one would keep to the same few channels.
    parts = [tensor.detach().flatten()[:: (tensor.numel() // EXCERPT_SIZE) | 1].float() for tensor in tensors]
    return torch.cat(parts).cpu()


def _fault_in_another_process(check: Callable[[], None], device: torch.device) -> str:
    with tempfile.TemporaryDirectory(prefix="detkit-check-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        torch.save((check, device), folder / "check")
        # Not multiprocessing, which would run the user's script again.
        command = [sys.executable, "-P", "-c", f"from {__name__} import child_main; child_main()", name]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        child = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT)
        if (folder / "fault").is_file():  # also if a spoilt device then crashed the exit
            return torch.load(folder / "fault")
    last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
    return f"their check crashed with exit status {child.returncode}: {last_line[:200]}"


def child_main() -> None:
    """The other process: run the check, and save what was wrong, or an empty text."""
    folder = Path(sys.argv[1])
    faulthandler.dump_traceback_later(TIMEOUT + 10, exit=True)  # if no parent is left to end a hang
    fault = ""
    try:
        check, device = torch.load(folder / "check", weights_only=False)
        with using_device(device, MEASURING_SHARE):
            check()
    except GraphMismatch as mismatch:
        fault = str(mismatch)
    except Exception as error:  # a device's libraries can raise anything
        first_line = str(error).strip().partition("\n")[0]
        fault = f"their check failed with {type(error).__name__}: {first_line[:200]}"
        if is_out_of_memory(error):
            fault = "the GPU has too little memory for them"
    torch.save(fault, folder / "fault")
