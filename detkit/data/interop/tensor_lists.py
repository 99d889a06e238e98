"""Checks and converts torchvision-style images and targets, for people with their own loops.

An image is a tensor [C, H, W]. Its target is a dict with `boxes` [N, 4] as x0 y0 x1 y1 and `labels`
[N] from 1, and perhaps `masks` [N, H, W], `keypoints` [N, P, 3] and `iscrowd` [N]. Its
`unlabelled_classes` are the labels that are not fully annotated in the image. Any other key with a
number or a row of numbers for each object becomes an extra field, and the rest are ignored.
`num_classes` counts the background, as torchvision's does.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from detkit.config.model import InputConfig
from detkit.data.checks.targets import Rule, box_rules, refuse_first
from detkit.data.images.bands import Picture, UnknownBands, UnreadableBands, choose_bands, picture_of_array
from detkit.data.images.decoding import stored_in
from detkit.data.pixel_range import is_white_below_1
from detkit.errors import DataError
from detkit.structures.instances import Instances, Sample
from detkit.structures.masks import Bitmap, Size

Target = Mapping[str, Any]
# These never become extra fields. `area` would be wrong as soon as the image is resized.
KNOWN_KEYS = {"boxes", "labels", "masks", "keypoints", "iscrowd", "unlabelled_classes", "image_id", "area"}
EXTRA_DTYPES = {"b": bool, "i": np.int64, "u": np.int64, "f": np.float32}  # by NumPy's `dtype.kind`
SAME_LENGTH = "keep or drop each object in all fields at once; a loader that skips a label must skip its box too"


def as_sample(image: Tensor, target: Target, num_classes: int, name: str) -> Sample:
    """Check one image and its target, and convert them to a Sample with labels counted from 0."""
    target = validate_pair(image, target, num_classes, name)
    count = len(target["boxes"])
    crowd = torch.as_tensor(target.get("iscrowd", [0] * count))

    masks: Iterable[Bitmap | None] = [None] * count
    if "masks" in target:
        masks = [Bitmap.crop(mask) for mask in target["masks"].cpu().numpy()]

    instances = Instances.of(
        boxes=target["boxes"].tolist(),
        labels=(target["labels"] - 1).tolist(),
        crowd=crowd.flatten().tolist(),
        masks=masks,
        ids=range(count),
        keypoints=target["keypoints"].cpu().numpy() if "keypoints" in target else None,
        extras=_extras(target, count),
    )
    pixels = _uint8_pixels(image.expand(3, -1, -1) if len(image) == 1 else image, name)  # gray becomes RGB
    return Sample(name, pixels, instances, _unlabelled(target, num_classes, name))


def as_picture(image: Any, input: InputConfig, name: str) -> Picture:
    """A Dataset's Pillow image, array [H, W, C] or tensor [C, H, W], decoded as a file would be."""
    if isinstance(image, np.ndarray) and image.ndim == 3:
        image = torch.tensor(np.ascontiguousarray(image)).permute(2, 0, 1)
    try:
        if isinstance(image, Image.Image):
            return choose_bands(stored_in(image, input), input)
        _image_size(image, name)
        return picture_of_array(channels_last(image) if _is_deep(image, input) else _uint8_pixels(image, name), input)
    except UnreadableBands as error:
        to_train = f"; or set model.input.channels={error.count}" if isinstance(error, UnknownBands) else ""
        raise DataError(f"the image cannot be used: {error}", name, error.fix + to_train) from None


def channels_last(image: Tensor) -> np.ndarray:
    """[C, H, W] -> [H, W, C], with the same values."""
    if image.is_floating_point():
        image = image.to(torch.float32)  # NumPy has no bfloat16
    return image.permute(1, 2, 0).contiguous().numpy(force=True)


def _is_deep(image: Tensor, input: InputConfig) -> bool:
    """Whether the levels apply to it. Other floats are from 0 to 1, or have been normalised."""
    if not image.is_floating_point():
        return image.dtype != torch.bool
    lowest, highest = image.aminmax()
    if is_white_below_1(input) or max(-lowest, highest) > (255 if lowest < 0 else 16):
        return True
    # Dividing by 65535 leaves 14 bits or fewer this dark.
    is_dark = input.white_level in (None, "per_image") and 0 <= lowest < highest <= 0.26
    return bool(is_dark and not torch.allclose(image * 255, (image * 255).round(), atol=1e-3))


