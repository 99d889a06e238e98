"""Compiles the kernels with NVRTC, which PyTorch's CUDA wheels bring, and keeps the results on disk."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from detkit.errors import KernelError
from detkit.files import atomic_write, cache_folder

FOLDER = Path(__file__).parent
# Without fused multiply-adds, an IoU is the same number wherever it is worked out, on the CPU too.
OPTIONS = ("--std=c++17", "--fmad=false", "--ptxas-options=--verbose")
INSTALL = "install the bindings for torch's CUDA version (torch.version.cuda), like pip install 'cuda-bindings==13.*'"


class Program(NamedTuple):
    """A source file with its macros."""

    file: str
    macros: tuple[tuple[str, object], ...]

    @property
    def source(self) -> str:
        return (FOLDER / self.file).read_text()

    @property
    def definitions(self) -> list[str]:
        return [f"-D{name}={value}" for name, value in self.macros]


def binary(program: Program, arch: int) -> bytes:
    """The program for a GPU such as 90 (sm_90), from the cache if it is there and whole.

    Ranks that start together may all compile it, which is as quick as waiting; the write is atomic.
    """
    inputs = (program.source, _headers(), program.definitions, OPTIONS, arch, nvrtc_version())
    path = cache_folder() / "kernels" / f"{program.file}-sm_{arch}-{_digest(repr(inputs).encode()).hex()[:16]}"
    with suppress(OSError):
        stored = path.read_bytes()
        if _digest(stored[32:]) == stored[:32]:
            return stored[32:]
    code, _ = compile_program(program, arch)
    with suppress(OSError), atomic_write(path) as temporary:  # a read-only cache only costs time
        temporary.write_bytes(_digest(code) + code)
    return code


def compile_program(program: Program, arch: int) -> tuple[bytes, str]:
    """The machine code and the compiler's log. A GPU that NVRTC does not know gets PTX, for its driver to finish."""
    known = max((other for other in _nvrtc("GetSupportedArchs") if other <= arch), default=arch)
    kind, target = ("CUBIN", f"sm_{arch}") if known == arch else ("PTX", f"compute_{known}")
    options = [option.encode() for option in (*OPTIONS, *program.definitions, f"--gpu-architecture={target}")]
    names, headers = zip(*_headers(), strict=True)
    handle = _nvrtc("CreateProgram", program.source.encode(), program.file.encode(), len(names), headers, names)
    try:
        try:
            _nvrtc("CompileProgram", handle, len(options), options)
        except KernelError:
            what = f"it does not compile for {target}: {_log(handle)}"
            raise KernelError(what, program.file, "install a PyTorch whose CUDA version knows this GPU") from None
        return _output(handle, kind), _log(handle)
    finally:
        _nvrtc("DestroyProgram", handle)


def nvrtc_version() -> str:
    return ".".join(map(str, _nvrtc("Version")))


def _nvrtc(name: str, *arguments: object) -> Any:
    try:
        from cuda.bindings import nvrtc

        status, *results = getattr(nvrtc, f"nvrtc{name}")(*arguments)
    except (ImportError, RuntimeError, OSError) as error:
        raise KernelError(f"NVRTC cannot be loaded: {str(error).splitlines()[0]}", fix=INSTALL) from None
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise KernelError(f"nvrtc{name} failed with {status.name}", fix=INSTALL)
    return results[0] if len(results) == 1 else results


def _output(handle: object, kind: str) -> bytes:
    buffer = bytearray(_nvrtc(f"Get{kind}Size", handle))
    _nvrtc(f"Get{kind}", handle, buffer)
    return bytes(buffer)


def _log(handle: object) -> str:
    return _output(handle, "ProgramLog").decode(errors="replace").strip("\0\n ")


def _headers() -> list[tuple[bytes, bytes]]:
    return [(path.name.encode(), path.read_bytes()) for path in sorted(FOLDER.glob("*.cuh"))]


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()
