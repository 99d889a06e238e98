"""Checks every sample on the CPU, after augmentation, just before it joins a batch."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from detkit.errors import DataError
from detkit.structures.instances import Sample
from detkit.structures.masks import Bitmap, Size


class Rule(NamedTuple):
    """A rule for an image's N objects, and which of them break it."""

    broken: np.ndarray  # bool [N]
    what: str  # continues "an object ..."
    fix: str


def check_sample(sample: Sample, classes: int) -> None:
    """Look for an image, box, label, mask or keypoint that the model cannot take.

    On the device it would become a NaN loss or a CUDA assert that names nothing. This raises a
    DataError that names the first such object. `classes` is the number of classes.
    """
    image = sample.image
    if image.dtype != np.uint8 or image.ndim != 3:
        what = f"an image is {image.dtype} {list(image.shape)}"
        raise DataError(what, sample.name, "keep it uint8 [H, W, channels]")

    if sample.unlabelled is not None:
        unlabelled = np.asarray(sample.unlabelled)
        if unlabelled.dtype != bool or unlabelled.shape != (classes,):
            what = f"a sample's `unlabelled` is {unlabelled.dtype} {list(unlabelled.shape)}"
            raise DataError(what, sample.name, f"keep it bool [{classes}], with a flag for each class")

    instances = sample.instances
    for name, values in instances.extras.items():
        if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf":
            raise DataError(
                f"the extra field {name!r} is not an array of numbers", sample.name, "give a NumPy array [N, ...]"
            )

    boxes = instances.boxes
    labels = instances.labels
    bad_masks = [mask is not None and not _fits(mask, sample.size) for mask in instances.masks]
    rules = [
        *box_rules(boxes, sample.size),
        Rule(
            (labels < 0) | (labels >= classes),
            f"has a label outside 0..{classes - 1}",
            "number the classes from 0",
        ),
        Rule(
            np.array(bad_masks, bool),
            "has a mask that is not a boolean bitmap inside the image",
            "transform masks with their image",
        ),
        Rule(
            ~np.isfinite(instances.keypoints).all((1, 2)),
            "has a keypoint that is not finite",
            "give 0, 0, 0 for it",
        ),
    ]

    def describe(row: int) -> str:
        place = f"{sample.name}, annotation {instances.ids[row]}"
        return f"{place}: box {boxes[row].tolist()}, label {labels[row]}"

    refuse_first(rules, describe)


def box_rules(boxes: np.ndarray, size: Size) -> list[Rule]:
    """The rules for `boxes` [N, 4], as x0 y0 x1 y1, in an image of `size`."""
    height, width = size
    x0, y0, x1, y1 = boxes.T
    return [
        Rule(
            ~np.isfinite(boxes).all(1),
            "has a box that is not finite",
            "drop the object, or fix the code that made the box",
        ),
        Rule(
            (x1 <= x0) | (y1 <= y0),
            "has a box without a positive width and height",
            "give corners x0, y0, x1, y1, and drop the objects that augmentation has emptied",
        ),
        Rule(
            (x0 >= width) | (y0 >= height) | (x1 <= 0) | (y1 <= 0),
            f"lies outside its image, which is {width} wide and {height} high",
            "resize and crop the boxes together with the image",
        ),
    ]


def refuse_first(rules: Iterable[Rule], describe: Callable[[int], str]) -> None:
    """Raise a DataError for the first broken rule. `describe(row)` names the object at fault."""
    for rule in rules:
        if rule.broken.any():
            row = int(rule.broken.argmax())
            raise DataError(f"an object {rule.what}", describe(row), rule.fix)


def _fits(mask: object, size: Size) -> bool:
    if not isinstance(mask, Bitmap) or mask.pixels.ndim != 2 or mask.pixels.dtype != bool:
        return False

    image_height, image_width = size
    height, width = mask.pixels.shape
    return 0 <= mask.y0 <= image_height - height and 0 <= mask.x0 <= image_width - width
