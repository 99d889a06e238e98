import json
import logging
import signal

import pytest
import torch

import detkit
from detkit.engine.checkpoint import state_file
from detkit.engine.train_step import TrainStep
from detkit.fast import precision
from detkit.fast.precision import choose_precision
from detkit.weights.file import STATE_KEY, read_safetensors, write_safetensors
from tests.engine.recipes import TINY, assert_same_run, signal_in

GPU = torch.device("cuda", 0)


def pretend(monkeypatch, name, sm):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: divmod(sm, 10))


@pytest.mark.parametrize(
    ("name", "sm", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", 90, "bf16"),
        ("NVIDIA GeForce RTX 3050 Laptop GPU", 86, "bf16"),
        ("Tesla T4", 75, "fp16"),
        ("NVIDIA T40", 75, "fp16"),
        ("NVIDIA GeForce RTX 2060", 75, "fp16"),
        ("Tesla V100-SXM2-16GB", 70, "fp16"),
        ("NVIDIA GeForce GTX 1650 Ti with Max-Q Design", 75, "fp32"),
        ("NVIDIA GeForce GTX 1660 SUPER", 75, "fp32"),
        ("Quadro T2000", 75, "fp32"),
        ("NVIDIA T550 Laptop GPU", 75, "fp32"),
        ("NVIDIA T1200 Laptop GPU", 75, "fp32"),
        ("NVIDIA GeForce MX450", 75, "fp32"),
        ("NVIDIA GeForce GTX 1080 Ti", 61, "fp32"),
    ],
)
def test_half_precision_is_for_cards_with_tensor_cores(name, sm, expected, monkeypatch):
    pretend(monkeypatch, name, sm)
    assert choose_precision("auto", GPU) == expected
    assert choose_precision("fp16", GPU) == "fp16"


@pytest.mark.parametrize(
    ("earlier", "sm", "expected"), [("fp16", 90, "fp16"), ("fp32", 90, "fp32"), ("bf16", 75, "fp16")]
)
def test_a_resumed_run_keeps_its_precision_where_the_gpu_has_it(earlier, sm, expected, monkeypatch):
    pretend(monkeypatch, "a GPU", sm)
    assert choose_precision("auto", GPU, earlier=earlier) == expected


def as_format_1(path):
    """Rewrite a state as that of a run with `train.precision=auto`, in which bfloat16 had proved faster."""
    tensors, metadata = read_safetensors(path)
    header = json.loads(metadata[STATE_KEY])
    header["format_version"] = 1
    header["config"]["train"]["precision"] = "auto"
    del header["progress"]["precision"], header["progress"]["micro_batches"]
    header["progress"]["fast_paths"] = ["half precision"]
    text = json.dumps(header)
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    write_safetensors(tensors, {STATE_KEY: text, "checksum": state_file._checksum(tensors, text)}, path)


@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_a_format_1_state_resumes_in_its_bfloat16_or_says_why_not(has_bfloat16, shapes, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "detkit")
    monkeypatch.setattr(precision, "cpu_capabilities", lambda: {"avx512_bf16": has_bfloat16})
    recipe = [*TINY, "train.max_steps=2", "train.precision=bf16"]
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        signal_in(patch, TrainStep, 1, signal.SIGINT)
        detkit.train("quickstart", shapes, tmp_path / "stopped", recipe)
    as_format_1(max(tmp_path.glob("stopped/resume/*.safetensors")))

    resumed = detkit.train(out=tmp_path / "stopped", resume=True, overrides=["train.precision=auto"])
    assert ("the run goes on in fp32" in caplog.text) != has_bfloat16
    if has_bfloat16:
        assert_same_run(resumed.folder, detkit.train("quickstart", shapes, tmp_path / "unbroken", recipe).folder)


@pytest.mark.parametrize("has_bfloat16", [True, False])
def test_a_cpu_takes_bfloat16_only_if_it_has_it_and_the_model_asks(has_bfloat16, monkeypatch):
    monkeypatch.setattr(precision, "cpu_capabilities", lambda: {"amx_bf16": has_bfloat16})
    cpu = torch.device("cpu")
    assert choose_precision("auto", cpu, bf16_on_cpu=True) == ("bf16" if has_bfloat16 else "fp32")
    assert choose_precision("auto", cpu) == choose_precision("auto", cpu, earlier="fp32", bf16_on_cpu=True) == "fp32"
