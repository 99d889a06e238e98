"""The order of precedence that detkit/config/resolver.py states, source against source."""

import json
from itertools import combinations
from pathlib import Path

import pytest

from detkit.config.resolver import ConfigResolver
from detkit.config.schema import Config
from detkit.config.source import ConfigSource, merge
from detkit.errors import ConfigError

# From the strongest to the weakest, each with what the origin of its keys says.
SOURCES = {
    "override": "the override",
    "data": "--data",
    "file": "my.yaml:1",
    "base": "base.yaml:1",
    "run_config": "config.yaml:1",
    "state": "the resume state",
    "recipe": "the recipe",
    "weights": "the weights",
}
ANY_KEY = [name for name in SOURCES if name != "data"]  # --data sets nothing but the dataset
USER = ["override", "file", "base"]
PRETRAINED = {"model": {"backbone": {"weights": "imagenet.pth"}}}  # without which the defaults are not valid


def resolver(**settings):
    """A resolver whose sources, named as in SOURCES, set these dotted keys."""
    trees = {name: nested(settings.get(name, {})) for name in SOURCES}
    Path("base.yaml").write_text(json.dumps(trees["base"]))
    Path("my.yaml").write_text(json.dumps({"base": "base.yaml"} | trees["file"]))
    Path("config.yaml").write_text(json.dumps(trees["run_config"]))
    overrides = [f"{key}={json.dumps(value)}" for key, value in settings.get("override", {}).items()]
    data = settings.get("data", {}).get("data.train")
    state = Config.model_validate(merge(PRETRAINED, trees["state"])) if "state" in settings else None
    return (
        ConfigResolver.of("my.yaml", overrides, data)
        .with_saved_run(state, Path("config.yaml"))
        .with_chosen(ConfigSource.of(trees["recipe"], "the recipe"))
        .with_weights(ConfigSource.of(merge(PRETRAINED, trees["weights"]), "the weights"))
    )


def nested(keys):
    source = ConfigSource()
    for key, value in keys.items():
        source.set(key, value, "")
    return source.tree


def weaker_than(name):
    return ANY_KEY[ANY_KEY.index(name) + 1 :]


USER_OVER_WEAKER = [(name, weaker) for name in USER for weaker in weaker_than(name)]


@pytest.mark.parametrize(("stronger", "weaker"), list(combinations(SOURCES, 2)))
def test_of_any_two_sources_the_stronger_wins_and_is_named_as_the_origin(stronger, weaker):
    both = resolver(**{name: {"data.train": [name]} for name in (stronger, weaker)})
    assert both.resolve().data.train == (stronger,)
    assert SOURCES[stronger] in both.merged().origin("data.train")


@pytest.mark.parametrize("name", SOURCES)
def test_any_source_beats_the_defaults_and_leaves_the_others(name):
    config = resolver(**{name: {"data.train": [name]}}).resolve()
    assert config == Config.model_validate({"data": {"train": [name]}} | PRETRAINED)


@pytest.mark.parametrize(("stronger", "weaker"), list(combinations(ANY_KEY, 2)))
def test_sections_merge_key_by_key_while_lists_and_null_replace(stronger, weaker):
    above = {"augment.scale_jitter": [1, 2], "augment.swap_classes": [["a", "b"]], "augment.crop": None}
    below = {"augment.flip": 0.25, "augment.swap_classes": [["c", "d"], ["e", "f"]], "augment.crop": [64, 64]}
    augment = resolver(**{stronger: above, weaker: below}).resolve().augment
    assert (augment.scale_jitter, augment.swap_classes, augment.crop) == ((1, 2), (("a", "b"),), None)
    # A resume state holds every key, so it leaves nothing for the sources under it to decide.
    assert augment.flip == (0.5 if stronger == "state" else 0.25)


def test_the_order_in_which_sources_are_added_does_not_matter():
    recipe = ConfigSource.of({"train": {"seed": 1, "epochs": 1}}, "the recipe")
    weights = ConfigSource.of({"train": {"seed": 2, "epochs": 2, "log_every": 2}} | PRETRAINED, "the weights")
    user = ConfigResolver.of(None, ["train.seed=7"])
    config = user.with_weights(weights).with_chosen(recipe).resolve()
    assert (config.train.seed, config.train.epochs, config.train.log_every) == (7, 1, 2)
    assert config == user.with_chosen(recipe).with_weights(weights).resolve()


def test_changing_the_merged_settings_changes_no_source():
    sources = resolver(recipe={"train.seed": 1})
    sources.merged().set("train.seed", 2, "elsewhere")
    assert sources.resolve().train.seed == 1


