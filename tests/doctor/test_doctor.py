import json
import os
import subprocess
import sys

import pytest
import torch

from detkit.cli.main import main
from detkit.doctor import compute, machine
from detkit.models import rpn
from detkit.ops import dispatch, pooling
from detkit.ops.cuda.compiler import Program
from detkit.ops.selftest.examples import PRODUCTION, SMALL
from tests.helpers import needs_cuda_build

SCENE = SMALL._replace(height=64, width=96)


def faults(device="cpu"):
    return {result.name: result for result in compute.check_compute(device, SCENE) if result.status != "ok"}


def test_production_size_is_a_real_steps():
    assert (PRODUCTION.anchors, PRODUCTION.proposals) == (268_569, 2000)


@pytest.mark.slow
def test_this_installation_is_healthy(capsys):
    assert main(["doctor", "--json"]) == 0
    printed = capsys.readouterr()
    report = json.loads(printed.out)
    assert report["ok"] and "detkit check" in printed.err
    assert {"torch", "device", "RoIAlign", "NMS", "sampler", "training step"} <= {
        row["name"] for row in report["checks"]
    }


def test_a_healthy_cpu_has_no_faults():
    assert faults() == {}


def test_a_broken_primitive_is_named(monkeypatch):
    monkeypatch.setattr(torch, "randperm", lambda count, device: torch.arange(count).clamp(max=count - 2))
    (fault,) = faults().values()
    assert (
        (fault.name, fault.status) == ("sampler", "failed")
        and "randperm" in fault.detail
        and "pip install" in fault.fix
    )


def test_a_wrong_op_and_a_wrong_step_are_found(monkeypatch):
    monkeypatch.setattr(pooling, "embedding_bag", lambda *a, own=pooling.embedding_bag, **k: own(*a, **k) * 1.01)
    monkeypatch.setattr(rpn.RpnHead, "at", lambda *a, own=rpn.RpnHead.at: own(*a) + 0.5)
    found = faults()
    assert list(found) == ["RoIAlign", "training step"] and "loss_rpn_objectness" in found["training step"].detail


@pytest.mark.slow
@needs_cuda_build
def test_a_wrong_kernel_is_a_warning_since_the_portable_implementation_takes_over(host, monkeypatch):
    source = Program.source.fget
    monkeypatch.setattr(Program, "source", property(lambda program: source(program).replace("> threshold", "> 0")))
    for module in (dispatch, compute):
        monkeypatch.setattr(module, "is_nvidia", lambda _: True)
    (fault,) = faults().values()
    assert (fault.name, fault.status) == ("NMS kernel", "warning") and "disagrees" in fault.detail


def test_a_gpu_that_torch_cannot_see(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "sees no GPU" in faults("auto")["device"].detail and "cannot be used" in faults("cuda:9")["device"].detail


def test_little_shared_memory_is_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(machine, "ENOUGH_SHARED_MEMORY", 2**62)
    assert next(machine.check_storage())[1::2] == ("warning", "in Docker, add --shm-size=8g or --ipc=host")


def test_packages_that_do_not_import_are_named_with_their_fixes(tmp_path):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    (tmp_path / "torch.py").write_text("raise OSError('libcudnn.so.9: cannot open shared object file')")
    command = [sys.executable, "-m", "detkit", "doctor", "--json"]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)
    assert result.returncode == 1 and "not your data" in result.stderr and "Traceback" not in result.stderr
    failed = {row["name"]: row for row in json.loads(result.stdout)["checks"] if row["status"] == "failed"}
    assert list(failed) == ["torch", "torchvision", "opencv-python-headless"]
    assert (
        "libcudnn" in failed["torch"]["detail"] and "uninstall opencv-python" in failed["opencv-python-headless"]["fix"]
    )
