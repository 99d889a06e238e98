"""Pascal VOC: an XML file of objects for each image, with the shapes that other tools add to it.

- supervision and Roboflow put a `<polygon>` of `<x1>`, `<y1>`, ... beside the `<bndbox>`.
- LabelMe's XML has a `<polygon>` of `<pt>` elements instead of it.
- roLabelImg has a `<robndbox>` instead of it, and CVAT an attribute called `rotation`.
"""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from xml.etree.ElementTree import Element

from detkit.data.annotations import ImageEntry
from detkit.data.formats.common import outlines, values
from detkit.data.formats.common.builder import Builder, Entry
from detkit.data.formats.label_files import LabelFiles
from detkit.data.images.naming import image_names_for
from detkit.structures.category import Id

CORNERS = ("xmin", "ymin", "xmax", "ymax")
ROTATED_BOX = ("cx", "cy", "w", "h", "angle")
NUMBERED_COORDINATE = re.compile(r"([xy])(\d{1,9})")


@dataclass(slots=True)
class _Object:
    """An object's class and shapes, as they are written."""

    number: int  # within its file, from 1
    image_id: Id
    name: str
    polygons: list[list[float]]
    corners: Sequence[float] = ()  # of the box before it is rotated; empty if only polygons are given
    angle: float = 0  # in radians
    is_pixel_box: bool = False  # it is a <bndbox>, which may count from 1


def read(labels: LabelFiles, builder: Builder) -> None:
    """Add the image and the objects of each XML file to `builder`."""
    objects = []
    for path in labels.files:
        with builder.noting("unreadable_label_file", path):
            root = _parse_xml(path)
            objects += _parse_objects(root, _add_image(root, path, builder), builder)

    # VOC counts whole pixels from 1. Tools that write a 0 or a fraction give coordinates instead.
    coordinates = (value for one in objects if one.is_pixel_box for value in one.corners)
    counts_from_1 = all(value >= 1 and value % 1 == 0 for value in coordinates)
    for one in objects:
        _add_object(one, counts_from_1 and one.is_pixel_box, builder)


def _parse_xml(path: Path) -> Element:
    root = values.read_xml(path)
    for element in root.iter():
        element.tag = element.tag.lower()
    if root.tag != "annotation":
        fault = f"its root is <{root.tag}>, not VOC's <annotation>"
        raise ValueError(f"{fault}; for CVAT's XML, leave data.format unset")
    return root


def _add_image(root: Element, path: Path, builder: Builder) -> ImageEntry:
    height = root.findtext("size/height") or root.findtext("imagesize/nrows")
    width = root.findtext("size/width") or root.findtext("imagesize/ncols")
    listed_name = (root.findtext("filename") or "").strip()
    # Files get renamed with their images, and the name inside stays behind, so it comes second.
    return builder.new_image(path, *image_names_for(path), listed_name, size=values.parse_size(height, width))


def _parse_objects(root: Element, image: ImageEntry, builder: Builder) -> list[_Object]:
    objects = []
    for number, element in enumerate(root.iter("object"), 1):
        where = builder.place(number, image.id)
        with builder.noting("bad_entry", where):
            if values.parse_flag(element.findtext("deleted"), "<deleted>"):
                builder.findings.add("not_an_object", f"{where}: it is marked as deleted")
                continue
            objects.append(_parse_object(element, number, image.id))
            for tag in _unread_tags(element):
                builder.findings.add("unread_geometry", f"{where}: <{tag}>")

    for child in root:
        is_shape = values.SHAPE_NAME.search(child.tag) and len(child) and _has_numbers(child)
        if is_shape and child.find(".//object") is None:
            builder.findings.add("unread_geometry", f"{image.source}: <{child.tag}>, outside any <object>")
    return objects


