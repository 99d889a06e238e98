"""Turns settings into a Config, and pydantic's errors into ones that name the key, the file and the fix."""

from collections.abc import Mapping
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from detkit.config.schema import Config
from detkit.config.section import Contradiction
from detkit.config.source import ConfigSource
from detkit.errors import ConfigError, abridge, suggest

# Other frameworks count these in steps or epochs, so their errors say that they are fractions.
FRACTION_KEYS = ("train.schedule.warmup", "train.schedule.milestones")


def validate(source: ConfigSource) -> Config:
    """One source as a Config. A ConfigError names the faulty key, where it was set, and the fix."""
    try:
        return Config.model_validate(source.tree)
    except ValidationError as failure:
        raise _explain(failure.errors()[0], source) from None


def validate_each_key(source: ConfigSource) -> None:
    """Refuse unknown keys and bad values. Keys may still contradict the defaults that a recipe will replace."""
    try:
        Config.model_validate(source.tree)
    except ValidationError as failure:
        for error in failure.errors():
            if not isinstance(error.get("ctx", {}).get("error"), Contradiction):
                raise _explain(error, source) from None


def _explain(error: Mapping[str, Any], source: ConfigSource) -> ConfigError:
    """One of pydantic's errors for `source`, as an error for the user."""
    key = ".".join(str(part) for part in error["loc"])

    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, Contradiction):
        prefix = f"{key}." if key else ""  # here, `key` is the section that raised it
        places = [_with_origin(prefix + name, source) for name in cause.keys]
        return ConfigError(str(cause), ", ".join(places), cause.fix)

    where = _with_origin(key, source)
    if error["type"] == "extra_forbidden":
        return ConfigError(f"unknown key {key}", where, _fix_for_unknown_key(key))
    return ConfigError(f"{key} cannot be {error['input']!r}", where, _fix_for_value(key, error))


def all_keys(section: type[BaseModel] = Config, prefix: str = "") -> dict[str, FieldInfo]:
    """The field of every dotted key of the schema, sections included."""
    fields = {}
    for name, field in section.model_fields.items():
        fields[prefix + name] = field
        for subsection in sections_of(field):
            fields |= all_keys(subsection, f"{prefix}{name}.")
    return fields


def sections_of(field: FieldInfo) -> list[type[BaseModel]]:
    """The section classes in a field's type, also in a union or a list. Most have none."""
    types = (field.annotation, *get_args(field.annotation))
    return [kind for kind in types if isinstance(kind, type) and issubclass(kind, BaseModel)]


def _with_origin(key: str, source: ConfigSource) -> str:
    """A key and where it was set, like `train.seed (my.yaml:3)`."""
    without_index = key.rstrip("0123456789.")  # a list's items are set with the list
    origin = source.origin(key) or source.origin(without_index) or "the default"
    return f"{key} ({origin})"


def _keys_directly_under(section: str) -> list[str]:
    return [key for key in all_keys() if key.rpartition(".")[0] == section]


def _fix_for_unknown_key(key: str) -> str:
    section, _, name = key.rpartition(".")
    known_keys = list(all_keys())
    if key in known_keys:
        return "in a file, write a dotted key as nested sections"
    if name == "num_classes":
        return "remove it: the number of classes comes from the data"

    in_other_sections = [known for known in known_keys if known.endswith(f".{name}")]
    if in_other_sections:
        return suggest(key, in_other_sections)

    siblings = [known.rpartition(".")[2] for known in _keys_directly_under(section)]
    return suggest(name, siblings)


def _fix_for_value(key: str, error: Mapping[str, Any]) -> str:
    if error["type"] == "model_type":
        inner_keys = abridge(_keys_directly_under(key))
        return f"it is a section: leave it out, or set the keys under it ({inner_keys})"
    if error["type"] == "tuple_type":
        return "give a list, like [a, b]"
    if error["type"] == "missing":
        return "the list is too short"

    # pydantic's own words, like "Input should be a valid integer, unable to parse string as ...".
    expected = error["msg"].replace("Input should", "it should").split(", unable to")[0]
    if key.startswith(FRACTION_KEYS):
        return f"{expected}: it is a fraction of the run"
    return expected
