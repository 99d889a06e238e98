"""Checks that the device computes what the CPU does: each op, the sampler's primitives and a training step.

The checks run at production size, since some faults only show on large tensors.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from detkit.config.resolver import load_config
from detkit.data.interop.tensor_lists import as_sample
from detkit.data.loading.collate import collate
from detkit.doctor.machine import REINSTALL_TORCH, CheckResult, attempt
from detkit.engine.device import choose_device, describe_device, install_advice, query_gpu, unseen_gpu_error
from detkit.engine.train_step import StepSettings, TrainStep
from detkit.errors import DetkitError
from detkit.fast.precision import DTYPES, device_precision
from detkit.models.sampling import random_keys, sample
from detkit.ops.cuda.compiler import nvrtc_version
from detkit.ops.cuda.kernel import is_nvidia
from detkit.ops.dispatch import BATCHED_NMS, CROP_MASKS, MATCH_BOXES, POOL_ROIS, Op, Ops, kernel_fault
from detkit.ops.selftest import reference
from detkit.ops.selftest.comparison import CPU, Implementation, disagreement, results
from detkit.ops.selftest.examples import PRODUCTION, Scene, random_boxes
from detkit.structures.batch import Batch
from detkit.structures.category import Category
from detkit.weights.build import initial_model

LEARNING_RATE = 1e-3
PLAINEST = ["ops=portable", "model.rpn.sparse_backward=false"]


def check_compute(device_name: str, scene: Scene = PRODUCTION) -> Iterator[CheckResult]:
    """Check a device such as "auto" or "cuda:1", then each op on it, and then a training step."""
    # Reinstalling from PyPI could replace the one build that runs on this GPU.
    gpu_fix = install_advice(query_gpu())
    device_result = attempt("device", partial(_check_device, device_name), gpu_fix)
    yield device_result
    if device_result.status == "failed":
        return

    device = choose_device(device_name)
    fix = gpu_fix if device.type == "cuda" else REINSTALL_TORCH
    yield from check_ops(device, scene, fix)
    yield attempt("sampler", partial(check_sampler, device, scene), fix)

    step_result = attempt("training step", partial(check_step, device, scene), fix)
    yield step_result
    if step_result.status == "ok":  # a broken device may not even tell its name
        graphs = "after their check, in long jobs" if is_nvidia(device) else "no, they need an NVIDIA GPU"
        yield CheckResult("fast paths", "ok", f"precision: {device_precision(device)}; CUDA graphs: {graphs}")


def _check_device(name: str) -> str:
    device = choose_device(name)
    unseen = unseen_gpu_error() if name == "auto" else None
    if unseen:
        raise unseen

    ones = torch.ones(64, 64, device=device)
    if (ones @ ones).sum().item() != 64**3:
        raise DetkitError(f"{describe_device(device)} gets a matrix product wrong")

    if device.type == "cpu":
        return describe_device(device)
    gpu = torch.cuda.get_device_properties(device)
    memory = f"{gpu.total_memory / 2**30:.0f} GiB"
    runtime = f"CUDA {torch.version.cuda}" if is_nvidia(device) else f"ROCm {torch.version.hip}"
    return f"{describe_device(device)}, sm_{gpu.major}{gpu.minor}, {memory}, {runtime}"


REFERENCES: dict[Op, Implementation] = {
    POOL_ROIS: reference.pool_rois,
    BATCHED_NMS: reference.batched_nms,
    MATCH_BOXES: reference.match_boxes,
    CROP_MASKS: reference.crop_masks,
}


def check_ops(device: torch.device, scene: Scene, fix: str) -> Iterator[CheckResult]:
    """Check each op on a device. `fix` is for the faults that do not bring their own.

    A faulty kernel is only a warning, since the portable implementation takes over.
    """
    has_kernels = is_nvidia(device)
    if has_kernels:
        yield attempt("NVRTC", nvrtc_version, fix, on_fault="warning")
    for op in REFERENCES:
        if has_kernels:
            check = partial(_check_kernel, op, device)
            yield attempt(f"{op.name} kernel", check, fix, on_fault="warning")
        yield attempt(op.name, partial(_check_op, op, device, scene), fix)


def check_sampler(device: torch.device, scene: Scene) -> str:
    """Check sampling and the ops that it is made of, on as many elements as there are anchors."""
    count = scene.anchors
    keys = random_keys(torch.arange(count), 0)
    order = np.argsort(keys.numpy())
    states = (torch.arange(count) % 3 - 1)[None]  # ignored, negative and positive in turn
    device_keys = keys.to(device)
    device_order = torch.from_numpy(order).to(device)

    def sampled(states: torch.Tensor) -> torch.Tensor:
        return sample(states, 256, 0.5, 0).index

    # name: (found on the device, expected)
    primitives: dict[str, tuple[torch.Tensor, Any]] = {
        "integer hashing": (random_keys(torch.arange(count, device=device), 0), keys),
        "sort": (device_keys.sort(stable=True).indices, order),
        "topk": (device_keys.topk(scene.proposals).indices, order[::-1][: scene.proposals]),
        "gather": (device_keys.gather(0, device_order), keys.numpy()[order]),
        # detkit's sampler does without it, but a user's own training loop may not.
        "randperm": (torch.randperm(count, device=device).cpu().sort().values, np.arange(count)),
        "sampling": (sampled(states.to(device)), sampled(states)),
    }

    wrong = [name for name, (found, expected) in primitives.items() if not np.array_equal(found.cpu(), expected)]
    if wrong:
        raise DetkitError(f"wrong results from {', '.join(wrong)}, on {count:,} elements")
    return f"{', '.join(primitives)} are right on {count:,} elements"


def _check_kernel(op: Op, device: torch.device) -> str:
    for dtype in _dtypes(op, device):
        if fault := kernel_fault(op, device, dtype):
            what = f"{fault.what}; the slower portable implementation is used instead"
            raise DetkitError(what, fix=fault.fix)
    return "compiles, and agrees with the portable implementation"


def _check_op(op: Op, device: torch.device, scene: Scene) -> str:
    """Compare the implementation that a model would get with the reference."""
    for dtype in _dtypes(op, device):
        implementation = Ops().dispatch(op, device, dtype)
        is_kernel = implementation is op.kernel
        for arguments in op.cases(scene, dtype):
            found = results(implementation, arguments, device)
            expected = results(REFERENCES[op], arguments, CPU)
            if difference := disagreement(found, expected):
                fix = "set ops=portable, and report it with this output" if is_kernel else ""
                raise DetkitError(f"in {dtype}, {difference} from torchvision's on the CPU", fix=fix)

    checked = "kernel" if is_kernel else "portable implementation"
    return f"the {checked} agrees with torchvision's on the CPU"


def _dtypes(op: Op, device: torch.device) -> list[torch.dtype]:
    """The types that an op meets in training. Only RoIAlign reads features; boxes are float32."""
    in_training = DTYPES[device_precision(device)] if op is POOL_ROIS else torch.float32
    return list(dict.fromkeys([torch.float32, in_training]))


def check_step(device: torch.device, scene: Scene) -> str:
    """Compare a step's losses and gradient norm with the CPU's, in float32 and in training's type.

    The anchors, proposals and RoIs are as many as `scene` says. The network is narrow, so that the
    CPU keeps up.
    """
    batch = _draw_batch(scene)
    expected = _run_step(batch, scene, CPU, "fp32", PLAINEST)
    for precision in {"fp32", device_precision(device)}:
        found = _run_step(batch, scene, device, precision, overrides=[])
        for name, value in expected.items():
            if not _is_close(name, found[name], value):
                what = f"in {precision}, {name} is {found[name]:.4g}, but {value:.4g} on the CPU"
                raise DetkitError(what)

    size = f"{scene.anchors:,} anchors and {scene.proposals} proposals"
    return f"losses and gradient agree with the CPU's, on {size}"


def _is_close(name: str, found: float, expected: float) -> bool:
    # Rounding swaps a few proposals of nearly equal score, so other RoIs are sampled. It changes no
    # sampled anchor, so the RPN's losses must agree more closely.
    if "rpn" in name:
        return math.isclose(found, expected, rel_tol=0.02)
    return math.isclose(found, expected, rel_tol=0.2, abs_tol=0.05)


def _run_step(
    batch: Batch, scene: Scene, device: torch.device, precision: str, overrides: list[str]
) -> dict[str, float]:
    """Train a new model for one step. Returns its losses and its gradient's norm, by name."""
    sizes = [
        f"model.rpn.train_proposals={{per_level: {scene.proposals}, per_image: {scene.proposals}}}",
        f"model.box_head.samples={scene.rois}",
    ]
    config = load_config("quickstart", [*sizes, *overrides])
    model = initial_model(config, [Category(1, "box")], None).to(device)
    train_step = TrainStep(model, StepSettings(config.train, precision))
    train_step.loss_scaler.value.fill_(1)  # float16 may overflow at a first step, which is no fault

    outputs = train_step([batch.to(device)], LEARNING_RATE)
    metrics = {name: float(value) for name, value in outputs.items()}
    del metrics["overflow"]
    was_skipped = metrics.pop("skipped")
    if was_skipped or not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise DetkitError(f"in {precision} on {device}, the step is not finite: {metrics}")
    return metrics


