"""`train.compile`."""

import pytest
import torch
from torch._inductor import config as inductor_config

import detkit
from detkit.config.train import TrainConfig
from detkit.engine.train_step import StepSettings, TrainStep
from tests.engine.recipes import FEW_DETECTIONS
from tests.helpers import random_batch, tiny_model


@pytest.fixture(autouse=True)
def forget_compiled_code():
    yield
    torch.compiler.reset()


def use_backend(backend, monkeypatch):
    monkeypatch.setattr(
        torch, "compile", lambda code, own=torch.compile, **_: own(code, backend=backend, fullgraph=True)
    )


@pytest.mark.slow
def test_each_static_part_is_one_graph_and_evaluation_compiles_nothing(shapes, tmp_path, monkeypatch):
    graphs = []
    use_backend(lambda graph, _: graphs.append(graph) or graph, monkeypatch)
    overrides = ["train.max_steps=4", "train.eval_every=1", "train.compile=true", "device=cpu", FEW_DETECTIONS]
    run = detkit.train("quickstart", shapes, tmp_path, overrides)
    assert len(graphs) == len(tiny_model().static_parts())
    assert detkit.evaluate(run.checkpoint, overrides=["device=cpu"]) == run.metrics


def test_a_missing_compiler_is_explained(shapes, tmp_path, monkeypatch):
    def missing(*_):
        raise RuntimeError("No working C++ compiler found")

    use_backend(missing, monkeypatch)
    with pytest.raises(detkit.DetkitError, match=r"(?s)No working C\+\+ compiler.*train\.compile"):
        detkit.train("quickstart", shapes, tmp_path, ["train.compile=true"])


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_compiled_step_gives_the_eager_ones_figures(device):
    batch = random_batch().to(device)
    scalar_code = inductor_config.patch({"cpp.vec_isa_ok": False})  # it takes far less time to compile
    with scalar_code, torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        train_steps = [
            TrainStep(tiny_model().to(device), StepSettings(TrainConfig(compile=on))) for on in (True, False)
        ]
        torch.testing.assert_close(*(train_step([batch], 1e-3) for train_step in train_steps), atol=1e-4, rtol=1e-3)
