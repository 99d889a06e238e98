"""What the box, mask and keypoint heads all do first: RoIAlign on the right pyramid level, then convolutions."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from detkit.config.heads import HeadConfig, RoiAlignConfig
from detkit.models.custom_parts import BaseHead, build_custom_module, checking, freeze_unused, require_shapes
from detkit.models.gradient_checkpointing import run_checkpointed
from detkit.models.layers import ConvStack
from detkit.ops.bilinear import Grid
from detkit.ops.dispatch import Ops
from detkit.structures.boxes import area
from detkit.structures.pyramid import Pyramid

# The FPN paper's rule: a box of 224 px reads P4, which has stride 16. The pyramid begins at P2.
CANONICAL_SIZE = 224
CANONICAL_LEVEL = 4
FINEST_LEVEL = 2
TEST_ROIS = 2


@dataclass(frozen=True)
class Pooler:
    """RoIAlign over a feature pyramid, onto a grid of `size` x `size` bins."""

    config: RoiAlignConfig
    size: int
    ops: Ops

    def __call__(self, pyramid: Pyramid, boxes: Tensor, image: Tensor) -> Tensor:
        """Boxes [R, 4] in their `image` [R] -> [R, C, size, size], channels last."""
        level = pyramid_level(boxes, len(pyramid.levels))
        grid = Grid(self.size, self.size, self.config.sampling_ratio, self.config.aligned)
        pooled = self.ops.pool_rois(pyramid, boxes, image, level, grid)
        return pooled.permute(0, 3, 1, 2)


def pyramid_level(boxes: Tensor, levels: int) -> Tensor:
    """Choose which of the pyramid's `levels` each of the boxes [R, 4] is pooled from, int64 [R]."""
    box_size = area(boxes).sqrt()
    level = torch.floor(CANONICAL_LEVEL + torch.log2(box_size / CANONICAL_SIZE) + 1e-6)
    index = (level - FINEST_LEVEL).nan_to_num(0)
    return index.clamp(0, levels - 2).long()  # the coarsest level serves the RPN alone


class RoiHead(BaseHead):
    """A head that pools a grid of features from each RoI, and runs its `convs` on it.

    `convs` are the config's convolutions of `conv_channels`, or the user's layers if its `type`
    names some. `channels` go in, and `self.feature_channels` come out. A user's layers must give
    a flat vector for each RoI if `custom_layers_flatten`, and else keep the grid.
    """

    TAKES_CUSTOM_LAYERS = True

    def __init__(
        self,
        config: HeadConfig,
        roi_align: RoiAlignConfig,
        channels: int,
        conv_channels: int,
        ops: Ops,
        custom_layers_flatten: bool = False,
    ) -> None:
        super().__init__()
        self.ops = ops
        self.pooler = Pooler(roi_align, config.pool_size, ops)
        self.gradient_checkpointing = False

        self.convs: nn.Module
        if config.is_own:
            self.convs, self.feature_channels = _custom_layers(config, self.CONFIG_KEY, channels, custom_layers_flatten)
        else:
            self.convs = ConvStack(config.convs, channels, conv_channels, config.norm)
            self.feature_channels = conv_channels if config.convs > 0 else channels

    def roi_features(self, pyramid: Pyramid, boxes: Tensor, image: Tensor) -> Tensor:
        """Pool the boxes [R, 4] from their `image` [R] and run `convs`: [R, C, size, size]."""
        pooled = self.pooler(pyramid, boxes, image)
        if self.gradient_checkpointing:
            return run_checkpointed(self.convs, self.convs, pooled)
        return self.convs(pooled)


def _custom_layers(config: HeadConfig, key: str, channels: int, must_flatten: bool) -> tuple[nn.Module, int]:
    """Build a user's layers and check their output. Returns them and the channels that they give."""
    size = config.pool_size
    layers = build_custom_module(config, key, channels, size)
    with checking(layers, key):
        output = layers(torch.zeros(TEST_ROIS, channels, size, size))
        output_channels = output.shape[1]
        grid = () if must_flatten else (size, size)
        require_shapes([output], [(TEST_ROIS, output_channels, *grid)])
        freeze_unused(layers, [output])
    return layers, output_channels
