"""A user's subclasses of the RPN and the RoI heads, starting from the example in docs/models.md."""

import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

import detkit
from detkit.config.schema import Config
from detkit.engine.train_step import TrainStep
from detkit.errors import ConfigError
from detkit.inference import detection
from detkit.weights.file import read_checkpoint, read_safetensors
from tests.engine.recipes import TINY, assert_same_run, signal_in
from tests.helpers import liven, random_batch, rows_of, tiny_model
from tests.models.docs import snippets_under

MORE = """
from torch import nn
from detkit.parts import KeypointHead, MaskHead


class Adding:
    def __init__(self, *args, name: str = "mine", **kwargs):
        super().__init__(*args, **kwargs)
        self.name = name
        self.offset = nn.Parameter(torch.zeros(()))
        self.unused = nn.Linear(2, 2)

    def losses(self, *args, **kwargs):
        out = super().losses(*args, **kwargs)
        out[self.name] = (self.offset - 1 - torch.rand(()) * self.training / 100) ** 2
        return out


class AddingRPN(Adding, RPN): ...
class AddingBox(Adding, BoxHead): ...
class AddingMask(Adding, MaskHead): ...
class AddingKeypoints(Adding, KeypointHead): ...
class SameRPN(RPN): ...
class SameBox(BoxHead): ...
class SameMask(MaskHead): ...
class SameKeypoints(KeypointHead): ...


class WeightedFocalHead(FocalHead):
    def __init__(self, *args, weight: float = 1.0, **kwargs):
        super().__init__(*args, **kwargs)
        self.weight = weight


class OnlyBackground(BoxHead):
    def sample(self, proposals, batch):
        rois = super().sample(proposals, batch)
        return rois.where(~rois.samples.positive)


class Returning(BoxHead):
    def __init__(self, *args, result: str, **kwargs):
        super().__init__(*args, **kwargs)
        self.result = result

    def losses(self, outputs, rois, batch):
        out = super().losses(outputs, rois, batch)
        return eval(self.result)


class Uninitialised(BoxHead):
    def __init__(self, *args, **kwargs): ...


class Typed(BoxHead):
    def __init__(self, config: "NotImported", *args, gamma: float = 2.0):
        super().__init__(config, *args)
        self.gamma = gamma
"""
CASCADE = "model.box_head.cascade_ious=[0.6, 0.7]"
KEYPOINTS = "model.keypoint_head={convs: 1, channels: 8, names: [left_tip, right_tip, top]}"
ALL_ADDING = [
    *TINY,
    CASCADE,
    KEYPOINTS,
    "model.rpn={type: my_heads.AddingRPN, options: {name: rpn_mine}}",
    "model.box_head.type=my_heads:AddingBox",
    "model.mask_head.type=my_heads:AddingMask",
    "model.mask_head.options.name=mask_mine",
    "model.keypoint_head.type=my_heads:AddingKeypoints",
    "model.keypoint_head.options.name=keypoints_mine",
    "train.max_steps=3",
    "train.log_every=1",
    "data.workers=0",
]
ADDED = ["loss_rpn_mine", "loss_mine", "loss_mine_2", "loss_mine_3", "loss_mask_mine", "loss_keypoints_mine"]
ALL_SAME = [
    "model.rpn.type=my_heads:SameRPN",
    "model.box_head.type=my_heads:SameBox",
    "model.mask_head.type=my_heads:SameMask",
    "model.keypoint_head.type=my_heads:SameKeypoints",
]


@pytest.fixture(autouse=True)
def example(elsewhere, monkeypatch):
    code, config = snippets_under("Your own loss or sampling")
    Path("my_heads.py").write_text(code + MORE)
    Path("my.yaml").write_text(config)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("my_heads", None)


def assert_added_losses_were_trained(folder):
    first, *_, last = rows_of(folder)
    assert [first[name] for name in ADDED] == pytest.approx([1, 1, 1 / 2, 1 / 4, 1, 1], rel=0.03)
    assert last["loss"] == pytest.approx(sum(value for name, value in last.items() if name.startswith("loss_")))
    tensors = read_checkpoint(folder / "last.safetensors").tensors
    offsets = [tensor for name, tensor in tensors.items() if name.endswith(".offset")]
    assert len(offsets) == len(ADDED) and all(offset > 0 for offset in offsets)


