"""Scores as text."""

from detkit.errors import printable
from detkit.evaluation.metrics import COCO_CAP, Metrics, unusual_cap

KIND_NAMES = {"bbox": "box", "segm": "mask", "keypoints": "keypoint"}


def headline(metrics: Metrics) -> str:
    return ", ".join(
        f"{KIND_NAMES[kind]} AP {_cell(figures['AP'])} (AP50 {_cell(figures['AP50'])})"
        for kind, figures in metrics.items()
    )


def figure_groups(metrics: Metrics) -> dict[tuple[str, ...], list[str]]:
    """The kinds that have the same figures, by those figures' names."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for kind, figures in metrics.items():
        groups.setdefault(tuple(name for name in figures if name != "per_class"), []).append(kind)
    return groups


def format_metrics(metrics: Metrics) -> str:
    """COCO's figures, then a row for each class that has objects or detections."""
    first = next(iter(metrics.values()))
    overall: list[list[str]] = []
    for names, kinds in figure_groups(metrics).items():
        overall += [
            ["", *names],
            *([KIND_NAMES[kind], *(_cell(metrics[kind][name]) for name in names)] for kind in kinds),
        ]
    overall = [row + [""] * (max(map(len, overall)) - len(row)) for row in overall]
    columns = [(kind, figure) for kind in metrics for figure in ("AP", "AP50")]
    classes = [["class", "objects", "detections", *(f"{KIND_NAMES[kind]} {figure}" for kind, figure in columns)]]
    for name, counts in first["per_class"].items():
        if counts["objects"] or counts["detections"]:
            cells = (_cell(metrics[kind]["per_class"][name][figure]) for kind, figure in columns)
            classes.append([name, str(counts["objects"]), str(counts["detections"]), *cells])
    undefined = any("n/a" in row[1:] for row in overall + classes)
    note = ["n/a: the data has no objects of that size or class"] if undefined else []
    if unusual_cap(metrics):
        note.append(
            f"These figures count more than COCO's {COCO_CAP} detections an image, so they do not compare with others'."
        )
    return "\n\n".join([align(overall), align(classes), *note])


def _cell(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.1f}"


def align(rows: list[list[str]]) -> str:
    rows = [[printable(cell) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(first), *(cell.rjust(width) for cell, width in zip(cells, widths, strict=True))])
        for name, *cells in rows
    )
