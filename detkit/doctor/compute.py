"""Checks that the device computes what the CPU does.

The checks run at production size, since some faults only show on large tensors.
"""

from collections.abc import Iterator
from functools import partial

import torch

from detkit.doctor.machine import REINSTALL_TORCH
from detkit.doctor.ops import check_ops, check_sampler
from detkit.doctor.step import check_step
from detkit.doctor.verdict import Verdict, attempt
from detkit.engine.device import choose_device, describe_device, unseen_gpu_error
from detkit.engine.torch_builds import install_advice, query_gpu
from detkit.errors import DetkitError
from detkit.fast.precision import device_precision
from detkit.ops.cuda.kernel import is_nvidia
from detkit.ops.selftest.examples import PRODUCTION, Scene


def check_compute(device_name: str, scene: Scene = PRODUCTION) -> Iterator[Verdict]:
    """Check a device such as "auto" or "cuda:1", then each op on it, and then a training step."""
    # Reinstalling from PyPI could replace the one build that runs on this GPU.
    gpu_fix = install_advice(query_gpu())
    device_verdict = attempt("device", partial(_check_device, device_name), gpu_fix)
    yield device_verdict
    if device_verdict.status == "failed":
        return

    device = choose_device(device_name)
    fix = gpu_fix if device.type == "cuda" else REINSTALL_TORCH
    yield from check_ops(device, scene, fix)
    yield attempt("sampler", partial(check_sampler, device, scene), fix)

    step_verdict = attempt("training step", partial(check_step, device, scene), fix)
    yield step_verdict
    if step_verdict.status == "ok":  # a broken device may not even tell its name
        graphs = "after their check, in long jobs" if is_nvidia(device) else "no, they need an NVIDIA GPU"
        yield Verdict("fast paths", "ok", f"precision: {device_precision(device)}; CUDA graphs: {graphs}")


def _check_device(name: str) -> str:
    device = choose_device(name)
    unseen = unseen_gpu_error() if name == "auto" else None
    if unseen:
        raise unseen

    ones = torch.ones(64, 64, device=device)
    if (ones @ ones).sum().item() != 64**3:
        raise DetkitError(f"{describe_device(device)} gets a matrix product wrong")

    if device.type == "cpu":
        return describe_device(device)
    return _describe_gpu(device)


def _describe_gpu(device: torch.device) -> str:
    gpu = torch.cuda.get_device_properties(device)
    memory = f"{gpu.total_memory / 2**30:.0f} GiB"
    runtime = f"CUDA {torch.version.cuda}" if is_nvidia(device) else f"ROCm {torch.version.hip}"
    return f"{describe_device(device)}, sm_{gpu.major}{gpu.minor}, {memory}, {runtime}"