def test_the_example_computes_a_focal_loss_on_anchors_inside_the_image():
    model, batch, seen = liven(detkit.build_model("my.yaml", ["a", "b", "c"])), random_batch(), {}
    for name, head in (("rpn", model.rpn), ("box", model.box_head)):
        head.losses = lambda *given, name=name, own=head.losses: own(*seen.setdefault(name, given))
    losses = model(batch)

    outputs, rois, _ = seen["box"]
    labels = torch.where(rois.samples.positive, batch.targets.labels.gather(1, rois.objects), 3)
    right = (outputs.logits.softmax(2) * F.one_hot(labels, 4)).sum(2)[rois.samples.valid]
    torch.testing.assert_close(losses["class"], (-((1 - right) ** 1.5) * right.log()).mean())

    _, anchors, _ = seen["rpn"]
    assert anchors.boxes.min() < 0 <= anchors.boxes[anchors.samples.valid].min()


def test_the_example_fine_tunes_standard_weights(shapes, tmp_path, caplog):
    recipe = [*TINY, "train.max_steps=1", "data.workers=0"]
    standard = detkit.train("quickstart", shapes, tmp_path / "standard", recipe)
    with caplog.at_level("INFO", "detkit"):
        own = detkit.train("my.yaml", shapes, tmp_path / "own", [*recipe, f"model.weights={standard.checkpoint}"])
    assert "skipped: nothing" in caplog.text and rows_of(own.folder)[0]["skipped"] == 0
    assert detkit.load(own.checkpoint, ["allow_imports=my_heads"]).model.box_head.gamma == 1.5


@pytest.mark.parametrize("more", [[], [CASCADE]])
def test_a_subclass_that_overrides_nothing_is_the_standard_part(more):
    results = []
    for types in ([], ALL_SAME):
        model = liven(tiny_model(KEYPOINTS, *more, *types))
        losses = model(random_batch())
        sum(losses.values()).backward()
        gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
        results.append((model.state_dict(), losses, gradients, model.eval().detect(random_batch()).tensors()))
    assert {type(head).__name__ for head in model.modules()} >= {"SameRPN", "SameBox", "SameMask", "SameKeypoints"}
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_added_losses_are_trained_logged_resumed_exactly_and_loaded_if_allowed(shapes, tmp_path, caplog):
    whole = detkit.train("quickstart", shapes, tmp_path / "whole", ALL_ADDING)
    assert_added_losses_were_trained(whole.folder)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        signal_in(patch, TrainStep, 2, signal.SIGINT)
        detkit.train("quickstart", shapes, folder := tmp_path / "broken", ALL_ADDING)
    del sys.modules["my_heads"]
    for attempt in (lambda: detkit.load(whole.checkpoint), lambda: detkit.train(out=folder, resume=True)):
        with pytest.raises(ConfigError, match=r"(?s)my_heads\.AddingRPN.*allow_imports=my_heads"):
            attempt()
    assert "my_heads" not in sys.modules

    detkit.train(out=folder, overrides=["allow_imports=my_heads"], resume=True)
    assert_same_run(folder, whole.folder)
    assert "changed" not in caplog.text

    loaded = detkit.load(whole.checkpoint, ["allow_imports=my_heads"]).model
    assert type(loaded.box_head.stages[2]).__name__ == "AddingBox" and loaded.mask_head.name == "mask_mine"
    assert loaded.rpn.offset == read_checkpoint(whole.checkpoint).tensors["rpn.offset"] > 0


