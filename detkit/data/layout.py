"""Finds a dataset's splits in its folder."""

import re
from pathlib import Path

from detkit.errors import DataError, abridge

SPLIT_WORDS = {
    "train": {"train", "training", "trainval"},
    "val": {"val", "valid", "validation"},
    "test": {"test", "testing"},
}
# Files that lie beside the instances in COCO's own folder and in run folders.
OTHER_TASKS = {"keypoints", "captions", "panoptic", "stuff", "info", "results", "predictions", "metrics"}


def split_of(name: str) -> str | None:
    """The split that a file or folder is named after: `instances_val2017.json` is `val`."""
    return next((split for split, words in SPLIT_WORDS.items() if words & _words(name)), None)


def find_splits(path: Path) -> dict[str, Path]:
    """The annotation file of each split. A file, or a folder's only one, is `train` unless named otherwise."""
    if path.is_file():
        return {"train": path}
    if not path.is_dir():
        raise DataError("the dataset does not exist", path.absolute(), "give a COCO file or a dataset folder")
    files = _annotation_files(path)
    by_split: dict[str, list[Path]] = {}
    for file in files:
        parts = reversed(file.relative_to(path).parts)
        if split := next(filter(None, map(split_of, parts)), None):
            by_split.setdefault(split, []).append(file)
    if "train" not in by_split:
        named = {file for group in by_split.values() for file in group}
        if others := [file for file in files if file not in named and (len(files) == 1 or _is_coco(file))]:
            by_split["train"] = others
    if not by_split:
        raise DataError(
            "there is no COCO annotation file in this folder",
            path.absolute(),
            "put train.json and val.json beside an images/ folder, or name the files with data.train and data.val",
        )
    return {split: _only(by_split[split], split, path) for split in SPLIT_WORDS if split in by_split}


def _annotation_files(folder: Path) -> list[Path]:
    def holds_labels(inner: Path) -> bool:
        return inner.is_dir() and bool(split_of(inner.name) or _words(inner.name) & {"annotations", "labels"})

    children = [child for child in folder.iterdir() if holds_labels(child)]
    folders = [folder, *children, *(inner for child in children for inner in child.iterdir() if holds_labels(inner))]
    files = sorted(file for inner in folders for file in inner.glob("*.[jJ][sS][oO][nN]") if file.name[0] != ".")
    return [file for file in files if not _words(file.name) & OTHER_TASKS] or files


def _only(files: list[Path], split: str, folder: Path) -> Path:
    if len(files) > 1:
        files = [file for file in files if _is_coco(file)] or files
    if len(files) > 1:
        raise DataError(
            f"several files could be the {split} split: {abridge(file.relative_to(folder) for file in files)}",
            folder.absolute(),
            "name the files in place of the folder, with data.train and data.val",
        )
    return files[0]


def _is_coco(file: Path) -> bool:
    text = file.read_bytes().replace(b"\0", b"")  # whatever its encoding
    return b'"images"' in text and b'"annotations"' in text


def _words(name: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)}
