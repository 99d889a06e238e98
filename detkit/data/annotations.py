"""What a reader makes of an annotation file, whatever its format."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from detkit.structures.category import Category, Id
from detkit.structures.masks import Mask, Size

Xywh = tuple[float, float, float, float]


@dataclass(frozen=True, slots=True)
class ObjectEntry:
    id: Id
    category: Id
    box: Xywh  # as in the file, so that scores equal pycocotools' to the last digit
    area: float
    crowd: bool
    mask: Mask | None


@dataclass(slots=True)
class ImageEntry:
    id: Id
    file_name: str
    size: Size | None  # as listed, or else as found on disk
    url: str = ""
    path: Path | None = None  # once it is found on disk
    digest: bytes = b""  # of the file, once it is read
    objects: list[ObjectEntry] = field(default_factory=list)


@dataclass
class Annotations:
    path: Path
    categories: dict[Id, str]
    images: list[ImageEntry]

    def objects(self) -> Iterator[tuple[ImageEntry, ObjectEntry]]:
        return ((image, entry) for image in self.images for entry in image.objects)

    def has_masks(self) -> bool:
        return any(entry.mask and not entry.crowd for _, entry in self.objects())

    def place(self, image: ImageEntry, entry: ObjectEntry | None = None) -> str:
        """Names an image or an object for a message."""
        annotation = f"annotation {entry.id} in " if entry else ""
        return f"{self.path}: {annotation}image {image.id} ({image.file_name})"

    def classes(self) -> list[Category]:
        """The classes that have objects, in the file's order. Categories that share a name are one class."""
        used = {self.categories[entry.category] for _, entry in self.objects()}
        return [Category(id, name) for name, id in self._first_ids().items() if name in used]

    def merged_by_name(self) -> Annotations:
        """A copy in which the categories that share a name all have the first one's id."""
        ids = self._first_ids()
        images = [
            replace(image, objects=[replace(e, category=ids[self.categories[e.category]]) for e in image.objects])
            for image in self.images
        ]
        return Annotations(self.path, {id: name for name, id in ids.items()}, images)

    def _first_ids(self) -> dict[str, Id]:
        ids: dict[str, Id] = {}
        for id, name in self.categories.items():
            ids.setdefault(name, id)
        return ids
