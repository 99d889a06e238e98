"""Reads a COCO results file, checks it against the ground truth, and scores it."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from pycocotools import mask as coco_mask

from detkit.config.model import ModelConfig
from detkit.config.schema import Config
from detkit.data.annotations import Annotations, ImageEntry, Xywh
from detkit.data.checks.repeats import SAME_OBJECT_IOU
from detkit.data.formats.common import values
from detkit.data.grouping import group_by
from detkit.data.limits import MAX_OUTLINE
from detkit.errors import DataError, abridge
from detkit.evaluation.conventions import Reading, choose_reading, with_dataset_categories
from detkit.evaluation.evaluation import Evaluation
from detkit.evaluation.metrics import Kind
from detkit.evaluation.row_names import Row, is_from_predict, listed_images, row_id, row_name, with_dataset_ids
from detkit.evaluation.scoring import CocoResult, exceeds_cap
from detkit.structures.category import Id
from detkit.structures.masks import Mask, Polygons, Rle

log = logging.getLogger(__name__)

FORMAT_FIX = "give a JSON list of {image_id, category_id, score, and bbox or segmentation}"
HIGH_THRESHOLD_MARGIN = 0.1
SAMPLED_IMAGES = 100  # that show how the file is to be read
SAMPLED_BOXES = 10  # in each of them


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
    if not any(row_name(row, "category") for row in rows.values()):
        results = with_dataset_categories(results, truth, path)
    merged = truth.merged_ids
    results = [replace(one, category=merged[one.category]) if one.category in merged else one for one in results]
    results = _of_known_categories(results, truth, path)
    return Evaluation.of(truth, results, kinds, config.model)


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


def _beyond_the_cap(rows: Sequence[Row], truth: Annotations, model: ModelConfig) -> Iterator[int]:
    """The positions of `predict`'s rows that the model's own evaluation would not have: it caps each image."""
    cap = model.box_head.max_detections
    if model.input.tiles or exceeds_cap(truth, cap):
        return
    own = [position for position, row in enumerate(rows) if is_from_predict(row)]
    for positions in group_by(own, lambda at: (rows[at]["file_name"], row_id(rows[at], "frame"))).values():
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
    images = listed_images(truth)
    are_named = any(row_name(row, "file_name") for row in rows.values())
    # `predict` writes COCO's boxes, and a box that comes from a mask is in no other format either.
    has_boxes = all(row.get("bbox") and not is_from_predict(row) for row in rows.values())
    ids = {row_id(row, "image_id") for row in rows.values()}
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
    by_image = list(group_by(surest, lambda row: row_id(row, "image_id")).items())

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
