"""LabelMe: a JSON file of shapes for each image.

Shapes of one label and group are one object. If a group has one object, its points are that object's keypoints.
"""

import base64
import math
from collections import Counter
from typing import Any

from detkit.data.annotations import ImageEntry
from detkit.data.formats.common import outlines, values
from detkit.data.formats.common.builder import Builder
from detkit.data.formats.common.drawings import Drawing, add_drawings, placed_mask
from detkit.data.formats.common.keypoint_table import distinct_names
from detkit.data.formats.label_files import LabelFiles
from detkit.data.images.decoding import DECODE_ERRORS, decode
from detkit.data.images.naming import image_names_for
from detkit.structures.masks import Rle, Size

RESERVED_LABELS = ("__ignore__", "_background_")
SHAPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")
ROTATED_BOXES = ("oriented_rectangle", "rotation")  # LabelMe's and X-AnyLabeling's, as four corners
POLYGONS = ("polygon", "quadrilateral")


def read(labels: LabelFiles, builder: Builder) -> None:
    """Add the image and the objects of each JSON file to `builder`."""
    drawings = []
    for path in labels.files:
        with builder.noting("unreadable_label_file", path):
            document = values.parse_object(values.read_json(path))
            shapes = list(document["shapes"])
            size = values.parse_size(document.get("imageHeight"), document.get("imageWidth"))

            names = [*image_names_for(path), str(document.get("imagePath") or "")]
            if document.get("imageData"):
                names.append(path.name)  # the last resort: the image inside the label file
            image = builder.new_image(path, *names, size=size)
            drawings += _draw(shapes, image, builder)
    add_drawings(drawings, builder)


def _draw(shapes: list[Any], image: ImageEntry, builder: Builder) -> list[Drawing]:
    # By label and group: the number of the object's first shape, and all of its shapes.
    objects: dict[tuple[str, str], tuple[int, list[Any]]] = {}
    points: dict[str, list[tuple[int, Any]]] = {}  # by group, each with its number
    for number, shape in enumerate(shapes, 1):
        where = builder.place(number, image.id)
        with builder.noting("bad_entry", where):
            label = values.parse_name(shape.get("label"))
            kind = _kind(shape)
            group_id = shape.get("group_id")
            group = f"alone {number}" if group_id is None else f"group {group_id}"
            if kind == "point" and label not in RESERVED_LABELS:
                points.setdefault(group, []).append((number, shape))
                continue
            if label in RESERVED_LABELS or kind in SHAPES_WITHOUT_AREA:
                builder.findings.add("not_an_object", f"{where}: a {kind} called {label!r}")
                continue

            for name in values.unread_fields(shape, read=("points", "mask")):
                builder.findings.add("unread_geometry", f"{where}: `{name}`")

            _, parts = objects.setdefault((label, group), (number, []))
            parts.append(shape)

    drawings = []
    counts = Counter(group for _, group in objects)
    for (label, group), (number, parts) in objects.items():
        with builder.noting("bad_mask", builder.place(number, image.id)):
            drawing = Drawing(number, image, label)
            drawing.polygons = [_polygon(shape) for shape in parts if _kind(shape) != "mask"]
            drawing.painted = [_painted_mask(shape, image.size) for shape in parts if _kind(shape) == "mask"]
            drawings.append(drawing)
            if counts[group] == 1 and builder.config.grouped_points == "keypoints":
                with builder.noting("unusable_keypoints", builder.place(number, image.id)):
                    _add_keypoints([shape for _, shape in points.pop(group, [])], drawing)

    for number, shape in (point for group in points.values() for point in group):
        builder.findings.add("not_an_object", f"{builder.place(number, image.id)}: a point called {shape['label']!r}")
    return drawings


def _add_keypoints(shapes: list[Any], drawing: Drawing) -> None:
    names = distinct_names([values.parse_name(shape["label"]) for shape in shapes])
    for name, shape in zip(names, shapes, strict=True):
        x, y = values.parse_points(shape["points"])[0].tolist()
        is_occluded = (shape.get("flags") or {}).get("occluded")
        drawing.add_keypoint(name, (x, y, 1 if is_occluded else 2))


def _kind(shape: Any) -> str:
    return str(shape.get("shape_type") or "polygon").strip().lower()  # the oldest files have only polygons


def _polygon(shape: Any) -> list[float]:
    points = values.parse_points(shape["points"])
    kind = _kind(shape)
    if kind == "rectangle" or (kind in ROTATED_BOXES and len(points) == 2):
        return outlines.rectangle(*points.min(0), *points.max(0))
    if kind == "circle":
        radius = math.dist(points[0], points[1])
        return outlines.ellipse(points[0, 0], points[0, 1], radius, radius)
    if kind not in POLYGONS + ROTATED_BOXES:
        raise ValueError(f"{kind!r} is not a shape that detkit knows")
    return points.ravel().tolist()


def _painted_mask(shape: Any, size: Size | None) -> Rle:
    """The shape holds a PNG of the mask's window, whose top left corner is its first point."""
    if size is None:
        raise ValueError("a painted mask needs imageHeight and imageWidth")

    try:
        picture = decode(base64.b64decode(shape["mask"]))
    except DECODE_ERRORS as error:
        raise ValueError(f"its painted mask cannot be decoded: {error}") from None
    left, top = values.parse_points(shape["points"])[0]
    return placed_mask(picture.pixels[..., 0] > 0, int(left), int(top), size)
