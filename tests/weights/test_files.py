"""Weight files as people have them: each is read, or refused with what was found."""

import argparse
import collections
import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from safetensors.torch import save_file
from torchvision.models import detection
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead

import detkit
from detkit.cli.main import main
from detkit.config.resolver import load_config
from detkit.errors import WeightsError
from detkit.weights.file import Checkpoint, read_metrics, read_safetensors, write_checkpoint, write_safetensors
from detkit.weights.foreign.state import read_state


@pytest.fixture(scope="module")
def model():
    return torch.nn.Sequential(torch.nn.Conv2d(3, 2, 3), torch.nn.BatchNorm2d(2))


@pytest.fixture(scope="module")
def pth(tmp_path_factory):
    """A torchvision Faster R-CNN with three classes."""
    path = tmp_path_factory.mktemp("weights") / "model.pth"
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    heads = {"box_head": TwoMLPHead(256 * 49, 16), "box_predictor": FastRCNNPredictor(16, 4)}
    torch.save(detection.FasterRCNN(backbone, **heads).state_dict(), path)
    return path


def prefixed(model, prefix):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


def with_everything(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return {
        "ema": {name: tensor * 0 for name, tensor in model.state_dict().items()},
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "args": argparse.Namespace(out=Path("runs")),
        "best": np.float64(0.4),
        "history": collections.defaultdict(list, loss=[np.zeros(2), torch.ones(1)]),
    }


def as_arrays(model):
    return {"model": {name: np.asarray(tensor.numpy(), order="F") for name, tensor in model.state_dict().items()}}


WRITERS = {
    "from DDP": lambda model, path: torch.save(prefixed(model, "module."), path),
    "compiled": lambda model, path: torch.save(prefixed(model, "module._orig_mod."), path),
    "from Lightning": lambda model, path: torch.save({"state_dict": prefixed(model, "model."), "epoch": 3}, path),
    "a training script's": lambda model, path: torch.save(with_everything(model), path),
    "the whole module": torch.save,
    "safetensors": lambda model, path: save_file(model.state_dict(), path),
    "pickled tensors": lambda model, path: path.write_bytes(pickle.dumps(model.state_dict())),
    **{
        f"pickled arrays {protocol}": lambda model, path, n=protocol: path.write_bytes(
            pickle.dumps(as_arrays(model), n)
        )
        for protocol in range(6)
    },
}


@pytest.mark.parametrize("way", WRITERS)
def test_the_state_dict_is_found(way, model, tmp_path):
    WRITERS[way](model, tmp_path / "weights")
    torch.testing.assert_close(read_state(tmp_path / "weights"), dict(model.state_dict()), atol=0, rtol=0)


def test_pickled_tensors_keep_their_types_and_layouts(tmp_path):
    grid = torch.arange(24.0).view(4, 6)
    state = {"view": grid[1:, ::2].T, "half": grid.bfloat16(), "count": torch.tensor(3), "empty": grid[:0]}
    (tmp_path / "weights").write_bytes(pickle.dumps(state))
    torch.testing.assert_close(read_state(tmp_path / "weights"), state, atol=0, rtol=0)


class LargerThanItsStorage:
    def __reduce__(self):
        rebuild, (storage, offset, _, *others) = torch.ones(2).__reduce_ex__(2)
        return rebuild, (storage, offset, (1000,), *others)


def test_a_pickled_tensor_cannot_reach_outside_its_storage(tmp_path):
    (tmp_path / "weights").write_bytes(pickle.dumps({"a": LargerThanItsStorage()}))
    with pytest.raises(WeightsError, match="out of bounds"):
        read_state(tmp_path / "weights")


class MakesAFolder:
    def __init__(self, function, path):
        self.call = function, (str(path),)

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("function", [os.mkdir, os.makedirs, torch.hub.set_dir])
@pytest.mark.parametrize("kind", ["pkl", "pth", "old pth"])
def test_no_file_runs_code(kind, function, tmp_path):
    content, path = {"model": MakesAFolder(function, tmp_path / "ran")}, tmp_path / "weights"
    if kind == "pkl":
        path.write_bytes(pickle.dumps(content))
    else:
        torch.save(content, path, _use_new_zipfile_serialization=kind == "pth")
    with pytest.raises(detkit.DetkitError, match=r"runs no code|no named tensors"):
        detkit.load(path)
    assert not (tmp_path / "ran").exists() and torch.hub.get_dir() != str(tmp_path / "ran")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"<!DOCTYPE html><html>", "not a weight file: it starts with b'<!DOCTYPE"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\x40\0\0\0\0\0\0\0{", "cut short"),
        (pickle.dumps({"epoch": 3, "lr": 0.1}), "only the keys epoch, lr"),
        (pickle.dumps({"a": np.array([None])}), "array of type"),
        (pickle.dumps({"a": np.array([np.nan])}), "a is not finite"),
        (pickle.dumps({"res2_0_branch2a_w": np.ones(2)}), "ImageNet or Detectron 1"),
        (pickle.dumps({"neck.a": np.ones(2), "roi_head.b": np.ones(2)}), "mmdetection"),
        (pickle.dumps({"encoder.w": np.ones(2), "decoder.w": np.ones(2)}), "found: 2 tensors, in encoder, decoder"),
    ],
)
def test_other_files_are_refused_with_what_they_are(content, message, tmp_path):
    (tmp_path / "model.pth").write_bytes(content)
    with pytest.raises(detkit.DetkitError, match=message):
        detkit.load(tmp_path / "model.pth")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (torchvision.models.resnet18, r"model\.backbone\.weights"),
        (lambda: detection.fasterrcnn_mobilenet_v3_large_fpn(weights_backbone=None), "MobileNet"),
        (
            lambda: detection.FasterRCNN(resnet_fpn_backbone(backbone_name="resnext50_32x4d", weights=None), 2),
            r"a ResNeXt, so .* is \[128, 64, 1, 1\], not \[64, 64, 1, 1\]",
        ),
    ],
)
def test_other_models_are_refused_with_what_they_are(build, message, tmp_path):
    torch.save(build().state_dict(), tmp_path / "model.pth")
    with pytest.raises(detkit.DetkitError, match=message):
        detkit.load(tmp_path / "model.pth")


