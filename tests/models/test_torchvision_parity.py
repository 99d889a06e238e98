"""With torchvision's conventions chosen in the config, detkit computes what torchvision does."""

import pytest
import torch

from detkit.config.resolver import load_config
from detkit.inference.predictions import predictions_of
from detkit.models.detector import Detector
from detkit.models.sampling import sample
from detkit.ops.dispatch import Ops
from detkit.structures.category import Category
from detkit.weights.foreign.torchvision import convert
from scripts.peers import twins
from scripts.peers.plain import never_resize
from tests.helpers import liven, match_as_sets, random_batch

LOSSES = {
    "rpn_objectness": "loss_objectness",
    "rpn_box": "loss_rpn_box_reg",
    "class": "loss_classifier",
    "box": "loss_box_reg",
    "mask": "loss_mask",
}


@pytest.fixture(scope="module", params=[["model.rpn.convs=1"], ["model.rpn.convs=2", "model.backbone.depth=50"]])
def models(request):
    overrides = [*twins.CONVENTIONS, "model.rpn.train_proposals.per_image=300", *request.param]
    config = load_config("mask_rcnn_r18_small", overrides).model
    torch.manual_seed(0)
    model = liven(Detector(config, [Category(id, str(id)) for id in range(5)], Ops()))
    return model, never_resize(twins.torchvision_twin(model))


@pytest.fixture(scope="module")
def batch():
    # 160 is no multiple of 64, so torchvision's coarsest anchors have their odd stride.
    return random_batch(classes=5, sizes=((160, 210), (150, 224)), objects=(6, 4))


def test_detections_match_as_sets(models, batch):
    model, twin = models
    with torch.no_grad():
        expected = twin.eval()(twins.as_lists(batch)[0])
    sizes = [tuple(size) for size in batch.sizes.tolist()]
    for ours, theirs in zip(predictions_of(model, model.eval().detect(batch), batch, sizes), expected, strict=True):
        assert len(ours.boxes) >= 50
        partner = match_as_sets(
            (ours.boxes, ours.scores, ours.labels + 1), (theirs["boxes"], theirs["scores"], theirs["labels"])
        )
        masks = torch.stack([torch.from_numpy(mask.to_array(ours.size)) for mask in ours.masks])
        probabilities = theirs["masks"][partner, 0]
        assert masks.any() and not masks.all()
        assert ((masks == (probabilities >= 0.5)) | ((probabilities - 0.5).abs() < 1e-3)).all()


def detkit_sampler(count, fraction, seed):
    """For torchvision: draws from its own match labels what detkit would."""

    def draw(labels):
        state = torch.full((len(labels), max(map(len, labels))), -1)
        for row, values in zip(state, labels, strict=True):
            row[: len(values)] = values.clamp(max=1)
        samples = sample(state, count, fraction, seed)

        def marks(chosen):
            return [torch.isin(torch.arange(len(v)), samples.index[i, chosen[i]]) for i, v in enumerate(labels)]

        return marks(samples.positive), marks(samples.valid & ~samples.positive)

    return draw


def test_losses_and_gradients_match_on_the_same_samples(models, batch, monkeypatch):
    model, twin = models
    proposed = []
    hook = model.rpn.register_forward_hook(lambda _, inputs, output: proposed.append(output[0]))
    ours = model.train()(batch)
    hook.remove()

    def same_proposals(*arguments, own=twin.rpn.filter_proposals):
        """Scores that differ in the last digit may swap places, so the sets are compared and one order used."""
        boxes, scores = own(*arguments)
        for mine, theirs in zip(proposed[0].boxes, boxes, strict=True):
            assert torch.cdist(mine, theirs, p=torch.inf).amin(1).max() < 0.01
        return list(proposed[0].boxes), scores

    monkeypatch.setattr(twin.rpn, "filter_proposals", same_proposals)
    twin.rpn.fg_bg_sampler = detkit_sampler(256, 0.5, batch.seed)
    twin.roi_heads.fg_bg_sampler = detkit_sampler(128, 0.25, batch.seed + 1)
    theirs = twin.train()(*twins.as_lists(batch))
    assert list(ours) == list(LOSSES)
    for name, their_name in LOSSES.items():
        assert ours[name] > 0
        torch.testing.assert_close(ours[name], theirs[their_name], rtol=1e-4, atol=0)

    sum(ours.values()).backward()
    sum(theirs.values()).backward()
    expected = convert({name: p.grad for name, p in twin.named_parameters() if p.requires_grad})
    gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    assert gradients.keys() == expected.keys()
    for name, gradient in gradients.items():
        # A ReLU input within rounding of zero can fall either way, which moves a few entries.
        assert (gradient - expected[name]).norm() <= 5e-3 * expected[name].norm(), name
