"""A step as CUDA graphs, on a real GPU or within tests/simulated_gpu."""

import copy
from dataclasses import replace

import pytest
import torch
from torch.nn import functional as F

from detkit.config.resolver import load_config
from detkit.config.train import OptimizerConfig, TrainConfig
from detkit.engine.fast_step.buckets import Buckets, copy_into, static_batch
from detkit.engine.fast_step.step import GraphedStep, check_step_graphs
from detkit.engine.optimizer import Optimizer
from detkit.engine.train_step import StepSettings, TrainStep
from detkit.fast.check import GraphMismatch
from detkit.memory import release_memory
from detkit.models import rpn
from detkit.weights.build import initial_model
from detkit.weights.fit import without_counters
from tests.engine.recipes import TINY, TINY_VIT
from tests.helpers import prepare, random_batch, training_batches

EVERY_HEAD = ["model.box_head.cascade_ious=[0.6]", "model.keypoint_head={convs: 1, channels: 8, pool_size: 7}"]
SGD = TrainConfig(optimizer=OptimizerConfig(type="sgd", weight_decay=1e-4, backbone_factor=0.5), ema=0.9, clip_norm=5)
MUON = TrainConfig(optimizer=OptimizerConfig(type="muon"), ema=0.9, clip_norm=1)


def model_and_batches(data, count, *overrides, recipe=TINY):
    settings = [text for text in recipe if not text.startswith(("model.box_head", "model.mask_head"))]
    settings += [f"model.box_head.{text}" for text in ("fc_channels=32", "samples=16")]
    settings += [f"model.mask_head.{text}" for text in ("convs=1", "channels=8", "pool_size=7")]
    config = load_config("quickstart", [*settings, *overrides], data)
    prepared = prepare(config)
    batches = training_batches(prepared, config)
    model = initial_model(prepared.splits.completed(config), prepared.splits.classes, None)
    model.normalise.register_forward_hook(nan_if_black)
    return model, [batches[position] for position in range(count)]


def nan_if_black(_, inputs, output):
    brightest = inputs[0].amax().float()
    return output * (brightest / brightest)


def not_finite(batch):
    return replace(batch, images=torch.zeros_like(batch.images))


def widened(batch, columns):
    return replace(batch, images=F.pad(batch.images, (0, 0, 0, columns)))


def state_of(train_step):
    return without_counters(train_step.model.state_dict() | train_step.state_dict())


def assert_replays_the_eager_step(model, steps, settings, buckets=None):
    """Returns which steps were skipped. Both start each step alike, or rounding would soon change the samples."""
    eager = TrainStep(copy.deepcopy(model).cuda(), settings)
    graphed = GraphedStep(model.cuda(), settings, buckets or Buckets.survey(one for step in steps for one in step))
    tolerance = {"atol": 1e-5, "rtol": 1e-4} if settings.precision == "fp32" else {"atol": 2e-3, "rtol": 3e-2}
    rows = []
    for number, step in enumerate(steps, 1):
        eager.model.load_state_dict(model.state_dict())
        eager.load_state_dict(graphed.state_dict())
        batches, rate = [batch.to("cuda") for batch in step], 1e-3 * number
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            rows.append((graphed(batches, rate), eager(batches, rate)))
        torch.testing.assert_close(state_of(graphed), state_of(eager), **tolerance)
    for found, expected in rows:  # only now, as the monitor reads them
        torch.testing.assert_close(found, expected, equal_nan=True, **tolerance)
    return [number for number, (found, _) in enumerate(rows) if found["skipped"].all()]


@pytest.mark.gpu
def test_replays_give_the_eager_steps_losses_and_weights(shapes):
    model, batches = model_and_batches(shapes, 6, *EVERY_HEAD)
    batches[3] = not_finite(batches[3])
    assert assert_replays_the_eager_step(model, [[batch] for batch in batches], StepSettings(SGD)) == [3]


@pytest.mark.gpu
def test_a_vit_with_drop_path_replays(shapes):
    model, batches = model_and_batches(shapes, 4, recipe=TINY_VIT)
    assert assert_replays_the_eager_step(model, [[batch] for batch in batches], StepSettings(SGD)) == []


