"""Reads configs, and decides which value wins when several sources set a key. From the strongest to the weakest:

KEY=VALUE, --data, the config file, its base    what the user states now
the run's config.yaml, its resume state         when a run is resumed
the chosen settings                             the recipe, and what keeps the labels true; both from the data
the presets                                     DATA_KEYS in a config that was not written for this dataset
the weights                                     the settings that they were trained with
model.size                                      the shipped config of that name
the schema's defaults
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path

import yaml

from detkit.config.features import BUILT_IN_BACKBONES, backbone_type, keys_of_other_backbones
from detkit.config.migration import migrate, migrate_stored
from detkit.config.model import SIZES
from detkit.config.schema import Config
from detkit.config.section import is_import_path
from detkit.config.shipped import shipped_configs, shipped_folder
from detkit.config.sizes import BACKBONE, DEFAULT_SIZE, SIZE, names_a_model, require_trained_size, size_settings, under
from detkit.config.source import ConfigSource, Tree, merge, read_file, read_overrides
from detkit.config.validation import validate
from detkit.errors import ConfigError, suggest
from detkit.sharing import expanded, portable
from detkit.structures.keypoints import Skeleton

DataPaths = str | Path | Sequence[str | Path] | None
# If a source sets the key on the left, the values that it would inherit for the keys on the right are dropped.
REPLACES = {
    "train.epochs": ["train.max_minutes"],
    "train.max_steps": ["train.epochs", "train.max_minutes"],
    "train.max_minutes": ["train.epochs", "train.max_steps"],
    "train.optimizer.lr": ["train.optimizer.lr_batch_size"],
}
# What keeps the labels true and the pixels visible. The data decides these, unless the user states them.
DATA_KEYS = (
    "augment.flip",
    "augment.swap_classes",
    "augment.swap_keypoints",
    "augment.crop",
    "model.input.white_level",
    "model.input.black_level",
    "model.rpn.test_proposals",
    "model.box_head.max_detections",
)
ROTATION = "augment.rotation"


@dataclass(frozen=True)
class ConfigResolver:
    """The sources of a Config. Start with `of`, add the others as they become known, and call `resolve`."""

    user: ConfigSource = field(default_factory=ConfigSource)
    saved_run: ConfigSource = field(default_factory=ConfigSource)
    chosen: ConfigSource = field(default_factory=ConfigSource)
    presets: ConfigSource = field(default_factory=ConfigSource)
    weights: ConfigSource = field(default_factory=ConfigSource)
    file_names_a_model: bool = False

    @classmethod
    def of(cls, config: str | Path | None, overrides: Sequence[str] = (), data: DataPaths = None) -> ConfigResolver:
        """What the user states. `config` is a file or a shipped name, and `data` replaces its whole dataset."""
        user, presets = ConfigSource(), ConfigSource()
        for path, file in _read_with_base(config) if config else ():
            if file.has("model.input.white_level") and file.get("model.input.white_level") is None:
                file.remove("model.input.white_level", "model.input.black_level")  # as a config.yaml has them unset
            if path.parent == shipped_folder() or _is_for_other_data(file, data):
                user.remove(*filter(file.has, DATA_KEYS))
                presets = file.only(*DATA_KEYS).over(presets)
                file.remove(*DATA_KEYS)
                if file.get(ROTATION) in ("180", "180.0"):  # that the images have no up was true of the other data
                    file.remove(ROTATION)
            user = _stated_over(file, user)
        file_names_a_model = names_a_model(user)

        if data is not None:
            user = _dataset(data).over(user)
        user = _stated_over(migrate(read_overrides(overrides)), user)
        _allow_named_classes(user)
        return cls(user, presets=presets, file_names_a_model=file_names_a_model)

    @property
    def stated(self) -> ConfigSource:
        """The settings that no rule may change."""
        return _overlay(self.user, self.saved_run)

    @property
    def leaves_the_recipe_open(self) -> bool:
        """Whether the keys that no source sets are chosen from the data. A classic config has its own recipe."""
        is_classic = self.file_names_a_model or names_a_model(self.saved_run)
        stated = self.stated
        return not is_classic or any(stated.get(key) for key in (SIZE, "budget.short_sides"))

    def with_saved_run(
        self, state_config: Config | None, config_file: Path | None = None, edits: ConfigSource | None = None
    ) -> ConfigResolver:
        """With the config of a run's resume state, the one that it last started with, and the user's edits since."""
        saved = ConfigSource()
        if state_config:
            saved = ConfigSource.of(state_config.model_dump(mode="json"), "the resume state")
        if config_file and config_file.is_file():
            saved = _overlay(read_config_file(config_file), saved)
        if edits:
            saved = _overlay(edits, saved)
        saved.tree.pop("allow_imports", None)  # the folder may be someone else's
        if self.user.get("train.epochs") is not None:
            saved.set("train.max_steps", None, "the default")  # or it would cut a new length short
        return replace(self, saved_run=saved)

    def with_chosen(self, chosen: ConfigSource) -> ConfigResolver:
        return replace(self, chosen=chosen.over(self.chosen))

    def with_weights(self, weights: ConfigSource) -> ConfigResolver:
        return replace(self, weights=weights)

    def merged(self) -> ConfigSource:
        """The winning value of every key that a source sets, and where it came from. It is a copy."""
        settings = self.weights
        for source in (self.presets, self.chosen, self.saved_run, self.user):
            settings = _overlay(source, settings)
        return deepcopy(settings.over(size_settings(settings.get(SIZE), settings)))

    def resolve(self) -> Config:
        """The validated Config, with the schema's defaults for the keys that no source sets."""
        for trained in (self.saved_run, self.weights):
            require_trained_size(self.user, trained)
        settings = self.merged()
        if not names_a_model(settings):  # outside training, no recipe has chosen one
            settings = settings.over(size_settings(DEFAULT_SIZE, settings))
        return validate(settings)


