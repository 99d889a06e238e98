"""A whole training step through the kernels: the same numbers, one synchronisation, and nothing left on the CPU."""

import warnings
from dataclasses import replace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from detkit.config.train import OptimizerConfig, TrainConfig
from detkit.engine.train_step import StepSettings, TrainStep
from detkit.ops import dispatch
from detkit.ops.cuda import pooling
from detkit.ops.selftest import examples
from scripts.peers.twins import CONVENTIONS
from tests.helpers import liven, needs_cuda_build, random_batch, tiny_model

aten = torch.ops.aten
SMALL = ["model.box_head.samples=16", "model.neck.channels=16"]
RECIPES = {
    "every head": [
        "model.box_head.cascade_ious=[0.6, 0.7]",
        "model.box_head.box_loss=giou",
        "model.keypoint_head={convs: 1, channels: 8, names: [a, b]}",
    ],
    "own": [],
    "torchvision's": CONVENTIONS,
    "detectron2's": ["model.roi_align.sampling_ratio=0"],
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_step_and_detection_match_the_portable_ones(recipe, device):
    outcomes, batch = [], random_batch().to(device)
    for ops in ("cuda", "portable"):
        model = liven(tiny_model(f"ops={ops}", *SMALL, *RECIPES[recipe], "model.box_head.max_detections=10")).to(device)
        with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
            found = model.detect(batch)
            figures = TrainStep(
                model, StepSettings(TrainConfig(optimizer=OptimizerConfig(type="sgd", weight_decay=0)))
            )([batch], 0.01)
        assert found.valid.all() and not figures["skipped"] and figures["loss_mask"] > 0
        outcomes.append((figures, model.state_dict(), found.scores, found.boxes / 100, found.masks))
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-4)


def would_wait(op, arguments):
    aten = torch.ops.aten
    reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
    if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        reads = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in arguments[1])
    # Making a tensor from Python's numbers is a copy from pageable memory, which waits too.
    return bool(reads) or op is aten.lift_fresh.default or op.namespace == "torchvision"


class Waits(TorchDispatchMode):
    """Lists the operations that would make the host wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.found, self.all = [], set()

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if would_wait(op, arguments):
            self.found.append(op.overloadpacket.__name__)
        self.all.add(str(op.overloadpacket))
        return op(*arguments, **options or {})


class HostReads(TorchFunctionMode):
    """The reads that are no operations on a CPU."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function.__name__ in ("tolist", "numpy", "cpu", "__array__"):
            self.waits.found.append(function.__name__)
        return function(*arguments, **options or {})


def warm_step(device, precision, *overrides, optimizer="adamw"):
    config = TrainConfig(optimizer=OptimizerConfig(type=optimizer, weight_decay=1e-4), clip_norm=1, ema=0.9)
    train_step, batch = (
        TrainStep(tiny_model(*SMALL, *overrides).to(device), StepSettings(config, precision)),
        random_batch().to(device),
    )
    train_step([batch], 1e-4)
    return lambda: train_step([batch], 1e-4)


def waits_in(step):
    with Waits() as waits, HostReads(waits):
        step()
    return waits


@pytest.mark.parametrize(
    ("recipe", "precision", "optimizer"),
    [
        ("every head", "fp32", "adamw"),
        ("torchvision's", "bf16", "sgd"),
        ("detectron2's", "fp16", "adamw"),
    ],
)
def test_a_step_waits_once(recipe, precision, optimizer, device):
    step = warm_step(device, precision, "ops=cuda", *RECIPES[recipe], optimizer=optimizer)
    waits = waits_in(step)
    assert waits.found == ["_local_scalar_dense"]
    assert {op for op in waits.all if op.startswith("detkit.")} == {
        f"detkit.{name}" for name in ("pool_rois", "pool_rois_backward", "batched_nms", "match_boxes", "crop_masks")
    }
    if device.type == "cuda":
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1


def test_the_sorting_inside_the_backward_op_does_not_wait(device):
    _, _, image, level, _ = examples.moved(examples.pool_rois(examples.SMALL, torch.float32), device)
    assert waits_in(lambda: pooling._sort_by_map(image, level, 2, 5)).found == []


def test_the_count_sees_the_portable_ops_wait():
    found = waits_in(warm_step("cpu", "fp32", "ops=portable")).found
    assert {"nonzero", "tolist", "numpy"} <= set(found)


class OnlyOnTheGpu(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if op is aten._local_scalar_dense.default:
            return 20  # the number of positive RoIs, which a pretend tensor does not have
        result = op(*arguments, **options or {})
        tensors = [leaf for leaf in tree_leaves((arguments, options, result)) if isinstance(leaf, torch.Tensor)]
        assert all(tensor.is_cuda for tensor in tensors), op
        return result


@needs_cuda_build
@pytest.mark.parametrize("recipe", RECIPES)
def test_no_cpu_tensor_slips_into_a_pass_on_a_pretend_gpu(recipe, monkeypatch):
    monkeypatch.setattr(dispatch, "kernel_fault", lambda *_: None)
    model, batch = tiny_model("model.input.channels=bgr", *RECIPES[recipe]), random_batch()
    with FakeTensorMode(), torch.no_grad():

        def pretend(shape, dtype):
            return torch.empty(shape, dtype=dtype, device="cuda")

        for module in model.modules():
            for tensors in (module._parameters, module._buffers):
                tensors.update({name: pretend(t.shape, t.dtype) for name, t in tensors.items() if t is not None})
        batch = batch.apply(lambda tensor: pretend(tensor.shape, tensor.dtype))
        with OnlyOnTheGpu():
            losses, found = model(batch), model.detect(batch)
            static = replace(batch, seed=pretend((), torch.int64))
            assert model.losses(model.features(static), static, static=True).keys() == losses.keys()
            with pytest.raises(AssertionError):
                losses["mask"] + torch.ones(())
    assert len(losses) >= 5 and found.masks.is_cuda and found.masks.shape == (2, 100, 28, 28)
