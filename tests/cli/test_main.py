import json
import os
import subprocess
import sys
import zipfile

import pytest

from detkit.cli.main import main
from tests.engine.recipes import FEW_DETECTIONS
from tests.helpers import ROOT, coco, write_dataset


def python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)


@pytest.mark.slow
def test_the_tools_train_and_evaluate(shapes, tmp_path):
    trained = python(
        ROOT / "tools/train.py",
        "train.max_steps=2",
        "--config",
        "quickstart",
        "--data",
        shapes,
        FEW_DETECTIONS,
        cwd=tmp_path,
    )
    assert trained.returncode == 0 and "mask AP50" in trained.stdout and "loss=" in trained.stderr
    folder = tmp_path / "runs/quickstart"
    scored = python(ROOT / "tools/eval.py", "--checkpoint", folder / "best.safetensors", "--data", shapes, "--json")
    assert json.loads(scored.stdout) == json.loads((folder / "metrics.json").read_text())


def test_check_exits_with_1_on_errors_only(tmp_path, capsys):
    document = coco()
    document["annotations"][0]["bbox"][0] = -2
    assert main(["check", str(write_dataset(tmp_path, document))]) == 0
    assert "repaired: a box extends past" in capsys.readouterr().out
    (tmp_path / "images/1.jpg").unlink()
    assert main(["check", str(tmp_path), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["findings"][0]["code"] == "missing_image"


@pytest.mark.parametrize(
    "arguments",
    [
        ["train", "--config", "nowhere"],
        ["train", "--config", "quickstart", "--data", "nowhere"],
        ["train", "--config", "quickstart", "train.nowhere=1"],
        ["eval", "--checkpoint", "nowhere"],
        ["eval", "--detections", "found.json", "--data", "nowhere"],
    ],
)
def test_a_mistake_prints_what_where_and_the_fix(arguments, capsys):
    assert main(arguments) == 1
    printed = capsys.readouterr()
    assert printed.out == "" and all(part in printed.err for part in ("error: ", "where: ", "nowhere", "fix: "))


@pytest.mark.parametrize("arguments", [[], ["fly"], ["eval"], ["eval", "--detections", "x"], ["train", "my/data"]])
def test_wrong_usage_exits_with_2(arguments):
    with pytest.raises(SystemExit) as caught:
        main(arguments)
    assert caught.value.code == 2


def test_the_wheel_is_pure_python_and_brings_its_configs(tmp_path):
    assert python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT).returncode == 0
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
    code = "import detkit.config.shipped as shipped; print(shipped.shipped_configs()['quickstart'])"
    found = python("-c", code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    assert found.stdout.strip() == str(tmp_path / "site/detkit/configs/quickstart.yaml")


def test_a_class_name_stays_text_in_any_terminal(tmp_path):
    document = coco()
    document["categories"][0]["name"] = "猫\x1b[2J"
    printed = python(
        "-m", "detkit", "check", write_dataset(tmp_path, document), env=os.environ | {"PYTHONIOENCODING": "ascii"}
    )
    assert printed.returncode == 0 and r"\u732b\x1b[2J" in printed.stdout
