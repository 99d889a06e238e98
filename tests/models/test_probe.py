import torch

import detkit
from detkit.models.roi_heads.probe import mean_logits
from tests.helpers import liven, random_batch, tiny_model

PROBE = (
    "model.backbone={type: vit, name: test_vit, weights: null, frozen_stages: 0, token_stride: 24, linear_probe: true}"
)


def class_logits(model, batch):
    return model.box_head.predict(model.features(batch), batch.targets.boxes).logits


def test_a_box_gets_the_logits_of_the_tokens_under_it():
    model = tiny_model(PROBE)
    model.probe.classifier.weight.data[:2, :2] = torch.eye(2)
    tokens = torch.zeros(2, model.backbone.probe_channels, 4, 8)  # of images of 96 x 192 px
    tokens[0, 0, :, :4] = tokens[0, 1, :, 4:] = tokens[1, 1] = 1

    logits = model.probe(tokens, torch.zeros(2, 3, 96, 192))
    left, right = [0.0, 0, 80, 96], [112.0, 0, 192, 96]
    found = mean_logits(logits, torch.tensor([left, right, left]), torch.tensor([0, 0, 1]), model.ops)
    assert found.argmax(1).tolist() == [0, 1, 1]
    torch.testing.assert_close(found[1], found[2])


def test_the_probe_learns_at_the_full_rate_as_an_output_layer():
    model = tiny_model(PROBE)
    model(random_batch())["class"].backward()
    weight = model.probe.classifier.weight
    assert weight.grad.abs().amax(1).all() and model.parameter_groups()[weight] == (True, True, None)


def test_one_image_of_a_batch_keeps_its_logits():
    model, batch = liven(tiny_model(PROBE)), random_batch()
    alone = model.box_head.predict(model.features(batch).of_image(1), batch.targets.boxes[1:2]).logits
    torch.testing.assert_close(alone[0], class_logits(model, batch)[1], atol=1e-4, rtol=1e-4)


def test_fine_tuning_carries_the_probe_by_class_name(tmp_path):
    old, batch = liven(tiny_model(PROBE)), random_batch()
    weights = detkit.save(old, tmp_path / "old.safetensors")
    new = detkit.build_model("finetune_mask_rcnn", ["c", "a"], [f"model.weights={weights}"])
    torch.testing.assert_close(class_logits(new, batch), class_logits(old, batch)[..., [2, 0, 3]], atol=1e-4, rtol=1e-4)
