"""The shapes of drawing tools as boxes, and as polygons: flat lists x, y, x, y, ..."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from detkit.data.annotations import Xywh
from detkit.structures.masks import Size

ELLIPSE_POINTS = 64
CURVE_POINTS = 12


def to_xywh(box: Sequence[Any] | np.ndarray, format: str | None) -> tuple[Any, Any, Any, Any]:
    """Convert four numbers, or four arrays, from a `data.box_format` to x, y, width, height. None means xywh."""
    first, second, third, fourth = box
    match format:
        case "xyxy":
            return first, second, third - first, fourth - second
        case "yxyx":
            return second, first, fourth - second, third - first
        case "cxcywh":
            return first - third / 2, second - fourth / 2, third, fourth
    return first, second, third, fourth


def rotated(polygon: Sequence[float] | np.ndarray, angle: float, x: float = 0, y: float = 0) -> np.ndarray:
    """Rotate a polygon about the origin, clockwise on screen by `angle` radians, and move it by (x, y). Flat."""
    # As complex numbers x + iy, which a product rotates.
    points = np.array(polygon, np.float64).ravel().view(complex)
    return (points * np.exp(1j * angle) + complex(x, y)).view(np.float64)


def rectangle(x0: float, y0: float, x1: float, y1: float) -> list[float]:
    """The polygon of the box with these corners."""
    return [x0, y0, x1, y0, x1, y1, x0, y1]


def rotated_rectangle(x: float, y: float, width: float, height: float, angle: float) -> list[float]:
    """The polygon of a box around the centre (x, y), rotated clockwise on screen by `angle` radians."""
    corners = rotated(rectangle(-width / 2, -height / 2, width / 2, height / 2), angle, x, y)
    return corners.round(9).tolist()  # so that a quarter turn is exact


def enclosing_box(polygon: Sequence[float]) -> Xywh:
    """The smallest upright box around a polygon, as x, y, width, height."""
    xs = polygon[0::2]
    ys = polygon[1::2]
    return min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)


def ellipse(x: float, y: float, radius_x: float, radius_y: float, angle: float = 0) -> list[float]:
    """The polygon of an ellipse around (x, y), rotated by `angle` radians."""
    steps = np.linspace(0, 2 * np.pi, ELLIPSE_POINTS, endpoint=False)
    upright = np.column_stack([radius_x * np.cos(steps), radius_y * np.sin(steps)])
    return rotated(upright, angle, x, y).tolist()


def with_curves(points: np.ndarray, is_control: list[bool]) -> list[float]:
    """The polygon of points [P, 2], where two control points in a row make a cubic Bézier curve."""
    t = np.linspace(0, 1, CURVE_POINTS, endpoint=False)[1:, None]
    weights = np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3])

    pieces = []
    index = 0
    while index < len(points):
        if is_control[index : index + 2] == [True, True]:
            # The vertex before the two control points, those two, and the vertex after them.
            anchors = points.take(range(index - 1, index + 3), 0, mode="wrap")
            pieces.append(weights @ anchors)
            index += 2
        else:
            pieces.append(points[[index]])
            index += 1
    return np.concatenate(pieces).ravel().tolist()


def clipped(polygon: np.ndarray, size: Size) -> np.ndarray:
    """The part of a polygon [points, 2] in an image of `size`, by Sutherland and Hodgman's method. It may be empty."""
    for axis, limit in enumerate(size[::-1]):
        for edge, inward in ((0, 1), (limit, -1)):
            depth = inward * (polygon[:, axis] - edge)
            if (depth >= 0).all():
                continue
            following, next_depth = np.roll(polygon, -1, axis=0), np.roll(depth, -1)
            crosses = depth * next_depth < 0
            along = depth / np.where(crosses, depth - next_depth, 1)
            crossings = polygon + along[:, None] * (following - polygon)
            polygon = np.stack([polygon, crossings], 1)[np.c_[depth >= 0, crosses]]
    return polygon
