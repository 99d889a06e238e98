"""No config, a config that names no model, and one that names a size are one and the same recipe."""

import json
from pathlib import Path

import pytest
import timm
from safetensors.torch import save_file

import detkit
from detkit.api.check import inspect
from detkit.cli.main import main
from detkit.config.resolver import ConfigResolver, dump_config, load_config
from detkit.config.shipped import shipped_configs
from detkit.distributed.world import World
from detkit.engine.setup import settle_new_run
from detkit.weights.file import Checkpoint, write_checkpoint

SMALL_RUN = ["model.rpn.test_proposals.per_image=20", "model.box_head={max_detections: 5, samples: 8}", "device=cpu"]


def settled(config, data=None, *overrides):
    resolver = ConfigResolver.of(config, ["device=cpu", *overrides], data)
    return settle_new_run(resolver, None, World())[0]


def written(text, name="my.yaml"):
    Path(name).write_text(text)
    return name


def weights_of(config):
    write_checkpoint(Checkpoint({}, config, ()), path := Path("trained.safetensors"))
    return f"model.weights={path}"


def test_every_way_to_the_default_gives_the_same_settings(shapes):
    data = f"data: {{train: {json.dumps(str(shapes))}}}\n"
    expected = settled(None, shapes)
    assert expected.model.size == "small" and expected.train.optimizer.type == "muon"
    assert settled(written(data)) == settled(written(f"base: small\n{data}")) == expected
    assert settled("small", shapes) == settled(shipped_configs()["small"], shapes) == expected
    assert settled(written(shipped_configs()["small"].read_text(), "small.yaml"), shapes) == expected

    written("base: small\ntrain: {seed: 0}", "team.yaml")
    assert settled(written(f"base: team.yaml\n{data}")) == expected


@pytest.mark.parametrize("size", ["nano", "small"])
@pytest.mark.parametrize(
    "backbone", ["name: resnet50.a1_in1k", "weights: timm/resnet50.a1_in1k", "depth: 50", "type: resnet, depth: 50"]
)
def test_another_backbone_keeps_the_rest_of_the_recipe(shapes, size, backbone):
    usual = settled(size, shapes)
    config = settled(written(f"base: {size}\nmodel: {{backbone: {{{backbone}}}}}"), shapes)
    assert config.model.backbone.weights == "timm/resnet50.a1_in1k"
    assert getattr(config.model.backbone, "depth", 50) == 50
    assert config.model.model_dump(exclude={"backbone"}) == usual.model.model_dump(exclude={"backbone"})
    assert config.augment == usual.augment
    assert config.train.model_dump(exclude={"optimizer"}) == usual.train.model_dump(exclude={"optimizer"})


def test_an_edited_copy_of_a_size_is_followed(shapes):
    text = shipped_configs()["nano"].read_text().replace("channels: 64,", "channels: 96,").replace("[320,", "[416,")
    model = settled(written(text), shapes).model
    assert (model.neck.channels, model.keypoint_head.channels, model.input.short_side) == (96, 96, 416)


def test_a_classic_config_keeps_its_recipe(shapes):
    assert settled("mask_rcnn_r18_small", shapes) == load_config("mask_rcnn_r18_small", ["device=cpu"], shapes)


def test_a_run_is_never_recorded_as_a_size_that_it_is_not(shapes):
    small = settled("small", shapes)
    with pytest.raises(detkit.DetkitError, match="has the size small, and cannot become medium"):
        settled(None, shapes, "model.size=medium", weights_of(small))
    with pytest.raises(detkit.DetkitError, match="has no size, and cannot become nano"):
        settled(None, shapes, "model.size=nano", weights_of(load_config("mask_rcnn_r18_small")))
    with pytest.raises(detkit.DetkitError, match="cannot become medium"):
        ConfigResolver.of(None, ["model.size=medium"]).with_saved_run(small).resolve()
    for config in ("quickstart", written(dump_config(small))):
        with pytest.raises(detkit.DetkitError, match="the size medium cannot replace the model"):
            settled(config, shapes, "model.size=medium")

    assert settled("small", shapes, "model.size=medium") == settled("medium", shapes)
    for base, trained in [("medium", small), ("small", load_config("mask_rcnn_r18_small"))]:
        tuned = settled(base, shapes, weights_of(trained))
        assert (tuned.model.size, tuned.model.neck) == (trained.model.size, trained.model.neck)
        assert tuned.train.max_minutes == {"medium": 60, "small": 19}[base]


@pytest.mark.parametrize("config", ["nano", "mask_rcnn_r18_small"])
def test_sgd_is_refused_for_weights_that_do_not_train_with_it(shapes, config):
    sgd = "train.optimizer={type: sgd, weight_decay: 1e-4}"
    with pytest.raises(detkit.DetkitError, match=(advice := "model.backbone.weights=timm/resnet18.tv_in1k")):
        settled(config, shapes, sgd)
    assert settled(config, shapes, sgd, advice).model.backbone.depth == 18


def test_a_misspelt_key_is_refused_before_the_data_is_read():
    with pytest.raises(detkit.DetkitError, match=r"unknown key train\.epoch\n.*my\.yaml:2"):
        settled(written("data: {train: nowhere}\ntrain: {epoch: 3}"))


@pytest.mark.parametrize("config", [None, "train: {epochs: 2}", "base: nano\nmodel: {input: {short_side: 1400}}"])
def test_check_and_preview_take_any_such_config(shapes, config):
    if config:
        source = ["--config", written(f"{config}\ndata: {{train: {json.dumps(str(shapes))}}}")]
    else:
        source = ["--data", str(shapes)]
    assert main(["check", *source, "train.seed=1"]) == 0
    assert main(["preview", *source, "--out", "pictures", "--count", "1", "augment.mosaic=0"]) == 0
    assert len(list(Path("pictures").glob("*.jpg"))) == 1
    name = "my.yaml" if config else None
    assert inspect(shapes, config=name, overrides=["device=cpu"]).config == settled(name, shapes)


@pytest.mark.slow
def test_a_size_trains_and_resumes_with_another_backbone(shapes):
    save_file(timm.create_model("resnet50").state_dict(), "random.safetensors")
    config = written("base: small\nmodel: {backbone: {name: resnet50.a1_in1k}, input: {short_side: 64}}")
    overrides = ["model.backbone.weights=random.safetensors", *SMALL_RUN]
    run = detkit.train(config, shapes, "run", [*overrides, "train.max_steps=1"])
    first = load_config(run.folder / "config.yaml")
    assert (first.model.backbone.type, first.model.neck.channels, first.train.optimizer.type) == ("timm", 64, "muon")

    detkit.train(config, shapes, "run", [*overrides, "train.max_steps=2"], resume=True)
    assert load_config(run.folder / "config.yaml").model == first.model
    assert detkit.evaluate(run.checkpoint, config=config, overrides=overrides).keys() == run.metrics.keys()
