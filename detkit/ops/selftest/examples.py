"""Seeded example arguments for each op. Each function is named after the op that it feeds.

An op's `_cases` are sets of arguments that together reach every variant of its kernels.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from detkit.config.features import PYRAMID_STRIDES
from detkit.ops.bilinear import Grid
from detkit.ops.matching import Matcher
from detkit.structures.pyramid import Pyramid

Arguments = tuple[Any, ...]
BOX_GRID = Grid(7, 7, sampling_ratio=2, aligned=True)
MASK_GRID = Grid(28, 28, sampling_ratio=2, aligned=True)
ADAPTIVE_GRID = Grid(3, 5, sampling_ratio=0, aligned=False)


class Scene(NamedTuple):
    """The sizes of an example batch. Objects, proposals and RoIs are counted for each image."""

    images: int
    height: int
    width: int
    channels: int
    objects: int
    proposals: int
    rois: int

    @property
    def maps(self) -> list[tuple[int, int]]:
        """The height and width of each level of the pyramid."""
        return [(math.ceil(self.height / stride), math.ceil(self.width / stride)) for stride in PYRAMID_STRIDES]

    @property
    def anchors(self) -> int:
        """The number of anchors in an image, with three at each pixel of each level."""
        return 3 * sum(height * width for height, width in self.maps)


SMALL = Scene(images=2, height=40, width=76, channels=16, objects=5, proposals=150, rois=12)
PRODUCTION = Scene(images=2, height=800, width=1344, channels=256, objects=20, proposals=2000, rois=512)
# Makes the cases for a scene and for the features' type, on which only RoIAlign depends.
Cases = Callable[[Scene, torch.dtype], list[Arguments]]


def pool_rois(scene: Scene, dtype: torch.dtype, grid: Grid = BOX_GRID) -> Arguments:
    """Arguments for RoIAlign: (pyramid, boxes, image, level, grid), with features of `dtype`."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(scene.images, scene.channels, *size) for size in scene.maps]
    maps = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    pyramid = Pyramid.of(maps, [1 / stride for stride in PYRAMID_STRIDES])

    boxes = random_boxes(scene, scene.rois, generator).flatten(0, 1)
    image = torch.arange(scene.images).repeat_interleave(scene.rois)

    # As in a detector, larger boxes read coarser levels.
    box_size = (boxes[:, 2:] - boxes[:, :2]).prod(1).sqrt()
    level = (box_size * 16 / scene.height).log2().clamp(0, 3).long()
    return pyramid, boxes, image, level, grid


def batched_nms(scene: Scene) -> Arguments:
    """Arguments for NMS: (boxes, valid, iou), with a group for each image and level."""
    generator = torch.Generator().manual_seed(1)
    boxes = random_boxes(scene, len(PYRAMID_STRIDES) * scene.proposals, generator)
    boxes = boxes.view(-1, scene.proposals, 4)

    # The boxes come in clusters of about four, so that many are suppressed.
    cluster = torch.randint(scene.proposals // 4, (scene.proposals,), generator=generator)
    boxes = _jitter(boxes[:, cluster], generator)
    valid = torch.rand(boxes.shape[:2], generator=generator) < 0.95
    return boxes, valid, 0.7


def match_boxes(scene: Scene) -> Arguments:
    """Arguments for matching: (anchors, ground-truth boxes, valid, crowd, matcher)."""
    generator = torch.Generator().manual_seed(2)
    anchors = random_boxes(scene, scene.anchors, generator)[:1]
    boxes = random_boxes(scene, scene.objects, generator)

    # Of every seven boxes, five are objects, one is a crowd region and one is padding.
    kind = torch.arange(scene.images * scene.objects).view(scene.images, -1) % 7
    valid = kind < 5
    crowd = kind == 5
    return anchors, boxes, valid, crowd, Matcher(0.7, 0.3, low_quality=True)


def crop_masks(scene: Scene, grid: Grid = MASK_GRID) -> Arguments:
    """Arguments for mask targets: (pixels, windows, sizes, boxes, grid). The masks are noise."""
    generator = torch.Generator().manual_seed(3)
    objects = random_boxes(scene, scene.objects, generator).flatten(0, 1)
    corner = objects[:, :2].long()
    sides = (objects[:, 2:] - objects[:, :2]).long()
    areas = sides.prod(1)
    starts = areas.cumsum(0) - areas
    windows = torch.cat([starts[:, None], corner, sides], 1)
    pixels = torch.randint(2, (int(areas.sum()),), generator=generator, dtype=torch.uint8)

    # A quarter of the RoIs are foreground, and each lies near its object.
    foreground = scene.images * scene.rois // 4
    matched = torch.arange(foreground) % len(objects)
    boxes = _jitter(objects[matched], generator)
    sizes = torch.tensor([scene.height, scene.width]).repeat(foreground, 1)
    return pixels, windows[matched], sizes, boxes, grid


def random_boxes(scene: Scene, count: int, generator: torch.Generator) -> Tensor:
    """Random boxes inside the image, [images, count, 4], with more small ones than large ones."""
    limits = torch.tensor([scene.width, scene.height], dtype=torch.float32)
    sides = 4 + torch.rand(scene.images, count, 2, generator=generator) ** 2 * 0.7 * limits
    corner = torch.rand(scene.images, count, 2, generator=generator) * (limits - sides)
    return torch.cat([corner, corner + sides], 2)


def _jitter(boxes: Tensor, generator: torch.Generator) -> Tensor:
    """Move each side of boxes [..., 4] a little, as proposals scatter around an object."""
    sides = (boxes[..., 2:] - boxes[..., :2]).tile(2)
    return boxes + (torch.rand(boxes.shape, generator=generator) - 0.5) * 0.3 * sides


def moved(arguments: Arguments, device: torch.device) -> Arguments:
    """Move an op's arguments to a device. A pyramid's pixels become a leaf with a gradient."""

    def move(value: object) -> object:
        if isinstance(value, Pyramid):
            return replace(value, pixels=value.pixels.detach().to(device).requires_grad_())
        if isinstance(value, Tensor):
            return value.to(device)
        return value

    return tuple(move(value) for value in arguments)


def pool_rois_cases(scene: Scene, dtype: torch.dtype) -> list[Arguments]:
    narrow = scene._replace(channels=3)  # too few to read 16 bytes at a time
    return [pool_rois(scene, dtype), pool_rois(narrow, dtype, ADAPTIVE_GRID)]


def batched_nms_cases(scene: Scene, dtype: torch.dtype) -> list[Arguments]:
    return [batched_nms(scene)]


def match_boxes_cases(scene: Scene, dtype: torch.dtype) -> list[Arguments]:
    return [match_boxes(scene)]


def crop_masks_cases(scene: Scene, dtype: torch.dtype) -> list[Arguments]:
    return [crop_masks(scene), crop_masks(scene, ADAPTIVE_GRID)]
