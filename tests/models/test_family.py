"""Cascade, the box losses, agnostic boxes and NMS, and timm's backbones."""

import json

import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file
from torch.nn import functional as F

import detkit
from detkit.config.heads import BoxHeadConfig
from detkit.config.train import TrainConfig
from detkit.engine.train_step import StepSettings, TrainStep
from detkit.models.gradient_checkpointing import CheckpointedBlock
from detkit.models.losses import BoxLoss
from detkit.models.sampling import SampledIndices
from detkit.structures.boxes import decode, encode, take
from tests.helpers import liven, random_batch, random_boxes, tiny_model

CASCADE = "model.box_head.cascade_ious=[0.6, 0.7]"


@pytest.mark.parametrize("name", ["l1", "smooth_l1", "giou"])
def test_each_box_loss_is_its_reference_on_the_positives_and_finite_on_the_rest(name):
    generator = torch.Generator().manual_seed(0)
    references, boxes = (random_boxes(12, (90, 90), generator)[None] for _ in range(2))
    references[0, 8:], boxes[0, 10:] = 0, 0
    deltas, slot = torch.randn(1, 12, 4, generator=generator).requires_grad_(), torch.arange(12)[None]
    config = BoxHeadConfig(box_loss=name, box_loss_weight=3)
    loss = BoxLoss(config, (10, 5), 1)(deltas, references, boxes, SampledIndices(slot, slot < 5, slot < 8))
    own, start, end = deltas[0, :5], references[0, :5], boxes[0, :5]
    if name == "giou":
        expected = torchvision.ops.generalized_box_iou_loss(decode(own, start, (10, 5)), end, "sum")
    else:
        expected = F.smooth_l1_loss(own, encode(end, start, (10, 5)), reduction="sum", beta=(name != "l1") / 9)
    torch.testing.assert_close(loss, 3 * expected / 8)
    torch.testing.assert_close(*(torch.autograd.grad(one, deltas)[0] for one in (loss, 3 * expected / 8)))


def test_agnostic_nms_leaves_no_two_classes_on_one_place():
    overlaps, best = [], set()
    for is_agnostic in (False, True):
        model = liven(tiny_model(f"model.box_head.agnostic_nms={is_agnostic}", "model.box_head.agnostic_boxes=true"))
        found = model.eval().detect(random_batch())
        boxes = found.boxes[0, found.valid[0]]
        overlaps.append(torchvision.ops.box_iou(boxes, boxes).fill_diagonal_(0).max())
        best.add(found.labels[0, 0].item())
        assert len(best) == 1 and len(model.box_head.regressor.bias) == 4
    assert overlaps[0] == 1 and overlaps[1] <= 0.5


def test_a_cascade_with_shared_layers_is_saved_and_loaded_as_one(tmp_path):
    model = liven(tiny_model(CASCADE, "model.box_head.shared_layers=true", "model.box_head.convs=1")).eval()
    loaded = detkit.load(detkit.save(model, tmp_path / "w.safetensors"), device="cpu").model
    first, _, last = loaded.box_head.stages
    assert last.fcs is first.fcs and last.convs is first.convs and last.regressor is not first.regressor
    torch.testing.assert_close(loaded.detect(random_batch()).boxes, model.detect(random_batch()).boxes)


def test_the_refined_foreground_is_as_large_and_fits_the_last_stage():
    batch, rois = random_batch(), {}
    for is_refined in (False, True):
        model = liven(tiny_model(CASCADE, f"model.box_head.refined_foreground={is_refined}"))
        pyramid = model.features(batch)
        rois[is_refined], _ = model.box_head(pyramid, model.rpn(pyramid, batch)[0], batch)
    plain, refined = rois.values()
    assert torch.equal(plain.samples.positive, refined.samples.positive)
    moved = (plain.boxes != refined.boxes).any(2)
    ious = torchvision.ops.box_iou(refined.boxes[moved], take(batch.targets.boxes, refined.objects)[moved]).diagonal()
    assert moved.any() and (ious >= 0.7).all()


