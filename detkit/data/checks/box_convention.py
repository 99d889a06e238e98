"""Detects that the boxes of a COCO file or a table are not [x, y, width, height] in pixels.

Such boxes train without any error, and the model learns to draw them in the wrong place.
"""

from collections.abc import Sequence

import numpy as np

from detkit.config.data import DataConfig
from detkit.data.annotations import Annotations
from detkit.data.checks.objects import describe_box
from detkit.data.findings import Findings
from detkit.data.formats.common.builder import as_xywh

OTHER_FORMATS = {
    "xyxy": "[x0, y0, x1, y1]",
    "cxcywh": "[centre x, centre y, width, height]",
    "yxyx": "[y0, x0, y1, x1]",
}
MIN_MASK_IOU = 0.7  # between a box and its mask's bounds
# Real exports overhang by several pixels, so COCO's format gets more slack than the others.
XYWH_SLACK = 0.05
OTHER_SLACK = 0.01
MAX_MISFITS = 0.02  # the share of the boxes that may miss in the right format
# How unlikely it must be that xywh boxes all pass for corners, before they are taken for corners.
UNLIKELY = 0.1  # if one of them leaves its image as xywh
VERY_UNLIKELY = 0.001  # if none does


def check_box_convention(
    annotations: Annotations, others: Sequence[Annotations], config: DataConfig, findings: Findings
) -> bool:
    """Whether one file's boxes can be read as they are. What the config says about them is not checked.

    `others` are the dataset's other label files, which show what its boxes are usually like.
    """
    if config.coordinates is None:
        # A box inside the first pixel is probably in fractions of the image. The model would learn specks.
        boxes = annotations.objects.boxes
        sides = boxes[:, 2:]
        is_fractional = (abs(boxes) <= 1.001).all(1) & (sides > 0).all(1) & (sides < 1).any(1)
        findings.add_objects("normalised_boxes", annotations, is_fractional, describe_box(annotations))
        if is_fractional.any():
            return False
    return config.box_format is not None or _check_xywh(annotations, others, findings)


def _check_xywh(annotations: Annotations, others: Sequence[Annotations], findings: Findings) -> bool:
    """Whether the boxes may be xywh. Fitting another format is not enough: many true xywh boxes do too."""
    objects = annotations.objects
    misfits = _misfits(objects.boxes, annotations.limits(), objects.extent, XYWH_SLACK)
    misfit_count = misfits.sum()
    often_miss = misfit_count >= min(3, len(objects)) and misfit_count > 0.1 * len(objects)

    if often_miss:
        sign = f"{misfit_count} of {len(objects)} boxes miss their image or mask"
        format = next((name for name in OTHER_FORMATS if _nearly_all_fit(annotations, name)), None)
    else:
        sign = _sign_of_corners(annotations, others, some_miss=misfit_count > 0)
        format = "xyxy" if sign else None
    if format is None:
        return True

    row = int(misfits.argmax())
    example = (
        f"{annotations.place(row)}: {objects.boxes[row].tolist()}; "
        f"{sign}, but nearly all fit as {OTHER_FORMATS[format]}: data.box_format={format}"
    )
    if any(len(other.objects) and not _nearly_all_fit(other, format) for other in others):
        example += "; the other files differ, so `detkit convert` this one alone, with that setting"
    findings.add("box_convention", example)
    findings.add_spot("box_convention", annotations, row)
    return False


def _sign_of_corners(annotations: Annotations, others: Sequence[Annotations], some_miss: bool) -> str:
    """Why these boxes are corners, although most also fit their images as xywh. Empty if they are not."""
    objects = annotations.objects
    if not len(objects) or objects.has_mask.all() or not _nearly_all_fit(annotations, "xyxy"):
        return ""
    if _areas_are_of_corners(annotations):
        return "the listed areas are not width times height"

    # Boxes of large objects pass for corners too, so only the other files show how unusual that is.
    others = [other for other in others if len(other.objects) and not _nearly_all_fit(other, "xyxy")]
    if not others:
        return ""
    chance = _chance_that_all_pass(len(objects), others)
    if some_miss and chance < UNLIKELY:
        return f"some boxes leave their image, and they are unlike those of {others[0].path}"
    if chance < VERY_UNLIKELY and _corners_have_usual_size(annotations, others):
        return f"the boxes are larger than those of {others[0].path}"
    return ""


def _areas_are_of_corners(annotations: Annotations) -> bool:
    """Whether the areas in the file match its boxes only when those are read as corners."""
    objects = annotations.objects
    as_written = objects.boxes[:, 2:].prod(1)
    as_corners = as_xywh(objects.boxes, "xyxy")[:, 2:].prod(1)

    is_of_corners = np.isclose(objects.area, as_corners, rtol=0.002)
    is_decisive = ~np.isclose(as_written, as_corners, rtol=0.05) & ~objects.has_mask
    return bool(is_decisive.any() and is_of_corners[is_decisive].mean() >= 0.9)


def _chance_that_all_pass(count: int, others: Sequence[Annotations]) -> float:
    """The chance that `count` more boxes like those of `others` all pass for corners.

    This is Laplace's rule of succession, so a small sample in `others` proves little.
    """
    passes = np.concatenate([_fits(other, "xyxy") for other in others])
    earlier = np.arange(count)
    return float(np.prod((passes.sum() + earlier + 1) / (len(passes) + earlier + 2)))


def _corners_have_usual_size(annotations: Annotations, others: Sequence[Annotations]) -> bool:
    """Whether the boxes are of about the size of those in `others`, if they are read as corners."""
    own_side = np.median(as_xywh(annotations.objects.boxes, "xyxy")[:, 2:])
    usual_side = np.median(np.concatenate([other.objects.boxes[:, 2:] for other in others]))
    return bool(usual_side / 2 <= own_side <= usual_side * 2)


def _nearly_all_fit(annotations: Annotations, format: str) -> bool:
    return bool(_fits(annotations, format).mean() >= 1 - MAX_MISFITS)


def _fits(annotations: Annotations, format: str) -> np.ndarray:
    """Which boxes fit their mask or their image if they are read in `format`, bool [N]."""
    objects = annotations.objects
    converted = as_xywh(objects.boxes, format)
    return ~_misfits(converted, annotations.limits(), objects.extent, OTHER_SLACK)


def _misfits(boxes: np.ndarray, limits: np.ndarray, extents: np.ndarray, slack: float) -> np.ndarray:
    """Which xywh `boxes` [N, 4] miss their mask's bounds `extents` [N, 4], bool [N].

    Without a mask, a box misses if it leaves its image's `limits` [N, 2] by more than the
    fraction `slack` of them.
    """
    low = boxes[:, :2]
    high = boxes[:, :2] + boxes[:, 2:]
    leaves_image = ((high < low) | (low < -slack * limits) | (high > (1 + slack) * limits)).any(1)

    mask_low, mask_high = extents[:, :2], extents[:, 2:]
    intersection = (np.minimum(high, mask_high) - np.maximum(low, mask_low)).clip(0).prod(1)
    union = abs(high - low).prod(1) + (mask_high - mask_low).prod(1) - intersection
    misses_mask = intersection < MIN_MASK_IOU * union

    has_no_mask = np.isnan(extents[:, 0])
    return np.where(has_no_mask, leaves_image, misses_mask)
