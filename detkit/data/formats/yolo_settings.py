"""What a YOLO dataset says about itself, in data.yaml or in a list of class names."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detkit.config.source import read_file
from detkit.data.formats.common import values
from detkit.errors import ConfigError
from detkit.structures.category import Id

SPLIT_KEYS = {"train": ("train",), "val": ("val", "validation", "valid"), "test": ("test",)}
# A model's or a training's YAML may have `nc` too.
OTHER_FILES_KEYS = {"backbone", "head", "anchors", "epochs", "lr0"}
CLASSES_KEY = re.compile(r"(?im)^\s*(names|nc)\s*:")
NOT_A_PATH = re.compile(r"(?i)true|false|yes|no|on|off|\d*\.\d+")  # such as a training's `val: true`
NUMBERED_NAME = re.compile(r"(?P<number>\d{1,9})(\s*(?P<mark>[:,;=])\s*|\s+)(?P<name>\S.*)")
COLOURED_NAME = re.compile(r"([^#:][^:]*):\s*(\d+)\s*,\s*(\d+)\s*,\s*(\d+)\s*:")  # a line of CVAT's labelmap.txt
NUMBER_AND_NAME = re.compile(r'"?(\d{1,9})(?:\.0*)?"?\s*[,;\t]\s*"?([^,;\t"]+)')  # a row's first two cells
MAX_KEYPOINTS = 1000


@dataclass(frozen=True)
class YoloSettings:
    """What a data.yaml or a list of class names states. All of it is empty if there is neither."""

    file: Path | None = None
    names: dict[Id, str] = field(default_factory=dict)  # by class number
    root: str | None = None  # `path`, as written
    splits: dict[str, tuple[str, ...]] = field(default_factory=dict)  # folders or lists of images, as written
    # `kpt_shape`: the keypoints, and 2 or 3 numbers for each. (0, 0) states that there are none.
    keypoint_shape: tuple[int, int] | None = None
    class_count: int | None = None  # `nc`
    flip_order: tuple[int, ...] = ()  # `flip_idx`: for each keypoint, the position of its mirror image
    keypoint_names: dict[Id, tuple[str, ...]] = field(default_factory=dict)  # `kpt_names`, by class number
    colours: dict[tuple[int, int, int], str] = field(default_factory=dict)  # the class of each colour in masks


def read_name_list(path: Path) -> YoloSettings:
    """The class names in a text file that has one on each line, with or without its number or colour.

    Raises ValueError if the file cannot be read.
    """
    lines = [line.strip() for line in values.read_lines(path) if line.strip()]
    if coloured := [match for line in lines if (match := COLOURED_NAME.match(line))]:
        colours = {(int(match[2]), int(match[3]), int(match[4])): match[1] for match in coloured}
        return YoloSettings(path, dict(enumerate(match[1] for match in coloured)), colours=colours)
    numbered = _numbered_names(lines)
    rows: dict[Id, str] = {int(match[1]): match[2].strip() for line in lines if (match := NUMBER_AND_NAME.match(line))}
    # A table's header and titles are no names. Roboflow's file is always a table, but not always of classes.
    if path.name == "_classes.csv" or (path.suffix.lower() == ".csv" and rows and not numbered):
        return YoloSettings(path, rows)
    return YoloSettings(path, numbered or dict(enumerate(lines)))


def _numbered_names(lines: list[str]) -> dict[Id, str]:
    """The names in lines like `0 cat` or `0: cat`. Empty unless all are so, and none is left out."""
    matches = [match for line in lines if (match := NUMBERED_NAME.fullmatch(line))]
    names = {int(match["number"]): match["name"].strip("'\"") for match in matches}

    # Names such as `1 euro` and `2 euro` start with a number too.
    may_count_from_1 = all(match["mark"] for match in matches)
    first = 1 if may_count_from_1 and 0 not in names else 0
    is_complete = sorted(names) == list(range(first, first + len(lines)))
    if not is_complete or len(set(names.values())) < len(names):
        return {}
    return {number: names[number] for number in sorted(names)}


def read_yaml(path: Path) -> YoloSettings | None:
    """The settings in a dataset's YAML file, or None if the file is about something else.

    Raises ValueError if they cannot be read, or contradict each other.
    """
    try:
        tree = {key.lower(): value for key, value in read_file(path).tree.items()}
    except ConfigError as error:
        if not CLASSES_KEY.search("\n".join(values.read_lines(path))):
            return None
        raise ValueError(f"{error.where}: {error.what.replace('the config', 'it')}; {error.fix}") from None

    splits = _declared_splits(tree)
    has_count = tree.get("nc") is not None and not OTHER_FILES_KEYS & tree.keys()
    if not (splits or has_count or isinstance(tree.get("names"), list | dict)):
        return None
    try:
        return _settings(tree, splits, path)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _settings(tree: dict[str, Any], splits: dict[str, tuple[str, ...]], path: Path) -> YoloSettings:
    names = _class_names(tree.get("names"))
    count = None if tree.get("nc") is None else values.parse_side(tree["nc"], "`nc`")
    if names and count not in (None, len(names)):
        raise ValueError(f"`nc` is {count}, but `names` has {len(names)}; correct one of them")

    root = tree.get("path")
    if not isinstance(root, str | None):
        raise ValueError("`path` is not one folder")

    shape = _keypoint_shape(tree.get("kpt_shape"))
    return YoloSettings(
        file=path,
        names=names,
        root=root,
        splits=splits,
        keypoint_shape=shape,
        class_count=count,
        flip_order=_whole_numbers(tree.get("flip_idx") or [], "`flip_idx`"),
        keypoint_names=_keypoint_names(tree.get("kpt_names"), names, shape),
    )


def _declared_splits(tree: dict[str, Any]) -> dict[str, tuple[str, ...]]:
    splits = {}
    for split, keys in SPLIT_KEYS.items():
        given: object = next((tree[key] for key in keys if tree.get(key)), [])
        places = given if isinstance(given, list) else [given]
        paths = [place for place in places if isinstance(place, str) and not NOT_A_PATH.fullmatch(place)]
        if paths:
            splits[split] = tuple(paths)
    return splits


def _class_names(listed: object) -> dict[Id, str]:
    if listed is None:
        return {}
    if isinstance(listed, list) and all(isinstance(item, dict) for item in listed):  # lines like `- 0: cat`
        listed = {number: name for item in listed for number, name in item.items()}
    if not isinstance(listed, list | dict):
        raise ValueError("`names` is not a list; write it like `names: [cat, dog]`")

    names: dict[Id, str] = {}
    for key, name in enumerate(listed) if isinstance(listed, list) else listed.items():
        (number,) = _whole_numbers([key], "a class number in `names`")
        if name is None:
            raise ValueError(f"class {number} has no name; if it is called null, put that in quotes")
        names[number] = values.parse_name(name)
    return names


def _keypoint_shape(listed: object) -> tuple[int, int] | None:
    if listed is None:
        return None
    match _whole_numbers(listed, "`kpt_shape`"):
        case (0, _):
            return 0, 0
        case (count, 2 | 3 as numbers_per_point) if 0 < count <= MAX_KEYPOINTS:
            return count, numbers_per_point
    raise ValueError(f"`kpt_shape` must be [keypoints, 2 or 3], with at most {MAX_KEYPOINTS} keypoints")


def _keypoint_names(listed: object, classes: dict[Id, str], shape: tuple[int, int] | None) -> dict[Id, tuple[str, ...]]:
    """`kpt_names`: a list for each class, by its number or its name, or one list for all."""
    if not listed or not shape:
        return {}
    by_class = listed if isinstance(listed, dict) else dict.fromkeys(classes or [0], listed)
    numbers = {name: number for number, name in classes.items()}

    names = {}
    for key, keypoints in by_class.items():
        if not isinstance(keypoints, list) or len(keypoints) != shape[0]:
            raise ValueError(f"`kpt_names` of class {key} is not a list of {shape[0]} names, as `kpt_shape` says")
        id = values.parse_id(key, "a class in `kpt_names`")
        names[numbers.get(id, id) if isinstance(id, str) else id] = tuple(map(values.parse_keypoint_name, keypoints))
    return names


def _whole_numbers(listed: object, name: str) -> tuple[int, ...]:
    if not isinstance(listed, list):
        raise ValueError(f"{name} is not a list, like [0, 2, 1]")
    numbers = [values.parse_number(item, name) for item in listed]
    if any(number % 1 for number in numbers):
        raise ValueError(f"{name} has a number that is not whole")
    return tuple(int(number) for number in numbers)
