import pytest
import torch
from torch.nn import functional as F

from detkit.ops.cpu import onednn, winograd


@pytest.fixture(autouse=True, params=["for MKL", "for oneDNN"])
def order_in_memory(request, monkeypatch):
    monkeypatch.setattr(onednn, "is_faster", lambda: request.param == "for oneDNN")
    monkeypatch.setattr(winograd, "_layout", winograd._layout.__wrapped__)


@pytest.mark.parametrize("tiles_at_once", [1, 9, 512])
@pytest.mark.parametrize("shape", [(5, 14, 14), (17, 14, 14), (7, 5, 6), (2, 17, 22), (3, 1, 1), (1, 8, 3)])
def test_equals_the_direct_convolution_with_gradients(shape, tiles_at_once, monkeypatch):
    monkeypatch.setattr(winograd, "TILES_AT_ONCE", tiles_at_once)
    generator = torch.Generator().manual_seed(0)
    shapes = [(shape[0], 6, *shape[1:]), (10, 6, 3, 3), (10,)]
    inputs = [torch.randn(size, generator=generator, requires_grad=True) for size in shapes]
    outputs = [winograd.conv3x3(*inputs), F.conv2d(*inputs, padding=1)]
    weights = torch.randn(outputs[0].shape, generator=generator)
    ours, direct = ([output, *torch.autograd.grad(output, inputs, weights)] for output in outputs)
    for value, expected in zip(ours, direct, strict=True):
        assert (value - expected).abs().max() <= 2e-5 * expected.abs().max()


@pytest.mark.parametrize(("side", "tiles"), [(14, 225), (16, 16 * 16 + 1)])
def test_small_maps_share_tiles_where_that_saves_some(side, tiles):
    assert winograd._layout(16, side, side, 0, 0).wide.rows.numel() == 36 * tiles
