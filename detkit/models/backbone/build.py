"""Builds the backbone and the neck that a config names."""

import math
from collections.abc import Sequence

import torch
from torch import nn

from detkit.config.features import PYRAMID_STRIDES, BackboneConfig, NeckConfig, ResNetConfig, TimmConfig, ViTConfig
from detkit.models.backbone.fpn import FPN
from detkit.models.backbone.resnet import ResNet
from detkit.models.backbone.timm_backbone import TimmBackbone
from detkit.models.backbone.vit import ViTBackbone
from detkit.models.custom_parts import build_custom_module, checking, freeze_unused, require_shapes

BACKBONE_MAPS = 4
TEST_HEIGHT, TEST_WIDTH = 64, 96  # of the image on which a part that detkit did not write is checked


def build_backbone(config: BackboneConfig, inputs: int) -> tuple[nn.Module, list[int]]:
    """Build the backbone for images of `inputs` channels. Also returns its four maps' channels."""
    if isinstance(config, ResNetConfig):
        resnet = ResNet(config, inputs)
        return resnet, resnet.channels
    if isinstance(config, ViTConfig):
        vit = ViTBackbone(config, inputs)
        return vit, vit.channels

    key = "model.backbone"
    backbone = (
        TimmBackbone(config, inputs) if isinstance(config, TimmConfig) else build_custom_module(config, key, inputs)
    )
    with checking(backbone, key):
        maps = backbone(torch.zeros(1, inputs, TEST_HEIGHT, TEST_WIDTH))
        channels = [feature.shape[1] for feature in maps]
        # Any channels will do. They are repeated so that too few maps are compared with four.
        expected_channels = (channels * BACKBONE_MAPS)[:BACKBONE_MAPS]
        require_shapes(maps, _test_shapes(expected_channels))
        freeze_unused(backbone, maps)
    return backbone, channels


def build_neck(config: NeckConfig, inputs: Sequence[int]) -> nn.Module:
    """Build the neck for a backbone whose four maps have `inputs` channels."""
    if not config.is_own:
        return FPN(config, inputs)

    key = "model.neck"
    neck = build_custom_module(config, key, list(inputs), config.channels)
    with checking(neck, key):
        maps = neck([torch.zeros(shape) for shape in _test_shapes(inputs)])
        require_shapes(maps, _test_shapes([config.channels] * len(PYRAMID_STRIDES)))
        freeze_unused(neck, maps)
    return neck


def _test_shapes(channels: Sequence[int]) -> list[tuple[int, int, int, int]]:
    """The shapes of the test image's finest maps, if they have these `channels`."""
    return [
        (1, count, math.ceil(TEST_HEIGHT / stride), math.ceil(TEST_WIDTH / stride))
        for count, stride in zip(channels, PYRAMID_STRIDES, strict=False)
    ]
