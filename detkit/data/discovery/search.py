"""Chooses the layout of the path that the user gave, or explains why it has no labels to read."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from detkit.config.data import DataConfig, Format
from detkit.data.discovery import data_yaml
from detkit.data.discovery.archives import unpack
from detkit.data.discovery.class_names import ClassNames, read_settings
from detkit.data.discovery.inventory import (
    ARCHIVE_SUFFIXES,
    MASK_NAME_LISTS,
    SETTINGS_SUFFIXES,
    Inventory,
    is_name_list,
    take_inventory,
)
from detkit.data.discovery.layout import (
    Layout,
    find_damaged_files,
    find_mask_files,
    find_per_image_files,
    find_whole_files,
    is_near_root,
)
from detkit.data.discovery.splits import home_of
from detkit.data.discovery.walk import HIDDEN, real_paths
from detkit.data.formats.label_files import LabelFiles
from detkit.data.formats.recognise import UnsupportedFormat, format_of
from detkit.data.formats.yolo_settings import YoloSettings
from detkit.data.images.naming import is_image, is_layout_name, plain_split_of
from detkit.errors import DataError, abridge

# If a folder has its labels in several formats, the earlier one is read.
MAIN_FORMATS: tuple[Format, ...] = ("coco", "via", "bdd100k")
MAY_BE_PER_IMAGE: tuple[Format, ...] = (
    "labelme",
    "voc",
    "yolo",
    "dota",
    "geojson",
    "createml",
    "table",
    "label_studio",
)
MAY_HOLD_A_SPLIT: tuple[Format, ...] = (*MAIN_FORMATS, "cvat", "label_studio", "createml", "table")
# A file that is not recognised is still read, as this format or as COCO, so that the reader says what is wrong.
FORMAT_BY_SUFFIX: dict[str, Format] = {".xml": "voc", ".csv": "table", ".tsv": "table"}
SEE_FORMATS = "see docs/data.md for the formats and layouts"


@dataclass(frozen=True)
class Search:
    """Finds the layout of a path, within what the config's `data` section allows."""

    config: DataConfig
    for_keypoints: bool  # prefer COCO's keypoint files to the instance files beside them
    skipped: Collection[Path]  # resolved paths to leave out, because they are `data.val`

    def layout_of(self, path: Path) -> Layout:
        """Find the label files of each split ("train", "val", "test") that a dataset has.

        `path` is a folder, a zip, a label file, a YOLO dataset's settings or a list of images. Labels
        that nothing puts in a split are "train". Raises a DataError if there are no labels, or if it
        is not clear how to read them.
        """
        if path.is_dir():
            return self._of_folder(path)
        if not path.is_file():
            fix = "give an annotation file or a dataset folder"
            raise DataError("the dataset does not exist", path.absolute(), fix)

        suffix = path.suffix.lower()
        if suffix == ".zip":
            # An archive of a folder has that folder at its top, and its name says nothing about splits.
            folder = unpack(path)
            entries = [entry for entry in folder.iterdir() if not entry.name.startswith(HIDDEN)]
            return self._of_folder(entries[0] if len(entries) == 1 and entries[0].is_dir() else folder)
        if suffix in ARCHIVE_SUFFIXES:
            raise DataError("detkit reads only .zip archives", path, "unpack it, and give its folder")
        if is_image(path):
            raise DataError("this is an image, not a dataset", path, "give the folder that has the images and labels")

        format = format_of(path)
        if isinstance(format, UnsupportedFormat):
            if not self.config.format:
                raise _unsupported_error(format, [path])
            format = self.config.format
        if format is None and (suffix in SETTINGS_SUFFIXES or is_name_list(path)):
            return self._of_settings(path)
        if format is None and suffix == ".txt":
            return self._of_list(path)
        return self._of_label_file(path, self.config.format or format or FORMAT_BY_SUFFIX.get(suffix, "coco"))

    def _of_folder(self, root: Path, named: YoloSettings | None = None) -> Layout:
        """`named` are settings that the user gave. They have class names, but lead to no labels."""
        given = take_inventory(Path(self.config.images).expanduser()) if self.config.images else None
        inventory = take_inventory(root, self.skipped, self.config.format, given.images if given else ())
        if named:
            names = ClassNames(inventory, self._chosen_names() or named)
            layout = find_per_image_files(inventory, self._allowed(["yolo"]), names)
        else:
            layout = self._best_layout(inventory)

        formats = self._allowed(MAY_HOLD_A_SPLIT)
        if not layout and formats and not inventory.unsupported:
            layout = find_damaged_files(inventory, formats[0])
        if not layout:
            raise _no_labels_error(inventory, self.config.format)

        layout.inventories = [inventory]
        _add_nearby_images(layout, inventory, given or inventory)
        return layout

    def _best_layout(self, inventory: Inventory) -> Layout:
        """The likeliest layout that has several splits, or else the likeliest of all."""
        attempts: list[Callable[[], Layout]] = [
            lambda: find_whole_files(inventory, self._allowed(MAIN_FORMATS), self.for_keypoints, only_near=True),
            lambda: self._per_image_layout(inventory),
            lambda: self._mask_layout(inventory),
            lambda: find_whole_files(inventory, self._allowed(MAY_HOLD_A_SPLIT), self.for_keypoints),
        ]
        likeliest = Layout()
        for attempt in attempts:
            try:
                layout = attempt()
            except DataError:
                if likeliest:  # a fault in a second choice does not matter
                    continue
                raise
            if len(layout.splits) > 1 and not _is_export_of(layout, likeliest, inventory):
                return layout
            likeliest = likeliest or layout
        return likeliest

    def _mask_layout(self, inventory: Inventory) -> Layout:
        if not self._allowed(["masks"]):
            return Layout()
        lists = inventory.name_lists + [file for file in inventory.unknown if is_name_list(file, MASK_NAME_LISTS)]
        return find_mask_files(inventory, ClassNames(replace(inventory, name_lists=lists), self._chosen_names()))

    def _per_image_layout(self, inventory: Inventory, only_list: Path | None = None) -> Layout:
        """Follow a data.yaml in or above the folder, or else go by lists and names."""
        formats = self._allowed(MAY_BE_PER_IMAGE)
        chosen = self._chosen_names()
        if "yolo" not in formats:
            return find_per_image_files(inventory, formats, ClassNames(inventory), only_list)

        has_image_folder = self.config.images is not None
        if not only_list:
            layout = data_yaml.follow_settings_in(inventory, ClassNames(inventory, chosen), has_image_folder)
            if layout:
                data_yaml.add_val_by_name(layout, inventory)
                return layout

        outside, describes_all = data_yaml.settings_above(inventory)
        names = ClassNames(inventory, chosen, outside)
        if only_list:
            return find_per_image_files(inventory, formats, names, only_list)
        if outside and describes_all:
            return data_yaml.follow_settings(outside, names, inventory.root, has_image_folder)

        # A data.yaml here led to no labels, but may give the class names. Its `val` must not vanish silently.
        layout = find_per_image_files(inventory, formats, names)
        for settings in (labels.settings for labels in layout.sources()):
            if "val" in settings.splits and "val" not in layout.splits and settings.file in inventory.settings:
                example = f"{settings.file}: val: {abridge(settings.splits['val'])} leads to no labels"
                layout.notes.append(("stated_split_missing", example))
        return layout

    def _of_settings(self, path: Path) -> Layout:
        """The dataset that a data.yaml describes, or else its folder with its class names."""
        settings = read_settings(path)
        if settings is None:
            fix = "give a data.yaml with `train` and `names`; detkit's own configs go after --config"
            raise DataError("this file does not describe a dataset", path, fix)
        if not self._allowed(["yolo"]):
            return self._of_folder(path.parent)

        beside = Inventory(path.parent, name_lists=sorted(filter(is_name_list, path.parent.iterdir())))
        names = ClassNames(beside, self._chosen_names())
        layout = data_yaml.follow_settings(settings, names, has_image_folder=self.config.images is not None)
        if layout:
            layout.inventories = [take_inventory(root, self.skipped) for root in _dataset_roots(layout, path.parent)]
            for inventory in layout.inventories:
                data_yaml.add_val_by_name(layout, inventory)
            return layout

        try:
            layout = self._of_folder(path.parent, named=settings if settings.names else None)
        except DataError:
            if settings.splits:
                raise _wrong_paths_error(settings) from None
            raise
        if settings.splits:
            example = f"{path}: none of its splits leads to labels, so those in {path.parent} are read"
            layout.notes.append(("stated_split_missing", example))
        return layout

    def _of_list(self, path: Path) -> Layout:
        """The images that a list names, with their labels from the dataset around it."""
        for home in (home_of(path), home_of(path).absolute().parent):
            if layout := self._per_image_layout(take_inventory(home), only_list=path):
                return layout
        what = "this is neither a label file nor a list of images whose labels are near it"
        raise DataError(what, path, "give the dataset's folder, or its data.yaml")

    def _of_label_file(self, path: Path, format: Format) -> Layout:
        settings = YoloSettings()
        if format == "yolo":
            inventory = take_inventory(path.parent)
            outside, _ = data_yaml.settings_above(inventory)
            settings = ClassNames(inventory, self._chosen_names(), outside).of_folder(path.parent)

        layout = Layout()
        layout.add_whole_file("train", LabelFiles(format, path, (path,), settings))
        return layout

    def _allowed(self, formats: Sequence[Format]) -> list[Format]:
        """Those of `formats` that `data.format` does not rule out."""
        return [format for format in formats if self.config.format in (None, format)]

    def _chosen_names(self) -> YoloSettings | None:
        """The class names in the file `data.names`."""
        if self.config.names is None:
            return None
        path = Path(self.config.names).expanduser()
        settings = read_settings(path)
        if not settings or not settings.names:
            raise DataError("this file has no class names", path, "give data.names a data.yaml or a classes.txt")
        return settings


