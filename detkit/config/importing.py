"""Imports a user's custom class, and builds it from its section of the config."""

from __future__ import annotations

import inspect
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from detkit.config.augment import AugmentConfig
from detkit.config.section import PartConfig
from detkit.errors import ConfigError, suggest
from detkit.sharing import is_hidden

log = logging.getLogger(__name__)


def build_part(config: PartConfig, key: str, base: type, *arguments: object) -> Any:
    """Import the subclass of `base` that `config` names, and call `Class(*arguments, **options)`.

    `key` is the config's section, such as "augment.transforms", which errors name.
    """
    custom_class = import_class(config, key)
    require_subclass(custom_class, base, config, key)
    return instantiate(custom_class, config, key, arguments)


def import_class(config: PartConfig, key: str) -> type:
    """Import the class that `config.type` names, from any package or the working folder."""
    found = import_object(config.type, f"{key}.type", suggested=type)
    if not isinstance(found, type):
        raise ConfigError(f"{config.type} is not a class", f"{key}.type", "see docs/models.md")
    return found


def import_object(import_path: str, key: str, suggested: type = object) -> object:
    """Import what the config's `key` names. For a wrong name, suggest the module's `suggested` objects."""
    module_name, object_name = _split(import_path)
    add_working_folder_to_path()
    try:
        module = import_module(module_name)
    except ImportError as error:
        fix = "put it in the working folder, install it, or add its folder to PYTHONPATH"
        raise ConfigError(f"{module_name} cannot be imported: {error}", key, fix) from None

    if not hasattr(module, object_name):
        names = [name for name, value in vars(module).items() if isinstance(value, suggested) and name[:2] != "__"]
        raise ConfigError(f"{module_name} has no {object_name}", key, suggest(object_name, names))
    return getattr(module, object_name)


def add_working_folder_to_path() -> None:
    """Let Python import the user's modules from the working folder."""
    folder = str(Path.cwd())
    if folder not in sys.path:
        sys.path.append(folder)  # last, so that it hides no installed package


def require_subclass(custom_class: type, base: type, config: PartConfig, key: str) -> None:
    """Raise a ConfigError unless the class that `config` names is a subclass of `base`."""
    if not issubclass(custom_class, base):
        raise ConfigError(f"{config.type} is no subclass of {base.__name__}", f"{key}.type", "see docs/models.md")


def instantiate(
    custom_class: type, config: PartConfig, key: str, arguments: Sequence[object], extends: type | None = None
) -> Any:
    """Call `custom_class(*arguments, **config.options)`, with the options read by their annotations.

    If it `extends` one of detkit's classes, the options may also be those of a class between the
    two, to which its `**kwargs` pass them on.
    """
    classes = [custom_class] if extends is None else _classes_between(custom_class, extends)
    annotations = _annotations(classes)
    options = {name: _read_option(name, value, annotations.get(name), key) for name, value in config.options.items()}

    try:
        inspect.signature(custom_class).bind(*arguments, **options)
    except TypeError as error:
        fix = f"it is called with {len(arguments)} arguments and then the options; see docs/models.md"
        raise ConfigError(f"{config.type} cannot be built: {error}", f"{key}.options", fix) from None

    try:
        return custom_class(*arguments, **options)
    except TypeError as error:
        # `**kwargs` takes any option, so a wrong one shows only in the class that it is passed to.
        refused = [name for name in options if f"argument {name!r}" in str(error)]
        if not refused:
            raise
        known = [name for name in annotations if name not in refused]
        fix = suggest(refused[0], known) if known else "remove it, or add it to your class's __init__"
        raise ConfigError(f"{config.type} cannot be built: {error}", f"{key}.options", fix) from None


def require_allowed(section: BaseModel, allowed: Sequence[str], source: str) -> None:
    """Refuse a section of the config that names a class which the user has not `allowed`.

    Importing runs code, so only the user can allow it: by naming the class, or its module in
    `allow_imports`. `source` says where the section came from, such as a weight file.
    """
    for import_path in _import_paths_in(section):
        if not _is_allowed(import_path, allowed):
            module, _ = _split(import_path)
            setting = f"allow_imports={module}"
            fix = f'if you trust that module and the file, add {setting}, or in Python overrides=["{setting}"]'
            raise ConfigError(f"this would import {import_path}, which you have not allowed", source, fix)


def _is_allowed(import_path: str, allowed: Sequence[str]) -> bool:
    """Whether `allowed` lists this very class, its module, or a package that holds the module."""
    if import_path in allowed:
        return True
    module, _ = _split(import_path)
    return any(module == entry or module.startswith(f"{entry}.") for entry in allowed)


def _import_paths_in(value: object) -> Iterator[str]:
    """Every import path that is named in `value`, however deep."""
    if isinstance(value, PartConfig) and value.is_own:
        yield value.type
    if isinstance(value, AugmentConfig) and value.albumentations:
        yield value.albumentations
    if isinstance(value, BaseModel):
        value = tuple(vars(value).values())
    if isinstance(value, tuple):
        for inner in value:
            yield from _import_paths_in(inner)


def _split(import_path: str) -> tuple[str, str]:
    """The module and the class name of `module:Class` or `module.Class`."""
    module, _, name = import_path.replace(":", ".").rpartition(".")
    return module, name


def _classes_between(custom_class: type, base: type) -> list[type]:
    """The class and its ancestors, up to but without `base`."""
    ancestors = list(custom_class.__mro__)
    return ancestors[: ancestors.index(base)]


def _annotations(classes: Sequence[type]) -> dict[str, Any]:
    """The named parameters of the classes' constructors, each with its annotation or else None."""
    annotations: dict[str, Any] = {}
    for custom_class in classes:
        for name, parameter in _signature(custom_class).parameters.items():
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                annotations.setdefault(name, _usable_annotation(parameter))
    return annotations


def _usable_annotation(parameter: inspect.Parameter) -> Any:
    annotation = parameter.annotation
    if annotation in (parameter.empty, Any) or isinstance(annotation, str):
        return None
    return annotation


def _signature(custom_class: type) -> inspect.Signature:
    try:
        return inspect.signature(custom_class, eval_str=True)
    except NameError:  # an annotation names a type that is imported only for type checkers
        return inspect.signature(custom_class)


def _read_option(name: str, value: object, annotation: Any, key: str) -> object:
    """A config's values are text. Read one as its `annotation` says, or else as YAML would."""
    if is_hidden(value):
        log.warning("%s.options.%s was stored without its private parts; if it needs them, give it again", key, name)
    if annotation is None:
        return _read_as_yaml(value)
    try:
        return TypeAdapter(annotation).validate_python(value)
    except ValidationError as error:
        raise ConfigError(f"{name} cannot be {value!r}", f"{key}.options", error.errors()[0]["msg"]) from None


def _read_as_yaml(value: object) -> object:
    if isinstance(value, dict):
        return {name: _read_as_yaml(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_read_as_yaml(inner) for inner in value]
    if not isinstance(value, str):
        return value

    if value.lower() in ("true", "false"):
        return value.lower() == "true"
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(value)
    return value
