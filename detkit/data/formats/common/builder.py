"""Collects the categories, images and objects that a reader finds, and packs them into `Annotations`."""

import math
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from detkit.config.data import DataConfig
from detkit.data.annotations import Annotations, ImageEntry, Objects, Xywh, place_of
from detkit.data.findings import Findings
from detkit.data.formats.common import outlines, values
from detkit.data.formats.common.keypoint_table import KeypointTable
from detkit.data.images.geo import has_rasterio, is_tiff
from detkit.data.limits import MAX_SIDE, is_too_large
from detkit.data.mask_table import GrowingTable, WrittenMask, pack_masks
from detkit.structures.category import Id, match_names
from detkit.structures.masks import Size

NO_BOX = (np.nan,) * 4  # the mask's extent is used instead
CHUNK_SIZE = 2048  # objects that are packed into arrays at a time
LEAST_ROTATED = 0.05  # of the boxes. Fewer are slips of the hand, and no reason to train a mask head
UNLISTED = -1  # the position of an image or a category that the file does not list


class Entry(msgspec.Struct, gc=False):
    """One object as a reader found it, with COCO's field names."""

    id: Id
    image_id: Id
    category_id: Id | None
    bbox: Xywh = NO_BOX
    segmentation: WrittenMask = ()
    area: float = -1  # negative: measure it
    iscrowd: int = 0
    keypoints: Any = ()  # as written in the file
    model_confidence: float = math.nan


class Coverage(NamedTuple):
    """The categories that one image was labelled for, as LVIS states them.

    An image counts as labelled for the categories that it has objects of, and for those that are
    `absent`. It does not count as labelled for those that are `incomplete`.
    """

    absent: tuple[Id, ...] | None  # LVIS's `neg_category_ids`. None: all that it has no objects of
    incomplete: tuple[Id, ...]  # LVIS's `not_exhaustive_category_ids`