@pytest.mark.slow
def test_two_processes_train_added_parameters_and_bear_unused_ones(shapes, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]
    torchrun += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
    train = ["-m", "detkit", "train", "--config", "quickstart", "--data", shapes, "--out", tmp_path / "run"]
    recipe = [override for override in ALL_ADDING if not override.startswith("train.batch_size=")]
    recipe += ["train.batch_size=4", "train.gradient_checkpointing=true"]
    result = subprocess.run([*torchrun, *train, *recipe], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert_added_losses_were_trained(tmp_path / "run")


def test_the_box_heads_sample_decides_what_every_roi_head_learns():
    losses = tiny_model("model.box_head.type=my_heads:OnlyBackground")(random_batch())
    assert losses["class"] > 0 and losses["box"] == losses["mask"] == 0


def test_options_are_read_by_their_annotations_also_through_a_parent_class():
    head = tiny_model("model.box_head={type: my_heads.WeightedFocalHead, options: {gamma: 3, weight: 2}}").box_head
    assert (repr(head.gamma), repr(head.weight)) == ("3.0", "2.0")
    assert tiny_model("model.box_head={type: my_heads.Typed, options: {gamma: 0.5}}").box_head.gamma == 0.5


@pytest.mark.parametrize(("override", "is_captured"), [("ops=auto", True), *((one, False) for one in ALL_SAME)])
def test_detecting_with_a_subclass_is_never_a_graph(override, is_captured, monkeypatch):
    monkeypatch.setattr(detection, "is_nvidia", lambda _: True)
    assert detection.can_be_captured(tiny_model(KEYPOINTS, override)) == is_captured


@pytest.mark.parametrize(
    ("override", "what", "where", "fix"),
    [
        ("mask_head.type=my_heads:FocalHead", "a head for model.box_head", "mask_head.type", "model.box_head.type="),
        ("box_head.type=my_heads:InsideRPN", "a head for model.rpn", "box_head.type", "model.rpn.type="),
        ("rpn.type=my_heads:SameMask", "a head for model.mask_head", "rpn.type", "model.mask_head.type="),
        ("neck.type=my_heads:FocalHead", "a head for model.box_head", "neck.type", "model.box_head.type="),
        ("rpn.type=torch.nn:Identity", "not a subclass of RPN", "rpn.type", "detkit.parts.RPN"),
        ("rpn.type=my_heads:masked_mean", "not a class", "rpn.type", "docs/models.md"),
        ("rpn.type=standrad", "no part of type", "rpn.type", "did you mean 'standard'"),
        ("rpn.options.gamma=2", "for a class of your own", "rpn.options", "leave them out"),
        ("box_head.type=my_heads:Uninitialised", "does not call", "box_head.type", "super().__init__"),
        ("box_head={type: my_heads.FocalHead, options: {gama: 2}}", "'gama'", "box_head.options", "mean 'gamma'"),
        ("box_head={type: my_heads.FocalHead, options: {stage: 2}}", "'stage'", "box_head.options", "gamma"),
        ("box_head={type: my_heads.SameBox, options: {gamma: 2}}", "'gamma'", "box_head.options", "docs/models.md"),
        ("box_head={type: my_heads.WeightedFocalHead, options: {gamma: x}}", "be 'x'", "box_head.options", "number"),
    ],
)
def test_a_class_that_does_not_fit_is_refused(override, what, where, fix):
    with pytest.raises(ConfigError) as refusal:
        tiny_model(f"model.{override}")
    assert what in refusal.value.what and f"model.{where}" in refusal.value.where and fix in refusal.value.fix


@pytest.mark.parametrize("more", [[], [CASCADE]])
@pytest.mark.parametrize(
    ("result", "what", "fix"),
    [
        ("None", "Returning.losses returned None", "return a dict"),
        ("out['box']", "returned a tensor of shape []", "return a dict"),
        ("{}", "returned an empty dict", "return a dict"),
        ("{0: out['box']}", "a loss named 0", "string"),
        ("{'mine': out['box'][None]}", "a tensor of shape [1] for 'mine'", "reduce it"),
        ("{'mine': out['box'].item()}", "a Python float for 'mine'", ".item()"),
        ("{'rpn_box': out['box']}", "two losses are named 'rpn_box'", "rename"),
        ("{'mask': out['box']}", "two losses are named 'mask'", "rename"),
        ("out if batch.targets.valid.any() else {'class': out['class']}", "'box' for some batches only", "zero"),
    ],
)
def test_losses_that_cannot_be_trained_are_refused(result, what, fix, more):
    model = tiny_model(
        *more, "model.box_head.type=my_heads:Returning", f"model.box_head.options.result={json.dumps(result)}"
    )
    with pytest.raises(ConfigError) as refusal:
        model(random_batch())
        model(random_batch(objects=(0, 0)))
    assert what in refusal.value.what and refusal.value.where.endswith("_head.type") and fix in refusal.value.fix


def test_a_name_that_a_later_stage_takes_is_refused():
    model = tiny_model(CASCADE, "model.box_head.type=my_heads:AddingBox", "model.box_head.options.name=box_2")
    with pytest.raises(ConfigError, match="two losses are named 'box_2'"):
        model(random_batch())


def test_a_run_that_was_stored_without_the_rpns_type_and_options_opens_and_resumes(shapes, tmp_path, caplog):
    def forget(config):
        del config["model"]["rpn"]["type"], config["model"]["rpn"]["options"]
        return config

    dump = Config.model_dump
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Config, "model_dump", lambda *args, **kwargs: forget(dump(*args, **kwargs)))
        signal_in(patch, TrainStep, 5, signal.SIGINT)
        detkit.train("quickstart", shapes, tmp_path, [*TINY, "train.max_steps=6", "data.workers=0"])
    _, metadata = read_safetensors(max(tmp_path.glob("resume/*.safetensors")))
    assert "options" not in json.loads(metadata["detkit_resume"])["config"]["model"]["rpn"]
    assert detkit.load(tmp_path / "last.safetensors").model.config.rpn.type == "standard"

    detkit.train(out=tmp_path, resume=True)
    assert "changed" not in caplog.text and rows_of(tmp_path)[-1]["step"] == 6
