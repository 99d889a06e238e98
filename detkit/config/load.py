"""Builds a Config from layers: the schema's defaults, the base, the file, then the overrides."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml
from pydantic import ValidationError

from detkit.config.explain import explain
from detkit.config.layer import Layer, merge, read_file, read_overrides
from detkit.config.parts import is_import_path
from detkit.config.schema import Config
from detkit.config.shipped import shipped_configs
from detkit.errors import ConfigError, suggest
from detkit.structures.keypoints import Skeleton

Data = str | Path | Sequence[str | Path] | None
# A layer that sets the key on the left means it: what it would inherit for the key on the right is dropped.
REPLACES = {"train.max_steps": "train.epochs", "train.optimizer.lr": "train.optimizer.lr_batch_size"}


def load_config(config: str | Path, overrides: Sequence[str] = (), data: Data = None) -> Config:
    return validate(gather(config, overrides, data))


def gather(config: str | Path | None, overrides: Sequence[str] = (), data: Data = None) -> Layer:
    """What the user has set. `config` is a file or a shipped name, and `data` replaces its whole dataset."""
    layer = _read_with_base(config) if config else Layer()
    if data is not None:
        paths = [str(path) for path in ([data] if isinstance(data, str | Path) else data)]
        layer = Layer.of({"data": {"train": paths, "val": None, "images": None}}, "--data").over(layer)
    layer = _with_replacements(read_overrides(overrides)).over(layer)
    given = layer.get("allow_imports") or []
    if given or any(_import_paths(layer.tree)):  # to name a class is to allow it
        allowed = [*([given] if isinstance(given, str) else given), *_import_paths(layer.tree)]
        layer.set("allow_imports", allowed, layer.origin("allow_imports") or "the config")
    return layer


def _import_paths(value: object) -> Iterator[str]:
    if isinstance(value, dict) and is_import_path(value.get("type")):
        yield value["type"]
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _import_paths(inner)


def _read_with_base(config: str | Path) -> Layer:
    """A file's settings over those of its base."""
    path = _find(str(config), Path())
    layer = _with_replacements(read_file(path))
    if "base" not in layer.tree:
        return layer
    base, where = layer.tree.pop("base"), layer.origins["base"]
    if not isinstance(base, str):
        raise ConfigError("`base` is not one name or file", where, "write it like base: mask_rcnn_r18_small")
    base_path = _find(base, path.parent, where, but=path)
    below = _with_replacements(read_file(base_path))
    if "base" in below.tree:
        raise ConfigError(
            f"the base {base_path} has a base of its own, and a config has at most one",
            where,
            f"use base: {below.tree['base']}, and copy the settings of {base_path.name} into {path.name}",
        )
    return layer.over(below)


def validate(layer: Layer) -> Config:
    try:
        return Config.model_validate(layer.tree)
    except ValidationError as failure:
        raise explain(failure, layer) from None


def with_skeleton(config: Config, skeleton: Skeleton) -> Config:
    head = {"names": skeleton.names, "skeleton": skeleton.edges}
    changes = {"model": {"keypoint_head": head}, "allow_imports": config.allow_imports}
    return validate(Layer(merge(config.model_dump(), changes)))


def dump_config(config: Config) -> str:
    """Every setting as YAML, which `load_config` reads back unchanged."""
    tree = config.model_dump(mode="json")
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True, default_flow_style=None, width=110)


def _find(name: str, folder: Path, where: str = "--config", but: Path | None = None) -> Path:
    path, shipped = folder / Path(name).expanduser(), shipped_configs()
    if path.is_file() and not (but and path.samefile(but)):
        return path
    if name.removesuffix(".yaml") in shipped:
        return shipped[name.removesuffix(".yaml")]
    raise ConfigError(
        f"{name!r} is neither a file ({path.absolute()}) nor a shipped config", where, suggest(Path(name).stem, shipped)
    )


def _with_replacements(layer: Layer) -> Layer:
    for key, replaced in REPLACES.items():
        if layer.get(key) is not None and replaced not in layer.origins:
            layer.set(replaced, None, layer.origins[key])
    name, kind = layer.get("model.backbone.name"), layer.get("model.backbone.type")
    if name or is_import_path(kind):  # another backbone has no use for the inherited one's weights
        implied = {"type": "timm", "name": None, "weights": f"timm/{name}" if name else None}
        for key, value in implied.items():
            if f"model.backbone.{key}" not in layer.origins:
                layer.set(f"model.backbone.{key}", value, layer.origin("model.backbone") or "")
    return layer
