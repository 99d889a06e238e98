"""The layers that the parts of the model share, and the groups in which their parameters learn."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detkit.config.model import InputConfig
from detkit.config.section import Norm
from detkit.errors import DataError
from detkit.ops.cpu import winograd
from detkit.structures.instances import LUMA_WEIGHTS

DEFAULT_EPS = 1e-5
# In any part, a custom one too. A resume state holds what each group needs, so the groups must not change.
OUTPUT_WEIGHTS = ("classifier.weight", "regressor.weight", "predictor.weight")
VECTOR_CHANNELS = 16  # in one AVX-512 register


class ParameterGroup(NamedTuple):
    """What an optimiser needs to know about a parameter. The model says it, so no optimiser reads names."""

    is_weight: bool  # false for biases, norms, position tables and tokens, which get no weight decay
    is_output: bool = False  # each of its rows is a class or a coordinate, which Muon must not mix
    depth: int | None = None  # in the pretrained backbone, the number of blocks after it; otherwise None


def parameter_groups(module: nn.Module) -> dict[nn.Parameter, ParameterGroup]:
    """Group a module's parameters. A layer is an output layer if it is named like one."""
    return {
        parameter: ParameterGroup(parameter.dim() > 1 and name.endswith("weight"), name.endswith(OUTPUT_WEIGHTS))
        for name, parameter in module.named_parameters()
    }


class FrozenBatchNorm(nn.Module):
    """BatchNorm that never changes: a scale and a shift for each channel, which ConvNorm folds in.

    They are computed when weights are loaded, so change the four stored buffers through
    `load_state_dict`.
    """

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor
    scale: Tensor
    shift: Tensor

    def __init__(self, channels: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.register_buffer("weight", torch.ones(channels))
        self.register_buffer("bias", torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))

        self.register_buffer("scale", torch.empty(channels), persistent=False)
        self.register_buffer("shift", torch.empty(channels), persistent=False)
        self._update_scale_and_shift()

    def forward(self, input: Tensor) -> Tensor:
        """[B, C, H, W] -> the same shape and dtype."""
        output = torch.addcmul(self.shift[:, None, None], input, self.scale[:, None, None])
        return output.to(input.dtype)

    def _update_scale_and_shift(self) -> None:
        # In place, because a CUDA graph keeps reading the same memory.
        self.scale.copy_(self.weight * (self.running_var + self.eps).rsqrt())
        self.shift.copy_(self.bias - self.running_mean * self.scale)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        self._update_scale_and_shift()