def _parse_object(element: Element, number: int, image_id: Id) -> _Object:
    polygons = [_parse_polygon(child) for child in element.findall("polygon") if _has_numbers(child)]
    one = _Object(number, image_id, values.parse_name(element.findtext("name")), polygons)

    box = _box_element(element)
    if box is None:
        if not polygons:
            raise ValueError("it has no <bndbox>, <robndbox> or <polygon>")
        if (element.findtext("type") or "").strip() == "bounding_box":  # LabelMe's rectangle
            x, y, width, height = outlines.enclosing_box(polygons.pop())
            one.corners = (x, y, x + width, y + height)
    elif box.tag == "robndbox":
        x, y, width, height, one.angle = _parse_numbers(box, ROTATED_BOX)
        one.corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    else:
        one.corners = _parse_numbers(box, CORNERS)
        one.angle = math.radians(_rotation_attribute(element))
        one.is_pixel_box = box.tag == "bndbox"
    return one


def _add_object(one: _Object, counts_from_1: bool, builder: Builder) -> None:
    entry = Entry(one.number, one.image_id, builder.category_named(one.name))
    if one.corners:
        x0, y0, x1, y1 = one.corners
        if counts_from_1 and x0 < x1 and y0 < y1:  # a stray click stays empty
            x0, y0 = x0 - 1, y0 - 1
        entry.bbox = (x0, y0, x1 - x0, y1 - y0)

    origin = 1 if counts_from_1 else 0
    entry.segmentation = [[value - origin for value in polygon] for polygon in one.polygons]
    builder.add_object(entry, one.angle)


def _box_element(element: Element) -> Element | None:
    """The element that gives the object's box. LabelMe's painted masks have theirs in `<segm>`."""
    boxes = (element.find(path) for path in ("bndbox", "robndbox", "segm/box"))
    return next((box for box in boxes if box is not None and len(box)), None)


def _parse_numbers(element: Element, tags: tuple[str, ...]) -> list[float]:
    return [values.parse_number(element.findtext(tag), f"{tag} in <{element.tag}>") for tag in tags]


def _rotation_attribute(element: Element) -> float:
    """The degrees by which CVAT rotates the box about its centre."""
    for attribute in element.iterfind("attributes/attribute"):
        if (attribute.findtext("name") or "").strip() == "rotation":
            with suppress(ValueError):  # a custom attribute, such as "left"
                return values.parse_number(attribute.findtext("value"), "rotation")
    return 0


def _parse_polygon(polygon: Element) -> list[float]:
    """The polygon as a flat list, from `<pt>` or `<point>` elements or from numbered coordinates."""
    points = [child for child in polygon if child.find("x") is not None]
    if points:
        return [value for point in points for value in _parse_numbers(point, ("x", "y"))]

    coordinates = {}
    for child in polygon:
        if match := NUMBERED_COORDINATE.fullmatch(child.tag):
            coordinates[int(match[2]), match[1]] = child.text
    if not coordinates:
        raise ValueError("its <polygon> has neither <x1>, <y1>, ... nor <pt> elements")

    flat = []
    for number in sorted({number for number, _ in coordinates}):
        for axis in "xy":
            flat.append(values.parse_number(coordinates.get((number, axis)), f"{axis}{number} in <polygon>"))
    return flat


def _unread_tags(element: Element) -> list[str]:
    """The tags of an object's other geometry, such as its parts, keypoints and painted mask."""
    box = _box_element(element)
    others = [child for child in element if child is not box and child.tag != "polygon"]
    others += [child for child in element.iterfind("bndbox/*") if child.tag not in CORNERS]

    unread = []
    for child in others:
        is_shape = values.SHAPE_NAME.search(child.tag) and _has_numbers(child)
        is_angle = values.ANGLE_NAME.search(child.tag) and re.search("[1-9]", child.text or "")
        if is_shape or is_angle:
            unread.append(child.tag)
    return list(dict.fromkeys(unread))


def _has_numbers(element: Element) -> bool:
    """Whether it holds the two numbers of a point at least, in its text or its attributes."""
    texts = [text for child in element.iter() for text in (child.text or "", *child.attrib.values())]
    return len(re.findall(r"[\d.]+", " ".join(texts))) >= 2
