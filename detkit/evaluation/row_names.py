"""Matches the rows of a results file with the images and classes that they name.

A row names its image and its class by id, by name, or by both. `detkit predict` does not know the
dataset: it numbers the images itself, and has the training file's category ids. So in its rows,
which have both `file_name` and `category`, only the names count. In other rows, name and id must agree,
if the labels state ids. conventions.py checks the rows without names.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from detkit.data.annotations import Annotations, ImageEntry
from detkit.data.formats.common import values
from detkit.data.images.naming import fold
from detkit.errors import DataError, abridge
from detkit.results import Place, copy_name
from detkit.structures.category import Id, match_names

log = logging.getLogger(__name__)

Row = dict[str, Any]
Tail = tuple[str, ...]  # the last parts of a path


@dataclass(frozen=True)
class _Subject:
    """Images or classes: how a row refers to one, and what the dataset calls its own."""

    plural: str
    name_key: str
    id_key: str
    names: Mapping[Id, str]
    find: Callable[[Iterable[str]], dict[str, list[Id]]]  # for each name, the ids that it may mean
    fix: str  # for a name that the dataset lacks
    merged: Mapping[Id, Id]  # for each id that was merged into another, that one
    states_ids: bool  # if not, a row's id says nothing beside its name


def is_from_predict(row: Row) -> bool:
    """Whether a row names both its image and its class, as those of `detkit predict` do."""
    return bool(row_name(row, "file_name") and row_name(row, "category"))


def with_dataset_ids(rows: Sequence[Row], truth: Annotations, renamed: Mapping[str, str], path: Path) -> dict[int, Row]:
    """The rows of the file `path` by their positions, with the ids that their names have in `truth`.

    Rows of `predict` for other images or classes are left out with a warning. Raises DataError if
    that leaves none, or if a name is ambiguous or contradicts its id. `renamed` is the config's
    `data.rename_classes`, which `truth` has been through.
    """
    listed = listed_images(truth)
    images = _Subject(
        plural="images",
        name_key="file_name",
        id_key="image_id",
        names={image.id: image.file_name for image in listed},
        find=lambda names: _find_images(names, listed),
        fix="give the labels of the images that were predicted on",
        merged={copy.id: image.id for image in truth.images for copy in image.copies},
        states_ids=truth.states_image_ids,
    )
    classes = _Subject(
        plural="classes",
        name_key="category",
        id_key="category_id",
        names=truth.categories | {id: truth.categories[into] for id, into in truth.merged_ids.items()},
        find=lambda names: _find_classes(names, truth.categories, renamed),
        fix="if the data has another name for a class, set data.rename_classes.DATA_NAME=MODEL_NAME",
        merged=truth.merged_ids,
        states_ids=truth.states_category_ids,
    )

    files = {file.stem: file for file in (PureWindowsPath(image.file_name) for image in listed)}
    by_position = {position: _with_frame_name(row, files) for position, row in enumerate(rows)}
    for subject in (images, classes):
        by_position = _with_ids(by_position, subject, truth, path)
    return by_position


def _with_frame_name(row: Row, files: Mapping[str, PureWindowsPath]) -> Row:
    """A frame or a page goes by the name that `predict --coco` gives it. `files` are the dataset's, by stem."""
    name, frame = row_name(row, "file_name"), row.get("frame")
    if not is_from_predict(row) or not isinstance(frame, int):
        return row
    copy = PurePosixPath(copy_name(Place(0, name, frame)))
    if copy.stem in files:  # a page need not be saved as a JPEG
        return row | {"file_name": str(copy.with_suffix(files[copy.stem].suffix))}
    is_labelled_whole = frame == 0 and PurePosixPath(name).stem in files  # a stack's labels are its first page's
    return row if is_labelled_whole else row | {"file_name": str(copy)}


def _with_ids(rows: dict[int, Row], subject: _Subject, truth: Annotations, path: Path) -> dict[int, Row]:
    names = {position: row_name(row, subject.name_key) for position, row in rows.items()}
    names = {position: name for position, name in names.items() if name}
    if 0 < len(names) < len(rows) and not subject.states_ids:
        what = f"only some detections have a {subject.name_key}, and {truth.path} has no {subject.id_key} of its own"
        raise DataError(what, path, f"give every row a {subject.name_key}")
    written_ids = {position: row_id(rows[position], subject.id_key) for position in names}
    if all(subject.names.get(written_ids[position]) == name for position, name in names.items()):
        return rows  # also where the dataset has a name twice, which only the ids tell apart

    meanings = subject.find(dict.fromkeys(names.values()))
    kept = dict(rows)
    unknown: Counter[str] = Counter()
    for position, name in names.items():
        where = f"{path}, row {position}"
        ids = meanings[name]
        if is_from_predict(rows[position]):
            if not ids:
                unknown[name] += 1
                del kept[position]
                continue
        elif subject.states_ids and written_ids[position] in subject.names and not _id_is_stem(rows[position], subject):
            _require_agreement(name, ids, written_ids[position], subject, truth, where)
            continue
        kept[position] = rows[position] | {subject.id_key: _only_meaning(name, ids, subject, truth, where)}

    if unknown:
        what = f"{unknown.total()} detections are of {subject.plural} that {truth.path} lacks ({abridge(unknown)})"
        if not kept:
            raise DataError(f"{what}; it has {abridge(subject.names.values())}", path, subject.fix)
        log.warning("%s, and are not scored; if they should be: %s", what, subject.fix)
    return kept


