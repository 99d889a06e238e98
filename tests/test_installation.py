"""detkit as a user gets it: installed outside the checkout, and following the tutorial."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

import detkit
from tests.engine.recipes import TINY
from tests.helpers import ROOT

pytestmark = pytest.mark.slow
ALONE = ["--no-deps", "--no-build-isolation", "--no-index"]
SHORTER = [
    "train.max_steps=20",
    "model.neck.channels=32",
    "model.rpn.test_proposals.per_image=30",
    "model.box_head.cascade_ious=[]",  # a cascade is slow to trace, and test_export.py has one
    "model.box_head.samples=32",
    "model.box_head.fc_channels=64",
    "model.box_head.max_detections=5",
    "model.mask_head.channels=16",
    "model.mask_head.convs=1",
]


def call(*command, path=None):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PATH"] = f"{path or Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def install(given, home):
    """Install into a new environment, and return its site-packages.

    It borrows this one's dependencies, which weigh gigabytes, but not its detkit.
    """
    venv.create(home, symlinks=True)
    packages = next(home.glob("lib/*/site-packages"))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    call(home / "bin/python", "-m", "pip", "install", *ALONE, "--no-compile", "--ignore-installed", given)
    assert call(home / "bin/python", "-c", "import detkit; print(detkit.__file__)").startswith(str(packages))
    return packages


def test_an_installed_wheel_trains_and_predicts(shapes, tmp_path):
    call(sys.executable, "-m", "pip", "wheel", *ALONE, "--wheel-dir", tmp_path, ROOT)
    install(next(tmp_path.glob("*.whl")), tmp_path / "environment")
    command = tmp_path / "environment/bin/detkit"

    call(command, "train", "--config", "quickstart", "--data", shapes, *TINY, "train.max_steps=2")
    assert Path("runs/quickstart/report.html").is_file()
    image = shapes / "images/val_0001.png"
    call(command, "predict", "--checkpoint", "runs/quickstart/best.safetensors", image, "--threshold", "0")
    assert json.loads(Path("runs/predict/predictions.json").read_text())


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_a_copy_installed_from_git_has_every_file_and_runs(shapes, tmp_path):
    packages = install(f"git+{ROOT.as_uri()}", tmp_path / "environment")
    committed = call("git", "-C", ROOT, "ls-tree", "-r", "--name-only", "HEAD", "detkit", "configs").split()
    missing = [name for name in committed if not (packages / "detkit" / name.removeprefix("detkit/")).is_file()]
    assert committed and not missing
    assert "fit to train on" in call(tmp_path / "environment/bin/detkit", "check", shapes)


def test_the_tutorial():
    """Its commands as they stand, but with fewer images and steps, and smaller heads."""
    text = (ROOT / "docs/tutorial.md").read_text()
    assert text.count("train.max_steps=60") == text.count("train.max_steps=20") == text.count("train=40, val=12") == 1
    text = text.replace("train.max_steps=20", "train.max_steps=2").replace("train.max_steps=60", " ".join(SHORTER))
    text = text.replace("train=40, val=12", "train=12, val=4")
    *blocks, (_, last_code) = re.findall(r"```(sh|python)\n(.*?)```", text, re.DOTALL)
    for language, code in blocks:
        call("bash" if language == "sh" else sys.executable, "-c", code)
    assert Path("audit/audit.html").is_file() and detkit.check("batch")["images"] == 8
    assert "batch" in Path("runs/more/config.yaml").read_text()

    # Which images so short a run finds anything in depends on the CPU's rounding.
    rows = json.loads(Path("found/predictions.json").read_text())
    name = Path(max(rows, key=lambda row: row["score"])["file_name"]).name
    printed = call(sys.executable, "-c", last_code.replace("val_0001.png", name))
    expected = [row["category"] for row in rows if row["file_name"].endswith(name)]
    assert expected and [line.split()[0] for line in printed.splitlines()] == expected
