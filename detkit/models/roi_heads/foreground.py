"""Picks out the few RoIs that the mask and keypoint heads run on."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from detkit.models.sampling import SampledBoxes

# cuDNN plans each new shape afresh, so on a GPU the number of RoIs is a multiple of this.
GPU_ROI_STEP = 64


class ForegroundRois(NamedTuple):
    """The R foreground RoIs of all images. `[rois.image, rois.objects]` indexes `batch.targets`."""

    boxes: Tensor  # float32 [R, 4]
    image: Tensor  # int64 [R]: its image in the batch
    objects: Tensor  # int64 [R]: its ground truth in that image
    valid: Tensor  # bool [R]: false for the RoIs that only round the number up


def select_foreground(rois: SampledBoxes, is_annotated: Tensor, capacity: int | None = None) -> ForegroundRois:
    """Pick the foreground RoIs whose object `is_annotated` [B, G] with a mask or keypoints.

    `capacity` is as for `compact`.
    """
    wanted = rois.samples.positive & is_annotated.gather(1, rois.objects)
    image, slot = compact(wanted, capacity)
    return ForegroundRois(
        boxes=rois.boxes[image, slot],
        image=image,
        objects=rois.objects[image, slot],
        valid=wanted[image, slot],
    )


def compact(wanted: Tensor, capacity: int | None = None) -> tuple[Tensor, Tensor]:
    """Find the image [R] and slot [R] of all that is `wanted` [B, S], then of others to round R up.

    With a `capacity`, the most that can be wanted, R is always that. Without one they are counted,
    which is the one place where a step waits for the GPU. R is never 0, so every parameter gets a
    gradient.
    """
    count = capacity or _rounded_count(wanted)
    wanted_first = wanted.flatten().to(torch.uint8).argsort(descending=True, stable=True)
    chosen = wanted_first[:count]

    slots = wanted.shape[1]
    return chosen // slots, chosen % slots


def every_slot(table: Tensor) -> tuple[Tensor, Tensor]:
    """List the image [B * S] and slot [B * S] of each entry of a table [B, S]."""
    positions = torch.arange(table.numel(), device=table.device)
    slots = table.shape[1]
    return positions // slots, positions % slots


def _rounded_count(wanted: Tensor) -> int:
    count: Any = torch.sym_max(wanted.sum().item(), 1)  # a `max` that ONNX export can trace
    if not wanted.is_cuda:
        return count
    steps = (count + GPU_ROI_STEP - 1) // GPU_ROI_STEP
    return steps * GPU_ROI_STEP
