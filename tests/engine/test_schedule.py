import pytest

from detkit.config.resolver import load_config
from detkit.engine.schedule import Schedule


def schedule(name, images, *overrides):
    train = load_config(name, overrides).train
    return Schedule.of(train, -(-images // train.batch_size))


def test_the_standard_recipe_on_coco():
    coco = schedule("mask_rcnn_r50_fpn", 118_287)
    assert (coco.steps, coco.milestones) == (12 * 7393, [8 * 7393, 11 * 7393])
    assert 950 < coco.warmup_steps < 1050
    rates = [coco.rate(step) for step in (coco.warmup_steps, 8 * 7393, 8 * 7393 + 1, coco.steps)]
    assert rates == pytest.approx([0.02, 0.02, 0.002, 0.0002])


def test_the_rate_follows_the_batch_unless_it_is_given():
    assert schedule("mask_rcnn_r50_fpn", 100, "train.batch_size=2").peak_lr == 0.0025
    assert schedule("mask_rcnn_r50_fpn", 100, "train.batch_size=2", "train.optimizer.lr=0.01").peak_lr == 0.01


@pytest.mark.parametrize("steps", [1, 2, 3, 100])
def test_the_schedule_fits_any_length(steps):
    short = schedule("mask_rcnn_r18_small", 61, f"train.max_steps={steps}")
    rates = [short.rate(step) for step in range(1, steps + 1)]
    assert short.steps == steps and min(rates) > 0 and max(rates) == pytest.approx(3e-4)
    assert short.evaluates(steps)


def test_an_extension_warms_up_to_the_longer_runs_rate():
    longer = schedule("mask_rcnn_r18_small", 61, "train.max_steps=200")
    extended = Schedule.of(longer.config, longer.epoch_steps, extended_at=100)
    shares = [extended.rate(step) / longer.rate(step) for step in (101, 105, 110, 200)]
    assert shares == pytest.approx([0.1, 0.5, 1, 1])


def test_the_rate_follows_the_larger_of_the_steps_share_and_the_times():
    stated = schedule("mask_rcnn_r18_small", 61, "train.max_steps=200")
    assert stated.rate(100, time_share=0.25) == stated.rate(100)
    assert stated.rate(100, time_share=0.75) == stated.rate(150) < stated.rate(100)
