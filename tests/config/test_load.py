import re

import pytest

from detkit.config.resolver import dump_config, load_config
from detkit.config.shipped import shipped_configs
from detkit.config.validation import all_keys
from detkit.errors import ConfigError
from scripts.config_reference import reference
from tests.helpers import ROOT


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, encoding="utf-8"):
        (tmp_path / "my.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "my.yaml", overrides)

    return load


@pytest.mark.parametrize("name", shipped_configs())
def test_shipped_configs_load_by_name_and_survive_being_written(name, load):
    config = load_config(name, ["data.drop_classes=[no, 'null', 010, 1e3, é]"])
    assert config.data.drop_classes == ("no", "null", "010", "1e3", "é")
    assert load(dump_config(config)) == config


def test_scalars_are_read_as_their_keys_type(load):
    config = load("base: quickstart\ntrain: {seed: 010, optimizer: {lr: 1e-4}}\ndata: {rename_classes: {no: on, 7: 8}}")
    assert (config.train.seed, config.train.optimizer.lr) == (10, 0.0001)
    assert config.data.rename_classes == {"no": "on", "7": "8"}


def test_overrides_beat_the_file_which_beats_its_base(load):
    config = load("base: quickstart\ntrain: {seed: 1, epochs: 3}", "train.seed=2", "data.val=C:\\a b #1: c.json")
    assert (config.train.seed, config.train.epochs, config.train.batch_size) == (2, 3, 4)
    assert config.data.val == ("C:\\a b #1: c.json",)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_windows_files(load, encoding):
    config = load("base: quickstart\r\ndata:\r\n  drop_classes: [cône]\r\n", encoding=encoding)
    assert config.data.drop_classes == ("cône",)


def test_an_explicit_length_or_rate_is_meant():
    assert load_config("quickstart", ["train.max_steps=5000"]).train.epochs is None
    assert load_config("quickstart", ["train.max_steps=5000", "train.epochs=1"]).train.epochs == 1
    assert load_config("mask_rcnn_r50_fpn", ["train.optimizer.lr=0.0025"]).train.optimizer.lr_batch_size is None


def test_data_replaces_the_whole_dataset(tmp_path):
    (tmp_path / "my.yaml").write_text("base: quickstart\ndata: {train: a, val: b, images: c}")
    data = load_config(tmp_path / "my.yaml", ["data.images=e"], data="d").data
    assert (data.train, data.val, data.images) == (("d",), (), "e")


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("train:\n  epoch: 3", ["unknown key train.epoch", "my.yaml:3", "'epochs'"]),
        ("train: {lr: 0.1}", ["train.lr", "'train.optimizer.lr'"]),
        ("train.seed: 3", ["train.seed", "nested"]),
        ("model: {num_classes: 3}", ["comes from the data"]),
        ("train:\n  seed: 1\n  seed: 2", ["train.seed is set twice", "my.yaml:3", "my.yaml:4"]),
        ("train: {batch_size: two}", ["train.batch_size cannot be 'two'", "my.yaml:2", "integer"]),
        ("train: {batch_size: 2.5}", ["train.batch_size", "integer"]),
        ("train: {batch_size: true}", ["train.batch_size", "integer"]),
        ("train: {epochs: nan}", ["train.epochs", "finite"]),
        ("train: {optimizer: {type: adam}}", ["train.optimizer.type", "'adamw'"]),
        ("train: {optimizer: sgd}", ["section", "train.optimizer.type"]),
        ("train: {optimizer: {type: sgd}}", ["weight decay", "quickstart.yaml"]),
        ("train: {schedule: {warmup: 500}}", ["train.schedule.warmup", "fraction"]),
        ("train: {schedule: {type: step, milestones: [8, 11]}}", ["milestones", "fraction"]),
        ("train: {schedule: {type: step, warmup: 0.8}}", ["after the warm-up"]),
        ("train: {schedule: {milestones: [0.5]}}", ["no effect on a cosine"]),
        ("train: {epochs: null}", ["no length"]),
        ("model: {backbone: {norm: frozen_bn}}", ["would stay random", "model.backbone.norm", "my.yaml:2"]),
        ("model: {backbone: {norm: bn}}\ntrain: {batch_size: 1}", ["BatchNorm", "my.yaml:2", "my.yaml:3"]),
        ("model: {backbone: {depth: 42}}", ["depth 42", "50"]),
        ("model: {input: {short_side: 999}}", ["max_side"]),
        ("model: {input: {mean: [0.4, 0.4, 0.4], std: [0.2, 0.2, 0.2]}}", ["255"]),
        ("model: {rpn: {anchors: {sizes: [[32], [64]]}}}", ["5 pyramid levels"]),
        ("model: {box_head: {positive_fraction: 0}}", ["no foreground"]),
        ("data: {drop_classes: cat}", ["give a list"]),
        ("device: gpu", ["cuda:N"]),
        ("version: 99\nfuture_key: 1", ["upgrade"]),
        ("train:\n\tseed: 1", ["not valid YAML", "my.yaml:3"]),
        ("train: &loop {seed: *loop}", ["contain themselves"]),
    ],
)
def test_faults_name_key_place_and_fix(load, text, parts):
    with pytest.raises(ConfigError) as caught:
        load(f"base: quickstart\n{text}")
    assert [part for part in parts if part not in str(caught.value)] == []


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.sed=1"], "the override train.sed=1"),
        (["train.seed"], "not KEY=VALUE"),
        (["train.seed=1", "train.seed=2"], "set twice"),
        (["augment.scale_jitter=[0.5,"], "not valid YAML"),
    ],
)
def test_bad_overrides(overrides, message):
    with pytest.raises(ConfigError, match=message):
        load_config("quickstart", overrides)


def test_a_base_has_no_base(tmp_path, load):
    (tmp_path / "middle.yaml").write_text("base: quickstart")
    with pytest.raises(ConfigError, match="at most one"):
        load("base: middle.yaml")


def test_a_misspelt_name_gets_the_nearest():
    with pytest.raises(ConfigError, match="did you mean 'mask_rcnn_r18_small'"):
        load_config("maskrcnn_r18_small")


def test_the_manual_lists_every_key_and_no_other():
    listed = set(re.findall(r"^\| `([a-z_.0-9]+)` \|", (ROOT / "docs/config.md").read_text(), re.MULTILINE))
    keys = set(all_keys())
    leaves = {key for key in keys if not any(other.startswith(f"{key}.") for other in keys)}
    assert leaves <= listed <= keys
    assert reference() == (ROOT / "docs/config.md").read_text(), "run: python -m scripts.config_reference"
