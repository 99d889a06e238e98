"""Chooses the floating-point type that a model computes in."""

import re
from contextlib import AbstractContextManager

import torch

from detkit.distributed.world import World
from detkit.ops.cpu.onednn import cpu_capabilities

# A device that suits one of these also suits those after it.
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
VOLTA, AMPERE = 7, 8  # their major compute capabilities
# These Turing cards have no tensor cores, and Ultralytics reports NaN losses in float16 on them.
TURING_WITHOUT_TENSOR_CORES = r"GTX 16\d\d|MX[45]50|\bT([456][05]0|[12][02]00)\b"


def device_precision(device: torch.device, bf16_on_cpu: bool = False) -> str:
    """The precision that `auto` means on a device: half precision only where it has hardware for it."""
    if device.type != "cuda":
        return "bf16" if bf16_on_cpu and _cpu_has_bfloat16() else "fp32"
    major, _ = torch.cuda.get_device_capability(device)
    if major >= AMPERE:
        return "bf16"  # which cannot overflow
    if major < VOLTA or re.search(TURING_WITHOUT_TENSOR_CORES, torch.cuda.get_device_name(device)):
        return "fp32"
    return "fp16"


def choose_precision(
    setting: str,
    device: torch.device,
    world: World | None = None,
    earlier: str | None = None,
    bf16_on_cpu: bool = False,
) -> str:
    """Resolve a config's precision. Call it on every rank: `auto` gives one that suits all their devices.

    A resumed run keeps its `earlier` precision, if the devices can compute in it.
    """
    if setting != "auto":
        return setting

    best = device_precision(device, earlier == "bf16" if earlier else bf16_on_cpu)
    names = list(DTYPES)
    (index,) = (world or World()).all_reduce_max(max(names.index(best), names.index(earlier or best)))
    return names[index]


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[object]:
    """`torch.autocast` to `dtype`, which is switched off for float32.

    The block must begin and end inside a CUDA graph's capture, as its cached casts end with it.
    """
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


def _cpu_has_bfloat16() -> bool:
    cpu = cpu_capabilities()
    return bool(cpu.get("avx512_bf16") or cpu.get("amx_bf16"))
