"""GPUs that torch cannot see or cannot use, with a stand-in for nvidia-smi and for torch's answers."""

import os

import pytest
import torch

import detkit
from detkit.cli.main import main
from detkit.doctor.compute import check_compute
from detkit.engine.device import has_kernels
from tests.engine.recipes import TINY

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12_6 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90"]


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """Installs an nvidia-smi that gives an answer, on a machine where torch sees no GPU."""

    def install(answer):
        program = tmp_path / "bin/nvidia-smi"
        program.parent.mkdir()
        program.write_text(f"#!/bin/sh\necho '{answer}'\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    return install


def test_train_eval_and_predict_give_the_doctors_warning_once(driver, shapes, tmp_path, capsys):
    driver("8.6, 550.54.15")
    verdict = next(check_compute("auto"))
    checkpoint = ["--checkpoint", str(tmp_path / "run/best.safetensors")]
    predict = ["predict", *checkpoint, str(shapes / "images/val_0001.png")]
    settings = [setting for setting in TINY if not setting.startswith("device=")]
    train = ["train", "--config", "quickstart", "--data", str(shapes), "--out", str(tmp_path / "run")]

    for command in ([*train, *settings, "train.max_steps=1"], ["eval", *checkpoint], predict):
        assert main(command) == 0
        said = capsys.readouterr().err
        assert said.count(f"warning: {verdict.detail}") == 1 and verdict.fix in said

    assert main([*predict, "device=cpu"]) == 0
    assert "sees no GPU" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("answer", "fix"),
    [
        ("7.0, 535.104.05", "/whl/cu126$"),
        ("6.1, 580.65.06", "/whl/cu126$"),
        ("8.9, 570.86.10", "/whl/cu126$"),
        ("8.9, 581.15", "/whl/cu130$"),
        ("12.0, 570.86.10", "driver from 570 to 580 or later.*/whl/cu130$"),
        ("8.0, 515.65.01", "driver from 515 to 525 or later.*/whl/cu126$"),
        ("3.7, 470.82.01", "too old for every PyTorch"),
        ("Failed to initialize NVML: Driver/library version mismatch", "run nvidia-smi"),
    ],
)
def test_the_fix_for_an_unseen_gpu_suits_it_and_its_driver(answer, fix, driver):
    driver(answer)
    with pytest.raises(detkit.DetkitError, match=f"(?s)cuda cannot be used: .* sees no GPU.*{fix}"):
        detkit.train("quickstart", overrides=["device=cuda"])


def test_a_hidden_gpu_is_not_blamed_on_the_build(driver, monkeypatch):
    driver("8.6, 580.65.06")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    fix = next(check_compute("auto")).fix
    assert "unset CUDA_VISIBLE_DEVICES" in fix and "pip" not in fix


@pytest.mark.parametrize(
    ("built_for", "capability", "build"),
    [(CUDA_13, (7, 0), "cu126"), (CUDA_13, (6, 0), "cu126"), (CUDA_13, (6, 1), "cu126"), (CUDA_12_6, (12, 0), "cu130")],
)
def test_a_gpu_that_the_build_lacks_is_refused_with_the_command(built_for, capability, build, monkeypatch):
    answers = {
        "is_available": True,
        "device_count": 1,
        "get_arch_list": built_for,
        "get_device_capability": capability,
        "get_device_name": "A GPU",
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)

    with pytest.raises(detkit.DetkitError, match=r"no kernels for cuda:0 \(A GPU\)") as caught:
        detkit.train("quickstart")
    command = f"pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/{build}"
    assert caught.value.fix.endswith(command) and next(check_compute("auto")).fix == caught.value.fix


def test_a_gpu_runs_the_code_of_earlier_ones():
    assert has_kernels(CUDA_13, (8, 9)) and has_kernels(CUDA_12_6, (6, 1)) and has_kernels(["sm_90a"], (9, 0))
    assert has_kernels(CUDA_13, (13, 0)) and not has_kernels(CUDA_12_6, (10, 0))
