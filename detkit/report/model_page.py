"""report.html for a model or a results file: the values that templates/model.html shows."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from detkit.drawing.picture import class_colours, css
from detkit.errors import abridge
from detkit.evaluation import analysis
from detkit.evaluation.counts import CountErrors
from detkit.evaluation.evaluation import Evaluation
from detkit.evaluation.metrics import COUNTS, KIND_NAMES, Metrics, by_kind, describe_counts, figure_groups, unusual_cap
from detkit.evaluation.outcomes import Outcomes
from detkit.evaluation.scoring import RECALLS
from detkit.report.charts import Chart, LogRow, Series, chart, found_against_true, training_curves
from detkit.report.page import write_page
from detkit.report.pictures import ImageReader, worst_images, worst_masks
from detkit.structures.threshold import FALLBACK_THRESHOLD

Values = dict[str, Any]  # for the template

MOST_CONFUSED_CLASSES = 20
MOST_CURVES = 7
MEAN_COLOUR = "#0f172a"


def write_model_page(
    path: Path,
    facts: dict[str, str],
    log_rows: Sequence[LogRow],
    evaluation: Evaluation,
    read_image: ImageReader,
    datasets: Sequence[str] = (),
) -> None:
    """Write a page with a model's metrics, training curves, error analysis and worst images.

    `facts` head the page. `log_rows` are those of the run's metrics.jsonl, if there is one.
    `read_image` takes a position in the scored split, and may raise DataError. For `datasets`, see `write_page`.
    """
    if evaluation.outcomes and (left_out := evaluation.outcomes.truth.left_out):
        names = abridge(image.file_name for image in left_out)
        why = "which have no labels or which the weights have learnt from"
        facts = facts | {"Left out of scoring": f"{len(left_out)} images, {why}: {names}"}
    curves = training_curves(log_rows)
    scores = _scores(evaluation, evaluation.outcomes, read_image) if evaluation.outcomes else {}
    write_page("model.html", path, datasets, facts=facts, curves=curves, metrics=by_kind(evaluation.metrics), **scores)


def _scores(evaluation: Evaluation, outcomes: Outcomes, read_image: ImageReader) -> Values:
    metrics = by_kind(evaluation.metrics)
    threshold = FALLBACK_THRESHOLD if evaluation.threshold is None else evaluation.threshold
    counts = analysis.count_by(outcomes, "class", threshold)
    totals = [int(column.sum()) for column in counts]

    by_name = class_colours(evaluation.class_names, outcomes.truth.categories.values())
    colours = {name: css(colour) for name, colour in by_name.items()}

    masks = None
    if "segm" in metrics:
        by_masks = Outcomes.of(outcomes.truth, outcomes.results, by_masks=True)
        masks = {
            "costs": _costliest_first(by_masks),
            "chart": _precision_recall_chart(by_masks, colours, "Mask precision by recall"),
            "worst": worst_masks(outcomes, by_masks, threshold, read_image),
        }

    return {
        "kinds": {kind: KIND_NAMES[kind] for kind in metrics},
        "groups": figure_groups(metrics),
        "cap": unusual_cap(metrics),
        "low_caps": evaluation.low_caps,
        "threshold": threshold,
        "is_best_threshold": evaluation.threshold is not None,
        "overall": _precision_and_recall(*totals),
        "classes": _class_rows(metrics, counts),
        "count_lines": describe_counts(evaluation.metrics[COUNTS]),
        "count_charts": _count_charts(evaluation.count_errors) if evaluation.count_errors else [],
        "trade_offs": [
            _precision_recall_chart(outcomes, colours, "Precision by recall"),
            _threshold_chart(outcomes, threshold),
        ],
        "costs": _costliest_first(outcomes),
        "colours": colours,
        "masks": masks,
        "confusion": _confusion_matrix(outcomes, threshold),
        "worst": worst_images(outcomes, threshold, read_image),
    }


def _count_charts(errors: CountErrors) -> list[Chart]:
    charts = [found_against_true("Found count by true count", "true count", "an image", errors.counts)]
    if len(errors.diameters):
        title = "Found diameter by true diameter"
        charts.append(found_against_true(title, "true diameter, px", "an object", errors.diameters))
    return charts


def _costliest_first(outcomes: Outcomes) -> list[tuple[str, analysis.ErrorCost]]:
    _, costs = analysis.costs(outcomes)
    return sorted(costs.items(), key=lambda item: -item[1].gain)


def _precision_and_recall(true_positives: int, false_positives: int, false_negatives: int) -> Values:
    detections = true_positives + false_positives
    objects = true_positives + false_negatives
    return {
        "precision": _percent(true_positives, detections),
        "recall": _percent(true_positives, objects),
        "f1": _percent(2 * true_positives, detections + objects),
        "true_positives": true_positives,
        "false_positives": false_positives,
        "false_negatives": false_negatives,
    }


def _percent(part: int, whole: int) -> float | None:
    return 100 * part / whole if whole else None


def _class_rows(metrics: Metrics, counts: analysis.Counts) -> list[Values]:
    """A row for each class that has objects or detections."""
    any_kind = next(iter(metrics.values()))  # all have the same classes and counts
    rows = []
    for label, (name, summary) in enumerate(any_kind["per_class"].items()):
        if not summary["objects"] and not summary["detections"]:
            continue
        class_counts = [int(column[label]) for column in counts]
        row = {
            "name": name,
            "objects": summary["objects"],
            "scores": {kind: metrics[kind]["per_class"][name] for kind in metrics},
        }
        rows.append(row | _precision_and_recall(*class_counts))
    return rows


def _precision_recall_chart(outcomes: Outcomes, colours: dict[str, str], title: str) -> Chart:
    names = list(outcomes.truth.categories.values())
    sizes = outcomes.class_sizes
    curves = analysis.precision_curves(outcomes.classes, outcomes.match_types, sizes)

    commonest_first = sorted(curves, key=lambda label: -sizes[label])
    shown = commonest_first[:MOST_CURVES]
    series = [Series(names[label], RECALLS, curves[label], colours[names[label]]) for label in shown]
    if len(curves) > 1:
        mean = np.mean(list(curves.values()), 0)
        series.append(Series("all classes", RECALLS, mean, MEAN_COLOUR))

    if len(shown) < len(curves):
        title += f", the {len(shown)} commonest classes"
    return chart(title, "recall", series, unit=True)


def _threshold_chart(outcomes: Outcomes, threshold: float) -> Chart:
    curve = analysis.f1_curve(outcomes)
    scores = curve.scores.clip(0, 1)
    series = [
        Series("precision", scores, curve.precision),
        Series("recall", scores, curve.recall),
        Series("F1", scores, curve.f1),
    ]
    return chart("By score threshold", "score", series, marker=threshold, unit=True)


def _confusion_matrix(outcomes: Outcomes, threshold: float) -> Values:
    """Each cell is its count and its share of its row. Of many classes, the most confused show."""
    true, detected = analysis.confusions(outcomes, threshold)
    names = list(outcomes.truth.categories.values())
    background = len(names)

    used = np.setdiff1d(np.union1d(true, detected), [background])
    is_between_classes = (true != detected) & (true != background) & (detected != background)
    confused = np.concatenate([true[is_between_classes], detected[is_between_classes]])
    confusions = np.bincount(confused, minlength=background)
    most_confused_first = used[np.argsort(-confusions[used], kind="stable")]
    shown = sorted(most_confused_first[:MOST_CONFUSED_CLASSES].tolist())

    labels = [*shown, background]
    rows = []
    for label in labels:
        whole_row = np.bincount(detected[true == label], minlength=background + 1)
        counts = whole_row[labels]
        shares = counts / max(whole_row.sum(), 1)
        rows.append(list(zip(counts.tolist(), shares.round(2).tolist(), strict=True)))

    return {
        "names": [names[label] for label in shown],
        "rows": rows,
        "hidden": len(used) - len(shown),
    }
