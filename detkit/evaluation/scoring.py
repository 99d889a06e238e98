"""COCO's box, mask and keypoint AP, equal to pycocotools' but without its traps.

The matching itself is hotcoco's. It gets new ids from 1, because pycocotools counts a match with
annotation 0 as a miss, and fails on ids of mixed types. And it gets a few classes at a time, and
no crowded image whole, so that the memory grows only with the objects and the detections.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import hotcoco
import numpy as np
from pycocotools import mask as coco_mask

from detkit.data.annotations import Annotations, ImageEntry, ObjectEntry, Xywh, unlabelled_counts
from detkit.evaluation.matching import IOU_COUNT, Cell, Matches, Row, read_matches, split_if_crowded
from detkit.evaluation.metrics import COCO_CAP, Kind, Metrics
from detkit.structures.category import Id
from detkit.structures.keypoints import COCO_SIGMAS
from detkit.structures.masks import Polygons

CLASSES_AT_A_TIME = 100  # hotcoco takes 0.4 MB for each
LOWER_CAPS = (1, 10)  # of AR1 and AR10
KEYPOINT_CAP = 20  # COCO's cap on detections, for keypoints
DEFAULT_SIGMA = 0.05  # OKS's, for a keypoint that neither COCO nor the config knows

# Positions along the axes of precision and recall, which are [IoUs, classes, areas, caps].
IOU_50 = 0
IOU_75 = 5
ALL_AREAS = 0
AREAS = {"bbox": "sml", "segm": "sml", "keypoints": "ml"}  # small, medium and large, which follow ALL_AREAS
HIGHEST_CAP = -1
UNDEFINED = -1.0
FAR = 1e6  # pixels; beyond any image


@dataclass(frozen=True, slots=True)
class CocoResult:
    """One detection as a row of a COCO results file, with the ground truth's own ids."""

    image: Id
    category: Id
    score: float
    box: Xywh
    mask: Row | None = None  # compressed RLE
    keypoints: Sequence[float] | None = None  # x, y, confidence, in the ground truth's order


class Scores(NamedTuple):
    """The metrics, and for each kind the matches that they come from."""

    metrics: Metrics
    matches: dict[str, Matches]


def score(
    truth: Annotations,
    results: Sequence[CocoResult],
    kinds: Iterable[Kind],
    cap: int = COCO_CAP,
    sigmas: Mapping[str, float] | None = None,
) -> Scores:
    """Score detections against the ground truth, as pycocotools' COCOeval does.

    Each of the `kinds` gets COCO's metrics, from 0 to 100 or None where undefined, and `per_class`.
    A `cap` above COCO's counts that many detections of each class in an image, and renames AR100
    to match. `sigmas` are OKS's, by keypoint name, and override COCO's.

    As in LVIS, a detection is never a false positive in an image that is not labelled for its class.
    """
    cap = max(cap, COCO_CAP)
    sigma_by_name = COCO_SIGMAS | dict(sigmas or {})
    oks_sigmas = [sigma_by_name.get(name, DEFAULT_SIGMA) for name in truth.skeleton.names]

    metrics: Metrics = {}
    matches: dict[str, Matches] = {}
    for kind in kinds:
        caps = [cap if cap > COCO_CAP else KEYPOINT_CAP] if kind == "keypoints" else [*LOWER_CAPS, cap]
        precision, recall, matches[kind] = _score_kind(truth, results, kind, caps, oks_sigmas)
        metrics[kind] = _summary(precision, recall, kind, caps)
        metrics[kind]["per_class"] = _per_class(truth, results, precision)
    return Scores(metrics, matches)


def exceeds_cap(truth: Annotations, cap: int) -> bool:
    """Whether an image has more objects than a model's `cap` on detections."""
    counts = np.bincount(truth.objects.image[~truth.objects.crowd])
    return bool(counts.max(initial=0) > cap)


