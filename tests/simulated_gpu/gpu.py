"""Runs Python on a simulated GPU, and reports what it did there.

`runtime/` takes the place of the CUDA runtime, `device/` computes each op on the CPU by a GPU's rules, and `startup/`
hands both to every process of the run.
"""

import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from detkit.cli.process import tuned_environment
from tests.simulated_gpu.building import runtime_library

STARTUP = Path(__file__).resolve().with_name("startup")
ROOT = STARTUP.parents[2]
MIB = 2**20


@dataclass(frozen=True)
class Finished:
    """What a process did. Its children count too, except in `graphs` and `replays`."""

    status: int
    stdout: str
    stderr: str
    faults: list[str]  # races, work beside a capture, and foreach calls that take a launch for each tensor
    contexts: set[int]  # the GPUs on which there was one
    graphs: int
    replays: int
    kernel_launches: int  # of detkit's own kernels, also within a replay
    peak_mib: int  # the most that one process held on one GPU, with its context

    @classmethod
    def of(cls, process, log, stdout="", stderr=""):
        """Read the `log` that an ended process and its children have written."""
        everyones = defaultdict(list)
        own = defaultdict(list)
        for line in log.read_text("utf-8").splitlines():
            pid, kind, value = line.split(" ", 2)
            everyones[kind].append(value)
            if int(pid) == process.pid:
                own[kind].append(value)

        return cls(
            status=process.returncode,
            stdout=stdout,
            stderr=stderr,
            faults=list(dict.fromkeys(everyones["fault"])),
            contexts=set(map(int, everyones["context"])),
            graphs=len(own["graph"]),
            replays=len(own["replay"]),
            kernel_launches=len(everyones["launch"]),
            peak_mib=math.ceil(max(map(int, everyones["peak"]), default=0) / MIB),
        )

    def problems(self):
        return ([f"exit status {self.status}"] if self.status else []) + self.faults


@dataclass(frozen=True)
class SimulatedGpu:
    """A machine's GPUs. The processes of one run share their memory, and each run starts with all of it free."""

    home: Path  # for the libraries that it builds, which later runs reuse
    sm: int | tuple[int, ...] = 75  # a tuple gives each GPU its own
    mib: int | tuple[int, ...] = 15360
    gpus: int = 1
    name: str | None = None
    context_mib: int = 0  # what each process's context takes of a GPU
    spills: bool = False  # as with Windows' driver: no allocation fails, and the free memory stops at 0
    dry: bool = False  # only shapes and memory

    def run(self, *python_arguments, check=True, timeout=600, env=None):
        """Run Python to its end. With `check`, a fault or a status other than 0 is an AssertionError.

        A run has an empty DETKIT_CACHE, unless `env` names one.
        """
        (finished,) = self._run_together([env or {}], python_arguments, check, timeout)
        return finished

    def run_ranks(self, count, *python_arguments, check=True, timeout=600, env=None):
        """As `run`, in `count` processes that have torchrun's variables and meet over loopback."""
        shared = {
            "WORLD_SIZE": count,
            "LOCAL_WORLD_SIZE": count,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": _free_port(),
            "GLOO_SOCKET_IFNAME": "lo",
            **(env or {}),
        }
        ranks = [shared | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(count)]
        return self._run_together(ranks, python_arguments, check, timeout)

    def environment(self, folder, log):
        """The variables for a process that writes to `log`. All processes of a run get the same `folder`."""
        ledger = folder / "ledger"
        ledger.touch()
        log.touch()
        home = self.home.resolve()
        settings = {
            "HOME": home,
            "LEDGER": ledger,
            "LOG": log,
            "GPUS": self.gpus,
            "SM": self._for_each_gpu(self.sm),
            "MIB": self._for_each_gpu(self.mib),
            "NAME": self.name or "",
            "CONTEXT_MIB": self.context_mib,
            "SPILLS": "yes" if self.spills else "",
            "DRY": "yes" if self.dry else "",
        }
        # Each op's result passes through malloc. Tuned from the start, the command line need not restart either.
        variables = {"OMP_NUM_THREADS": "1"} | tuned_environment()
        variables.pop("PYTHONDONTWRITEBYTECODE", None)  # or every process would compile torch's Python again
        variables["PYTHONFAULTHANDLER"] = "1"  # a use of freed device memory is a segmentation fault
        variables["LD_PRELOAD"] = str(runtime_library(home))
        variables["PYTHONPATH"] = _import_path(variables)
        return variables | {f"SIMULATED_GPU_{name}": str(value) for name, value in settings.items()}

    def _for_each_gpu(self, value):
        values = value if isinstance(value, tuple) else (value,) * self.gpus
        assert len(values) == self.gpus, f"{value} is not one value for each of {self.gpus} GPUs"
        return ",".join(map(str, values))

    def _run_together(self, own_variables, python_arguments, check, timeout):
        command = [sys.executable, *map(str, python_arguments)]
        with tempfile.TemporaryDirectory(prefix="simulated-gpu-") as name:
            folder = Path(name)
            logs = [folder / f"{number}.log" for number in range(len(own_variables))]
            with ExitStack() as running:
                processes = []
                for log, own in zip(logs, own_variables, strict=True):
                    variables = self.environment(folder, log) | {"DETKIT_CACHE": str(folder / "cache")}
                    variables |= {name: str(value) for name, value in own.items()}
                    if "PYTHONPATH" in own:
                        variables["PYTHONPATH"] = _import_path(variables)
                    processes.append(running.enter_context(_started(command, variables, log)))
                has_ended = _wait_for(processes, timeout)
            results = [_collect(process, log) for process, log in zip(processes, logs, strict=True)]

        stderr = "\n".join(result.stderr for result in results)
        problems = [problem for result in results for problem in result.problems()]
        if not has_ended:
            raise AssertionError(f"it did not end within {timeout} s\n{stderr}")
        if check and problems:
            last_output = "\n".join(result.stdout[-3000:] for result in results)  # where pytest tells what failed
            raise AssertionError("\n".join([*problems, "stdout:", last_output, "stderr:", stderr]))
        return results


def _import_path(variables):
    folders = [STARTUP, variables.get("PYTHONPATH"), ROOT]
    return os.pathsep.join(str(folder) for folder in folders if folder)


def _free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


@contextmanager
def _started(command, variables, log):
    """A process that writes its output beside its log. Neither it nor its children outlive the block."""
    with log.with_suffix(".out").open("wb") as stdout, log.with_suffix(".err").open("wb") as stderr:
        process = subprocess.Popen(
            command, env=variables, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, process_group=0
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _wait_for(processes, timeout):
    """Whether all of them end in time."""
    deadline = time.monotonic() + timeout
    try:
        for process in processes:
            process.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        return False
    return True


def _collect(process, log):
    stdout, stderr = (log.with_suffix(suffix).read_text("utf-8", "replace") for suffix in (".out", ".err"))
    return Finished.of(process, log, stdout, stderr)
