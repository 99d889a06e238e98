import copy

import pytest
import torch

from detkit.config.train import OptimizerConfig, TrainConfig
from detkit.engine.train_step import LABELLED, StepSettings, TrainStep, supervised
from detkit.ops.cpu.onednn import fast_products
from detkit.weights.fit import without_counters
from tests.helpers import random_batch, tiny_model

LIVE_NORM, ONE_SMALL = ["model.backbone.norm=bn"], {"sizes": [(32, 32)], "objects": [1]}
PLAIN_SGD = TrainConfig(optimizer=OptimizerConfig(type="sgd", weight_decay=0, momentum=0))


def spoil(model):
    return model.backbone.stem.register_forward_hook(lambda _, inputs, output: output * torch.nan)


def train_config(kind, clip_norm=None):
    return TrainConfig(optimizer=OptimizerConfig(type=kind, weight_decay=0.005), clip_norm=clip_norm)


@pytest.mark.parametrize("clip_norm", [None, 0.1])
@pytest.mark.parametrize("kind", ["sgd", "adamw"])
def test_the_fused_step_equals_plain_clipping_and_a_plain_optimiser(kind, clip_norm):
    model, batch = tiny_model(), random_batch()
    plain = copy.deepcopy(model)
    train_step = TrainStep(model, StepSettings(train_config(kind, clip_norm)))
    train_step.loss_scaler.value.fill_(64)
    groups = [
        {"params": [p for p in plain.parameters() if (p.dim() > 1) == decays], "weight_decay": 0.005 * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.SGD(groups, 0.01, 0.9) if kind == "sgd" else torch.optim.AdamW(groups, 0.01)
    for _ in range(2):
        plain.load_state_dict(model.state_dict())  # or rounding would soon change the samples
        with fast_products(plain.device):  # Adam magnifies the rounding of gradients near zero
            sum(plain(batch).values()).backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), clip_norm or torch.inf)
        optimizer.step()
        optimizer.zero_grad()
        torch.testing.assert_close(train_step([batch], 0.01)["grad_norm"][0], norm)
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=2e-6, rtol=1e-5)


@pytest.mark.parametrize("kind", ["sgd", "adamw"])
def test_a_first_step_that_is_not_finite_leaves_no_trace(kind):
    models, batch = (tiny_model(*LIVE_NORM), tiny_model(*LIVE_NORM)), random_batch()
    config = train_config(kind).model_copy(update={"ema": 0.9})
    troubled, calm = (TrainStep(model, StepSettings(config)) for model in models)
    hook = spoil(models[0])
    assert troubled([batch], 0.01)["skipped"]
    hook.remove()
    assert not troubled([batch], 0.01)["skipped"] and not calm([batch], 0.01)["skipped"]
    states = (without_counters(one.model.state_dict() | one.state_dict()) for one in (troubled, calm))
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_float16_lowers_its_loss_scale_until_the_gradients_fit():
    train_step, batch = TrainStep(tiny_model(), StepSettings(train_config("adamw"), "fp16")), random_batch()
    train_step.loss_scaler.value.fill_(2**20)
    skipped = [bool(train_step([batch], 1e-4)["skipped"])]
    while skipped[-1] and len(skipped) < 12:
        skipped.append(bool(train_step([batch], 1e-4)["skipped"]))
    assert skipped[0] and not skipped[-1]


def test_float16_overflow_is_told_from_a_loss_that_is_not_finite():
    train_step, batch = TrainStep(tiny_model(), StepSettings(train_config("adamw"), "fp16")), random_batch(**ONE_SMALL)
    train_step.loss_scaler.value.fill_(2**24)
    assert train_step([batch], 1e-4)["overflow"]
    spoil(train_step.model)
    metrics = train_step([batch], 1e-4)
    assert metrics["skipped"] and not metrics["overflow"]


def test_accumulation_averages_the_micro_batches_gradients():
    model, batches = tiny_model(), [random_batch(seed=seed) for seed in (0, 1)]
    plain = copy.deepcopy(model)
    (sum(sum(plain(batch).values()) for batch in batches) / 2).backward()
    TrainStep(model, StepSettings(PLAIN_SGD))(batches, 1.0)
    for stepped, before in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(stepped, before - before.grad)


def test_an_objective_over_two_streams_trains_on_both():
    def with_small_features(model, streams, static):
        return supervised(model, streams, static) | {"features": model.features(streams["other"]).maps[0].abs().mean()}

    model, streams = tiny_model(), {LABELLED: random_batch(), "other": random_batch(seed=1, **ONE_SMALL)}
    plain = copy.deepcopy(model)
    losses = with_small_features(plain, streams, False)
    sum(losses.values()).backward()
    metrics = TrainStep(model, StepSettings(PLAIN_SGD, objective=with_small_features))([streams], 1.0)
    torch.testing.assert_close(metrics["loss_features"][0], losses["features"])
    for stepped, before in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(stepped, before - before.grad)


def test_the_backbone_has_its_own_rate():
    start, moved = tiny_model().state_dict(), []
    for factor in (1, 0.25):
        optimizer = PLAIN_SGD.optimizer.model_copy(update={"backbone_factor": factor})
        TrainStep(model := tiny_model(), StepSettings(TrainConfig(optimizer=optimizer)))([random_batch()], 1.0)
        moved.append({name: tensor - start[name] for name, tensor in model.state_dict().items()})
    for name, tensor in moved[0].items():
        torch.testing.assert_close(moved[1][name], tensor * (0.25 if name.startswith("backbone.") else 1))


def test_the_average_follows_the_weights_and_forgets_the_start():
    train_step = TrainStep(tiny_model(*LIVE_NORM), StepSettings(TrainConfig(ema=0.2)))
    expected = copy.deepcopy(train_step.model.state_dict())
    for weight in (9 / 10, 9 / 11, 0.8):
        train_step([random_batch()], 0.01)
        now = train_step.model.state_dict()
        expected = {name: x.lerp(now[name], weight) if x.is_floating_point() else x for name, x in expected.items()}
    torch.testing.assert_close(train_step.eval_model.state_dict(), expected)


def test_gradient_checkpointing_keeps_less_and_changes_nothing():
    outcomes, kept = [], []
    for is_on in (False, True):
        train_step = TrainStep(tiny_model(*LIVE_NORM), StepSettings(TrainConfig(gradient_checkpointing=is_on)))
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, sizes=sizes: sizes.append(x.nbytes) or x, lambda x: x):
            train_step([random_batch()], 0.01)
        outcomes.append(without_counters(train_step.model.state_dict()))
        kept.append(sum(sizes))
    torch.testing.assert_close(*outcomes, atol=0, rtol=0)
    assert kept[1] < 0.85 * kept[0]