def _score_kind(
    truth: Annotations, results: Sequence[CocoResult], kind: Kind, caps: list[int], sigmas: list[float]
) -> tuple[np.ndarray, np.ndarray, Matches]:
    """COCOeval's precision, as its mean over the recalls, and its recall and matches, for all classes."""
    shape = (IOU_COUNT, len(truth.categories), 1 + len(AREAS[kind]), len(caps))
    precision = np.full(shape, UNDEFINED)
    recall = np.full(shape, UNDEFINED)

    cells_by_label: dict[int, list[Cell]] = defaultdict(list)
    for cell in _cells(truth, results, kind, caps[HIGHEST_CAP]):
        cells_by_label[cell.label].append(cell)

    image_positions = {image.id: position for position, image in enumerate(truth.images)}
    matches = []
    scored_labels = np.unique(truth.objects.category).tolist()  # without objects, AP is undefined
    for first in range(0, len(scored_labels), CLASSES_AT_A_TIME):
        labels = scored_labels[first : first + CLASSES_AT_A_TIME]
        cells = [cell for label in labels for cell in cells_by_label[label]]
        parts = [part for cell in cells for part in split_if_crowded(cell, kind)]
        coco_eval = _coco_eval(parts, labels, kind, caps, sigmas)
        precision[:, labels], recall[:, labels] = _precision_and_recall(coco_eval)

        if len(parts) != len(cells):
            # AR1 and AR10 count the best detections of a whole image, not those of each part.
            few = [replace(cell, detections=cell.detections[: max(LOWER_CAPS)]) for cell in cells]
            _, recall_of_few = _precision_and_recall(_coco_eval(few, labels, kind, caps, sigmas))
            recall[:, labels, :, :HIGHEST_CAP] = recall_of_few[..., :HIGHEST_CAP]
        matches.append(read_matches(coco_eval, parts, image_positions))
        del coco_eval  # before the next one is built
    return precision, recall, Matches.join(matches)


def _cells(truth: Annotations, results: Sequence[CocoResult], kind: Kind, cap: int) -> Iterable[Cell]:
    """The objects, and the best `cap` detections, of each class in each image that has either."""
    images = {image.id: image for image in truth.images}
    labels = {id: label for label, id in enumerate(truth.categories)}
    cells: dict[tuple[Id, Id], Cell] = {}

    def cell_of(image: Id, category: Id) -> Cell:
        if (image, category) not in cells:
            cells[image, category] = Cell(images[image], labels[category])
        return cells[image, category]

    for image, entry in truth.entries():
        cell_of(image.id, entry.category).objects.append(_truth_row(entry, image, kind))

    # In COCO, equal scores rank by image id and then by their place in the file. A rank in place of
    # the score keeps that order, however the cells are numbered.
    ranked = sorted(results, key=lambda result: (-result.score, isinstance(result.image, str), result.image))
    for rank, result in enumerate(ranked):
        detections = cell_of(result.image, result.category).detections
        if len(detections) < cap:
            detections.append(_result_row(result, kind, score=1 - rank / len(ranked)))

    names = list(truth.categories.values())
    keypoint_count = len(truth.skeleton.names)
    return [
        cell if cell.image.is_labelled_for(names[cell.label]) else _without_false_positives(cell, kind, keypoint_count)
        for cell in cells.values()
    ]


def _without_false_positives(cell: Cell, kind: Kind, keypoint_count: int) -> Cell:
    """Cover the image with a crowd region, in which COCO ignores each detection that matches no object."""
    if not cell.objects:
        return replace(cell, detections=[])

    region: Row = {"bbox": [-FAR, -FAR, 2 * FAR, 2 * FAR], "area": 1.0, "iscrowd": 1}
    if kind == "keypoints":
        region |= {"keypoints": [0.0] * 3 * keypoint_count, "num_keypoints": 0}
    if kind == "segm" and cell.image.size:
        height, width = cell.image.size
        region["segmentation"] = Polygons.of_box(0, 0, width, height).encode(cell.image.size)

    # An empty box or mask overlaps nothing, not even that region.
    detections = [row for row in cell.detections if row["area"] > 0 or kind == "keypoints"]
    return replace(cell, objects=[*cell.objects, region], detections=detections)


def _coco_eval(
    cells: list[Cell], labels: list[int], kind: Kind, caps: list[int], sigmas: list[float]
) -> hotcoco.COCOeval:
    """A COCOeval to which each cell is an image."""
    coco_truth = _as_coco(cells, labels, [cell.objects for cell in cells])
    coco_results = _as_coco(cells, labels, [cell.detections for cell in cells])
    coco_eval = hotcoco.COCOeval(coco_truth, coco_results, kind)
    coco_eval.params.max_dets = caps
    if kind == "keypoints":
        coco_eval.params.kpt_oks_sigmas = sigmas
    return coco_eval


def _precision_and_recall(coco_eval: hotcoco.COCOeval) -> tuple[np.ndarray, np.ndarray]:
    coco_eval.evaluate()
    coco_eval.accumulate()
    tables = coco_eval.eval
    assert tables is not None
    return np.asarray(tables["precision"]).mean(axis=1), np.array(tables["recall"])


