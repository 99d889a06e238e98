"""Takes a reader's categories, images and objects one by one, applies the config's rules, and makes Annotations.

What cannot be taken becomes a finding. Geometry is checked elsewhere, once the images' sizes are known.
"""

import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from detkit.config.schema import DataConfig
from detkit.data.annotations import Annotations, ImageEntry, Objects, Xywh, place_of
from detkit.data.findings import Findings
from detkit.data.formats import values
from detkit.data.formats.keypoint_table import KeypointTable
from detkit.data.limits import is_too_large
from detkit.data.mask_table import GrowingTable, WrittenMask, pack_masks
from detkit.structures.category import Id
from detkit.structures.masks import Size

NO_BOX = (np.nan,) * 4  # the mask's extent stands in for it
LOT = 2048  # objects that are packed into arrays at a time


class Entry(msgspec.Struct, gc=False):
    """An object, with COCO's field names."""

    id: Id
    image_id: Id
    category_id: Id | None
    bbox: Xywh = NO_BOX
    segmentation: WrittenMask = ()
    area: float = -1  # negative: measure it
    iscrowd: int = 0
    keypoints: Any = ()  # as written


class Builder:
    def __init__(self, path: Path, config: DataConfig, findings: Findings, needs_keypoints: bool = False) -> None:
        self.path, self.config, self.findings = path, config, findings
        self.keypoints, self._needs_keypoints = KeypointTable(), needs_keypoints
        self.class_keys: set[str] = set()  # the names and ids that the config's rules may refer to
        self.in_fractions = False  # a reader sets it if coordinates run from 0 to 1
        self.images: list[ImageEntry] = []
        self._listed: dict[Id, str] = {}
        self._ids_by_name: dict[str, Id] = {}
        self._categories: dict[Id, str] = {}
        self._category_positions: dict[Id | None, int | None] = {}  # None: dropped by a rule
        self._image_positions: dict[Id, int | None] = {}  # None: listed, but unusable
        self._waiting: list[tuple[Entry, int, int]] = []
        self._lots: list[Objects] = []
        self._masks = GrowingTable()

    @contextmanager
    def noting(self, code: str, where: object) -> Iterator[None]:
        """Turns a fault in the block's values into a finding."""
        try:
            yield
        except KeyError as error:
            self.findings.add(code, f"{where}: {error.args[0]} is missing")
        except ValueError as error:
            self.findings.add(code, f"{where}: {error}")
        except (TypeError, AttributeError, IndexError) as error:
            self.findings.add(code, f"{where}: it is not laid out as the format says ({error})")

    def add_category(self, id: Id, name: str) -> None:
        name = unicodedata.normalize("NFC", name)
        if id not in self._listed:
            if self._ids_by_name.setdefault(name, id) != id:
                self.findings.add("shared_class_name", f"{self.path}: category {id} is another {name!r}")
            self._listed[id] = name
            self._apply_rules(id, name)
        elif self._listed[id] != name:
            self.findings.add("duplicate_category_id", f"{self.path}: {id} is both {self._listed[id]!r} and {name!r}")

    def category_named(self, name: str) -> Id:
        """For formats that know their classes by name alone."""
        name = unicodedata.normalize("NFC", name)
        if name not in self._ids_by_name:
            id = self._free_id()
            self._listed[id], self._ids_by_name[name] = name, id
            self._apply_rules(id, name, by_id=False)
        return self._ids_by_name[name]

    def add_image(self, image: ImageEntry) -> None:
        if image.id not in self._image_positions:
            self._image_positions[image.id] = len(self.images)
            self.images.append(image)
            if image.size and is_too_large(image.size):
                self.findings.add("image_too_large", f"{image.place()} is listed as {image.size[1]} x {image.size[0]}")
                self._image_positions[image.id] = None
        elif (position := self._image_positions[image.id]) is not None:
            known = self.images[position]
            if known.file_name == image.file_name:
                self.findings.add("duplicate_image", image.place())
            else:
                self.findings.add("duplicate_image_id", f"{known.place()} is also {image.file_name}")
                self._image_positions[image.id] = None

    def new_image(self, source: Path, *names: str, size: Size | None = None) -> ImageEntry:
        """For formats whose images have no ids. `names` are to look for, best first."""
        self.add_image(image := ImageEntry(len(self.images) + 1, names[0], size, source, names[1:]))
        return image

    def add_object(self, entry: Entry) -> None:
        image = self._image_positions.get(entry.image_id, -1)
        if image == -1:
            self.findings.add("unknown_image", f"{self.path}: annotation {entry.id} is in image {entry.image_id}")
        elif image is not None:
            category = self._category_positions.get(entry.category_id, -1)
            if category == -1:
                category = self._unlisted(entry, self.images[image])
            if category is not None and (not entry.keypoints or self._takes_keypoints(entry)):
                self._waiting.append((entry, image, category))
                if len(self._waiting) == LOT:
                    self._pack()

    def place(self, id: Id, image_id: Id) -> str:
        image = self._image_positions.get(image_id)
        return f"{self.path}: annotation {id}" if image is None else place_of(id, self.images[image])

    def finish(self) -> Annotations:
        self._pack()
        objects, masks = Objects.join(self._lots), self._masks.finish()
        self._lots.clear()
        skeleton, keypoints = self.keypoints.finish(len(objects))
        objects = replace(objects, mask=np.arange(len(objects), dtype=np.int32), keypoints=keypoints)
        whole = Annotations(self.path, self._categories, self.images, objects, masks, skeleton)
        shapeless = np.isnan(objects.boxes[:, 0])
        self.findings.add_each("bad_box", shapeless, lambda row: f"{whole.place(row)}: it has neither box nor mask")
        usable = [self._image_positions[image.id] is not None for image in self.images]
        return whole.with_objects(~shapeless).with_images(usable)

    def _takes_keypoints(self, entry: Entry) -> bool:
        """Whether the object is kept. Bad keypoints do no harm to a model that has no use for them."""
        try:
            row = LOT * len(self._lots) + len(self._waiting)
            self.keypoints.add(row, entry.category_id, values.parse_keypoints(entry.keypoints))
        except ValueError as error:
            code = "bad_keypoints" if self._needs_keypoints else "unusable_keypoints"
            self.findings.add(code, f"{self.place(entry.id, entry.image_id)}: {error}")
            return not self._needs_keypoints
        return True

    def _apply_rules(self, id: Id, name: str | None, by_id: bool = True) -> None:
        """Keep, drop or rename a category as the config says, by its name or else its id."""
        config, keys = self.config, [*([name] if name else []), *([str(id)] if by_id else [])]
        new_name = next((config.rename_classes[key] for key in keys if key in config.rename_classes), name)
        keys += [new_name] if new_name and config.keep_classes else []
        self.class_keys.update(keys)
        unwanted = config.keep_classes and not any(key in config.keep_classes for key in keys)
        if unwanted or any(key in config.drop_classes for key in keys):
            self._category_positions[id] = None
        elif new_name:
            self._category_positions[id], self._categories[id] = len(self._categories), new_name

    def _unlisted(self, entry: Entry, image: ImageEntry) -> int | None:
        """The category of an object whose own is not listed, if the config settles it."""
        id, default = entry.category_id, self.config.default_class
        lists_none = not self._listed.keys() - {self._ids_by_name.get(default or "")}
        if id is not None:
            self._apply_rules(id, None)
            if id in self._category_positions:
                return self._category_positions[id]
        if default and (id is None or lists_none):
            return self._category_positions[self.category_named(default)]
        code = "no_class" if id is None or lists_none else "unknown_category"
        self.findings.add(code, f"{place_of(entry.id, image)} has {'no class' if id is None else f'category {id}'}")
        return None

    def _free_id(self) -> int:
        id = len(self._listed) + 1
        while id in self._category_positions:
            id += 1
        return id

    def _pack(self) -> None:
        waiting, self._waiting = self._waiting, []
        entries = [entry for entry, _, _ in waiting]
        masks, measures = pack_masks([entry.segmentation for entry in entries])
        self.findings.add_each(
            "degenerate_polygon", measures.lost_parts, lambda row: self.place(entries[row].id, entries[row].image_id)
        )
        boxes = as_xywh(np.array([entry.bbox for entry in entries], np.float64).reshape(-1, 4), self.config.box_format)
        boxes = np.where(np.isnan(boxes), as_xywh(measures.extent, "xyxy"), boxes)
        boxes[np.isnan(boxes[:, 0]) & measures.lost_parts] = 0  # a stray click: an empty box, not a missing one
        # The area decides only whether an object is scored as small, medium or large.
        measured = np.where(np.isnan(measures.extent[:, 0]), abs(boxes[:, 2:].prod(1)), measures.area)
        area = np.array([entry.area for entry in entries], np.float64)
        ids = [entry.id for entry in entries]
        objects = Objects(
            ids=np.array(ids, np.int64 if all(type(id) is int and abs(id) < 2**63 for id in ids) else object),
            image=np.array([image for _, image, _ in waiting], np.int32),
            category=np.array([category for _, _, category in waiting], np.int32),
            boxes=boxes,
            area=np.where((area < 0) | (self.config.coordinates == "fractions"), measured, area),
            crowd=np.array([entry.iscrowd for entry in entries], bool) & (self.config.crowds == "ignore"),
            mask=np.zeros(len(entries), np.int32),
            extent=measures.extent.astype(np.float32),
            outline=measures.outline.astype(np.float32),
            keypoints=np.zeros((len(entries), 0, 3), np.float32),
        )
        self._lots.append(objects)
        self._masks.append(masks)


def as_xywh(boxes: np.ndarray, format: str | None) -> np.ndarray:
    """[N, 4], from one of `data.box_format`."""
    first, second = np.split(boxes.clip(-1e15, 1e15), 2, axis=1)  # so that areas stay finite
    match format:
        case "xyxy":
            return np.hstack([first, second - first])
        case "yxyx":
            return np.hstack([first[:, ::-1], (second - first)[:, ::-1]])
        case "cxcywh":
            return np.hstack([first - second / 2, second])
    return np.hstack([first, second])
