"""Checks each op, and the primitives of the anchor and RoI sampler, against the CPU."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from detkit.doctor.verdict import Verdict, attempt
from detkit.errors import DetkitError
from detkit.fast.precision import DTYPES, device_precision
from detkit.models.sampling import random_keys, sample
from detkit.ops.cuda.compiler import nvrtc_version
from detkit.ops.cuda.kernel import is_nvidia
from detkit.ops.dispatch import BATCHED_NMS, CROP_MASKS, MATCH_BOXES, POOL_ROIS, Op, Ops, kernel_fault
from detkit.ops.selftest import reference
from detkit.ops.selftest.comparison import CPU, Implementation, disagreement, results
from detkit.ops.selftest.examples import Scene

REFERENCES: dict[Op, Implementation] = {
    POOL_ROIS: reference.pool_rois,
    BATCHED_NMS: reference.batched_nms,
    MATCH_BOXES: reference.match_boxes,
    CROP_MASKS: reference.crop_masks,
}


def check_ops(device: torch.device, scene: Scene, fix: str) -> Iterator[Verdict]:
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

    wrong = []
    for name, (found, expected) in primitives.items():
        if not np.array_equal(found.cpu(), expected):
            wrong.append(name)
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
    if op is not POOL_ROIS:
        return [torch.float32]
    training_dtype = DTYPES[device_precision(device)]
    if training_dtype == torch.float32:
        return [torch.float32]
    return [torch.float32, training_dtype]
