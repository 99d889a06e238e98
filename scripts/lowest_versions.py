"""Shows that detkit works with the lowest version that pyproject.toml allows of each dependency.

    python3.11 scripts/lowest_versions.py ENVIRONMENT [CHECK ...]

If the folder ENVIRONMENT does not exist, the core's and the onnx extra's lowest versions are installed there, which
takes several GB. One that exists is left as it is. The checks run this working tree, and stop at the first fault.
`backbones` downloads two small models from Hugging Face. Newer Pythons have no wheels of the oldest packages.
"""

import argparse
import json
import os
import re
import struct
import subprocess
import sys
import tempfile
import tomllib
import venv
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WEIGHTS = "run/last.safetensors"
STEPS = 200  # enough to find objects; without any, the exports and the scores would agree on nothing
LEAST_AP = 0.1
BACKBONES = (
    "{type: vit, name: vit_small_patch14_dinov2, weights: facebook/dinov2-small, norm: frozen_bn}",
    "{type: timm, name: resnet18.a1_in1k, norm: frozen_bn}",
)
# What no ordinary run shows.
TESTS = (
    "tests/data/images",  # Pillow and tifffile on odd files
    "tests/evaluation/test_scoring.py",  # detkit's AP against pycocotools'
    "tests/ops/cuda/test_compiler.py",  # Maxwell, Pascal and Volta too, while this torch brings CUDA 12's NVRTC
    "tests/results/test_video.py",  # PyAV on damaged files
    "tests/weights/test_sources.py",  # the hub's errors
)
# An .mp4's track header says by one of these matrices how to show its frames.
AS_STORED = struct.pack(">9i", 1 << 16, 0, 0, 0, 1 << 16, 0, 0, 0, 1 << 30)
TURNED_CLOCKWISE = struct.pack(">9i", 0, 1 << 16, 0, -1 << 16, 0, 0, 0, 0, 1 << 30)