def check_lists(images: Sequence[Tensor] | Tensor, targets: Sequence[Target], num_classes: int) -> None:
    """Raise a DataError unless there are images, a target for each, and at least one class."""
    if num_classes < 2:
        what = f"num_classes is {num_classes!r}"
        raise DataError(what, fix="count the classes, and one for the background")

    is_batch = isinstance(images, Tensor) and images.dim() > 0
    if not (is_batch or isinstance(images, Sequence)) or not isinstance(targets, Sequence):
        what = "images and targets are not lists"
        raise DataError(what, fix="give a list of each, even for one image")

    if len(images) != len(targets) or len(targets) == 0:
        what = f"there are {len(images)} images and {len(targets)} targets"
        raise DataError(what, fix="give one for each image")


def validate_pair(image: Tensor, target: Target, num_classes: int, where: str) -> dict[str, Any]:
    """Check one image and its target. A DataError names `where`, the object, the cause and the fix.

    Returns a copy of the target with float32 boxes and keypoints, int64 labels and uint8 masks.
    """
    if not isinstance(target, Mapping):
        what = f"the target is a {type(target).__name__}"
        raise DataError(what, where, "give a dict with boxes and labels")
    if "image_id" in target:
        where += f" (image_id {target['image_id']})"

    # First the types and shapes.
    size = _image_size(image, where)
    boxes = _field(target, "boxes", (4,), where)
    labels = _field(target, "labels", (), where)
    _check_box_format(boxes, where)
    _check_lengths(target, len(boxes), where)
    masks = _masks(target, len(boxes), size, where) if "masks" in target else None

    checked = {**target, "boxes": boxes.float(), "labels": labels.long()}
    if masks is not None:
        checked["masks"] = masks.to(torch.uint8)
    if "keypoints" in target:
        checked["keypoints"] = _keypoints(target["keypoints"], len(boxes), where)

    _unlabelled(target, num_classes, where)

    # Then the values, as they were before any cast.
    box_values = boxes.detach().cpu().double().numpy()
    label_values = labels.detach().cpu().double().numpy()
    rules = [*box_rules(box_values, size), *_value_rules(box_values, label_values, masks, num_classes)]

    def describe(row: int) -> str:
        return f"{where}, object {row}: box {box_values[row].tolist()}, label {label_values[row]:g}"

    refuse_first(rules, describe)
    return checked


def _image_size(image: Tensor, where: str) -> Size:
    if not isinstance(image, Tensor):
        what = f"the image is a {type(image).__name__}"
        raise DataError(what, where, "give a tensor [channels, height, width]")

    is_channels_last = image.dim() == 3 and image.shape[2] <= 4 < image.shape[0]
    if image.dim() != 3 or image.numel() == 0 or is_channels_last:
        what = f"the image has shape {list(image.shape)}"
        raise DataError(what, where, "give [channels, height, width]")

    if not image.isfinite().all():
        fix = "look for a division by zero in its transforms"
        raise DataError("the image holds NaN or infinity", where, fix)
    return image.shape[1], image.shape[2]


def _field(target: Target, name: str, row_shape: tuple[int, ...], where: str) -> Tensor:
    """`target[name]` as a tensor [N, *row_shape]. An empty tensor may have any shape."""
    value = target.get(name)
    wanted = ", ".join(map(str, ("N", *row_shape)))
    if not isinstance(value, Tensor):
        found = "missing" if value is None else f"a {type(value).__name__}"
        fix = f"give a tensor [{wanted}], empty without objects"
        raise DataError(f"`{name}` is {found}", where, fix)

    if value.numel() == 0:
        return value.reshape(0, *row_shape)
    if value.dim() == 0 or value.shape[1:] != row_shape:
        what = f"`{name}` has shape {list(value.shape)}"
        raise DataError(what, where, f"give [{wanted}] for N objects")
    return value


def _check_box_format(boxes: Tensor, where: str) -> None:
    """torchvision's BoundingBoxes know their format. A plain tensor is taken to hold corners."""
    format = getattr(boxes, "format", None)
    format_name = getattr(format, "name", "XYXY")
    if format_name != "XYXY":
        fix = "add ConvertBoundingBoxFormat('XYXY') to the transforms"
        raise DataError(f"the boxes are {format_name}", where, fix)


def _check_lengths(target: Target, box_count: int, where: str) -> None:
    for name in ("labels", "iscrowd"):
        if name not in target:
            continue
        count = torch.as_tensor(target[name]).numel()
        if count != box_count:
            raise DataError(f"there are {box_count} boxes but {count} {name}", where, SAME_LENGTH)


