"""Lays out line charts, such as a run's losses and AP, which the page's template draws as SVG."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from detkit.evaluation.metrics import KIND_NAMES

# The plot's edges, in an SVG view of 480 x 260.
LEFT, RIGHT = 44, 468
TOP, BOTTOM = 10, 222

MOST_POINTS = 250  # on a line
MOST_DOTS = 1000
MOST_STEPS = 6  # between the ticks of an axis
PALETTE = ("#2563eb", "#f97316", "#16a34a", "#db2777", "#7c3aed", "#0891b2", "#ca8a04", "#64748b")

LogRow = dict[str, Any]


class Series(NamedTuple):
    """The values of one line."""

    name: str
    x: Sequence[float] | np.ndarray
    y: Sequence[float] | np.ndarray
    colour: str | None = None  # by default the palette's next
    is_scatter: bool = False  # dots, without a line


class Line(NamedTuple):
    """A Series in the coordinates of the SVG view."""

    name: str
    colour: str
    points: list[tuple[float, float]]
    is_scatter: bool


@dataclass(frozen=True)
class Chart:
    """All that the template needs to draw a chart, in the coordinates of the SVG view."""

    title: str
    x_name: str
    x_ticks: list[tuple[float, str]]  # each one's position and text
    y_ticks: list[tuple[float, str]]
    lines: list[Line]
    marker: float | None  # the position of a vertical line


class _Axis:
    """Maps the values from 0 to at least `highest` onto the positions from `start` to `end`."""

    def __init__(self, highest: float, start: int, end: int) -> None:
        self._tick_values = _round_numbers_up_to(highest)
        self._start = start
        self._length = end - start

    def position(self, value: float) -> float:
        return round(self._start + self._length * value / self._tick_values[-1], 1)

    def ticks(self) -> list[tuple[float, str]]:
        return [(self.position(value), f"{value:g}") for value in self._tick_values]


def chart(title: str, x_name: str, series: Iterable[Series], marker: float | None = None, unit: bool = False) -> Chart:
    """Lay out the series that have any points, with a vertical line at the x value `marker`.

    Both axes start at 0. With `unit`, they end at 1.
    """
    drawn = (one for one in series if len(one.x))
    thinned = [one if one.is_scatter else one._replace(x=_thinned(one.x), y=_thinned(one.y)) for one in drawn]

    highest_x = highest_y = 1.0
    if thinned and not unit:
        highest_x = max(max(one.x) for one in thinned)
        highest_y = max(max(one.y) for one in thinned)
    x_axis = _Axis(highest_x, LEFT, RIGHT)
    y_axis = _Axis(highest_y, BOTTOM, TOP)

    lines = []
    for index, (name, xs, ys, colour, is_scatter) in enumerate(thinned):
        points = [(x_axis.position(x), y_axis.position(y)) for x, y in zip(xs, ys, strict=True)]
        lines.append(Line(name, colour or PALETTE[index % len(PALETTE)], points, is_scatter))

    marker_position = None if marker is None else x_axis.position(marker)
    return Chart(title, x_name, x_axis.ticks(), y_axis.ticks(), lines, marker_position)


def found_against_true(title: str, x_name: str, dot_name: str, pairs: np.ndarray) -> Chart:
    """A dot for each true and found value in `pairs` [N, 2], or for an even sample of them, and the diagonal."""
    true, found = pairs[:: 1 + len(pairs) // MOST_DOTS].T
    ends = [0, max(pairs.max(), 1)]
    dots = Series(dot_name, true, found, PALETTE[0], is_scatter=True)
    return chart(title, x_name, [Series("no error", ends, ends, PALETTE[-1]), dots])


def _thinned(values: Sequence[float] | np.ndarray) -> list[float]:
    """At most MOST_POINTS means over neighbours, which also smooth a long run's losses."""
    parts = np.array_split(np.asarray(values, float), min(len(values), MOST_POINTS))
    return [float(part.mean()) for part in parts]


def _round_numbers_up_to(highest: float) -> list[float]:
    """Evenly spaced round numbers from 0 to at least `highest`."""
    if not 0 < highest < math.inf:
        highest = 1

    power = 10 ** math.floor(math.log10(highest / MOST_STEPS))
    factors = (1, 2, 2.5, 5, 10)
    step = next(power * factor for factor in factors if MOST_STEPS * power * factor >= highest)
    steps = math.ceil(highest / step - 1e-9)
    return [step * index for index in range(steps + 1)]


def training_curves(rows: Sequence[LogRow]) -> list[Chart]:
    """The charts, by epoch, for which the rows have any values."""
    terms = [key for key in rows[-1] if key.startswith("loss_")] if rows else []
    # For each chart, each line's name and its key in a row.
    lines_by_title = {
        "Loss": {"training": "loss", "validation": "val/loss"},
        "Validation AP": {f"{name} {ap}": f"{kind}/{ap}" for ap in ("AP", "AP50") for kind, name in KIND_NAMES.items()},
        "Training loss by term": {key.removeprefix("loss_").replace("_", " "): key for key in terms},
        "Learning rate": {"learning rate": "lr"},
    }

    charts = []
    for title, lines in lines_by_title.items():
        series = [_series(rows, name, key) for name, key in lines.items()]
        charts.append(chart(title, "epoch", series))
    return [one for one in charts if one.lines]


def _series(rows: Sequence[LogRow], name: str, key: str) -> Series:
    usable = [row for row in rows if _is_finite(row.get("epoch")) and _is_finite(row.get(key))]
    return Series(name, x=[row["epoch"] for row in usable], y=[row[key] for row in usable])


def _is_finite(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)