def _is_export_of(layout: Layout, likeliest: Layout, inventory: Inventory) -> bool:
    """Whether `layout` is probably a copy: it lies aside, like `coco/train.json`, and most images have a label file."""
    is_aside = not any(is_near_root(labels.path, inventory) for labels in layout.sources())
    label_files = sum(len(labels.files) for labels in likeliest.sources() if labels.is_per_image)
    return is_aside and label_files > len(inventory.images) / 2


def _add_nearby_images(layout: Layout, inventory: Inventory, photos: Inventory) -> None:
    """Give each split the `photos` that may be its own. Another split's folder often has the same file names."""
    masks = set(real_paths(inventory.photo_stems).values())
    images = [image for image, real in real_paths(photos.images).items() if real not in masks]
    folders = {image.parent for image in images}
    named_splits = {folder: set(map(plain_split_of, photos.parts(folder))) - {None} for folder in folders}
    for split, sources in layout.splits.items():
        # Labels that are given apart from their images, such as `labels/val`, may be any split's.
        is_part = photos is not inventory and list(layout.splits) == ["train"]
        own = plain_split_of(inventory.root.name) if is_part else split
        allowed = {folder for folder, named in named_splits.items() if not named or own in named}
        nearby = [image for image in images if image.parent in allowed]
        sources[:] = [replace(labels, nearby_images=nearby) for labels in sources]


