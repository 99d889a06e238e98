"""What a flip does to labels: it swaps `left_eye` and `right_eye`, and makes a letter or a digit wrong."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from detkit.errors import ConfigError, suggest

SIDE_WORDS = {"left", "right", "l", "r"}
# A name with one of these words pairs up with a name that has the other word in its place.
LEFT_TO_RIGHT = {
    **{"left": "right", "l": "r", "west": "east", "northwest": "northeast", "southwest": "southeast"},
    **{"counterclockwise": "clockwise", "anticlockwise": "clockwise", "ccw": "cw", "backslash": "slash"},
    **{"links": "rechts", "gauche": "droite", "izquierda": "derecha", "sinistra": "destra", "左": "右"},
}
DIRECTION_WORDS = {
    *("left", "right", "up", "down", "upward", "downward", "upside", "upright", "inverted", "tilted", "rotated"),
    *("horizontal", "vertical", "diagonal", "north", "south", "east", "west", "deg", "degrees"),
}
DIGIT_NAMES = "zero|one|two|three|four|five|six|seven|eight|nine|ten"
# Words that say that the letter or the number beside them is written in the image, or counts from one side.
CHARACTER_WORDS = (
    "digit|number|num|letter|char|character|symbol|upper|lower|uppercase|lowercase|capital|small"
    "|speed|limit|km/?h|mph|tooth"
)
CHARACTER = re.compile(rf"\S|\d+|{DIGIT_NAMES}|(10|[2-9ajqk])[cdhs]")  # the last is a playing card
MANY_IDEOGRAPHS = 30  # in a smaller dataset, a name of one Chinese character is a word, such as 猫 for a cat
WORD = re.compile(r"left|right|[A-Z]+(?![a-z])|[^\W_][a-z]*|\d+")


def mirrored_names(names: Sequence[str]) -> list[tuple[str, str]]:
    """The (left, right) pairs of names that differ only by their side."""
    by_words = {_words(name): name for name in names}
    pairs = []
    for words, name in by_words.items():
        if words == ("l",):  # on its own it is a letter, not a side
            continue
        mirrored = tuple(LEFT_TO_RIGHT.get(word, word) for word in words)
        if mirrored != words and mirrored in by_words:
            pairs.append((name, by_words[mirrored]))
    return pairs


def unpaired_classes(names: Sequence[str]) -> list[str]:
    """The classes that have a side, but not exactly one mirror image among `names`.

    An `L` or `R` may mean much else, so it counts only if some pair of names differs by just that letter.
    """
    pairs = mirrored_names(names)
    paired = [name for pair in pairs for name in pair]
    sides = {"left", "right"}
    if any("l" in _words(left) for left, _ in pairs):
        sides = SIDE_WORDS
    return [name for name in names if paired.count(name) != 1 and not sides.isdisjoint(_words(name))]


def directed_classes(names: Sequence[str]) -> list[str]:
    """The classes whose names say which way they face, and which a rotation may therefore make wrong."""
    paired = {name for pair in mirrored_names(names) for name in pair}
    return [name for name in names if name in paired or not DIRECTION_WORDS.isdisjoint(_words(name))]


def character_classes(names: Sequence[str]) -> list[str]:
    """The classes that are letters, digits or symbols, if there are several. A flip turns `b` into `d`."""
    characters = []
    for name in names:
        bare = re.sub(rf"(?<![a-z])({CHARACTER_WORDS})(?![a-z])|[ _-]", "", name.lower()) or name
        is_a_word = unicodedata.name(bare[0], "").startswith(("CJK", "HANGUL")) and len(names) < MANY_IDEOGRAPHS
        if CHARACTER.fullmatch(bare) and not is_a_word:
            characters.append(name)
    return characters if len(characters) > 1 else []


def stated_pairs(given: Sequence[tuple[str, str]], in_labels: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    """The pairs that are `given` in the config, then those `in_labels` whose keypoints are still free."""
    pairs = list(given)
    paired = {name for pair in given for name in pair}
    for pair in in_labels:
        if paired.isdisjoint(pair):
            pairs.append(pair)
            paired.update(pair)
    return pairs


def keypoint_pairs(names: Sequence[str], given: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    """The keypoints that a flip swaps: the `given` pairs, then those that the other names show."""
    already_paired = {name for pair in given for name in pair}
    others = [name for name in names if name not in already_paired]
    return [*given, *mirrored_names(others)]


def unpaired_keypoints(names: Sequence[str], given: Sequence[tuple[str, str]]) -> list[str]:
    """The keypoints that a flip would mislabel: those that have a side but no partner.

    If there are several and none has a partner, their names may hide a side, so all are returned.
    """
    paired = {name for pair in keypoint_pairs(names, given) for name in pair}
    if not paired and len(names) > 1:
        return list(names)
    return [name for name in names if name not in paired and not SIDE_WORDS.isdisjoint(_words(name))]


def swapped(names: Sequence[str], pairs: Sequence[tuple[str, str]], key: str) -> np.ndarray:
    """For each name the position of its partner, or else its own: int64 [names].

    `key` is the config key to blame for a pair with an unknown name.
    """
    positions = np.arange(len(names))
    for first, second in pairs:
        for name in (first, second):
            if name not in names:
                raise ConfigError(f"the training data has no {name!r}", key, suggest(name, names))
        positions[names.index(first)] = names.index(second)
        positions[names.index(second)] = names.index(first)
    return positions


def _words(name: str) -> tuple[str, ...]:
    """A name's words in lower case, whether it is written `left_eye`, `LeftEye` or `eye L`."""
    return tuple(word.lower() for word in WORD.findall(name))
