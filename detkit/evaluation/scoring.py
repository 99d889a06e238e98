"""COCO's box, mask and keypoint AP, equal to pycocotools' but without its traps.

pycocotools counts a match with annotation 0 as a miss, and fails on ids of mixed types. Its time and
memory grow with images x classes, and with detections x objects in a crowded image.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from detkit.data.annotations import Annotations, unlabelled_counts
from detkit.data.grouping import rows_by_value
from detkit.evaluation import matching
from detkit.evaluation.matching import NO_OBJECT, CocoResult
from detkit.evaluation.metrics import COCO_CAP, Kind, Metrics
from detkit.structures.keypoints import COCO_SIGMAS

IOUS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)  # at which COCO reads the precision
AREA_RANGES = {"": (0, 1e10), "s": (0, 32**2), "m": (32**2, 96**2), "l": (96**2, 1e10)}  # by the metrics' suffix
LOWER_CAPS = (1, 10)  # of AR1 and AR10
KEYPOINT_CAP = 20  # COCO's cap on detections, for keypoints
DEFAULT_SIGMA = 0.05  # OKS's, for a keypoint that neither COCO nor the config knows

# Positions along the axes of precision [IoUs, classes, areas] and recall [IoUs, classes, areas, caps].
IOU_50 = 0
IOU_75 = 5
ALL_AREAS = 0
HIGHEST_CAP = -1
UNDEFINED = -1.0


class Matches(NamedTuple):
    """D detections, in any order, and the N objects that count. Images and classes are positions."""

    scores: np.ndarray  # [D]; of equal ones, the first is the better
    images: np.ndarray  # [D]
    classes: np.ndarray  # [D]
    is_matched: np.ndarray  # bool [D, IoUs]
    is_ignored: np.ndarray  # bool [D, IoUs]
    object_images: np.ndarray  # [N]
    object_classes: np.ndarray  # [N]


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
    results = matching.ranked(results)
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


def precision_at_recalls(is_true: np.ndarray, is_counted: np.ndarray, objects: int) -> np.ndarray:
    """COCO's interpolated precision [T, RECALLS] of one class, from its ranked detections' flags, bool [T, D]."""
    found = is_true.cumsum(1)[is_true]
    by_found = np.zeros((len(is_true), objects + 1))
    by_found[np.nonzero(is_true)[0], found] = found / is_counted.cumsum(1)[is_true]

    # The best precision at this recall or a higher one, which is 0 for a recall that is not reached.
    envelope = np.maximum.accumulate(by_found[:, ::-1], axis=1)[:, ::-1]
    return envelope[:, np.searchsorted(np.arange(objects + 1) / objects, RECALLS)]


def _score_kind(
    truth: Annotations, results: list[CocoResult], kind: Kind, caps: list[int], sigmas: list[float]
) -> tuple[np.ndarray, np.ndarray, Matches]:
    """COCOeval's precision, as its mean over the recalls, and its recall and matches. The `results` are ranked."""
    by_masks = kind in ("segm", "rotated")
    truth = matching.maskless_as_crowds(truth) if by_masks else truth
    objects = truth.objects
    results, places = _best_in_each_image(results, caps[HIGHEST_CAP])
    classes = matching.class_positions(truth, results)

    is_excluded = objects.crowd | ((kind == "keypoints") & ~(objects.keypoints[..., 2] > 0).any(1))
    is_counted = _in_ranges(objects.area) & ~is_excluded  # [areas, N]
    pairs = matching.overlapping_pairs(truth, results, kind, IOUS[0], sigmas)
    pairs = pairs.where(classes[pairs.detections] == objects.category[pairs.objects])
    matches = matching.match(pairs, len(results), IOUS, objects.crowd, ~is_counted)  # [areas, IoUs, D]

    areas = [coco_mask.area(one.mask) if by_masks else one.box[2] * one.box[3] for one in results]
    may_be_false = _in_ranges(np.array(areas)) & matching.is_labelled_for(truth, results)
    is_matched = matches != NO_OBJECT
    is_true = np.stack([np.append(counted, False)[taken] for counted, taken in zip(is_counted, matches, strict=True)])
    is_ignored = np.where(is_matched, ~is_true, ~may_be_false[:, None])

    precision = np.full((len(IOUS), len(truth.categories), len(AREA_RANGES)), UNDEFINED)
    recall = np.full((*precision.shape, len(caps)), UNDEFINED)
    rows_by_class = rows_by_value(classes, len(truth.categories))
    for area, counted in enumerate(is_counted):
        for label, size in Counter(objects.category[counted].tolist()).items():
            rows = rows_by_class[label]
            hits = is_true[area][:, rows]
            precision[:, label, area] = precision_at_recalls(hits, ~is_ignored[area][:, rows], size).mean(1)
            recall[:, label, area] = (hits[..., None] & (places[rows, None] < caps)).sum(1) / size

    scores, images = np.array([one.score for one in results]), matching.image_positions(truth, results)
    flags = is_matched[ALL_AREAS].T, is_ignored[ALL_AREAS].T
    counted = objects[is_counted[ALL_AREAS]]
    return precision, recall, Matches(scores, images, classes, *flags, counted.image, counted.category)


def _best_in_each_image(results: list[CocoResult], cap: int) -> tuple[list[CocoResult], np.ndarray]:
    """The first `cap` detections of each class in each image, and each one's place among those, [D]."""
    counts: Counter[object] = Counter()
    kept, places = [], []
    for result in results:
        key = result.image, result.category
        if counts[key] < cap:
            kept.append(result)
            places.append(counts[key])
            counts[key] += 1
    return kept, np.array(places, np.int64)


def _in_ranges(areas: np.ndarray) -> np.ndarray:
    """Areas [N] -> bool [AREA_RANGES, N]."""
    return np.stack([(low <= areas) & (areas <= high) for low, high in AREA_RANGES.values()])


def _summary(precision: np.ndarray, recall: np.ndarray, kind: Kind, caps: list[int]) -> dict[str, Any]:
    """COCO's metrics. The recall of boxes and masks is given at each cap, and that of keypoints as AP is."""
    cells = {}
    for name, values in (("AP", precision), ("AR", recall[..., HIGHEST_CAP])):
        if name == "AR" and kind != "keypoints":
            for position, cap in enumerate(caps):
                cells[f"AR{cap}"] = recall[..., ALL_AREAS, position]
        else:
            cells[name] = values[..., ALL_AREAS]
            cells[f"{name}50"] = values[IOU_50, :, ALL_AREAS]
            cells[f"{name}75"] = values[IOU_75, :, ALL_AREAS]
        for area, suffix in enumerate(AREA_RANGES):
            if suffix and (kind, suffix) != ("keypoints", "s"):  # COCO's small persons have no keypoints
                cells[name + suffix] = values[..., area]
    return {name: _mean_percent(values) for name, values in cells.items()}


def _per_class(truth: Annotations, results: Sequence[CocoResult], precision: np.ndarray) -> dict[str, Any]:
    objects_by_position = Counter(truth.objects.category[~truth.objects.crowd].tolist())
    detections_by_id = Counter(result.category for result in results)
    uses_of_name = Counter(truth.categories.values())
    unlabelled_images = unlabelled_counts(truth.images, uses_of_name)

    rows = {}
    for position, (id, name) in enumerate(truth.categories.items()):
        unique_name = name if uses_of_name[name] == 1 else f"{name} (id {id})"
        class_precision = precision[:, position, ALL_AREAS]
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
