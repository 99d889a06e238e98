"""Runs the checks of `detkit doctor`. Those on the packages and the machine work even if torch does not import."""

import platform
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module, metadata
from typing import Literal, NamedTuple

from detkit.cache import cache_folder
from detkit.errors import DetkitError
from detkit.files import SHARED_MEMORY

Status = Literal["ok", "warning", "failed"]

REINSTALL_TORCH = "pip install --force-reinstall torch torchvision, in one command, so that their builds match"
# module: the package that pip knows it by
PACKAGES = {
    "numpy": "numpy",
    "torch": "torch",
    "torchvision": "torchvision",
    "cv2": "opencv-python-headless",
    "av": "av",
    "PIL.Image": "pillow",
    "pycocotools.mask": "pycocotools",
    "loky": "loky",
    "cloudpickle": "cloudpickle",
    "msgspec": "msgspec",
    "safetensors": "safetensors",
    "huggingface_hub": "huggingface-hub",
    "tensorboard": "tensorboard",
}
FIXES = {
    "torch": REINSTALL_TORCH,
    "torchvision": REINSTALL_TORCH,
    "cv2": "pip uninstall opencv-python, which needs libGL; then pip install --force-reinstall opencv-python-headless",
}
ENOUGH_SHARED_MEMORY = 2 * 2**30


class CheckResult(NamedTuple):
    """One line of `detkit doctor`: what was checked, what was seen, and how to fix a fault."""

    name: str
    status: Status
    detail: str
    fix: str = ""


def attempt(name: str, check: Callable[[], str], fix: str, on_fault: Status = "failed") -> CheckResult:
    """Run a check, which returns what it saw or raises, and turn either into a CheckResult.

    `fix` is for the faults that do not bring their own.
    """
    try:
        return CheckResult(name, "ok", check())
    except DetkitError as error:
        return CheckResult(name, on_fault, error.what, error.fix or fix)
    except Exception as error:  # a broken installation can raise anything
        first_line = str(error).strip().partition("\n")[0]
        return CheckResult(name, on_fault, f"{type(error).__name__}: {first_line}", fix)


def check_packages() -> Iterator[CheckResult]:
    """Import each of PACKAGES, and yield its version, or its error with the fix."""
    python = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    yield CheckResult("Python", "ok", python)

    for module, package in PACKAGES.items():
        fix = FIXES.get(module, f"pip install --force-reinstall {package}")
        yield attempt(package, partial(_version, module, package), fix)


def check_storage() -> Iterator[CheckResult]:
    """Check the shared memory and the cache folder. A fault in either is only a warning."""
    if SHARED_MEMORY.is_dir():
        fix = "in Docker, add --shm-size=8g or --ipc=host"
        yield attempt("shared memory", _check_shared_memory, fix, on_fault="warning")

    fix = "set DETKIT_CACHE to a folder that you can write to"
    yield attempt("cache", _check_cache, fix, on_fault="warning")


def _version(module: str, package: str) -> str:
    version = getattr(import_module(module), "__version__", None)
    return str(version) if version else metadata.version(package)


def _check_shared_memory() -> str:
    free = shutil.disk_usage(SHARED_MEMORY).free
    if free < ENOUGH_SHARED_MEMORY:
        raise DetkitError(f"{free // 2**20} MiB free, so the loader may have to use fewer workers")
    return f"{free / 2**30:.1f} GiB free"


def _check_cache() -> str:
    folder = cache_folder()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder):
        return str(folder)


def examine(device: str = "auto") -> Iterator[CheckResult]:
    """Run all checks. Each result comes as soon as it is known, so a crash shows how far they got."""
    packages_work = True
    for result in check_packages():
        packages_work &= result.status == "ok"
        yield result
    yield from check_storage()
    if packages_work:
        from detkit.doctor.compute import check_compute  # only now is it known that torch imports

        yield from check_compute(device)
