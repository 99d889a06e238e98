import copy

import pytest
import torch
from torch import nn

from detkit.config.train import TrainConfig
from detkit.engine.train_step import StepSettings, TrainStep
from detkit.models.gradient_checkpointing import CheckpointedBlock, checkpoint_blocks
from detkit.weights.fit import without_counters
from tests.helpers import random_batch, tiny_model

RESNET = "model.backbone={norm: bn, width: 8}"
TIMM = "model.backbone={name: test_efficientnet, weights: null, norm: bn, drop_path: 0.2}"


def step(model):
    """The state and the gradients after a backward pass, and the bytes that were kept for it."""
    sizes = []
    torch.manual_seed(0)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
        losses = model(random_batch())
    sum(losses.values()).backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    return (without_counters(model.state_dict()), gradients), sum(sizes)


@pytest.mark.parametrize("backbone", [RESNET, TIMM])
def test_it_keeps_less_and_changes_no_name_statistic_or_gradient_also_in_a_copy(backbone):
    plain = tiny_model(backbone, "model.mask_head.norm=bn", "model.box_head={convs: 1, conv_channels: 8}")
    checkpointed = copy.deepcopy(plain)
    checkpointed.enable_gradient_checkpointing()
    expected, kept_plainly = step(plain)
    found, kept = step(copy.deepcopy(checkpointed))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    assert kept < 0.85 * kept_plainly

    assert not any("forward" in vars(module) for module in checkpointed.modules())


@pytest.mark.slow
def test_a_checkpointed_backbone_can_be_compiled():
    plain = tiny_model(RESNET)
    compiled = copy.deepcopy(plain)
    compiled.enable_gradient_checkpointing()
    compiled.backbone.compile(backend="eager")
    torch.testing.assert_close(step(compiled)[0], step(plain)[0])


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        self.factor = 1

    def forward(self, values):
        return self.layer(values).sin() * self.factor

    def describe(self):
        return f"times {self.factor}"


def test_the_code_around_a_checkpointed_block_sees_no_difference():
    blocks, calls = nn.ModuleList([Scaled()]), []
    blocks[0].register_forward_hook(lambda *_: calls.append(1))
    expected = 3 * blocks[0](torch.ones(2))
    for _ in range(2):
        checkpoint_blocks(blocks)

    (block,) = blocks
    block.factor = 3
    found = block(torch.ones(2))
    found.sum().backward()
    assert torch.equal(found, expected) and len(calls) == 2
    assert type(block) is CheckpointedBlock and isinstance(block, Scaled) and block.describe() == "times 3"
    assert not blocks.eval()[0].training and list(blocks.state_dict()) == ["0.layer.weight", "0.layer.bias"]


def test_a_container_that_a_custom_backbone_indexes_is_left_alone():
    layers = nn.ModuleList([nn.ModuleDict({"first": Scaled()}), Scaled()])
    checkpoint_blocks(layers)
    assert layers[0]["first"].describe() == "times 1" and type(layers[1]) is CheckpointedBlock


def test_turning_it_on_in_the_middle_of_a_run_changes_neither_the_weights_nor_the_ema():
    model = tiny_model(RESNET)
    plain, late = (TrainStep(copy.deepcopy(model), StepSettings(TrainConfig(ema=0.9))) for _ in range(2))
    for _ in range(2):
        plain([random_batch()], 1e-3)
        late([random_batch()], 1e-3)
        late.model.enable_gradient_checkpointing()  # as after running out of memory

    found, expected = (without_counters(one.model.state_dict() | one.state_dict()) for one in (late, plain))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