@pytest.mark.parametrize("weaker", weaker_than("override"))
def test_data_replaces_the_whole_dataset_of_every_weaker_source(weaker):
    old = {"data.train": ["a"], "data.val": ["b"], "data.images": "c", "data.split_seed": 3}
    data = resolver(data={"data.train": ["d"]}, **{weaker: old}).resolve().data
    assert (data.train, data.val, data.images, data.split_seed) == (("d",), (), None, 3)


@pytest.mark.parametrize(("name", "weaker"), USER_OVER_WEAKER)
def test_a_length_or_learning_rate_that_the_user_states_drops_what_would_change_it(name, weaker):
    stated = {"train.max_steps": 5000, "train.optimizer.lr": 0.01}
    inherited = {"train.epochs": 1, "train.optimizer.lr_batch_size": 16}
    train = resolver(**{name: stated, weaker: inherited}).resolve().train
    assert (train.max_steps, train.epochs) == (5000, None)
    assert (train.optimizer.lr, train.optimizer.lr_batch_size) == (0.01, None)


@pytest.mark.parametrize(("stronger", "weaker"), [("file", "file"), ("override", "file"), ("file", "base")])
def test_epochs_beside_or_above_max_steps_are_kept(stronger, weaker):
    settings = merge({weaker: {"train.max_steps": 5000}}, {stronger: {"train.epochs": 1}})
    train = resolver(**settings).resolve().train
    assert (train.max_steps, train.epochs) == (5000, 1)


@pytest.mark.parametrize(("name", "weaker"), USER_OVER_WEAKER)
@pytest.mark.parametrize("key", ["epochs", "max_steps"])
def test_a_time_limit_and_a_length_replace_each_other_unless_one_source_sets_both(name, weaker, key):
    def lengths(above, below):
        train = resolver(**{name: above, weaker: below}).resolve().train
        return train.model_dump(include={"epochs", "max_steps", "max_minutes"}, exclude_none=True)

    both = {f"train.{key}": 3, "train.max_minutes": 20}
    assert lengths({"train.max_minutes": 2}, both) == {"max_minutes": 2}
    assert lengths({f"train.{key}": 5}, both) == {key: 5}
    assert lengths(both, {}) == {key: 3, "max_minutes": 20}


@pytest.mark.parametrize("saved", ["run_config", "state"])
def test_new_epochs_are_not_cut_short_by_a_resumed_runs_max_steps(saved):
    run = {saved: {"train.max_steps": 10, "train.epochs": None}}
    assert resolver(**run).resolve().train.max_steps == 10
    train = resolver(override={"train.epochs": 3}, **run).resolve().train
    assert (train.max_steps, train.epochs) == (None, 3)


@pytest.mark.parametrize(("name", "weaker"), USER_OVER_WEAKER)
def test_another_backbone_does_not_inherit_the_old_ones_weights(name, weaker):
    old = {"model.backbone.type": "timm", "model.backbone.name": "old", "model.backbone.weights": "old.pth"}
    timm = resolver(**{name: {"model.backbone.name": "new"}, weaker: old}).resolve().model.backbone
    assert (timm.type, timm.name, timm.weights) == ("timm", "new", "timm/new")
    own = resolver(**{name: {"model.backbone.type": "mine:Net"}, weaker: old}).resolve().model.backbone
    assert (own.type, own.weights) == ("mine:Net", None) and "name" not in own.model_dump()


@pytest.mark.parametrize("name", ANY_KEY)
def test_only_a_class_that_the_user_names_may_be_imported(name):
    config = resolver(**{name: {"model.neck.type": "mine:Neck"}}).resolve()
    assert config.model.neck.type == "mine:Neck"
    assert config.allow_imports == (("mine:Neck",) if name in USER else ())


@pytest.mark.parametrize("saved", ["run_config", "state"])
def test_a_saved_run_cannot_allow_imports(saved):
    assert resolver(**{saved: {"allow_imports": ["theirs"]}}).resolve().allow_imports == ()


def test_a_contradiction_between_sources_names_each_of_them():
    sources = resolver(recipe={"train.batch_size": 4}, override={"train.accumulate": 3})
    with pytest.raises(ConfigError) as caught:
        sources.resolve()
    assert caught.value.where == "train.batch_size (the recipe), train.accumulate (the override train.accumulate=3)"


def test_a_faulty_value_matters_only_if_it_wins():
    with pytest.raises(ConfigError, match=r"train.seed \(.*base.yaml:1\)"):
        resolver(base={"train.seed": "many"}).resolve()
    assert resolver(base={"train.seed": "many"}, file={"train.seed": 1}).resolve().train.seed == 1
