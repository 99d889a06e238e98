"""What a reader makes of a split's labels, whatever their format. Objects are columns, since there can be millions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detkit.data.mask_table import MaskTable
from detkit.structures.category import Category, Id
from detkit.structures.keypoints import Skeleton, rearranged
from detkit.structures.masks import Mask, Size

Xywh = tuple[float, float, float, float]


@dataclass(slots=True)
class ImageEntry:
    id: Id
    file_name: str
    size: Size | None  # as listed, or else as found on disk
    source: Path  # the file that holds its labels
    other_names: tuple[str, ...] = ()  # to look for, if `file_name` is not found
    path: Path | None = None  # once it is found on disk
    digest: str = ""  # of the file, once it is read
    in_fractions: bool = False  # its labels were given as fractions of its size

    def place(self) -> str:
        return f"{self.source}: image {self.id} ({self.file_name})"


@dataclass(frozen=True, eq=False)
class Objects:
    """N objects, in the file's order. One index filters every column."""

    ids: np.ndarray  # int64 or object [N]: the annotations' own
    image: np.ndarray  # int32 [N]: positions in the images
    category: np.ndarray  # int32 [N]: positions in the categories
    boxes: np.ndarray  # float64 [N, 4]: x, y, width and height as in the file, so that scores equal pycocotools'
    area: np.ndarray  # float64 [N]
    crowd: np.ndarray  # bool [N]
    mask: np.ndarray  # int32 [N]: rows of the mask table
    extent: np.ndarray  # float32 [N, 4]: the mask's, as corners; NaN without a mask
    outline: np.ndarray  # float32 [N]: the polygons' length
    keypoints: np.ndarray  # float32 [N, P, 3], in the order of the skeleton's names

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: np.ndarray | slice) -> Objects:
        if isinstance(index, np.ndarray) and index.dtype == bool and index.all():
            return self
        return Objects(*(getattr(self, one.name)[index] for one in fields(self)))

    @classmethod
    def join(cls, lots: Sequence[Objects]) -> Objects:
        return cls(*(np.concatenate([getattr(lot, one.name) for lot in lots]) for one in fields(cls)))

    @property
    def has_mask(self) -> np.ndarray:
        return ~np.isnan(self.extent[:, 0])

    @property
    def corners(self) -> np.ndarray:
        return np.hstack([self.boxes[:, :2], self.boxes[:, :2] + self.boxes[:, 2:]])


class ObjectEntry(NamedTuple):
    id: Id
    category: Id
    box: Xywh
    area: float
    crowd: bool
    mask: Mask | None
    keypoints: np.ndarray  # [P, 3]


@dataclass(frozen=True, eq=False)
class Annotations:
    path: Path
    categories: dict[Id, str]
    images: list[ImageEntry]
    objects: Objects
    masks: MaskTable
    skeleton: Skeleton = field(default_factory=Skeleton)

    def entries(self) -> Iterator[tuple[ImageEntry, ObjectEntry]]:
        """The objects one by one, for code that is in no hurry."""
        ids, objects = list(self.categories), self.objects
        columns = (
            objects.ids,
            objects.image,
            objects.category,
            objects.boxes,
            objects.area,
            objects.crowd,
            objects.mask,
        )
        rows = zip(*(column.tolist() for column in columns), objects.keypoints, strict=True)
        for id, image, category, box, area, crowd, mask, points in rows:
            yield self.images[image], ObjectEntry(id, ids[category], tuple(box), area, crowd, self.masks[mask], points)

    def describe(self) -> str:
        return f"{self.path}: {len(self.images)} images, {len(self.objects)} objects"

    def has_masks(self) -> bool:
        return bool((self.objects.has_mask & ~self.objects.crowd).any())

    def has_keypoints(self) -> bool:
        return bool(self.objects.keypoints[~self.objects.crowd, :, 2].any())

    def limits(self) -> np.ndarray:
        """The width and height of each object's image, [N, 2]; infinite where they are not known."""
        sizes = np.array([image.size or (np.inf, np.inf) for image in self.images], np.float64).reshape(-1, 2)
        return sizes[self.objects.image, ::-1]

    def place(self, row: int) -> str:
        """Names an object for a message."""
        return place_of(self.objects.ids[row], self.images[self.objects.image[row]])

    def class_counts(self) -> dict[str, int]:
        """Objects by name, in the file's order. Categories that share a name are one class."""
        counts = dict.fromkeys(self.categories.values(), 0)
        by_category = np.bincount(self.objects.category, minlength=len(self.categories)).tolist()
        for name, count in zip(self.categories.values(), by_category, strict=True):
            counts[name] += count
        return counts

    def classes(self) -> list[Category]:
        """The classes that have objects."""
        counts = self.class_counts()
        return [Category(id, name) for name, id in self.first_ids().items() if counts[name]]

    def first_ids(self) -> dict[str, Id]:
        ids: dict[str, Id] = {}
        for id, name in self.categories.items():
            ids.setdefault(name, id)
        return ids

    def labels(self, names: Sequence[str]) -> np.ndarray:
        """Each object's position in `names`, int32 [N], or -1."""
        positions = {name: position for position, name in enumerate(names)}
        return np.array([positions.get(name, -1) for name in self.categories.values()], np.int32)[self.objects.category]

    def with_categories(self, ids: dict[str, Id]) -> Annotations:
        """The same objects, under categories that have these names and ids."""
        objects = replace(self.objects, category=self.labels(list(ids)))
        return replace(self, categories={id: name for name, id in ids.items()}, objects=objects)

    def with_skeleton(self, skeleton: Skeleton) -> Annotations:
        """The same objects, with these keypoints in this order."""
        keypoints = rearranged(self.objects.keypoints, self.skeleton.names, skeleton.names)
        return replace(self, objects=replace(self.objects, keypoints=keypoints), skeleton=skeleton)

    def with_objects(self, kept: np.ndarray) -> Annotations:
        return replace(self, objects=self.objects[kept])

    def with_images(self, kept: Sequence[bool] | np.ndarray) -> Annotations:
        """The images at which `kept` is true, with their objects."""
        kept = np.asarray(kept, bool)
        objects = self.objects[kept[self.objects.image]]
        objects = replace(objects, image=(kept.cumsum(dtype=np.int32) - 1)[objects.image])
        return replace(self, images=[self.images[index] for index in np.flatnonzero(kept)], objects=objects)


def place_of(id: Id, image: ImageEntry) -> str:
    return f"{image.source}: annotation {id} in image {image.id} ({image.file_name})"
