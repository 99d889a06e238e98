"""A CUDA kernel as a Python function, and the struct that several kernels take.

A kernel's only signature is the one in its `.cu` file. Arguments go by name, and are checked against it.
"""

import ctypes
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from detkit.errors import DataError, KernelError
from detkit.ops.cuda import driver
from detkit.ops.cuda.compiler import Program

MAX_BLOCKS = 2**31 - 1
ALIGNMENT = 16  # bytes
NUMBER_TYPES = {"int": ctypes.c_int32, "Index": ctypes.c_int64, "float": ctypes.c_float}
# The tensors that each pointer takes. A Pack's type is the kernel's own.
POINTER_DTYPES = {
    "bool": torch.bool,
    "char": torch.int8,
    "unsigned char": torch.uint8,
    "float": torch.float32,
    "Box": torch.float32,
    "Index": torch.int64,
    "Window": torch.int64,
}

# Both along one side.
MAX_BINS = 2**15
MAX_SAMPLING_RATIO = 64


class Parameter(NamedTuple):
    """One parameter in a kernel's C++ signature."""

    name: str
    type: str
    is_pointer: bool
    is_const: bool


@dataclass(frozen=True)
class Kernel:
    """A `__global__` function of a program. Call it with the number of blocks and its arguments."""

    program: Program
    name: str
    dtype: torch.dtype | None = None  # of a Pack

    @property
    def threads(self) -> int:
        """The number of threads in a block, which the program is compiled for."""
        macros = dict(self.program.macros)
        return int(str(macros["THREADS"]))

    def blocks_for(self, threads: int) -> int:
        """The fewest blocks that hold so many threads."""
        block_size = self.threads
        return (threads + block_size - 1) // block_size

    def __call__(self, blocks: int, **arguments: Any) -> None:
        parameters = signature(self.program, self.name)
        assert arguments.keys() == {parameter.name for parameter in parameters}

        tensors = [value for value in arguments.values() if isinstance(value, Tensor)]
        device, *others = {tensor.device for tensor in tensors}
        if others:
            raise self._error(f"its tensors are on {device} and {others[0]}")
        if blocks > MAX_BLOCKS:
            raise self._error("its input is too large")

        # `values` keeps any copies alive until the launch. torch's allocator then reuses their
        # memory in stream order.
        values = [self._prepare(parameter, arguments[parameter.name]) for parameter in parameters]
        if blocks > 0:
            launch(self, device, blocks, [_as_ctypes(value) for value in values])

    def _prepare(self, parameter: Parameter, value: Any) -> Any:
        if parameter.is_pointer:
            return self._prepare_tensor(parameter, value)
        if parameter.type in NUMBER_TYPES:
            return self._prepare_number(parameter, value)
        assert type(value).__name__ == parameter.type  # a ctypes struct
        return value

    def _prepare_tensor(self, parameter: Parameter, tensor: Tensor) -> Tensor:
        """The tensor if it is dense and aligned, or else such a copy."""
        dtype = POINTER_DTYPES.get(parameter.type, self.dtype)
        if tensor.dtype != dtype:
            raise self._error(f"`{parameter.name}` is {tensor.dtype}, not {dtype}")
        if tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0:
            return tensor
        assert parameter.is_const  # what the kernel wrote to a copy would be lost
        return tensor.clone(memory_format=torch.contiguous_format)

    def _prepare_number(self, parameter: Parameter, value: Any) -> Any:
        """A ctypes value of exactly the parameter's type."""
        number: Any = NUMBER_TYPES[parameter.type](value)
        if parameter.type != "float" and number.value != value:  # ctypes wraps in silence
            raise self._error(f"`{parameter.name}` is too large: {value}")
        return number

    def _error(self, what: str) -> DataError:
        return DataError(what, f"the kernel {self.name}", "correct the call, or set ops=portable")


def launch(kernel: Kernel, device: torch.device, blocks: int, arguments: Sequence[Any]) -> None:
    """Queue a kernel on the tensors' device, on this thread's current stream there."""
    if not is_nvidia(device):
        raise KernelError(f"{device} is not an NVIDIA GPU", fix="set ops=auto")
    stream = torch.cuda.current_stream(device).cuda_stream
    driver.launch(kernel.program, kernel.name, device.index, stream, blocks, kernel.threads, arguments)


def is_nvidia(device: torch.device) -> bool:
    """Whether a device is an NVIDIA GPU. With ROCm, AMD's GPUs are called "cuda" too."""
    return device.type == "cuda" and torch.version.hip is None


@cache
def signature(program: Program, name: str) -> list[Parameter]:
    """The parameters of a kernel, read from its source."""
    pattern = rf"__launch_bounds__\(THREADS[^)]*\) {name}\((.*?)\)"
    (declarations,) = re.findall(pattern, program.source, re.DOTALL)
    return [_parse_parameter(declaration) for declaration in declarations.split(",")]


def expect_shapes(op: str, **shapes: tuple[Tensor, Sequence[int]]) -> None:
    """Raise a DataError unless each `name=(tensor, shape)` has that shape.

    The kernels take sizes from some tensors and apply them to others, so all must agree.
    """
    for name, (tensor, shape) in shapes.items():
        if tensor.shape != tuple(shape):
            what = f"`{name}` has shape {list(tensor.shape)}, not {list(shape)}"
            raise DataError(what, op, "correct the call")


def _parse_parameter(declaration: str) -> Parameter:
    """Parse a declaration such as `const Pack* __restrict__ pixels`."""
    without_qualifiers = re.sub(r"\bconst\b|__\w+__|\*", " ", declaration)
    *type_words, name = without_qualifiers.split()
    is_pointer = "*" in declaration
    is_const = "const" in declaration.split()
    return Parameter(name, " ".join(type_words), is_pointer, is_const)


def _as_ctypes(value: Any) -> Any:
    return ctypes.c_void_p(value.data_ptr()) if isinstance(value, Tensor) else value


class Grid(ctypes.Structure):
    """The struct of the same name in bilinear.cuh."""

    _fields_ = (
        ("height", ctypes.c_int32),
        ("width", ctypes.c_int32),
        ("sampling_ratio", ctypes.c_int32),
        ("aligned", ctypes.c_int32),
    )


def checked_grid(grid: Sequence[int]) -> Grid:
    """The struct for (height, width, sampling ratio, aligned), if the kernels can take them."""
    height, width, sampling_ratio, aligned = grid
    sides_fit = 0 < height <= MAX_BINS and 0 < width <= MAX_BINS
    if not sides_fit or not 0 <= sampling_ratio <= MAX_SAMPLING_RATIO:
        what = f"the output is {height} x {width}, with {sampling_ratio} samples"
        fix = f"keep each side from 1 to {MAX_BINS}, and the sampling ratio at most {MAX_SAMPLING_RATIO}"
        raise DataError(what, "RoIAlign", fix)
    return Grid(height, width, sampling_ratio, bool(aligned))
