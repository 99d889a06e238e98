"""Turns a ViT's one resolution into the four feature maps that the neck takes."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detkit.config.features import ResNetConfig, ViTConfig
from detkit.models.backbone.resnet import ResNet
from detkit.models.layers import ConvNorm

TOKEN_CHANNELS = 256
UPSAMPLED_CHANNELS = 64
THIN_CHANNELS = (16, 32, 64)  # at strides 2, 4 and 8


class ViTAdapter(nn.Module):
    """A learnt pyramid on the tokens, as in ViTDet, and a convolutional branch, as in ViT-Adapter.

    The tokens say what is in the image, and the branch, which reads the image's `inputs` channels,
    says where the edges are. The branch is `self.cnn`, most of a ResNet-18, if the config has
    `cnn_weights`, and else four thin layers. `self.channels` lists the channels of the four feature maps.
    """

    def __init__(self, config: ViTConfig, inputs: int, token_channels: int) -> None:
        super().__init__()
        self.resizes_tokens = config.token_stride != 16
        self.cnn: ResNet | None = None
        if config.cnn_weights:
            self.cnn = ResNet(ResNetConfig(depth=18, frozen_stages=config.frozen_stages), inputs, stages=3)
            at_4, at_8, at_16 = self.cnn.channels
        else:
            at_2, at_4, at_8 = THIN_CHANNELS
            at_16 = 0
            self.to_stride_2 = ConvNorm(inputs, at_2, kernel=3, stride=2, norm="gn")
            self.to_stride_4 = ConvNorm(at_2, at_4, kernel=3, stride=2, norm="gn")
            self.at_stride_4 = ConvNorm(at_4, at_4, kernel=3, norm="gn")
            self.to_stride_8 = ConvNorm(at_4, at_8, kernel=3, stride=2, norm="gn")

        self.project = ConvNorm(token_channels, TOKEN_CHANNELS, kernel=1, norm="gn")
        nn.init.kaiming_uniform_(self.project.weight, a=1)
        self.upsample = nn.ConvTranspose2d(TOKEN_CHANNELS, UPSAMPLED_CHANNELS, 2, stride=2)
        self.channels = [at_4, at_8 + UPSAMPLED_CHANNELS, at_16 + TOKEN_CHANNELS, TOKEN_CHANNELS]

    def forward(self, images: Tensor, tokens: Tensor) -> list[Tensor]:
        """Images [B, C, H, W] and tokens [B, D, rows, columns] -> maps at strides 4, 8, 16 and 32."""
        detail_4, detail_8, *detail_16 = self.cnn(images) if self.cnn else self._thin_branch(images)

        tokens = self.project(tokens)
        if self.resizes_tokens:
            tokens = F.interpolate(tokens, [side // 16 for side in images.shape[2:]], mode="bilinear")
        at_8 = torch.cat([detail_8, self.upsample(tokens)], 1)
        at_16 = torch.cat([*detail_16, tokens], 1)
        return [detail_4, at_8, at_16, F.max_pool2d(tokens, 2)]

    def _thin_branch(self, images: Tensor) -> list[Tensor]:
        at_4 = self.at_stride_4.relu(self.to_stride_4.relu(self.to_stride_2.relu(images)))
        return [at_4, self.to_stride_8.relu(at_4)]
