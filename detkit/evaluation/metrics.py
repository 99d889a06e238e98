"""COCO metrics as a dict, and as text: for one model, or for runs side by side.

`detkit --help` imports this, so it must import no native code.
"""

import json
from typing import Any, Literal

from detkit.errors import printable

COCO_CAP = 100  # how many detections of one class in one image count

Kind = Literal["bbox", "segm", "rotated", "keypoints"]  # what pycocotools calls `iouType`
Metrics = dict[str, dict[str, Any]]  # kind -> COCO's metrics (AP, AP50, ...) and `per_class`; and COUNTS
COUNTS = "counts"
FEW_IMAGES = 20  # to choose a threshold on
INTERVAL_KEYS = ("AP_low", "AP_high")  # beside COCO's metrics: the ends of AP's 95% interval

KIND_NAMES = {"bbox": "box", "segm": "mask", "rotated": "rotated box", "keypoints": "keypoint"}
UNDEFINED = "n/a"

Comparison = dict[str, Any]  # as docs/improving.md lists it
LONGEST_VALUE = 40
SPEEDS = {
    "steps": "steps",
    "training_images_per_second": "training, images/s",
    "evaluation_images_per_second": "evaluation, images/s",
}


def by_kind(metrics: Metrics) -> Metrics:
    """COCO's metrics alone, without the COUNTS."""
    return {kind: summary for kind, summary in metrics.items() if kind != COUNTS}


def describe_counts(counts: dict[str, Any]) -> list[str]:
    """The COUNTS in sentences."""
    share = f" ({100 * counts['bias'] / counts['objects_per_image']:+.0f}%)" if counts["objects_per_image"] else ""
    lines = [
        f"Above a score of {counts['threshold']:.3g}, an image's count is off by {counts['error']:.1f} of "
        f"{counts['objects_per_image']:.1f} objects on average, with a bias of {counts['bias']:+.1f}{share}."
    ]
    if counts["size_error"] is not None:
        lines += [
            f"A found object's diameter is off by {counts['size_error']:.1f}%, "
            f"with a bias of {counts['size_bias']:+.1f}%.",
            f"TP / (TP + FP + FN) is {counts['jaccard50']:.2f} at IoU 0.5, and {counts['jaccard75']:.2f} at 0.75. "
            f"F1 is {counts['f1']:.1f}.",
        ]
    if (images := counts["threshold_images"]) and images < FEW_IMAGES:
        lines.append(
            f"The threshold rests on too few images ({images}) to trust, so the counts in new ones may be further off. "
            "Train with --folds, or score more images."
        )
    return lines


def coco_figures(summary: dict[str, Any]) -> dict[str, float | None]:
    """One kind's AP, AP50 and so on, without the interval and the classes."""
    return {name: value for name, value in summary.items() if name not in ("per_class", *INTERVAL_KEYS)}


def ap_sum(metrics: Metrics) -> float:
    """The sum of the box, mask and keypoint APs, by which the best checkpoint is chosen.

    Without a validation split it is always 0, so the best checkpoint is the last.
    """
    return sum(summary["AP"] or 0 for summary in by_kind(metrics).values())


def unusual_cap(metrics: Metrics) -> int | None:
    """The most detections that were counted in an image, or None if that is COCO's 100."""
    # The cap is in the names of the recalls: AR1, AR10, AR100.
    names = [name for summary in metrics.values() for name in summary]
    cap = max(int(name[2:]) for name in names if name.startswith("AR") and name[2:].isdecimal())
    return cap if cap > COCO_CAP else None


def headline(metrics: Metrics) -> str:
    """One line for a log, such as "box AP 41.2 (AP50 62.0), mask AP 37.5 (AP50 59.1)"."""
    return ", ".join(
        f"{KIND_NAMES[kind]} AP {cell(summary['AP'])} (AP50 {cell(summary['AP50'])})"
        for kind, summary in by_kind(metrics).items()
    )


def format_metrics(metrics: Metrics) -> str:
    """A table of COCO's metrics, then one with each class that has objects or detections."""
    counts, metrics = metrics.get(COUNTS), by_kind(metrics)
    summary_rows = _summary_rows(metrics)
    class_rows = _class_rows(metrics)
    paragraphs = [align(summary_rows), align(class_rows)]
    if any(summary.get("AP_low") is not None for summary in metrics.values()):
        intervals = ", ".join(f"{KIND_NAMES[kind]} AP {with_interval(summary)}" for kind, summary in metrics.items())
        paragraphs.insert(1, f"With 95% intervals over the images: {intervals}")

    if counts:
        paragraphs.append("\n".join(describe_counts(counts)))
    if any(UNDEFINED in row[1:] for row in summary_rows + class_rows):
        paragraphs.append(f"{UNDEFINED}: the data has no objects of that size or class")
    if any("unlabelled_images" in row for summary in metrics.values() for row in summary["per_class"].values()):
        paragraphs.append(
            "Some images are not labelled for every class. As in LVIS, a detection of such a class does not count "
            "as a false positive there. To count it, set data.labelled_classes=all."
        )
    if unusual_cap(metrics):
        paragraphs.append(
            f"These metrics count more than COCO's {COCO_CAP} detections per image, "
            "so they cannot be compared with published ones."
        )
    return "\n\n".join(paragraphs)


