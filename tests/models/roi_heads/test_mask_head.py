import pytest
import torch

from detkit.models.roi_heads import mask_head
from detkit.models.roi_heads.roi_head import Pooler
from tests.helpers import liven, tiny_model


@pytest.mark.parametrize("count", [1, mask_head.ROIS_AT_ONCE, 2 * mask_head.ROIS_AT_ONCE + 1])
def test_equals_the_plain_layers_with_gradients(count, monkeypatch):
    head, generator = liven(tiny_model()).mask_head.double(), torch.Generator().manual_seed(0)
    shape = count, head.convs[0].in_channels, head.config.pool_size, head.config.pool_size
    pooled = torch.randn(shape, generator=generator, dtype=torch.float64, requires_grad=True)
    labels = torch.randint(3, (count,), generator=generator)
    monkeypatch.setattr(Pooler, "__call__", lambda *_: pooled)

    every_class = head.predictor(head.upsample(head.convs(pooled)).relu().permute(0, 2, 3, 1))
    outputs = head.predict(None, None, None, labels), every_class[torch.arange(count), :, :, labels].float()
    weights, inputs = torch.randn(outputs[0].shape, generator=generator), [pooled, *head.parameters()]
    torch.testing.assert_close(*([output, *torch.autograd.grad(output, inputs, weights)] for output in outputs))


def test_a_shared_predictor_starts_every_class_from_one_unit_vector():
    weight = tiny_model("model.mask_head.predictor_init=shared").mask_head.predictor.weight
    torch.testing.assert_close(weight @ weight.T, torch.ones(3, 3))
