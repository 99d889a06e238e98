"""report.html for a model or a results file."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from detkit.errors import DataError
from detkit.evaluation import analysis
from detkit.evaluation.evaluation import Evaluation
from detkit.evaluation.metrics import unusual_cap
from detkit.evaluation.outcomes import Fate, Outcomes
from detkit.evaluation.table import KIND_NAMES, figure_groups
from detkit.report.charts import PALETTE, Chart, Series, chart
from detkit.report.drawing import FAULTY, IGNORED, SOUND, Picture
from detkit.report.page import write_page
from detkit.report.pictures import detection_mark

Row = dict[str, Any]
WORST_IMAGES, CONFUSED_CLASSES = 12, 20
FALLBACK_THRESHOLD = 0.5  # when nothing was hit, so that no threshold is best


def write_model_page(
    path: Path,
    facts: dict[str, str],
    log_rows: Sequence[Row],
    evaluation: Evaluation,
    read_image: Callable[[int], np.ndarray],
) -> None:
    """`facts` head the page, and `read_image` takes a position in the scored split."""
    values: Row = {"facts": facts, "curves": list(_curves(log_rows)), "metrics": evaluation.metrics}
    if (outcomes := evaluation.outcomes) and evaluation.metrics:
        threshold = FALLBACK_THRESHOLD if evaluation.threshold is None else evaluation.threshold
        counts = analysis.count_by_class(outcomes, threshold)
        values |= {
            "kinds": {kind: KIND_NAMES[kind] for kind in evaluation.metrics},
            "groups": figure_groups(evaluation.metrics),
            "cap": unusual_cap(evaluation.metrics),
            "threshold": threshold,
            "is_best_threshold": evaluation.threshold is not None,
            "overall": _rates(*(int(column.sum()) for column in counts)),
            "classes": list(_classes(evaluation, counts)),
            "trade_offs": _trade_offs(outcomes, threshold),
            "costs": sorted(analysis.costs(outcomes)[1].items(), key=lambda item: -item[1][0]),
            "confusion": _confusion(outcomes, threshold),
            "worst": list(_worst_images(outcomes, threshold, read_image)),
        }
    write_page("model.html", path, **values)


def _curves(rows: Sequence[Row]) -> Iterator[Chart]:
    def series(name: str, key: str) -> Series:
        points: list[Any] = [(row.get("epoch"), row.get(key)) for row in rows]
        points = [point for point in points if all(isinstance(x, int | float) and math.isfinite(x) for x in point)]
        return Series(name, [x for x, _ in points], [y for _, y in points])

    terms = [key for key in (rows[-1] if rows else ()) if key.startswith("loss_")]
    scores = [
        (f"{name} {figure}", f"{kind}/{figure}") for figure in ("AP", "AP50") for kind, name in KIND_NAMES.items()
    ]
    for title, lines in {
        "Loss": [("training", "loss"), ("validation", "val/loss")],
        "Validation AP": scores,
        "Training loss by term": [(key.removeprefix("loss_").replace("_", " "), key) for key in terms],
        "Learning rate": [("rate", "lr")],
    }.items():
        if (made := chart(title, "epoch", [series(*line) for line in lines])).lines:
            yield made


def _rates(hits: int, false: int, missed: int) -> Row:
    def percent(part: int, whole: int) -> float | None:
        return 100 * part / whole if whole else None

    rates = {"precision": percent(hits, hits + false), "recall": percent(hits, hits + missed)}
    return rates | {"f1": percent(2 * hits, 2 * hits + false + missed), "hits": hits, "false": false, "missed": missed}


def _classes(evaluation: Evaluation, counts: analysis.Counts) -> Iterator[Row]:
    by_kind = {kind: figures["per_class"] for kind, figures in evaluation.metrics.items()}
    for position, (name, row) in enumerate(next(iter(by_kind.values())).items()):
        if row["objects"] or row["detections"]:
            scores = {kind: classes[name] for kind, classes in by_kind.items()}
            rates = _rates(*(int(column[position]) for column in counts))
            yield {"name": name, "objects": row["objects"], "scores": scores, **rates}


def _trade_offs(outcomes: Outcomes, threshold: float) -> list[Chart]:
    names, sizes = list(outcomes.truth.categories.values()), outcomes.class_sizes
    curves = analysis.precision_curves(outcomes.classes, outcomes.fates, sizes)
    shown = sorted(curves, key=lambda label: -sizes[label])[: len(PALETTE) - 1]
    lines = [Series(names[label], analysis.RECALLS, curves[label]) for label in shown]
    if len(curves) > 1:
        lines.append(Series("all classes", analysis.RECALLS, np.mean(list(curves.values()), 0)))
    title = "Precision by recall" + (f", the {len(shown)} commonest classes" if len(shown) < len(curves) else "")
    scores, *rates = analysis.f1_curve(outcomes)
    by_score = [
        Series(name, scores.clip(0, 1), y) for name, y in zip(("precision", "recall", "F1"), rates, strict=True)
    ]
    return [chart(title, "recall", lines, unit=True), chart("By score threshold", "score", by_score, threshold, True)]


def _confusion(outcomes: Outcomes, threshold: float) -> Row:
    """Of many classes, those that are confused the most."""
    table, names = analysis.confusion(outcomes, threshold), list(outcomes.truth.categories.values())
    used = np.flatnonzero((table.sum(0) + table.sum(1))[:-1])
    mixed = table[:-1, :-1].sum(0) + table[:-1, :-1].sum(1) - 2 * table.diagonal()[:-1]
    shown = np.sort(used[np.argsort(-mixed[used], kind="stable")[:CONFUSED_CLASSES]]).tolist()
    cells, totals = table[np.ix_([*shown, -1], [*shown, -1])], table.sum(1)[[*shown, -1], None]
    shares = cells / np.maximum(totals, 1)
    rows = [list(zip(*pair, strict=True)) for pair in zip(cells.tolist(), shares.round(2).tolist(), strict=True)]
    return {"names": [names[label] for label in shown], "rows": rows, "hidden": len(used) - len(shown)}


def _worst_images(outcomes: Outcomes, threshold: float, read_image: Callable[[int], np.ndarray]) -> Iterator[Row]:
    truth, kept, counts = outcomes.truth, outcomes.scores > threshold, analysis.count_by_image(outcomes, threshold)
    names, missed = list(truth.categories.values()), outcomes.unmatched(kept & (outcomes.fates == Fate.HIT))
    mistakes = counts.false + counts.missed
    for index in np.lexsort((counts.hits, -mistakes))[: min(WORST_IMAGES, np.count_nonzero(mistakes))].tolist():
        row = {"name": truth.images[index].file_name, **_rates(*(int(column[index]) for column in counts))}
        try:
            picture = Picture(read_image(index), skeleton=truth.skeleton)
        except DataError:
            yield row | {"pictures": None}
            continue
        # The faults come first, so that they are on top and keep their captions.
        own = sorted(np.flatnonzero(truth.objects.image == index), key=lambda at: not missed[at])
        objects = truth.objects[np.array(own, np.int64)]
        colours = [IGNORED if truth.objects.crowd[at] else FAULTY if missed[at] else SOUND for at in own]
        labels = (
            picture.mark(
                box,
                names[objects.category[at]],
                colours[at],
                None,
                truth.masks[objects.mask[at]],
                objects.keypoints[at],
            )
            for at, box in enumerate(objects.corners)
        )
        rows = sorted(np.flatnonzero(kept & (outcomes.images == index)), key=lambda at: -outcomes.fates[at])
        by_fate: dict[int, tuple[int, int, int]] = {Fate.HIT: SOUND, Fate.IGNORED: IGNORED}
        found = (detection_mark(picture, outcomes, at, by_fate.get(outcomes.fates[at], FAULTY)) for at in rows)
        yield row | {"pictures": (picture.with_marks(labels), picture.with_marks(found))}