def with_interval(summary: dict[str, Any]) -> str:
    """One kind's AP with its interval, if it has one, as in "41.2 (36.0 to 46.7)"."""
    if summary.get("AP_low") is None:
        return cell(summary["AP"])
    return f"{cell(summary['AP'])} ({cell(summary['AP_low'])} to {cell(summary['AP_high'])})"


def figure_groups(metrics: Metrics) -> dict[tuple[str, ...], list[str]]:
    """Group the kinds that can share a table header: the metrics' names -> the kinds."""
    groups: dict[tuple[str, ...], list[str]] = {}
    for kind, summary in metrics.items():
        names = tuple(coco_figures(summary))
        groups.setdefault(names, []).append(kind)
    return groups


def align(rows: list[list[str]]) -> str:
    """Rows of equal length as a table, the first column flush left and the others flush right."""
    rows = [[printable(text) for text in row] for row in rows]
    name_width, *widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    lines = []
    for name, *cells in rows:
        padded_cells = [text.rjust(width) for text, width in zip(cells, widths, strict=True)]
        lines.append("  ".join([name.ljust(name_width), *padded_cells]))
    return "\n".join(lines)


def _summary_rows(metrics: Metrics) -> list[list[str]]:
    rows = []
    for names, kinds in figure_groups(metrics).items():
        rows.append(["", *names])
        for kind in kinds:
            cells = [cell(metrics[kind][name]) for name in names]
            rows.append([KIND_NAMES[kind], *cells])

    # Keypoints have fewer metrics than boxes and masks.
    longest = max(len(row) for row in rows)
    return [row + [""] * (longest - len(row)) for row in rows]


def _class_rows(metrics: Metrics) -> list[list[str]]:
    columns = [(kind, figure) for kind in metrics for figure in ("AP", "AP50")]
    titles = [f"{KIND_NAMES[kind]} {figure}" for kind, figure in columns]
    rows = [["class", "objects", "detections", *titles]]

    any_kind = next(iter(metrics.values()))  # all have the same counts
    for name, counts in any_kind["per_class"].items():
        if counts["objects"] or counts["detections"]:
            cells = [cell(metrics[kind]["per_class"][name][figure]) for kind, figure in columns]
            rows.append([name, str(counts["objects"]), str(counts["detections"]), *cells])
    return rows


def cell(value: float | None) -> str:
    """A figure with one decimal."""
    return UNDEFINED if value is None else f"{value:.1f}"


def format_comparison(comparison: Comparison) -> str:
    """A column for each run, the best first, and a conclusion on each difference."""
    runs, kinds = comparison["runs"], comparison["kinds"]
    aps = [[f"{KIND_NAMES[kind]} AP", *(with_interval(run["metrics"][kind]) for run in runs)] for kind in kinds]
    speeds = [
        [title, *(UNDEFINED if run[key] is None else f"{run[key]:g}" for run in runs)] for key, title in SPEEDS.items()
    ]
    settings = [[key, *map(_setting, values)] for key, values in comparison["settings"].items()]

    rows = [["", *(run["name"] for run in runs)]]
    for section in filter(None, [aps, speeds, settings, _compared_class_rows(comparison)]):
        rows += [*section, [""] * (1 + len(runs))]
    table = "\n".join(line.rstrip() for line in align(rows[:-1]).splitlines())

    conclusions = [_conclusion(run, runs[0], kind) for run in runs[1:] for kind in kinds]
    note = (
        f"The 95% intervals, from resampling the {comparison['images']} images, show how AP depends on the choice of "
        "images. AP also changes with the training seed: to see by how much, compare runs that differ only in it."
    )
    return "\n\n".join([table, "\n".join(conclusions), note])


def _setting(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= LONGEST_VALUE else "..." + text[3 - LONGEST_VALUE :]


def _compared_class_rows(comparison: Comparison) -> list[list[str]]:
    rows = []
    for kind in comparison["kinds"]:
        by_run = [run["metrics"][kind]["per_class"] for run in comparison["runs"]]
        for name in (name for name, summary in by_run[0].items() if summary["objects"]):
            rows.append([f"{KIND_NAMES[kind]} AP of {name}", *(cell(classes[name]["AP"]) for classes in by_run)])
    return rows


def _conclusion(run: dict[str, Any], best: dict[str, Any], kind: str) -> str:
    gap = run["against_best"][kind]
    start = f"{run['name']} against {best['name']}, {KIND_NAMES[kind]} AP: {gap['difference']:+.1f}"
    if gap["low"] is None:
        return f"{start}; with only one image, this may be noise"
    conclusion = "more than noise" if gap["is_significant"] else "within the noise"
    return f"{start} ({gap['low']:+.1f} to {gap['high']:+.1f}), {conclusion}"
