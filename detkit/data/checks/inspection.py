"""Gate 1: reads a dataset and runs every check on it, before any model exists."""

import logging
from collections import Counter
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np

from detkit.config.schema import Config
from detkit.data.annotations import Annotations, ImageEntry, to_pixels
from detkit.data.blocks import in_blocks
from detkit.data.checks import classes, images, objects, splits
from detkit.data.checks.box_convention import check_box_convention
from detkit.data.checks.pixels import check_pixels
from detkit.data.checks.repeats import with_repeats_merged
from detkit.data.checks.sources_table import SourceRow, format_sources, source_row
from detkit.data.checks.unlabelled import without_unlabelled
from detkit.data.discovery.sources import DatasetLabels
from detkit.data.findings import Findings
from detkit.data.formats.label_files import BARE_BOXES, LabelFiles
from detkit.data.formats.readers import read_labels
from detkit.data.images.decoding import read_image
from detkit.data.images.geo import block_window
from detkit.data.merge import merge, with_spellings_merged

log = logging.getLogger(__name__)


class Inspection:
    """A dataset on its way through the checks: its splits, and what was found in them.

    Call `read` (or `add`) for the splits, then `compare`, and then `accept` or `summary`.
    Each split is kept twice: as `written`, for scoring, and as `repaired`, for training.

    With `labels_only`, no image is decoded and none needs to exist. It then looks only for the images
    whose size or extension is unknown, or with `finds_images` for all of them.
    `as_a_run` reads maps as training does, in blocks.
    """

    def __init__(
        self, config: Config, labels_only: bool = False, finds_images: bool = False, as_a_run: bool = False
    ) -> None:
        self.as_a_run = as_a_run
        self.config = config
        self.labels_only = labels_only
        self.finds_images = finds_images

        self.findings = Findings(drops=config.data.drop_bad_records, accepted=config.data.accept)
        self.written: dict[str, Annotations] = {}
        self.repaired: dict[str, Annotations] = {}
        self.class_keys: set[str] = set()  # the names and ids that the config's rules may refer to
        self.sources: list[SourceRow] = []
        self.unread_test: list[LabelFiles] = []  # a run only keeps that split's images out of training
        self.fetchers: dict[Path, Callable[[Any], np.ndarray]] = {}  # for each Dataset: an item's pixels
        self._located_images: list[Path] = []
        self._object_sizes: dict[str, dict[str, Any]] = {}
        self._image_modes: Counter[str] = Counter()

    def read(self, dataset: DatasetLabels) -> None:
        """Read each split's sources, merge them, and check the split on its own."""
        data = self.config.data
        labels = dataset.splits
        named = [(split, files) for split in labels for files in labels[split]]
        all_sources = [self._read_source(split, files, is_alone="val" not in labels) for split, files in named]
        if not self.labels_only:
            images.check_unlabelled_images(dataset.images, self._located_images, self.findings)
        if data.merge_similar_classes:
            all_sources = with_spellings_merged(all_sources, data, self.findings)

        for split in labels:
            sources = [source for (name, _), source in zip(named, all_sources, strict=True) if name == split]
            has_usable_boxes = True
            for files, source in zip(labels[split], sources, strict=True):
                others = [other for other in all_sources if other is not source]
                if files.format in BARE_BOXES and not check_box_convention(source, others, data, self.findings):
                    has_usable_boxes = False

            datasets = [files.dataset for files in labels[split]]
            self.written[split] = merge(classes.limit_to_own_classes(sources, datasets, data, self.findings))
            if has_usable_boxes:  # if not, checking them one by one would only add noise
                self.add(split, self.written[split], data.merge_repeated_images)

    def add(self, split: str, annotations: Annotations, merges_repeats: bool = False) -> None:
        """Check and repair a split whose boxes are in pixels, and whose images are checked."""
        dropped_before = len(self.findings.dropped)
        written = objects.without_bad_objects(annotations, self.findings)
        self._check_mostly_bad(annotations.path, dropped_before, kept=len(written.objects))
        if merges_repeats:
            written = with_repeats_merged(written, self.findings)

        repaired = objects.repair_objects(written, self.findings)
        # A test split is often published without its labels.
        if split != "test" or len(annotations.objects):
            splits.check_has_objects(repaired, self.findings)
            splits.check_missing_masks(repaired, self.findings)
        self.findings.add_each("model_labelled", np.isfinite(written.objects.model_confidence), written.place)

        self.written[split] = written
        self.repaired[split] = repaired

    def compare(self, kept_classes: Collection[str] = ()) -> None:
        """Check the splits against each other and against the config, once all are there.

        `kept_classes` are those that the model has from its weights, without training objects.
        """
        self.check_cap()
        check_pixels(self.repaired.values(), self.config.model.input, self.findings)
        classes.check_class_rules(self.class_keys, self.config.data, self.findings)
        if train := self.repaired.get("train"):
            classes.check_split_classes(train, self.repaired.get("val"), kept_classes, self.findings)

        measured = train or next(iter(self.repaired.values()), None)
        if measured is not None:
            self._object_sizes = classes.measure_sizes(measured, self.config.model, self.findings)

    def check_cap(self) -> None:
        """Check every split against the cap on detections: the part of `compare` for scoring."""
        max_detections = self.config.model.box_head.max_detections
        for annotations in self.repaired.values():
            splits.check_crowded_images(annotations, max_detections, self.findings)

    def pixels(self, image: ImageEntry) -> np.ndarray:
        """Read a checked image again, [H, W, bands]."""
        if image.path:
            return read_image(image.path, self.config.model.input)
        return self.fetchers[image.source](image.id)

    def log_sources(self) -> None:
        """Log what was read from where, if it was read from files."""
        if self.sources:
            log.info("%s", format_sources(self.sources))

    def accept(self) -> None:
        """Raise a DataError if any error was found. Otherwise log the repairs and the warnings."""
        self.findings.refuse_errors()
        for finding in self.findings:
            log.warning("%s%s", "repaired: " if finding.level == "repaired" else "", finding.describe(most=3))

    def summary(self) -> dict[str, Any]:
        """The counts and findings, as `detkit check --json` prints them."""
        counted = self.written | self.repaired  # a split with unusable boxes is never repaired
        class_counts: Counter[str] = Counter()
        split_counts = {}
        for name, split in counted.items():
            class_counts.update(split.class_counts())
            split_counts[name] = {"images": len(split.images), "objects": len(split.objects)}

        return {
            "images": sum(len(split.images) for split in counted.values()),
            "objects": class_counts.total(),
            "classes": dict(class_counts),
            "findings": [finding.as_json() for finding in self.findings],
            "splits": split_counts,
            "sources": self.sources,
            "sizes": self._object_sizes,
            "image_modes": dict(self._image_modes),
        }

    def _read_source(self, split: str, labels: LabelFiles, is_alone: bool) -> Annotations:
        """Read one source's labels, check its images, and bring its coordinates into pixels."""
        dropped_before = len(self.findings.dropped)
        needs_keypoints = self.config.model.keypoint_head is not None
        builder = read_labels(labels, self.config.data, self.findings, needs_keypoints)
        annotations = builder.finish()
        self.class_keys |= builder.class_keys
        classes.check_name_encoding(annotations, labels, self.findings)

        records = max(len(annotations.objects), len(annotations.images))
        self._check_mostly_bad(labels.path, dropped_before, kept=records)
        if labels.format == "coco":
            objects.check_ids(annotations, self.findings)

        examined = builder.examined()
        folder = Path(self.config.data.images).expanduser() if self.config.data.images else None
        if self.labels_only:
            images.complete_from_files(annotations.images, labels, folder, self.config.model.input, self.finds_images)
        else:
            dropped_before = len(self.findings.dropped)
            images.locate_images(annotations.images, labels, folder, self.findings)
            self._located_images += [image.path for image in annotations.images if image.path]
            if not builder.in_fractions:
                is_map = self.as_a_run and labels.format == "geojson"
                annotations = in_blocks(annotations, self.config.data, self.findings, is_map, is_alone)
                examined |= {image.id for image in annotations.images if image.path and block_window(image.path)}
            annotations = self._with_images_checked(annotations, labels, dropped_before)
        self.sources.append(source_row(split, labels, annotations))
        annotations = without_unlabelled(annotations, labels, examined, self.config.data, self.findings)
        # Fractions can be converted only here, once the images' sizes are known.
        return to_pixels(annotations) if builder.in_fractions else annotations

    def _with_images_checked(self, annotations: Annotations, labels: LabelFiles, dropped_before: int) -> Annotations:
        """Decode the images. The bad ones are left out, if the config allows that."""
        self._image_modes += images.check_images(annotations.images, labels, self.config.model.input, self.findings)

        if self.findings.drops:
            annotations = annotations.with_images([bool(image.digest) for image in annotations.images])
            self._check_mostly_bad(labels.path, dropped_before, kept=len(annotations.images))
        return annotations

    def _check_mostly_bad(self, path: Path, dropped_before: int, kept: int) -> None:
        """Add `mostly_bad` if the last stage dropped more records than it kept.

        The fault is then the whole dataset's, and a run on the remainder would hide it.
        """
        dropped = len(self.findings.dropped) - dropped_before
        if dropped > kept:
            self.findings.add("mostly_bad", f"{path}: {dropped} records would be dropped, and {kept} kept")
