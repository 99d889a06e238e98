"""Rewrites the tables of findings in docs/errors.md from detkit/data/finding_kinds.py.

    python -m scripts.findings_reference

The page's other text, and the headings between the tables, are written by hand.
"""

import re
from pathlib import Path

from detkit.data.finding_kinds import BAD_RECORDS, ERRORS, REPAIRS, WARNINGS, Kind

PAGE = Path(__file__).resolve().parents[1] / "docs/errors.md"
TABLE = re.compile(r"^\| Code \|.*\n(\|.*\n)*", re.MULTILINE)
# Messages write settings, flags and file names bare, since a terminal would show the backticks.
CODE = re.compile(r"\b(data|model|augment|obj)(\.\w+)+(=(\[\S*\]|\w+))?|--[a-z]+")


def reference() -> str:
    """The whole page, with its four tables in the order of their levels."""
    tables = iter([_table(ERRORS), _table(BAD_RECORDS), _table(REPAIRS, "What detkit does"), _table(WARNINGS)])
    return TABLE.sub(lambda _: next(tables), PAGE.read_text(encoding="utf-8"))


def _table(kinds: dict[str, Kind], last_title: str = "What to do") -> str:
    rows = [f"| `{code}` | {_cell(what)} | {_cell(fix)} |\n" for code, (what, fix) in kinds.items()]
    return f"| Code | What was found | {last_title} |\n|---|---|---|\n" + "".join(rows)


def _cell(message: str) -> str:
    text = CODE.sub(r"`\g<0>`", message).replace("docs/`data.md`", "[the other formats](data.md)")
    return text if text.startswith("detkit") else text[0].upper() + text[1:]


if __name__ == "__main__":
    PAGE.write_text(reference(), encoding="utf-8")
