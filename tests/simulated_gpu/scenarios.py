"""What test_simulator.py runs on a simulated GPU. It calls the functions named, and prints their results as JSON."""

import gc
import json
import os
import subprocess
import sys
from unittest.mock import patch

import torch
from torch import distributed as dist

import detkit
from detkit.data.loading.loader import copied_ahead
from detkit.models.roi_heads.foreground import compact
from detkit.ops import dispatch
from detkit.ops.cuda.nms import batched_nms
from tests.simulated_gpu.device import streams
from tests.simulated_gpu.device.runtime import take_memory

GPU = torch.device("cuda", 0)
MIB = 2**20
# Without torch, which takes seconds to import.
PRINT_FREE_BYTES = """
import ctypes
free, total = ctypes.c_size_t(), ctypes.c_size_t()
ctypes.CDLL(None).cudaMemGetInfo(ctypes.byref(free), ctypes.byref(total))
print(free.value)
"""


def tiny_model(*overrides):
    torch.manual_seed(0)
    return detkit.build_model("quickstart", ["thing"], overrides)


def tiny_batch():
    images = list(torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0)))
    target = {
        "boxes": torch.tensor([[8.0, 8.0, 40.0, 48.0]]),
        "labels": torch.tensor([1]),
        "masks": torch.ones(1, 64, 64, dtype=torch.bool),
    }
    return detkit.make_batch(images, [target, target], num_classes=2, seed=7)


def in_a_child(code):
    return subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, text=True).stdout


def losses_on_both():
    """A step's loss and gradient norm, on the CPU and through the kernels."""
    figures = []
    for device in ("cpu", GPU):
        model = tiny_model().to(device)
        with patch.object(dispatch, "check_kernel", return_value=None):  # this comparison takes its place
            loss = sum(model(tiny_batch().to(device)).values())
        loss.backward()
        norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])
        figures.append([loss.item(), norm.item()])
    return figures


def portable_nms():
    boxes = torch.tensor([[[0.0, 0, 10, 10], [0, 0, 10, 11], [20, 20, 30, 30]]], device=GPU)
    valid = torch.ones(1, 3, dtype=torch.bool, device=GPU)
    return dispatch.Ops("portable").batched_nms(boxes, valid, 0.5)[0].tolist()


def step_with_a_cpu_tensor():
    model = tiny_model("ops=portable").to(GPU)
    layer = next(module for module in model.rpn.head.modules() if isinstance(module, torch.nn.Conv2d))
    layer.register_forward_pre_hook(lambda _, inputs: inputs[0] + torch.zeros(1))
    model(tiny_batch().to(GPU))


def prefetch(use=torch.amax):
    for batch in copied_ahead((tiny_batch().pin_memory() for _ in range(5)), GPU):
        use(batch.images)
    torch.cuda.synchronize()


def prefetch_without_waiting():
    with patch.object(torch.cuda.Stream, "wait_event"):
        prefetch()


def prefetch_without_record_stream():
    with patch.object(torch.Tensor, "record_stream"):
        prefetch(use=torch.amin)


def halves_on_two_streams():
    first, second = torch.empty(2, 100, device=GPU)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        first.fill_(1)
    second.fill_(2)
    torch.cuda.synchronize()


def kernel_on_the_middle_of_a_tensor():
    boxes = torch.zeros(3, 8, 4, device=GPU)
    valid = torch.ones(1, 8, dtype=torch.bool, device=GPU)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        boxes[1, -1].fill_(1)
    batched_nms(boxes[1:2], valid, 0.5)
    torch.cuda.synchronize()


def fault_in_a_child():
    in_a_child("from tests.simulated_gpu.device.runtime import report_fault; report_fault('one in a child')")


def foreach_on_unlike_tensors():
    square = torch.zeros(3, 3, device=GPU)
    torch._foreach_add_([square.clone(), square.clone()], [square, square.T])


def replays():
    """A capture changes neither a tensor, nor BatchNorm's statistics, nor the generator."""
    norm = torch.nn.BatchNorm2d(1, momentum=1e-3).to(GPU)
    thousands = torch.full((2, 1, 2, 2), 1000.0, device=GPU)
    torch.cuda.manual_seed(0)
    expected = [torch.rand(4, device=GPU).tolist() for _ in range(3)]

    torch.cuda.manual_seed(0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        norm(thousands)
        drawn = torch.rand(4, device=GPU)
    after_capture = norm.running_mean.item() + norm.num_batches_tracked.item()

    draws = []
    for _ in range(3):
        graph.replay()
        draws.append(drawn.tolist())
    return {
        "after capture": after_capture,
        "after replays": round(norm.running_mean.item()),
        "draws as without a graph": draws == expected and draws[0] != draws[1],
    }


def tapes():
    """How many tapes are left of ten graphs that are gone."""
    number = torch.zeros(1, device=GPU)
    for _ in range(10):
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            number += 1
    return len(streams.tapes)


def work_beside_a_capture():
    number = torch.zeros(1, device=GPU)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), torch.cuda.stream(torch.cuda.default_stream()):
        number.neg()


def read_in_a_capture():
    """The errors of the mask head's count, and then of the capture."""
    wanted = torch.ones(2, 8, dtype=torch.bool, device=GPU)
    errors = []
    try:
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            try:
                compact(wanted)
            except RuntimeError as error:
                errors.append(str(error))
    except RuntimeError as error:
        errors.append(str(error))
    return errors


def stray_context():
    """Works on GPU 2, only looks at GPU 1, and pins memory without saying for which GPU."""
    torch.zeros(1).pin_memory()
    torch.ones(1, device="cuda:2")
    second = torch.cuda.get_device_properties(1)
    return [second.name, [second.major, second.minor], second.total_memory // MIB]


def held(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device=GPU)


def free_mib():
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0] // MIB


def fits(mib):
    try:
        held(mib)
    except torch.OutOfMemoryError:
        return False
    return True


def memory():
    free = free_mib()
    results = {"free": free, "all of it fits": fits(free), "more fits": fits(free + 1)}
    take_memory(1000)
    results["free beside another program"] = free_mib()
    _kept = held(500)
    results["free for a child"] = int(in_a_child(PRINT_FREE_BYTES)) // MIB
    results["free after the child"] = free_mib()
    return results


def spill():
    _kept = held(5000)
    return {"free": free_mib()}


def dry_model():
    settings = ["samples=384", "positive_fraction=0.25", "max_detections=64"]
    model = tiny_model(*(f"model.box_head.{setting}" for setting in settings)).to(GPU)
    rois = []
    model.mask_head.convs.register_forward_pre_hook(lambda _, inputs: rois.append(len(inputs[0])))
    batch = tiny_batch().to(GPU)
    loss = sum(model(batch).values())
    loss.backward()
    model.eval().detect(batch)
    return {"is finite": loss.isfinite().item(), "rois in training": rois[0], "rois in detection": rois[1]}


def sum_over_ranks():
    rank = int(os.environ["LOCAL_RANK"])
    torch.cuda.set_device(rank)
    dist.init_process_group("gloo")
    total = torch.full((1,), rank + 1.0, device="cuda")
    dist.all_reduce(total)
    dist.destroy_process_group()
    return total.item()


if __name__ == "__main__":
    gc.freeze()  # or each capture, and the exit, would search all that torch has imported
    print(json.dumps({name: globals()[name]() for name in sys.argv[1:]}))