def load_config(config: str | Path | None, overrides: Sequence[str] = (), data: DataPaths = None) -> Config:
    """A file or a shipped config, with KEY=VALUE `overrides` and, if given, another dataset."""
    return ConfigResolver.of(config, overrides, data).resolve()


def read_config_file(path: Path) -> ConfigSource:
    """The settings in one YAML file, in the current format. They are not yet validated."""
    source = migrate(read_file(path))
    return replace(source, tree=expanded(source.tree))


def validate_stored(tree: Tree) -> Config:
    """The Config in a weight file, a resume state or an ONNX file."""
    return validate(migrate_stored(expanded(tree)))


def dump_config(config: Config) -> str:
    """Every setting as YAML, which `load_config` reads back unchanged, but for the secrets of URLs."""
    return dump_tree(portable(config.model_dump(mode="json")))


def dump_tree(tree: Tree) -> str:
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True, default_flow_style=None, width=110)


def with_skeleton(config: Config, skeleton: Skeleton) -> Config:
    """A copy whose keypoint head has the skeleton's names and edges."""
    head = {"names": skeleton.names, "skeleton": skeleton.edges}
    changes = {"model": {"keypoint_head": head}, "allow_imports": config.allow_imports}
    return validate(ConfigSource(merge(config.model_dump(), changes)))


def _read_with_base(config: str | Path) -> list[tuple[Path, ConfigSource]]:
    """The path and the settings of a config's `base`, if it has one, and then its own."""
    path = _find(str(config), Path())
    settings = _read_config(path, "--config")
    if "base" not in settings.tree:
        return [(path, settings)]

    base_name = settings.tree.pop("base")
    where = settings.origins["base"]
    if not isinstance(base_name, str):
        raise ConfigError("`base` is not one name or file", where, "write it like base: small")
    base_path = _find(base_name, path.parent, where, other_than=path)
    base = _read_config(base_path, where)
    if "base" in base.tree:
        raise ConfigError(
            f"the base {base_path} has a base of its own, and a config has at most one",
            where,
            f"use base: {base.tree['base']}, and copy the settings of {base_path.name} into {path.name}",
        )
    return [(base_path, base), (path, settings)]


def _read_config(path: Path, named_at: str) -> ConfigSource:
    """To name a size's file, as a config or as a base, is to set `model.size`."""
    sizes = [size for size in SIZES if path == shipped_configs()[size]]
    if sizes:
        return ConfigSource.of({"model": {"size": sizes[0]}}, named_at)

    settings = read_config_file(path)
    base = settings.get("base")
    if base in SIZES and not (path.parent / base).is_file():
        size = ConfigSource.of({"model": {"size": settings.tree.pop("base")}}, settings.origins["base"])
        return _stated_over(settings, size)
    return settings


