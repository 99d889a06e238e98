"""Finds the label files that a config's `data.train` and `data.val` mean, and reports those left over."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from detkit.config.schema import Config
from detkit.data.discovery.inventory import Inventory
from detkit.data.discovery.layout import Layout
from detkit.data.discovery.search import Search
from detkit.data.discovery.walk import real_paths
from detkit.data.findings import Findings
from detkit.data.formats.label_files import LabelFiles
from detkit.data.grouping import group_by
from detkit.data.images.naming import fold, plain_split_of
from detkit.data.shapes import SHAPES, shapes_dataset
from detkit.errors import DataError, abridge

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DatasetLabels:
    """The label files to read for each split, and the images on disk that they are expected to mention."""

    splits: dict[str, list[LabelFiles]]
    images: list[Path] = field(default_factory=list)

    def only(self, names: Collection[str]) -> DatasetLabels:
        """Leave out the other splits, and the images that may be theirs."""
        others = [labels for name, sources in self.splits.items() if name not in names for labels in sources]
        splits = {name: sources for name, sources in self.splits.items() if name in names}
        if not all(labels.is_per_image for labels in others):  # any image may be listed inside such a file
            return DatasetLabels(splits)

        stems = {fold(labels.photo_stems.get(file, file.stem)) for labels in others for file in labels.files}
        return DatasetLabels(splits, [image for image in self.images if fold(image.stem) not in stems])


def dataset_labels(config: Config, findings: Findings, needs_train: bool = False) -> DatasetLabels:
    """Find every split of every dataset in `data.train`. `data.val` replaces their validation splits."""
    data = config.data
    val_paths = {_path_of(source).resolve() for source in data.val}
    layouts = [_layout_of(source, config, skipped=val_paths) for source in data.train]
    val_layouts = [_layout_of(source, config) for source in data.val]
    _report(layouts + val_layouts, findings)

    labels = DatasetLabels({})
    for source, layout in zip(data.train, layouts, strict=True):
        if needs_train and "train" not in layout.splits:
            what = f"a dataset has no training split, only {' and '.join(layout.splits)}"
            raise DataError(what, source, "to train on those labels, give their own file or folder")
        for split, found in layout.splits.items():
            labels.splits.setdefault(split, []).extend(found)

        # An image whose label file is left over has been reported with that file.
        used = layout.real_files()
        for inventory in layout.inventories:
            stems = {fold(inventory.photo_stems.get(file, file.stem)) for file in _unused(inventory.labels, used)}
            labels.images.extend(image for image in inventory.images if fold(image.stem) not in stems)

    if data.val:
        labels = labels.only(["train", "test"])
        masks = next((one for one in labels.splits.get("train", ()) if one.format == "masks"), None)
        labels.splits["val"] = [replace(one, training_masks=masks) for one in _validation_split(data.val, val_layouts)]
    return labels


def training_labels(config: Config, findings: Findings) -> DatasetLabels:
    """Find a run's splits: "train", which each dataset must have, and any "val" and "test"."""
    if not config.data.train:
        raise DataError("there is no dataset to train on", "data.train", "give --data FOLDER")
    return dataset_labels(config, findings, needs_train=True)


def validation_labels(sources: Sequence[str], config: Config, findings: Findings) -> list[LabelFiles]:
    """Find the labels to score against: all of a file, or a folder's validation split, or else its only split."""
    layouts = [_layout_of(source, config) for source in sources]
    _report(layouts, findings)
    return _validation_split(sources, layouts)


def named_split(name: str, config: Config, findings: Findings) -> list[LabelFiles]:
    """Find the labels of the split "train" or "test". A DataError lists the splits that there are."""
    splits = dataset_labels(config, findings).splits
    if name in splits:
        return splits[name]

    sources = config.data.train
    if all(_path_of(source).is_file() for source in sources) and len(splits) == 1:
        raise DataError("a file of labels is scored whole", abridge(sources), "leave out --split, or give the folder")
    raise DataError(f"the dataset has no {name} split", abridge(sources), f"choose from: {abridge(splits)}")


