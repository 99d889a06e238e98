"""Scores a COCO results file."""

import logging
from collections import Counter
from pathlib import Path

import numpy as np

from detkit.config.model import ModelConfig
from detkit.data.annotations import Annotations, ImageEntry, Xywh
from detkit.data.formats import values
from detkit.data.limits import MAX_OUTLINE
from detkit.errors import DataError, abridge
from detkit.evaluation.evaluation import Evaluation
from detkit.evaluation.metrics import Kind
from detkit.evaluation.scoring import Result
from detkit.structures.category import Id
from detkit.structures.masks import Mask, Polygons, Rle

log = logging.getLogger(__name__)
FORMAT = "give a JSON list of {image_id, category_id, score, and bbox or segmentation}"


def score_results_file(path: Path, truth: Annotations, model: ModelConfig) -> Evaluation:
    try:
        rows = values.read_json(path)
    except ValueError as error:
        raise DataError(f"the detections cannot be read: {error}", path, FORMAT) from None
    if not isinstance(rows, list):
        raise DataError("the detections are not a list", path, FORMAT)
    images = {image.id: image for image in truth.images}
    results = []
    for position, row in enumerate(rows):
        try:
            results.append(_parse(row, images, len(truth.skeleton.names)))
        except ValueError as error:
            fix = f"{FORMAT}, made for the images of {truth.path}"
            raise DataError(f"a detection cannot be scored: {error}", f"{path}, row {position}", fix) from None
    kinds = _kinds(rows, results, truth, path)
    return Evaluation.of(truth, _of_known_categories(results, truth, path), kinds, model)


def _parse(row: object, images: dict[Id, ImageEntry], keypoints: int) -> Result:
    if not isinstance(row, dict):
        raise ValueError("it is not a JSON object")
    if (image := images.get(values.parse_id(row.get("image_id"), "image_id"))) is None:
        raise ValueError(f"image {row['image_id']!r} is not in the dataset")
    mask = _parse_mask(row.get("segmentation"))
    if isinstance(mask, Rle):
        image.size = image.size or mask.size
        if mask.size != image.size:
            raise ValueError(f"its mask has size {list(mask.size)}, and image {image.id} {list(image.size)}")
    points = values.parse_keypoints(row["keypoints"]) if row.get("keypoints") else None
    if points and (len(points) % 3 or keypoints not in (0, len(points) // 3)):
        raise ValueError(f"its keypoints are {len(points)} numbers, not three for each of {keypoints}")
    outline = mask or (points and Polygons((np.reshape(points, (-1, 3))[:, :2],)))
    box = _box_of(outline) if outline and not row.get("bbox") else values.parse_box(row.get("bbox"))
    if min(box[2:]) < 0:
        raise ValueError(f"its box {list(box)} has a negative size")
    if mask and not image.size:
        raise ValueError(f"image {image.id} has no listed size to draw polygons at")
    category, confidence = values.parse_id(row.get("category_id"), "category_id"), row.get("score")
    encoded = mask.encode(image.size) if mask and image.size else None
    return Result(image.id, category, values.parse_number(confidence, "score"), box, encoded, points)


def _parse_mask(segmentation: object) -> Mask | None:
    written = values.parse_rle(segmentation) if isinstance(segmentation, dict) else values.parse_mask(segmentation)
    if isinstance(written, Rle):
        return written
    polygons = Polygons(tuple(np.reshape(part, (-1, 2)) for part in written if len(part) >= 6))
    if polygons.outline() > MAX_OUTLINE:
        raise ValueError("its outline is absurdly long")
    return polygons if polygons.parts else None


def _box_of(mask: Mask) -> Xywh:
    x0, y0, x1, y1 = mask.extent()
    return x0, y0, x1 - x0, y1 - y0


def _kinds(rows: list[dict[str, object]], results: list[Result], truth: Annotations, path: Path) -> list[Kind]:
    kinds: list[Kind] = ["bbox"] if not rows or any(row.get("bbox") for row in rows) else []
    masked = [result.mask is not None for result in results]
    if any(masked) and not all(masked):
        where = f"{path}, row {masked.index(False)}"
        raise DataError("only some detections have a mask", where, "give every row a segmentation, or none")
    if all(masked) and truth.has_masks():
        kinds.append("segm")
    elif any(masked):
        log.warning("%s has no masks, so only the boxes are scored", truth.path)
    if all(result.keypoints for result in results) and truth.has_keypoints():
        kinds.append("keypoints")
    elif any(result.keypoints for result in results):
        log.warning("keypoints are not scored: they must be in %s and in every row of %s", truth.path, path)
    return kinds or ["bbox"]


def _of_known_categories(results: list[Result], truth: Annotations, path: Path) -> list[Result]:
    known = [result for result in results if result.category in truth.categories]
    if unknown := Counter(result.category for result in results if result.category not in truth.categories):
        what = f"{unknown.total()} detections have category ids that {truth.path} lacks ({abridge(unknown)})"
        fix = f"write the dataset's own category ids ({abridge(truth.categories)}), not the model's labels"
        if not known:
            raise DataError(what, path, fix)
        log.warning("%s, and are not scored; if they should be, %s", what, fix)
    return known
