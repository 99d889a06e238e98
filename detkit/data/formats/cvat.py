"""CVAT for images: one XML file with a task's, a job's or a project's images and their shapes."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from detkit.data.annotations import ImageEntry
from detkit.data.formats.common import outlines, values
from detkit.data.formats.common.builder import Builder
from detkit.data.formats.common.drawings import UNLABELLED, Drawing, Keypoint, add_drawings, placed_mask
from detkit.data.formats.label_files import LabelFiles
from detkit.data.formats.recognise import CVAT_VIDEO
from detkit.data.grouping import group_by
from detkit.data.limits import is_too_large
from detkit.structures.masks import Rle, Size

AREAS = ("box", "polygon", "ellipse", "mask")
KEYPOINTS = ("skeleton", "points")
NO_OBJECTS = ("points", "polyline", "tag", "cuboid")  # both as a shape's tag and as a label's type
CROWD_ATTRIBUTES = ("iscrowd", "is_crowd")

Shape = tuple[int, Element]  # with its number in its image, from 1


def read(labels: LabelFiles, builder: Builder) -> None:
    """Add the images of one split's XML files, and their objects, to `builder`."""
    drawings: list[Drawing] = []
    for path in labels.files:
        with builder.noting("unreadable_file", path):
            root = _read_root(path)
            _add_labels(root, path, builder)
            for position, element in enumerate(root.findall("image"), 1):
                if labels.subset in (None, element.get("subset", "")):
                    with builder.noting("bad_entry", f"{path}: <image> {position}"):
                        drawings += _add_image(element, path, builder)
    add_drawings(drawings, builder)


def subsets(path: Path) -> Iterator[str]:
    """Each image's subset. Only a project's export has them."""
    for element in values.read_xml(path).findall("image"):
        yield element.get("subset", "")


def _read_root(path: Path) -> Element:
    root = values.read_xml(path)
    if root.tag != "annotations":
        raise ValueError(f"its root is <{root.tag}>, not CVAT's <annotations>")
    if root.find("track") is not None:
        raise ValueError(f"it is {CVAT_VIDEO.name}; {CVAT_VIDEO.fix}")
    return root


def _add_labels(root: Element, path: Path, builder: Builder) -> None:
    """Add the classes in the order of the task's labels."""
    for label in root.iterfind("meta/*/labels/label"):
        is_keypoint = label.find("parent") is not None
        if not is_keypoint and label.findtext("type") not in NO_OBJECTS:
            with builder.noting("bad_entry", f"{path}: <label>"):
                builder.category_named(values.parse_name(label.findtext("name")))


def _add_image(element: Element, path: Path, builder: Builder) -> list[Drawing]:
    names = values.image_names(element.get("name"))
    subset = element.get("subset")
    if subset:  # a project keeps each subset's images in a folder of that name
        names = [f"{subset}/{name}" for name in names]
    size = values.parse_size(element.get("height"), element.get("width"))
    image = builder.new_image(path, *names, size=size)

    drawings = []
    for shapes in _objects(list(enumerate(element, 1))):
        number, first = shapes[0]
        where = builder.place(number, image.id)
        if first.tag in NO_OBJECTS:
            builder.findings.add("not_an_object", f"{where}: a <{first.tag}> called {first.get('label')!r}")
            continue
        with builder.noting("bad_entry", where):
            drawings.append(_draw(shapes, image, builder))
    return drawings


def _objects(shapes: list[Shape]) -> list[list[Shape]]:
    """An image's shapes, sorted into objects."""
    groups: dict[object, list[Shape]] = {}
    for number, element in shapes:
        group_id = element.get("group_id", "0")
        is_grouped = group_id != "0" and element.tag in AREAS + KEYPOINTS
        groups.setdefault(group_id if is_grouped else number, []).append((number, element))

    objects = [parts for group in groups.values() for parts in _objects_in_group(group)]
    return sorted(objects, key=lambda parts: parts[0][0])


