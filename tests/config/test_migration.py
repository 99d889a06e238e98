import json
from pathlib import Path

import numpy as np
import pytest
import yaml

import detkit
from detkit.config import migration
from detkit.config.resolver import ConfigResolver, dump_config, load_config, validate_stored
from detkit.config.source import as_override
from detkit.engine.checkpoint.run_config import read_config, with_saved_settings, write_config
from detkit.engine.checkpoint.run_folder import RunFolder
from detkit.engine.checkpoint.state_file import read_state
from detkit.errors import ConfigError
from detkit.weights.file import read_checkpoint
from tests.helpers import SHARED

FORMAT_1 = Path(__file__).with_name("format_1.yaml")
RELEASED = SHARED / "released"
needs_releases = pytest.mark.skipif(not RELEASED.is_dir(), reason="needs the files of earlier releases")
AS_THE_RUN_READ_ITS_DATA = [as_override(*setting) for setting in migration.KEPT_BY_FORMAT_1_RUNS.items()]


def load(text, *overrides):
    Path("my.yaml").write_text(text)
    return load_config("my.yaml", overrides)


def test_a_format_1_config_means_the_same_as_a_file_a_base_and_inside_weights():
    config = load_config(FORMAT_1)
    model = config.model
    assert config.version == migration.CONFIG_VERSION
    assert (model.rpn.box_loss, model.rpn.beta, model.box_head.box_loss) == ("smooth_l1", 0.25, "l1")
    assert (model.backbone.type, model.backbone.name, model.backbone.weights) == ("timm", "test_vit", None)
    assert (config.data.group_related, config.data.labelled_classes) == (False, "all")

    stored = yaml.safe_load(FORMAT_1.read_text())
    assert load(f"base: {FORMAT_1}") == load(dump_config(config)) == config
    in_weights = validate_stored(stored)
    assert in_weights == load_config(FORMAT_1, AS_THE_RUN_READ_ITS_DATA)
    assert in_weights.data.allow_leaks and not config.data.allow_leaks  # a new run from the file gets the repairs
    del stored["version"]  # as in an ONNX file
    assert validate_stored(stored) == in_weights


def test_a_format_1_run_of_a_size_keeps_its_model_though_the_size_has_changed():
    stored = yaml.safe_load(FORMAT_1.read_text())
    stored["model"] |= {"size": "small", "backbone": {"type": "vit", "name": "test_vit", "weights": "mine.pth"}}
    model = load(yaml.safe_dump(stored)).model
    assert model == validate_stored(stored).model
    assert not (model.bf16_on_cpu or model.backbone.cnn_weights or model.box_head.shared_layers)
    assert not model.backbone.linear_probe


def test_a_short_file_of_format_1_keeps_its_meaning_and_todays_defaults():
    model = "{rpn: {smooth_l1_beta: 0.5}, backbone: {name: test_vit, norm: bn}}"
    config = load(f"version: 1\nbase: quickstart\nmodel: {model}")
    assert (config.model.rpn.box_loss, config.model.backbone.type) == ("smooth_l1", "timm")
    assert config.data == load_config("quickstart").data


def test_without_a_version_a_beta_does_not_choose_the_loss():
    with pytest.raises(ConfigError, match=r"(?s)smooth_l1_beta \(my.yaml:2\).*set box_loss to smooth_l1"):
        load("base: quickstart\nmodel: {rpn: {smooth_l1_beta: 0.5}}")


def test_a_faulty_edit_of_a_format_1_file_is_refused_with_its_line():
    with pytest.raises(ConfigError, match=r"(?s)name has no effect on a resnet.*my.yaml:51"):
        load(FORMAT_1.read_text().replace("type: timm", "type: resnet"))


def test_one_line_renames_a_key(monkeypatch):
    monkeypatch.setitem(migration.MIGRATIONS, 1, [migration.rename("train.print_every", "train.log_every")])
    assert load("version: 1\nbase: quickstart\ntrain: {print_every: 3}").train.log_every == 3
    stored = {"version": 1, "model": {"weights": "w"}, "train": {"print_every": 3}}
    assert validate_stored(stored).train.log_every == 3

    with pytest.raises(ConfigError, match=r"train.log_every \(my.yaml:3\)"):
        load("version: 1\nbase: quickstart\ntrain: {print_every: often}")
    with pytest.raises(ConfigError, match=r"unknown key train\.print_every"):
        load("base: quickstart\ntrain: {print_every: 3}")


def test_an_edited_format_1_run_resumes_and_the_migration_counts_as_no_edit(tmp_path):
    folder = RunFolder(tmp_path / "run", resumes=True)
    (folder.path / "resume").mkdir(parents=True)
    folder.config.write_text(FORMAT_1.read_text().replace("log_every: 10", "log_every: 3"))

    def resume(*overrides):
        in_file = read_config(folder)
        config = with_saved_settings(
            ConfigResolver.of(None, overrides), folder, load_config(FORMAT_1), in_file
        ).resolve()
        write_config(folder, config, in_file)
        return config

    first = resume("data.group_related=true", "model.box_head.box_loss=giou")
    assert (first.train.log_every, first.model.rpn.box_loss, first.data.group_related) == (3, "smooth_l1", True)
    assert resume() == first


@needs_releases
@pytest.mark.parametrize("release", ["1478d57", "a000af6"])
def test_released_weights_detect_as_they_did(release):
    expected = json.loads((RELEASED / release / "found.json").read_text())
    for file in (RELEASED / release).glob("*.safetensors"):
        found = detkit.load(file, device="cpu")(RELEASED / "1478d57/picture.png", 0.0)[:3]
        np.testing.assert_allclose(found.boxes, expected[file.name]["boxes"], atol=0.05)
        np.testing.assert_allclose(found.scores, expected[file.name]["scores"], atol=1e-3)


@needs_releases
@pytest.mark.parametrize("release", ["1478d57", "a000af6"])
def test_a_released_runs_three_configs_agree(release):
    run = RELEASED / release / "run"
    config = load_config(run / "config.yaml", AS_THE_RUN_READ_ITS_DATA)
    assert read_checkpoint(run / "best.safetensors").config == config
    config = load_config(run / "config.yaml", [*AS_THE_RUN_READ_ITS_DATA, "model.input.extra_bands=ignore"])
    assert read_state(run / "resume/step-0000300.safetensors").weights.config == config


@needs_releases
def test_a_released_onnx_file_has_the_settings_of_its_weights():
    pytest.importorskip("onnx")
    exported = detkit.load(RELEASED / "a000af6/fixed.onnx")
    assert exported.model.config == read_checkpoint(RELEASED / "a000af6/mask.safetensors").config.model