def test_a_file_that_is_cut_short_or_lacks_a_tensor_is_refused(pth, tmp_path):
    (tmp_path / "short.pth").write_bytes(pth.read_bytes()[:100_000])
    with pytest.raises(detkit.DetkitError, match="cut short"):
        detkit.load(tmp_path / "short.pth")
    for name in ("roi_heads.box_predictor.bbox_pred.bias", "backbone.body.layer2.1.bn1.running_mean"):
        torch.save({key: value for key, value in torch.load(pth).items() if key != name}, tmp_path / "less.pth")
        with pytest.raises(detkit.DetkitError, match=r"regressor\.bias|running_mean is missing"):
            detkit.load(tmp_path / "less.pth")


def categories(*ids):
    return json.dumps({"categories": [{"id": id, "name": f"n{id}"} for id in ids]})


@pytest.mark.parametrize(
    ("file", "text", "expected"),
    [
        (None, "cat, traffic light,no", [(1, "cat"), (2, "traffic light"), (3, "no")]),
        (None, "a,N/A,c", [(1, "a"), (2, "unused_2"), (3, "c")]),
        ("names.txt", "\ufeffBackground\r\na\r\nb, c\r\né\r\n\r\n", [(1, "a"), (2, "b, c"), (3, "é")]),
        ("train.json", categories(30, 10, 20), [(10, "n10"), (20, "n20"), (30, "n30")]),
        ("train.json", categories(0, 1, 2, 3), [(1, "n1"), (2, "n2"), (3, "n3")]),
        ("train.json", categories(1, 3), [(1, "n1"), (2, "unused_2"), (3, "n3")]),
    ],
)
def test_class_names_can_be_given(file, text, expected, pth, tmp_path):
    if file:
        (tmp_path / file).write_text(text, encoding="utf-8")
    out = tmp_path / "model.safetensors"
    assert main(["import", str(pth), "--out", str(out), "--classes", str(tmp_path / file) if file else text]) == 0
    assert list(detkit.load(out).model.classes) == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [("a,b", "3 classes.* 2 are named"), ("a,b,c,d", "4 are named"), ("a,b,a", "called 'a'"), ("x.json", "be read")],
)
def test_class_names_that_do_not_fit_are_refused(names, message, pth, tmp_path):
    with pytest.raises(detkit.DetkitError, match=message):
        detkit.import_weights(pth, tmp_path / "model.safetensors", names)


