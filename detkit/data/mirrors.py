"""What classes and keypoints become in a mirror."""

import re
from collections.abc import Sequence

import numpy as np

from detkit.errors import ConfigError, suggest

OTHER_SIDE = {"left": "right", "l": "r"}


def mirrored_names(names: Sequence[str]) -> list[tuple[str, str]]:
    """The pairs of names that differ by left and right."""
    by_words = {_words(name): name for name in names}
    mirror = {words: tuple(OTHER_SIDE.get(word, word) for word in words) for words in by_words}
    pairs = ((words, other) for words, other in mirror.items() if other != words and words != ("l",))
    return [(by_words[words], by_words[other]) for words, other in pairs if other in by_words]


def keypoint_pairs(names: Sequence[str], given: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    """The user's pairs, and those that the other names show."""
    return [*given, *mirrored_names([name for name in names if not any(name in pair for pair in given)])]


def unpaired_keypoints(names: Sequence[str], given: Sequence[tuple[str, str]]) -> list[str]:
    """Those that a mirror would mislabel: any that has a side but no partner; or all, if none has a partner."""
    paired = {name for pair in keypoint_pairs(names, given) for name in pair}
    sided = {*OTHER_SIDE, *OTHER_SIDE.values()}
    return [name for name in names if name not in paired and (sided & set(_words(name)) or (not paired and names[1:]))]


def swapped(names: Sequence[str], pairs: Sequence[tuple[str, str]], key: str) -> np.ndarray:
    """For each name the position of its partner, or its own: int64 [names]."""
    places = np.arange(len(names))
    for pair in pairs:
        if unknown := [name for name in pair if name not in names]:
            raise ConfigError(f"the training data has no {unknown[0]!r}", key, suggest(unknown[0], names))
        first, second = map(names.index, pair)
        places[[first, second]] = second, first
    return places


def _words(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in re.findall(r"left|right|[A-Z]+(?![a-z])|[^\W_][a-z]*|\d+", name))
