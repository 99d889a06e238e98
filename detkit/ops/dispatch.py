"""Chooses between each op's CUDA kernel and its portable implementation, for the model."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from detkit.errors import KernelError
from detkit.ops import mask_targets, matching, nms, pooling
from detkit.ops.bilinear import Grid
from detkit.ops.cuda import mask_targets as cuda_mask_targets
from detkit.ops.cuda import matching as cuda_matching
from detkit.ops.cuda import nms as cuda_nms
from detkit.ops.cuda import pooling as cuda_pooling
from detkit.ops.cuda.kernel import is_nvidia
from detkit.ops.matching import Matcher
from detkit.ops.selftest import examples
from detkit.ops.selftest.comparison import check_kernel
from detkit.structures.pyramid import Pyramid

log = logging.getLogger(__name__)


class Op(NamedTuple):
    """An op's two implementations, and the test cases on which they must agree."""

    name: str
    portable: Callable[..., Any]
    kernel: Callable[..., Any]
    cases: examples.Cases


POOL_ROIS = Op("RoIAlign", pooling.pool_rois, cuda_pooling.pool_rois, examples.pool_rois_cases)
BATCHED_NMS = Op("NMS", nms.batched_nms, cuda_nms.batched_nms, examples.batched_nms_cases)
MATCH_BOXES = Op("matching", matching.match_boxes, cuda_matching.match_boxes, examples.match_boxes_cases)
CROP_MASKS = Op("mask targets", mask_targets.crop_masks, cuda_mask_targets.crop_masks, examples.crop_masks_cases)


@dataclass(frozen=True)
class Ops:
    """The ops that a model calls, each in the implementation that the config's `ops` chooses.

    The portable implementations document the arguments in full.
    """

    choice: Literal["auto", "cuda", "portable"] = "auto"

    def pool_rois(self, pyramid: Pyramid, boxes: Tensor, image: Tensor, level: Tensor, grid: Grid) -> Tensor:
        """Multi-level RoIAlign of boxes [R, 4] -> features [R, grid height, grid width, C]."""
        implementation = self.dispatch(POOL_ROIS, boxes.device, pyramid.pixels.dtype)
        return implementation(pyramid, boxes, image, level, grid)

    def batched_nms(self, boxes: Tensor, valid: Tensor, iou: float) -> Tensor:
        """NMS in each group of sorted boxes [groups, N, 4] -> which are kept, bool [groups, N]."""
        implementation = self.dispatch(BATCHED_NMS, boxes.device)
        return implementation(boxes, valid, iou)

    def match_boxes(
        self, candidates: Tensor, boxes: Tensor, valid: Tensor, crowd: Tensor, rule: Matcher
    ) -> tuple[Tensor, Tensor]:
        """Match candidates [B or 1, N, 4] to ground truth [B, G, 4] -> index and state [B, N]."""
        implementation = self.dispatch(MATCH_BOXES, boxes.device)
        return implementation(candidates, boxes, valid, crowd, rule)

    def crop_masks(self, pixels: Tensor, windows: Tensor, sizes: Tensor, boxes: Tensor, grid: Grid) -> Tensor:
        """The mask targets of boxes [R, 4], float32 [R, grid height, grid width]."""
        implementation = self.dispatch(CROP_MASKS, boxes.device)
        return implementation(pixels, windows, sizes, boxes, grid)

    def dispatch(self, op: Op, device: torch.device, dtype: torch.dtype = torch.float32) -> Callable[..., Any]:
        """The implementation of `op` for tensors of this device and type."""
        if not self._wants_kernel(device, dtype):
            return op.portable

        fault = kernel_fault(op, device, dtype)
        if fault is None:
            return op.kernel
        if self.choice == "cuda":
            what = f"the {op.name} kernel cannot be used: {fault.what}"
            fix = f"{fault.fix}; ops=portable needs no kernels"
            raise KernelError(what, f"ops=cuda, on {device}", fix)
        _say_once(op.name, device, fault.what)
        return op.portable

    def _wants_kernel(self, device: torch.device, dtype: torch.dtype) -> bool:
        if dtype == torch.float64:  # there are no kernels for it
            return False
        if self.choice == "auto":
            return is_nvidia(device)
        return self.choice == "cuda"


@cache
def kernel_fault(op: Op, device: torch.device, dtype: torch.dtype) -> KernelError | None:
    """Why an op's kernel cannot be trusted on a device, or None. Checked once in a process."""
    return check_kernel(op.kernel, op.portable, op.cases, device, dtype)


@cache
def _say_once(name: str, device: torch.device, why: str) -> None:
    log.warning(
        "%s uses its slower portable implementation on %s, because its kernel cannot be used: %s. See detkit doctor",
        name,
        device,
        why,
    )