class Builder:
    """Collects one split's categories, images and objects, and packs them into `Annotations`.

    Add an object after its image and its category, and call `finish` at the end. The config's rules
    that keep, drop and rename classes are applied on the way. A record that cannot be used
    becomes a finding. Geometry is checked elsewhere, once the images' sizes are known.

    Args:
        path: the label file, or the folder of the label files, for messages.
        findings: the list to which faults are added.
        needs_keypoints: whether the model predicts keypoints, so that bad ones are errors.
    """

    def __init__(self, path: Path, config: DataConfig, findings: Findings, needs_keypoints: bool = False) -> None:
        self.path = path
        self.config = config
        self.findings = findings
        self.box_format = config.box_format  # of the entries' boxes
        self.in_fractions = False  # a reader sets it if coordinates run from 0 to 1

        self.class_keys: set[str] = set()  # the names and ids that the config's rules may refer to
        self._states_image_ids = self._states_category_ids = True  # until one is made up
        self._listed_names: dict[Id, str] = {}  # as in the file
        self._ids_by_name: dict[str, Id] = {}
        self._categories: dict[Id, str] = {}  # after the rules
        self._category_positions: dict[Id | None, int | None] = {}  # None: dropped by a rule

        self.images: list[ImageEntry] = []
        self._image_positions: dict[Id, int | None] = {}  # None: listed, but unusable
        self.coverages: dict[Id, Coverage] = {}  # by image id, where the file limits an image's labels
        self._annotated: set[Id] = set()  # the images that have objects, also of classes that a rule drops

        self._pending: list[tuple[Entry, int, int]] = []  # with the image's and category's position
        self._pending_angles: dict[int, float] = {}  # of the rotated boxes, by position in `_pending`
        self._rotated: dict[int, Sequence[float]] = {}  # the corners of the rotated boxes, by the object's position
        self._chunks: list[Objects] = []
        self._masks = GrowingTable()
        self.keypoints = KeypointTable()
        self._needs_keypoints = needs_keypoints

    @contextmanager
    def noting(self, code: str, where: object) -> Iterator[None]:
        """Turn a fault in the values that the block parses into a finding of kind `code`."""
        try:
            yield
        except KeyError as error:
            self.findings.add(code, f"{where}: {error.args[0]} is missing")
        except ValueError as error:
            self.findings.add(code, f"{where}: {error}")
        except (TypeError, AttributeError, IndexError) as error:
            self.findings.add(code, f"{where}: it is not laid out as the format says ({error})")

    def add_category(self, id: Id, name: str) -> None:
        """Add a category that the file lists with an id. Adding it again does nothing."""
        name = unicodedata.normalize("NFC", name)
        if id in self._listed_names:
            known_name = self._listed_names[id]
            if known_name != name:
                example = f"{self.path}: {id} is both {known_name!r} and {name!r}"
                self.findings.add("duplicate_category_id", example)
            return

        first_id = self._ids_by_name.setdefault(name, id)
        if first_id != id:
            example = f"{self.path}: category {id} is another {name!r}"
            self.findings.add("shared_class_name", example)
        self._listed_names[id] = name
        self._apply_rules(id, name)

    def category_named(self, name: str) -> Id:
        """The id of the class `name`, which is added if new. For formats without class ids."""
        name = unicodedata.normalize("NFC", name)
        if name not in self._ids_by_name:
            id = next(id for id in count(len(self._listed_names) + 1) if id not in self._category_positions)
            self._listed_names[id] = name
            self._ids_by_name[name] = id
            self._apply_rules(id, name, by_id=False)
            self._states_category_ids = False
        return self._ids_by_name[name]

    def add_image(self, image: ImageEntry) -> None:
        """Add an image that the file lists with an id."""
        if image.id in self._image_positions:
            self._note_repeated_id(image)
            return

        self._image_positions[image.id] = len(self.images)
        self.images.append(image)
        if image.size and is_too_large(image.size):
            if is_tiff(Path(image.file_name)) and has_rasterio() and max(image.size) <= MAX_SIDE:
                return  # a mosaic, which is read in blocks
            height, width = image.size
            self.findings.add("image_too_large", f"{image.place()} is listed as {width} x {height}")
            self._image_positions[image.id] = None

    def new_image(self, source: Path, *names: str, size: Size | None = None) -> ImageEntry:
        """Add an image under the next id, and return it. For formats without image ids.

        `source` is its label file, and `names` are the file names to look for, best first.
        """
        image = ImageEntry(len(self.images) + 1, names[0], size, source, names[1:])
        self.add_image(image)
        self._states_image_ids = False
        return image

    def add_object(self, entry: Entry, angle: float = 0, corners: Sequence[float] = ()) -> None:
        """Add an object, unless its image is unusable or a rule drops its class.

        Its box may be rotated about its centre by `angle` radians, or enclose a rotated box with these `corners`.
        """
        self._annotated.add(entry.image_id)
        image = self._image_positions.get(entry.image_id, UNLISTED)
        if image is None:
            return
        if image == UNLISTED:
            example = f"{self.path}: annotation {entry.id} is in image {entry.image_id}"
            self.findings.add("unknown_image", example)
            return

        category = self._category_positions.get(entry.category_id, UNLISTED)
        if category == UNLISTED:
            category = self._resolve_unlisted_category(entry, self.images[image])
        if category is None:
            return
        if entry.keypoints and not self._add_keypoints(entry):
            return

        if angle:
            self._pending_angles[len(self._pending)] = angle
        if corners:
            self._rotated[self._next_row] = corners
        self._pending.append((entry, image, category))
        if len(self._pending) == CHUNK_SIZE:
            self._pack_pending()

    @property
    def _next_row(self) -> int:
        return CHUNK_SIZE * len(self._chunks) + len(self._pending)

    def examined(self) -> set[Id]:
        """The images that somebody has evidently looked at: they have objects, or say which classes they lack."""
        return self._annotated | self.coverages.keys()

    def place(self, id: Id, image_id: Id) -> str:
        """Describe where the annotation `id` is, for a message."""
        image = self._image_positions.get(image_id)
        if image is None:
            return f"{self.path}: annotation {id}"
        return place_of(id, self.images[image])

    def finish(self) -> Annotations:
        """Pack all that was added, without unusable images and objects that have no shape."""
        self._pack_pending()
        objects = Objects.join(self._chunks)
        masks = self._masks.finish()
        self._chunks.clear()

        skeleton, keypoints = self.keypoints.finish(len(objects))
        mask_rows = np.arange(len(objects), dtype=np.int32)
        objects = replace(objects, mask=mask_rows, keypoints=keypoints)
        whole = Annotations(self.path, self._categories, self.images, objects, masks, skeleton)
        whole = replace(whole, states_image_ids=self._states_image_ids, states_category_ids=self._states_category_ids)
        self._note_coverages(whole)
        whole = self._with_rotated_boxes(whole)

        is_shapeless = np.isnan(objects.boxes[:, 0])
        self.findings.add_each("bad_box", is_shapeless, lambda row: f"{whole.place(row)}: it has neither box nor mask")
        is_usable = [self._image_positions[image.id] is not None for image in self.images]
        return whole.with_objects(~is_shapeless).with_images(is_usable)

    def _with_rotated_boxes(self, annotations: Annotations) -> Annotations:
        """Make every box its object's mask, which is how rotated boxes are learnt; unless there are real masks."""
        objects = annotations.objects
        # After a quarter turn a box is upright again.
        slanted = [row for row, (x0, y0, x1, y1, *_) in self._rotated.items() if abs((x1 - x0) * (y1 - y0)) > 1e-12]
        if len(slanted) <= LEAST_ROTATED * len(objects) or objects.has_mask.any():
            for row in sorted(slanted):
                self.findings.add("turned_box", annotations.place(row))
            return annotations

        upright = (outlines.rectangle(*corners) for corners in np.nan_to_num(objects.corners).tolist())
        masks, measures = pack_masks([[self._rotated.get(row, corners)] for row, corners in enumerate(upright)])
        extent, outline = measures.extent.astype(np.float32), measures.outline.astype(np.float32)
        return replace(annotations, objects=replace(objects, extent=extent, outline=outline), masks=masks)

    def _note_coverages(self, annotations: Annotations) -> None:
        if not self.coverages or self.config.labelled_classes == "all":
            return
        _fill_in_labelled(annotations, self.coverages)

        class_count = len(annotations.first_ids())
        sets = [image.labelled for image in self.images if image.labelled is not None]
        partial_count = sum(len(labelled) < class_count for labelled in sets)
        if partial_count:
            self.findings.add("federated_labels", f"{self.path}: {partial_count} of {len(self.images)} images")

    def _note_repeated_id(self, image: ImageEntry) -> None:
        position = self._image_positions[image.id]
        if position is None:
            return
        known = self.images[position]
        if known.file_name == image.file_name:
            self.findings.add("duplicate_image", image.place())
        else:
            self.findings.add("duplicate_image_id", f"{known.place()} is also {image.file_name}")
            self._image_positions[image.id] = None

    def _add_keypoints(self, entry: Entry) -> bool:
        """Return whether the object is kept: bad keypoints do not harm a model without them."""
        try:
            self.keypoints.add(self._next_row, entry.category_id, values.parse_keypoints(entry.keypoints))
        except ValueError as error:
            code = "bad_keypoints" if self._needs_keypoints else "unusable_keypoints"
            self.findings.add(code, f"{self.place(entry.id, entry.image_id)}: {error}")
            return not self._needs_keypoints
        return True

    def _apply_rules(self, id: Id, name: str | None, by_id: bool = True) -> None:
        """Keep, drop or rename a category as the config says, by its name or else its id."""
        config = self.config
        keys = [name] if name else []
        if by_id:
            keys.append(str(id))

        new_names = [config.rename_classes[key] for key in keys if key in config.rename_classes]
        new_name = new_names[0] if new_names else name
        if new_name and config.keep_classes:
            keys.append(new_name)
        self.class_keys.update(keys)

        is_kept = not config.keep_classes or any(key in config.keep_classes for key in keys)
        if not is_kept and new_name and config.merge_similar_classes:  # or its objects would become background
            is_kept = bool(match_names(config.keep_classes, [new_name]))
        is_dropped = any(key in config.drop_classes for key in keys)
        if is_dropped or not is_kept:
            self._category_positions[id] = None
        elif new_name:
            self._category_positions[id] = len(self._categories)
            self._categories[id] = new_name

    def _resolve_unlisted_category(self, entry: Entry, image: ImageEntry) -> int | None:
        """For an object whose category is not listed: the position that the config's rules give it, if any."""
        id = entry.category_id
        default_class = self.config.default_class
        default_id = self._ids_by_name.get(default_class or "")
        file_lists_categories = bool(self._listed_names.keys() - {default_id})

        if id is not None:
            self._apply_rules(id, None)
            if id in self._category_positions:
                return self._category_positions[id]

        has_no_class = id is None or not file_lists_categories
        if has_no_class and default_class:
            return self._category_positions[self.category_named(default_class)]

        code = "no_class" if has_no_class else "unknown_category"
        category = "no class" if id is None else f"category {id}"
        self.findings.add(code, f"{place_of(entry.id, image)} has {category}")
        return None

    def _pack_pending(self) -> None:
        """Turn the pending objects into one chunk of arrays."""
        pending, self._pending = self._pending, []
        entries = [entry for entry, _, _ in pending]

        masks, measures = pack_masks([entry.segmentation for entry in entries])
        self.findings.add_each(
            "degenerate_polygon",
            measures.lost_parts,
            lambda row: self.place(entries[row].id, entries[row].image_id),
        )

        written_boxes = np.array([entry.bbox for entry in entries], np.float64).reshape(-1, 4)
        boxes = as_xywh(written_boxes, self.box_format)
        while self._pending_angles:
            row, angle = self._pending_angles.popitem()
            x, y, width, height = boxes[row].tolist()
            if width >= 0 and height >= 0:  # a missing or a bad box is dealt with later
                corners = outlines.rotated_rectangle(x + width / 2, y + height / 2, width, height, angle)
                self._rotated[self._next_row + row] = corners
                boxes[row] = outlines.enclosing_box(corners)
        boxes = np.where(np.isnan(boxes), as_xywh(measures.extent, "xyxy"), boxes)
        is_stray_click = np.isnan(boxes[:, 0]) & measures.lost_parts
        boxes[is_stray_click] = 0  # an empty box, not a missing one

        # The area decides only whether an object is scored as small, medium or large.
        has_no_mask = np.isnan(measures.extent[:, 0])
        measured_area = np.where(has_no_mask, abs(boxes[:, 2:].prod(1)), measures.area)
        written_area = np.array([entry.area for entry in entries], np.float64)
        needs_measuring = (written_area < 0) | (self.config.coordinates == "fractions")

        is_crowd = np.array([entry.iscrowd for entry in entries], bool)
        objects = Objects(
            ids=_id_array([entry.id for entry in entries]),
            image=np.array([image for _, image, _ in pending], np.int32),
            category=np.array([category for _, _, category in pending], np.int32),
            boxes=boxes,
            area=np.where(needs_measuring, measured_area, written_area),
            crowd=is_crowd & (self.config.crowds == "ignore"),
            mask=np.zeros(len(entries), np.int32),  # `finish` fills in this and the keypoints
            extent=measures.extent.astype(np.float32),
            outline=measures.outline.astype(np.float32),
            keypoints=np.zeros((len(entries), 0, 3), np.float32),
            model_confidence=np.array([entry.model_confidence for entry in entries], np.float32),
        )
        self._chunks.append(objects)
        self._masks.append(masks)


