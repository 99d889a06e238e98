"""Rewrites the tables in docs/config.md from the schema.

    python -m scripts.config_reference

A key's meaning is the docstring under its field.
"""

import ast
import inspect
import json
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from detkit.config.schema import Config
from detkit.config.validation import sections_of

PAGE = Path(__file__).resolve().parents[1] / "docs/config.md"
MARKER = "<!-- The rest is made from the schema, by scripts/config_reference.py. -->\n"


def reference() -> str:
    """The whole page: its hand-written start, and then a table for each top-level section."""
    meanings = _meanings(Config)
    top_level_rows = []
    chapters = []
    for name, field in Config.model_fields.items():
        sections = sections_of(field)
        if not sections:
            top_level_rows.append(_row(name, field, meanings[name]))
        for section in sections:
            table = _table(_rows(section, f"{name}."))
            chapters += [f"## `{name}`\n", f"{meanings[name]}\n", table]

    hand_written, _, _ = PAGE.read_text().partition(MARKER)
    return "\n".join([hand_written + MARKER, "## Top level\n", _table(top_level_rows), *chapters])


def _table(rows: Iterable[str]) -> str:
    return "| Key | Default | Meaning |\n|---|---|---|\n" + "".join(rows)


def _rows(section: type[BaseModel], prefix: str) -> Iterator[str]:
    """A row for every key under a section, and for every subsection that has a docstring."""
    meanings = _meanings(section)
    for name, field in section.model_fields.items():
        subsections = sections_of(field)
        if not subsections or name in meanings:
            yield _row(prefix + name, field, meanings[name])

        # The kinds of backbone share some keys. The first kind that has a key describes it.
        rows: dict[str, str] = {}
        for subsection in subsections:
            for row in _rows(subsection, f"{prefix}{name}."):
                rows.setdefault(row.split("`")[1], row)
        yield from rows.values()


def _row(key: str, field: FieldInfo, meaning: str) -> str:
    choices = [f"`{value}`" for value in _literal_values(field)]
    if len(choices) > 1:
        meaning += f" ({', '.join(choices)})"
    return f"| `{key}` | {_default(field)} | {meaning} |\n"


def _meanings(section: type[BaseModel]) -> dict[str, str]:
    """The docstring under each field of a section or of its base classes, as one line."""
    classes = [kind for kind in section.__mro__ if kind.__module__.startswith("detkit.")]
    meanings = {}
    for kind in reversed(classes):  # so that a subclass's docstring wins
        definition: Any = ast.parse(inspect.getsource(kind)).body[0]
        for statement, following in pairwise(definition.body):
            if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
                docstring = ast.literal_eval(following.value)
                meanings[ast.unparse(statement.target)] = " ".join(docstring.split())
    return meanings


def _literal_values(field: FieldInfo) -> list[object]:
    types = (field.annotation, *get_args(field.annotation))
    literals = [kind for kind in types if get_origin(kind) is Literal]
    return [value for literal in literals for value in get_args(literal)]


def _default(field: FieldInfo) -> str:
    """A field's default as code, or nothing if it has none or is a section."""
    if field.is_required():
        return ""
    value = field.get_default(call_default_factory=True)
    if value is None or isinstance(value, BaseModel):
        return ""
    if isinstance(value, str):
        return f"`{value}`"

    # The way through JSON reaches every float, also those in lists.
    rounded = json.loads(json.dumps(value), parse_float=_to_six_digits)
    return f"`{json.dumps(rounded)}`"


def _to_six_digits(text: str) -> float:
    return float(f"{float(text):.6g}")


if __name__ == "__main__":
    PAGE.write_text(reference())
