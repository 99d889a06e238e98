"""Tells when a file's boxes are not COCO's [x, y, width, height] in pixels. Such boxes train without an error."""

from collections.abc import Callable

import numpy as np

from detkit.data.annotations import Annotations
from detkit.data.findings import Findings

Reading = Callable[[np.ndarray], np.ndarray]  # the file's numbers [N, 4] -> x0 y0 x1 y1 [N, 4]
OTHER_READINGS: dict[str, Reading] = {
    "[x0, y0, x1, y1]": lambda b: b,
    "[centre x, centre y, width, height]": lambda b: np.hstack([b[:, :2] - b[:, 2:] / 2, b[:, :2] + b[:, 2:] / 2]),
    "[y0, x0, y1, x1]": lambda b: b[:, [1, 0, 3, 2]],
}
MIN_MASK_IOU = 0.7


def check_box_convention(annotations: Annotations, findings: Findings) -> bool:
    """Whether the boxes can be read as COCO's. If not, checking them one by one would only add noise."""
    pairs = [(image, entry) for image, entry in annotations.objects() if image.size]
    boxes = np.array([entry.box for _, entry in pairs]).reshape(-1, 4)
    fractional = (np.abs(boxes) <= 1.001).all(1) & (boxes[:, 2:] > 0).all(1) & (boxes[:, 2:] < 1).any(1)
    for position in np.flatnonzero(fractional):
        image, entry = pairs[position]
        findings.add("normalised_boxes", f"{annotations.place(image, entry)}: {list(entry.box)}")
    if fractional.any() or not pairs:
        return not pairs

    limits = np.array([image.size for image, _ in pairs])[:, ::-1]
    extents = np.array([entry.mask.extent() if entry.mask else (np.nan,) * 4 for _, entry in pairs])
    as_coco = np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
    # Real exports overhang by several pixels, so COCO's reading gets more slack than its rivals.
    misfits = _misfits(as_coco, limits, extents, slack=0.05)
    if misfits.sum() < min(3, len(pairs)) or misfits.mean() < 0.1:
        return True
    for name, reading in OTHER_READINGS.items():
        if _misfits(reading(boxes), limits, extents, slack=0.01).mean() <= 0.02:
            image, entry = pairs[misfits.argmax()]
            evidence = f"{misfits.sum()} of {len(pairs)} boxes miss their image or mask, but all fit as {name}"
            findings.add("box_convention", f"{annotations.place(image, entry)}: {list(entry.box)}; {evidence}")
            return False
    return True


def _misfits(boxes: np.ndarray, limits: np.ndarray, extents: np.ndarray, slack: float) -> np.ndarray:
    """Which boxes [N, 4] miss their mask's extent [N, 4], or without a mask their image's limits [N, 2]."""
    low, high = boxes[:, :2], boxes[:, 2:]
    leaves_image = ((high < low) | (low < -slack * limits) | (high > (1 + slack) * limits)).any(1)
    overlap = (np.minimum(high, extents[:, 2:]) - np.maximum(low, extents[:, :2])).clip(0).prod(1)
    union = np.abs(high - low).prod(1) + (extents[:, 2:] - extents[:, :2]).prod(1) - overlap
    return np.where(np.isnan(extents[:, 0]), leaves_image, overlap < MIN_MASK_IOU * union)
