import pytest
import torch

import detkit
from detkit.models.layers import ConvNorm
from tests.helpers import liven, random_batch, random_lists, tiny_model


def test_frozen_batch_norm_folded_equals_batch_norm():
    torch.manual_seed(0)
    plain, folded = ConvNorm(3, 4, 3, norm="bn").eval(), ConvNorm(3, 4, 3, norm="frozen_bn")
    state = {name: torch.rand_like(tensor) + 0.1 for name, tensor in folded.state_dict().items()}
    for conv in (plain, folded):
        conv.load_state_dict(state, strict=False)
    images = torch.randn(2, 3, 8, 8)
    outputs = [conv(images) for conv in (folded, plain)]
    torch.testing.assert_close(*outputs)
    for output in outputs:
        output.square().mean().backward()
    torch.testing.assert_close(folded.weight.grad, plain.weight.grad)


@pytest.mark.parametrize("objects", [(3, 2), (0, 2), (0, 0)])
def test_every_batch_gives_every_loss_and_every_gradient(objects):
    model = tiny_model()
    losses = model(random_batch(objects=objects))
    sum(losses.values()).backward()
    assert list(losses) == ["rpn_objectness", "rpn_box", "class", "box", "mask"]
    assert (losses["mask"] > 0) == any(objects)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


def test_a_crowd_region_is_not_background_in_either_stage():
    images, _ = random_lists(sizes=[(128, 128)], objects=[0])
    everywhere = {"boxes": torch.tensor([[-999.0, -999, 999, 999]]), "labels": torch.tensor([1]), "iscrowd": [1]}
    nothing = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0)}
    ignored, background = (tiny_model()(detkit.make_batch(images, [t], 4, seed=0)) for t in (everywhere, nothing))
    assert all(loss == 0 for loss in ignored.values())
    assert background["rpn_objectness"] > 0 and background["class"] > 0


def test_objects_without_masks_teach_only_the_boxes():
    images, targets = random_lists()
    boxes_only = [{"boxes": target["boxes"], "labels": target["labels"]} for target in targets]
    losses = tiny_model()(detkit.make_batch(images, boxes_only, 4, seed=0))
    assert losses["mask"] == 0 and losses["box"] > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_keeps_geometry_in_float32_and_all_gradients(dtype):
    model, batch = tiny_model(), random_batch()
    with torch.autocast("cpu", dtype):
        losses = model(batch)
        detections = model.detect(batch)
    sum(losses.values()).backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    assert {tensor.dtype for tensor in (*losses.values(), detections.boxes, detections.masks)} == {torch.float32}
    torch.testing.assert_close(losses["rpn_objectness"], model(batch)["rpn_objectness"], rtol=0.02, atol=0)


def test_padding_is_zero_after_normalising():
    batch = random_batch()
    images = tiny_model().normalise(batch.images, batch.sizes)
    assert not images[0, :, 96:].any() and not images[1, :, :, 90:].any() and images[1, :, :110, :90].all()
    assert images.is_contiguous(memory_format=torch.channels_last)


def test_no_detections_still_have_masks_and_a_best_score():
    detections = tiny_model().eval().detect(random_batch(), threshold=0.99)
    assert not detections.valid.any() and detections.masks.shape == (2, 100, 28, 28)
    assert 0.1 < detections.scores.max() < 0.99


def test_the_seed_decides_the_initial_weights():
    first, again, other = (liven(tiny_model(f"train.seed={seed}")).neck.outputs[0].weight for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)
