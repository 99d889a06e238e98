"""Measures a mask as microscopists and mappers do, and finds the rotated box around it.

A rotated box is its centre's x and y, its width, its height and degrees. The width is the longer side.
An angle runs clockwise on screen from the x axis, from -90 to 90, as OpenCV's `boxPoints` takes it.
"""

import math
from typing import NamedTuple

import cv2
import numpy as np

from detkit.structures.masks import Bitmap

EDGE_MIDDLES = np.array([[0, 0.5], [1, 0.5], [0.5, 0], [0.5, 1]])  # of a pixel, from its top left corner


class PixelSize(NamedTuple):
    """How large a pixel is. `matrix` [2, 2] maps a step in x and y to lengths, and keeps the x axis's direction."""

    matrix: np.ndarray
    unit: str

    @classmethod
    def square(cls, side: float = 1, unit: str = "px") -> "PixelSize":
        return cls(side * np.eye(2), unit)


class Measurements(NamedTuple):
    """One object's size, in the unit of a PixelSize."""

    area: float
    diameter: float  # of the circle of equal area
    length: float  # the largest Feret diameter
    width: float  # the least
    angle: float  # of the major axis, in degrees

    @classmethod
    def of_mask(cls, mask: Bitmap, pixel: PixelSize) -> "Measurements":
        """As scikit-image's `regionprops` defines them. All are 0 for an empty mask."""
        if not mask.area():
            return cls(0.0, 0.0, 0.0, 0.0, 0.0)
        area = mask.area() * abs(float(np.linalg.det(pixel.matrix)))

        outline = _hull(mask)
        filled = _around_pixels(_row_ends(outline)) @ pixel.matrix.T  # up to half a pixel larger
        length = np.linalg.norm(filled[:, None] - filled, axis=2).max()
        hull = outline @ pixel.matrix.T
        # The narrowest direction is across one of the hull's edges.
        edges = np.roll(hull, -1, axis=0) - hull
        normals = edges[:, ::-1] * (1, -1) / np.linalg.norm(edges, axis=1, keepdims=True)
        width = np.ptp(hull @ normals.T, axis=0).min()

        moments = cv2.moments(np.ascontiguousarray(mask.pixels, np.uint8), binaryImage=True)
        spread = np.array([[moments["mu20"], moments["mu11"]], [moments["mu11"], moments["mu02"]]])
        (xx, xy), (_, yy) = pixel.matrix @ spread @ pixel.matrix.T
        angle = math.degrees(math.atan2(2 * xy, xx - yy) / 2)
        return cls(area, equivalent_diameter(area), float(length), float(width), angle)

    @classmethod
    def of_box(cls, box: np.ndarray, pixel: PixelSize) -> "Measurements":
        """A box [4] does not show its object's shape, so the length and the width are its sides."""
        sides = (box[2:] - box[:2]).astype(float)
        area = abs(float(sides.prod() * np.linalg.det(pixel.matrix)))
        across, down = (sides * np.linalg.norm(pixel.matrix, axis=0)).tolist()
        return cls(area, equivalent_diameter(area), max(across, down), min(across, down), 90.0 * (down > across))


def equivalent_diameter(area: float) -> float:
    return math.sqrt(4 * area / math.pi)


def rotated_box(mask: Bitmap) -> np.ndarray:
    """The smallest rotated box around a mask, float32 [5]. Around an empty one, that is its window."""
    if not mask.area():
        mask = Bitmap(mask.x0, mask.y0, np.ones_like(mask.pixels))
    (x, y), (width, height), degrees = cv2.minAreaRect(_hull(mask).astype(np.float32))
    if width < height:
        width, height, degrees = height, width, degrees + 90
    return np.array([x + mask.x0, y + mask.y0, width, height, (degrees + 90) % 180 - 90], np.float32)


def corners_of(box: np.ndarray) -> np.ndarray:
    """A rotated box [5] as its corners, float64 [4, 2], clockwise on screen."""
    x, y, width, height, degrees = box.tolist()
    return cv2.boxPoints(((0, 0), (width, height), degrees)).astype(np.float64) + np.array([x, y])


def convex_iou(first: np.ndarray, second: np.ndarray, as_share: bool = False) -> float:
    """The IoU of two convex polygons [points, 2]. `as_share` divides by the first's area alone."""
    origin = first[0]  # float32 is too coarse far out in a mosaic
    first, second = (cv2.convexHull((points - origin).astype(np.float32)) for points in (first, second))
    areas = cv2.contourArea(first), cv2.contourArea(second)
    if not min(areas):
        return 0.0
    shared = min(max(cv2.intersectConvexConvex(first, second)[0], 0), *areas)
    return shared / (areas[0] if as_share else sum(areas) - shared)


def _hull(mask: Bitmap) -> np.ndarray:
    """The convex hull of the middles of a mask's pixel edges, float64 [points, 2], within its window."""
    contours, _ = cv2.findContours(
        np.ascontiguousarray(mask.pixels, np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE
    )
    return _around_pixels(np.concatenate(contours)[:, 0])


def _around_pixels(pixels: np.ndarray) -> np.ndarray:
    """The convex hull of the edges' middles of the `pixels` [N, 2], which are columns and rows."""
    middles = cv2.convexHull(pixels.astype(np.int32)) + EDGE_MIDDLES  # [points, 4, 2]
    return cv2.convexHull(middles.reshape(-1, 2).astype(np.float32))[:, 0].astype(np.float64)


def _row_ends(hull: np.ndarray) -> np.ndarray:
    """In each row, the first and the last pixel whose centre is in a convex `hull` [points, 2]: [N, 2]."""
    ends = np.roll(hull, -1, axis=0)
    is_sloped = hull[:, 1] != ends[:, 1]
    (x0, y0), (x1, y1) = hull[is_sloped].T, ends[is_sloped].T
    rows = np.arange(hull[:, 1].min(), hull[:, 1].max())
    along = (rows[:, None] + 0.5 - y0) / (y1 - y0)  # [rows, edges]
    crossings = np.where((along >= 0) & (along <= 1), x0 + along * (x1 - x0) - 0.5, np.nan)
    first, last = np.ceil(np.nanmin(crossings, 1) - 1e-9), np.floor(np.nanmax(crossings, 1) + 1e-9)
    return np.c_[first, rows, last, rows][first <= last].reshape(-1, 2)
