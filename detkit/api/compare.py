"""`detkit.compare`: runs side by side, scored on the same images."""

import statistics
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from detkit.api.evaluate import model_and_truth
from detkit.config.resolver import DataPaths
from detkit.config.schema import Config
from detkit.data.annotations import Annotations, Fingerprint
from detkit.data.loading.dataset import Dataset
from detkit.distributed.world import World
from detkit.engine.checkpoint.run_folder import BEST, STATES
from detkit.engine.checkpoint.state_file import read_fingerprints
from detkit.engine.device import move_to_device
from detkit.engine.writers import ROWS_FILE, read_rows
from detkit.errors import DataError, DetkitError, RunError
from detkit.evaluation.evaluation import Evaluation
from detkit.evaluation.evaluator import Evaluator
from detkit.evaluation.metrics import Comparison, ap_sum, by_kind
from detkit.models.detector import Detector
from detkit.ops.cpu.openmp import sharing_the_cores
from detkit.public import public
from detkit.sharing import is_hidden, portable, shareable
from detkit.structures.keypoints import Skeleton
from detkit.weights.file import read_checkpoint


class _Run(NamedTuple):
    name: str
    weights: Path
    model: Detector
    config: Config
    truth: Annotations


class _Scored(NamedTuple):
    run: _Run
    evaluation: Evaluation
    seconds: float


@public
def compare(runs: Sequence[str | Path], data: DataPaths = None, *, overrides: Sequence[str] = ()) -> Comparison:
    """Score run folders or weight files on the same images, as `detkit compare --json` does.

    Without `data`, those are the runs' own validation split, which must be the same for all.
    Returns the runs, the best first, with their differences and how sure those are.
    """
    if len(runs) < 2:
        raise DetkitError("a comparison needs at least two runs", "`runs`", "give two or more")
    weights = [_weights_of(Path(run).expanduser()) for run in runs]
    if data is None:
        _require_same({str(run): _scored_in_training(file) for run, file in zip(runs, weights, strict=True)})

    opened = [
        _Run(str(run), file, *model_and_truth(file, data, None, overrides)[:3])
        for run, file in zip(runs, weights, strict=True)
    ]
    opened = [run._replace(truth=_in_order_of(opened[0].truth, run.truth)) for run in opened]
    _require_same({run.name: Fingerprint.of(run.truth.with_skeleton(Skeleton())) for run in opened})

    scored = [_score(run) for run in opened]
    kinds = [kind for kind in by_kind(scored[0].evaluation.metrics) if all(_has_ap(one, kind) for one in scored)]
    scored.sort(key=lambda one: -ap_sum({kind: one.evaluation.metrics[kind] for kind in kinds}))
    configs = [read_checkpoint(one.run.weights).config.model_dump(mode="json") for one in scored]
    shown = shareable if is_hidden(configs) else portable  # weights outside their run's folder lack their paths
    return {
        "images": len(opened[0].truth.images),
        "kinds": kinds,
        "runs": [_describe(one, scored[0], kinds) for one in scored],
        "settings": dict(_differences([shown(config) for config in configs])),
    }


def _weights_of(run: Path) -> Path:
    weights = run / BEST if run.is_dir() else run
    if not weights.is_file():
        what = f"this folder has no {BEST}" if run.is_dir() else "there is no such run"
        raise RunError(what, run, "give the folder that `detkit train` wrote, or a weight file")
    return weights


def _scored_in_training(weights: Path) -> Fingerprint | None:
    """The run's validation split as it was then, from its resume state. Weights that know their images need none."""
    states = sorted(weights.parent.glob(STATES))
    return read_fingerprints(states[-1]).get("val") if states and not read_checkpoint(weights).seen.learnt else None


def _in_order_of(first: Annotations, truth: Annotations) -> Annotations:
    """`truth` with its images in the order of `first`. Two runs may have listed their datasets in another order."""
    places = {image.digest: place for place, image in enumerate(first.images)}
    order = np.argsort([places.get(image.digest, -1) for image in truth.images], kind="stable")
    objects = replace(truth.objects, image=order.argsort().astype(np.int32)[truth.objects.image])
    images = [truth.images[index] for index in order]
    return replace(truth, images=images, objects=objects[objects.image.argsort(kind="stable")])


def _require_same(by_run: dict[str, Fingerprint | None]) -> None:
    known = {name: split for name, split in by_run.items() if split}
    if len(set(known.values())) > 1:
        where = "; ".join(f"{name}: {split.describe()}, checksum {split.digest[:6]}" for name, split in known.items())
        what = "these runs were evaluated on different data (images, labels or classes), so they cannot be ranked"
        raise DataError(what, where, "give --data with labelled images that none of the runs was trained on")


def _score(run: _Run) -> _Scored:
    model = run.model
    move_to_device(model, run.config.device)
    with sharing_the_cores(model.device):
        evaluator = Evaluator(model, run.truth, Dataset(run.truth, (), run.config.model.input), run.config, World())
        evaluator.rehearse()  # or the first run would pay for warming the process up
        start = time.perf_counter()
        evaluation = evaluator()
        seconds = time.perf_counter() - start
    model.cpu()
    return _Scored(run, evaluation, seconds)


def _has_ap(scored: _Scored, kind: str) -> bool:
    return scored.evaluation.metrics.get(kind, {}).get("AP") is not None


def _describe(scored: _Scored, best: _Scored, kinds: list[str]) -> dict[str, Any]:
    run = scored.run
    rows = read_rows(run.weights.parent / ROWS_FILE)
    speeds = [row["images_per_second"] for row in rows if row.get("images_per_second")]
    return {
        "name": run.name,
        "metrics": scored.evaluation.metrics,
        "against_best": {kind: _gap(scored.evaluation, best.evaluation, kind) for kind in kinds},
        "steps": rows[-1]["step"] if rows else None,
        "training_images_per_second": round(statistics.median(speeds), 1) if speeds else None,
        "evaluation_images_per_second": round(len(run.truth.images) / scored.seconds, 1),
    }


def _gap(own: Evaluation, best: Evaluation, kind: str) -> dict[str, Any]:
    difference = own.metrics[kind]["AP"] - best.metrics[kind]["AP"]
    interval = own.resampled[kind].paired_interval(best.resampled[kind], difference)
    low, high = interval or (None, None)
    is_significant = interval is not None and not interval.low <= 0 <= interval.high
    return {"difference": difference, "low": low, "high": high, "is_significant": is_significant}


def _differences(values: list[Any], key: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Each key that differs among the configs, with its value in each. A section that one lacks counts as one key."""
    if all(isinstance(value, dict) for value in values):
        for name in dict.fromkeys(name for value in values for name in value):
            yield from _differences([value.get(name) for value in values], f"{key}.{name}".lstrip("."))
    elif any(value != values[0] for value in values):
        yield key, ["set" if isinstance(value, dict) else value for value in values]
