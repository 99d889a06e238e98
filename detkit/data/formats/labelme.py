"""LabelMe: a JSON file of shapes for each image. Shapes of one label and group are one object."""

import base64
import math
from typing import Any

from detkit.data.annotations import ImageEntry
from detkit.data.formats.common import outlines, values
from detkit.data.formats.common.builder import Builder, Entry
from detkit.data.formats.common.drawings import placed_mask, union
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
    for path in labels.files:
        with builder.noting("unreadable_label_file", path):
            document = values.parse_object(values.read_json(path))
            shapes = list(document["shapes"])
            size = values.parse_size(document.get("imageHeight"), document.get("imageWidth"))

            names = [*image_names_for(path), str(document.get("imagePath") or "")]
            if document.get("imageData"):
                names.append(path.name)  # the last resort: the image inside the label file
            image = builder.new_image(path, *names, size=size)
            _add_objects(shapes, image, builder)


def _add_objects(shapes: list[Any], image: ImageEntry, builder: Builder) -> None:
    # By label and group: the number of the object's first shape, and all of its shapes.
    objects: dict[tuple[str, str], tuple[int, list[Any]]] = {}
    for number, shape in enumerate(shapes, 1):
        where = builder.place(number, image.id)
        with builder.noting("bad_entry", where):
            label = values.parse_name(shape.get("label"))
            kind = _kind(shape)
            if label in RESERVED_LABELS or kind in SHAPES_WITHOUT_AREA:
                builder.findings.add("not_an_object", f"{where}: a {kind} called {label!r}")
                continue

            if kind in ROTATED_BOXES:
                builder.findings.add("turned_box", f"{where}: its outline is its mask")
            for name in values.unread_fields(shape, read=("points", "mask")):
                builder.findings.add("unread_geometry", f"{where}: `{name}`")

            group_id = shape.get("group_id")
            group = f"alone {number}" if group_id is None else f"group {group_id}"
            _, parts = objects.setdefault((label, group), (number, []))
            parts.append(shape)

    for (label, _), (number, parts) in objects.items():
        with builder.noting("bad_mask", builder.place(number, image.id)):
            polygons = [_polygon(shape) for shape in parts if _kind(shape) != "mask"]
            mask = union(polygons, [_painted_mask(shape, image.size) for shape in parts if _kind(shape) == "mask"])
            category_id = builder.category_named(label)
            builder.add_object(Entry(number, image.id, category_id, segmentation=mask))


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
