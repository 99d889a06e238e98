"""Reads a COCO results file, checks it against the ground truth, and scores it.

A row names its image and its class by id, by name, or by both. `detkit predict` does not know the
dataset: it numbers the images itself, and has the training file's category ids. So in its rows,
which have both `file_name` and `category`, only the names count. In other rows, name and id must agree,
if the labels state ids. conventions.py works out what rows without names mean.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from detkit.config.model import ModelConfig
from detkit.config.schema import Config
from detkit.data.annotations import Annotations, ImageEntry, Xywh
from detkit.data.checks.repeats import SAME_OBJECT_IOU
from detkit.data.formats.common import values
from detkit.data.grouping import group_by
from detkit.data.images.naming import fold
from detkit.data.limits import MAX_OUTLINE
from detkit.errors import DataError, abridge
from detkit.evaluation.conventions import Reading, choose_reading, with_dataset_categories
from detkit.evaluation.evaluation import Evaluation
from detkit.evaluation.metrics import Kind
from detkit.evaluation.scoring import CocoResult, exceeds_cap
from detkit.results import Place, copy_name
from detkit.structures.category import Id, match_names
from detkit.structures.masks import Mask, Polygons, Rle

log = logging.getLogger(__name__)

Row = dict[str, Any]
Tail = tuple[str, ...]  # the last parts of a path

FORMAT_FIX = "give a JSON list of {image_id, category_id, score, and bbox or segmentation}"
HIGH_THRESHOLD_MARGIN = 0.1
SAMPLED_IMAGES = 100  # that show how the file is to be read
SAMPLED_BOXES = 10  # in each of them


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
    return bool(_name(row, "file_name") and _name(row, "category"))


def with_dataset_ids(rows: Sequence[Row], truth: Annotations, renamed: Mapping[str, str], path: Path) -> dict[int, Row]:
    """The rows of the file `path` by their positions, with the ids that their names have in `truth`.

    Rows of `predict` for other images or classes are left out with a warning. Raises DataError if
    that leaves none, or if a name is ambiguous or contradicts its id. `renamed` is the config's
    `data.rename_classes`, which `truth` has been through.
    """
    listed = _listed_images(truth)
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
    name, frame = _name(row, "file_name"), row.get("frame")
    if not is_from_predict(row) or not isinstance(frame, int):
        return row
    copy = PurePosixPath(copy_name(Place(0, name, frame)))
    if copy.stem in files:  # a page need not be saved as a JPEG
        return row | {"file_name": str(copy.with_suffix(files[copy.stem].suffix))}
    is_labelled_whole = frame == 0 and PurePosixPath(name).stem in files  # a stack's labels are its first page's
    return row if is_labelled_whole else row | {"file_name": str(copy)}


def _with_ids(rows: dict[int, Row], subject: _Subject, truth: Annotations, path: Path) -> dict[int, Row]:
    names = {position: _name(row, subject.name_key) for position, row in rows.items()}
    names = {position: name for position, name in names.items() if name}
    if 0 < len(names) < len(rows) and not subject.states_ids:
        what = f"only some detections have a {subject.name_key}, and {truth.path} has no {subject.id_key} of its own"
        raise DataError(what, path, f"give every row a {subject.name_key}")
    written_ids = {position: _id(rows[position], subject.id_key) for position in names}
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
    stem = PureWindowsPath(_name(row, subject.name_key)).stem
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


def _listed_images(truth: Annotations) -> list[ImageEntry]:
    """Every entry that a row may refer to, also those that were merged into another or left out."""
    return [*truth.images, *(copy for image in truth.images for copy in image.copies), *truth.left_out]


def _merged_as_truth(results: list[CocoResult], truth: Annotations) -> list[CocoResult]:
    """Follow the labels' merged images. What was detected in two entries of one image counts once."""
    by_image = group_by(results, lambda result: result.image)
    kept = []
    for image in truth.images:
        found = by_image.get(image.id, [])
        for copy in image.copies:
            earlier = group_by(found, lambda result: result.category)
            for result in by_image.get(copy.id, []):
                boxes = [other.box for other in earlier.get(result.category, [])]
                if not boxes or coco_mask.iou(np.array(boxes), np.array([result.box]), [0]).max() < SAME_OBJECT_IOU:
                    found.append(replace(result, image=image.id))
        kept += found
    return kept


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


def _name(row: Row, key: str) -> str:
    """Empty if the row has none."""
    name = row.get(key)
    return name if isinstance(name, str) else ""


def _id(row: Row, key: str) -> Any:
    """None if the row has none."""
    try:
        return values.parse_id(row.get(key), key)
    except ValueError:
        return None