def _objects_in_group(group: list[Shape]) -> list[list[Shape]]:
    """A group's areas of one label are one object, but each box is a separate object.

    The group's keypoints belong to its object, whatever their label, if it has only one.
    """
    areas = [(number, element) for number, element in group if element.tag in AREAS]
    others = [(number, element) for number, element in group if element.tag not in AREAS]

    objects = []
    for parts in group_by(areas, lambda shape: shape[1].get("label")).values():
        box_count = sum(element.tag == "box" for _, element in parts)
        objects += [[part] for part in parts] if box_count > 1 else [parts]
    if len(objects) == 1:
        return [objects[0] + others]
    return objects + [[shape] for shape in others]


def _draw(shapes: list[Shape], image: ImageEntry, builder: Builder) -> Drawing:
    number, first = shapes[0]
    drawing = Drawing(number, image, values.parse_name(first.get("label")))
    drawing.is_crowd = any(_is_crowd(element) for _, element in shapes)

    for _, element in shapes:
        (rotation,) = values.parse_fields(element, "rotation") if element.get("rotation") else (0,)
        angle = math.radians(rotation)  # clockwise, about the centre
        match element.tag:
            case "box":
                x0, y0, x1, y1 = values.parse_fields(element, "xtl", "ytl", "xbr", "ybr")
                drawing.box = x0, y0, x1 - x0, y1 - y0
                if rotation % 180:
                    corners = outlines.rotated_rectangle((x0 + x1) / 2, (y0 + y1) / 2, x1 - x0, y1 - y0, angle)
                    drawing.box, drawing.corners = outlines.enclosing_box(corners), corners
            case "polygon":
                drawing.polygons.append(_points(element).ravel().tolist())
            case "ellipse":
                x, y, radius_x, radius_y = values.parse_fields(element, "cx", "cy", "rx", "ry")
                drawing.polygons.append(outlines.ellipse(x, y, radius_x, radius_y, angle))
            case "mask":
                drawing.painted.append(_painted_mask(element, image.size))
            case "skeleton" | "points":
                for points in element.iter("points"):
                    for name, keypoint in _keypoints(points):
                        drawing.add_keypoint(name, keypoint)
            case _:
                raise ValueError(f"<{element.tag}> is not a shape that detkit knows")
    return drawing


def _is_crowd(element: Element) -> bool:
    flags = [flag for flag in element.findall("attribute") if flag.get("name") in CROWD_ATTRIBUTES]
    return any(values.parse_flag(flag.text, "iscrowd") for flag in flags)


def _points(element: Element) -> np.ndarray:
    """The attribute `points="x,y;x,y"`, as float64 [P, 2]."""
    pairs = element.attrib["points"].strip("; \n").split(";")
    return values.parse_points([pair.split(",") for pair in pairs])


def _keypoints(element: Element) -> Iterator[tuple[str, Keypoint]]:
    """A single point is called by its label, and several are numbered after it."""
    label = values.parse_name(element.get("label"))
    if values.parse_flag(element.get("outside"), "outside"):
        yield label, UNLABELLED
        return

    visibility = 1 if values.parse_flag(element.get("occluded"), "occluded") else 2
    points = _points(element).tolist()
    for number, (x, y) in enumerate(points, 1):
        yield (label if len(points) == 1 else f"{label}_{number}"), (x, y, visibility)


def _painted_mask(element: Element, size: Size | None) -> Rle:
    """The runs go along the rows of the mask's window, and the first is background."""
    if size is None:
        raise ValueError("a painted mask needs its image's width and height")
    left, top = (round(corner) for corner in values.parse_fields(element, "left", "top"))
    height, width = (values.parse_side(element.get(side), side) for side in ("height", "width"))
    if is_too_large(size) or is_too_large((height, width)):
        raise ValueError("its mask has too many pixels")

    written = element.attrib["rle"]
    if not re.fullmatch(r"[\d,\s]+", written):
        raise ValueError("its rle is not a list of whole numbers")
    runs = [int(run) for run in written.replace(",", " ").split()]
    if sum(runs) != height * width:
        raise ValueError(f"its rle covers {sum(runs)} pixels, not its {width} x {height}")

    is_foreground = np.arange(len(runs)) % 2 == 1
    return placed_mask(np.repeat(is_foreground, runs).reshape(height, width), left, top, size)
