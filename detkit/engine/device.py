"""Chooses the device, and says which PyTorch build to install if this one cannot use the GPU."""

import logging
import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import nn

from detkit.distributed.world import World
from detkit.errors import RunError
from detkit.memory import unless_out_of_memory, using_device

log = logging.getLogger(__name__)
Capability = tuple[int, int]  # a GPU's compute capability: (7, 0) is sm_70

# PyPI has only one build of each release, so pip finds the others only by this address.
TORCH_INDEX = "https://download.pytorch.org/whl"
UNKNOWN_BUILD = "install the PyTorch build for this GPU and driver (see nvidia-smi) from pytorch.org/get-started"
QUERY_TIMEOUT = 20  # seconds; nvidia-smi may first have to wake the GPUs


def choose_device(name: str, world: World | None = None) -> torch.device:
    """The device that the config's `device` means: "auto", "cpu", "cuda" or "cuda:N".

    Under torchrun, each process of a machine takes the GPU of its local rank.
    Raises a RunError if that GPU is not there, or if this PyTorch has no kernels for it.
    """
    world = world or World()
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")

    named_index = name.partition(":")[2]
    index = int(named_index) if named_index else world.local_rank
    visible = torch.cuda.device_count()

    usable = 1 if named_index else visible
    if 0 < usable < world.local_size:
        what = f"{world.local_size} processes need a GPU each, and device={name} gives them {usable}"
        fix = "set device=auto, and --nproc-per-node to the number of GPUs"
        raise RunError(what, "device", fix)

    if index >= visible or not torch.cuda.is_available():
        unseen = unseen_gpu_error()
        if unseen:
            raise RunError(f"{name} cannot be used: {unseen.what}", "device", unseen.fix)
        is_gpu_build = torch.version.cuda or torch.version.hip
        cause = f"sees {visible} GPUs" if is_gpu_build else "was built without CUDA"
        fix = "set device=auto, or check nvidia-smi and CUDA_VISIBLE_DEVICES"
        raise RunError(f"{name} cannot be used: this PyTorch {cause}", "device", fix)

    device = torch.device("cuda", index)
    _require_kernels(device)
    return device


def unseen_gpu_error() -> RunError | None:
    """The error for a machine that has NVIDIA's driver, if torch sees no GPU on it."""
    if torch.cuda.is_available() or not shutil.which("nvidia-smi"):
        return None

    build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    what = f"NVIDIA's driver is installed, but this PyTorch, {build}, sees no GPU"
    return RunError(what, fix=f"if the CPU is meant, set the device to cpu; otherwise {_unseen_gpu_fix()}")


def warn_of_unseen_gpu(name: str) -> None:
    """Warn if the config's `device` leaves the choice open, and the CPU is taken beside an unseen GPU."""
    unseen = unseen_gpu_error() if name == "auto" else None
    if unseen:
        log.warning("%s, so the CPU is used\n  fix: %s", unseen.what, unseen.fix)


def move_to_device(model: nn.Module, name: str, world: World | None = None) -> None:
    """Move a trained model to the device that the config's `device` means."""
    device = choose_device(name, world)

    def move() -> nn.Module:
        with using_device(device):  # which opens the context, and so can run out of memory too
            return model.to(device)

    if unless_out_of_memory(move) is None:
        fix = "close other programs that use the GPU, or set device=cpu"
        raise RunError(f"the model does not fit in the free memory of {device}", "device", fix)


def describe_device(device: torch.device) -> str:
    """The device in words, with a GPU's name or the CPU's threads."""
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return f"the CPU ({torch.get_num_threads()} threads)"


def _require_kernels(device: torch.device) -> None:
    """Refuse a GPU that this build lacks. torch calls it available, and then fails in the first kernel."""
    architectures = torch.cuda.get_arch_list()
    if torch.version.hip or not architectures:
        return
    major, minor = torch.cuda.get_device_capability(device)
    if has_kernels(architectures, (major, minor)):
        return

    what = (
        f"PyTorch {torch.__version__} has no kernels for {describe_device(device)}, "
        f"which is sm_{major}{minor}; it was built for {', '.join(architectures)}"
    )
    raise RunError(what, "device", f"set the device to cpu, or {install_advice(Gpu((major, minor)))}")


def _unseen_gpu_fix() -> str:
    gpu = query_gpu()
    if gpu is None:
        return "run nvidia-smi: if it lists no GPU, the driver needs a reboot or an update, or this job was given none"

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return install_advice(gpu)
    if visible in ("", "-1") and torch.version.cuda:
        return f"unset CUDA_VISIBLE_DEVICES, which is {visible!r} and hides every GPU"
    return f"check CUDA_VISIBLE_DEVICES, which is {visible!r}, or {install_advice(gpu)}"


class TorchBuild(NamedTuple):
    """One of PyTorch's CUDA builds for x86-64."""

    tag: str
    oldest_gpu: Capability
    newest_gpu: Capability
    oldest_driver: int

    @property
    def command(self) -> str:
        """The command that installs it. Unless forced, pip keeps another build of the same release."""
        return f"pip install --force-reinstall torch torchvision --index-url {TORCH_INDEX}/{self.tag}"


# The newest first. CUDA 13 has dropped Maxwell, Pascal and Volta; torch 2.14 is the last for CUDA 12.6.
BUILDS = (
    TorchBuild("cu130", oldest_gpu=(7, 5), newest_gpu=(12, 9), oldest_driver=580),
    TorchBuild("cu126", oldest_gpu=(5, 0), newest_gpu=(9, 0), oldest_driver=525),
)


class Gpu(NamedTuple):
    """The facts about a GPU that decide which build it needs."""

    capability: Capability
    driver: int | None = None  # its major version, if that is known


def has_kernels(architectures: Sequence[str], capability: Capability) -> bool:
    """Check whether a build for `architectures`, such as sm_80 or compute_120, runs on a GPU.

    Machine code (sm) runs on the later GPUs of its own major version, and PTX (compute) on all later ones.
    """
    for kind, major, minor in re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(architectures)):
        built_for = (int(major), int(minor))
        same_major = built_for[0] == capability[0]
        if built_for <= capability and (same_major or kind == "compute"):
            return True
    return False


def query_gpu() -> Gpu | None:
    """Ask the driver for its first GPU, which works where torch sees none. None if it does not answer."""
    command = ["nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=QUERY_TIMEOUT)
    except (OSError, subprocess.TimeoutExpired):
        return None

    match = re.match(r"(\d+)\.(\d+), (\d+)\.", answer.stdout)
    if match is None:
        return None
    major, minor, driver = map(int, match.groups())
    return Gpu((major, minor), driver)


def install_advice(gpu: Gpu | None) -> str:
    """Say how to get a PyTorch that runs on `gpu`. A command, if there is one, ends the text."""
    if gpu is None or gpu.capability > BUILDS[0].newest_gpu:
        return UNKNOWN_BUILD

    builds = [build for build in BUILDS if build.oldest_gpu <= gpu.capability <= build.newest_gpu]
    if not builds:
        return "use another GPU: this one is too old for every PyTorch that detkit runs on"

    for build in builds:
        if gpu.driver is None or gpu.driver >= build.oldest_driver:
            return f"install a build for this GPU: {build.command}"

    build = builds[-1]
    return f"update NVIDIA's driver from {gpu.driver} to {build.oldest_driver} or later, and then: {build.command}"
