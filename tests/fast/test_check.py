"""Whatever goes wrong in the check of the graphs, this process only goes on without them."""

import logging
import os
import signal
import time
from functools import partial

import pytest
import torch

from detkit.fast import check
from detkit.fast.check import GraphMismatch, compare, passes_check
from detkit.fast.graph import cudnn_benchmark

CPU = torch.device("cpu")
VALUES = torch.linspace(1, 2, 1000)


def results(error=0.0, noise=0.0):
    generator = torch.Generator().manual_seed(int(error > 0))
    return lambda: {"gradients": VALUES * (1 + error + noise * torch.randn(1000, generator=generator))}


@pytest.mark.parametrize(("error", "noise"), [(0, 0), (1e-6, 0), (1e-6, 0.01)])
def test_a_graph_may_differ_as_much_as_two_eager_runs_do(error, noise):
    assert compare(results(error, noise), results(0, noise)) is None


@pytest.mark.parametrize(("error", "noise"), [(0.001, 0), (0.1, 0.01), (float("nan"), 0)])
def test_a_graph_that_differs_more_is_refused(error, noise):
    with pytest.raises(GraphMismatch, match="the gradients differed"):
        compare(results(error, noise), results(0, noise))


def test_results_that_are_not_finite_prove_nothing():
    with pytest.raises(GraphMismatch, match="not finite even in eager mode"):
        compare(results(float("inf")), results(float("inf")))


def misbehave(how):
    if how == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    if how == "hang":
        time.sleep(600)
    if how == "error":
        raise RuntimeError("CUDA error: operation failed due to a previous error during capture\nmore")
    if how == "memory":
        raise torch.OutOfMemoryError("CUDA out of memory")
    if how == "mismatch":
        compare(results(0.5), results())


FAULTS = {
    "crash": "their check crashed with exit status -11",
    "hang": "their check did not end within 1 s",
    "error": "their check failed with RuntimeError: CUDA error",
    "memory": "the GPU has too little memory for them",
    "mismatch": "the gradients differed from eager mode's by 50.00%",
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_other_process_is_named_in_one_line(fault, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "detkit")
    if fault == "hang":
        monkeypatch.setattr(check, "TIMEOUT", 1)
    assert not passes_check(partial(misbehave, fault), CPU, "a test")
    line = caplog.messages[-1]
    assert line.startswith(f"going on without CUDA graphs: {FAULTS[fault]}") and "\n" not in line


def test_a_check_that_cannot_be_pickled_has_not_passed(caplog):
    caplog.set_level(logging.INFO, "detkit")
    assert not passes_check(lambda: None, CPU, "a test") and "could not be run" in caplog.text


def test_cudnn_benchmark_ends_with_its_block_and_yields_to_determinism(monkeypatch):
    with pytest.raises(ZeroDivisionError), cudnn_benchmark(True):
        assert torch.backends.cudnn.benchmark
        raise ZeroDivisionError
    assert not torch.backends.cudnn.benchmark

    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    with cudnn_benchmark(True):
        assert not torch.backends.cudnn.benchmark
