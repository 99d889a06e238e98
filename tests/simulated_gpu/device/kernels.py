"""detkit's own CUDA kernels: compiled by NVRTC for the simulated GPU, and run on the host through the tests' shim."""

import ctypes
import itertools
import threading
from functools import cache, partial

import torch
from torch import Tensor

from detkit.ops.cuda import compiler, driver, kernel
from tests.ops.cuda import host
from tests.simulated_gpu.building import built_once, shared_library
from tests.simulated_gpu.device import dry, runtime, streams
from tests.simulated_gpu.device.tensors import on_host, spans_of

# For speed, and without the sanitizers, under which the kernels' own tests run them.
# The shim's threads switch stacks, which goes wrong if a caller counts on its callee leaving some registers alone.
FLAGS = ["-O2", "-fno-ipa-ra", "-march=native", "-ffp-contract=off", "-fno-strict-aliasing", f"-I{compiler.FOLDER}"]
# As calls into the C library, these two would take most of the kernels' time. They too drop a NaN.
INLINE_MIN_AND_MAX = """
inline float inline_fminf(float a, float b) { return a < b || b != b ? a : b; }
inline float inline_fmaxf(float a, float b) { return a > b || b != b ? a : b; }
#define fminf inline_fminf
#define fmaxf inline_fmaxf
"""

shim_lock = threading.Lock()  # the shim keeps a launch in global variables
seeds = itertools.count()  # of the order in which blocks and threads run


class Pointer(ctypes.c_void_p):
    """A kernel's argument that still knows how far its tensor reaches."""

    def __init__(self, tensor):
        super().__init__(tensor.data_ptr())
        self.spans = spans_of([tensor])
        self.view = on_host(tensor)


def install(_kernel):
    kernel._as_ctypes = lambda value: Pointer(value) if isinstance(value, Tensor) else value
    driver.launch = launch


def launch(program, name, gpu, stream, blocks, threads, arguments):
    stream = stream or gpu
    pairs = list(zip(kernel.signature(program, name), arguments, strict=True))
    inputs = [pointer for parameter, pointer in pairs if parameter.is_pointer and parameter.is_const]
    outputs = [pointer for parameter, pointer in pairs if parameter.is_pointer and not parameter.is_const]

    if runtime.IS_DRY:
        compute = partial(_pretend, outputs)
        streams.before_writing(stream, _spans(pointer for pointer in outputs if dry.has_values(pointer.view)))
    else:
        _require_that_it_compiles(program, gpu)
        compute = partial(_run_on_the_host, program, name, blocks, threads, arguments)
        streams.before_writing(stream, _spans(outputs))

    def replay():
        runtime.log("launch", name)
        compute()

    if runtime.capture_of(stream):
        compute()
    else:
        replay()
    streams.submit(stream, streams.Work(name, _spans(inputs), _spans(outputs), replay))


def _spans(pointers):
    return [span for pointer in pointers for span in pointer.spans]


def _pretend(outputs):
    for pointer in outputs:
        dry.make_up_values(pointer.view)


def _run_on_the_host(program, name, blocks, threads, arguments):
    run = getattr(_host_library(program), f"run_{name}")
    run.restype = ctypes.c_char_p
    sizes = (ctypes.c_int64 * len(arguments))(*map(ctypes.sizeof, arguments))
    description = host.Launch(0, blocks, threads, next(seeds), len(arguments), driver.addresses_of(arguments), sizes)
    with shim_lock:
        fault = run(ctypes.byref(description))
    if fault:
        raise RuntimeError(f"{name}: {fault.decode()}")


@cache
def _host_library(program):
    exports = "".join(f"\nEXPORT({name})" for name in host.kernel_names(program))
    source = f'#include "{host.SHIM}"{INLINE_MIN_AND_MAX}#line 1 "{program.file}"\n{program.source}{exports}'
    flags = [*FLAGS, *program.definitions]
    return ctypes.CDLL(str(shared_library(runtime.HOME, program.file, source, [host.SHIM, *_headers()], flags)))


@cache
def _require_that_it_compiles(program, gpu):
    """Nothing runs NVRTC's code, but a real GPU would need it."""
    major, minor = torch.cuda.get_device_capability(gpu)
    sm = 10 * major + minor

    def build(path):
        code, _ = compiler.compile_program(program, sm)
        path.write_bytes(code)

    inputs = program.source, program.definitions, compiler.OPTIONS, [path.read_bytes() for path in _headers()]
    built_once(runtime.HOME, f"{program.file}-sm_{sm}", inputs, build)


def _headers():
    return sorted(compiler.FOLDER.glob("*.cuh"))
