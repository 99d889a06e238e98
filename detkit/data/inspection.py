"""The first gate: reads a dataset and runs every check on it, before any model exists."""

import logging
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from detkit.config.schema import DataConfig
from detkit.data.annotations import Annotations
from detkit.data.checks import splits
from detkit.data.checks.box_convention import check_box_convention
from detkit.data.checks.image_files import check_images
from detkit.data.checks.objects import check_mask_sizes, repair_objects
from detkit.data.findings import Findings
from detkit.data.formats.coco import read_coco
from detkit.data.layout import find_splits
from detkit.data.shapes import SHAPES, shapes_dataset
from detkit.errors import DataError, suggest

log = logging.getLogger(__name__)


@dataclass
class Inspection:
    """A dataset's splits as written, which scoring uses, and as repaired, which training uses."""

    config: DataConfig
    white_level: float | None = None
    labels_only: bool = False
    written: dict[str, Annotations] = field(default_factory=dict)
    repaired: dict[str, Annotations] = field(default_factory=dict)
    findings: Findings = field(default_factory=Findings)
    _class_keys: set[str] = field(default_factory=set)

    def read(self, split: str, path: Path) -> bool:
        """Read a split and check all that scoring needs. Returns whether its boxes can be read."""
        result = read_coco(path, self.config, self.findings)
        if result is None:
            return False
        annotations, class_keys = result
        self.written[split] = annotations
        self._class_keys |= class_keys
        if not self.labels_only:
            folder = Path(self.config.images).expanduser() if self.config.images else None
            check_images(annotations, folder, self.white_level, self.findings)
        check_mask_sizes(annotations, self.findings)
        return check_box_convention(annotations, self.findings)

    def check_all(self, files: dict[str, Path], flips: bool = True) -> None:
        for split, path in files.items():
            if self.read(split, path):
                self.repaired[split] = repair_objects(self.written[split], self.findings)
                # A test split is often published without its labels.
                if split != "test" or any(self.written[split].objects()):
                    splits.check_split(self.repaired[split], self.findings)
        for name in [*self.config.drop_classes, *self.config.rename_classes] if self.written else []:
            if name not in self._class_keys:
                self.findings.add("unknown_class_rule", f"{name!r}: {suggest(name, sorted(self._class_keys))}")
        if train := self.repaired.get("train"):
            splits.check_training_classes(train, flips, self.findings)
            if val := self.repaired.get("val"):
                splits.check_validation_classes(train, val, self.findings)
            for split, held_out in self.repaired.items():
                if split != "train":
                    splits.check_leakage(train, held_out, self.findings)

    def accept(self) -> None:
        """Refuse data with errors, and tell of everything else that was found."""
        self.findings.refuse_errors()
        for finding in self.findings:
            log.warning("%s", finding.describe(most=3))

    def summary(self) -> dict[str, Any]:
        """What `detkit check --json` prints."""
        counted = list((self.written | self.repaired).values())
        classes = Counter({name: 0 for split in counted for name in split.categories.values()})
        classes.update(split.categories[entry.category] for split in counted for _, entry in split.objects())
        return {
            "images": sum(len(split.images) for split in counted),
            "objects": classes.total(),
            "classes": dict(classes),
            "findings": [
                {"code": f.code, "level": f.level, "count": f.count, "message": f.message, "examples": f.examples}
                for f in self.findings
            ],
        }


def check(path: str | Path, images: str | Path | None = None, labels_only: bool = False) -> dict[str, Any]:
    """Check a COCO file or a dataset folder. Returns its counts and findings, as `detkit check --json` does."""
    return inspect(path, images, labels_only).summary()


def inspect(path: str | Path, images: str | Path | None = None, labels_only: bool = False) -> Inspection:
    inspection = Inspection(DataConfig(images=str(images) if images else None), labels_only=labels_only)
    try:
        inspection.check_all(dataset_files(path))
    except DataError as error:
        inspection.findings.add("no_dataset", f"{error.where}: {error.what}")
    return inspection


def dataset_files(path: str | Path) -> dict[str, Path]:
    return find_splits(shapes_dataset() if path == SHAPES else Path(path).expanduser())


def training_files(config: DataConfig) -> dict[str, Path]:
    """The training split's file, and the validation split's if there is one."""
    if config.train is None:
        raise DataError("there is no dataset to train on", "data.train", "give --data FOLDER")
    found = dataset_files(config.train)
    if "train" not in found:
        raise DataError("the dataset has no training split", config.train, "name its file with --data FILE")
    val = validation_file(config.val) if config.val else found.get("val")
    return {"train": found["train"]} | ({"val": val} if val else {})


def validation_file(path: str | Path) -> Path:
    """A file as it is; of a folder, its validation split, or else its only annotation file."""
    found = dataset_files(path)
    if "val" in found:
        return found["val"]
    if len(found) > 1:
        raise DataError("the dataset has no validation split", path, "name the file to score, such as test.json")
    (file,) = found.values()
    if Path(path).is_dir():
        log.warning("%s has no validation split, so its only annotation file, %s, is scored", path, file.name)
    return file
