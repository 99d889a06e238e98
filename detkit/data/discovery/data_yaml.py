"""Finds a YOLO dataset's splits from its data.yaml or obj.data, even after the dataset was moved."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from detkit.data.discovery.class_names import LEVELS_UP, ClassNames, read_settings
from detkit.data.discovery.inventory import SETTINGS_SUFFIXES, Inventory
from detkit.data.discovery.layout import Layout, common_folder, find_per_image_files
from detkit.data.discovery.splits import Notes, read_list
from detkit.data.discovery.walk import real_paths, walk
from detkit.data.formats.label_files import LabelFiles
from detkit.data.formats.recognise import format_of
from detkit.data.formats.yolo_settings import YoloSettings
from detkit.data.images.naming import IMAGE_WORDS, is_image, plain_split_of
from detkit.data.images.paths import ImageFinder
from detkit.errors import DataError

# A settings file in one of these may have paths that start from the folder above, as YOLOv5's do.
SETTINGS_FOLDERS = ("cfg", "config", "configs", "data")
ROBOFLOWS_TEST = "../test/images"  # Roboflow writes this whether or not there is a test split


def follow_settings_in(inventory: Inventory, names: ClassNames, has_image_folder: bool) -> Layout:
    """The layout that the inventory's settings files give. It is empty if none of them leads to labels.

    Files that describe different labels are datasets side by side, and are all followed. Raises a
    DataError if two describe the same labels differently.
    """
    whole = Layout()
    has_only_other_formats = bool(inventory.labels) and "yolo" not in inventory.labels.values()
    if has_only_other_formats or not inventory.settings:
        return whole

    own_files = set(real_paths(inventory.labels).values())
    followed: dict[Path, Layout] = {}
    found_by: dict[Path, Path] = {}  # for each label file, the settings file that led to it
    for file in inventory.settings:
        settings = read_settings(file)
        layout = follow_settings(settings, names, inventory.root, has_image_folder) if settings else Layout()
        files = layout.real_files()
        # One that leads only out of the folder is another dataset's, unless the folder has no labels.
        if not layout or (own_files and own_files.isdisjoint(files)):
            continue

        earlier = min((found_by[label] for label in files if label in found_by), default=None)
        if earlier is None:
            followed[file] = layout
            found_by |= dict.fromkeys(files, file)
            whole.include(layout)
        elif _seen_in_training(layout) != _seen_in_training(followed[earlier]):
            what = f"{earlier} and {file} give the same labels different splits or class names"
            raise DataError(what, inventory.root, f"give the right one instead of the folder, such as {file}")
    return whole


def _seen_in_training(layout: Layout) -> list[object]:
    splits = [layout.only("train"), layout.only("val")]
    return [(split.real_files(), [labels.settings.names for labels in split.sources()]) for split in splits]


def settings_above(inventory: Inventory) -> tuple[YoloSettings | None, bool]:
    """The nearest settings above the root whose splits lead to labels under it, if there are any.

    Also returns whether all their labels lie under it. If not, the user gave one part of a dataset.
    """
    if "yolo" not in inventory.labels.values():
        return None, False

    own_files = set(real_paths(inventory.labels).values())
    for folder in inventory.root.resolve().parents[:LEVELS_UP]:
        files = [file for file in sorted(folder.glob("*.*")) if file.suffix.lower() in SETTINGS_SUFFIXES]
        for file in sorted(files, key=lambda file: file.stem != "data"):
            with suppress(DataError):  # it may well be another program's file
                settings = read_settings(file)
                layout = follow_settings(settings, ClassNames(Inventory(folder))) if settings else Layout()
                labels = {file for file in layout.real_files() if file.suffix.lower() == ".txt"}
                if labels & own_files:
                    return settings, labels <= own_files
    return None, False


def add_val_by_name(layout: Layout, inventory: Inventory) -> None:
    """If the settings gave no validation split, as CVAT's do not, add a list or folder that is named like one."""
    if "val" not in layout.splits:
        names = ClassNames(inventory, chosen=layout.sources()[0].settings)
        val = find_per_image_files(inventory, ["yolo"], names).only("val")
        if val.real_files().isdisjoint(layout.real_files()):
            layout.include(val)


