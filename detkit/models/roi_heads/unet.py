"""A small U-Net over an RoI's grid, in place of the mask head's stack of convolutions."""

from collections.abc import Iterable
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detkit.config.heads import MaskHeadConfig
from detkit.models.layers import ConvNorm


class UNet(nn.Module):
    """[R, inputs, S, S] -> [R, config.channels, S, S], where S is `config.pool_size`.

    Where objects overlap, a cell must know which of them its box is for. So it is told its place in
    the box, as in CoordConv, and sees the whole box through convolutions at half the resolution.
    """

    coordinates: Tensor  # [1, 2, S, S], from -1 to 1

    def __init__(self, config: MaskHeadConfig, inputs: int) -> None:
        super().__init__()
        axis = torch.linspace(-1, 1, config.pool_size)
        coordinates = torch.stack(torch.meshgrid(axis, axis, indexing="ij"))[None]
        self.register_buffer("coordinates", coordinates, persistent=False)
        self.position = nn.Conv2d(2, inputs, 1, bias=False)

        channels, norm = config.channels, config.norm
        self.first = ConvNorm(inputs, channels, kernel=3, norm=norm)
        self.down = ConvNorm(channels, channels, kernel=3, stride=2, norm=norm)
        self.middle = nn.ModuleList(ConvNorm(channels, channels, kernel=3, norm=norm) for _ in range(config.convs))
        self.last = ConvNorm(channels, channels, kernel=3, norm=norm)

    def forward(self, features: Tensor) -> Tensor:
        fine = self.first.relu(features + self.position(self.coordinates))
        coarse = self.down.relu(fine)
        for conv in cast(Iterable[ConvNorm], self.middle):
            coarse = coarse + conv.relu(coarse)
        return self.last.relu(fine + F.interpolate(coarse, fine.shape[2:], mode="nearest"))
