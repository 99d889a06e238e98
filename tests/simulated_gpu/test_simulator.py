"""The simulated GPU catches the mistakes that it is there for, and lets correct code pass."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

pytestmark = [pytest.mark.simulated_gpu, pytest.mark.slow]

SCENARIOS = Path(__file__).with_name("scenarios.py")


def play(gpu, *scenarios):
    """Run some functions of scenarios.py in one process, as most of the time goes into starting it."""
    finished = gpu.run(SCENARIOS, *scenarios)
    return finished, json.loads(finished.stdout)


def test_a_cpu_tensor_in_a_step_fails_the_run(gpu):
    with pytest.raises(AssertionError, match="exit status 1") as failure:
        gpu.run(SCENARIOS, "step_with_a_cpu_tensor")
    assert "Expected all tensors to be on the same device" in str(failure.value)
    assert "rpn.py" in str(failure.value)


def test_correct_code_gives_the_cpus_results_without_a_fault(gpu):
    scenarios = ["losses_on_both", "portable_nms", "prefetch", "halves_on_two_streams", "replays", "tapes"]
    finished, results = play(gpu, *scenarios)
    on_cpu, on_gpu = results["losses_on_both"]
    assert on_gpu == pytest.approx(on_cpu, rel=1e-3)
    assert results["portable_nms"] == [True, False, True]
    assert results["replays"] == {"after capture": 0, "after replays": 3, "draws as without a graph": True}
    assert results["tapes"] <= 2
    assert (finished.contexts, finished.graphs, finished.replays) == ({0}, 11, 3)
    assert finished.kernel_launches > 0


def test_each_silent_mistake_is_a_fault_that_fails_the_run(gpu):
    scenarios = [
        "prefetch_without_waiting",
        "prefetch_without_record_stream",
        "kernel_on_the_middle_of_a_tensor",
        "work_beside_a_capture",
        "foreach_on_unlike_tensors",
        "fault_in_a_child",
    ]
    with pytest.raises(AssertionError) as failure:
        gpu.run(SCENARIOS, *scenarios)
    faults = str(failure.value).partition("\nstdout:")[0].splitlines()
    assert [fault.partition(", at ")[0] for fault in faults] == [
        "race: amax does not wait for copy_ on another stream",
        "race: copy_ does not wait for amin on another stream",
        "race: batched_nms does not wait for fill_ on another stream",
        "beside a capture: neg runs on another stream, so no replay will repeat it",
        "slow foreach: _foreach_add_ takes one launch for each of 2 tensors",
        "one in a child",
    ]


def test_a_host_read_fails_a_capture_even_if_its_error_is_caught(gpu):
    _, results = play(gpu, "read_in_a_capture")
    read, capture = results["read_in_a_capture"]
    assert "not permitted when stream is capturing" in read
    assert "previous error during capture" in capture


def test_each_gpu_has_its_own_properties_and_a_stray_context_is_reported(gpu):
    three = replace(gpu, gpus=3, sm=(75, 86, 90), mib=(1024, 2048, 4096), name="NVIDIA GeForce GTX 1650")
    finished, results = play(three, "stray_context")
    assert results["stray_context"] == ["NVIDIA GeForce GTX 1650", [8, 6], 2048]
    assert finished.contexts == {0, 2}


def test_memory_runs_out_at_the_stated_size(gpu):
    finished, results = play(replace(gpu, mib=4096, context_mib=96), "memory")
    assert results["memory"] == {
        "free": 4000,
        "all of it fits": True,
        "more fits": False,
        "free beside another program": 3000,
        "free for a child": 3000 - 500 - 96,
        "free after the child": 2500,
    }
    assert finished.peak_mib == 4096


def test_memory_that_spills_does_not_run_out(gpu):
    finished, results = play(replace(gpu, mib=4096, context_mib=96, spills=True), "spill")
    assert results["spill"] == {"free": 0}
    assert finished.peak_mib == 5096


def test_a_dry_run_has_finite_losses_and_the_most_rois(gpu):
    _, results = play(replace(gpu, dry=True), "dry_model")
    assert results["dry_model"] == {"is finite": True, "rois in training": 2 * 96, "rois in detection": 2 * 64}


def test_ranks_meet_and_each_has_its_own_report(gpu):
    ranks = replace(gpu, gpus=2).run_ranks(2, SCENARIOS, "sum_over_ranks")
    assert [json.loads(rank.stdout) for rank in ranks] == [{"sum_over_ranks": 3}] * 2
    assert [rank.contexts for rank in ranks] == [{0}, {1}]


def test_a_run_that_hangs_is_ended(gpu):
    with pytest.raises(AssertionError, match="did not end within"):
        gpu.run("-c", "import time; time.sleep(60)", timeout=0.2)