def _masks(target: Target, count: int, size: Size, where: str) -> Tensor:
    """The target's masks, [count, H, W]. It recognises the two usual mistakes by their shape."""
    masks = target["masks"]
    if isinstance(masks, Tensor) and masks.numel() and masks.dim() < 3:
        if masks.shape == size:
            cause = "one label map for all objects"
            fix = "split it with label_map == ids[:, None, None]"
        else:
            cause = "polygon coordinates"
            fix = "draw each polygon into a bitmap, as pycocotools' annToMask does"
        what = f"`masks` has shape {list(masks.shape)}, not {[count, *size]}: it looks like {cause}"
        raise DataError(what, where, fix)

    masks = _field(target, "masks", size, where)
    if len(masks) != count:
        raise DataError(f"there are {count} boxes but {len(masks)} masks", where, SAME_LENGTH)
    return masks


def _keypoints(points: object, count: int, where: str) -> Tensor:
    """The target's keypoints, [count, P, 3]."""
    fix = f"give a tensor [{count}, P, 3] of x, y and visibility"
    if not isinstance(points, Tensor):
        raise DataError(f"`keypoints` is a {type(points).__name__}", where, fix)

    if count == 0 and points.numel() == 0:
        per_object = points.shape[1] if points.dim() == 3 else 0
        return points.reshape(0, per_object, 3)
    if points.dim() != 3 or points.shape[0] != count or points.shape[2] != 3:
        raise DataError(f"`keypoints` is {list(points.shape)}", where, fix)
    return points.float()


def _extras(target: Target, count: int) -> dict[str, np.ndarray]:
    """The target's other keys that hold numbers [count] or [count, C].

    A target may carry anything, such as a file name or the raw annotations, so a key that does not
    fit is no error. A head that asks for it gets one, from `Extras`.
    """
    extras = {}
    for name, value in target.items():
        if not isinstance(name, str) or name in KNOWN_KEYS or not isinstance(value, Tensor | np.ndarray | list | tuple):
            continue
        with suppress(TypeError, ValueError, RuntimeError):  # a ragged list, or a tensor that NumPy cannot hold
            values = np.asarray(value.detach().cpu() if isinstance(value, Tensor) else value)
            if values.ndim in (1, 2) and len(values) == count and values.dtype.kind in EXTRA_DTYPES:
                extras[name] = values.astype(EXTRA_DTYPES[values.dtype.kind])
    return extras


def _unlabelled(target: Target, num_classes: int, where: str) -> np.ndarray | None:
    """The target's `unlabelled_classes` as bool [num_classes - 1], if it has that field."""
    given = target.get("unlabelled_classes")
    if given is None:
        return None

    labels = given.tolist() if isinstance(given, Tensor | np.ndarray) else given
    is_list = isinstance(labels, list | tuple | set)
    if not is_list or not all(_is_label(label, num_classes) for label in labels):
        fix = f"give a list of labels from 1 to {num_classes - 1}"
        raise DataError(f"`unlabelled_classes` is {labels!r}", where, fix)

    unlabelled = np.zeros(num_classes - 1, bool)
    unlabelled[[label - 1 for label in labels]] = True
    return unlabelled


def _is_label(value: object, num_classes: int) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool) and 1 <= int(value) < num_classes


def _value_rules(boxes: np.ndarray, labels: np.ndarray, masks: Tensor | None, num_classes: int) -> list[Rule]:
    # Boxes are taken for fractions if no coordinate of any is above 1, and some are not whole.
    is_fractional = (boxes <= 1).all() & (boxes % 1 != 0).any(1)
    rules = [
        Rule(is_fractional, "has a box in fractions of the image", "multiply by width and height"),
        Rule(
            labels != np.floor(labels),
            "has a label that is not a whole number",
            "give int64 class numbers",
        ),
        Rule(
            labels == 0,
            "has label 0, which is the background and is never learnt",
            "number the classes from 1",
        ),
        Rule(
            (labels < 0) | (labels >= num_classes),
            f"has a label outside 1..{num_classes - 1} (num_classes is {num_classes}, with the background)",
            "map the category ids to 1..K, and set num_classes to K + 1",
        ),
    ]
    if masks is not None:
        is_not_binary = ((masks != 0) & (masks != 1)).flatten(1).any(1).cpu().numpy()
        rules.append(Rule(is_not_binary, "has a mask with values other than 0 and 1", "use (mask > 0), one per object"))
    return rules


def _uint8_pixels(image: Tensor, where: str) -> np.ndarray:
    """An image [C, H, W], of uint8 or from 0 to 1, as uint8 [H, W, C]."""
    if image.is_floating_point() and image.min() >= 0 and image.max() <= 1:
        image = (image * 255).round().to(torch.uint8)
    if image.dtype != torch.uint8:
        what = "the image is neither uint8 nor from 0 to 1"
        raise DataError(what, where, "leave normalising to the model")
    return channels_last(image)