class ConvNorm(nn.Conv2d):
    """A convolution and its norm: [B, inputs, H, W] -> [B, outputs, H / stride, W / stride].

    It has a bias only if it has no norm.
    """

    def __init__(
        self, inputs: int, outputs: int, kernel: int, stride: int = 1, norm: Norm = "none", eps: float = DEFAULT_EPS
    ) -> None:
        super().__init__(inputs, outputs, kernel, stride, padding=kernel // 2, bias=norm == "none")
        self.norm = _make_norm(norm, outputs, eps)

        nn.init.kaiming_normal_(self.weight, mode="fan_out", nonlinearity="relu")
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    @property
    def is_local(self) -> bool:
        """Whether an output pixel depends on nothing but the input pixels under the kernel."""
        return self.norm is None or isinstance(self.norm, FrozenBatchNorm)

    def forward(self, input: Tensor, pad: bool = True) -> Tensor:
        """Convolve and normalise. Without `pad`, the output shrinks by the kernel's border."""
        if self._is_worth_folding(input):
            weight, bias = self.folded()
            return self._convolve(input, weight, bias, pad)

        output = self._convolve(input, self.weight, self.bias, pad)
        if self.norm is None:
            return output
        if output.is_cpu and output.dtype == torch.bfloat16 and isinstance(self.norm, nn.GroupNorm):
            return self.norm(output.float()).to(output.dtype)  # its bfloat16 kernels take four times as long
        return self.norm(output)

    def relu(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        """Compute `relu(self(input) + residual)`."""
        output = self(input)
        if residual is not None:
            output.add_(residual)
        return output.relu_()

    def folded(self) -> tuple[Tensor, Tensor | None]:
        """Return the weight and the bias that do the norm's work too, if the layer `is_local`."""
        if isinstance(self.norm, FrozenBatchNorm):
            return self.weight * self.norm.scale.view(-1, 1, 1, 1), self.norm.shift
        return self.weight, self.bias

    def _is_worth_folding(self, input: Tensor) -> bool:
        """Scale the smaller of weights and activations, which is nearly always the weights."""
        if not isinstance(self.norm, FrozenBatchNorm):
            return False
        # Half precision rounds the two ways differently, and a run's validation should score as `eval` does.
        is_half_inference = torch.is_autocast_enabled(input.device.type) and not torch.is_grad_enabled()
        return is_half_inference or torch.compiler.is_exporting() or self.weight.numel() < input.numel()

    def _convolve(self, input: Tensor, weight: Tensor, bias: Tensor | None, pad: bool) -> Tensor:
        is_padded_3x3 = pad and self.kernel_size == (3, 3) and self.stride == (1, 1)
        if is_padded_3x3 and winograd.is_worthwhile(input, weight):
            return winograd.conv3x3(input, weight, bias)

        padding = self.padding if pad else 0
        return F.conv2d(input, weight, bias, self.stride, padding)


class ConvStack(nn.ModuleList):
    """`count` 3x3 convolutions, each with its ReLU: [B, inputs, H, W] -> [B, channels, H, W]."""

    def __init__(self, count: int, inputs: int, channels: int, norm: Norm) -> None:
        super().__init__()
        for _ in range(count):
            self.append(ConvNorm(inputs, channels, kernel=3, norm=norm))
            inputs = channels

    def forward(self, features: Tensor) -> Tensor:
        for conv in cast(Iterable[ConvNorm], self):
            features = conv.relu(features)
        return features


def unstride_narrow_convolutions(model: nn.Module) -> None:
    """Make each strided 1x1 convolution of few channels slice its input instead, which gives the same.

    In channels last, oneDNN's backward pass of such a layer writes past its buffer if the input
    channels do not fill a vector register. It then crashes, hangs or gives wrong gradients:
    https://github.com/uxlfoundation/oneDNN/issues/6035. A hook also reaches timm's and a user's layers.
    """
    for conv in (module for module in model.modules() if isinstance(module, nn.Conv2d)):
        is_pointwise = conv.kernel_size == (1, 1) and conv.padding in ((0, 0), "valid")
        if is_pointwise and conv.stride != (1, 1) and conv.in_channels < VECTOR_CHANNELS:
            conv.register_forward_pre_hook(partial(_sliced_input, conv.stride))
            conv.stride = (1, 1)


def _sliced_input(stride: tuple[int, ...], _conv: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][..., :: stride[0], :: stride[1]]


def predictor(inputs: int, outputs: int, std: float) -> nn.Linear:
    """Build an output layer.

    Its small weights make the first class scores even, and the first box deltas near zero.
    """
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=std)
    nn.init.zeros_(layer.bias)
    return layer


def _make_norm(norm: Norm, channels: int, eps: float) -> nn.Module | None:
    match norm:
        case "frozen_bn":
            return FrozenBatchNorm(channels, eps)
        case "bn":
            return nn.BatchNorm2d(channels, eps or DEFAULT_EPS)
        case "gn":
            return nn.GroupNorm(_group_count(channels), channels, eps or DEFAULT_EPS)
        case "none":
            return None


def _group_count(channels: int) -> int:
    """The usual 32 groups, or fewer, so that a group of a 1 x 1 map still has two values."""
    if channels % 2 == 1:
        return 1
    return math.gcd(32, channels // 2)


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

        is_inside = inside_images(images, sizes)
        if self.channels == "gray":
            red, green, blue = LUMA_WEIGHTS
            images = red * images[..., :1] + green * images[..., 1:2] + blue * images[..., 2:]
        elif self.channels == "bgr":
            images = images.flip(3)

        # In PyTorch this is only a view. ONNX's runtimes are slow along a last axis of three.
        planes = images.permute(0, 3, 1, 2)
        normalised = (planes - self.mean[:, None, None]).div_(self.std[:, None, None])
        return normalised.mul_(is_inside)


def inside_images(images: Tensor, sizes: Tensor) -> Tensor:
    """Which pixels are not padding, bool [B, 1, H, W]."""
    rows = torch.arange(images.shape[1], device=images.device) < sizes[:, :1]
    columns = torch.arange(images.shape[2], device=images.device) < sizes[:, 1:]
    return rows[:, None, :, None] & columns[:, None, None, :]
