"""One source of settings, such as a YAML file or the command line, with the place that each key came from.

Every scalar is kept as text, and the schema reads it as its key's type. YAML's own guesses would
make `1e-4` a string, a class called `no` false and `010` eight.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from detkit.errors import ConfigError
from detkit.files import read_text

NULLS = ("", "~", "null", "Null", "NULL")
MAX_DEPTH = 16
MAX_VALUES = 100_000
MAX_BYTES = 1 << 20

Locate = Callable[[yaml.Node], str]  # says where a node was written, such as "file:line"
Tree = dict[str, Any]


@dataclass
class ConfigSource:
    """Some of the config's keys, not yet validated. Keys are dotted, like `train.optimizer.lr`."""

    tree: Tree = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)  # key -> where it was set, such as "file:line"

    @classmethod
    def of(cls, tree: Tree, origin: str) -> ConfigSource:
        """Settings that all come from one place."""
        return cls(tree, dict.fromkeys(_dotted_keys(tree), origin))

    def over(self, below: ConfigSource) -> ConfigSource:
        """Both sources as one. Where both set a key, this one wins."""
        return ConfigSource(merge(below.tree, self.tree), below.origins | self.origins)

    def get(self, key: str) -> Any:
        """A key's value or section, or None if it is null or not set."""
        value: Any = self.tree
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def has(self, key: str) -> bool:
        """Whether a key is set, even if only to null."""
        section, _, name = key.rpartition(".")
        tree = self.get(section) if section else self.tree
        return isinstance(tree, dict) and name in tree

    def remove(self, *keys: str) -> None:
        """Unset those of the keys that are set."""
        for key in filter(self.has, keys):
            section, _, name = key.rpartition(".")
            del (self.get(section) if section else self.tree)[name]
            self.origins = {name: origin for name, origin in self.origins.items() if not _is_within(name, key)}

    def only(self, *keys: str) -> ConfigSource:
        """A copy with just those of the keys, or sections, that are set."""
        part = ConfigSource()
        for key in filter(self.has, keys):
            part.set(key, deepcopy(self.get(key)), self.origin(key) or "")
            part.origins |= {name: origin for name, origin in self.origins.items() if _is_within(name, key)}
        return part

    def set(self, key: str, value: object, origin: str) -> None:
        """Set a key, and make the sections above it if they are missing."""
        *sections, last = key.split(".")
        tree = self.tree
        for section in sections:
            if not isinstance(tree.get(section), dict):
                tree[section] = {}
            tree = tree[section]
        tree[last] = value
        self.origins[key] = origin

    def origin(self, key: str) -> str | None:
        """Where a key was set, or else something under it."""
        under = (origin for name, origin in self.origins.items() if name.startswith(f"{key}."))
        return self.origins.get(key) or next(under, None)


def merge(below: Tree, above: Tree) -> Tree:
    """Sections merge key by key; lists and scalars replace."""
    merged = dict(below)
    for key, value in above.items():
        both_sections = isinstance(value, dict) and isinstance(below.get(key), dict)
        merged[key] = merge(below[key], value) if both_sections else value
    return merged


def _is_within(name: str, section: str) -> bool:
    return f"{name}.".startswith(f"{section}.")


def _dotted_keys(tree: Tree, prefix: str = "") -> Iterator[str]:
    for name, value in tree.items():
        yield prefix + name
        if isinstance(value, dict):
            yield from _dotted_keys(value, f"{prefix}{name}.")


def read_file(path: Path) -> ConfigSource:
    """The settings in a YAML file, with the line of each key. They are not yet validated."""

    def locate(node: yaml.Node) -> str:
        return f"{path}:{node.start_mark.line + 1}"

    root = _parse_file(path)
    if root is None:
        return ConfigSource()
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError("the config is not a mapping of keys to values", path, "write one `key: value` a line")

    origins: dict[str, str] = {}
    tree = _to_tree(root, "", origins, locate)
    return ConfigSource(tree, origins)


def read_overrides(overrides: Sequence[str]) -> ConfigSource:
    """The settings in KEY=VALUE strings, like `train.epochs=20`. They are not yet validated."""
    source = ConfigSource()
    for override in overrides:
        key, equals, text = override.partition("=")
        key = key.strip()
        if not equals or not key:
            raise ConfigError(
                f"{override!r} is not KEY=VALUE",
                "the overrides",
                "write it like train.epochs=20",
            )

        origin = f"the override {override}"
        earlier = source.origin(key)
        if earlier:
            raise ConfigError(f"{key} is set twice", f"{earlier} and {origin}", "keep one of them")

        value = _override_value(text.strip(), key, source.origins, origin)
        source.set(key, value, origin)
    return source


