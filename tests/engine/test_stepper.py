import copy

import pytest
import torch

from detkit.config.schema import OptimizerConfig, TrainConfig
from detkit.engine.monitor import Monitor
from detkit.engine.stepper import Stepper
from detkit.errors import RunError
from tests.helpers import random_batch, tiny_model


def train_config(kind, clip_norm=None):
    return TrainConfig(optimizer=OptimizerConfig(type=kind, weight_decay=0.005), clip_norm=clip_norm)


@pytest.mark.parametrize("clip_norm", [None, 0.1])
@pytest.mark.parametrize("kind", ["sgd", "adamw"])
def test_the_fused_step_equals_plain_clipping_and_a_plain_optimiser(kind, clip_norm):
    model, batch = tiny_model(), random_batch()
    plain = copy.deepcopy(model)
    stepper = Stepper(model, train_config(kind, clip_norm), torch.float32)
    stepper.loss_scale.value.fill_(64)
    groups = [
        {"params": [p for p in plain.parameters() if (p.dim() > 1) == decays], "weight_decay": 0.005 * decays}
        for decays in (True, False)
    ]
    optimizer = torch.optim.SGD(groups, 0.01, 0.9) if kind == "sgd" else torch.optim.AdamW(groups, 0.01)
    for _ in range(2):
        plain.load_state_dict(model.state_dict())  # or rounding would soon change the samples
        sum(plain(batch).values()).backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), clip_norm or torch.inf)
        optimizer.step()
        optimizer.zero_grad()
        torch.testing.assert_close(stepper(batch, 0.01)["grad_norm"], norm)
        torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=2e-6, rtol=1e-5)


@pytest.mark.parametrize("kind", ["sgd", "adamw"])
def test_a_first_step_that_is_not_finite_leaves_no_trace(kind):
    models, batch = (tiny_model(), tiny_model()), random_batch()
    troubled, calm = (Stepper(model, train_config(kind), torch.float32) for model in models)
    hook = models[0].box_head.classifier.register_forward_hook(lambda _, inputs, output: output * torch.nan)
    assert troubled(batch, 0.01)["skipped"]
    hook.remove()
    assert not troubled(batch, 0.01)["skipped"] and not calm(batch, 0.01)["skipped"]
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict(), atol=0, rtol=0)


def test_float16_lowers_its_loss_scale_until_the_gradients_fit():
    stepper, batch = Stepper(tiny_model(), train_config("adamw"), torch.float16), random_batch()
    stepper.loss_scale.value.fill_(2**20)
    skipped = [bool(stepper(batch, 1e-4)["skipped"])]
    while skipped[-1] and len(skipped) < 12:
        skipped.append(bool(stepper(batch, 1e-4)["skipped"]))
    assert skipped[0] and not skipped[-1]


def figures(loss):
    loss = torch.tensor(loss)
    return {"loss": loss, "loss_box": torch.tensor(1.0), "loss_mask": loss, "skipped": loss.isnan()}


def test_a_skipped_step_is_reported_and_left_out_of_the_mean(caplog):
    monitor = Monitor()
    for step, loss in enumerate([1.0, torch.nan, 3.0], 1):
        monitor.add(step, (f"{step}.jpg",), figures(loss))
    assert monitor.read() == {"loss": 2, "loss_box": 1, "loss_mask": 2, "skipped": 1}
    assert "step 2, on 2.jpg: loss_mask was not finite" in caplog.text


def test_divergence_names_the_loss_and_the_images():
    monitor = Monitor()
    with pytest.raises(RunError, match=r"(?s)loss_mask was not finite.*step 12, on a\.jpg"):
        for step in range(1, 100):
            monitor.add(step, ("a.jpg",), figures(torch.nan))
            monitor.read()
