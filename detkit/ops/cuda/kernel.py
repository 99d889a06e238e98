"""A kernel as a Python function. Its one signature is the one in its `.cu` file, and arguments go by name."""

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
NUMBERS = {"int": ctypes.c_int32, "Index": ctypes.c_int64, "float": ctypes.c_float}
# The tensors that each pointer takes. A Pack's type is the kernel's own.
POINTERS = {
    "bool": torch.bool,
    "char": torch.int8,
    "unsigned char": torch.uint8,
    "float": torch.float32,
    "Box": torch.float32,
    "Index": torch.int64,
    "Window": torch.int64,
}
ALIGNMENT = 16


class Parameter(NamedTuple):
    name: str
    type: str
    is_pointer: bool
    is_input: bool


@dataclass(frozen=True)
class Kernel:
    program: Program
    name: str
    dtype: torch.dtype | None = None  # of a Pack

    @property
    def threads(self) -> int:
        return int(str(dict(self.program.macros)["THREADS"]))

    def blocks_for(self, threads: int) -> int:
        return -(-threads // self.threads)

    def __call__(self, blocks: int, **arguments: Any) -> None:
        parameters = signature(self.program, self.name)
        assert arguments.keys() == {parameter.name for parameter in parameters}
        device, *others = {value.device for value in arguments.values() if isinstance(value, Tensor)}
        if others or blocks > MAX_BLOCKS:
            raise self._refuse(f"its tensors are on {device} and {others[0]}" if others else "its input is too large")
        # Copies stay alive until the launch; torch's allocator then reuses their memory in stream order.
        values = [self._prepare(parameter, arguments[parameter.name]) for parameter in parameters]
        if blocks > 0:
            launch(
                self, device, blocks, [ctypes.c_void_p(v.data_ptr()) if isinstance(v, Tensor) else v for v in values]
            )

    def _prepare(self, parameter: Parameter, value: Any) -> Any:
        """A dense, aligned tensor, or a ctypes value of exactly the parameter's type."""
        if parameter.is_pointer:
            if value.dtype != (wanted := POINTERS.get(parameter.type, self.dtype)):
                raise self._refuse(f"`{parameter.name}` is {value.dtype}, not {wanted}")
            if value.is_contiguous() and value.data_ptr() % ALIGNMENT == 0:
                return value
            assert parameter.is_input
            return value.clone(memory_format=torch.contiguous_format)
        if parameter.type not in NUMBERS:
            assert type(value).__name__ == parameter.type
            return value
        number: Any = NUMBERS[parameter.type](value)
        if parameter.type != "float" and number.value != value:  # ctypes wraps in silence
            raise self._refuse(f"`{parameter.name}` is too large: {value}")
        return number

    def _refuse(self, what: str) -> DataError:
        return DataError(what, f"the kernel {self.name}", "correct the call, or set ops=portable")


def launch(kernel: Kernel, device: torch.device, blocks: int, arguments: Sequence[Any]) -> None:
    """On the tensors' device, and on its current stream in this thread."""
    if not is_nvidia(device):
        raise KernelError(f"{device} is no NVIDIA GPU", fix="set ops=auto")
    stream = torch.cuda.current_stream(device).cuda_stream
    driver.launch(kernel.program, kernel.name, device.index, stream, blocks, kernel.threads, arguments)


def is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and torch.version.hip is None


@cache
def signature(program: Program, name: str) -> list[Parameter]:
    (declaration,) = re.findall(rf"__launch_bounds__\(THREADS[^)]*\) {name}\((.*?)\)", program.source, re.DOTALL)
    parameters = []
    for text in declaration.split(","):
        *type, last = re.sub(r"\bconst\b|__\w+__|\*", " ", text).split()
        parameters.append(Parameter(last, " ".join(type), "*" in text, "const" in text.split()))
    return parameters


def expect_shapes(op: str, **shapes: tuple[Tensor, Sequence[int]]) -> None:
    """The kernels take sizes from some tensors and apply them to others, so all must agree."""
    for name, (tensor, shape) in shapes.items():
        if tensor.shape != tuple(shape):
            raise DataError(f"`{name}` has shape {list(tensor.shape)}, not {list(shape)}", op, "correct the call")