def as_xywh(boxes: np.ndarray, format: str | None) -> np.ndarray:
    """Convert boxes [N, 4] from a `data.box_format` to x, y, width, height. None means xywh."""
    boxes = boxes.clip(-1e15, 1e15)  # so that areas stay finite
    return np.column_stack(outlines.to_xywh(boxes.T, format))


def _id_array(ids: list[Id]) -> np.ndarray:
    fits_int64 = all(type(id) is int and abs(id) < 2**63 for id in ids)
    return np.array(ids, np.int64 if fits_int64 else object)


def _fill_in_labelled(annotations: Annotations, coverages: Mapping[Id, Coverage]) -> None:
    """Set `labelled` in the images that have a coverage, which is given by image id."""
    categories = annotations.categories
    category_counts = Counter(categories.values())

    @cache  # so that images share their sets
    def names_within(ids: frozenset[Id]) -> frozenset[str]:
        """If several categories are merged into one class, the image must be labelled for all of them."""
        counts = Counter(categories[id] for id in ids if id in categories)
        return frozenset(name for name, found in counts.items() if found == category_counts[name])

    @cache
    def names_without(ids: frozenset[Id]) -> frozenset[str] | None:
        names = {categories[id] for id in ids if id in categories}
        return frozenset(category_counts.keys() - names) if names else None

    present = categories_by_image(annotations)
    for position, image in enumerate(annotations.images):
        coverage = coverages.get(image.id)
        if coverage is None:
            continue
        incomplete = frozenset(coverage.incomplete)
        if coverage.absent is None:
            image.labelled = names_without(incomplete)
        else:
            image.labelled = names_within(frozenset([*coverage.absent, *present[position]]) - incomplete)


def categories_by_image(annotations: Annotations) -> dict[int, set[Id]]:
    """The ids of the categories that have objects, by the image's position."""
    ids = list(annotations.categories)
    objects = annotations.objects
    present: dict[int, set[Id]] = defaultdict(set)
    for image, category in zip(objects.image.tolist(), objects.category.tolist(), strict=True):
        present[image].add(ids[category])
    return present
