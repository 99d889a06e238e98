import pytest
import torch

from detkit.distributed.world import World
from detkit.engine.monitor import Monitor
from detkit.engine.schedule import Progress
from detkit.errors import RunError

NAN = torch.nan


def watch(steps, overflow=False):
    """Each step is the losses of its micro-batches."""
    monitor = Monitor(Progress(), World())
    for step, losses in enumerate(steps, 1):
        loss, each = torch.tensor(losses), torch.ones(len(losses))
        flags = {"skipped": each * (overflow | loss.isnan().any()), "overflow": each * overflow}
        images = [(f"{step}{part}.jpg",) for part in "ab"[: len(losses)]]
        monitor.add(step, images, {"loss": loss, "loss_box": each, "loss_mask": loss} | flags)
    monitor.collect()
    return monitor.pop_means()


def test_a_skipped_step_is_reported_with_its_own_images_and_left_out_of_the_mean(caplog):
    assert watch([[0.0, 2.0], [1.0, NAN], [3.0, 3.0]]) == {"loss": 2, "loss_box": 1, "loss_mask": 2, "skipped": 1}
    assert "step 2, on 2b.jpg: loss_mask was not finite" in caplog.text


@pytest.mark.parametrize(("steps", "last"), [([[NAN]] * 9, 5), ([[1.0], [NAN]] * 9, 10)])
def test_divergence_names_the_loss_and_the_images(steps, last):
    with pytest.raises(RunError, match=rf"(?s)loss_mask was not finite.*step {last}, on {last}a\.jpg.*optimizer\.lr"):
        watch(steps)


def test_rare_bad_steps_and_overflows_do_not_stop_a_run():
    assert watch(([[1.0]] * 9 + [[NAN]]) * 9)["skipped"] == 9
    assert watch([[1.0]] * 30, overflow=True)["skipped"] == 30