def test_without_names_the_classes_are_numbered_and_that_is_said(pth, caplog):
    assert detkit.load(pth).classes == ["class_1", "class_2", "class_3"] and "no class names" in caplog.text
    assert detkit.load(pth, ["model.weights_classes=[a, b, c]"]).classes == ["a", "b", "c"]


def test_import_stores_the_overrides_and_overwrites_nothing(pth, tmp_path):
    out = detkit.import_weights(pth, tmp_path / "model.safetensors", overrides=["model.input.short_side=600"])
    config = detkit.load(out).model.config
    assert (config.input.short_side, config.input.resize, config.backbone.depth) == (600, "torchvision", 18)
    for path, message in ((out, "overwrite"), (tmp_path / "model.pth", r"must end in \.safetensors")):
        with pytest.raises(detkit.DetkitError, match=message):
            detkit.import_weights(pth, path)


@pytest.mark.parametrize("override", ["model.box_head.fcs=3", "model.neck.channels=16", "model.mask_head=null"])
def test_loading_to_detect_is_strict(override, run):
    with pytest.raises(detkit.DetkitError, match="do not fit"):
        detkit.load(run.checkpoint, [override])


def test_a_newer_format_is_refused(tmp_path):
    save_file({}, tmp_path / "new.safetensors", {"detkit": '{"format_version": 99}'})
    with pytest.raises(detkit.DetkitError, match="upgrade"):
        detkit.load(tmp_path / "new.safetensors")


@pytest.mark.parametrize("metrics", [{}, {"step": 7, "bbox": {"AP": 0.25}}])
def test_the_stored_metrics_can_be_read_alone(metrics, tmp_path):
    checkpoint = Checkpoint({"weight": torch.ones(2)}, load_config("quickstart"), (), metrics)
    write_checkpoint(checkpoint, tmp_path / "best.safetensors")
    assert read_metrics(tmp_path / "best.safetensors") == metrics


def test_the_metrics_of_a_missing_or_damaged_file_are_refused(tmp_path):
    path = tmp_path / "best.safetensors"
    with pytest.raises(WeightsError, match="cannot be read"):
        read_metrics(path)
    for metadata in ({"other": "{}"}, {"detkit": "{"}, {"detkit": "[]"}):
        save_file({"weight": torch.ones(2)}, path, metadata)
        with pytest.raises(WeightsError, match="header is damaged"):
            read_metrics(path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(WeightsError, match="cut short"):
        read_metrics(path)


def test_a_backbone_from_a_file_gives_its_features(pth, tmp_path):
    resnet, images = torchvision.models.resnet18().eval(), torch.randn(1, 3, 64, 64)
    torch.save(resnet.state_dict(), tmp_path / "resnet.pth")

    def build(path, *overrides):
        return detkit.build_model("mask_rcnn_r18_small", ["a"], [f"model.backbone.weights={path}", *overrides])

    expected = torch.nn.Sequential(*list(resnet.children())[:-2])(images)
    torch.testing.assert_close(build(tmp_path / "resnet.pth").backbone(images)[-1], expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(detkit.DetkitError, match="is missing"):
        build(tmp_path / "resnet.pth", "model.backbone.depth=34")
    with pytest.raises(detkit.DetkitError, match=r"give it as model\.weights"):
        build(pth)


def test_what_is_written_is_read_by_the_safetensors_library(tmp_path):
    kinds = (
        torch.bool,
        torch.uint8,
        torch.int64,
        torch.int32,
        torch.float16,
        torch.bfloat16,
        torch.float32,
        torch.float64,
    )
    tensors = {
        f"{kind} {shape}": (3 * torch.rand(shape)).to(kind) for kind in kinds for shape in ((), (3, 5), (2, 0, 3))
    }
    write_safetensors(tensors, {"note": "é"}, tmp_path / "all.safetensors")
    read, metadata = read_safetensors(tmp_path / "all.safetensors")
    torch.testing.assert_close(read, tensors, atol=0, rtol=0)
    assert metadata == {"note": "é"}
