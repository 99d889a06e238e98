"""The ResNet backbone."""

from collections.abc import Iterable
from functools import partial
from typing import cast

from torch import Tensor, nn
from torch.nn import functional as F

from detkit.config.features import RESNET_BLOCKS, ResNetConfig
from detkit.config.section import Norm
from detkit.models.gradient_checkpointing import no_grad_while_frozen
from detkit.models.layers import ConvNorm


class Block(nn.Module):
    """A residual block, from `inputs` channels to `self.channels`.

    Under depth 50 it is a basic block: two 3x3 convolutions of `width` channels. From there on it
    is a bottleneck: 1x1, 3x3 and 1x1 convolutions, of which the last gives `4 * width` channels.
    """

    def __init__(self, config: ResNetConfig, inputs: int, width: int, stride: int, norm: Norm) -> None:
        super().__init__()
        conv = partial(ConvNorm, norm=norm, eps=config.norm_eps)

        if config.depth < 50:
            convs = [
                conv(inputs, width, kernel=3, stride=stride),
                conv(width, width, kernel=3),
            ]
        else:
            stride_1x1 = stride if config.stride_in_1x1 else 1
            stride_3x3 = 1 if config.stride_in_1x1 else stride
            convs = [
                conv(inputs, width, kernel=1, stride=stride_1x1),
                conv(width, width, kernel=3, stride=stride_3x3),
                conv(width, 4 * width, kernel=1),
            ]
        self.convs = nn.ModuleList(convs)
        self.channels = convs[-1].out_channels

        keeps_shape = inputs == self.channels and stride == 1
        self.shortcut = None if keeps_shape else conv(inputs, self.channels, kernel=1, stride=stride)

    def forward(self, features: Tensor) -> Tensor:
        """[B, inputs, H, W] -> [B, channels, H / stride, W / stride]."""
        identity = features if self.shortcut is None else self.shortcut(features)

        *inner, last = cast(Iterable[ConvNorm], self.convs)
        for conv in inner:
            features = conv.relu(features)
        return last.relu(features, residual=identity)


class ResNet(nn.Module):
    """A ResNet without its classifier: a stem and its first `stages`, for images of `inputs` channels.

    `config.frozen_stages` counts the stem as the first. A frozen stage's BatchNorm is frozen with
    it. `self.channels` lists the channels of the feature maps.
    """

    def __init__(self, config: ResNetConfig, inputs: int = 3, stages: int = 4) -> None:
        super().__init__()
        stem_norm = _norm_at(config, position=0)
        self.stem = ConvNorm(inputs, config.width, kernel=7, stride=2, norm=stem_norm, eps=config.norm_eps)

        self.stages = nn.ModuleList()
        self.channels: list[int] = []
        channels = config.width
        for stage in range(stages):
            blocks = _stage_blocks(config, stage, channels)
            channels = blocks[-1].channels
            self.stages.append(nn.Sequential(*blocks))
            self.channels.append(channels)

        self.frozen_stages = config.frozen_stages
        stem_and_stages = [self.stem, *self.stages]
        for part in stem_and_stages[: config.frozen_stages]:
            part.requires_grad_(False)

    def forward(self, images: Tensor) -> list[Tensor]:
        """[B, C, H, W] -> a feature map for each stage, at strides 4, 8, 16 and 32."""
        features, maps = self.frozen_part(images)
        if self.frozen_stages == 0:
            features = self._run_stem(features)
        for stage in list(self.stages)[len(maps) :]:
            features = stage(features)
            maps.append(features)
        return maps

    def frozen_part(self, images: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Run the frozen stem and stages on images [B, C, H, W], without gradients.

        Returns the input of the first trained layer, and the frozen stages' feature maps. Training
        does not change either.
        """
        if self.frozen_stages == 0:
            return images, []

        stages = list(self.stages)[: self.frozen_stages - 1]
        maps = []
        with no_grad_while_frozen(self.stem, *stages):
            features = self._run_stem(images)
            for stage in stages:
                features = stage(features)
                maps.append(features)
        return features, maps

    def _run_stem(self, images: Tensor) -> Tensor:
        # ReLU and max-pooling commute, and this order leaves the ReLU a quarter of the pixels.
        return F.max_pool2d(self.stem(images), kernel_size=3, stride=2, padding=1).relu_()


def _stage_blocks(config: ResNetConfig, stage: int, inputs: int) -> list[Block]:
    """Build the blocks of one stage. Stage 0 is detectron2's res2 and torchvision's layer1."""
    count = RESNET_BLOCKS[config.depth][stage]
    width = config.width * 2**stage
    norm = _norm_at(config, position=stage + 1)
    stride = 1 if stage == 0 else 2  # max-pooling has just halved the first stage's input

    first = Block(config, inputs, width, stride, norm)
    others = [Block(config, first.channels, width, 1, norm) for _ in range(count - 1)]
    return [first, *others]


def _norm_at(config: ResNetConfig, position: int) -> Norm:
    """Choose the norm for the stem (position 0) or for a stage (positions 1 to 4)."""
    if config.norm == "bn" and position < config.frozen_stages:
        return "frozen_bn"
    return config.norm
