"""Brings a config of an earlier format up to date.

Every config that detkit reads passes through `migrate`: YAML files, and the configs inside weights,
resume states and ONNX files. A stored config holds every key, so a change to the schema needs a step
here that gives old files the same meaning. To rename a key, raise CONFIG_VERSION and add

    2: [rename("train.old_name", "train.new_name")],

Steps see values that are not validated yet: text if the file is YAML, and any type if it is JSON. They
set values as text, and name keys literally, because the schema will go on changing.
"""

from collections.abc import Callable
from copy import deepcopy

from detkit.config.source import ConfigSource, Tree
from detkit.errors import ConfigError

CONFIG_VERSION = 2
Step = Callable[[ConfigSource], None]


def migrate(source: ConfigSource) -> ConfigSource:
    """The settings in the current format. Those without a `version` are hand-written, and already in it."""
    stated = str(source.get("version"))
    version = int(stated) if stated.isdecimal() else 0
    if version in (0, CONFIG_VERSION):  # the schema refuses a version that is no positive number
        return source

    origin = source.origin("version") or "the stored config"
    if version > CONFIG_VERSION:
        what = f"this config has format {version}, and this detkit reads up to {CONFIG_VERSION}"
        raise ConfigError(what, f"version ({origin})", "upgrade detkit")

    source = deepcopy(source)
    for old_version in range(version, CONFIG_VERSION):
        for step in MIGRATIONS[old_version]:
            step(source)
    source.set("version", str(CONFIG_VERSION), origin)
    return source


def migrate_stored(tree: Tree) -> ConfigSource:
    """As `migrate`, for the config in weights, a resume state or an ONNX file. Only format 1 may lack its `version`."""
    stored = ConfigSource({"version": 1} | tree)
    source = migrate(stored)
    if str(stored.get("version")) == "1":
        for key, value in KEPT_BY_FORMAT_1_RUNS.items():
            source.set(key, value, "the stored config")
    return source


def rename(old: str, new: str) -> Step:
    """A step that moves a key, or a whole section, to another name."""

    def step(source: ConfigSource) -> None:
        if source.has(old):
            value, origin = source.get(old), source.origin(old)
            source.remove(old)
            source.set(new, value, origin or "")

    return step


def _keep_the_run_as_it_was(source: ConfigSource) -> None:
    """A run's config must give the same split, losses and model again, whatever a size now sets the newer keys to."""
    # A short hand-written file lacks them too, but it means the defaults.
    always_stored = ("val_fraction", "split_seed", "drop_bad_records", "repeat_threshold")
    if all(source.has(f"data.{key}") for key in always_stored):
        for key, value in BEFORE_THESE_KEYS.items():
            if not source.has(key) and source.get(key.rpartition(".")[0]) is not None:
                source.set(key, value, source.origin("version") or "")


def _name_the_box_loss(source: ConfigSource) -> None:
    """In format 1, an unset `box_loss` means smooth L1 if there is a beta, and else L1."""
    for head in ("model.rpn", "model.box_head"):
        loss, beta = f"{head}.box_loss", f"{head}.smooth_l1_beta"
        if source.get(loss) is None and (source.has(loss) or source.has(beta)):
            has_beta = str(source.get(beta) or 0).strip("0.") != ""
            source.set(loss, "smooth_l1" if has_beta else "l1", source.origin(beta) or source.origin(loss) or "")


def _split_the_backbone_keys(source: ConfigSource) -> None:
    """In format 1, a name alone means the type timm, and every backbone has a ResNet's keys."""
    if source.get("model.backbone.name") and not source.has("model.backbone.type"):
        source.set("model.backbone.type", "timm", source.origin("model.backbone.name") or "")
    if source.get("model.backbone.type") not in (None, "resnet"):
        source.remove(*(f"model.backbone.{key}" for key in ("depth", "width", "norm_eps", "stride_in_1x1")))


BEFORE_THESE_KEYS = {
    "data.group_related": "false",
    "data.labelled_classes": "all",
    "model.bf16_on_cpu": "false",
    "model.backbone.token_stride": "16",
    "model.backbone.cnn_weights": None,
    "model.backbone.linear_probe": "false",
    "model.box_head.shared_layers": "false",
    "model.box_head.refined_foreground": "false",
    "model.mask_head.unet": "false",
    "model.mask_head.refine": "false",
    "model.mask_head.dice_weight": "0",
}
# For each earlier format, the steps that lead to the next one.
MIGRATIONS: dict[int, list[Step]] = {
    1: [_keep_the_run_as_it_was, _name_the_box_loss, _split_the_backbone_keys],
}
# A run of format 1 is resumed and scored on its data as it read it. A new run from its YAML file gets the defaults.
KEPT_BY_FORMAT_1_RUNS: dict[str, str | list[str]] = {
    "data.merge_similar_classes": "false",
    "data.merge_repeated_images": "false",
    "data.images_without_labels": "background",
    "data.accept": ["many_crowds", "mostly_mismatched", "class_order_differs"],
    "data.mask_values": "plain",
    "data.grouped_points": "ignore",
    "data.split_version": "1",
    "data.allow_leaks": "true",
}