def _id_is_stem(row: Row, subject: _Subject) -> bool:
    """Ultralytics writes a file's stem as its id, whatever the labels' ids are."""
    stem = PureWindowsPath(row_name(row, subject.name_key)).stem
    return subject.id_key == "image_id" and stem.lstrip("0") == str(row["image_id"]).lstrip("0")


def _require_agreement(name: str, ids: list[Id], id: Any, subject: _Subject, truth: Annotations, where: str) -> None:
    if id not in ids and subject.merged.get(id) not in ids:
        what = (
            f"a detection's {subject.name_key} is {name!r}, but in {truth.path} "
            f"its {subject.id_key} {id!r} is {subject.names[id]!r}"
        )
        fix = f"remove whichever of {subject.name_key} and {subject.id_key} is wrong from the rows"
        raise DataError(what, where, fix)


def _only_meaning(name: str, ids: list[Id], subject: _Subject, truth: Annotations, where: str) -> Id:
    if not ids:
        raise DataError(f"{name!r} is not among the {subject.plural} of {truth.path}", where, subject.fix)
    if len({subject.merged.get(id, id) for id in ids}) > 1:
        namesakes = abridge(f"{subject.names[id]} (id {id})" for id in ids)
        what = f"{name!r} may be any of {len(ids)} {subject.plural} of {truth.path}: {namesakes}"
        fix = f"predict on a folder that holds them all, or write the dataset's {subject.id_key} in place of the name"
        raise DataError(what, where, fix)
    return ids[0]


def _find_classes(
    names: Iterable[str], categories: Mapping[Id, str], renamed: Mapping[str, str]
) -> dict[str, list[Id]]:
    ids_by_name: dict[str, list[Id]] = defaultdict(list)
    for id, name in categories.items():
        ids_by_name[name].append(id)
    known = list(ids_by_name)
    wanted = {name: name if name in ids_by_name else renamed.get(name, name) for name in names}
    matches = match_names(known, list(wanted.values()))
    return {name: ids_by_name[known[matches[at]]] if at in matches else [] for at, name in enumerate(wanted)}


def listed_images(truth: Annotations) -> list[ImageEntry]:
    """Every entry that a row may refer to, also those that were merged into another or left out."""
    return [*truth.images, *(copy for image in truth.images for copy in image.copies), *truth.left_out]


def _find_images(names: Iterable[str], images: Sequence[ImageEntry]) -> dict[str, list[Id]]:
    """The two sides' paths may start at different folders, so they are compared from their ends."""
    ids_by_name: dict[str, list[Id]] = defaultdict(list)
    ids_by_tail: dict[Tail, list[Id]] = defaultdict(list)
    for image in images:
        ids_by_name[image.file_name].append(image.id)
        spellings = [image.file_name, *image.other_names]
        if image.path:
            spellings.append(str(image.path))
        for tail in {tail for spelling in spellings for tail in _tails(spelling)}:
            ids_by_tail[tail].append(image.id)

    whole: dict[str, list[Id]] = {}
    partial: dict[str, list[Id]] = {}
    for name in names:
        any_suffix = f"{name.rpartition('.')[0]}.*"  # for labels that do not give their image's
        matches = [
            ids_by_tail.get(tail) or ids_by_tail.get(open_tail, [])
            for tail, open_tail in zip(_tails(name), _tails(any_suffix), strict=False)
        ]
        whole[name] = ids_by_name.get(name) or next(iter(matches), [])
        partial[name] = next(filter(None, matches), [])

    # Where val/1.jpg is found in full, train/2.jpg is not val/2.jpg, though both end in 2.jpg.
    meanings = whole if any(whole.values()) else partial
    _refuse_namesakes(meanings)
    return meanings


def _tails(path: str) -> list[Tail]:
    """All the ends of a path from any system, the longest first."""
    parts = [part for part in fold(path).replace("\\", "/").split("/") if part not in ("", ".")]
    return [tuple(parts[first:]) for first in range(len(parts))]


def _refuse_namesakes(meanings: Mapping[str, list[Id]]) -> None:
    """Two files' detections must not be scored on one image."""
    first_names: dict[Id, str] = {}
    for name, ids in meanings.items():
        if len(ids) == 1 and first_names.setdefault(ids[0], name) != name:
            what = f"the detections of {first_names[ids[0]]!r} and of {name!r} both fit the dataset's image {ids[0]!r}"
            raise DataError(what, fix="predict on just this split's images, or set data.images to their folder")


def row_name(row: Row, key: str) -> str:
    """Empty if the row has none."""
    name = row.get(key)
    return name if isinstance(name, str) else ""


def row_id(row: Row, key: str) -> Any:
    """None if the row has none."""
    try:
        return values.parse_id(row.get(key), key)
    except ValueError:
        return None