def test_a_cascades_stages_see_refined_boxes_and_ask_for_more():
    model, seen = liven(tiny_model(CASCADE)), []
    for stage in model.box_head.stages:
        stage.losses = lambda outputs, rois, batch, own=stage.losses: seen.append(rois) or own(outputs, rois, batch)
    losses = model(batch := random_batch())
    assert {"class", "box_2", "class_3", "mask"} <= set(losses) and not torch.equal(seen[1].boxes, seen[2].boxes)
    for rois, least in zip(seen, (0.5, 0.6, 0.7), strict=True):
        iou = torchvision.ops.box_iou(rois.boxes[0], batch.targets.boxes[0]).amax(1)
        assert torch.equal(rois.samples.positive[0], (iou >= least) & rois.samples.valid[0])


def test_a_cascade_of_like_stages_that_move_nothing_detects_as_one_stage(run):
    plain, cascade = (
        detkit.build_model(
            "quickstart", detkit.load(run.checkpoint).classes, [f"model.weights={run.checkpoint}", *more]
        )
        for more in ([], [CASCADE])
    )
    for head in (plain.box_head, *cascade.box_head.stages):
        head.regressor.weight.data.zero_(), head.regressor.bias.data.zero_()
    torch.testing.assert_close(
        *(vars(model.eval().detect(random_batch(), 0.0)) for model in (plain, cascade)), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    "name",
    [
        "test_convnext",
        "test_efficientnet",
        "test_vit",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("swin_tiny_patch4_window7_224", "resnext26ts", "mobilenetv3_small_050")
        ),
    ],
)
def test_a_timm_backbone_takes_its_weights_and_preprocessing_and_trains(name, tmp_path):
    classifier = timm.create_model(name).eval()
    save_file(
        {key: tensor.contiguous() for key, tensor in classifier.state_dict().items()},
        path := tmp_path / "w.safetensors",
    )
    keys = f"type: timm, name: {name}, weights: {path}, norm: frozen_bn, frozen_stages: 2, drop_path: 0.1"
    model = tiny_model(f"model.backbone={{{keys}}}").eval()
    assert model.config.input.std == pytest.approx([255 * value for value in classifier.pretrained_cfg["std"]])
    image = torch.randn(1, 3, *[classifier.pretrained_cfg["input_size"][1]] * 2)
    theirs = classifier.forward_intermediates(image, intermediates_only=True)[-1]
    ours = model.backbone(image)[-1]
    torch.testing.assert_close(ours, F.interpolate(theirs, ours.shape[2:], mode="bilinear"), atol=1e-4, rtol=1e-3)

    train_step = TrainStep(model.train(), StepSettings(TrainConfig(gradient_checkpointing=True)))
    before = {key: tensor.clone() for key, tensor in train_step.parameters.items()}
    assert not train_step([random_batch()], 1e-3)["skipped"]
    assert all(train_step.optimizer.state[tensor]["step"] == 1 for tensor in train_step.parameters.values())
    assert (len(before) < len(list(model.parameters()))) == (name != "test_vit")  # it has no early map to freeze
    assert sum(isinstance(one, CheckpointedBlock) for one in model.backbone.modules()) > 1
    decayed = {id(one) for group, own in train_step.optimizer.groups.items() if group.weight_decay for one in own}
    assert not [
        key for key, one in train_step.parameters.items() if id(one) in decayed and ("pos" in key or "token" in key)
    ]


def test_timm_weights_that_do_not_fit_and_unknown_names_are_refused(tmp_path):
    state = timm.create_model("test_efficientnet").state_dict()
    save_file({key: one for key, one in state.items() if "blocks.3" not in key}, path := tmp_path / "w.safetensors")
    with pytest.raises(detkit.DetkitError, match=r"does not fit test_efficientnet.*blocks\.3"):
        tiny_model(f"model.backbone={{name: test_efficientnet, weights: {path}, norm: bn}}")
    with pytest.raises(detkit.DetkitError, match="did you mean 'convnext_tiny'"):
        tiny_model("model.backbone={name: convnext_tny, norm: bn}")
    with pytest.raises(detkit.DetkitError, match=r"model\.backbone\.name"):
        tiny_model(f"model.backbone={json.dumps({'name': 'hf-hub:someone/model', 'norm': 'bn'})}")
