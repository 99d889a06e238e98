"""Reads the labels to score a model on, without the images that it has learnt from."""

import json
import logging
import math
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from detkit.config.data import DataConfig
from detkit.config.schema import Config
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
from detkit.engine.checkpoint.run_folder import BEST, HELD_OUT
from detkit.errors import DataError
from detkit.weights.build import same_dataset
from detkit.weights.file import is_checkpoint, read_metrics, require_dataset

log = logging.getLogger(__name__)


def truth_in_files(
    checkpoint: str | Path,
    settings: Config,
    trained_on: DataConfig,
    seen: SeenImages,
    split: str,
    with_learnt: bool = False,
) -> Annotations:
    """Read a `split` of the data in `settings`, for a model that was `trained_on` some data and has `seen` it.

    The model's own dataset is read as its run read it, wherever it is. The images that the run held
    out are then "val", and are not in "train". `with_learnt` leaves no image out of a split.
    """
    data = settings.data
    require_dataset(data, split, checkpoint)

    file = Path(checkpoint).expanduser()
    inspection = Inspection(_with_reading_keys(settings, trained_on), as_a_run=True)
    held_out = _recognise(inspection, file, trained_on, seen)
    if held_out is None and (trained_on.box_format or trained_on.coordinates):
        # A converted copy of the dataset has the same images, but its boxes are in COCO's format.
        inspection = Inspection(_with_reading_keys(settings, trained_on, "box_format", "coordinates"))
        held_out = _recognise(inspection, file, trained_on, seen)

    if held_out is None:
        truth = read_truth(settings, split=split)
    elif split == "val" and held_out.any():
        truth = replace(accept_truth(inspection, "train", is_trained=True).with_images(held_out), is_held_out=True)
    elif split in inspection.written:
        truth = accept_truth(inspection, split, is_trained=True)
        truth = truth if with_learnt else truth.with_images(~held_out)
    else:
        truth = read_truth(inspection.config, split=split, is_trained=True)

    if with_learnt or split == "train":
        return truth
    names_training_file = all(
        Path(source).expanduser().is_file() and plain_split_of(Path(source).name) == "train"
        for source in data.val or data.train
    )
    return without_learnt(truth, settings if held_out is None else inspection.config, seen, names_training_file)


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


def _with_reading_keys(settings: Config, trained_on: DataConfig, *except_for: str) -> Config:
    """Add the run's data settings, such as `crowds` and `box_format`, where the user has not stated them."""
    stated = {*settings.data.model_fields_set, *except_for, "train", "val", "images", "names"}
    open_keys = DataConfig.model_fields.keys() - stated
    data = settings.data.model_copy(update={key: getattr(trained_on, key) for key in open_keys})
    return settings.model_copy(update={"data": data})


def _recognise(inspection: Inspection, checkpoint: Path, trained_on: DataConfig, seen: SeenImages) -> np.ndarray | None:
    """Read the validation split, or without one the training split, to see whether this is the run's dataset.

    Returns which of those images the run held out, bool [images], or None for another dataset.
    """
    config = inspection.config
    if not (seen.learnt or trained_on.train):  # the weights are another framework's
        return None
    try:
        labels = dataset_labels(config, inspection.findings)
        name = "val" if "val" in labels.splits else "train"
        inspection.read(labels.only([name]))
    except DataError:  # the run's settings need not suit another dataset
        return None
    if name not in inspection.repaired:
        return None

    split = inspection.written[name]
    nothing = np.zeros(len(split.images), bool)
    is_same_path = same_dataset(config.data, trained_on)
    if not seen.learnt:
        if name == "train" and not trained_on.val and not inspection.findings.errors():
            return _held_out_without_hashes(checkpoint, inspection, trained_on, is_same_path)
        return nothing if is_same_path or _has_scored_counts(split, checkpoint) else None

    with_boxes = bool(config.data.box_format or config.data.coordinates)
    if not is_same_path and not seen.recognises(inspection.repaired[name], with_boxes):
        return None
    has_held_out = name == "train" and seen.is_held_out and seen.were_learnt(split).any()
    return seen.were_scored(split) if has_held_out else nothing


def _held_out_without_hashes(
    checkpoint: Path, inspection: Inspection, trained_on: DataConfig, is_same_path: bool
) -> np.ndarray | None:
    """As `_recognise`, for weights that have no SeenImages. The same data gives the same choice again."""
    whole = inspection.written["train"]
    again = choose_held_out(inspection.repaired["train"], trained_on, Findings(), inspection.pixels)

    if (listing := checkpoint.with_name(HELD_OUT)).is_file():
        listed = _listed_images(listing)
        boxes = (whole.objects.boxes[rows].tolist() for rows in rows_by_value(whole.objects.image, len(whole.images)))
        keys = [_key(str(image.path), own) for image, own in zip(whole.images, boxes, strict=True)]
        uses = Counter(keys)
        # Where a held-out image and a learnt one have the same key, the repeated choice decides.
        found = np.array([uses[key] == listed[key] for key in keys]) | (again & [key in listed for key in keys])
        if 2 * found.sum() >= listed.total():
            return found
    if _has_scored_counts(whole.with_images(again), checkpoint):
        return again

    log.warning("these weights do not record their images; if they have learnt from any that is scored, AP is too high")
    return again if is_same_path else None


def _has_scored_counts(split: Annotations, checkpoint: Path) -> bool:
    """Whether it has as many objects of each class as the run was scored on. Only its best weights record those."""
    files = [file for file in (checkpoint, checkpoint.with_name(BEST)) if file.is_file() and is_checkpoint(file)]
    metrics = next(filter(None, map(read_metrics, files)), {})
    stored = Counter({name: row["objects"] for name, row in metrics.get("bbox", {}).get("per_class", {}).items()})
    return bool(stored) and stored == Counter(split.with_objects(~split.objects.crowd).class_counts())


def _listed_images(path: Path) -> Counter[tuple[str, int]]:
    document = json.loads(path.read_bytes())
    by_image = group_by(document["annotations"], lambda row: row["image_id"])
    return Counter(
        _key(image["file_name"], [row["bbox"] for row in by_image.get(image["id"], [])]) for image in document["images"]
    )


def _key(path: str, boxes: list[list[float]]) -> tuple[str, int]:
    """What identifies an image after a move: its file's name and the sum of its boxes' numbers."""
    return path.replace("\\", "/").rpartition("/")[2], round(math.fsum(map(math.fsum, boxes)))
