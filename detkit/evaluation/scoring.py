"""COCO's box, mask and keypoint AP, equal to pycocotools' but without its traps.

Images, categories and objects are renumbered from 1, because pycocotools counts a match with annotation 0 as a
miss, and fails on ids of mixed types. The matching itself is hotcoco's.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import hotcoco
import numpy as np
from pycocotools import mask as codec

from detkit.data.annotations import Annotations, ImageEntry, ObjectEntry, Xywh
from detkit.evaluation.metrics import COCO_CAP, Kind, Metrics
from detkit.structures.category import Id
from detkit.structures.keypoints import COCO_SIGMAS
from detkit.structures.masks import Polygons

Row = dict[str, Any]
KEYPOINT_CAP, USUAL_SIGMA = 20, 0.05


@dataclass(frozen=True, slots=True)
class Result:
    """One detection, by the scored file's own ids."""

    image: Id
    category: Id
    score: float
    box: Xywh
    mask: Row | None = None  # compressed RLE
    keypoints: Sequence[float] | None = None  # x, y and a confidence for each of the truth's keypoints


def score(
    truth: Annotations,
    results: Sequence[Result],
    kinds: Iterable[Kind],
    cap: int = COCO_CAP,
    sigmas: Mapping[str, float] | None = None,
) -> Metrics:
    """For each kind: COCO's figures from 0 to 100, None where undefined, and `per_class`.

    A `cap` above COCO's counts that many detections of each class in an image, and renames AR100 to match.
    """
    tolerances = [(COCO_SIGMAS | dict(sigmas or {})).get(name, USUAL_SIGMA) for name in truth.skeleton.names]
    return {kind: _score(truth, results, kind, max(cap, COCO_CAP), tolerances) for kind in kinds}


def _score(truth: Annotations, results: Sequence[Result], kind: Kind, cap: int, sigmas: list[float]) -> dict[str, Any]:
    # Equal scores rank by image id, so the new numbers keep the ids' order.
    images = sorted(truth.images, key=lambda image: (isinstance(image.id, str), image.id))
    image_number = {image.id: number for number, image in enumerate(images, 1)}
    category_number = {id: number for number, id in enumerate(truth.categories, 1)}

    def dataset(rows: Iterable[tuple[Id, Id, Row]]) -> hotcoco.COCO:
        annotations = [
            {"id": id, "image_id": image_number[image], "category_id": category_number[category], **row}
            for id, (image, category, row) in enumerate(rows, 1)
        ]
        return hotcoco.COCO(
            {
                "images": [_image_row(image, image_number[image.id]) for image in images],
                "categories": [{"id": number, "name": str(number)} for number in category_number.values()],
                "annotations": annotations,
            }
        )

    evaluation = hotcoco.COCOeval(
        dataset((image.id, entry.category, _truth_row(entry, image, kind)) for image, entry in truth.entries()),
        dataset((result.image, result.category, _result_row(result, kind)) for result in results),
        kind,
    )
    evaluation.params.max_dets = [1, 10, cap] if kind != "keypoints" else [cap if cap > COCO_CAP else KEYPOINT_CAP]
    if kind == "keypoints":
        evaluation.params.kpt_oks_sigmas = sigmas
    evaluation.evaluate()
    evaluation.accumulate()
    assert evaluation.eval is not None
    precision, recall = np.asarray(evaluation.eval["precision"]), np.asarray(evaluation.eval["recall"])
    summary = _keypoint_summary(precision, recall) if kind == "keypoints" else _summary(precision, recall, cap)
    return summary | {"per_class": _per_class(truth, results, precision)}


def _image_row(image: ImageEntry, number: int) -> Row:
    height, width = image.size or (0, 0)
    return {"id": number, "file_name": image.file_name, "height": height, "width": width}


def _truth_row(entry: ObjectEntry, image: ImageEntry, kind: Kind) -> Row:
    row: Row = {"bbox": list(entry.box), "area": entry.area, "iscrowd": int(entry.crowd)}
    if kind == "keypoints":
        row |= {"keypoints": entry.keypoints.ravel().tolist(), "num_keypoints": int((entry.keypoints[:, 2] > 0).sum())}
    if kind == "segm" and image.size:
        x, y, width, height = entry.box
        # An object without a mask can be neither hit nor missed, so its box becomes a region to ignore.
        mask = entry.mask or Polygons.of_box(x, y, x + width, y + height)
        row |= {"segmentation": mask.encode(image.size), "iscrowd": int(entry.crowd or entry.mask is None)}
    return row


def _result_row(result: Result, kind: Kind) -> Row:
    row = {"score": result.score, "bbox": list(result.box), "area": result.box[2] * result.box[3], "iscrowd": 0}
    if kind == "keypoints":
        row |= {"keypoints": list(result.keypoints or ())}
    if kind == "segm" and result.mask:
        row |= {"segmentation": result.mask, "area": float(codec.area(result.mask))}
    return row


def _summary(precision: np.ndarray, recall: np.ndarray, cap: int) -> dict[str, Any]:
    """From precision [IoUs, recalls, classes, sizes, caps] and recall [IoUs, classes, sizes, caps]."""
    sizes = {"s": 1, "m": 2, "l": 3}
    cells = {"AP": precision[..., 0, -1], "AP50": precision[0, ..., 0, -1], "AP75": precision[5, ..., 0, -1]}
    cells |= {f"AP{size}": precision[..., index, -1] for size, index in sizes.items()}
    cells |= {f"AR{most}": recall[..., 0, index] for index, most in enumerate((1, 10, cap))}
    cells |= {f"AR{size}": recall[..., index, -1] for size, index in sizes.items()}
    return {name: _percent(values) for name, values in cells.items()}


def _keypoint_summary(precision: np.ndarray, recall: np.ndarray) -> dict[str, Any]:
    """The same by OKS, for which COCO has one cap and no small objects."""
    cells: dict[str, np.ndarray] = {}
    for name, values in (("AP", precision[..., -1]), ("AR", recall[..., -1])):
        cells |= {name: values[..., 0], f"{name}50": values[0, ..., 0], f"{name}75": values[5, ..., 0]}
        cells |= {f"{name}m": values[..., 1], f"{name}l": values[..., 2]}
    return {name: _percent(values) for name, values in cells.items()}


def _per_class(truth: Annotations, results: Sequence[Result], precision: np.ndarray) -> dict[str, Row]:
    objects = Counter(truth.objects.category[~truth.objects.crowd].tolist())
    detections = Counter(result.category for result in results)
    uses = Counter(truth.categories.values())
    return {
        name if uses[name] == 1 else f"{name} (id {id})": {
            "AP": _percent(precision[:, :, index, 0, -1]),
            "AP50": _percent(precision[0, :, index, 0, -1]),
            "objects": objects[index],
            "detections": detections[id],
        }
        for index, (id, name) in enumerate(truth.categories.items())
    }


def _percent(values: np.ndarray) -> float | None:
    defined = values[values > -1]
    return 100 * float(defined.mean()) if defined.size else None
