"""GeoJSON: polygons beside each GeoTIFF, or one layer for all. Beside other images they are in pixels, as QuPath's."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from detkit.config.augment import AugmentConfig
from detkit.data.formats.common import outlines, values
from detkit.data.formats.common.builder import Builder, Entry
from detkit.data.formats.label_files import LabelFiles
from detkit.data.images.geo import LON_LAT, Georeference
from detkit.data.images.naming import fold, image_names_for
from detkit.data.images.paths import ImageFinder, roots_beside
from detkit.errors import abridge
from detkit.structures.contours import joined
from detkit.structures.masks import Polygons

CLASS_PROPERTIES = ("class", "class_name", "classname", "classification", "category", "label")
DECIMALS = 2  # of a pixel; the way to the map and back is not exact
MIN_VISIBLE = AugmentConfig().min_visible  # with less of it on an image, an object is ignored there


class _Feature(NamedTuple):
    entry: Entry  # as yet without its image and its mask
    pieces: list[list[np.ndarray]]  # each one's outline and then its holes, [points, 2]


def read(labels: LabelFiles, builder: Builder) -> None:
    """Add the images and the polygons of each file to `builder`, in each image's pixels."""
    finder = ImageFinder()
    folder = Path(builder.config.images).expanduser() if builder.config.images else None
    for path in labels.files:
        with builder.noting("unreadable_label_file", path):
            document = values.parse_object(values.read_json(path))
            features = _features([values.parse_object(feature) for feature in document["features"]], path, builder)
            crs = ((document.get("crs") or {}).get("properties") or {}).get("name")

            found = (finder.find(name, roots_beside(path.parent, folder)) for name in image_names_for(path))
            namesake = next(filter(None, found), None)
            placed: set[int] = set()
            for file in [namesake] if namesake else _images_under(path, labels):
                place = Georeference.of(file)
                if crs and not place:
                    raise ValueError(f"it is in {crs}, but {file.name} has no place on a map; give the GeoTIFF")
                entries = dict(_entries_on(features, place, crs))
                placed.update(entries)
                # A layer that is shared need not cover all the images.
                if entries or namesake or builder.config.images_without_labels == "background":
                    image = builder.new_image(path, *(image_names_for(path) if namesake else [file.name]))
                    image.path = file
                    for entry in entries.values():
                        builder.add_object(replace(entry, image_id=image.id))

            if features and not placed:
                raise ValueError("none of its polygons lies on an image; check the coordinate systems of both")
            for position, feature in enumerate(features):
                if position not in placed:
                    builder.findings.add("beyond_the_images", f"{path}: feature {feature.entry.id}")


def _images_under(layer: Path, labels: LabelFiles) -> Sequence[Path]:
    """A split's only layer is that of its only image, or of all the images that have a place on a map."""
    files = labels.nearby_images if len(labels.files) == 1 else []
    if len(files) > 1:
        files = [file for file in files if Georeference.of(file)]
    if not files:
        raise ValueError(f"its image is not found; put that beside it, as {layer.stem}.tif")
    return files


def _features(rows: list[dict[str, Any]], path: Path, builder: Builder) -> list[_Feature]:
    key = _class_property(rows, builder)
    features = []
    for number, row in enumerate(rows, 1):
        where = f"{path}: feature {number}"
        with builder.noting("bad_mask", where):
            geometry = row.get("geometry") or {"type": "feature without a geometry"}
            if geometry["type"] not in ("Polygon", "MultiPolygon"):
                builder.findings.add("not_an_object", f"{where}: a {geometry['type']}")
                continue
            written = geometry["coordinates"] if geometry["type"] == "MultiPolygon" else [geometry["coordinates"]]
            pieces = [[_ring(points) for points in piece] for piece in written]
            if not (pieces and all(pieces)):
                raise ValueError("it has no points")

            properties = row.get("properties") or {}
            name = properties.get(key) if key else builder.config.default_class or "object"
            name = name.get("name") if isinstance(name, dict) else name  # QuPath's classification
            category = None if name in (None, "") else builder.category_named(values.parse_name(name))
            entry = Entry(number, 0, category)
            if "model_confidence" in properties:
                entry.model_confidence = values.parse_number(properties["model_confidence"], "model_confidence")
            features.append(_Feature(entry, pieces))
    return features


