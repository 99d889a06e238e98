"""GeoJSON: a file of polygons beside each GeoTIFF. Beside another image they are in pixels, as QuPath's are."""

from pathlib import Path
from typing import Any

import numpy as np

from detkit.data.annotations import ImageEntry
from detkit.data.formats.common import values
from detkit.data.formats.common.builder import Builder, Entry
from detkit.data.formats.label_files import LabelFiles
from detkit.data.images.geo import LON_LAT, Georeference
from detkit.data.images.naming import fold, image_names_for
from detkit.data.images.paths import ImageFinder, roots_beside
from detkit.errors import abridge
from detkit.structures.contours import joined

CLASS_PROPERTIES = ("class", "class_name", "classname", "classification", "category", "label")
DECIMALS = 2  # of a pixel; the way to the map and back is not exact


def read(labels: LabelFiles, builder: Builder) -> None:
    """Add the image and the polygons of each file to `builder`, in that image's pixels."""
    finder = ImageFinder()
    folder = Path(builder.config.images).expanduser() if builder.config.images else None
    for path in labels.files:
        with builder.noting("unreadable_label_file", path):
            document = values.parse_object(values.read_json(path))
            features = [values.parse_object(feature) for feature in document["features"]]
            image = builder.new_image(path, *image_names_for(path))
            found = (finder.find(name, roots_beside(path.parent, folder)) for name in image_names_for(path))
            image.path = next(filter(None, found), None)
            if image.path is None and len(labels.files) == len(labels.nearby_images) == 1:
                (image.path,) = labels.nearby_images  # one layer and one mosaic, whatever their names
            if image.path is None:
                raise ValueError(f"its image is not found; put that beside it, as {path.stem}.tif")

            place = Georeference.of(image.path)
            crs = ((document.get("crs") or {}).get("properties") or {}).get("name")
            if crs and not place:
                raise ValueError(f"it is in {crs}, but {image.path.name} has no place on a map; give the GeoTIFF")
            _add_features(features, image, place, crs, builder)


def _add_features(
    features: list[dict[str, Any]], image: ImageEntry, place: Georeference | None, crs: str | None, builder: Builder
) -> None:
    def in_pixels(ring: list[Any]) -> np.ndarray:
        points = values.parse_points([point[:2] for point in ring])
        if place:
            # The standard says longitude and latitude, but some programs write the image's own coordinates.
            is_lon_lat = (abs(points) <= (360, 90)).all()
            points = place.to_pixels(points, _checked(crs) if crs else LON_LAT if is_lon_lat else None).round(DECIMALS)
        return points[:-1] if (points[0] == points[-1]).all() else points

    key = _class_property(features, builder)
    for number, feature in enumerate(features, 1):
        where = builder.place(number, image.id)
        with builder.noting("bad_mask", where):
            geometry = feature.get("geometry") or {"type": "feature without a geometry"}
            if geometry["type"] not in ("Polygon", "MultiPolygon"):
                builder.findings.add("not_an_object", f"{where}: a {geometry['type']}")
                continue
            pieces = geometry["coordinates"] if geometry["type"] == "MultiPolygon" else [geometry["coordinates"]]
            polygons = [joined([in_pixels(ring) for ring in piece]).ravel().tolist() for piece in pieces]

            properties = feature.get("properties") or {}
            name = properties.get(key) if key else builder.config.default_class or "object"
            name = name.get("name") if isinstance(name, dict) else name  # QuPath's classification
            category = None if name in (None, "") else builder.category_named(values.parse_name(name))
            entry = Entry(number, image.id, category, segmentation=polygons)
            if "model_confidence" in properties:
                entry.model_confidence = values.parse_number(properties["model_confidence"], "model_confidence")
            builder.add_object(entry)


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
