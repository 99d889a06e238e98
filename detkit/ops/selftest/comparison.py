"""Compares two implementations of an op on the same arguments."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from detkit.errors import KernelError
from detkit.ops.selftest.examples import SMALL, Arguments, Cases, moved
from detkit.structures.pyramid import Pyramid

Implementation = Callable[..., Any]
CPU = torch.device("cpu")


def check_kernel(
    kernel: Implementation, portable: Implementation, cases: Cases, device: torch.device, dtype: torch.dtype
) -> KernelError | None:
    """Check a kernel on `device` against the portable implementation on the CPU, on small cases.

    Returns what is wrong with it, or None. Only running out of memory raises.
    """

    def compare() -> None:
        for arguments in cases(SMALL, dtype):
            found = results(kernel, arguments, device)
            expected = results(portable, arguments, CPU)
            if difference := disagreement(found, expected):
                what = f"it disagrees with the portable implementation ({difference})"
                raise KernelError(what, fix="run detkit doctor")

    # A new thread is outside the caller's autocast, no_grad, inference mode and default device.
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(compare).exception()

    if error is None or isinstance(error, KernelError):
        return error
    if isinstance(error, torch.OutOfMemoryError):
        raise error  # it says nothing about the kernel
    return KernelError(f"{type(error).__name__}: {error}", fix="run detkit doctor")


def results(implementation: Implementation, arguments: Arguments, device: torch.device) -> list[Tensor]:
    """Run an op on `device`. Returns its outputs on the CPU, and for RoIAlign its gradient too."""
    arguments = moved(arguments, device)
    output = implementation(*arguments)
    outputs = list(output) if isinstance(output, tuple) else [output]

    if isinstance(arguments[0], Pyramid):
        generator = torch.Generator().manual_seed(4)
        grad_output = torch.randn(output.shape, generator=generator).to(output)
        outputs += torch.autograd.grad(output, arguments[0].pixels, grad_output)
    return [tensor.detach().cpu() for tensor in outputs]


def disagreement(found: list[Tensor], expected: list[Tensor]) -> str | None:
    """Say how two lists of `results` differ by more than rounding, or return None if they agree."""
    for ours, theirs in zip(found, expected, strict=True):
        tolerance = 0.0
        if ours.is_floating_point():
            tolerance = max(1e-3, 2 * torch.finfo(ours.dtype).eps)

        is_close = torch.isclose(ours, theirs, rtol=tolerance, atol=tolerance)
        wrong = int((~is_close).sum())
        if wrong:
            return f"{wrong} of {ours.numel()} values differ"
    return None
