"""One image's objects as a layer for other programs: GeoJSON for QGIS, and an id map for ImageJ and napari."""

import io
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from detkit.data.formats.coco import model_labelled
from detkit.data.images.geo import Georeference
from detkit.errors import DataError
from detkit.inference.predictions import Prediction
from detkit.structures.contours import trace
from detkit.structures.masks import Polygons

MOST_IDS = 2**16 - 1
DECIMALS = 9  # of a degree: a tenth of a millimetre


def id_map(found: Prediction) -> bytes:
    """A 16-bit PNG with 0 for the background, and 1 for the first object. Where masks overlap, the surer one wins."""
    if len(found) > MOST_IDS:
        raise DataError(f"an id map holds only {MOST_IDS} objects", fix="use --geojson, not --id-maps")
    ids = np.zeros(found.size, np.uint16)
    for row in reversed(range(len(found))):
        assert found.masks is not None
        mask = found.masks[row]
        mask.under(ids)[mask.pixels] = row + 1
    file = io.BytesIO()
    Image.fromarray(ids).save(file, "PNG")
    return file.getvalue()


def geojson(found: Prediction, rows: Sequence[dict[str, Any]], place: Georeference | None) -> str:
    """A feature for each object, with its row of the table. In longitude and latitude; without a `place`, in pixels."""
    objects = [_pieces(one) for one in found]
    rings = [ring for pieces in objects for piece in pieces for ring in piece]
    if place and rings:  # all at once, since each conversion takes long to set up
        rings = np.split(place.to_map(np.concatenate(rings)), np.cumsum([len(ring) for ring in rings]))
    placed = iter(rings)

    features = []
    for in_pixels, row in zip(objects, rows, strict=True):
        pieces = [[_ring(next(placed), is_hole=at > 0) for at in range(len(piece))] for piece in in_pixels]
        geometry: dict[str, Any] = {"type": "MultiPolygon", "coordinates": pieces}
        if len(pieces) == 1:
            geometry = {"type": "Polygon", "coordinates": pieces[0]}
        properties = row | model_labelled(row["score"])
        features.append(json.dumps({"type": "Feature", "properties": properties, "geometry": geometry}))
    return '{"type": "FeatureCollection", "features": [\n' + ",\n".join(features) + "\n]}\n"


def _pieces(one: Prediction) -> list[list[np.ndarray]]:
    """One object's pieces, each as its outline and its holes. They follow the pixels' edges, so nothing is lost."""
    if one.is_rotated:
        return one.polygons
    if one.masks and (mask := one.masks[0]).area():
        return [[ring + np.array([mask.x0, mask.y0]) for ring in piece] for piece in trace(mask.pixels)]
    return [list(Polygons.of_box(*one.boxes[0].tolist()).parts)]


def _ring(points: np.ndarray, is_hole: bool) -> list[list[float]]:
    """Closed; and as RFC 7946 asks, anticlockwise unless it is a hole."""
    x, y = (points - points[0]).T
    if (x @ np.roll(y, -1) < y @ np.roll(x, -1)) != is_hole:
        points = points[::-1]
    return np.vstack([points, points[0]]).round(DECIMALS).tolist()
