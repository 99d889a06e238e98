"""Every shipped config, and that each kind of model can learn."""

import math
import shutil

import pytest
import timm
import torch
import torchvision
from safetensors.torch import save_file

import detkit
from detkit.config.resolver import ConfigResolver
from detkit.config.shipped import shipped_configs
from detkit.data.shapes import draw_shapes
from tests.helpers import SHARED, add_keypoints, needs_shared, rows_of, with_ci_cases
from tests.weights.seeded import published

CASCADE = ["model.box_head.cascade_ious=[0.6, 0.7]", "model.box_head.agnostic_boxes=true"]
KEYPOINTS = ["model.mask_head=null", "model.keypoint_head={convs: 2, channels: 32, norm: gn}"]


@pytest.fixture(scope="module")
def posed_shapes(tmp_path_factory):
    """Four images, which are their own validation split."""
    draw_shapes(folder := tmp_path_factory.mktemp("posed"), train=4, val=0)
    add_keypoints(folder)
    shutil.copy(folder / "train.json", folder / "val.json")
    return folder


def stand_in_weights(name, folder):
    """Seeded weights in the very form of those that the config would download."""
    config, path = ConfigResolver.of(name).user, folder / "weights.pth"
    if source := config.get("model.weights"):
        torch.save(published(source.removeprefix("torchvision/")).state_dict(), path)
        return [f"model.weights={path}"]
    if not (source := config.get("model.backbone.weights")):
        return []
    kind = source.removeprefix("timm/").partition(".")[0]
    network = (
        getattr(torchvision.models, kind)(zero_init_residual=True) if "resnet" in kind else timm.create_model(kind)
    )
    save_file(network.state_dict(), path)
    return [f"model.backbone.weights={path}"]


IN_CI = ["mask_rcnn_r50_fpn_lsj", "cascade_rcnn_r18_small", "keypoint_rcnn_r18_small", "mask_rcnn_convnext_tiny"]


@pytest.mark.slow
@pytest.mark.parametrize("name", with_ci_cases(IN_CI, shipped_configs()))
def test_each_shipped_config_steps_evaluates_saves_and_reloads(name, posed_shapes, tmp_path):
    few = "{per_level: 20, per_image: 20}"
    small = ["model.input={short_side: 64, max_side: 96}", "model.box_head={samples: 8, max_detections: 2}"]
    small += [f"model.rpn={{train_proposals: {few}, test_proposals: {few}}}", "train={max_steps: 1, batch_size: 2}"]
    small.append("data.allow_leaks=true")
    run = detkit.train(name, posed_shapes, tmp_path / "run", [*small, *stand_in_weights(name, tmp_path), "device=cpu"])
    (row,) = rows_of(run.folder)
    assert row["skipped"] == 0 and math.isfinite(row["val/loss"]) and ("loss_box_3" in row) == ("cascade" in name)
    assert ("keypoints" in run.metrics) == ("keypoint" in name)
    assert detkit.evaluate(run.checkpoint, overrides=["device=cpu"]) == run.metrics


@pytest.mark.slow
@pytest.mark.parametrize(("family", "kind"), [(CASCADE, "segm"), (KEYPOINTS, "keypoints")])
def test_each_family_overfits(family, kind, posed_shapes, tmp_path):
    recipe = ["train={max_steps: 150, batch_size: 2, eval_every: 99}", "augment.flip=0", "data.allow_leaks=true"]
    metrics = detkit.train("quickstart", posed_shapes, tmp_path, [*family, *recipe]).metrics
    assert metrics["bbox"]["AP50"] >= 90 and metrics[kind]["AP50"] >= 90
    assert f"<b>{metrics[kind]['AP']:.1f}</b>" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
@needs_shared
@pytest.mark.exhaustive
def test_real_coco_records_train_a_cascade_and_a_keypoint_head(tmp_path):
    for name, family in (("segm", CASCADE), ("keypoints", KEYPOINTS)):
        overrides = [*family, "train.max_steps=19", "model.box_head.max_detections=5"]
        run = detkit.train("quickstart", SHARED / "data/sets/coco-mini", tmp_path / name, overrides)
        first, *_, last = rows = rows_of(run.folder)
        assert sum(row["skipped"] for row in rows) == 0 and last["loss"] < first["loss"]
        assert run.metrics[name]["per_class"]["person"]["objects"] > 100
