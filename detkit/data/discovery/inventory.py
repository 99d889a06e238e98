"""Gives every file under a dataset's folder a role: image, mask, label file, list, settings or archive."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path

from detkit.config.data import Format
from detkit.data.discovery.masks import find_masks, photo_stems, stated_masks
from detkit.data.discovery.walk import walk
from detkit.data.formats.label_files import ALWAYS_PER_IMAGE
from detkit.data.formats.recognise import LABEL_SUFFIXES, Recognised, UnsupportedFormat, format_of
from detkit.data.grouping import group_by
from detkit.data.images.naming import LABEL_WORDS, fold, is_image, says_classes, split_of, words_of

SETTINGS_SUFFIXES = (".yaml", ".yml", ".data")
LIST_SUFFIXES = (".txt", ".lst", ".list")
ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar")
# Lists of class names: those that YOLO's tools write, and those that people write by hand.
NAME_LISTS = ("*.names", "classes.txt", "_classes.txt", "_darknet.labels")
OTHER_NAME_LISTS = (
    "*class*.txt",
    "*names.txt",
    "categories.txt",
    "obj.txt",
    "labels.txt",
    "label.txt",
    "label?list.txt",
    "label?map.txt",
)
MASK_NAME_LISTS = ("labelmap.txt", "_classes.csv")  # CVAT's and Roboflow's
# The other formats are JSON.
SUFFIXES: dict[Format, tuple[str, ...]] = {
    "voc": (".xml",),
    "cvat": (".xml",),
    "yolo": (".txt",),
    "dota": (".txt",),
    "geojson": (".geojson", ".json"),
    "table": (".csv", ".tsv", ".txt"),
    "masks": (),
}
NOTE_WORDS = {"readme", "license", "licence", "notes", "requirements"}
# These mean the validation split only if there is a training split and no other validation split.
SECOND_NAMES_OF_VAL = ("eval", "evaluate", "evaluation", "dev", "vali", "vals")


@dataclass
class Inventory:
    """The files under `root` by their role, each in path order. Files that have no role are left out."""

    root: Path
    images: list[Path] = field(default_factory=list)
    labels: dict[Path, Format] = field(default_factory=dict)
    unsupported: dict[Path, UnsupportedFormat] = field(default_factory=dict)
    unknown: list[Path] = field(default_factory=list)  # they have a label file's suffix, but no known format
    name_lists: list[Path] = field(default_factory=list)
    split_lists: list[Path] = field(default_factory=list)
    settings: list[Path] = field(default_factory=list)  # data.yaml, obj.data and their like
    archives: list[Path] = field(default_factory=list)
    unread: dict[Path, str] = field(default_factory=dict)  # folders and links, with the reason
    image_stems: set[str] = field(default_factory=set)
    photo_stems: dict[Path, str] = field(default_factory=dict)  # for each mask

    def parts(self, path: Path) -> tuple[str, ...]:
        """The names between `root` and `path`. Only these may decide anything: `root` may lie in any `test/`."""
        return path.parts[len(self.root.parts) :]

    def has_image(self, file: Path) -> bool:
        """Whether an image has the same name as `file`, as a.jpg does for a.txt and a.jpg.txt."""
        inner_name = Path(file.stem)
        stem = inner_name.stem if is_image(inner_name) else file.stem
        return fold(self.photo_stems.get(file, stem)) in self.image_stems

    def unsupported_by_format(self) -> dict[UnsupportedFormat, list[Path]]:
        """The files in each format that detkit recognises but does not read."""
        return group_by(self.unsupported, self.unsupported.__getitem__)

    def possible_labels(self) -> list[Path]:
        """The files of no known format whose name or folder suggests that they are labels."""
        return [file for file in self.unknown if self.has_image(file) or self._is_named_like_labels(file)]

    def _is_named_like_labels(self, file: Path) -> bool:
        if words_of(file.stem) & NOTE_WORDS:
            return False
        if file.suffix.lower() in (".csv", ".tsv") and not self.labels:  # a table may have any name
            return True
        names = self.parts(file)[-3:]
        return bool(split_of(file.name)) or any(words_of(Path(name).stem) & LABEL_WORDS for name in names)


def take_inventory(
    root: Path, skipped: Collection[Path] = (), stated: Format | None = None, photos: Collection[Path] = ()
) -> Inventory:
    """Walk `root` once, without the resolved paths in `skipped`, and sort its files by role.

    `stated` is `data.format`, and `photos` are the images in `data.images`.
    """
    tree = walk(root, skipped)
    inventory = Inventory(root, unread=tree.unread)

    pictures = []
    formats: dict[Path, Recognised] = {}
    for file in tree.files:
        suffix = file.suffix.lower()
        if is_image(file):
            pictures.append(file)
        elif suffix in SETTINGS_SUFFIXES:
            inventory.settings.append(file)
        elif suffix in ARCHIVE_SUFFIXES:
            inventory.archives.append(file)
        elif suffix in LABEL_SUFFIXES or suffix in LIST_SUFFIXES or is_name_list(file):
            formats[file] = format_of(file)

    # Masks are set apart first, because a text file's role depends on whether a photo has its name.
    label_files = [file for file, format in formats.items() if format]
    masks = find_masks(pictures, root, label_files)
    if stated == "masks" and not masks:
        masks = stated_masks(pictures, root, photos, has_other_labels=bool(label_files))
    inventory.images = [picture for picture in pictures if picture not in masks]
    if masks:  # their reader looks for the class masks
        photos_only = [image for image in inventory.images if not any(map(says_classes, inventory.parts(image)[:-1]))]
        inventory.images = photos_only or inventory.images
    inventory.image_stems = {fold(image.stem) for image in inventory.images}

    _sort_text_files(formats, inventory)
    if masks:
        known_photos = [photo for photo in photos if photo not in masks] or inventory.images
        inventory.photo_stems = photo_stems([picture for picture in pictures if picture in masks], known_photos, root)
        inventory.image_stems |= {fold(photo.stem) for photo in known_photos}
        inventory.labels |= dict.fromkeys(inventory.photo_stems, "masks")
    if stated and not inventory.labels:  # their reader then reads them, or says what is wrong
        files = [*inventory.unsupported, *filter(inventory.has_image, inventory.unknown)]
        inventory.labels = {file: stated for file in files if file.suffix.lower() in SUFFIXES.get(stated, (".json",))}
    return inventory


def is_name_list(file: Path, patterns: tuple[str, ...] = NAME_LISTS + OTHER_NAME_LISTS) -> bool:
    """Whether `file` is named like a list of class names."""
    name = file.name.lower()
    return any(fnmatch(name, pattern) for pattern in patterns)


def _sort_text_files(formats: dict[Path, Recognised], inventory: Inventory) -> None:
    """Give each file a role. An empty or damaged label file gets its neighbours' format, so that it is still read."""
    by_folder = _usual_formats(formats)
    has_yolo = "yolo" in by_folder.values()

    for file, format in formats.items():
        suffix = file.suffix.lower()
        neighbours = by_folder.get((file.parent, suffix))
        has_image = inventory.has_image(file)
        if neighbours and has_image:
            inventory.labels[file] = neighbours
        elif isinstance(format, UnsupportedFormat):
            inventory.unsupported[file] = format
        elif format:
            inventory.labels[file] = format
        elif has_yolo and has_image and suffix == ".txt" and _is_empty(file):
            inventory.labels[file] = "yolo"  # in a folder that has only background images
        elif is_name_list(file) and not has_image:
            inventory.name_lists.append(file)
        elif _is_split_list(file) and not has_image:
            inventory.split_lists.append(file)
        elif neighbours and not _is_note(file) and (not inventory.images or _is_empty(file)):
            inventory.labels[file] = neighbours  # its image is lost, or all the images are elsewhere
        else:
            inventory.unknown.append(file)


def _usual_formats(formats: dict[Path, Recognised]) -> dict[tuple[Path, str], Format]:
    """The commonest format for each folder and suffix, if that is one with a file for each image."""
    recognised = [file for file, format in formats.items() if format]
    usual = {}
    for place, files in group_by(recognised, lambda file: (file.parent, file.suffix.lower())).items():
        counts = Counter(formats[file] for file in files)
        commonest = max(ALWAYS_PER_IMAGE, key=counts.__getitem__)
        if counts[commonest] == max(counts.values()):
            usual[place] = commonest
    return usual


def _is_split_list(file: Path) -> bool:
    has_split_name = bool(split_of(file.name)) or file.stem.lower() in (*SECOND_NAMES_OF_VAL, "default")
    return has_split_name and file.suffix.lower() in LIST_SUFFIXES


def _is_note(file: Path) -> bool:
    return file.name.lower().partition(".")[0] in NOTE_WORDS


def _is_empty(file: Path) -> bool:
    """Whether it has at most a byte order mark and some line ends."""
    try:
        with file.open("rb") as stream:
            return not re.search(rb"[!-~]", stream.read(64))
    except OSError:
        return False
