"""Times each op against what torchvision's Mask R-CNN does for the same job, taking turns.

    python -m scripts.benchmark_ops [--images 8] [--device cuda]

The sizes are those of a training step at 800 x 1344. Each side gets its inputs in its own layout
beforehand.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision import ops
from torchvision.models.detection._utils import Matcher  # torchvision has no public name for it
from torchvision.models.detection.roi_heads import project_masks_on_boxes

from detkit.engine.device import choose_device, describe_device
from detkit.fast.precision import DTYPES, device_precision
from detkit.models.roi_heads.roi_head import pyramid_level
from detkit.ops.bilinear import Grid
from detkit.ops.dispatch import Ops
from detkit.ops.selftest import examples
from detkit.ops.selftest.examples import PRODUCTION, Scene, moved
from detkit.structures.pyramid import Pyramid
from scripts.peers.twins import whole_masks

Job = Callable[[], object]


class Race(NamedTuple):
    """One job, as detkit does it and as torchvision does."""

    name: str
    ours: Job
    theirs: Job


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--images", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=20)
    options = parser.parse_args()

    device = choose_device(options.device)
    scene = PRODUCTION._replace(images=options.images)
    our_ops = Ops("cuda" if device.type == "cuda" else "portable")
    where = f"{describe_device(device)}, ops={our_ops.choice}"
    print(f"{scene.images} images on {where}, medians of {options.repeats}")

    for make_races in (roi_align, nms, matching, mask_targets):
        for race in make_races(our_ops, scene, device):
            run(race, options.repeats, device)


def run(race: Race, repeats: int, device: torch.device) -> None:
    """Time both sides in turns, and print their medians."""
    our_times = []
    their_times = []
    for _ in range(1 + repeats):
        our_times.append(milliseconds(race.ours, device))
        their_times.append(milliseconds(race.theirs, device))

    ours = median(our_times[1:])  # the first turn warms up
    theirs = median(their_times[1:])
    times = f"detkit {ours:8.3f} ms, torchvision {theirs:8.3f} ms"
    print(f"{race.name:32} {times}: {theirs / ours:5.2f}x")


def milliseconds(job: Job, device: torch.device) -> float:
    start = time.perf_counter()
    job()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return 1000 * (time.perf_counter() - start)


def roi_align(our_ops: Ops, scene: Scene, device: torch.device) -> Iterator[Race]:
    """The box head's pooling, with the choice of each RoI's level, and its backward pass."""
    dtype = DTYPES[device_precision(device)]
    grid = Grid(7, 7, 2, aligned=False)
    pyramid, boxes, image, *_ = moved(examples.pool_rois(scene, dtype), device)

    maps = _torchvision_maps(pyramid)
    pooler = ops.MultiScaleRoIAlign(list(maps), output_size=7, sampling_ratio=2)
    sizes = [(scene.height, scene.width)] * scene.images

    def ours() -> Tensor:
        level = pyramid_level(boxes, len(pyramid.levels))
        return our_ops.pool_rois(pyramid, boxes, image, level, grid)

    def theirs() -> Tensor:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            return pooler(maps, list(boxes.split(scene.rois)), sizes)

    yield Race(f"RoIAlign, {dtype}", ours, theirs)

    our_backward = _backward(ours(), [pyramid.pixels])
    their_backward = _backward(theirs(), list(maps.values()))
    yield Race("RoIAlign backward", our_backward, their_backward)


def nms(our_ops: Ops, scene: Scene, device: torch.device) -> Iterator[Race]:
    """The RPN's NMS, within each level of each image."""
    # A row of `boxes` holds the proposals of one level of one image, by falling score.
    boxes, valid, iou = moved(examples.batched_nms(scene), device)
    level_count = len(boxes) // scene.images
    levels = torch.arange(level_count, device=device)[:, None].expand(-1, scene.proposals)
    scores = -torch.arange(scene.proposals, device=device).float().expand_as(levels)

    their_inputs = []
    for image_boxes, is_valid in zip(boxes.split(level_count), valid.split(level_count), strict=True):
        their_inputs.append((image_boxes[is_valid], scores[is_valid], levels[is_valid]))

    yield Race(
        "NMS",
        ours=lambda: our_ops.batched_nms(boxes, valid, iou),
        theirs=lambda: [ops.batched_nms(*inputs, iou) for inputs in their_inputs],
    )


def matching(our_ops: Ops, scene: Scene, device: torch.device) -> Iterator[Race]:
    """The matching of the RPN's anchors to the ground truth."""
    anchors, boxes, valid, crowd, our_matcher = moved(examples.match_boxes(scene), device)
    their_matcher = Matcher(*our_matcher)
    ground_truth = [boxes[image, valid[image]] for image in range(scene.images)]

    yield Race(
        "matching",
        ours=lambda: our_ops.match_boxes(anchors, boxes, valid, crowd, our_matcher),
        theirs=lambda: [their_matcher(ops.box_iou(truth, anchors[0])) for truth in ground_truth],
    )


def mask_targets(our_ops: Ops, scene: Scene, device: torch.device) -> Iterator[Race]:
    """The cropping of the ground-truth masks to the foreground RoIs."""
    grid = Grid(28, 28, 0, aligned=False)
    pixels, windows, sizes, boxes, _ = moved(examples.crop_masks(scene, grid), device)

    # torchvision takes each image's whole masks, its RoIs, and the object that each RoI matches.
    object_windows, roi_object = windows.unique(dim=0, return_inverse=True)
    masks = whole_masks(pixels, object_windows, (scene.height, scene.width))
    roi_image = roi_object // scene.objects
    their_inputs = []
    for image, image_masks in enumerate(masks.split(scene.objects)):
        in_image = roi_image == image
        their_inputs.append((image_masks, boxes[in_image], roi_object[in_image] % scene.objects))

    yield Race(
        "mask targets",
        ours=lambda: our_ops.crop_masks(pixels, windows, sizes, boxes, grid),
        theirs=lambda: [project_masks_on_boxes(*inputs, 28) for inputs in their_inputs],
    )


def _torchvision_maps(pyramid: Pyramid) -> dict[str, Tensor]:
    """Copies of the four levels that RoIs are pooled from, each as contiguous [B, C, h, w]."""
    maps = pyramid.over(pyramid.pixels.detach()).maps[:4]
    return {str(index): level.contiguous().requires_grad_() for index, level in enumerate(maps)}


def _backward(output: Tensor, inputs: list[Tensor]) -> Job:
    gradient = torch.randn_like(output)

    def backward() -> object:
        return torch.autograd.grad(output, inputs, gradient, retain_graph=True, allow_unused=True)

    return backward


if __name__ == "__main__":
    main()
