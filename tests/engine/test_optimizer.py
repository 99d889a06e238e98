import copy

import pytest
import torch

from detkit.config.train import OptimizerConfig, TrainConfig
from detkit.engine.optimizer import ITERATIONS, NEWTON_SCHULZ, Optimizer, muon_step, orthogonalise
from detkit.engine.train_step import StepSettings, TrainStep
from tests.engine.recipes import VIT
from tests.helpers import random_batch, tiny_model


def plain_newton_schulz(matrix):
    linear, cubic, quintic = NEWTON_SCHULZ
    matrix = matrix.double() / matrix.norm()
    for _ in range(ITERATIONS):
        gram = matrix @ matrix.T
        matrix = linear * matrix + (cubic * gram + quintic * gram @ gram) @ matrix
    return matrix.float()


@pytest.mark.parametrize("rows, columns, rank", [(16, 200, 16), (200, 16, 16), (64, 64, 2), (1, 9, 1)])
def test_orthogonalising_is_the_plain_iteration(rows, columns, rank):
    torch.manual_seed(0)
    matrix = torch.randn(rows, rank) @ torch.randn(rank, columns)
    torch.testing.assert_close(orthogonalise(matrix), plain_newton_schulz(matrix), atol=2e-3, rtol=0)
    assert not orthogonalise(matrix * 0).any()


def test_the_steps_are_torchs_and_a_skipped_one_leaves_no_trace():
    torch.manual_seed(0)
    start = torch.randn(16, 8, 3, 3).contiguous(memory_format=torch.channels_last)
    ours, momentum, theirs = start.clone(), torch.zeros_like(start), start.flatten(1).clone()
    # torch's update has an RMS of 0.2.
    reference = torch.optim.Muon([theirs], lr=0.05, weight_decay=0.02, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    options = {"lr": torch.tensor(0.01), "beta": 0.9, "weight_decay": 0.1}
    for gradient in torch.randn(5, *start.shape):
        muon_step(ours, gradient, momentum, taken=torch.tensor(True), **options)
        muon_step(ours, gradient * torch.nan, momentum, taken=torch.tensor(False), **options)
        theirs.grad = gradient.flatten(1)
        reference.step()
    assert (ours.flatten(1) - theirs).norm() < 0.03 * (ours - start).norm()  # theirs is in bfloat16


def test_muon_takes_the_new_hidden_layers_and_adamw_the_rest():
    model = tiny_model(*VIT)
    before = copy.deepcopy(model.state_dict())
    train_step = TrainStep(model, StepSettings(TrainConfig(optimizer=OptimizerConfig(type="muon"))))
    train_step([random_batch()], 1e-3)
    by_muon = {name.split("/")[1] for name in train_step.state_dict() if name.endswith("momentum_buffer")}
    assert {"backbone.adapter.project.weight", "neck.outputs.0.weight", "box_head.fcs.0.weight"} <= by_muon
    assert not [name for name in by_muon if ".vit." in name or "norm" in name or "bias" in name or "or.weight" in name]
    assert not [name for name in by_muon if torch.equal(before[name], model.state_dict()[name])]


@pytest.mark.parametrize("part", ["box_head", "neck"])
def test_a_custom_layer_that_is_named_like_an_output_layer_stays_with_adamw(part):
    model = tiny_model()
    custom = model.get_submodule(part)
    custom.iou_predictor, custom.hidden = torch.nn.Linear(4, 1), torch.nn.Linear(4, 4)
    state = Optimizer(model, OptimizerConfig(type="muon")).state
    assert "exp_avg" in state[custom.iou_predictor.weight]
    assert "momentum_buffer" in state[custom.hidden.weight]
