"""The second gate: every sample is checked on the CPU, after augmentation, just before it joins a batch."""

from collections.abc import Callable, Iterable

import numpy as np

from detkit.errors import DataError
from detkit.structures.instances import Sample
from detkit.structures.masks import Bitmap, Size

Rule = tuple[np.ndarray, str, str]  # which objects break it [N], what is wrong with them, and the fix


def check_sample(sample: Sample, classes: int) -> None:
    instances, image = sample.instances, sample.image
    if image.dtype != np.uint8 or image.ndim != 3:
        raise DataError(f"an image is {image.dtype} {list(image.shape)}", sample.name, "keep it uint8 [H, W, channels]")
    boxes, labels = instances.boxes, instances.labels
    bad_masks = np.array([mask is not None and not _fits(mask, sample.size) for mask in instances.masks], bool)
    rules = [
        *box_rules(boxes, sample.size),
        ((labels < 0) | (labels >= classes), f"has a label outside 0..{classes - 1}", "number the classes from 0"),
        (bad_masks, "has a mask that is no boolean bitmap inside the image", "transform masks with their image"),
        (~np.isfinite(instances.keypoints).all((1, 2)), "has a keypoint that is not finite", "give 0, 0, 0 for it"),
    ]
    refuse_first(
        rules, lambda i: f"{sample.name}, annotation {instances.ids[i]}: box {boxes[i].tolist()}, label {labels[i]}"
    )


def box_rules(boxes: np.ndarray, size: Size) -> list[Rule]:
    x0, y0, x1, y1 = boxes.T
    return [
        (~np.isfinite(boxes).all(1), "has a box that is not finite", "drop the object, or mend what made the box"),
        (
            (x1 <= x0) | (y1 <= y0),
            "has a box without a positive width and height",
            "give corners x0, y0, x1, y1, and drop the objects that augmentation has emptied",
        ),
        (
            (x0 >= size[1]) | (y0 >= size[0]) | (x1 <= 0) | (y1 <= 0),
            f"lies outside its image, which is {size[1]} wide and {size[0]} high",
            "resize and crop the boxes together with the image",
        ),
    ]


def refuse_first(rules: Iterable[Rule], describe: Callable[[int], str]) -> None:
    for broken, what, fix in rules:
        if broken.any():
            raise DataError(f"an object {what}", describe(int(broken.argmax())), fix)


def _fits(mask: object, size: Size) -> bool:
    if not isinstance(mask, Bitmap) or mask.pixels.ndim != 2 or mask.pixels.dtype != bool:
        return False
    height, width = mask.pixels.shape
    return 0 <= mask.y0 <= size[0] - height and 0 <= mask.x0 <= size[1] - width