def score_results_file(path: Path, truth: Annotations, config: Config) -> Evaluation:
    """Score the detections in a COCO results file. A faulty row is a DataError that names it.

    Boxes, masks and keypoints are each scored if both the file and the ground truth have them.
    """
    written = _read_rows(path)
    if written and all(map(is_from_predict, written)):
        # As when the model itself is scored, categories that share a name are one class.
        truth = truth.with_categories(truth.first_ids())

    rows = with_dataset_ids(written, truth, config.data.rename_classes, path)
    for position in _beyond_the_cap(written, truth, config.model):
        rows.pop(position, None)
    results = _parse_rows(rows, truth, path)
    kinds = _kinds_to_score(rows, results, truth, path)
    _warn_of_a_high_threshold(rows, results, config.model.box_head.score_threshold)

    results = _merged_as_truth(results, truth)
    if not any(_name(row, "category") for row in rows.values()):
        results = with_dataset_categories(results, truth, path)
    merged = truth.merged_ids
    results = [replace(one, category=merged[one.category]) if one.category in merged else one for one in results]
    results = _of_known_categories(results, truth, path)
    return Evaluation.of(truth, results, kinds, config.model)


def _beyond_the_cap(rows: Sequence[Row], truth: Annotations, model: ModelConfig) -> Iterator[int]:
    """The positions of `predict`'s rows that the model's own evaluation would not have: it caps each image."""
    cap = model.box_head.max_detections
    if model.input.tiles or exceeds_cap(truth, cap):
        return
    own = [position for position, row in enumerate(rows) if is_from_predict(row)]
    for positions in group_by(own, lambda at: (rows[at]["file_name"], _id(rows[at], "frame"))).values():
        with suppress(ValueError):  # a faulty row is named later
            yield from sorted(positions, key=lambda at: -values.parse_number(rows[at].get("score"), "score"))[cap:]


def _read_rows(path: Path) -> list[Row]:
    try:
        rows = values.read_json(path)
    except ValueError as error:
        raise DataError(f"the detections cannot be read: {error}", path, FORMAT_FIX) from None
    if not isinstance(rows, list):
        raise DataError("the detections are not a list", path, FORMAT_FIX)
    for position, row in enumerate(rows):
        if not isinstance(row, dict):
            raise DataError("a detection is not a JSON object", f"{path}, row {position}", FORMAT_FIX)
    return rows


def _parse_rows(rows: dict[int, Row], truth: Annotations, path: Path) -> list[CocoResult]:
    images = _listed_images(truth)
    are_named = any(_name(row, "file_name") for row in rows.values())
    # `predict` writes COCO's boxes, and a box that comes from a mask is in no other format either.
    has_boxes = all(row.get("bbox") and not is_from_predict(row) for row in rows.values())
    ids = {_id(row, "image_id") for row in rows.values()}
    sample = _surest_boxes(rows.values(), len(truth.objects))
    reading = choose_reading(ids, sample, replace(truth, images=images), are_named, has_boxes)

    results = []
    for position, row in rows.items():
        try:
            results.append(_parse_row(row, images, reading, len(truth.skeleton.names)))
        except ValueError as error:
            what = f"a detection cannot be scored: {error}"
            fix = f"{FORMAT_FIX}, made for the images of {truth.path}"
            if not truth.states_image_ids:
                fix += "; those have no ids, so name each row's image in file_name"
            raise DataError(what, f"{path}, row {position}", fix) from None
    return results


