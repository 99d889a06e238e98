"""Reads a COCO results file, checks it against the ground truth, and scores it."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from pycocotools import mask as coco_mask

from detkit.config.model import ModelConfig
from detkit.config.schema import Config
from detkit.data.annotations import Annotations, ImageEntry, Xywh
from detkit.data.checks.repeats import SAME_OBJECT_IOU
from detkit.data.formats.common import outlines, values
from detkit.data.grouping import group_by
from detkit.data.limits import MAX_OUTLINE
from detkit.errors import DataError, abridge
from detkit.evaluation.conventions import ConventionCheck, images_by_stem
from detkit.evaluation.evaluation import Evaluation
from detkit.evaluation.matching import CocoResult
from detkit.evaluation.metrics import Kind
from detkit.evaluation.row_names import Row, is_from_predict, listed_images, row_id, row_name, with_dataset_ids
from detkit.evaluation.scoring import exceeds_cap
from detkit.structures.category import Id
from detkit.structures.masks import Mask, Polygons, Rle

log = logging.getLogger(__name__)

FORMAT_FIX = "give a JSON list of {image_id, category_id, score, and bbox or segmentation}"
HIGH_THRESHOLD_MARGIN = 0.1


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

    listed = listed_images(truth)
    by_id, by_stem = {image.id: image for image in listed}, images_by_stem(listed)
    ids = {row_id(row, "image_id") for row in rows.values()}
    has_names = {key: any(row_name(row, key) for row in rows.values()) for key in ("file_name", "category")}
    # No other program knows the ids that detkit makes up for labels without any.
    may_be_ids = truth.states_image_ids and (ids <= by_id.keys() or not ids <= by_stem.keys())
    images, other = (by_id, by_stem) if has_names["file_name"] or may_be_ids else (by_stem, by_id)

    results = _parse_rows(rows, images, truth, config.data.results_box_format, path)
    kinds = _kinds_to_score(rows, results, truth, path)
    _warn_of_a_high_threshold(rows, results, config.model.box_head.score_threshold)
    results = _merged_as_truth(results, truth)

    if results and not all(map(is_from_predict, rows.values())):
        check = ConventionCheck(results, truth, path)
        if config.data.results_box_format is None and all(row.get("bbox") for row in rows.values()):
            check.check_boxes()
        if not has_names["file_name"]:
            may_be_positions = len(listed) > 1 and ids <= set(range(len(listed) + 1))
            check.check_images(images, other, is_guess=images is by_stem and may_be_positions)
        if not has_names["category"]:
            check.check_classes()
        check.warn_if_nothing_fits()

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


def _parse_rows(
    rows: dict[int, Row], images: Mapping[Id, ImageEntry], truth: Annotations, box_format: str | None, path: Path
) -> list[CocoResult]:
    results = []
    for position, row in rows.items():
        try:
            results.append(_parse_row(row, images, box_format, len(truth.skeleton.names)))
        except ValueError as error:
            fix = f"{FORMAT_FIX}, made for the images of {truth.path}"
            if not truth.states_image_ids:
                fix += "; those have no ids, so give each row its image's file_name, or its stem as image_id"
            raise DataError(f"a detection cannot be scored: {error}", f"{path}, row {position}", fix) from None
    return results


def _parse_row(row: Row, images: Mapping[Id, ImageEntry], box_format: str | None, keypoint_count: int) -> CocoResult:
    """Raises ValueError with the reason if the row is faulty."""
    image = images.get(values.parse_id(row.get("image_id"), "image_id"))
    if image is None:
        raise ValueError(f"image {row['image_id']!r} is not in the dataset")

    mask = _parse_mask(row.get("segmentation"))
    if isinstance(mask, Rle):
        image.size = image.size or mask.size  # the dataset may not list it
        if mask.size != image.size:
            raise ValueError(f"its mask has size {list(mask.size)}, but image {image.id} has {list(image.size)}")

    keypoints = _parse_keypoints(row.get("keypoints"), keypoint_count)
    box = _parse_box(row.get("bbox"), box_format, mask, keypoints)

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


def _parse_box(written: object, format: str | None, mask: Mask | None, keypoints: Sequence[float] | None) -> Xywh:
    """A row without a box gets the one around its mask, or else around its keypoints."""
    if not written and mask:
        box = _box_around(mask)
    elif not written and keypoints:
        points = np.reshape(keypoints, (-1, 3))[:, :2]
        box = _box_around(Polygons((points,)))
    else:
        box = outlines.to_xywh(values.parse_box(written), format)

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
