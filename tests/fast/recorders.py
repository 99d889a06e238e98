"""Stand-ins for a CUDA graph on the CPU: a faithful one, and one for each way that a graph can go wrong."""

import os
import signal
import time

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from detkit.fast.graph import NoRecorder, recorder_for
from detkit.ops import nms

aten = torch.ops.aten
PRODUCTS = torch.backends.mkldnn.matmul


def would_wait(op, arguments):
    """Whether an operation would make the host wait for a GPU."""
    reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
    if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        reads = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in arguments[1])
    # Making a tensor from Python's numbers is a copy from pageable memory, which waits too.
    return bool(reads) or op is aten.lift_fresh.default or op.namespace == "torchvision"


@torch.library.custom_op("tests::batched_nms", mutates_args=())
def nms_as_one_op(boxes: torch.Tensor, valid: torch.Tensor, iou: float) -> torch.Tensor:
    return nms.batched_nms(boxes, valid, iou)


class Tape(TorchDispatchMode):
    """Like a graph, it repeats the same operations with the same numbers on the same memory, and runs no Python."""

    def __init__(self):
        super().__init__()
        self.entries = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        assert not would_wait(op, arguments), f"{op} cannot be captured"
        inputs = tree_map_only(torch.Tensor, torch.Tensor.detach, (arguments, options or {}))
        result = op(*arguments, **options or {})
        if not op.is_view and torch.Tag.inplace_view not in op.tags:
            memory = tree_map_only(torch.Tensor, torch.Tensor.detach, result)
            self.entries.append((op, *inputs, memory, PRODUCTS.fp32_precision))
        return result

    @torch.no_grad()
    def replay(self):
        for op, arguments, options, memory, precision in self.entries:
            # A graph keeps the kernels that were chosen as it was recorded, and `fast_products` chooses others.
            earlier, PRODUCTS.fp32_precision = PRODUCTS.fp32_precision, precision
            result = op(*arguments, **options)
            PRODUCTS.fp32_precision = earlier
            for old, new in zip(tree_leaves(memory), tree_leaves(result), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class TapeRecorder(NoRecorder):
    def __init__(self, device):
        pass

    def record(self, function):
        with Tape() as tape:
            result = function()
        return result, lambda: tape.replay() or result


def faithful(device):
    return recorder_for(device) if device.type == "cuda" else TapeRecorder(device)


class Faulty(NoRecorder):
    """Call it with a device, as `recorder_for`."""

    def __init__(self, fault):
        self.fault = fault

    def __call__(self, device):
        return self

    def record(self, function):
        if self.fault == "error":
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        if self.fault == "crash":
            os.kill(os.getpid(), signal.SIGSEGV)
        if self.fault == "hang":
            time.sleep(600)
        result = function()
        return result, lambda: result if self.fault == "stale" else time.sleep(0.2) or function()
