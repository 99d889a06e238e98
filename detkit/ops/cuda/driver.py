"""Loads and launches compiled kernels through the CUDA driver, in the context that PyTorch uses."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from detkit.errors import KernelError
from detkit.ops.cuda.compiler import INSTALL, Program, binary

COMPUTE_CAPABILITY = ("MAJOR", "MINOR")


def launch(
    program: Program, name: str, device: int, stream: int, blocks: int, threads: int, arguments: Sequence[Any]
) -> None:
    """Queue a kernel on a stream of the GPU with the index `device`. `arguments` are ctypes values."""
    function, addresses = _function(program, name, device), addresses_of(arguments)
    with _current(device):
        _driver("LaunchKernel", function, blocks, 1, 1, threads, 1, 1, 0, stream, ctypes.addressof(addresses), 0)


def addresses_of(arguments: Sequence[Any]) -> ctypes.Array[ctypes.c_void_p]:
    return (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))


@cache
def _function(program: Program, name: str, device: int) -> object:
    with _current(device):
        return _driver("ModuleGetFunction", _module(program, device), name.encode())


@cache
def _module(program: Program, device: int) -> object:
    attributes = _bindings().CUdevice_attribute
    keys = (getattr(attributes, f"CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_{part}") for part in COMPUTE_CAPABILITY)
    major, minor = (_driver("DeviceGetAttribute", key, _driver("DeviceGet", device)) for key in keys)
    return _driver("ModuleLoadData", binary(program, 10 * major + minor))


@contextmanager
def _current(device: int) -> Iterator[None]:
    """The calling thread may be on another GPU, or, like autograd's, have no context yet. It is left as it was."""
    _driver("CtxPushCurrent", _primary_context(device))
    try:
        yield
    finally:
        _driver("CtxPopCurrent")


@cache
def _primary_context(device: int) -> object:
    _driver("Init", 0)
    return _driver("DevicePrimaryCtxRetain", _driver("DeviceGet", device))


def _driver(name: str, *arguments: object) -> Any:
    status, *results = getattr(_bindings(), f"cu{name}")(*arguments)
    if status.name != "CUDA_SUCCESS":
        raise KernelError(f"cu{name} failed with {status.name}", fix="run detkit doctor; the driver may be too old")
    return results[0] if results else None


@cache
def _bindings() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise KernelError(f"the CUDA bindings cannot be loaded: {error}", fix=INSTALL) from None
    return driver