def _validation_split(sources: Sequence[str], layouts: list[Layout]) -> list[LabelFiles]:
    labels = []
    for source, layout in zip(sources, layouts, strict=True):
        if "val" in layout.splits:
            labels += layout.splits["val"]
            continue
        if len(layout.splits) > 1:
            fix = "choose another with --split, or name the labels to score, such as test.json"
            raise DataError("the dataset has no validation split", source, fix)

        if Path(source).is_dir():
            log.warning("%s has no validation split, so all of %s is scored", source, layout.sources()[0].path)
        labels += layout.sources()
    return labels


def _layout_of(source: str, config: Config, skipped: Collection[Path] = ()) -> Layout:
    for_keypoints = config.model.keypoint_head is not None
    layout = Search(config.data, for_keypoints, skipped).layout_of(_path_of(source))
    for found in layout.splits.values():
        found[:] = [replace(labels, dataset=source) for labels in found]
    return layout


def _path_of(source: str) -> Path:
    return shapes_dataset() if source == SHAPES else Path(source).expanduser()


def _report(layouts: list[Layout], findings: Findings) -> None:
    """Add the layouts' notes, and the files that none of them uses."""
    used = {file for layout in layouts for file in layout.real_files()}
    reported: set[Path] = set()
    for layout in layouts:
        inventories = [inventory for inventory in layout.inventories if inventory.root not in reported]
        if layout.inventories and not inventories:  # one dataset is given for both splits
            continue
        for code, example in dict.fromkeys(layout.notes):
            findings.add(code, example)
        for inventory in inventories:
            _report_unused_labels(inventory, layout, used, findings)
            _report_possible_labels(inventory, layout, used, findings)
            reported.add(inventory.root)


def _report_unused_labels(inventory: Inventory, layout: Layout, used: set[Path], findings: Findings) -> None:
    """Report the label files that detkit could read, but does not."""
    formats_read = {labels.format for labels in layout.sources()}
    read_per_image = {labels.format for labels in layout.sources() if labels.is_per_image}

    for format, files in group_by(_unused(inventory.labels, used), inventory.labels.__getitem__).items():
        if format not in formats_read:
            reason = f"{format} labels, which data.format={format} would read instead"
            findings.add_files("unused_labels", files, reason)
        elif format not in read_per_image:
            findings.add_files("unused_labels", files, f"{format} labels that belong to no split")
        else:
            orphans = {file for file in files if inventory.images and not inventory.has_image(file)}
            findings.add_files("unused_labels", sorted(orphans), "no image has that name")
            findings.add_files("not_in_a_split", [file for file in files if file not in orphans])


def _report_possible_labels(inventory: Inventory, layout: Layout, used: set[Path], findings: Findings) -> None:
    """Report the other places where labels or a split may be hiding."""
    for format, files in inventory.unsupported_by_format().items():
        findings.add_files("unused_labels", _unused(files, used), f"a format that is not read ({format.name})")

    suspects = _unused(inventory.possible_labels(), used)
    findings.add_files("unused_labels", suspects, "empty, damaged or in no known format")

    for archive in inventory.archives:
        split = plain_split_of(archive.name.partition(".")[0])
        if split and split not in layout.splits:
            findings.add("unused_labels", f"{archive}: it is not unpacked")

    if "val" not in layout.splits:
        lists = [file for file in inventory.split_lists if plain_split_of(file.name) == "val"]
        findings.add_files("unused_split_list", lists)

    for place, reason in inventory.unread.items():
        findings.add("unread_folder", f"{place}: {reason}")


def _unused(files: Iterable[Path], used: set[Path]) -> list[Path]:
    """Those of `files` whose real path is not in `used`."""
    return [file for file, real in real_paths(files).items() if real not in used]
