"""Rewrites the tables in docs/config.md from the schema: a key's meaning is the docstring under its field.

python -m scripts.config_reference
"""

import ast
import inspect
import json
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from detkit.config.explain import sections_of
from detkit.config.schema import Config

PAGE = Path(__file__).resolve().parents[1] / "docs/config.md"
MARKER = "<!-- The rest is made from the schema, by scripts/config_reference.py. -->\n"


def reference() -> str:
    """The whole page."""
    parts = [PAGE.read_text().partition(MARKER)[0] + MARKER, "## Top level\n", _table(_rows(Config, "", deep=False))]
    for name, field in Config.model_fields.items():
        for section in sections_of(field):
            parts += [f"## `{name}`\n", f"{_meanings(Config)[name]}\n", _table(_rows(section, f"{name}."))]
    return "\n".join(parts)


def _table(rows: Iterator[str]) -> str:
    return "| Key | Default | Meaning |\n|---|---|---|\n" + "".join(rows)


def _rows(section: type[BaseModel], prefix: str, deep: bool = True) -> Iterator[str]:
    meanings = _meanings(section)
    for name, field in section.model_fields.items():
        inner = sections_of(field)
        if not inner or (deep and name in meanings):
            meaning = " ".join(filter(None, [meanings[name], _choices(field)]))
            yield f"| `{prefix}{name}` | {_default(field)} | {meaning} |\n"
        for kind in inner if deep else ():
            yield from _rows(kind, f"{prefix}{name}.")


def _meanings(section: type[BaseModel]) -> dict[str, str]:
    meanings = {}
    for kind in reversed([kind for kind in section.__mro__ if kind.__module__.startswith("detkit.")]):
        definition: Any = ast.parse(inspect.getsource(kind)).body[0]
        for field, after in pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr):
                meanings[ast.unparse(field.target)] = " ".join(ast.literal_eval(after.value).split())
    return meanings


def _choices(field: FieldInfo) -> str:
    kinds = (field.annotation, *get_args(field.annotation))
    values = [value for kind in kinds if get_origin(kind) is Literal for value in get_args(kind)]
    return f"({', '.join(f'`{value}`' for value in values)})" if len(values) > 1 else ""


def _default(field: FieldInfo) -> str:
    value = None if field.is_required() else field.get_default(call_default_factory=True)
    if value is None or isinstance(value, BaseModel):
        return ""
    plain = json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.6g}"))
    return f"`{value if isinstance(value, str) else json.dumps(plain)}`"


if __name__ == "__main__":
    PAGE.write_text(reference())
