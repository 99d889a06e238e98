import pytest
import torch
from torchvision.ops import roi_align

from detkit.models.roi_heads import mask_head
from detkit.models.roi_heads.roi_head import Pooler
from tests.helpers import liven, random_batch, tiny_model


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


def test_refined_masks_equal_the_plain_layers_on_torchvisions_roi_align():
    model = liven(tiny_model("model.mask_head={refine: true, unet: true, pool_size: 7}"))
    head, pyramid = model.mask_head, model.features(random_batch())
    boxes, image, labels = torch.tensor([[3.0, 5, 40, 31], [20, 2, 50, 60]]), torch.tensor([1, 0]), torch.tensor([2, 0])

    edges = roi_align(pyramid.detail.maps[0], torch.cat([image[:, None], boxes], 1), 14, 1 / 2, 1, aligned=True)
    joined = torch.cat([head.upsample(head.roi_features(pyramid, boxes, image)).relu(), edges], 1)
    every_class = head.predictor(head.refine(joined).permute(0, 2, 3, 1))
    expected = every_class[torch.arange(2), :, :, labels]
    torch.testing.assert_close(head.predict(pyramid, boxes, image, labels), expected, atol=1e-4, rtol=1e-4)


def test_a_corner_of_the_unet_sees_the_far_side_of_its_box():
    unet = tiny_model("model.mask_head={unet: true, convs: 4, norm: none}").mask_head.convs
    features = torch.randn(1, unet.first.in_channels, 14, 14, requires_grad=True)
    unet(features)[..., 1, 1].sum().backward()
    assert features.grad[..., 12, 12].any()


def test_dice_weighs_a_thin_mask_as_much_as_a_full_one():
    masks = torch.zeros(2, 28, 28)
    masks[0, :2], masks[1] = 1, 1
    left_half = masks * (torch.arange(28) < 14)
    assert mask_head.dice_loss(masks, masks).tolist() == [0, 0]
    assert mask_head.dice_loss(left_half, masks).tolist() == pytest.approx([1 / 3, 1 / 3], abs=0.01)
