"""Reads a COCO annotation file. What cannot be read becomes a finding; geometry is checked elsewhere."""

import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from detkit.config.schema import DataConfig
from detkit.data.annotations import Annotations, ImageEntry, ObjectEntry, Xywh
from detkit.data.findings import Findings
from detkit.data.formats import coco_values as values
from detkit.structures.category import Id
from detkit.structures.masks import Mask

Row = dict[str, Any]


def read_coco(path: Path, config: DataConfig, findings: Findings) -> tuple[Annotations, set[str]] | None:
    """The file with the config's classes dropped and renamed, and the names and ids that rules may refer to."""
    try:
        document = values.read_json(path)
    except ValueError as error:
        findings.add("unreadable_file", f"{path}: {error}")
        return None
    if fault := _shape_fault(document):
        findings.add("not_a_dataset", f"{path}: {fault}")
        return None
    reader = _Reader(path, config, findings)
    for where, row in reader.rows(document, "categories"):
        reader.add_category(row, where)
    for where, row in reader.rows(document, "images"):
        reader.add_image(row, where)
    for where, row in reader.rows(document, "annotations"):
        reader.add_object(row, where)
    return reader.annotations, reader.class_keys


def _shape_fault(document: object) -> str | None:
    if isinstance(document, list):
        is_results = document and isinstance(document[0], dict) and "score" in document[0]
        return "it is a list of detections, for `detkit eval --detections`" if is_results else "it is a list"
    if not isinstance(document, dict) or "images" not in document:
        return "it has no `images`"
    for section in ("images", "annotations", "categories"):
        if not isinstance(document.get(section) or [], list):
            return f"its `{section}` is not a list"
    return None


class _Reader:
    def __init__(self, path: Path, config: DataConfig, findings: Findings) -> None:
        self.annotations = Annotations(path, {}, [])
        self.class_keys: set[str] = set()
        self._config, self._findings = config, findings
        self._listed: dict[Id, str] = {}
        self._dropped: set[Id] = set()
        self._by_id: dict[Id, ImageEntry] = {}
        self._object_ids: set[Id] = set()

    def rows(self, document: Row, section: str) -> Iterator[tuple[str, Row]]:
        for position, row in enumerate(document.get(section) or []):
            where = f"{section}[{position}]"
            if isinstance(row, dict):
                yield where, row
            else:
                self._found("bad_entry", f"{where} is not a JSON object")

    def add_category(self, row: Row, where: str) -> None:
        try:
            id = values.parse_id(row.get("id"), "id")
            name = unicodedata.normalize("NFC", str(values.parse_id(row.get("name"), "name")))
        except ValueError as error:
            self._found("bad_entry", f"{where}: {error}")
            return
        if id not in self._listed:
            if name in self._listed.values():
                self._found("shared_class_name", f"category {id} is another {name!r}")
            self._listed[id] = name
            self._apply_rules(id, name)
        elif self._listed[id] != name:
            self._found("duplicate_category_id", f"{id} is both {self._listed[id]!r} and {name!r}")

    def add_image(self, row: Row, where: str) -> None:
        try:
            image = _parse_image(row)
        except ValueError as error:
            self._found("bad_entry", f"{where}, id {row.get('id')}: {error}")
            return
        known = self._by_id.get(image.id)
        if known and known.file_name != image.file_name:
            self._found("duplicate_image_id", f"{image.id} is both {known.file_name} and {image.file_name}")
        elif known:
            self._found("duplicate_image", f"image {image.id} ({image.file_name})")
        else:
            self._by_id[image.id] = image
            self.annotations.images.append(image)

    def add_object(self, row: Row, where: str) -> None:
        try:
            id = where if row.get("id") in (None, "") else values.parse_id(row["id"], "id")
            image_id = values.parse_id(row.get("image_id"), "image_id")
            category = values.parse_id(row.get("category_id"), "category_id")
            crowd, ignore = (values.parse_flag(row.get(name), name) for name in ("iscrowd", "ignore"))
        except ValueError as error:
            self._found("bad_entry", f"annotation {row.get('id', where)}: {error}")
            return
        if (image := self._by_id.get(image_id)) is None:
            self._found("unknown_image", f"annotation {id} is in image {image_id}")
            return
        where = f"annotation {id} in image {image.id} ({image.file_name})"
        if id in self._object_ids:
            self._found("duplicate_annotation_id", where)
        self._object_ids.add(id)
        if self._is_kept(category, where) and (shape := self._shape(row, where)):
            if ignore and not crowd:
                self._found("ignore_flag", where)
            box, mask = shape
            image.objects.append(ObjectEntry(id, category, box, _area(row, box, mask), crowd or ignore, mask))

    def _apply_rules(self, id: Id, name: str | None) -> None:
        """Drop or rename a category as the config says, by its name or else its id."""
        keys = [str(id)] if name is None else [name, str(id)]
        self.class_keys.update(keys)
        renames = self._config.rename_classes
        if any(key in self._config.drop_classes for key in keys):
            self._dropped.add(id)
        elif new_name := next((renames[key] for key in keys if key in renames), name):
            self.annotations.categories[id] = new_name

    def _is_kept(self, category: Id, where: str) -> bool:
        if category not in self._listed:
            self._apply_rules(category, None)
        if category not in self.annotations.categories and category not in self._dropped:
            self._found("unknown_category", f"{where} has category {category}")
        return category in self.annotations.categories

    def _shape(self, row: Row, where: str) -> tuple[Xywh, Mask | None] | None:
        try:
            mask, dropped_parts = values.parse_mask(row.get("segmentation"))
        except ValueError as error:
            self._found("bad_mask", f"{where}: {error}")
            return None
        if dropped_parts:
            self._found("degenerate_polygon", where)
        try:
            return (values.box_of(mask) if mask and not row.get("bbox") else values.parse_box(row.get("bbox"))), mask
        except ValueError as error:
            self._found("bad_box", f"{where}: {error}")
            return None

    def _found(self, code: str, example: str) -> None:
        self._findings.add(code, f"{self.annotations.path}: {example}")


def _parse_image(row: Row) -> ImageEntry:
    url = str(row.get("coco_url") or "")
    file_name = str(row.get("file_name") or url.rpartition("/")[2])
    size = None
    if row.get("height") not in (None, "", 0) and row.get("width") not in (None, "", 0):
        size = values.parse_side(row["height"], "height"), values.parse_side(row["width"], "width")
    return ImageEntry(values.parse_id(row.get("id"), "id"), file_name, size, url)


def _area(row: Row, box: Xywh, mask: Mask | None) -> float:
    """The area decides only whether an object is scored as small, medium or large."""
    try:
        if (area := values.parse_number(row.get("area"), "area")) >= 0:
            return area
    except ValueError:
        pass
    return mask.area() if mask else abs(box[2] * box[3])
