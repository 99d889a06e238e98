"""The shim catches planted faults, and under it the kernels are clean."""

import ctypes
import os
import subprocess
import sys
from collections import namedtuple

import pytest
import torch

from detkit.ops.cuda.kernel import Kernel
from tests.helpers import ROOT


class Planted(namedtuple("Planted", "body threads")):
    """A Program whose one kernel has this body."""

    file = "planted.cu"
    macros = property(lambda self: (("THREADS", self.threads),))
    definitions = property(lambda self: [f"-DTHREADS={self.threads}"])

    @property
    def source(self):
        head = 'extern "C" __global__ void __launch_bounds__(THREADS) planted(float* out, int count)'
        return (
            f'#include "boxes.cuh"\n{head} {{ __shared__ float row[THREADS]; const int t = threadIdx.x; {self.body} }}'
        )


def run_planted(body, threads=32):
    out = torch.zeros(32)
    Kernel(Planted(body, threads), "planted")(1, out=out, count=32)
    return out.tolist()


def test_a_missing_barrier_or_unset_shared_memory_shows(host):
    neighbour = "row[t] = t; %s out[t] = row[(t + 31) %% 32];"
    assert run_planted(neighbour % "__syncthreads();") == [31, *range(31)]
    assert run_planted(neighbour % "")[1:] != list(range(31))
    assert run_planted("out[t] = row[t];") != [0] * 32


def test_bad_launches_and_barriers_are_refused(host):
    with pytest.raises(RuntimeError, match="do not meet"):
        run_planted("if (t < 5) return; __syncthreads();")
    with pytest.raises(RuntimeError, match="number of threads"):
        run_planted("", threads=2048)
    kernel, cpu = Kernel(Planted("", 32), "planted"), torch.device("cpu")
    with pytest.raises(RuntimeError, match="wrong size"):
        host.launch(kernel, cpu, 1, [ctypes.c_void_p(), ctypes.c_int64()])
    with pytest.raises(RuntimeError, match="number of blocks"):
        host.launch(kernel, cpu, 2**31, [ctypes.c_void_p(), ctypes.c_int32()])


@pytest.mark.slow
@pytest.mark.exhaustive
def test_address_sanitizer_catches_planted_faults_and_finds_none_in_the_kernels(libraries):
    """All in one process, since importing torch under the sanitizer is slow."""
    # It must be loaded first, and needs the C++ library for torch's exceptions.
    preload = [subprocess.getoutput(f"g++ -print-file-name={name}") for name in ("libasan.so", "libstdc++.so")]
    options = "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0"
    environment = os.environ | {"LD_PRELOAD": " ".join(preload), "ASAN_OPTIONS": options}
    files = [f"tests/ops/cuda/{name}.py" for name in ("planted_faults", "test_bad_input", "test_parity")]
    pytest_options = ["-qs", "-p", "no:cacheprovider", "-m", "not gpu", "-k", "not registered"]
    command = [sys.executable, "-m", "pytest", *pytest_options, *files]
    result = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr
