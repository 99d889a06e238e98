"""YOLO: a text file for each image, with one object on each line.

A line has a class number and then a box, a polygon, or a box with keypoints, in fractions of the image.
Without `kpt_shape`, a polygon, a box with keypoints, and a box with a score and a track id can all have
the same count of numbers. One row cannot show which it is, but a whole split mostly can, so all rows
are parsed before any becomes an object.
"""

import math
import re
from array import array
from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detkit.data.annotations import ImageEntry
from detkit.data.formats.common import outlines, values
from detkit.data.formats.common.builder import Builder, Entry
from detkit.data.formats.common.drawings import UNLABELLED
from detkit.data.formats.common.keypoint_table import distinct_names
from detkit.data.formats.label_files import LabelFiles
from detkit.data.formats.recognise import AS_COCO, AS_TABLE
from detkit.data.formats.yolo_settings import YoloSettings
from detkit.data.images.naming import image_names_for, is_image
from detkit.structures.category import Id
from detkit.structures.keypoints import Skeleton

MAX_OVERHANG = 1  # a coordinate may lie this far outside 0..1
NO_KEYPOINTS = (0, 0)
SEPARATOR = re.compile(r"[,;]?\s+|;")  # a comma between digits may be a decimal one

VISIBLE = 2

BOX_NUMBERS = 4
NEARLY_ALL = 0.95
MAX_SAMPLED = 500  # rows from which the meaning of all is inferred
MAX_CORNERS = 200  # the crossings of longer outlines are not looked for, which takes quadratic time


class Columns(Enum):
    """What the rows with more numbers than a box hold."""

    POLYGON = auto()  # which may be a rotated box's four corners
    KEYPOINTS = auto()  # a box, and then x, y and visibility for each
    LIKELY_KEYPOINTS = auto()  # a box, and then points that might be x, y or x, y, score
    LIKELY_TRACK = auto()  # a score and a track id at the end


AMBIGUOUS = {
    Columns.LIKELY_KEYPOINTS: "a box and keypoints",
    Columns.LIKELY_TRACK: "an object, a score and a track id",
}


class _Row(NamedTuple):
    line: int
    image_id: Id
    category_id: Id
    numbers: Sequence[float]  # those after the class

    @property
    def id(self) -> str:
        return f"on line {self.line}"


def read(labels: LabelFiles, builder: Builder) -> None:
    """Add the image and the objects of each text file to `builder`.

    An image among `labels.files` has no label file: it shows only background, or is not labelled yet.
    """
    builder.in_fractions = True
    settings = labels.settings
    for id, name in settings.names.items():
        builder.add_category(id, name)
    if not settings.names:
        example = f"{builder.path} has no data.yaml, classes.txt or obj.names"
        builder.findings.add("unnamed_classes", f"{settings.file} has no `names`" if settings.file else example)

    rows: list[_Row] = []
    for path in labels.files:
        if is_image(path):
            _add_image(path, path, builder)
        else:
            with builder.noting("unreadable_label_file", path):
                lines = values.read_lines(path)
                image = _add_image(path, labels.images.get(path), builder)
                rows += _parse_lines(lines, image, builder)
    _add_objects(rows, settings, builder)


def _add_image(source: Path, stated_path: Path | None, builder: Builder) -> ImageEntry:
    names = [stated_path.name] if stated_path else image_names_for(source)
    image = builder.new_image(source, *names)
    image.path = stated_path
    return image


def _parse_lines(lines: list[str], image: ImageEntry, builder: Builder) -> list[_Row]:
    rows = []
    for number, line in enumerate(lines, 1):
        content = line.partition("#")[0].strip(" \t,;")
        if not content.strip():
            continue
        try:  # this runs for every row, so the place is only worked out for a bad one
            label, *numbers = _parse_numbers(content)
            if len(numbers) < BOX_NUMBERS:
                raise _wrong_count(numbers)
            _check_fractions(numbers[:BOX_NUMBERS])
            rows.append(_Row(number, image.id, values.parse_id(label, "the class"), array("d", numbers)))
        except ValueError as error:
            builder.findings.add("bad_entry", f"{builder.place(f'on line {number}', image.id)}: {error}")
    return rows


def _parse_numbers(line: str) -> list[float]:
    with suppress(ValueError):  # the quick way, for a line as tools write it
        numbers = list(map(float, line.split()))
        if math.isfinite(sum(numbers)):
            return numbers

    words = SEPARATOR.split(line.strip())
    if len(words) == 1:
        words = line.split(",")
    return [values.parse_number(word, "a number") for word in words]


def _add_objects(rows: list[_Row], settings: YoloSettings, builder: Builder) -> None:
    shape = settings.keypoint_shape
    columns = Columns.POLYGON
    if shape is None:
        long_rows = [row for row in rows if len(row.numbers) > BOX_NUMBERS + 1]
        columns = columns_of([row.numbers for row in long_rows])
        shape = _undeclared_shape(columns, long_rows, builder)

    if shape != NO_KEYPOINTS:
        _declare_keypoints(rows, shape[0], settings, builder)

    for row in rows:
        where = builder.place(row.id, row.image_id)
        with builder.noting("bad_entry", where):
            if columns in AMBIGUOUS:  # an error already, so only the boxes are counted
                row = row._replace(numbers=row.numbers[:BOX_NUMBERS])
            entry = _entry(row, shape)
            if not settings.names:
                _add_numbered_category(row.category_id, settings, builder)
            builder.add_object(entry)


def _undeclared_shape(columns: Columns, long_rows: list[_Row], builder: Builder) -> tuple[int, int]:
    """The `kpt_shape` that the rows show by themselves. Reports all rows that are not polygons."""
    if columns is Columns.POLYGON:
        return NO_KEYPOINTS

    typical = sorted(long_rows, key=lambda row: len(row.numbers))[len(long_rows) // 2]
    where = builder.place(typical.id, typical.image_id)
    count = len(typical.numbers)
    if columns in AMBIGUOUS:
        example = f"{where}: its {count} numbers, like those of the other rows, look like {AMBIGUOUS[columns]}"
        builder.findings.add("extra_columns", example)
        return NO_KEYPOINTS

    points = (count - BOX_NUMBERS) // 3
    builder.findings.add("undeclared_keypoints", f"{where}: as with `kpt_shape: [{points}, 3]`")
    return points, 3


def _declare_keypoints(rows: list[_Row], count: int, settings: YoloSettings, builder: Builder) -> None:
    """Name each class's `count` keypoints, and pair those that a flip swaps."""
    order = settings.flip_order
    is_permutation = sorted(order) == list(range(count))
    if order and not (is_permutation and all(order[partner] == point for point, partner in enumerate(order))):
        builder.findings.add("unusable_flip_idx", f"{settings.file}: {list(order)}, for {count} keypoints")
        order = ()

    # In the order of the classes, not of the rows, so that all splits get the same order.
    for category in sorted({row.category_id for row in rows}):
        listed = settings.keypoint_names.get(category)
        names = distinct_names(listed) if listed else Skeleton.numbered(count).names
        mirrors = [(names[point], names[partner]) for point, partner in enumerate(order) if point <= partner]
        builder.keypoints.declare(category, Skeleton(names, mirrors=tuple(mirrors)))


def _add_numbered_category(id: Id, settings: YoloSettings, builder: Builder) -> None:
    count = settings.class_count
    if count is not None and id not in range(count):
        raise ValueError(f"its class is {id}, but {settings.file} has `nc: {count}`, and classes count from 0")
    builder.add_category(id, str(id))


def _entry(row: _Row, keypoint_shape: tuple[int, int]) -> Entry:
    entry = Entry(row.id, row.image_id, row.category_id)
    numbers = row.numbers
    if len(numbers) > BOX_NUMBERS and keypoint_shape == NO_KEYPOINTS:
        if len(numbers) % 2:
            raise _wrong_count(numbers)
        _check_fractions(numbers)
        entry.segmentation = [list(numbers)]
        return entry

    entry.bbox = outlines.to_xywh(numbers[:BOX_NUMBERS], "cxcywh")
    if len(numbers) > BOX_NUMBERS:
        entry.keypoints = _keypoints(numbers, keypoint_shape)
    return entry


def _keypoints(numbers: Sequence[float], shape: tuple[int, int]) -> list[float]:
    """The numbers after a row's box, as COCO's x, y and visibility for each keypoint."""
    count, numbers_per_point = shape
    expected = BOX_NUMBERS + count * numbers_per_point
    if len(numbers) != expected:
        fault = f"it has {len(numbers)} numbers after the class"
        raise ValueError(f"{fault}, not {expected} for a box and the keypoints of `kpt_shape: {list(shape)}`")

    points: list[float] = []
    for start in range(BOX_NUMBERS, len(numbers), numbers_per_point):
        x, y, *flag = numbers[start : start + numbers_per_point]
        if flag:
            visibility = flag[0]
        else:  # Ultralytics marks a missing point by a negative number, and other tools by 0 0
            is_missing = x < 0 or y < 0 or x == y == 0
            visibility = 0 if is_missing else VISIBLE
        points += (x, y, visibility) if visibility else UNLABELLED
    _check_fractions(points[0::3] + points[1::3])
    return points


def _check_fractions(numbers: Sequence[float]) -> None:
    """Rows in pixels are seldom in YOLO's order, so dividing them by the image's size would give wrong boxes."""
    if min(numbers) < -MAX_OVERHANG or max(numbers) > 1 + MAX_OVERHANG:
        fault = f"{max(numbers, key=abs):g} is not a fraction of the image, so the row is not YOLO's"
        raise ValueError(f"{fault}: it is in pixels, and may have the class last; {AS_TABLE}, or {AS_COCO}")


def _wrong_count(numbers: Sequence[float]) -> ValueError:
    fault = f"it has {len(numbers)} numbers after the class, not 4 for a box or pairs for a polygon"
    if len(numbers) < BOX_NUMBERS:
        return ValueError(fault)
    return ValueError(f"{fault}; remove a score, track id or angle, or state keypoints with `kpt_shape` in data.yaml")


def columns_of(rows: Sequence[Sequence[float]]) -> Columns:
    """Infer what the numbers after the class are, from the rows that have more than a box and a score."""
    if not rows:
        return Columns.POLYGON
    rows = rows[:: 1 + len(rows) // MAX_SAMPLED]

    # Only polygons differ in length. A few other lengths are damaged rows, which are reported later.
    lengths = np.array([len(row) for row in rows])
    usual_length = int(np.bincount(lengths).argmax())
    if not _nearly_all(lengths == usual_length):
        return Columns.LIKELY_TRACK if _end_in_large_ids(rows) else Columns.POLYGON

    table = np.array([row for row in rows if len(row) == usual_length])
    if _has_visibilities(table):
        return Columns.KEYPOINTS
    if _end_in_large_ids(rows) or _is_box_score_and_id(table):
        return Columns.LIKELY_TRACK
    if usual_length == 8 and _are_rotated_boxes(table):  # they could pass for a box and two points
        return Columns.POLYGON
    if _is_box_and_points(table, 2) or _is_box_and_points(table, 3):
        return Columns.LIKELY_KEYPOINTS
    return Columns.POLYGON


def _has_visibilities(table: np.ndarray) -> bool:
    """Whether every third number after the box is 0, 1 or 2, and not by lying on the image's edge."""
    if (table.shape[1] - BOX_NUMBERS) % 3:
        return False
    visibilities = table[:, BOX_NUMBERS + 2 :: 3]
    if not _nearly_all(np.isin(visibilities, (0, 1, 2)).all(1)):
        return False
    return bool((visibilities == 2).any()) or (_start_with_boxes(table) and _points_lie_in_boxes(table, 3))


def _end_in_large_ids(rows: Sequence[Sequence[float]]) -> bool:
    """Whether all rows end in a whole number, and some in one that is no fraction of the image."""
    last = np.array([row[-1] for row in rows])
    return bool((last % 1 == 0).all() and (last >= 2).any())


def _is_box_score_and_id(table: np.ndarray) -> bool:
    if table.shape[1] != BOX_NUMBERS + 2:
        return False
    has_whole_column = (table[:, BOX_NUMBERS:] % 1 == 0).all(0).any()
    return bool(has_whole_column) and _start_with_boxes(table)


def _are_rotated_boxes(table: np.ndarray) -> bool:
    """Whether most outlines are parallelograms, as a rotated box is in fractions of unequal sides.

    Those that the image's edge has cut are not.
    """
    corners = table.reshape(-1, 4, 2)
    diagonals_miss = abs(corners[:, 0] + corners[:, 2] - corners[:, 1] - corners[:, 3]).max(1)
    sizes = np.ptp(corners, axis=1).max(1)
    return bool((diagonals_miss <= 0.02 * sizes).mean() > 0.5)


def _is_box_and_points(table: np.ndarray, numbers_per_point: int) -> bool:
    """Whether the rows make sense as a box with keypoints, and poor sense as polygons."""
    if (table.shape[1] - BOX_NUMBERS) % numbers_per_point:
        return False
    if not _start_with_boxes(table) or not _points_lie_in_boxes(table, numbers_per_point):
        return False
    if table.shape[1] % 2:
        return True

    polygons = table.reshape(len(table), -1, 2)
    misshapen = (_has_spike(polygons) | _crosses_itself(polygons)).sum()
    is_most = misshapen >= 0.5 * len(table)
    is_many = misshapen >= max(4, 0.15 * len(table))
    return bool(is_most or is_many)


def _start_with_boxes(table: np.ndarray) -> bool:
    """Whether the first four numbers, as centre and size, are boxes inside the image."""
    centres = table[:, :2]
    sizes = table[:, 2:BOX_NUMBERS]
    is_inside = abs(centres - 0.5) + sizes / 2 <= 0.55
    return _nearly_all((is_inside & (sizes > 0)).all(1))


def _points_lie_in_boxes(table: np.ndarray, numbers_per_point: int) -> bool:
    points = table[:, BOX_NUMBERS:].reshape(len(table), -1, numbers_per_point)[..., :2]
    is_labelled = (points > 0).any(2)
    centres = table[:, None, :2]
    sizes = table[:, None, 2:BOX_NUMBERS]
    is_near = (abs(points - centres) <= 0.75 * sizes).all(2)
    return _nearly_all(is_near | ~is_labelled)


def _has_spike(polygons: np.ndarray) -> np.ndarray:
    """Which polygons [N, P, 2] have their second corner far from all others, bool [N].

    A box's width and height would be that corner, and have nothing to do with where the object is.
    """
    others = np.delete(polygons, 1, axis=1)
    distance = np.linalg.norm(others - polygons[:, 1:2], axis=2).min(1)
    spread = np.linalg.norm(np.ptp(others, axis=1), axis=1)
    return distance > 2 * spread


def _crosses_itself(polygons: np.ndarray) -> np.ndarray:
    """Which polygons [N, P, 2] have two sides that cross, bool [N]."""
    crosses = []
    for polygon in polygons[:, :MAX_CORNERS]:
        # As complex numbers x + iy. The sign of `sides` says on which side of each edge a corner is.
        starts = polygon[:, 0] + 1j * polygon[:, 1]
        edges = np.roll(starts, -1) - starts
        sides = ((starts[None] - starts[:, None]) * edges.conj()[:, None]).imag
        straddles = sides * np.roll(sides, -1, axis=1) < -1e-15
        crosses.append((straddles & straddles.T).any())
    return np.array(crosses)


def _nearly_all(flags: np.ndarray | np.bool_) -> bool:
    return bool(flags.mean() >= NEARLY_ALL)
