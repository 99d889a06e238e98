"""Traces a mask as polygons with few corners, which a person can edit."""

import cv2
import numpy as np
from pycocotools import mask as coco_mask

from detkit.structures.masks import Bitmap, Polygons

TOLERANCES = (2.0, 1.4, 1.0, 0.75)  # how many pixels an edge may stray, from the simplest outline on
LEAST_IOU = 0.97  # of the polygons with their mask
NO_PARENT = -1


def polygons_of(mask: Bitmap) -> Polygons:
    """The simplest polygons that still draw nearly as `mask`: one for each piece, and none if it is empty."""
    pieces = trace(mask.pixels)
    if not pieces:
        return Polygons(())

    size = mask.extent().size
    encoded = Bitmap(0, 0, mask.pixels).to_rle(size).encode(size)
    for tolerance in TOLERANCES:
        polygons = _simplified(pieces, tolerance)
        if polygons.parts and coco_mask.iou([polygons.encode(size)], [encoded], [0]).item() >= LEAST_IOU:
            break
    else:
        polygons = _simplified(pieces, tolerance=0)
    return Polygons(tuple(part + np.array([mask.x0, mask.y0]) for part in polygons.parts))


def joined(rings: list[np.ndarray]) -> np.ndarray:
    """Closed outlines, each [points, 2], as one. A slit without width leads to each further ring and back.

    That is how a format that has only simple polygons holds a hole, or a second piece.
    """
    outline, *others = rings
    for ring in others:
        distances = np.linalg.norm(outline[:, None] - ring, axis=2)
        start, entry = np.unravel_index(distances.argmin(), distances.shape)
        detour = np.concatenate([ring[entry:], ring[: entry + 1]])
        outline = np.concatenate([outline[: start + 1], detour, outline[start:]])
    return outline


def trace(pixels: np.ndarray) -> list[list[np.ndarray]]:
    """For each piece of a mask [h, w], its outline and then its holes, along the pixels' edges."""
    # OpenCV traces through the centres of the outermost pixels, which would shrink the mask. At
    # twice the size, each of those lies next to one corner of the real pixels.
    doubled = np.ascontiguousarray(pixels.repeat(2, 0).repeat(2, 1), np.uint8)
    contours, hierarchy = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return []

    rings = [_without_repeats((contour[:, 0] + 1) // 2) for contour in contours]
    parents = hierarchy[0, :, 3].tolist()
    pieces = {index: [rings[index]] for index, parent in enumerate(parents) if parent == NO_PARENT}
    for ring, parent in zip(rings, parents, strict=True):
        if parent != NO_PARENT:
            pieces[parent].append(ring)
    return list(pieces.values())


def _without_repeats(ring: np.ndarray) -> np.ndarray:
    return ring[(ring != np.roll(ring, 1, axis=0)).any(1)]


def _simplified(pieces: list[list[np.ndarray]], tolerance: float) -> Polygons:
    """Douglas and Peucker's simplification. Specks and pinholes vanish in it."""
    parts = []
    for piece in pieces:
        outline, *holes = (cv2.approxPolyDP(ring, tolerance, closed=True)[:, 0] for ring in piece)
        if len(outline) >= 3:
            holes = [hole for hole in holes if len(hole) >= 3]
            parts.append(joined([outline, *holes]).astype(np.float64))
    return Polygons(tuple(parts))