def _ring(written: list[Any]) -> np.ndarray:
    points = values.parse_points([point[:2] for point in written])
    return points[:-1] if len(points) > 1 and (points[0] == points[-1]).all() else points


def _entries_on(features: list[_Feature], place: Georeference | None, crs: str | None) -> Iterator[tuple[int, Entry]]:
    """Each feature's position and what the image shows of it. A map's layer does not end where its image does."""
    for position, pieces in _in_pixels(features, place, crs):
        polygons = [joined(piece) for piece in pieces]
        visible = polygons
        if place:
            visible = [part for polygon in polygons if len(part := outlines.clipped(polygon, place.size)) >= 3]
            if not visible:
                continue
        is_sliver = Polygons(tuple(visible)).area() < MIN_VISIBLE * Polygons(tuple(polygons)).area()
        mask = [polygon.ravel().tolist() for polygon in visible]
        yield position, replace(features[position].entry, segmentation=mask, iscrowd=is_sliver)


def _in_pixels(
    features: list[_Feature], place: Georeference | None, crs: str | None
) -> Iterator[tuple[int, list[list[np.ndarray]]]]:
    """The position and the pieces of each feature that may lie on the image."""
    if not (place and features):
        yield from enumerate(feature.pieces for feature in features)
        return

    rings = [[ring for piece in feature.pieces for ring in piece] for feature in features]
    points = np.concatenate([ring for own in rings for ring in own])
    # The standard says longitude and latitude, but some programs write the image's own coordinates.
    is_lon_lat = (abs(points) <= (360, 90)).all()
    points = place.to_pixels(points, _checked(crs) if crs else LON_LAT if is_lon_lat else None).round(DECIMALS)

    starts = np.cumsum([0, *(sum(map(len, own)) for own in rings[:-1])])
    lowest, highest = np.minimum.reduceat(points, starts), np.maximum.reduceat(points, starts)
    for position in np.flatnonzero(((highest > 0) & (lowest < place.size[::-1])).all(1)).tolist():
        ends = np.cumsum([len(ring) for ring in rings[position]])
        own = iter(np.split(points[starts[position] :], ends))
        yield position, [[next(own) for _ in piece] for piece in features[position].pieces]


def _checked(crs: str) -> str:
    """GDAL would also take a URL or a file's name for a CRS, and fetch it."""
    code = str(crs).replace("/", ":").rpartition(":")[2]
    if not code.isdecimal() and code != "CRS84":
        raise ValueError(f"its crs is {crs!r}, which is no EPSG code; save it in EPSG:4326")
    return LON_LAT if code == "CRS84" else f"{'ESRI' if 'ESRI' in crs else 'EPSG'}:{code}"


def _class_property(features: list[dict[str, Any]], builder: Builder) -> str | None:
    """The property that holds the class. None if there is only one class."""
    keys = list(dict.fromkeys(key for feature in features for key in feature.get("properties") or {}))
    stated = builder.config.class_attribute
    for wanted in [stated] if stated else CLASS_PROPERTIES:
        for key in keys:
            if fold(key.strip()) == fold(wanted):
                return key
    if features and stated:
        raise ValueError(f"data.class_attribute is {stated!r}, but its properties are: {abridge(keys) or 'none'}")
    if features and not builder.config.default_class:
        choice = f"; to use one of {abridge(keys)}, set data.class_attribute" if keys else ""
        builder.findings.add("unnamed_classes", f"{builder.path} has no property `class`{choice}")
    return None
