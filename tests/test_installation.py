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

from tests.helpers import ROOT

pytestmark = pytest.mark.slow


def call(*command, path=None):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PATH"] = f"{path or Path(sys.executable).parent}{os.pathsep}{environment['PATH']}"
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_trains_and_predicts(source, shapes, tmp_path):
    """The environment borrows this one's dependencies, which weigh gigabytes, but not its detkit."""
    venv.create(home := tmp_path / "environment", symlinks=True)
    packages = next(home.glob("lib/*/site-packages"))
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip, alone = [home / "bin/python", "-m", "pip"], ["--no-deps", "--no-build-isolation", "--no-index"]
    if source == "wheel":
        call(*pip, "wheel", *alone, "--wheel-dir", tmp_path, ROOT)
    elif not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    given = next(tmp_path.glob("*.whl")) if source == "wheel" else f"git+{ROOT.as_uri()}"
    call(*pip, "install", *alone, "--ignore-installed", given)
    assert call(home / "bin/python", "-c", "import detkit; print(detkit.__file__)").startswith(str(packages))
    call(home / "bin/detkit", "train", "--config", "quickstart", "--data", shapes, "train.max_steps=2")
    call(
        home / "bin/detkit",
        "predict",
        "--checkpoint",
        "runs/quickstart/best.safetensors",
        shapes / "images",
        "--threshold",
        "0",
    )
    assert (
        json.loads(Path("runs/predict/predictions.json").read_text()) and Path("runs/quickstart/report.html").is_file()
    )


def test_the_tutorial():
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL):
        printed = call("bash" if language == "sh" else sys.executable, "-c", code)
    rows = json.loads(Path("found/predictions.json").read_text())
    expected = [row["category"] for row in rows if row["file_name"].endswith("val_0001.png")]
    assert expected and [line.split()[0] for line in printed.splitlines()] == expected