def _dataset_roots(layout: Layout, settings_folder: Path) -> list[Path]:
    """The folders of the datasets that a layout's labels lie in, such as `ds` for `ds/labels/train`."""
    roots = set()
    for labels in layout.sources():
        folder = labels.path.absolute()
        if settings_folder.absolute() in folder.parents[:2]:
            roots.add(settings_folder.absolute())
            continue

        root = next((above for above in folder.parents[:2] if above.name.lower() == "labels"), folder)
        while is_layout_name(root.name):
            root = root.parent
        roots.add(root)
    return sorted(root for root in roots if roots.isdisjoint(root.parents))


def _no_labels_error(inventory: Inventory, wanted: Format | None) -> DataError:
    """The likeliest reason why nothing in the inventory was read. `wanted` is `data.format`."""
    root = inventory.root.absolute()
    label_folder = data_yaml.labels_of(root)
    if wanted and inventory.labels:
        present = abridge(dict.fromkeys(inventory.labels.values()))
        what = f"there are no {wanted} labels in this folder, but there are {present} labels"
        fix = "correct data.format, or leave it out"
    elif inventory.unsupported:
        return _unsupported_error(*max(inventory.unsupported_by_format().items(), key=lambda item: len(item[1])))
    elif suspects := inventory.possible_labels():
        what = f"these files look like labels, but are empty or in no format that detkit knows: {_names(suspects)}"
        fix = f"give one of them instead of the folder to see what is wrong with it, or {SEE_FORMATS}"
    elif inventory.archives:
        what = f"there are no labels in this folder, unless they are packed in {_names(inventory.archives)}"
        fix = "give a .zip instead of the folder, or unpack the archive"
    elif inventory.unread:
        place, reason = next(iter(inventory.unread.items()))
        what = f"there are no labels in this folder, unless they are in {place}, which is not read: {reason}"
        fix = "make that place readable, or give it instead of the folder"
    elif label_folder != root and label_folder.is_dir():
        what = "this folder has the images, but their labels are in another"
        fix = f"give the folder that has both, or {label_folder}"
    else:
        what = f"there are no {wanted} labels in this folder" if wanted else "there are no labels in this folder"
        fix = f"put train.json beside images/; if some pictures are masks, set data.format=masks; or {SEE_FORMATS}"
    return DataError(what, root, fix)


def _unsupported_error(format: UnsupportedFormat, files: list[Path]) -> DataError:
    what = f"the labels are in a format that detkit does not read ({format.name}): {_names(files)}"
    return DataError(what, files[0].parent.absolute(), format.fix)


def _wrong_paths_error(settings: YoloSettings) -> DataError:
    faults = []
    for split, places in settings.splits.items():
        for written in places:
            place = data_yaml.locate_split(written, settings)
            fault = f"has no YOLO labels in {data_yaml.labels_of(place)}" if place else "does not exist"
            faults.append(f"{split}: {written} {fault}")

    start = f" (from path: {settings.root})" if settings.root else ""
    what = f"none of its splits leads to labels{start}: {'; '.join(faults)}"
    return DataError(what, settings.file, "correct its `path`, `train` and `val`, which start from its own folder")


def _names(files: list[Path]) -> str:
    return abridge((file.name for file in files), 3)
