"""Writes `Annotations` as the text of Ultralytics' label files and of its data.yaml."""

import logging
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal

import cv2
import numpy as np
import yaml

from detkit.data.annotations import Annotations, ObjectEntry, is_partial
from detkit.errors import DataError
from detkit.structures.contours import joined, polygons_of
from detkit.structures.keypoints import Skeleton
from detkit.structures.masks import Polygons, Rle, Size

log = logging.getLogger(__name__)
Task = Literal["detect", "segment", "pose", "obb"]  # a row has a box, a polygon, a box with keypoints, or a rotated box


def yolo_files(
    splits: Mapping[str, Annotations], file_names: Mapping[str, list[str]], to: str, bands: int
) -> tuple[dict[Path, str], dict[Path, Path]]:
    """Lay out splits that share their categories. Each image must have a size, and a name in `file_names`.

    Returns the text of each label file and the source of each image, by their path from the dataset's folder.
    """
    task = _choose_task(splits.values(), to)
    skeleton = Skeleton.union(one.skeleton for one in splits.values())
    splits = {split: one.with_skeleton(skeleton) for split, one in splits.items()}
    if "val" not in splits:
        log.warning("there is no validation split, so add a `val` to data.yaml before Ultralytics trains on it")

    texts = {Path("data.yaml"): _settings_text(splits, task, bands)}
    images = {}
    for split, annotations in splits.items():
        names = _with_distinct_stems(file_names[split])
        for image, name, text in zip(annotations.images, names, _label_texts(annotations, task), strict=True):
            texts[Path("labels", split, name).with_suffix(".txt")] = text
            if image.path:
                images[Path("images", split, name)] = image.path
    return texts, images


def _with_distinct_stems(names: list[str]) -> list[Path]:
    """YOLO finds an image's labels by its stem, so a.png beside a.jpg becomes a.png.png.

    A name from the labels may point anywhere, so what leads upwards is dropped. So are folders called
    `images`, since the last one marks where the labels are, and leading dots, which hide a file from YOLO.
    """
    files = []
    taken = set()
    for name in names:
        parts = [part.lstrip(".") for part in re.split(r"[/\\:]", name)]
        parts = [part for part in parts if part.lower() not in ("", "images")]
        file = Path(*parts or ["unnamed"])
        while (stem := str(file.with_suffix("")).casefold()) in taken:
            file = file.with_name(file.name + (file.suffix or "_"))
        taken.add(stem)
        files.append(file)
    return files


def _choose_task(splits: Collection[Annotations], to: str) -> Task:
    """What the rows hold, with a warning for each thing that the format then loses."""
    has_masks = any(split.has_masks() for split in splits)
    has_keypoints = any(split.has_keypoints() for split in splits)
    wants_pose = to == "yolo-pose"
    if wants_pose and not has_keypoints:
        raise DataError("no object has a keypoint", "--to yolo-pose", "give --to yolo")

    task: Task = "segment" if has_masks else "detect"
    if has_keypoints and (wants_pose or not has_masks):
        task = "pose"
    if to == "yolo-obb":
        task = "obb"

    crowds = sum(split.objects.crowd.sum() for split in splits)
    bare = sum((~split.objects.has_mask & ~split.objects.crowd).sum() for split in splits)
    losses = {
        "the keypoints are left out; --to yolo-pose keeps them instead of the masks": has_keypoints and task != "pose",
        "the masks are left out": has_masks and task == "pose",
        f"{crowds} crowd regions are left out, so they will be taught as background": crowds,
        f"{bare} objects without a mask get their box as one": bare and task == "segment",
        "every image will count as labelled for every class": any(map(is_partial, splits)),
    }
    for loss in filter(losses.get, losses):
        log.warning("YOLO's format cannot hold all of these labels: %s", loss)
    return task


def _label_texts(annotations: Annotations, task: Task) -> list[str]:
    """For each image, its label file. A class's number is its position among the categories."""
    numbers = {id: number for number, id in enumerate(annotations.categories)}
    lines: list[list[str]] = [[] for _ in annotations.images]
    for position, (image, entry) in zip(annotations.objects.image, annotations.entries(), strict=True):
        if image.size and not entry.crowd:
            is_outline = task in ("segment", "obb")
            values = _polygon(entry, image.size, task) if is_outline else _box(entry, image.size, task == "pose")
            lines[position].append(f"{numbers[entry.category]} {' '.join(f'{value:.6f}' for value in values)}\n")
    return ["".join(rows) for rows in lines]


def _settings_text(splits: Mapping[str, Annotations], task: Task, bands: int) -> str:
    """data.yaml, for splits that share their categories and their skeleton. Without `path`, all start at its folder."""
    first = next(iter(splits.values()))
    settings: dict[str, Any] = {split: f"images/{split}" for split in splits}
    settings["names"] = dict(enumerate(first.categories.values()))
    if bands != 3:
        settings["channels"] = bands
    if task == "pose":
        settings["kpt_shape"] = [len(first.skeleton.names), 3]
        settings["kpt_names"] = {number: list(first.skeleton.names) for number in settings["names"]}
        if first.skeleton.mirrors:
            settings["flip_idx"] = _flip_order(first.skeleton)
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)


def _box(entry: ObjectEntry, size: Size, with_keypoints: bool) -> np.ndarray:
    """The centre and the sides, and then x, y and visibility for each keypoint."""
    sides = np.array(size[::-1])
    x, y, width, height = entry.box
    values = [(x + width / 2, y + height / 2) / sides, (width, height) / sides]
    if with_keypoints:
        points = (entry.keypoints[:, :2] / sides).clip(0, 1)
        values.append(np.column_stack([points, entry.keypoints[:, 2]]).ravel())
    return np.concatenate(values)


def _polygon(entry: ObjectEntry, size: Size, task: Task) -> np.ndarray:
    """One outline for all pieces, since a row is an object; or the corners of the rotated box around that."""
    polygons = polygons_of(entry.mask.rasterise(size, size)) if isinstance(entry.mask, Rle) else entry.mask
    if not polygons or not polygons.parts:
        x, y, width, height = entry.box
        polygons = Polygons.of_box(x, y, x + width, y + height)
    outline = joined(list(polygons.parts))
    if task == "obb" and len(outline) != 4:
        outline = cv2.boxPoints(cv2.minAreaRect(outline.astype(np.float32)))
    return (outline / size[::-1]).clip(0, 1).ravel()


def _flip_order(skeleton: Skeleton) -> list[int]:
    partners = dict(skeleton.mirrors) | {right: left for left, right in skeleton.mirrors}
    return [skeleton.names.index(partners.get(name, name)) for name in skeleton.names]