def _draw_batch(scene: Scene) -> Batch:
    """A batch of coloured rectangles on noise, with their boxes and masks."""
    generator = torch.Generator().manual_seed(0)
    shape = (scene.images, 3, scene.height, scene.width)
    images = torch.randint(64, shape, generator=generator, dtype=torch.uint8)
    all_boxes = random_boxes(scene, scene.objects, generator).long()

    samples = []
    for index, (image, boxes) in enumerate(zip(images, all_boxes, strict=True)):
        masks = _draw_rectangles(image, boxes, generator)
        target = {"boxes": boxes, "labels": torch.ones(len(boxes)), "masks": masks}
        samples.append(as_sample(image, target, 2, f"image {index}"))
    return collate(samples, 1, seed=0)


def _draw_rectangles(image: Tensor, boxes: Tensor, generator: torch.Generator) -> Tensor:
    """Colour each box [G, 4] in an image [3, H, W]. Returns their masks, bool [G, H, W]."""
    masks = torch.zeros(len(boxes), *image.shape[1:], dtype=torch.bool)
    for mask, (x0, y0, x1, y1) in zip(masks, boxes.tolist(), strict=True):
        colour = torch.randint(192, (3, 1, 1), generator=generator, dtype=torch.uint8)
        image[:, y0:y1, x0:x1] += colour
        mask[y0:y1, x0:x1] = True
    return masks
