"""oneDNN's backward pass of a strided 1x1 convolution writes past its buffer if the channels are few."""

import pytest
import torch
from torch import nn

from detkit.models.layers import unstride_narrow_convolutions
from tests.helpers import random_batch, tiny_model


@pytest.mark.parametrize("channels", [3, 8, 15])
@pytest.mark.parametrize("size", [(80, 80), (33, 47)])
def test_a_narrow_layer_keeps_its_outputs_and_has_the_right_gradient(channels, size):
    torch.manual_seed(0)
    conv = nn.Conv2d(channels, 16, 1, stride=2).to(memory_format=torch.channels_last)
    input = torch.randn(4, channels, *size).contiguous(memory_format=torch.channels_last)
    expected = conv(input)
    unstride_narrow_convolutions(conv)
    output = conv(input)
    torch.testing.assert_close(output, expected)

    gradient = torch.randn_like(output)
    output.backward(gradient)
    due = torch.einsum("bohw,bihw->oi", gradient, input[..., ::2, ::2])
    torch.testing.assert_close(conv.weight.grad[..., 0, 0], due, atol=1e-2, rtol=1e-3)


def test_a_narrow_resnet_trains_at_320_pixels_and_a_usual_one_is_left_alone():
    model = tiny_model("model.backbone.width=4", "model.neck.channels=8")
    sum(model(random_batch(sizes=[(320, 320)] * 2)).values()).backward()
    assert model.backbone.stages[1][0].shortcut.weight.grad.isfinite().all()
    assert tiny_model("model.backbone.width=16").backbone.stages[1][0].shortcut.stride == (2, 2)
