"""Builds the simulator's libraries, each once, however many processes ask for it at the same time."""

import hashlib
import platform
import shutil
import subprocess
import sysconfig
from pathlib import Path

from filelock import FileLock

RUNTIME = Path(__file__).with_name("runtime")
PACKAGES = Path(sysconfig.get_path("platlib"))
CUDA_HEADERS = PACKAGES / "nvidia/cu13/include"
# CUDA's headers include those in crt/, which of torch's dependencies only Triton brings.
TRITON_HEADERS = PACKAGES / "triton/backends/nvidia/include"


def missing_requirement():
    """What this machine lacks to simulate a GPU, or None."""
    if platform.system() != "Linux":
        return "Linux"
    if not shutil.which("g++"):
        return "g++"
    if not (CUDA_HEADERS / "cuda_runtime_api.h").is_file() or not (TRITON_HEADERS / "crt").is_dir():
        return "torch's CUDA 13 wheel"
    return None


def built_once(home, name, inputs, build):
    """The file that `build(path)` writes. It is built again only for other `inputs`."""
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    path = home / f"{digest}-{name}"
    home.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not path.exists():
            unfinished = Path(f"{path}.part")
            build(unfinished)
            unfinished.rename(path)
    return path


def shared_library(home, name, source, included, flags):
    """Compile C++ `source`, which includes the files `included`."""

    def build(path):
        command = ["g++", "-std=c++17", "-shared", "-fPIC", *flags, "-x", "c++", "-", "-o", path]
        subprocess.run(command, input=source, text=True, check=True)

    inputs = source, flags, [path.read_bytes() for path in included]
    return built_once(home, f"{name}.so", inputs, build)


def runtime_library(home):
    # As one unit, so that CUDA's headers are read only once.
    source = "".join(f'#include "{path}"\n' for path in sorted(RUNTIME.glob("*.cpp")))
    # With the driver's name, it is also what torch gets when it opens the driver.
    flags = ["-Wl,-soname,libcuda.so.1", f"-isystem{CUDA_HEADERS}", f"-isystem{TRITON_HEADERS}"]
    return shared_library(home, "runtime", source, sorted(RUNTIME.iterdir()), flags)
