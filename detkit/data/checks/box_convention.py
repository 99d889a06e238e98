"""Tells when a file's boxes are not COCO's [x, y, width, height] in pixels. Such boxes train without an error."""

from dataclasses import replace

import numpy as np

from detkit.config.schema import DataConfig
from detkit.data.annotations import Annotations
from detkit.data.findings import Findings
from detkit.data.formats.builder import as_xywh

OTHER_FORMATS = {
    "xyxy": "[x0, y0, x1, y1]",
    "cxcywh": "[centre x, centre y, width, height]",
    "yxyx": "[y0, x0, y1, x1]",
}
MIN_MASK_IOU = 0.7
UNKNOWN_SIDE = 10_000  # for fractions of an image that is not there, so that its objects can still be counted


def check_box_convention(annotations: Annotations, config: DataConfig, findings: Findings) -> bool:
    """Whether the boxes can be read as they are. If not, checking them one by one would only add noise."""
    boxes = annotations.objects.boxes
    if config.coordinates is None:
        fractional = (abs(boxes) <= 1.001).all(1) & (boxes[:, 2:] > 0).all(1) & (boxes[:, 2:] < 1).any(1)
        findings.add_objects(
            "normalised_boxes", annotations, fractional, lambda row: f"{annotations.place(row)}: {boxes[row].tolist()}"
        )
        if fractional.any():
            return False
    return config.box_format is not None or _are_xywh(annotations, findings)


def in_pixels(annotations: Annotations) -> Annotations:
    """From fractions of each image."""
    objects, factors = annotations.objects, np.nan_to_num(annotations.limits(), posinf=UNKNOWN_SIDE)
    for image in annotations.images:
        image.in_fractions = True
    by_mask = np.ones((len(annotations.masks), 2))
    by_mask[objects.mask] = factors
    is_rle = annotations.masks.rle_sizes[objects.mask, :1] > 0  # in pixels already
    for_masks = np.where(is_rle, 1, factors)
    objects = replace(
        objects,
        boxes=objects.boxes * np.tile(np.where(is_rle & (objects.boxes[:, 2:] >= 1), 1, factors), 2),
        keypoints=(objects.keypoints * np.c_[factors, np.ones(len(factors))][:, None]).astype(np.float32),
        area=objects.area * for_masks.prod(1),
        extent=(objects.extent * np.tile(for_masks, 2)).astype(np.float32),
        outline=(objects.outline * for_masks.max(1, initial=0)).astype(np.float32),
    )
    return replace(annotations, objects=objects, masks=annotations.masks.scaled(by_mask))


def _are_xywh(annotations: Annotations, findings: Findings) -> bool:
    objects, limits = annotations.objects, annotations.limits()
    # Real exports overhang by several pixels, so COCO's reading gets more slack than its rivals.
    misfits = _misfits(objects.boxes, limits, objects.extent, slack=0.05)
    if misfits.sum() < min(3, len(objects)) or misfits.sum() <= 0.1 * len(objects):
        return True
    for format, layout in OTHER_FORMATS.items():
        if _misfits(as_xywh(objects.boxes, format), limits, objects.extent, slack=0.01).mean() <= 0.02:
            row = int(misfits.argmax())
            evidence = f"{misfits.sum()} of {len(objects)} boxes miss their image or mask, but all fit as {layout}"
            example = f"{annotations.place(row)}: {objects.boxes[row].tolist()}; {evidence}: data.box_format={format}"
            findings.add("box_convention", example)
            findings.add_spot("box_convention", annotations, row)
            return False
    return True


def _misfits(boxes: np.ndarray, limits: np.ndarray, extents: np.ndarray, slack: float) -> np.ndarray:
    """Which boxes [N, 4] miss their mask's extent [N, 4], or without a mask their image's limits [N, 2]."""
    low, high = boxes[:, :2], boxes[:, :2] + boxes[:, 2:]
    leaves_image = ((high < low) | (low < -slack * limits) | (high > (1 + slack) * limits)).any(1)
    overlap = (np.minimum(high, extents[:, 2:]) - np.maximum(low, extents[:, :2])).clip(0).prod(1)
    union = abs(high - low).prod(1) + (extents[:, 2:] - extents[:, :2]).prod(1) - overlap
    return np.where(np.isnan(extents[:, 0]), leaves_image, overlap < MIN_MASK_IOU * union)