def _is_for_other_data(file: ConfigSource, data: DataPaths) -> bool:
    """Whether the file is the config.yaml of a run on another dataset, which decided its DATA_KEYS."""
    trained_on = file.get("data.train")
    if data is None or not file.has("version") or not isinstance(trained_on, list):
        return False
    old, new = (
        {Path(str(path)).expanduser().resolve() for path in paths}
        for paths in (trained_on, _dataset(data).get("data.train"))
    )
    return old != new


def _find(name: str, folder: Path, where: str = "--config", other_than: Path | None = None) -> Path:
    """A file in `folder`, or else a shipped config. A file may be called as the shipped config that is its base."""
    path = folder / Path(name).expanduser()
    if path.is_file() and not (other_than and path.samefile(other_than)):
        return path.resolve() if path.resolve().parent == shipped_folder() else path
    shipped = shipped_configs()
    shipped_name = name.removesuffix(".yaml")
    if shipped_name in shipped:
        return shipped[shipped_name]
    what = f"{name!r} is neither a file ({path.absolute()}) nor a shipped config"
    raise ConfigError(what, where, suggest(Path(name).stem, shipped))


def _dataset(data: str | Path | Sequence[str | Path]) -> ConfigSource:
    paths = [data] if isinstance(data, str | Path) else data
    section = {"train": [str(path) for path in paths], "val": None, "images": None, "names": None}
    return ConfigSource.of({"data": section}, "--data")


def _with_implied_keys(source: ConfigSource) -> ConfigSource:
    """Some keys make no sense beside what a weaker source says, so they bring other keys with them."""
    for key, replaced_keys in REPLACES.items():
        for replaced in replaced_keys:
            if source.get(key) is not None and replaced not in source.origins:
                source.set(replaced, None, source.origins[key])

    name = source.get(f"{BACKBONE}.name")
    if name and not source.has(f"{BACKBONE}.weights"):
        source.set(f"{BACKBONE}.weights", f"timm/{name}", source.origin(f"{BACKBONE}.name") or "")
    return source


def _stated_over(above: ConfigSource, below: ConfigSource) -> ConfigSource:
    """Two of the user's sources as one."""
    return _overlay(_with_implied_keys(above), under(above, below))


def _overlay(above: ConfigSource, below: ConfigSource) -> ConfigSource:
    """Both sources as one. If `above` chooses another backbone, it inherits only the keys that suit that one."""
    new_type, new_name = above.get(f"{BACKBONE}.type"), above.get(f"{BACKBONE}.name")
    has_another_name = new_name and new_name != below.get(f"{BACKBONE}.name")
    if not new_type and not has_another_name:
        return above.over(below)

    new_kind = backbone_type(above.get(BACKBONE))
    old_kind = backbone_type(below.get(BACKBONE))
    dropped = ["type"]
    if new_kind != old_kind:
        dropped += keys_of_other_backbones(new_kind)
        if new_kind in BUILT_IN_BACKBONES:
            dropped.append("options")
        if {new_kind, old_kind} != {"timm", "vit"}:  # these two load the same files
            dropped.append("weights")

    below = deepcopy(below)
    below.remove(*(f"{BACKBONE}.{key}" for key in dropped))
    return above.over(below)


def _allow_named_classes(user: ConfigSource) -> None:
    """A class that the user names may be imported. One that only a stranger's weights name may not."""
    given = user.get("allow_imports") or []
    allowed = [given] if isinstance(given, str) else list(given)
    allowed += _import_paths(user.tree)
    if is_import_path(pipeline := user.get("augment.albumentations")):
        allowed.append(pipeline)
    if allowed:
        user.set("allow_imports", allowed, user.origin("allow_imports") or "the config")


def _import_paths(value: object) -> Iterator[str]:
    """Every `type` in a tree of settings that names a user's class."""
    if isinstance(value, dict):
        if is_import_path(value.get("type")):
            yield value["type"]
        value = list(value.values())
    if isinstance(value, list):
        for inner in value:
            yield from _import_paths(inner)
