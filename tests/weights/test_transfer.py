"""Fine-tuning keeps what it can, and says what."""

import json
import logging
from dataclasses import replace

import numpy as np
import pytest
import tifffile
import torch
from torchvision.models import detection

import detkit
from detkit.config.heads import AnchorConfig
from detkit.config.resolver import load_config
from detkit.inference.backend import TorchBackend
from detkit.inference.predictor import Predictor
from detkit.weights.file import Checkpoint, read_checkpoint, write_checkpoint
from detkit.weights.transfer import carry_anchors
from tests.engine.recipes import FEW_DETECTIONS
from tests.helpers import coco, write_dataset
from tests.weights.seeded import seed_weights

CLASSES = ["circle", "hexagon", "Triangle"]  # the run knows triangle, square and circle
BANDS = ["model.input.channels=5", "model.input.white_level=4095"]


@pytest.fixture
def start(run, caplog):
    def start(*overrides, config="finetune_mask_rcnn", classes=CLASSES):
        with caplog.at_level(logging.INFO, "detkit"):
            return detkit.build_model(config, classes, [f"model.weights={run.checkpoint}", *overrides])

    return start


def test_shared_classes_keep_their_boxes_and_masks(run, shapes, start):
    # The softmax now runs over other classes, so scores change; without NMS and limits, nothing else may.
    keep_all = ["model.box_head.nms_iou=1", "model.box_head.max_detections=300", "device=cpu"]
    predictors = detkit.load(run.checkpoint, keep_all), Predictor(TorchBackend(start(*keep_all).eval()), 0.05)
    old, new = (predictor(shapes / "images/train_0001.png", threshold=0) for predictor in predictors)
    for name in ("circle", "Triangle"):
        detections = [
            sorted(
                (*box, mask.pixels.tobytes())
                for box, mask, its in zip(p.boxes, p.masks, p.names, strict=True)
                if its.lower() == name.lower()
            )
            for p in (old, new)
        ]
        assert len(detections[0]) > 50 and detections[0] == detections[1]


def test_the_same_classes_in_another_order_keep_their_scores_too(run, shapes, start):
    predictors = (
        detkit.load(run.checkpoint, ["device=cpu"]),
        Predictor(TorchBackend(start(classes=["circle", "triangle", "square"]).eval()), 0.05),
    )
    old, new = (predictor(shapes / "images/train_0001.png", 0.05) for predictor in predictors)
    assert old.names == new.names and np.array_equal(old.boxes, new.boxes)
    np.testing.assert_allclose(old.scores, new.scores, atol=1e-6)


def test_a_new_class_starts_fresh_and_the_report_has_three_lines(run, start, caplog):
    model, fresh = start(), detkit.build_model("quickstart", CLASSES)
    assert torch.equal(model.box_head.regressor.weight[4:8], fresh.box_head.regressor.weight[4:8])
    assert torch.equal(model.mask_head.predictor.weight[1], fresh.mask_head.predictor.weight[1])
    count = len(model.state_dict())
    assert caplog.messages == [
        f"loaded: {count} of the model's {count} tensors, from {run.checkpoint}",
        "resized: the heads, from 3 classes to 3; kept by name: circle, Triangle; new: hexagon; dropped: square "
        "(model.keep_weights_classes=true keeps those that the data lacks)",
        "skipped: nothing",
    ]


def test_the_weights_fill_in_what_the_config_leaves_out(start):
    config = start("model.box_head.samples=8").config
    assert (config.backbone.depth, config.input.short_side, config.box_head.samples) == (10, 128, 8)


@pytest.mark.parametrize(
    ("override", "sources"),
    [
        ("ratios=[0.2, 0.5, 1, 2, 5]", [0, 0, 1, 2, 2]),
        ("ratios=[2, 1, 0.5]", [2, 1, 0]),
        ("ratios=[1]", [1]),
        ("sizes=[[12, 24], [24, 48], [48, 96], [96, 192], [192, 384]]", [0, 1, 2, 0, 1, 2]),
    ],
)
def test_each_anchor_starts_from_the_same_or_the_most_similar(override, sources, run, start, caplog):
    trained = read_checkpoint(run.checkpoint).tensors
    predictor = start(f"model.rpn.anchors.{override}").rpn.head.predictor
    for name, tensor in predictor.named_parameters():
        rows = trained[f"rpn.head.predictor.{name}"].split(5)
        assert torch.equal(tensor, torch.cat([rows[source] for source in sources]))
    assert "the RPN, in which each anchor" in caplog.messages[-2] and caplog.messages[-1] == "skipped: nothing"


