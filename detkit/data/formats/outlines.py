"""The shapes of drawing tools, as polygons: flat lists x, y, x, y, ..."""

import numpy as np

ELLIPSE_POINTS, CURVE_POINTS = 64, 12


def rectangle(x0: float, y0: float, x1: float, y1: float) -> list[float]:
    return [x0, y0, x1, y0, x1, y1, x0, y1]


def ellipse(x: float, y: float, radius_x: float, radius_y: float, angle: float = 0) -> list[float]:
    turn = np.linspace(0, 2 * np.pi, ELLIPSE_POINTS, endpoint=False)
    points = (radius_x * np.cos(turn) + 1j * radius_y * np.sin(turn)) * np.exp(1j * angle) + complex(x, y)
    return points.view(np.float64).tolist()


def with_curves(points: np.ndarray, is_control: list[bool]) -> list[float]:
    """A ring of points [P, 2], in which two control points in a row bend the edge into a cubic Bézier curve."""
    t = np.linspace(0, 1, CURVE_POINTS, endpoint=False)[1:, None]
    weights = np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3])
    ring, index = [], 0
    while index < len(points):
        is_curve = is_control[index : index + 2] == [True, True]
        ring.append(weights @ points.take(range(index - 1, index + 3), 0, mode="wrap") if is_curve else points[[index]])
        index += 2 if is_curve else 1
    return np.concatenate(ring).ravel().tolist()