def as_override(key: str, value: object) -> str:
    """A setting as the user would type it: KEY=VALUE."""
    return f"{key}={_as_text(value)}"


def _as_text(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_as_text, value))}]"
    if isinstance(value, float):
        return f"{value:g}"
    return value if isinstance(value, str) else json.dumps(value)


def _override_value(text: str, key: str, origins: dict[str, str], origin: str) -> Any:
    # Only lists, sections and quoted text go through YAML, so a path may hold `#` or `: `.
    if not text.startswith(("[", "{", '"', "'")):
        return None if text in NULLS else text
    try:
        node = _parse(text, origin)
    except yaml.YAMLError:
        fix = "write a list like '[0.8, 1.0]', in shell quotes"
        raise ConfigError(f"the value of {key} is not valid YAML", origin, fix) from None
    if node is None:
        return None
    return _to_value(node, key, origins, locate=lambda _: origin)


def _parse_file(path: Path) -> yaml.Node | None:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise OSError(f"it is larger than {MAX_BYTES >> 20} MiB")
        return _parse(read_text(path), path)
    except (OSError, UnicodeError) as error:
        what = f"the config cannot be read: {error}"
        raise ConfigError(what, path, "give a YAML text file") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise ConfigError(
            f"the config is not valid YAML: {getattr(error, 'problem', error)}",
            f"{path}:{mark.line + 1}" if mark else path,
            "indent with spaces, write `key: value`, and put text that holds `: ` or `\\` in single quotes",
        ) from None


def _parse(text: str, where: object) -> yaml.Node | None:
    """The root of the text's YAML nodes, or None if the text is empty.

    Aliases can make a small text stand for an endless or a vast tree, so the tree is measured here,
    level by level, before anything is built from it.
    """
    fix = "remove the YAML aliases or brackets that repeat"
    try:
        root = yaml.compose(text, Loader=yaml.BaseLoader)
    except RecursionError:
        raise ConfigError("the settings are nested too deeply", where, fix) from None

    level = [root]
    count = 0
    for _ in range(MAX_DEPTH):
        collections = [node for node in level if isinstance(node, yaml.CollectionNode)]
        count += sum(len(collection.value) for collection in collections)
        if count > MAX_VALUES:
            raise ConfigError(f"the settings expand to more than {MAX_VALUES:,} values", where, fix)
        level = [child for collection in collections for child in _children(collection)]
    if level:
        raise ConfigError("the settings contain themselves, or are nested too deeply", where, fix)
    return root


def _children(collection: yaml.CollectionNode) -> list[yaml.Node]:
    """A list's items, or a mapping's keys and values."""
    if isinstance(collection, yaml.MappingNode):
        return [node for pair in collection.value for node in pair]
    return collection.value


def _to_value(node: yaml.Node, key: str, origins: dict[str, str], locate: Locate) -> Any:
    """The text, None, list or dict that `key` holds. The keys under it are added to `origins`."""
    if isinstance(node, yaml.ScalarNode):
        is_null = not node.style and node.value in NULLS  # in quotes, `null` is text
        return None if is_null else node.value
    if isinstance(node, yaml.SequenceNode):
        items = enumerate(node.value)
        return [_to_value(item, f"{key}.{index}", origins, locate) for index, item in items]
    return _to_tree(node, key, origins, locate)


def _to_tree(mapping: yaml.Node, section: str, origins: dict[str, str], locate: Locate) -> Tree:
    """A YAML mapping as a dict. Each of its keys is added to `origins`, under `section`."""
    tree: Tree = {}
    for name_node, value_node in mapping.value:
        name = name_node.value
        where = locate(name_node)
        if not isinstance(name, str):
            raise ConfigError("a key must be a name, not a list or a section", where, "write one `key: value` a line")

        key = f"{section}.{name}" if section else name
        if name in tree:
            both_places = f"{origins[key]} and {where}"
            raise ConfigError(f"{key} is set twice", both_places, "keep one of them")

        origins[key] = where
        tree[name] = _to_value(value_node, key, origins, locate)
    return tree
