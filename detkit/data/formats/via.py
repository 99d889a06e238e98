"""The VGG Image Annotator (VIA) 1 and 2: one JSON file of regions, an export or a whole project."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detkit.data.formats.common import outlines, values
from detkit.data.formats.common.builder import Builder, Entry
from detkit.data.formats.label_files import LabelFiles
from detkit.errors import abridge, suggest
from detkit.structures.category import Id


class _Region(NamedTuple):
    number: int  # within its image, from 1
    image_id: Id
    shape: Any
    attributes: dict[str, Any]


def read(labels: LabelFiles, builder: Builder) -> None:
    """Add the content of one VIA file to `builder`."""
    (path,) = labels.files
    document = values.parse_object(values.read_json(path))
    rows = values.parse_object(document.get("_via_img_metadata", document))

    regions: list[_Region] = []
    for key, row in rows.items():
        with builder.noting("bad_entry", f"{path}: {key}"):
            regions += _add_image(row, path, builder)

    attribute = _class_attribute(regions, builder)
    if attribute is None:
        return
    for region in regions:
        where = builder.place(region.number, region.image_id)
        with builder.noting("bad_entry", where):
            if _kind(region.shape) == "point":
                builder.findings.add("not_an_object", f"{where}: a point")
                continue
            _add_object(region, attribute, builder)
            if _is_open_line(region.shape):
                builder.findings.add("open_outline", where)


def _add_image(row: Any, path: Path, builder: Builder) -> list[_Region]:
    """Add an image, and return its regions, whose classes are known only after the last image."""
    listed = row["regions"]
    if isinstance(listed, dict):  # as in version 1
        listed = listed.values()

    parsed = []
    for region in listed:
        shape = region["shape_attributes"]
        attributes = dict(region.get("region_attributes") or {})
        parsed.append((shape, attributes))

    image = builder.new_image(path, str(row["filename"]))
    return [_Region(number, image.id, *region) for number, region in enumerate(parsed, 1)]


def _class_attribute(regions: list[_Region], builder: Builder) -> str | None:
    """The attribute that holds the class, since VIA's users name their attributes themselves.

    It is empty if the regions have no attributes, and None if the choice is ambiguous.
    """
    used = [name for region in regions for name, value in region.attributes.items() if value]
    names = list(dict.fromkeys(used))
    chosen = builder.config.class_attribute
    if chosen in names:
        return chosen
    if chosen is None and len(names) == 1:
        return names[0]

    if not chosen and not names:
        if not builder.config.default_class:
            example = f"{builder.path}: its regions have no attributes"
            builder.findings.add("unnamed_classes", example)
        return ""

    reason = f"it has {abridge(names)}"
    if chosen:
        reason = f"no region has {chosen!r}; {suggest(chosen, names)}"
    builder.findings.add("ambiguous_class_attribute", f"{builder.path}: {reason}")
    return None


def _add_object(region: _Region, class_attribute: str, builder: Builder) -> None:
    if class_attribute:
        name = _parse_class(region.attributes.get(class_attribute))
    else:
        name = builder.config.default_class or "object"
    category_id = builder.category_named(name) if name else None

    polygon = _polygon(region.shape)
    builder.add_object(Entry(region.number, region.image_id, category_id, segmentation=[polygon]))


def _kind(shape: Any) -> str:
    return str(shape["name"]).strip().lower()


def _is_open_line(shape: Any) -> bool:
    if _kind(shape) != "polyline":
        return False
    return any(shape[axis][0] != shape[axis][-1] for axis in ("all_points_x", "all_points_y"))


def _parse_class(value: object) -> str | None:
    if isinstance(value, dict):  # check boxes
        ticked = [name for name, is_ticked in value.items() if is_ticked]
        if len(ticked) > 1:
            raise ValueError(f"it has several classes: {abridge(ticked)}")
        value = ticked[0] if ticked else None

    if value is None or not str(value).strip():
        return None
    return values.parse_name(value)


def _polygon(shape: Any) -> list[float]:
    match _kind(shape):
        case "rect":
            x, y, width, height = values.parse_fields(shape, "x", "y", "width", "height")
            return outlines.rectangle(x, y, x + width, y + height)
        case "circle":
            return outlines.ellipse(*values.parse_fields(shape, "cx", "cy", "r", "r"))
        case "ellipse":
            return outlines.ellipse(*values.parse_fields({"theta": 0} | shape, "cx", "cy", "rx", "ry", "theta"))
        case "polygon" | "polyline":
            xs, ys = shape["all_points_x"], shape["all_points_y"]
            if len(xs) != len(ys):
                raise ValueError("all_points_x and all_points_y differ in length")
            return values.parse_points(np.transpose([xs, ys])).ravel().tolist()
    raise ValueError(f"{shape['name']!r} is not a shape that detkit knows")