def _as_coco(cells: list[Cell], labels: list[int], rows_by_cell: list[list[Row]]) -> hotcoco.COCO:
    """A dataset with an image for each cell, and its rows as the annotations. Ids count from 1."""
    images = []
    annotations: list[Row] = []
    for number, (cell, rows) in enumerate(zip(cells, rows_by_cell, strict=True), 1):
        height, width = cell.image.size or (0, 0)
        # Not the image's name, which hotcoco refuses if it is not UTF-8.
        images.append({"id": number, "file_name": str(number), "height": height, "width": width})
        for row in rows:
            ids = {"id": len(annotations) + 1, "image_id": number, "category_id": cell.label + 1}
            annotations.append(row | ids)

    categories = [{"id": label + 1, "name": str(label)} for label in labels]
    return hotcoco.COCO({"images": images, "categories": categories, "annotations": annotations})


def _truth_row(entry: ObjectEntry, image: ImageEntry, kind: Kind) -> Row:
    row: Row = {
        "bbox": list(entry.box),
        "area": entry.area,
        "iscrowd": int(entry.crowd),
    }
    if kind == "keypoints":
        is_labelled = entry.keypoints[:, 2] > 0
        row["keypoints"] = entry.keypoints.ravel().tolist()
        row["num_keypoints"] = int(is_labelled.sum())
    if kind == "segm" and image.size:
        row["segmentation"] = truth_mask(entry, image)
        if entry.mask is None:  # it can be neither found nor missed, so its box is a region to ignore
            row["iscrowd"] = 1
    return row


def truth_mask(entry: ObjectEntry, image: ImageEntry) -> Row:
    """An object's mask, or else its box, as compressed RLE. An image of unknown size has no pixels."""
    x, y, width, height = entry.box
    mask = entry.mask or Polygons.of_box(x, y, x + width, y + height)
    return mask.encode(image.size) if image.size else {"size": [0, 0], "counts": "0"}


def _result_row(result: CocoResult, kind: Kind, score: float) -> Row:
    _, _, width, height = result.box
    row: Row = {
        "score": score,
        "bbox": list(result.box),
        "area": width * height,
        "iscrowd": 0,
    }
    if kind == "keypoints":
        row["keypoints"] = list(result.keypoints or ())
    if kind == "segm" and result.mask:
        row["segmentation"] = result.mask
        row["area"] = float(coco_mask.area(result.mask))
    return row


def _summary(precision: np.ndarray, recall: np.ndarray, kind: Kind, caps: list[int]) -> dict[str, Any]:
    """COCO's metrics. The recall of boxes and masks is given at each cap, and that of keypoints as AP is."""
    cells = {}
    for name, values in (("AP", precision), ("AR", recall)):
        if name == "AR" and kind != "keypoints":
            for position, cap in enumerate(caps):
                cells[f"AR{cap}"] = values[..., ALL_AREAS, position]
        else:
            cells[name] = values[..., ALL_AREAS, HIGHEST_CAP]
            cells[f"{name}50"] = values[IOU_50, ..., ALL_AREAS, HIGHEST_CAP]
            cells[f"{name}75"] = values[IOU_75, ..., ALL_AREAS, HIGHEST_CAP]
        for area, suffix in enumerate(AREAS[kind], 1):
            cells[f"{name}{suffix}"] = values[..., area, HIGHEST_CAP]
    return {name: _mean_percent(values) for name, values in cells.items()}


def _per_class(truth: Annotations, results: Sequence[CocoResult], precision: np.ndarray) -> dict[str, Row]:
    objects_by_position = Counter(truth.objects.category[~truth.objects.crowd].tolist())
    detections_by_id = Counter(result.category for result in results)
    uses_of_name = Counter(truth.categories.values())
    unlabelled_images = unlabelled_counts(truth.images, uses_of_name)

    rows = {}
    for position, (id, name) in enumerate(truth.categories.items()):
        unique_name = name if uses_of_name[name] == 1 else f"{name} (id {id})"
        class_precision = precision[:, position, ALL_AREAS, HIGHEST_CAP]
        rows[unique_name] = {
            "AP": _mean_percent(class_precision),
            "AP50": _mean_percent(class_precision[[IOU_50]]),
            "objects": objects_by_position[position],
            "detections": detections_by_id[id],
        }
        if unlabelled_images[name]:
            rows[unique_name]["unlabelled_images"] = unlabelled_images[name]
    return rows


def _mean_percent(values: np.ndarray) -> float | None:
    defined = values[values > UNDEFINED]
    return 100 * float(defined.mean()) if defined.size else None
