"""Checks each object against its image, and makes the repaired copy that training uses."""

from dataclasses import replace

import numpy as np

from detkit.data.annotations import Annotations, ImageEntry, ObjectEntry, Xywh
from detkit.data.findings import Findings
from detkit.structures.masks import Mask, Rle

# A box must keep an area in float32 after it is scaled down and flipped.
MIN_SIDE = 0.1
# Files round x and width separately, which lets a box overhang by this much without meaning to.
ROUNDING = 0.02


def check_mask_sizes(annotations: Annotations, findings: Findings) -> None:
    for image, entry in annotations.objects():
        if isinstance(entry.mask, Rle) and image.size and entry.mask.size != image.size:
            sizes = f"the RLE's size is {list(entry.mask.size)}, and the image's [height, width] {list(image.size)}"
            findings.add("bad_mask", f"{annotations.place(image, entry)}: {sizes}")


def repair_objects(annotations: Annotations, findings: Findings) -> Annotations:
    """A copy with the boxes clipped, and without empty or repeated objects."""
    images = []
    for image in annotations.images:
        kept: dict[object, ObjectEntry] = {}
        for entry in image.objects:
            code, repaired = _repair(entry, image)
            if repaired and kept.setdefault(_identity(entry), repaired) is not repaired:
                code = "duplicate_object"
            if code:
                findings.add(code, f"{annotations.place(image, entry)}: {list(entry.box)}")
            if repaired and entry.mask and _disagree(entry.mask, entry.box):
                findings.add("mask_box_mismatch", annotations.place(image, entry))
        images.append(replace(image, objects=list(kept.values())))
    return replace(annotations, images=images)


def _repair(entry: ObjectEntry, image: ImageEntry) -> tuple[str | None, ObjectEntry | None]:
    """What is amiss with an object's box, and the object to train on."""
    x, y, width, height = entry.box
    if width < 0 or height < 0:
        return "bad_box", None
    if min(width, height) < MIN_SIDE:
        return "empty_box", None
    bottom, right = image.size or (np.inf, np.inf)
    x0, y0, x1, y1 = max(x, 0), max(y, 0), min(x + width, right), min(y + height, bottom)
    if x1 <= x0 or y1 <= y0:
        return "box_outside_image", None
    if min(x1 - x0, y1 - y0) < MIN_SIDE:
        return "empty_box", None
    overhang = max(x0 - x, y0 - y, x + width - x1, y + height - y1)
    if overhang == 0:
        return None, entry
    return ("box_overhang" if overhang > ROUNDING else None), replace(entry, box=(x0, y0, x1 - x0, y1 - y0))


def _identity(entry: ObjectEntry) -> object:
    mask = entry.mask
    arrays = () if mask is None else (mask.runs,) if isinstance(mask, Rle) else mask.parts
    return entry.category, entry.box, entry.crowd, tuple(array.tobytes() for array in arrays)


def _disagree(mask: Mask, box: Xywh) -> bool:
    """Boxes are often looser than their masks, so only a mask that leaves its box, or is lost in it, counts."""
    x0, y0, x1, y1 = mask.extent()
    x, y, width, height = box
    shared = max(0, min(x1, x + width + 1) - max(x0, x - 1)) * max(0, min(y1, y + height + 1) - max(y0, y - 1))
    return shared < 0.5 * (x1 - x0) * (y1 - y0) or shared < 0.01 * width * height
