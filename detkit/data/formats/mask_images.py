"""Instance masks: an image for each photo, in which each object has its own value or colour.

In `masks/CLASS/image.png`, the folder names the class.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np

from detkit.data.annotations import ImageEntry
from detkit.data.formats.common.builder import Builder, Entry
from detkit.data.formats.label_files import LabelFiles
from detkit.data.images.mask_pixels import Colour, MaskPixels, is_same_colour, most_of_border, read_mask
from detkit.data.images.naming import is_mask_folder, split_of, stem_of_mask
from detkit.data.limits import MAX_OBJECTS
from detkit.structures.masks import Rle

MIN_BLOB_SHARE = 0.05  # of a value's largest blob; smaller ones are specks

BLACK = (0, 0, 0)
MAX_SAMPLED = 40  # masks, spread evenly over the set
# Shares of the masks' borders. A road or a sea can take much of them, so it takes more to overrule 0.
MOST = 0.6
NEARLY_ALL = 0.9


def read(labels: LabelFiles, builder: Builder) -> None:
    """Add the objects of each mask to `builder`. An image may have a mask in each class's folder."""
    background = _choose_background(labels, builder)
    class_folders = _class_folders(labels)

    images: dict[tuple[Path, str], ImageEntry] = {}
    has_unnamed_masks = False
    for path in labels.files:
        with builder.noting("unreadable_label_file", path):
            mask = read_mask(path)
            objects = {id: rle for id, rle in _rles(mask.ids) if not mask.shows(id, background)}
            _note_ambiguities(mask, objects, path, builder)

            folder = path.parent
            class_name = builder.config.default_class
            if class_folder := class_folders[folder]:
                class_name = class_folder.name
                folder = class_folder.parent / folder.relative_to(class_folder)
            if class_name is None:
                has_unnamed_masks = True

            stem = stem_of_mask(path)
            if (folder, stem) not in images:
                names = (f"{stem}.*", f"{path.stem}.*")
                images[folder, stem] = builder.new_image(path, *names, size=mask.ids.shape[:2])
            image_id = images[folder, stem].id
            for id, rle in objects.items():
                category_id = builder.category_named(class_name or "object")
                builder.add_object(Entry(f"of value {id}", image_id, category_id, segmentation=rle))

    if has_unnamed_masks:
        example = f"{builder.path}: the masks are not in a folder for each class"
        builder.findings.add("unnamed_classes", example)


def _choose_background(labels: LabelFiles, builder: Builder) -> Colour:
    stated = builder.config.mask_background
    if stated is not None:
        red, green, blue = [stated] * 3 if isinstance(stated, int) else stated
        return red, green, blue

    colour, rival = _find_background(labels.files)
    if colour != BLACK:
        builder.findings.add("mask_background", f"{labels.path}: the background is {_describe(colour)}")
    if rival:
        example = f"{labels.path}: {_describe(rival)} lines most of the masks' borders"
        builder.findings.add("background_as_object", example)
    return colour


def _class_folders(labels: LabelFiles) -> dict[Path, Path | None]:
    """For each folder with masks, the folder that names their class, if one does.

    That is the nearest one that is not a split's, and it must lie below a mask folder.
    """
    top = _without_splits(labels.path)
    nearest = {folder: _without_splits(folder) for folder in {path.parent for path in labels.files}}
    # With only one class, the files' common folder is that class's own.
    is_top_in_masks = is_mask_folder(_without_splits(top.absolute().parent).name)

    def is_below_masks(folder: Path) -> bool:
        if folder == top or not folder.is_relative_to(top):
            return folder == top and is_top_in_masks
        above = [top.absolute().name, *folder.relative_to(top).parts[:-1]]
        return is_top_in_masks or any(is_mask_folder(name) for name in above)

    classes = {folder for folder in nearest.values() if is_below_masks(folder)}
    # `masks/face_mask` is a class beside `masks/helmet`, but `masks/instances` alone is none.
    parents = {folder.parent for folder in classes if not is_mask_folder(folder.name)}
    return {folder: near if near in classes and near.parent in parents else None for folder, near in nearest.items()}


def _without_splits(folder: Path) -> Path:
    """`masks/train` is `masks`. A folder like `train_masks` stays."""
    while split_of(folder.name) and not is_mask_folder(folder.name):
        folder = folder.parent
    return folder


