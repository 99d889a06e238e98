"""Picks out the few RoIs that the mask and keypoint heads run on."""

from typing import NamedTuple

import torch
from torch import Tensor

from detkit.models.box_head import Rois

# cuDNN plans each new shape afresh, so on a GPU the number of RoIs is rounded up to a multiple of this.
GPU_ROI_STEP = 64


class Selection(NamedTuple):
    """R RoIs, from all images."""

    boxes: Tensor  # [R, 4]
    image: Tensor  # int64 [R]
    objects: Tensor  # int64 [R]: within its image
    counts: Tensor  # bool [R]: false for those that only round the number up


def select_positives(rois: Rois, usable: Tensor) -> Selection:
    """The positive RoIs whose object is `usable` [B, G]."""
    wanted = rois.samples.positive & usable.gather(1, rois.objects)
    image, slot = compact(wanted)
    return Selection(rois.boxes[image, slot], image, rois.objects[image, slot], wanted[image, slot])


def compact(wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The image and slot of everything `wanted` [B, S], then of a few others that round the number up.

    This is the one place where a training step waits for the GPU: running the heads on every slot would be
    slower. The result is never empty, so every parameter gets a gradient at every step.
    """
    count = torch.sym_max(wanted.sum().item(), 1)  # in a form that ONNX export can trace
    if wanted.is_cuda:
        count = -(-count // GPU_ROI_STEP) * GPU_ROI_STEP
    order = wanted.flatten().to(torch.uint8).argsort(descending=True, stable=True)[:count]
    return order // wanted.shape[1], order % wanted.shape[1]