def _surest_boxes(rows: Iterable[Row], count: int) -> dict[Id, np.ndarray]:
    """A sample of the `count` highest-scoring boxes as they are written, [N, 4] by image id, without faulty rows."""
    scored = []
    for row in rows:
        with suppress(ValueError):
            scored.append((values.parse_number(row.get("score"), "score"), row))
    surest = [row for _, row in sorted(scored, key=lambda pair: -pair[0])[:count]]
    by_image = list(group_by(surest, lambda row: _id(row, "image_id")).items())

    sample = {}
    for id, own in by_image[:: 1 + len(by_image) // SAMPLED_IMAGES]:
        with suppress(ValueError):
            shapes = [
                (row.get("bbox"), _parse_mask(row.get("segmentation")), _parse_keypoints(row.get("keypoints"), 0))
                for row in own[:SAMPLED_BOXES]
            ]
            sample[id] = np.array([_parse_box(*shape) for shape in shapes], np.float64)
    return sample


def _parse_row(row: Row, images: Sequence[ImageEntry], reading: Reading, keypoint_count: int) -> CocoResult:
    """Raises ValueError with the reason if the row is faulty."""
    position = reading.images.get(values.parse_id(row.get("image_id"), "image_id"))
    if position is None:
        raise ValueError(f"image {row['image_id']!r} is not in the dataset")
    image = images[position]

    mask = _parse_mask(row.get("segmentation"))
    if isinstance(mask, Rle):
        image.size = image.size or mask.size  # the dataset may not list it
        if mask.size != image.size:
            raise ValueError(f"its mask has size {list(mask.size)}, but image {image.id} has {list(image.size)}")

    keypoints = _parse_keypoints(row.get("keypoints"), keypoint_count)
    box = _parse_box(row.get("bbox"), mask, keypoints)
    if reading.in_fractions and (keypoints or isinstance(mask, Polygons)):
        raise ValueError("its box is in fractions of the image; write it, and its other shapes, in pixels")
    if not reading.has_coco_boxes:
        x, y, width, height = reading.boxes(np.array([box]), image)[0].tolist()
        box = x, y, max(width, 0), max(height, 0)

    encoded_mask = None
    if mask:
        if not image.size:
            raise ValueError(f"image {image.id} has no listed size, which its polygons need")
        encoded_mask = mask.encode(image.size)

    category = values.parse_id(row.get("category_id"), "category_id")
    score = values.parse_number(row.get("score"), "score")
    return CocoResult(image.id, category, score, box, encoded_mask, keypoints)


def _parse_mask(segmentation: object) -> Mask | None:
    if isinstance(segmentation, dict):
        return values.parse_rle(segmentation)
    parsed = values.parse_mask(segmentation)
    if isinstance(parsed, Rle):
        return parsed

    parts = [np.reshape(part, (-1, 2)) for part in parsed if len(part) >= 6]  # at least 3 points
    polygons = Polygons(tuple(parts))
    if polygons.outline() > MAX_OUTLINE:
        raise ValueError("its outline is absurdly long")
    return polygons if parts else None


def _parse_keypoints(written: object, expected_count: int) -> Sequence[float] | None:
    """Any number of keypoints will do if the ground truth has none."""
    if not written:
        return None

    numbers = values.parse_keypoints(written)
    count, remainder = divmod(len(numbers), 3)
    if numbers and (remainder or expected_count not in (0, count)):
        raise ValueError(f"its keypoints are {len(numbers)} numbers, not three for each of {expected_count}")
    return numbers


def _parse_box(written: object, mask: Mask | None, keypoints: Sequence[float] | None) -> Xywh:
    """A row without a box gets the one around its mask, or else around its keypoints."""
    if not written and mask:
        box = _box_around(mask)
    elif not written and keypoints:
        points = np.reshape(keypoints, (-1, 3))[:, :2]
        box = _box_around(Polygons((points,)))
    else:
        box = values.parse_box(written)

    if min(box[2:]) < 0:
        raise ValueError(f"its box {list(box)} has a negative size")
    return box


def _box_around(mask: Mask) -> Xywh:
    x0, y0, x1, y1 = mask.extent()
    return x0, y0, x1 - x0, y1 - y0


def _kinds_to_score(rows: dict[int, Row], results: list[CocoResult], truth: Annotations, path: Path) -> list[Kind]:
    """A file without rows scores 0 in every kind that the ground truth has."""
    kinds: list[Kind] = []
    if not rows or any(row.get("bbox") for row in rows.values()):
        kinds.append("bbox")

    has_mask = [result.mask is not None for result in results]
    if any(has_mask) and not all(has_mask):
        where = f"{path}, row {list(rows)[has_mask.index(False)]}"
        fix = "give every row a segmentation, or none"
        raise DataError("only some detections have a mask", where, fix)
    if all(has_mask) and truth.has_masks():
        kinds.append("segm")
    elif any(has_mask):
        log.warning("%s has no masks, so only the boxes are scored", truth.path)

    has_keypoints = [bool(result.keypoints) for result in results]
    if all(has_keypoints) and truth.has_keypoints():
        kinds.append("keypoints")
    elif any(has_keypoints):
        log.warning("keypoints are not scored: they must be in %s and in every row of %s", truth.path, path)

    return kinds or ["bbox"]


def _warn_of_a_high_threshold(rows: dict[int, Row], results: list[CocoResult], usual: float) -> None:
    """`predict` keeps only the sure detections by default, and AP also needs the others."""
    lowest = min((result.score for result in results), default=0)
    if lowest > usual + HIGH_THRESHOLD_MARGIN and all(map(is_from_predict, rows.values())):
        log.warning(
            "no detection scores under %.2f; if predict left those out, this AP is too low: give it --threshold %g",
            lowest,
            usual,
        )


def _of_known_categories(results: list[CocoResult], truth: Annotations, path: Path) -> list[CocoResult]:
    """Drop the other results with a warning, or raise DataError if that leaves none."""
    known = [result for result in results if result.category in truth.categories]
    category_ids = (result.category for result in results)
    unknown = Counter(id for id in category_ids if id not in truth.categories)
    if not unknown:
        return known

    what = f"{unknown.total()} detections have category ids that {truth.path} lacks ({abridge(unknown)})"
    fix = f"write the dataset's own category ids ({abridge(truth.categories)}), not the model's labels"
    if not known:
        raise DataError(what, path, fix)
    log.warning("%s, and are not scored; if they should be, %s", what, fix)
    return known