@dataclass
class _Members:
    """The files of a folder, a list or a whole split."""

    images: dict[Path, Path] = field(default_factory=dict)  # by their label file
    backgrounds: list[Path] = field(default_factory=list)  # images that have no label file
    orphans: list[Path] = field(default_factory=list)  # label files whose image is not there


def follow_settings(
    settings: YoloSettings, names: ClassNames, within: Path | None = None, has_image_folder: bool = False
) -> Layout:
    """The splits that `settings` give. The layout is empty if none of them has a YOLO label.

    `within` is as in `locate_split`. `has_image_folder` says that the user has set `data.images`.
    """
    layout = Layout()
    for split in settings.splits:
        members = _members_of_split(split, settings, within, layout.notes)
        # A few labels without an image are skipped, as Ultralytics skips them. If most have none,
        # the images are missing. The labels are then read, so that this becomes an error.
        takes_orphans = has_image_folder or len(members.orphans) >= len(members.images)
        labels = sorted({*members.images, *(members.orphans if takes_orphans else ())})
        if not labels:
            continue

        named = names.complete(settings, labels[0].parent)
        if conflict := names.conflict_with(named, labels[0].parent):
            numbers = {name: number for number, name in named.names.items()}
            is_reordered = any(numbers.get(name, own) != own for own, name in conflict.names.items())
            code = "class_order_differs" if is_reordered else "class_names_differ"
            layout.notes.append((code, f"{named.file} is used, and not {conflict.file}"))

        files = (*labels, *dict.fromkeys(members.backgrounds))
        images = {} if has_image_folder else members.images
        layout.add(split, LabelFiles("yolo", common_folder(labels), files, named, images))

    has_yolo_rows = any(format_of(file) == "yolo" for labels in layout.sources() for file in labels.files)
    return layout if has_yolo_rows else Layout()


def _members_of_split(split: str, settings: YoloSettings, within: Path | None, notes: Notes) -> _Members:
    members = _Members()
    for written in settings.splits[split]:
        where = f"{settings.file}: {split}: {written}"
        place = locate_split(written, settings, within)
        if place is None:
            if written != ROBOFLOWS_TEST:
                notes.append(("stated_split_missing", f"{where} does not exist"))
            continue

        found = _members_of_list(place, settings, notes) if place.is_file() else _members_of_folder(place)
        if not found.images and not found.orphans:
            fault = "has no images"
            if found.backgrounds:
                expected = labels_of(found.backgrounds[0].parent)
                fault = f"has {len(found.backgrounds)} images, but there are no labels for them in {expected}"
            notes.append(("stated_split_missing", f"{where} {fault}"))

        members.images |= found.images
        members.backgrounds += found.backgrounds
        members.orphans += found.orphans
    return members


def _members_of_folder(folder: Path) -> _Members:
    files = walk(folder).files
    members = _pair_with_labels([file for file in files if is_image(file)], ImageFinder())

    label_folder = labels_of(folder)
    candidates = files if label_folder == folder else walk(label_folder).files
    unpaired = [file for file in candidates if file.suffix.lower() == ".txt" and file not in members.images]
    members.orphans = [file for file in unpaired if format_of(file) == "yolo"]
    return members


def _members_of_list(split_list: Path, settings: YoloSettings, notes: Notes) -> _Members:
    home = settings.file.parent if settings.file else split_list.parent
    roots = list(dict.fromkeys([split_list.parent, home, home / "images", split_list.parent.parent, Path()]))
    finder = ImageFinder()

    images = []
    orphans = []
    for line in read_list(split_list):
        image = finder.find(line, roots) or finder.find(f"{line}.*", roots)
        if image and is_image(image):
            images.append(image)
            continue

        written = PurePosixPath(line.replace("\\", "/"))
        label_name = labels_of(Path(written.parent)) / f"{written.stem}.txt"
        if label := finder.find(label_name.as_posix(), roots):
            orphans.append(label)
        else:
            notes.append(("listed_but_missing", f"{split_list}: {line}"))

    members = _pair_with_labels(images, finder)
    members.orphans = orphans
    return members