@pytest.mark.gpu
def test_float16_replays_with_its_loss_scale(shapes):
    model, batches = model_and_batches(shapes, 3)
    assert 2 not in assert_replays_the_eager_step(model, [[batch] for batch in batches], StepSettings(SGD, "fp16"))


@pytest.mark.gpu
def test_micro_batches_add_up_across_buckets_and_eager_steps(shapes):
    model, batches = model_and_batches(shapes, 3)
    wide, rare = [widened(batch, 32) for batch in batches], widened(batches[0], 64)
    buckets = Buckets.survey(batches + wide)
    targets = batches[1].targets
    too_many_pixels = replace(targets.masks, pixels=F.pad(targets.masks.pixels, (0, buckets.capacity.mask_pixels)))
    crowded = replace(batches[1], targets=replace(targets, masks=too_many_pixels))
    steps = [*zip(batches, wide, strict=True), [rare, batches[2]], [crowded, wide[0]]]
    assert not assert_replays_the_eager_step(model, steps, StepSettings(SGD), buckets)


@pytest.mark.gpu
def test_released_graphs_give_their_memory_back_and_the_steps_go_on(shapes):
    model, batches = model_and_batches(shapes, 3)
    step = GraphedStep(model.cuda(), StepSettings(SGD), Buckets.survey(batches))
    for batch in batches[:2]:
        step([batch.to("cuda")], 1e-3)
    release_memory()
    with_graphs = torch.cuda.memory_reserved()

    assert step.release_graphs() and torch.cuda.memory_reserved() < with_graphs
    assert not step([batches[2].to("cuda")], 1e-3)["skipped"].any() and not step.release_graphs()


@pytest.mark.gpu
@pytest.mark.parametrize(("planted", "what"), [(None, None), ("seed", "gradients"), ("learning rate", "updates")])
def test_the_check_passes_sound_graphs_and_finds_a_value_from_python(planted, what, shapes, monkeypatch):
    model, batches = model_and_batches(shapes, 2)
    latest = {}

    def noting_the_seed(step, batches, own=TrainStep.accumulate_gradients):
        latest["seed"] = batches[0].seed
        return own(step, batches)

    def noting_the_rate(step, rate, own=TrainStep.update):
        latest["rate"] = rate
        return own(step, rate)

    def step_at_pythons_rate(optimizer, lr, *rest, own=Optimizer.step):
        return own(optimizer, torch.full_like(lr, latest["rate"]), *rest)

    monkeypatch.setattr(TrainStep, "accumulate_gradients", noting_the_seed)
    monkeypatch.setattr(TrainStep, "update", noting_the_rate)
    if planted == "seed":
        monkeypatch.setattr(rpn, "sample", lambda *given, own=rpn.sample: own(*given[:3], latest["seed"]))
    elif planted:
        monkeypatch.setattr(Optimizer, "step", step_at_pythons_rate)

    found = None
    try:
        check_step_graphs(model, StepSettings(MUON, "fp16"), Buckets.survey(batches))
    except GraphMismatch as mismatch:
        found = str(mismatch).split()[1]
    assert found == what


def test_a_bucket_is_a_shape_that_comes_twice():
    common, rare = random_batch(), random_batch(sizes=[(32, 32)] * 2, objects=[9, 0])
    buckets = Buckets.survey([common, rare, common, common])
    assert buckets.shares == {(2, 128, 128, 3): 0.75} and buckets.capacity.objects == 18


def test_nothing_is_left_of_the_batch_before():
    full, sparse = random_batch(objects=(5, 4)), random_batch(objects=(1, 0), seed=1)
    buckets = Buckets.survey([full, full])
    used, fresh = (static_batch((2, 128, 128, 3), buckets.capacity, torch.device("cpu")) for _ in range(2))
    for static, batch in ((used, full), (used, sparse), (fresh, sparse)):
        copy_into(static, batch)
    torch.testing.assert_close(used.tensors(), fresh.tensors(), atol=0, rtol=0)
    assert used.targets.valid.sum() == 1 and used.seed == 7
