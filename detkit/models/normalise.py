"""From a batch's bytes to the network's input."""

import torch
from torch import Tensor, nn

from detkit.config.input import InputConfig
from detkit.errors import DataError
from detkit.structures.luma import LUMA_WEIGHTS


class Normalise(nn.Module):
    """Puts images into the network's channel order, and normalises them by its mean and std."""

    mean: Tensor
    std: Tensor

    def __init__(self, config: InputConfig) -> None:
        super().__init__()
        self.channels = config.channels
        self.bands = config.bands

        mean = torch.tensor(config.for_each_channel(config.mean)).float()
        std = torch.tensor(config.for_each_channel(config.std)).float()
        self.register_buffer("mean", mean, persistent=False)
        self.register_buffer("std", std, persistent=False)

    def forward(self, images: Tensor, sizes: Tensor) -> Tensor:
        """uint8 [B, H, W, bands] -> float32 [B, C, H, W], channels last, and zero in the padding.

        `sizes` [B, 2] are the images' heights and widths without the padding.
        """
        bands = images.shape[3]
        if bands != self.bands:
            what = f"the images have {bands} channels, and the model takes {self.bands}"
            raise DataError(what, "model.input.channels", f"set it to {bands}")

        is_inside = _is_inside(images, sizes)
        if self.channels == "gray":
            red, green, blue = LUMA_WEIGHTS
            images = red * images[..., :1] + green * images[..., 1:2] + blue * images[..., 2:]
        elif self.channels == "bgr":
            images = images.flip(3)

        # In PyTorch this is only a view. ONNX's runtimes are slow along a last axis of three.
        planes = images.permute(0, 3, 1, 2)
        normalised = (planes - self.mean[:, None, None]).div_(self.std[:, None, None])
        return normalised.mul_(is_inside)


def _is_inside(images: Tensor, sizes: Tensor) -> Tensor:
    """Which pixels are not padding, bool [B, 1, H, W]."""
    rows = torch.arange(images.shape[1], device=images.device) < sizes[:, :1]
    columns = torch.arange(images.shape[2], device=images.device) < sizes[:, 1:]
    return rows[:, None, :, None] & columns[:, None, None, :]
