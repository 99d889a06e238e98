"""A class of objects, which COCO calls a category."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

Id = int | str  # of an image, an annotation or a category, as its file gives it

LETTER = r"[^\W\d_]"
GAP = r"(?:[\s_]+-[\s_]+|[\s_]+|-)"  # not the sign in `CD4- cell` or `level -1`
# Whatever else a name has may mean something, as in `C++`, `A-`, `1.5`, `1-5` and `a'`.
IDLE_PUNCTUATION = re.compile(
    rf"""(?<={LETTER}){GAP}(?=[^\W_]) | (?<=\d){GAP}(?={LETTER})  # between words, but not between numbers
    | (?<={LETTER})[.,/'\u2019]\s*(?={LETTER})                    # St. Bernard, men's
    | (?<={LETTER}{LETTER})[.,;:]+$                               # a slip at the end""",
    re.VERBOSE,
)
LAST_LETTER = re.compile(rf"(?<=[\s_-]){LETTER}$")


class Category(NamedTuple):
    """A class of objects. Its `name` identifies it; `id` is its id in the file it came from."""

    id: Id
    name: str


def is_background(name: str) -> bool:
    """Whether a class name means the background, which torchvision's users list as a class."""
    return name.strip("_").lower() in ("background", "bg")


def match_names(old: Sequence[str], new: Sequence[str]) -> dict[int, int]:
    """Map the index of each new name to the index of the same old name, where there is one.

    `Traffic_Light` matches `traffic light`, unless there is an exact match.
    """
    indices = {name: index for index, name in enumerate(old)}
    first = first_spellings([*old, *new])
    old_names = [name if name in indices else first[name] for name in new]
    return {index: indices[name] for index, name in enumerate(old_names) if name in indices}


def first_spellings(names: Iterable[str]) -> dict[str, str]:
    """For each name, the first of `names` that differs from it only in case, spacing or idle punctuation.

    `A` and `a` are different, and so are `letter_A` and `letter_a`. But `Type A` is `type a`.
    """
    plain = {name: _plain(name) for name in names}
    letters = {name: match[0] for name in plain if (match := LAST_LETTER.search(name.strip()))}
    endings = Counter((plain[name], name.strip()[:-1]) for name in letters)
    cased = {key for (key, _), count in endings.items() if count > 1}

    firsts: dict[tuple[str, str], str] = {}
    spellings = {}
    for name, key in plain.items():
        letter = letters.get(name, "") if key in cased else ""
        spellings[name] = firsts.setdefault((key, letter), name)
    return spellings


def _plain(name: str) -> str:
    name = name.strip()
    if len(name) == 1:
        return name
    return IDLE_PUNCTUATION.sub("", unicodedata.normalize("NFKC", name).lower())
