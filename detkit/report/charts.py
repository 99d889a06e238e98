"""Lays out line charts, which the page's template draws as SVG."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

LEFT, RIGHT, TOP, BOTTOM = 44, 468, 10, 222  # of the plot, in a view of 480 x 260
MOST_POINTS = 250
PALETTE = ("#2563eb", "#f97316", "#16a34a", "#db2777", "#7c3aed", "#0891b2", "#ca8a04", "#64748b")


class Series(NamedTuple):
    name: str
    x: Sequence[float] | np.ndarray
    y: Sequence[float] | np.ndarray


class Line(NamedTuple):
    name: str
    colour: str
    points: list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    title: str
    x_name: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[Line]
    marker: float | None  # the place of an upright line


def chart(title: str, x_name: str, series: Iterable[Series], marker: float | None = None, unit: bool = False) -> Chart:
    """Both axes start at 0. With `unit`, they end at 1."""
    lines = [Series(one.name, _thinned(one.x), _thinned(one.y)) for one in series if len(one.x)]
    x_ticks = _ticks(1 if unit else max((max(line.x) for line in lines), default=1))
    y_ticks = _ticks(1 if unit else max((max(line.y) for line in lines), default=1))

    def across(x: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * x / x_ticks[-1], 1)

    def up(y: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * y / y_ticks[-1], 1)

    return Chart(
        title,
        x_name,
        [(across(tick), f"{tick:g}") for tick in x_ticks],
        [(up(tick), f"{tick:g}") for tick in y_ticks],
        [
            Line(
                line.name, PALETTE[number % len(PALETTE)], list(zip(map(across, line.x), map(up, line.y), strict=True))
            )
            for number, line in enumerate(lines)
        ],
        None if marker is None else across(marker),
    )


def _thinned(values: Sequence[float] | np.ndarray) -> list[float]:
    """Means over neighbours, which also smooth a long run's losses."""
    return [float(part.mean()) for part in np.array_split(np.asarray(values, float), min(len(values), MOST_POINTS))]


def _ticks(highest: float) -> list[float]:
    """Round numbers from 0 to at least `highest`."""
    highest = highest if 0 < highest < math.inf else 1
    power = 10 ** math.floor(math.log10(highest / 6))
    step = next(power * factor for factor in (1, 2, 2.5, 5, 10) if 6 * power * factor >= highest)
    return [step * number for number in range(math.ceil(highest / step - 1e-9) + 1)]