def test_anchors_that_a_foreign_file_could_not_tell_are_stated_not_changed(run):
    assumed = replace(read_checkpoint(run.checkpoint), anchors_are_assumed=True)
    assert carry_anchors(assumed, AnchorConfig(ratios=(0.25, 0.5, 1))) == {}
    assert len(carry_anchors(assumed, AnchorConfig(ratios=(0.25, 0.5, 1, 2)))["rpn.head.predictor.bias"]) == 20


def test_a_run_without_a_config_keeps_what_was_learnt_on_thin_objects(run, tmp_path):
    document = coco()
    for annotation in document["annotations"]:
        annotation.update(bbox=[4, 10, 50, 6], area=300, segmentation=[[4, 10, 54, 10, 54, 16, 4, 16]])
    overrides = [f"model.weights={run.checkpoint}", "train.max_steps=1", "train.optimizer.lr=1e-9", "device=cpu"]
    tuned = detkit.train(None, write_dataset(tmp_path / "thin", document), tmp_path / "run", overrides)

    old, new = read_checkpoint(run.checkpoint), read_checkpoint(tuned.checkpoint)
    assert new.config.model.input == old.config.model.input
    assert new.config.model.rpn.anchors == AnchorConfig(
        sizes=old.config.model.rpn.anchors.sizes, ratios=(0.2, 0.5, 1, 2)
    )
    name = "rpn.head.predictor.weight"
    torch.testing.assert_close(new.tensors[name][5:], old.tensors[name])


def test_a_run_without_a_config_reads_images_as_the_weights_did(tmp_path):
    document = coco()
    (tmp_path / "data/images").mkdir(parents=True)
    for image in document["images"]:
        image["file_name"] = f"{image['id']}.tif"
        bands = np.random.default_rng(image["id"]).integers(0, 4096, (48, 64, 5), np.uint16)
        tifffile.imwrite(tmp_path / "data/images" / image["file_name"], bands, planarconfig="contig")
    (tmp_path / "data/train.json").write_text(json.dumps(document))

    model = detkit.build_model("quickstart", ["cat", "dog"], BANDS)
    trained = Checkpoint(model.state_dict(), load_config("quickstart", BANDS), model.classes)
    write_checkpoint(trained, tmp_path / "bands.safetensors")
    overrides = [f"model.weights={tmp_path / 'bands.safetensors'}", "train.max_steps=1", "device=cpu"]
    tuned = detkit.train(None, tmp_path / "data", tmp_path / "run", [*overrides, FEW_DETECTIONS])
    assert read_checkpoint(tuned.checkpoint).config.model.input == trained.config.model.input


def test_what_does_not_fit_is_reported(start, caplog):
    model = start("model.rpn.convs=2", config="finetune_faster_rcnn")
    assert model.mask_head is None and caplog.records[-1].levelname == "WARNING"
    assert caplog.messages[-1].startswith("skipped: rpn.head.convs.1 (starting fresh); mask_head.convs.0, ")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.backbone.depth=18", "backbone is not the one in"),
        ("model.backbone.norm=frozen_bn", "no statistics"),
        ("model.neck.norm=frozen_bn", r"model\.neck\.norm"),
    ],
)
def test_a_random_backbone_or_frozen_layer_is_refused(override, message, start):
    with pytest.raises(detkit.DetkitError, match=message):
        start(override)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_torchvisions_v2_fine_tunes_straight_from_its_file_on_the_fast_path(shapes, tmp_path, monkeypatch):
    state = seed_weights(detection.maskrcnn_resnet50_fpn_v2()).state_dict()
    torch.save(state, tmp_path / "v2.pth")
    monkeypatch.chdir(tmp_path)
    small = [
        "input.short_side=64",
        "box_head.samples=8",
        "rpn.test_proposals.per_image=10",
        "box_head.max_detections=4",
    ]
    overrides = ["model.weights=v2.pth", "train.max_steps=1", *(f"model.{setting}" for setting in small)]
    run = detkit.train("finetune_mask_rcnn", shapes, "run", overrides)
    assert json.loads((run.folder / "metrics.jsonl").read_text())["skipped"] == 0
    assert load_config(run.folder / "config.yaml").model.weights == str(tmp_path / "v2.pth")

    (tmp_path / "v2.pth").unlink()
    model = detkit.load(run.checkpoint).model
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in model.modules()) and model.rpn.head.is_local
    tensors = read_checkpoint(run.checkpoint).tensors
    assert torch.equal(tensors["mask_head.convs.3.norm.running_var"], state["roi_heads.mask_head.3.1.running_var"])
    assert 0 < (tensors["mask_head.convs.3.weight"] - state["roi_heads.mask_head.3.0.weight"]).abs().max() < 1e-3