def _pair_with_labels(images: list[Path], finder: ImageFinder) -> _Members:
    """Find each image's label file: under `labels` in place of `images`, or else beside it."""
    members = _Members()
    label_folders = {folder: [labels_of(folder), folder] for folder in {image.parent for image in images}}
    for image in images:
        folders = label_folders[image.parent]
        if label := finder.find_in(f"{image.stem}.txt", folders) or finder.find_in(f"{image.name}.txt", folders):
            members.images.setdefault(label, image)
        else:
            members.backgrounds.append(image)
    return members


def labels_of(path: Path) -> Path:
    """The path with `labels` for its last `images`, which is Ultralytics' rule for where the labels are.

    If that does not exist, another spelling may: `Labels`, or Darknet's `labels` for `JPEGImages`.
    """
    parts = path.parts
    positions = [index for index in reversed(range(len(parts))) if parts[index].lower() in IMAGE_WORDS - {"data"}]
    usual = [index for index in positions if parts[index].lower() == "images"][:1]
    spellings = [
        Path(*parts[:index], name, *parts[index + 1 :])
        for index in usual + positions[:1]
        for name in ("labels", "Labels")
    ]
    return next(filter(_exists, spellings), spellings[0] if usual else path)


def locate_split(written: str, settings: YoloSettings, within: Path | None = None) -> Path | None:
    """The folder or list that `written` means, as the `train` or `val` of the settings.

    A folder counts even if only its labels are there. A match under `within`, the folder that the
    user gave, wins over the others, because a copy of a dataset still has the original's paths.
    """
    found = [path for path in _candidates(written, settings) if _exists(path) or _exists(labels_of(path))]
    found = [_without_detours(path) for path in found]
    if within:
        real_folder = within.resolve()
        found.sort(key=lambda path: not path.resolve().is_relative_to(real_folder))
    return found[0] if found else None


def _candidates(written: str, settings: YoloSettings) -> Iterator[Path]:
    """Best first: the places that Ultralytics tries, and then ever shorter ends of the path."""
    home = settings.file.parent if settings.file else Path()
    place = _as_path(written)
    root = _as_path(settings.root or ".")

    # Ultralytics starts a relative `path` from the working folder, or from a `datasets` folder.
    bases = [home / root]
    if settings.root:
        bases += [Path(root), home / "datasets" / root, home / ".." / "datasets" / root]
    for base in bases:
        yield base / place
        if place.parts[:1] == ("..",):  # Roboflow writes `../train/images` for `train/images`
            yield base.joinpath(*place.parts[1:])

    whole = (root / place).parts
    for first in range(len(whole)):
        if whole[first] not in ("/", ".."):
            yield home.joinpath(*whole[first:])
        # `valid/images` must not be cut to `images`, which may hold the training images.
        if plain_split_of(whole[first]) and whole[first + 1 :] == ("images",):
            break

    if home.absolute().name.lower() in SETTINGS_FOLDERS:
        yield home / ".." / root / place


def _as_path(written: str) -> PurePosixPath:
    """A path that was written on any system."""
    return PurePosixPath(os.path.expanduser(written.strip().replace("\\", "/")))  # noqa: PTH111


def _without_detours(path: Path) -> Path:
    """Resolve up to the last `..`. The rest stays, since `images` may be a link beside `labels`."""
    if ".." not in path.parts:
        return path
    last = len(path.parts) - path.parts[::-1].index("..")
    return Path(*path.parts[:last]).resolve().joinpath(*path.parts[last:])


def _exists(path: Path) -> bool:
    return os.path.exists(path)  # noqa: PTH110, since it does not raise for a name that is too long
