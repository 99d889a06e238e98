"""Reads the labels to score a model on, without the images that it has learnt from."""

import json
import logging
import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from detkit.config.schema import Config, DataConfig
from detkit.data.annotations import Annotations
from detkit.data.checks.inspection import Inspection
from detkit.data.discovery.sources import dataset_labels
from detkit.data.findings import Findings
from detkit.data.grouping import group_by, rows_by_value
from detkit.data.holdout import choose_held_out
from detkit.data.images.naming import plain_split_of
from detkit.data.leaks import without_learnt_images
from detkit.data.preparation import accept_truth, read_truth
from detkit.data.seen import SeenImages
from detkit.engine.checkpoint.run_folder import HELD_OUT
from detkit.weights.build import same_dataset
from detkit.weights.file import is_checkpoint, read_metrics, require_dataset

log = logging.getLogger(__name__)


def truth_in_files(
    checkpoint: str | Path, settings: Config, trained_on: DataConfig, seen: SeenImages, split: str
) -> Annotations:
    """Read a `split` of the data in `settings`, for a model that was `trained_on` some data and has `seen` it.

    If it is the dataset from which the run held images out, those are "val", and are not in "train".
    """
    data = settings.data
    require_dataset(data, split, checkpoint)

    may_have_held_out = seen.is_held_out if seen.learnt else trained_on.train and not trained_on.val
    if may_have_held_out and not data.val and split != "test":
        truth = _as_the_run_split_it(Path(checkpoint).expanduser(), settings, trained_on, seen, split)
        if truth is not None:
            return truth

    truth = read_truth(settings, split=split, is_trained=same_dataset(data, trained_on))
    names_training_file = all(
        Path(source).expanduser().is_file() and plain_split_of(Path(source).name) == "train"
        for source in data.val or data.train
    )
    return truth if split == "train" else without_learnt(truth, settings, seen, names_training_file)


def without_learnt(truth: Annotations, settings: Config, seen: SeenImages, is_wanted: bool = False) -> Annotations:
    """The part of `truth` that is a test of the model. Raises a DataError if there is none.

    All of it stays if the user allows leaks, or if a score on just the training images `is_wanted`.
    """
    is_learnt = seen.were_learnt(truth)
    if not is_learnt.any():
        return truth
    if settings.data.allow_leaks or (is_wanted and (is_learnt | seen.were_scored(truth)).all()):
        log.warning("the weights have learnt from %d of the scored images, so AP is too high", is_learnt.sum())
        return truth

    inspection = Inspection(settings)
    truth = without_learnt_images(truth, is_learnt, inspection.findings)
    inspection.accept()
    return truth


def _as_the_run_split_it(
    checkpoint: Path, settings: Config, trained_on: DataConfig, seen: SeenImages, split: str
) -> Annotations | None:
    """None if the data is not the run's."""
    inspection = Inspection(settings)
    labels = dataset_labels(settings, inspection.findings)
    if "val" in labels.splits or "train" not in labels.splits:
        if split == "val" and "val" in labels.splits and same_dataset(settings.data, trained_on):
            # Of several datasets, those without a validation split were trained on whole.
            inspection.read(labels.only(["val"]))
            accept_truth(inspection, is_trained=True)
            return without_learnt(inspection.written["val"], settings, seen)
        return None

    inspection.read(labels.only(["train"]))
    inspection.findings.refuse_errors()
    whole = inspection.written["train"]
    if seen.learnt:
        held_out = seen.were_scored(whole) & seen.were_learnt(whole).any()
    else:
        held_out = _held_out_without_hashes(checkpoint, inspection, trained_on)
    if not held_out.any():
        return None

    accept_truth(inspection, is_trained=True)
    log.info("the run held out %d of these %d images for validation", held_out.sum(), len(held_out))
    return replace(whole.with_images(held_out), is_held_out=True) if split == "val" else whole.with_images(~held_out)


def _held_out_without_hashes(checkpoint: Path, inspection: Inspection, trained_on: DataConfig) -> np.ndarray:
    """Which images the run held out, bool [images], for weights that have no SeenImages.

    The same data gives the same choice again. The run's held_out.json, the dataset's path or the
    stored numbers of objects show whether it is the same data.
    """
    whole = inspection.written["train"]
    again = choose_held_out(inspection.repaired["train"], trained_on, Findings(), inspection.pixels)

    if (listing := checkpoint.with_name(HELD_OUT)).is_file():
        listed = _listed_images(listing)
        rows = rows_by_value(whole.objects.image, len(whole.images))
        keys = [
            _key(str(image.path), whole.objects.boxes[own].tolist())
            for image, own in zip(whole.images, rows, strict=True)
        ]
        if sorted(keys[index][0] for index in np.flatnonzero(again)) == sorted(name for name, _ in listed.elements()):
            return again
        uses = Counter(keys)
        found = np.array([uses[key] == listed[key] for key in keys])
        if 2 * found.sum() >= listed.total():
            return found

    metrics = read_metrics(checkpoint) if checkpoint.is_file() and is_checkpoint(checkpoint) else {}
    stored = Counter({name: row["objects"] for name, row in metrics.get("bbox", {}).get("per_class", {}).items()})
    chosen = whole.with_images(again)
    if again.any() and stored == Counter(chosen.with_objects(~chosen.objects.crowd).class_counts()):
        return again

    log.warning("these weights do not record their images; if they have learnt from any that is scored, AP is too high")
    return again & same_dataset(inspection.config.data, trained_on)


def _listed_images(path: Path) -> Counter[tuple[str, int]]:
    document = json.loads(path.read_bytes())
    by_image = group_by(document["annotations"], lambda row: row["image_id"])
    return Counter(
        _key(image["file_name"], [row["bbox"] for row in by_image.get(image["id"], [])]) for image in document["images"]
    )


def _key(path: str, boxes: list[list[float]]) -> tuple[str, int]:
    """What identifies an image after a move: its file's name and the sum of its boxes' numbers."""
    return path.replace("\\", "/").rpartition("/")[2], round(math.fsum(map(math.fsum, boxes)))
