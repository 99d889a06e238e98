"""From a config, or from the user's own Datasets, to checked splits that are ready to load."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from detkit.config.schema import Config
from detkit.data.annotations import Annotations
from detkit.data.dataset import Dataset, Source
from detkit.data.holdout import choose_held_out
from detkit.data.inspection import Inspection
from detkit.data.own_dataset import OwnSource, class_names, read_dataset
from detkit.data.sources import training_labels, validation_labels
from detkit.errors import DataError, abridge
from detkit.structures.category import Category

log = logging.getLogger(__name__)
# From the split that some images were read in, their annotations, and the classes to label them by: None for
# images that will be scored.
MakeSource = Callable[[str, Annotations, Sequence[Category] | None], Source]


@dataclass(frozen=True)
class TrainingData:
    train: Source
    classes: list[Category]
    truth: Annotations  # the validation split, or without one a training image to rehearse on
    val: Source  # its images
    has_val: bool
    is_held_out: bool  # detkit chose the validation split
    dropped: list[str]


def prepare_files(config: Config) -> TrainingData:
    inspection = Inspection(config)
    inspection.read(training_labels(config.data, inspection.findings))
    return _prepare(inspection, lambda _, annotations, classes: Dataset(annotations, classes, config.model.input))


def prepare_datasets(config: Config, train: Any, val: Any, classes: Sequence[str] | None) -> TrainingData:
    inspection, datasets, names = Inspection(config), {"train": train, "val": val}, class_names(train, classes)
    for split, dataset in datasets.items():
        if dataset is not None:
            read_dataset(dataset, split, names, inspection)

    def source(split: str, annotations: Annotations, classes: Sequence[Category] | None) -> Source:
        return OwnSource(datasets[split], names, annotations, classes, config.model.input)

    return _prepare(inspection, source)


def read_truth(config: Config, labels_only: bool = False, was_trained_on: bool = False) -> Annotations:
    """The split to score. Of the dataset that a model `was_trained_on`, that is the one which its run scored."""
    inspection, data = Inspection(config, labels_only), config.data
    labels = training_labels(data, inspection.findings) if was_trained_on and not data.val else {}
    if "train" in labels and "val" not in labels and data.val_fraction:
        inspection.read(labels)
        _hold_out(inspection)
        inspection.accept()
        return inspection.written.get("val") or inspection.written["train"]
    inspection.read({"val": labels.get("val") or validation_labels(data.val or data.train, data, inspection.findings)})
    inspection.accept()
    return inspection.written["val"]


def _prepare(inspection: Inspection, make_source: MakeSource) -> TrainingData:
    is_held_out = "val" not in inspection.written and _hold_out(inspection)
    inspection.compare()
    inspection.accept()
    train, val = inspection.repaired["train"], inspection.written.get("val")
    if inspection.config.model.mask_head and not train.has_masks():
        fix = "use a faster_rcnn config, or set model.mask_head=null"
        raise DataError("the model has a mask head, but no object has a mask", train.path, fix)
    classes = train.classes()
    counts = len(train.images), len(train.objects), len(val.images) if val else 0
    log.info("data: %d training images with %d objects, %d validation images", *counts)
    log.info("classes (%d): %s", len(classes), abridge((category.name for category in classes), 10))
    if val is None:
        log.warning("there is no validation split (data.val), so nothing is scored and the last weights are best")
    truth = val or train.with_images([index == 0 for index in range(len(train.images))])
    images = make_source("train" if is_held_out else "val", val, None) if val else make_source("train", truth, ())
    dropped = inspection.findings.dropped
    return TrainingData(make_source("train", train, classes), classes, truth, images, bool(val), is_held_out, dropped)


def _hold_out(inspection: Inspection) -> bool:
    if inspection.findings.errors():
        return False
    config, held = inspection.config.data, choose_held_out(inspection.repaired["train"], inspection.config.data)
    if held.any():
        for splits in (inspection.written, inspection.repaired):
            splits.update(train=splits["train"].with_images(~held), val=splits["train"].with_images(held))
        settings = f"data.val_fraction={config.val_fraction:g}, data.split_seed={config.split_seed}"
        log.info("there is no validation split, so %d of %d images are held out (%s)", held.sum(), len(held), settings)
    return bool(held.any())
