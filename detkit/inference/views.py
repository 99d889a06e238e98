"""The views of an image in test-time augmentation, and the way from each back to the first."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from detkit.config.input import InputConfig
from detkit.config.schema import Config
from detkit.data.images.scaling import scale_exactly
from detkit.data.transforms.flip import SideSwap, flip
from detkit.inference.backend import unlabelled
from detkit.structures.category import Category
from detkit.structures.instances import Sample
from detkit.structures.masks import Size, Window


class View(NamedTuple):
    """One way to show an image to the model."""

    scale: float = 1  # a factor on the input size
    is_flipped: bool = False  # left to right

    def of(self, pixels: np.ndarray, size: Size, config: InputConfig) -> Sample:
        """The image, uint8 [H, W, bands], resized to `size` and mirrored if the view is flipped."""
        sample = unlabelled(scale_exactly(pixels, size, Window(0, 0, size[1], size[0]), config))
        return flip(sample) if self.is_flipped else sample


@dataclass(frozen=True)
class TTASettings:
    """The views to detect in, of which the first is not flipped, and what a flip swaps."""

    views: tuple[View, ...]
    swap_sides: SideSwap

    @classmethod
    def of(cls, config: Config, classes: Sequence[Category]) -> TTASettings | None:
        """What `inference.flip` and `inference.scales` ask for, or None for the plain view alone."""
        inference = config.inference
        if not inference.has_tta:
            return None

        flips = (False, True) if inference.flip else (False,)
        views = tuple(View(scale, is_flipped) for scale in inference.scales for is_flipped in flips)
        names = [category.name for category in classes]
        return cls(views, SideSwap(config.augment, names, config.model.keypoint_names))


@dataclass(frozen=True)
class ViewMapping:
    """Takes results between one view and the first, in whose pixels all views are fused.

    A flip is its own inverse, so the labels and the grids go either way by the same method.
    """

    size: Tensor  # int64 [2]: this view's height and width
    first_size: Tensor  # int64 [2]: the first view's
    is_flipped: bool
    mirrored_labels: Tensor  # int64 [K]: what a flip makes of each label
    mirrored_keypoints: Tensor  # int64 [P]: likewise

    @classmethod
    def of(cls, view: View, size: Tensor, first_size: Tensor, swap_sides: SideSwap) -> ViewMapping:
        labels = torch.from_numpy(swap_sides.new_labels).to(size.device)
        keypoints = torch.from_numpy(swap_sides.keypoint_order).to(size.device)
        return cls(size, first_size, view.is_flipped, labels, keypoints)

    def boxes_to_view(self, boxes: Tensor) -> Tensor:
        """Boxes [..., 4] in the first view's pixels -> in this view's."""
        return self._mirror(boxes * self._scale)

    def boxes_from_view(self, boxes: Tensor) -> Tensor:
        """The inverse of `boxes_to_view`."""
        return self._mirror(boxes) / self._scale

    def keypoints_from_view(self, keypoints: Tensor) -> Tensor:
        """Keypoints [N, P, 3] in this view's pixels and order -> in the first view's."""
        x, y, confidence = keypoints.unbind(-1)
        if self.is_flipped:
            x = self.size[1] - x
        mapped = torch.stack([x / self._scale[0], y / self._scale[1], confidence], -1)
        return mapped[:, self.mirrored_keypoints] if self.is_flipped else mapped

    def labels(self, labels: Tensor) -> Tensor:
        """Labels [...], with left and right swapped if the view is flipped."""
        return self.mirrored_labels[labels] if self.is_flipped else labels

    def masks(self, masks: Tensor) -> Tensor:
        """Grids over boxes [..., M, M], mirrored if the view is flipped."""
        return masks.flip(-1) if self.is_flipped else masks

    def heatmaps(self, heatmaps: Tensor) -> Tensor:
        """Heatmaps [R, P, M, M], mirrored and with left and right swapped if the view is flipped."""
        return heatmaps[:, self.mirrored_keypoints].flip(-1) if self.is_flipped else heatmaps

    @property
    def _scale(self) -> Tensor:
        """The factors on x0, y0, x1 and y1. They differ a little, since sizes are rounded."""
        return (self.size / self.first_size).flip(0).repeat(2)

    def _mirror(self, boxes: Tensor) -> Tensor:
        if not self.is_flipped:
            return boxes
        width = self.size[1]
        x0, y0, x1, y1 = boxes.unbind(-1)
        return torch.stack([width - x1, y0, width - x0, y1], -1)
