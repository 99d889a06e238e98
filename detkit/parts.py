"""Custom parts of a model. Name one in the config, like `model.box_head.type=my_parts:FocalHead`.

Subclass these to change how a part trains, such as its `losses` or its `sample`. The subclass has
the standard layers, so pretrained weights load into it.

    RPN            model.rpn.type
    BoxHead        model.box_head.type
    MaskHead       model.mask_head.type
    KeypointHead   model.keypoint_head.type

Implement these protocols, in a class of your own, to bring other layers or another augmentation.

    Backbone       model.backbone.type
    Neck           model.neck.type
    Head           the `type` of the box, mask or keypoint head: its layers alone
    Transform      augment.transforms

The `options` beside a `type` become keyword arguments. The other names here are the types that
those methods take and return, and two helpers for padded tensors. A head finds a Dataset's other
per-object values, such as a weight, in `batch.targets.extras`. docs/models.md has examples.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from numpy.random import Generator
from torch import Tensor

from detkit.models.losses import masked_mean
from detkit.models.roi_heads.box_head import BoxHead, BoxOutputs
from detkit.models.roi_heads.foreground import ForegroundRois
from detkit.models.roi_heads.keypoint_head import KeypointHead
from detkit.models.roi_heads.mask_head import MaskHead
from detkit.models.rpn import RPN, Proposals, RpnOutputs
from detkit.models.sampling import SampledBoxes, SampledIndices
from detkit.structures.batch import Batch, Targets
from detkit.structures.boxes import take
from detkit.structures.instances import Sample
from detkit.structures.pyramid import Pyramid

__all__ = [
    "RPN",
    "Backbone",
    "Batch",
    "BoxHead",
    "BoxOutputs",
    "ForegroundRois",
    "Head",
    "KeypointHead",
    "MaskHead",
    "Neck",
    "Proposals",
    "Pyramid",
    "RpnOutputs",
    "Sample",
    "SampledBoxes",
    "SampledIndices",
    "Targets",
    "Transform",
    "masked_mean",
    "take",
]


class Backbone(Protocol):
    """A backbone: an `nn.Module`, built as `Class(channels, **options)`."""

    def forward(self, images: Tensor) -> Sequence[Tensor]:
        """Normalised images [B, channels, H, W] -> four maps, at strides 4, 8, 16 and 32.

        H and W are multiples of 32.
        """


class Neck(Protocol):
    """A neck: an `nn.Module`, built as `Class(inputs, channels, **options)`.

    `inputs` are the channels of the backbone's four maps.
    """

    def forward(self, maps: Sequence[Tensor]) -> Sequence[Tensor]:
        """The backbone's maps -> five maps of `channels`, at strides 4 to 64.

        The last one's height and width are rounded up.
        """


class Head(Protocol):
    """The layers of an RoI head: an `nn.Module`, built as `Class(channels, size, **options)`.

    detkit puts RoIAlign before them, and the output layer and the loss after them.
    """

    def forward(self, pooled: Tensor) -> Tensor:
        """[R, channels, size, size] -> [R, any] in the box head, and else [R, any, size, size]."""


class Transform(Protocol):
    """An augmentation: any class, built as `Class(**options)`."""

    def __call__(self, sample: Sample, random: Generator) -> Sample:
        """Return a changed copy. Draw only from `random`, and a resumed run stays exact."""
