"""YOLO's labels have only class numbers. This finds and reads the file that gives their names."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache
from pathlib import Path

from detkit.data.discovery.inventory import NAME_LISTS, SETTINGS_SUFFIXES, Inventory, is_name_list
from detkit.data.formats.common import values
from detkit.data.formats.yolo_settings import YoloSettings, read_name_list, read_yaml
from detkit.data.grouping import group_by
from detkit.data.images.naming import is_layout_name
from detkit.data.images.paths import ImageFinder
from detkit.errors import DataError, abridge

LEVELS_UP = 3  # from labels/train/ or train/labels/ to the dataset's folder, and one more
DARKNET_SPLITS = {"train": "train", "valid": "val"}


def read_settings(path: Path) -> YoloSettings | None:
    """Read a data.yaml, Darknet's obj.data or a list of class names. None if it is none of them."""
    suffix = path.suffix.lower()
    try:
        if suffix in (".yaml", ".yml"):
            return read_yaml(path)
        if suffix == ".data":
            return _read_darknet(path)
        return read_name_list(path)
    except ValueError as error:
        raise DataError(f"the dataset's settings cannot be read: {error}", path, "correct that file") from None


def _read_darknet(path: Path) -> YoloSettings | None:
    """Its lines are `key = value`, with paths from Darknet's own folder."""
    try:
        lines = [line.partition("=") for line in values.read_lines(path)]
    except ValueError:  # other programs use the suffix too
        return None
    keys = {key.strip(): value.strip() for key, _, value in lines if value.strip()}
    if "classes" not in keys:
        return None

    splits: dict[str, tuple[str, ...]] = {split: (keys[key],) for key, split in DARKNET_SPLITS.items() if key in keys}
    name_list = ImageFinder().find(keys.get("names", ""), [path.parent])
    names = read_name_list(name_list) if name_list else YoloSettings()
    return replace(names, file=path, splits=splits)


class ClassNames:
    """The class names for each folder of an inventory. Files are read only when they are needed.

    `chosen` are the names that the user gave, which win over all others. `outside` is a data.yaml
    above the inventory's root that points into it, which loses to any file above the labels themselves.
    """

    def __init__(
        self, inventory: Inventory, chosen: YoloSettings | None = None, outside: YoloSettings | None = None
    ) -> None:
        self._inventory = inventory
        self._chosen = chosen
        self._outside = outside
        self._read = cache(read_settings)
        self._files = inventory.settings + inventory.name_lists
        self._files_by_folder = group_by(self._files, lambda file: file.parent)

    def of_folder(self, folder: Path) -> YoloSettings:
        """The nearest settings with names, in `folder` or above it, or else the dataset's only ones.

        They are empty if there are none. Raises a DataError if two are equally near and differ.
        """
        if self._chosen:
            return self._chosen

        depth = len(self._inventory.parts(folder))
        upwards = [self._files_by_folder.get(place, []) for place in (folder, *folder.parents[:depth])]
        # A file such as labels.txt may be something else, so it counts only if nothing else does.
        searches = [[file for file in files if _is_yolo_file(file)] for files in upwards] + upwards
        nearest = next(filter(None, map(self._best_of, searches)), None)
        return nearest or self._outside or self._best_of(self._files) or self._above_root() or YoloSettings()

    def complete(self, settings: YoloSettings, folder: Path) -> YoloSettings:
        """A data.yaml's settings for `folder`, with other names if it has none or the user gave some."""
        if settings.names and not self._chosen:
            return settings
        named = self.of_folder(folder)
        return replace(settings, names=named.names, file=named.file)

    def conflict_with(self, used: YoloSettings, folder: Path) -> YoloSettings | None:
        """A list in `folder` that numbers the classes differently from `used`. The labels may follow it."""
        if self._chosen:
            return None
        for file in self._files_by_folder.get(folder, []):
            other = self._read(file) if is_name_list(file, NAME_LISTS) else None
            if other and any(used.names.get(number) != name for number, name in other.names.items()):
                return other
        return None

    def _best_of(self, files: Iterable[Path]) -> YoloSettings | None:
        """A data.yaml wins over YOLO's own lists, and those over other lists. Files of equal rank must agree."""
        named = {file: settings for file in files if (settings := self._read(file)) and settings.names}
        if not named:
            return None

        by_rank = group_by(named, lambda file: (file.suffix.lower() in SETTINGS_SUFFIXES, _is_yolo_file(file)))
        first, *others = (named[file] for file in by_rank[max(by_rank)])
        for other in others:
            if other.names != first.names:
                both = "; ".join(f"{each.file} has {abridge(each.names.values(), 3)}" for each in (first, other))
                what = f"two files give different class names: {both}"
                raise DataError(what, self._inventory.root, "choose one with data.names=FILE")
        return first

    def _above_root(self) -> YoloSettings | None:
        """If the user gave only a part of a dataset, such as `labels/train`, the names of the whole."""
        root = self._inventory.root.absolute()
        for part, folder in zip((root, *root.parents), root.parents[:LEVELS_UP], strict=False):
            if not is_layout_name(part.name):
                return None
            files = [file for file in sorted(folder.glob("*.*")) if _is_yolo_file(file) and file.is_file()]
            # A file with splits may be another dataset's. If its splits lead here, it is `outside`.
            without_splits = [file for file in files if (settings := self._read(file)) and not settings.splits]
            if best := self._best_of(without_splits):
                return best
        return None


def _is_yolo_file(file: Path) -> bool:
    return file.suffix.lower() in SETTINGS_SUFFIXES or is_name_list(file, NAME_LISTS)