def lowest_requirements() -> list[str]:
    """Each requirement, pinned to its lower bound."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    requirements = project["dependencies"] + project["optional-dependencies"]["onnx"]
    unbounded = [requirement for requirement in requirements if not re.match(r"[\w.-]+>=", requirement)]
    require(not unbounded, f"these have no lower bound: {unbounded}")
    return [requirement.replace(">=", "==", 1) for requirement in requirements]


def require_lowest_versions() -> None:
    from packaging.requirements import Requirement

    for pin in map(Requirement, lowest_requirements()):
        if pin.marker is None or pin.marker.evaluate():
            version = metadata.version(pin.name)
            require(version in pin.specifier, f"the environment has {version}, not {pin}; give a new folder")
            print(pin.name, version)


def train() -> None:
    found = mask_ap(trained())
    require(found > LEAST_AP, f"the mask AP is only {found}")
    require(Path("run/report.html").is_file(), "training wrote no report")


def video() -> None:
    """A phone stores a portrait video on its side, with a note to turn it."""
    import cv2
    import numpy as np

    from detkit.data.shapes import draw_image

    stored, _ = draw_image(np.random.default_rng(0))
    height, width = stored.shape[:2]
    writer = cv2.VideoWriter("landscape.mp4", cv2.VideoWriter.fourcc(*"mp4v"), 25, (width, height))
    for _ in range(3):
        writer.write(stored)
    writer.release()
    start, header, rest = Path("landscape.mp4").read_bytes().rpartition(b"tkhd")
    Path("portrait.mp4").write_bytes(start + header + rest.replace(AS_STORED, TURNED_CLOCKWISE, 1))

    detkit("predict", "--checkpoint", trained(), "--out", "found", "landscape.mp4", "portrait.mp4")
    for name, upright in (("landscape", stored), ("portrait", np.rot90(stored, -1))):
        is_read, shown = cv2.VideoCapture(f"found/overlays/{name}.mp4").read()
        require(is_read and shown.shape == upright.shape, f"the {name} video's overlay is missing or on its side")
        # The objects are drawn over, so the overlay is only nearer to the frame than to the frame upside down.
        error, flipped_error = (np.abs(shown - frame.astype(int)).mean() for frame in (upright, np.rot90(upright, 2)))
        require(error < flipped_error, f"the {name} video's overlay is upside down")


def export() -> None:
    expected = mask_ap(trained())
    for file, options in (("any.onnx", []), ("fixed.onnx", ["--input-size", "128", "160"])):
        detkit("export", "--checkpoint", trained(), "--out", file, *options)
        found = mask_ap(file)
        require(abs(found - expected) < 0.01, f"{file} has a mask AP of {found}, and its model {expected}")


def backbones() -> None:
    from detkit.data.shapes import draw_shapes

    draw_shapes(Path("few"), train=8, val=4)
    for number, backbone in enumerate(BACKBONES):
        settings = (f"model.backbone={backbone}", "train.max_steps=3")
        detkit("train", "--config", "quickstart", "--data", "few", "--out", f"backbone{number}", *settings)


def tests() -> None:
    result = subprocess.run([sys.executable, "-m", "pytest", "-q", "-rsf", "-m", "not exhaustive", *TESTS], cwd=ROOT)
    require(result.returncode == 0, "a test failed")


def trained() -> str:
    """The weights that the checks share."""
    if not Path(WEIGHTS).exists():
        detkit("train", "--config", "quickstart", "--out", "run", f"train.max_steps={STEPS}")
    return WEIGHTS


def mask_ap(file: str) -> float:
    scores = json.loads(detkit("eval", "--checkpoint", file, "--data", "builtin:shapes", "--json"))
    return scores["segm"]["AP"]


def detkit(*arguments: str) -> str:
    """Run a command, and return what it printed."""
    print("$ detkit", *arguments, flush=True)
    result = subprocess.run([sys.executable, "-m", "detkit", *arguments], stdout=subprocess.PIPE, text=True)
    require(result.returncode == 0, f"detkit {arguments[0]} ended with status {result.returncode}\n{result.stdout}")
    return result.stdout


def require(condition: object, fault: str) -> None:
    if not condition:
        sys.exit(f"FAILED: {fault}")


CHECKS = {check.__name__: check for check in (train, video, export, backbones, tests)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("environment", type=Path)
    parser.add_argument("checks", nargs="*", default=list(CHECKS), help=f"default: {' '.join(CHECKS)}")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    require(set(arguments.checks) <= set(CHECKS), f"the checks are {', '.join(CHECKS)}")

    if arguments.inside:
        require_lowest_versions()
        for name in arguments.checks:
            print(f"\n=== {name}", flush=True)
            CHECKS[name]()
        print(f"\npassed with the lowest versions: {', '.join(arguments.checks)}")
        return

    environment = arguments.environment.resolve()
    python = str(environment / ("Scripts" if os.name == "nt" else "bin") / "python")
    if not environment.exists():
        # Pins, because a resolver that is asked for the lowest versions passes over a bound that cannot be met.
        pins = lowest_requirements()
        venv.create(environment, with_pip=True)
        install = [python, "-m", "pip", "install", "--no-compile", "--only-binary=:all:", "pytest", *pins]
        require(subprocess.run(install).returncode == 0, f"the lowest versions do not install; delete {environment}")

    with tempfile.TemporaryDirectory() as work:
        # Empty caches, so that the old packages themselves draw, compile and download.
        variables = {"PYTHONPATH": str(ROOT), "DETKIT_CACHE": f"{work}/cache", "HF_HOME": f"{work}/hub"}
        command = [python, str(Path(__file__).resolve()), str(environment), *arguments.checks, "--inside"]
        sys.exit(subprocess.run(command, cwd=work, env=os.environ | variables).returncode)


if __name__ == "__main__":
    main()
