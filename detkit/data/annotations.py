"""A split's labels in memory, whatever format they were read from.

Objects are stored as columns of arrays, since there can be millions of them.

An image may be labelled for only some classes, as in LVIS or after datasets are merged. It may then
show unlabelled objects of the others, so those are neither trained as background nor scored there.
"""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detkit.data.mask_table import MaskTable
from detkit.data.pixel_range import PixelFacts
from detkit.structures.category import Category, Id
from detkit.structures.keypoints import Skeleton, rearranged
from detkit.structures.masks import Mask, Polygons, Size

Xywh = tuple[float, float, float, float]
UNKNOWN_SIDE = 10_000  # assumed for a missing image, so that its objects can still be counted


@dataclass(slots=True)
class ImageEntry:
    """One image of a split. A reader creates it, and the image checks fill in the rest."""

    id: Id
    file_name: str
    size: Size | None  # as listed, or else as found on disk
    source: Path  # the file that holds its labels
    other_names: tuple[str, ...] = ()  # to look for, if `file_name` is not found
    path: Path | None = None  # once it is found on disk
    digest: str = ""  # the hash of the file, once it is read
    perceptual_hash: bytes = b""  # of its pixels, once it is read
    pixels: PixelFacts = field(default_factory=PixelFacts)  # its bands and values, once it is read
    in_fractions: bool = False  # its labels were given as fractions of its size
    video: str | None = None  # the id of the video that its labels say it is a frame of
    labelled: frozenset[str] | None = None  # the classes whose objects all have a label; None: every class
    copies: tuple[ImageEntry, ...] = ()  # the other entries for the same image, whose objects it has taken

    def is_labelled_for(self, name: str) -> bool:
        """Whether every object of the class `name` that it shows has a label."""
        return self.labelled is None or name in self.labelled

    def place(self) -> str:
        """Name the image for a message."""
        return f"{self.source}: image {self.id} ({self.file_name})"


@dataclass(frozen=True, eq=False)
class Objects:
    """The N labelled objects of a split, in the file's order. One index filters every column."""

    ids: np.ndarray  # int64 or object [N]: the annotations' own ids
    image: np.ndarray  # int32 [N]: positions in the images
    category: np.ndarray  # int32 [N]: positions in the categories
    # float64 [N, 4]: x, y, width and height as in the file, so that scores equal pycocotools'
    boxes: np.ndarray
    area: np.ndarray  # float64 [N]
    crowd: np.ndarray  # bool [N]
    mask: np.ndarray  # int32 [N]: rows of the mask table
    extent: np.ndarray  # float32 [N, 4]: the mask's bounds, x0 y0 x1 y1; NaN without a mask
    outline: np.ndarray  # float32 [N]: the length of the mask's polygons
    keypoints: np.ndarray  # float32 [N, P, 3], in the order of the skeleton's names
    model_confidence: np.ndarray  # float32 [N]: if a model has made the label or its mask; else NaN

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: np.ndarray | slice) -> Objects:
        keeps_all = isinstance(index, np.ndarray) and index.dtype == bool and index.all()
        if keeps_all:  # the usual case in the checks, where a copy would double the memory
            return self
        return Objects(*(getattr(self, column.name)[index] for column in fields(self)))

    @classmethod
    def join(cls, tables: Sequence[Objects]) -> Objects:
        """Concatenate tables. The caller has already offset their `image` and `mask` columns."""
        return cls(*(np.concatenate([getattr(table, column.name) for table in tables]) for column in fields(cls)))

    @property
    def has_mask(self) -> np.ndarray:
        """Which objects have a mask, bool [N]."""
        return ~np.isnan(self.extent[:, 0])

    @property
    def corners(self) -> np.ndarray:
        """The boxes as x0 y0 x1 y1, float64 [N, 4]."""
        top_left = self.boxes[:, :2]
        return np.hstack([top_left, top_left + self.boxes[:, 2:]])


