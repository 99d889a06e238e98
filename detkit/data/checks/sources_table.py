"""The table that shows how a dataset was understood: what is read for each split, and from where."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TypedDict

from detkit.data.annotations import Annotations
from detkit.data.formats.label_files import LabelFiles
from detkit.data.images.naming import is_image, shared_start
from detkit.errors import abridge, printable

TITLES = ("split", "format", "labels", "images", "class names from")
MOST_FOLDERS = 3  # in a cell; more are shown as the folder that holds them all
OTHER_NAME_SOURCES = {"masks": "the masks' folders", "yolo": "nowhere"}  # if no file has the class names


class SourceRow(TypedDict):
    """Label files that are read together, as `detkit check --json` prints them. The paths are absolute."""

    split: str
    format: str
    labels: list[str]  # the file, or the folders of the files
    label_files: int
    images: list[str]  # the folders in which they were found
    class_names: str | None  # the file that has them, if that is not the labels themselves


def source_row(split: str, labels: LabelFiles, annotations: Annotations) -> SourceRow:
    """The row for `labels`, once they are read and their images are located."""
    files = [file for file in labels.files if labels.format == "masks" or not is_image(file)]
    settings = labels.settings
    return SourceRow(
        split=split,
        format=labels.format,
        labels=[str(labels.path.absolute())] if labels.path in labels.files else _folders_of(files),
        label_files=len(files),
        images=_folders_of(image.path for image in annotations.images if image.path),
        class_names=str(settings.file.absolute()) if settings.file and settings.names else None,
    )


def format_sources(rows: Sequence[SourceRow]) -> str:
    """The rows as a table, with paths relative to the folder that holds them all."""
    paths = [Path(path) for row in rows for path in (*row["labels"], *row["images"], row["class_names"]) if path]
    home = _common_folder([path.parent if path.is_file() else path for path in paths])

    table = [list(TITLES), *(_cells(row, home) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table]
    heading = [f"in {printable(str(home))}:"] if home else []
    return "\n".join(heading + lines)


def _cells(row: SourceRow, home: Path | None) -> list[str]:
    def show(paths: list[str]) -> str:
        return abridge(Path(path).relative_to(home) if home else path for path in paths)

    labels = show(row["labels"])
    if row["label_files"] > 1:
        labels += f" ({row['label_files']} files)"
    names = show([row["class_names"]]) if row["class_names"] else OTHER_NAME_SOURCES.get(row["format"], "the labels")
    return [row["split"], row["format"], labels, show(row["images"]) or "none found", names]


def _folders_of(files: Iterable[Path]) -> list[str]:
    folders = sorted(folder.absolute() for folder in {file.parent for file in files})
    home = _common_folder(folders) if len(folders) > MOST_FOLDERS else None
    return [str(home)] if home else list(map(str, folders))


def _common_folder(folders: list[Path]) -> Path | None:
    """None if only the file system's root holds them all, or they are on different drives."""
    shared_parts = shared_start([folder.parts for folder in folders])
    return Path(*shared_parts) if len(shared_parts) > 1 else None
