"""The VGG Image Annotator, versions 1 and 2: one JSON file of regions, as an export or a whole project."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from detkit.data.formats import outlines, values
from detkit.data.formats.builder import Builder, Entry
from detkit.errors import abridge, suggest


def read(files: Sequence[Path], builder: Builder) -> None:
    (path,) = files
    document = values.parse_object(values.read_json(path))
    regions: list[tuple[Any, ...]] = []
    for key, row in values.parse_object(document.get("_via_img_metadata", document)).items():
        with builder.noting("bad_entry", f"{path}: {key}"):
            own = row["regions"].values() if isinstance(row["regions"], dict) else row["regions"]
            own = [(region["shape_attributes"], dict(region.get("region_attributes") or {})) for region in own]
            image = builder.new_image(path, str(row["filename"]))
            regions += [(number, image.id, *region) for number, region in enumerate(own, 1)]
    attribute = _class_attribute([name for *_, given in regions for name, value in given.items() if value], builder)
    for number, image_id, shape, attributes in regions if attribute is not None else []:
        with builder.noting("bad_entry", where := builder.place(number, image_id)):
            if shape["name"] == "point":
                builder.findings.add("not_an_object", f"{where}: a point")
                continue
            name = _class(attributes.get(attribute or "")) if attribute else builder.config.default_class or "object"
            category = builder.category_named(name) if name else None
            builder.add_object(Entry(number, image_id, category, segmentation=[_polygon(shape)]))


def _class_attribute(used: list[str], builder: Builder) -> str | None:
    """VIA's users name their attributes themselves. Empty if there is none, and None if it is in doubt."""
    names, chosen = list(dict.fromkeys(used)), builder.config.class_attribute
    if chosen in names or (chosen is None and len(names) == 1):
        return chosen or names[0]
    if chosen or names:
        doubt = f"no region has {chosen!r}; {suggest(chosen, names)}" if chosen else f"it has {abridge(names)}"
        builder.findings.add("ambiguous_class_attribute", f"{builder.path}: {doubt}")
        return None
    if not builder.config.default_class:
        builder.findings.add("unnamed_classes", f"{builder.path}: its regions have no attributes")
    return ""


def _class(value: object) -> str | None:
    if isinstance(value, dict):  # check boxes
        ticked = [name for name, is_ticked in value.items() if is_ticked]
        if len(ticked) > 1:
            raise ValueError(f"it has several classes: {abridge(ticked)}")
        value = ticked[0] if ticked else None
    return None if value is None or not str(value).strip() else values.parse_name(value)


def _polygon(shape: Any) -> list[float]:
    def numbers(*names: str) -> list[float]:
        return [values.parse_number(shape.get(name), name) for name in names]

    match shape["name"]:
        case "rect":
            x, y, width, height = numbers("x", "y", "width", "height")
            return outlines.rectangle(x, y, x + width, y + height)
        case "circle":
            return outlines.ellipse(*numbers("cx", "cy", "r", "r"))
        case "ellipse":
            return outlines.ellipse(*numbers("cx", "cy", "rx", "ry", *(["theta"] if "theta" in shape else [])))
        case "polygon" | "polyline":
            if len(shape["all_points_x"]) != len(shape["all_points_y"]):
                raise ValueError("all_points_x and all_points_y differ in length")
            return values.parse_points(np.transpose([shape["all_points_x"], shape["all_points_y"]])).ravel().tolist()
    raise ValueError(f"{shape['name']!r} is no shape that detkit knows")