def _note_ambiguities(mask: MaskPixels, objects: dict[int, Rle], path: Path, builder: Builder) -> None:
    """Add a finding for each way in which the objects may not be those that the user meant."""
    findings = builder.findings
    if mask.is_thresholded:
        findings.add("soft_mask", str(path))

    at_border, share = most_of_border(mask.ids)
    is_stated = builder.config.mask_background is not None
    if at_border in objects and share >= NEARLY_ALL and not is_stated:
        colour = _describe(mask.colour_of(at_border))
        findings.add("background_as_object", f"{path}: {colour} lines its border")

    for id, rle in objects.items():
        blobs = _blobs(mask.ids, id, rle)
        # Among several objects, one in pieces is most often just partly hidden.
        if len(blobs) > 1 and (len(objects) == 1 or _are_far_apart(blobs)):
            findings.add("one_id_many_blobs", f"{path} has {len(blobs)} blobs of value {id}")
            break


def _blobs(ids: np.ndarray, id: int, rle: Rle) -> np.ndarray:
    """The x, y, width, height and area of each connected piece of one id, [blobs, 5]."""
    x0, y0, x1, y1 = (int(bound) for bound in rle.extent())
    is_object = (ids[y0:y1, x0:x1] == id).astype(np.uint8)
    _, _, stats, _ = cv2.connectedComponentsWithStats(is_object)
    return stats[1:]  # without the background


def _are_far_apart(blobs: np.ndarray) -> bool:
    """Whether a sizeable blob lies further from the largest than half of that one's size."""
    starts = blobs[:, :2]
    ends = starts + blobs[:, 2:4]
    areas = blobs[:, 4]
    largest = areas.argmax()

    gaps = np.maximum(starts - ends[largest], starts[largest] - ends).max(1)
    is_sizeable = areas >= MIN_BLOB_SHARE * areas[largest]
    return bool((gaps[is_sizeable] > np.sqrt(areas[largest]) / 2).any())


def _rles(ids: np.ndarray) -> Iterator[tuple[int, Rle]]:
    """Each id with its RLE, from one pass over the image."""
    by_column = ids.T.ravel()
    changes = np.flatnonzero(by_column[1:] != by_column[:-1]) + 1
    starts = np.append(0, changes)
    ends = np.append(changes, ids.size)
    spans = np.stack([starts, ends], 1)  # [runs, 2]
    span_values = by_column[starts]

    order = np.argsort(span_values, kind="stable")
    distinct, first_spans = np.unique(span_values[order], return_index=True)
    if len(distinct) > MAX_OBJECTS:
        fault = f"it has {len(distinct)} different values"
        raise ValueError(f"{fault}, so it is a picture and not a mask")

    spans_by_value = np.split(spans[order], first_spans[1:])
    for value, value_spans in zip(distinct.tolist(), spans_by_value, strict=True):
        runs = np.diff(value_spans.ravel(), prepend=0, append=ids.size)
        if runs[-1] == 0:
            runs = runs[:-1]
        yield value, Rle(ids.shape[:2], runs)


def _find_background(paths: Sequence[Path]) -> tuple[Colour, Colour | None]:
    """The background's colour, which is not always 0, and another colour that might be it instead.

    One mask is not enough, since an object may fill it. The background is what lines the borders of
    most masks in a sample. Unreadable ones are skipped.
    """
    borders = []  # each mask's most common colour on its border, its share, and whether it may be a little off
    has_black = False
    has_objects = False
    for path in paths[:: 1 + len(paths) // MAX_SAMPLED]:
        with suppress(ValueError):
            mask = read_mask(path)
            id, share = most_of_border(mask.ids)
            borders.append((mask.colour_of(id), share, mask.is_thresholded))
            has_black |= not mask.ids.all()
            has_objects |= bool(np.any(mask.ids != id))
    if not has_objects:
        return BLACK, None

    def share_of(colour: Colour) -> float:
        return sum(share for other, share, is_off in borders if is_same_colour(other, colour, is_off)) / len(borders)

    colour = max((colour for colour, _, _ in borders), key=share_of)
    if colour == BLACK or share_of(colour) < MOST:
        return BLACK, None
    if share_of(colour) >= NEARLY_ALL or not has_black:
        return colour, None
    return BLACK, colour


def _describe(colour: Colour) -> str:
    """A colour as `data.mask_background` takes it."""
    red, green, blue = colour
    return str(red) if red == green == blue else f"[{red},{green},{blue}]"