class ObjectEntry(NamedTuple):
    """One row of `Objects` as Python values, with its category's id and its mask looked up."""

    id: Id
    category: Id
    box: Xywh
    area: float
    crowd: bool
    mask: Mask | None
    keypoints: np.ndarray  # [P, 3]
    model_confidence: float


@dataclass(frozen=True, eq=False)
class Annotations:
    """The labels of one split: its categories, images, objects and masks.

    A category is an id that the file lists. A class is a name, so categories that share a name are
    one class. The `with_` methods return a changed copy. N is the number of objects.
    """

    path: Path
    categories: dict[Id, str]  # names by id, in the file's order
    images: list[ImageEntry]
    objects: Objects
    masks: MaskTable
    skeleton: Skeleton = field(default_factory=Skeleton)
    is_held_out: bool = False  # detkit took this split out of the training data
    left_out: tuple[ImageEntry, ...] = ()  # not labelled yet, or learnt by the weights. They are not scored
    merged_ids: dict[Id, Id] = field(default_factory=dict)  # for each category that was merged into another, that one
    # Whether the labels state these ids. If not, detkit has made them up, and no other program knows them.
    states_image_ids: bool = False
    states_category_ids: bool = False

    def entries(self) -> Iterator[tuple[ImageEntry, ObjectEntry]]:
        """Each object with its image, one by one. Much slower than working on the columns."""
        category_ids = list(self.categories)
        objects = self.objects
        rows = zip(
            objects.ids.tolist(),
            objects.image.tolist(),
            objects.category.tolist(),
            objects.boxes.tolist(),
            objects.area.tolist(),
            objects.crowd.tolist(),
            objects.mask.tolist(),
            objects.keypoints,
            objects.model_confidence.tolist(),
            strict=True,
        )
        for id, image, category, box, area, crowd, mask_row, *rest in rows:
            entry = ObjectEntry(id, category_ids[category], tuple(box), area, crowd, self.masks[mask_row], *rest)
            yield self.images[image], entry

    def describe(self) -> str:
        """The path and the counts, for a message."""
        counts = f"{self.path}: {len(self.images)} images, {len(self.objects)} objects"
        by_model = np.isfinite(self.objects.model_confidence).sum()
        return f"{counts} ({by_model} model-labelled)" if by_model else counts

    def has_masks(self) -> bool:
        """Whether any object has a mask. Crowd regions do not count."""
        return bool((self.objects.has_mask & ~self.objects.crowd).any())

    def has_rotated_boxes(self) -> bool:
        """Whether most masks are boxes, with four corners and about parallel sides, and some are not upright."""
        rows = self.objects.mask[self.objects.has_mask & ~self.objects.crowd]
        sampled = [self.masks[row] for row in rows[:: 1 + len(rows) // 500].tolist()]
        outlines = [mask.parts[0] for mask in sampled if isinstance(mask, Polygons) and len(mask.parts) == 1]
        corners = np.array([outline for outline in outlines if len(outline) == 4]).reshape(-1, 4, 2)
        diagonals_miss = np.linalg.norm(corners[:, 0] + corners[:, 2] - corners[:, 1] - corners[:, 3], axis=1)
        boxes = corners[diagonals_miss <= 0.2 * np.ptp(corners, axis=1).max(1)]
        is_slanted = abs(boxes[:, 1] - boxes[:, 0]).min(1) > 0.5
        return len(boxes) > len(sampled) / 2 and bool(is_slanted.any())

    def images_with_masks(self) -> np.ndarray:
        """Which images have an object with a mask, bool [images]. Crowd regions do not count."""
        images = self.objects.image[self.objects.has_mask & ~self.objects.crowd]
        return np.bincount(images, minlength=len(self.images)) > 0

    def has_keypoints(self) -> bool:
        """Whether any object has a labelled keypoint. Crowd regions do not count."""
        visibility = self.objects.keypoints[~self.objects.crowd, :, 2]
        return bool(visibility.any())

    def limits(self) -> np.ndarray:
        """The width and height of each object's image, float64 [N, 2]; infinite where unknown."""
        unknown = (np.inf, np.inf)
        sizes = np.array([image.size or unknown for image in self.images], np.float64)
        return sizes.reshape(-1, 2)[self.objects.image, ::-1]

    def place(self, row: int) -> str:
        """Name the object in `row` for a message."""
        image = self.images[self.objects.image[row]]
        return place_of(self.objects.ids[row], image)

    def class_counts(self) -> dict[str, int]:
        """The number of objects of each class, by name, in the file's order."""
        names = self.categories.values()
        by_category = np.bincount(self.objects.category, minlength=len(names)).tolist()

        counts = dict.fromkeys(names, 0)
        for name, count in zip(names, by_category, strict=True):
            counts[name] += count
        return counts

    def classes(self) -> list[Category]:
        """The classes that have objects, in the file's order."""
        counts = self.class_counts()
        return [Category(id, name) for name, id in self.first_ids().items() if counts[name]]

    def first_ids(self) -> dict[str, Id]:
        """For each class name, the id of the first category that has it."""
        ids: dict[str, Id] = {}
        for id, name in self.categories.items():
            ids.setdefault(name, id)
        return ids

    def labels(self, names: Sequence[str]) -> np.ndarray:
        """The position of each object's class in `names`, int32 [N]; -1 where it is not there."""
        positions = {name: position for position, name in enumerate(names)}
        by_category = [positions.get(name, -1) for name in self.categories.values()]
        return np.array(by_category, np.int32)[self.objects.category]

    def with_categories(self, ids: dict[str, Id]) -> Annotations:
        """The same objects, under categories that have these names and ids."""
        categories = {id: name for name, id in ids.items()}
        objects = replace(self.objects, category=self.labels(list(ids)))
        return replace(self, categories=categories, objects=objects)

    def with_skeleton(self, skeleton: Skeleton) -> Annotations:
        """The same objects, with this skeleton's keypoints in its order."""
        keypoints = rearranged(self.objects.keypoints, self.skeleton.names, skeleton.names)
        objects = replace(self.objects, keypoints=keypoints)
        return replace(self, objects=objects, skeleton=skeleton)

    def with_objects(self, kept: np.ndarray) -> Annotations:
        """Only the objects at which `kept` [N] is true. Every image stays."""
        return replace(self, objects=self.objects[kept])

    def with_images(self, kept: Sequence[bool] | np.ndarray) -> Annotations:
        """Only the images at which `kept` [images] is true, with their objects."""
        kept = np.asarray(kept, bool)
        images = [self.images[index] for index in np.flatnonzero(kept)]
        new_positions = kept.cumsum(dtype=np.int32) - 1

        objects = self.objects[kept[self.objects.image]]
        objects = replace(objects, image=new_positions[objects.image])
        return replace(self, images=images, objects=objects)


def place_of(id: Id, image: ImageEntry) -> str:
    """Name the annotation `id` of `image` for a message."""
    return f"{image.source}: annotation {id} in image {image.id} ({image.file_name})"


def to_pixels(annotations: Annotations) -> Annotations:
    """Convert labels from fractions of their image, as YOLO's are, into pixels. Sets each `in_fractions`."""
    for image in annotations.images:
        image.in_fractions = True

    objects = annotations.objects
    factors = np.nan_to_num(annotations.limits(), posinf=UNKNOWN_SIDE)  # [N, 2]: on x and on y
    keypoint_factors = np.c_[factors, np.ones(len(factors))]  # [N, 3]: the visibility stays
    table_factors = np.ones((len(annotations.masks), 2))
    table_factors[objects.mask] = factors

    # An RLE mask is in pixels already, and so is a box that was derived from one.
    is_rle = annotations.masks.rle_sizes[objects.mask, :1] > 0  # [N, 1]
    mask_factors = np.where(is_rle, 1, factors)
    box_factors = np.where(is_rle & (objects.boxes[:, 2:] >= 1), 1, factors)

    objects = replace(
        objects,
        boxes=objects.boxes * np.tile(box_factors, 2),
        keypoints=(objects.keypoints * keypoint_factors[:, None]).astype(np.float32),
        area=objects.area * mask_factors.prod(1),
        extent=(objects.extent * np.tile(mask_factors, 2)).astype(np.float32),
        outline=(objects.outline * mask_factors.max(1, initial=0)).astype(np.float32),
    )
    return replace(annotations, objects=objects, masks=annotations.masks.scaled(table_factors))


def is_partial(annotations: Annotations) -> bool:
    """Whether any image is labelled for only some classes."""
    return any(image.labelled is not None for image in annotations.images)


def labelled_only_for(annotations: Annotations, names: Iterable[str]) -> Annotations:
    """A copy in which no image is labelled for any class but `names`."""
    allowed = frozenset(names)

    @cache  # so that images go on sharing their sets
    def narrowed(labelled: frozenset[str] | None) -> frozenset[str]:
        return allowed if labelled is None else labelled & allowed

    images = [replace(image, labelled=narrowed(image.labelled)) for image in annotations.images]
    return replace(annotations, images=images)


def unlabelled_counts(images: Sequence[ImageEntry], names: Collection[str]) -> dict[str, int]:
    """For each class, the number of images that are not labelled for it."""
    uses = Counter(image.labelled for image in images if image.labelled is not None)
    labelled_counts: Counter[str] = Counter()
    for labelled, count in uses.items():
        labelled_counts.update(dict.fromkeys(labelled, count))

    partial_images = uses.total()
    return {name: partial_images - labelled_counts[name] for name in names}


class UnlabelledClasses:
    """Each image's `Sample.unlabelled`, for a model whose classes have the `names`.

    Images x classes would be too large with thousands of classes, so it holds each distinct set of
    labelled classes once. Those are in flat arrays, which the loader's workers share.
    """

    def __init__(self, images: Sequence[ImageEntry], names: Sequence[str]) -> None:
        positions = {name: position for position, name in enumerate(names)}
        distinct = dict.fromkeys(image.labelled for image in images)
        rows = {labelled: row for row, labelled in enumerate(distinct)}
        label_lists = [
            range(len(names)) if labelled is None else [positions[name] for name in labelled if name in positions]
            for labelled in distinct
        ]

        self._classes = len(names)
        self._is_partial = any(len(labels) < len(names) for labels in label_lists)
        self._rows = np.array([rows[image.labelled] for image in images], np.int32)
        self._starts = np.cumsum([0, *map(len, label_lists)])
        self._labels = np.fromiter((label for labels in label_lists for label in labels), np.int32)

    def __getitem__(self, index: int) -> np.ndarray | None:
        """bool [K]. It is None for every image or for none, so that all of a run's batches have the same fields."""
        if not self._is_partial:
            return None
        row = self._rows[index]
        unlabelled = np.ones(self._classes, bool)
        unlabelled[self._labels[self._starts[row] : self._starts[row + 1]]] = False
        return unlabelled


class Fingerprint(NamedTuple):
    """A split's counts and a hash of its content, to detect that it has changed between two runs."""

    images: int
    objects: int
    digest: str

    @classmethod
    def of(cls, annotations: Annotations) -> Fingerprint:
        """Hash the images' content and the labels, but no paths, so a dataset may move."""
        objects = annotations.objects
        class_names = sorted(annotations.first_ids())
        image_digests = [image.digest for image in annotations.images]
        digest = hashlib.sha256(ascii([class_names, image_digests]).encode())

        columns = (
            objects.image,
            annotations.labels(class_names),
            objects.boxes,
            objects.crowd,
            objects.extent,
            objects.keypoints,
            np.concatenate([objects.area, objects.outline]),  # they change when a mask is redrawn
        )
        for column in columns:
            digest.update(np.ascontiguousarray(column).tobytes())
        if is_partial(annotations):
            digest.update(ascii(unlabelled_counts(annotations.images, class_names)).encode())
        return cls(len(annotations.images), len(objects), digest.hexdigest()[:16])

    def describe(self) -> str:
        """The counts, for a message."""
        return f"{self.images} images with {self.objects} objects"
