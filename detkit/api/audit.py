"""`detkit.audit`: the training labels that are probably wrong."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from detkit.api.evaluate import split_named
from detkit.api.load import torch_backend
from detkit.api.threshold import stored_threshold
from detkit.api.truth import truth_in_files
from detkit.config.resolver import DataPaths
from detkit.config.source import read_overrides
from detkit.data.annotations import Annotations
from detkit.data.grouping import rows_by_value
from detkit.data.loading.dataset import Dataset
from detkit.data.merge import spelt_as
from detkit.engine.checkpoint.run_folder import BEST, fold_folder
from detkit.errors import abridge
from detkit.evaluation.evaluator import require_a_shared_class
from detkit.files import new_run_folder
from detkit.inference.backend import ImageDetector, unlabelled
from detkit.inference.predictor import assemble
from detkit.labelling.suspects import LOWEST_SCORE, Evidence, Suspect, audit_views, find_suspects
from detkit.models.crowds import Growth
from detkit.models.detector import Detector
from detkit.ops.cpu.openmp import sharing_the_cores
from detkit.outputs import Output, job_name
from detkit.progress import progress_bar
from detkit.public import public
from detkit.report.close_ups import write_audit_page
from detkit.report.page import check_destination
from detkit.sharing import shareable_names
from detkit.weights.build import restore
from detkit.weights.file import Checkpoint

log = logging.getLogger(__name__)
LIST = "audit.json"
PAGE = "audit.html"


@public
def audit(
    checkpoint: str | Path,
    data: DataPaths = None,
    out: str | Path | None = None,
    *,
    overrides: Sequence[str] = (),
    split: str | None = None,
) -> list[dict[str, Any]]:
    """Rank the labels that are probably wrong, and write audit.json and audit.html, as `detkit audit` does.

    `data` is a label file, or a folder for its training split or its `split`; by default it is the
    one that the model was trained with. Returns the rows of audit.json, the most suspect first.
    """
    split = split_named(split, data) if split else "train"
    folder = Path(out).expanduser() if out else new_run_folder("audit")
    sources = [data] if isinstance(data, str | Path) else data or []
    output = Output(folder, job_name(f"audit {split}", checkpoint, *sources))
    output.claim([folder / LIST])
    check_destination(folder / PAGE, flag="--out")

    model, config, weights = restore(checkpoint, overrides, data=data)
    truth = truth_in_files(checkpoint, config, weights.config.data, weights.seen, split, with_learnt=True)
    truth = spelt_as(truth, model.classes)
    require_a_shared_class(model, truth)
    class_names = [category.name for category in model.classes]
    if unknown := [category.name for category in truth.classes() if category.name not in class_names]:
        log.warning("the model does not know these classes, so only their duplicates are found: %s", abridge(unknown))

    growth = Growth.unless_stated(read_overrides(overrides))
    images = Dataset(truth, (), config.model.input)
    evidence: list[Evidence] = []
    for judge, indices in _judges(checkpoint, weights, model, truth, overrides):
        detector = assemble(torch_backend(judge, config, growth), audit_views(config, model.classes))
        with sharing_the_cores(judge.device):
            evidence += _evidence(detector, truth, images, indices, stored_threshold(weights, config))
    suspects = find_suspects(evidence, class_names)

    rows = list(_rows(suspects, truth))
    output.write_text(folder / LIST, "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n")
    facts = {"Weights": str(checkpoint), "Labels": truth.describe()}
    write_audit_page(
        folder / PAGE, facts, suspects, truth, class_names, lambda index: images.sample(index).image, config.data.train
    )
    return rows


def _judges(
    checkpoint: str | Path, weights: Checkpoint, model: Detector, truth: Annotations, overrides: Sequence[str]
) -> Iterator[tuple[Detector, list[int]]]:
    """Each model with the images that it is to audit. After a run with folds, that is the one that did not see them."""
    is_left = np.ones(len(truth.images), bool)
    for fold in range(1, (weights.config.train.folds or 0) + 1):
        path = fold_folder(Path(checkpoint).expanduser().parent, fold) / BEST
        if path.is_file():
            fold_model, _, fold_weights = restore(path, overrides)
            is_own = is_left & fold_weights.seen.were_scored(truth)
            is_left &= ~is_own
            yield fold_model, np.flatnonzero(is_own).tolist()

    if (is_left & weights.seen.were_learnt(truth)).any():
        log.warning("the model may have memorised wrong labels; a run with --folds 3 can show those too")
    yield model, np.flatnonzero(is_left).tolist()


def _evidence(
    detector: ImageDetector, truth: Annotations, images: Dataset, indices: list[int], threshold: float
) -> Iterator[Evidence]:
    rows_by_image = rows_by_value(truth.objects.image, len(images))
    progress = progress_bar("auditing", indices, unit="image", disable=not indices)
    for found in detector((unlabelled(images.sample(index).image) for index in progress), LOWEST_SCORE):
        index = indices[found.index]
        yield Evidence.of(truth, index, rows_by_image[index], found.prediction, threshold)


def _rows(suspects: list[Suspect], truth: Annotations) -> Iterator[dict[str, Any]]:
    objects = truth.objects
    ids = objects.ids.tolist()
    names = list(truth.categories.values())
    file_names = shareable_names([image.file_name for image in truth.images])
    for score, kind, image, row, seen, twin in suspects:
        detection = seen and {"category": seen.category, "bbox": list(seen.box), "score": seen.score}
        yield {
            "file_name": file_names[image],
            "kind": kind.value,
            "annotation_id": None if row is None else ids[row],
            "bbox": list(seen.box) if seen and row is None else objects.boxes[row].tolist(),
            "score": round(score, 4),
            "category": None if row is None else names[objects.category[row]],
            "duplicate_of": None if twin is None else ids[twin],
            "detection": detection,
        }
