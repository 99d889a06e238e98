"""A `Layout` says which label files each split has. The functions here find one from names and lists.

Some formats keep a whole split in one file, as COCO does. Others have a file for each image, as VOC does.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from detkit.config.data import Format
from detkit.data.discovery.class_names import ClassNames
from detkit.data.discovery.inventory import Inventory
from detkit.data.discovery.splits import Notes, assign_splits, splits_by_name
from detkit.data.discovery.walk import real_paths
from detkit.data.formats.label_files import ALWAYS_PER_IMAGE, LabelFiles
from detkit.data.formats.readers import subsets_of
from detkit.data.formats.yolo_settings import YoloSettings
from detkit.data.grouping import group_by
from detkit.data.images.naming import SPLIT_WORDS, fold, is_image, split_of, words_of
from detkit.data.images.paths import roots_beside
from detkit.errors import DataError, abridge
from detkit.files import shared_folder

# Words in the names of files that are not the objects' labels: other tasks of COCO and BDD100K, and a run's output.
OTHER_TASKS = {"keypoints", "captions", "panoptic", "stuff", "info", "lane", "drivable"}
OTHER_FILES = OTHER_TASKS | {"results", "predictions", "metrics"}


@dataclass
class Layout:
    """One way to read a dataset. It is false if it has no labels.

    Several are tried, so each keeps its own `notes`. They become findings only if it is chosen.
    """

    splits: dict[str, list[LabelFiles]] = field(default_factory=dict)
    notes: Notes = field(default_factory=list)
    inventories: list[Inventory] = field(default_factory=list)  # whose unused files are to be reported

    def __bool__(self) -> bool:
        return bool(self.splits)

    def add(self, split: str, labels: LabelFiles) -> None:
        """Add label files to a split. The splits stay in the order train, val, test."""
        self.splits.setdefault(split, []).append(labels)
        self.splits = {name: self.splits[name] for name in SPLIT_WORDS if name in self.splits}

    def add_whole_file(self, split: str, labels: LabelFiles) -> None:
        """Add a file to `split`, unless its own records say which split each is in, as CVAT's can."""
        subsets = subsets_of(labels.format, labels.path) if labels.path in labels.files else []
        splits = splits_by_name({(subset,) for subset in subsets}, are_files=True)
        if len(subsets) < 2 or not any(splits.values()):
            self.add(split, labels)
            return

        unnamed = None if "train" in splits.values() else "train"
        for subset in subsets:
            if own_split := splits[subset,] or unnamed:
                self.add(own_split, LabelFiles(labels.format, labels.path, labels.files, subset=subset))
            else:
                self.notes.append(("not_in_a_split", f"{labels.path}: the records of the subset {subset!r}"))

    def include(self, other: Layout) -> None:
        """Add the splits and notes of another layout, which has other files."""
        self.notes += other.notes
        for split, sources in other.splits.items():
            for labels in sources:
                self.add(split, labels)

    def only(self, split: str) -> Layout:
        """One split alone, without the notes."""
        return Layout({split: self.splits.get(split, [])})

    def sources(self) -> list[LabelFiles]:
        """The label files of all splits."""
        return [labels for sources in self.splits.values() for labels in sources]

    def real_files(self) -> set[Path]:
        """Every file that is read, as `real_paths` spells it."""
        return set(real_paths(file for labels in self.sources() for file in labels.files).values())


def common_folder(files: list[Path]) -> Path:
    """The deepest folder that holds all the label files. Images that stand in for a label file do not count."""
    labels = [file for file in files if not is_image(file)] or files
    folders = {label.parent for label in labels}
    return folders.pop() if len(folders) == 1 else shared_folder([folder.absolute() for folder in folders])


def is_near_root(file: Path, inventory: Inventory) -> bool:
    """Whether a file is in the root, or under only folders like `annotations` and `train`."""
    folders = inventory.parts(file)[:-1]
    return all(split_of(name) or words_of(name) & {"annotations", "labels", "eval", "dev"} for name in folders)


def find_whole_files(
    inventory: Inventory, formats: Sequence[Format], for_keypoints: bool, only_near: bool = False
) -> Layout:
    """Look for one file for each split, in any of `formats`, the earlier ones first.

    `for_keypoints` prefers COCO's keypoint files to the instance files beside them. With
    `only_near`, only the files near the root count.
    """
    format_of = {file: format for file, format in inventory.labels.items() if format in formats}
    files = [file for file in format_of if not only_near or is_near_root(file, inventory)]
    if for_keypoints:
        files = [file for file in files if "keypoints" in words_of(file.name)] or files
    files = [file for file in files if not words_of(file.name) & OTHER_FILES] or files

    # A damaged val.json must be read, and fail. Skipping it would silently hold out other images instead.
    suffixes = {file.suffix.lower(): format_of[file] for file in reversed(files)}
    damaged = [file for file in _unknown_near_root(inventory, suffixes) if not words_of(file.name) & OTHER_FILES]
    by_split = _by_split(files, _named_after_a_split(damaged, inventory), inventory)

    # Prefer the format that the most splits have, so that a stray file does not replace one of them.
    split_formats = [{format_of.get(file) for file in candidates} for candidates in by_split.values()]
    ranked = sorted(formats, key=lambda format: -sum(format in present for present in split_formats))

    layout = Layout()
    for split, candidates in by_split.items():
        by_format = group_by((file for file in candidates if file in format_of), format_of.__getitem__)
        format = min(by_format, key=ranked.index) if by_format else suffixes[candidates[0].suffix.lower()]
        layout.add_whole_file(split, _choose(by_format.get(format, candidates), format, split))
    return layout


def find_damaged_files(inventory: Inventory, format: Format) -> Layout:
    """The last resort: take JSON files of no known format for `format`, whose reader then says what is wrong."""
    near = _unknown_near_root(inventory, [".json"])
    files = _named_after_a_split(near, inventory) or (near if len(near) == 1 else [])

    layout = Layout()
    for split, candidates in _by_split(files, [], inventory).items():
        layout.add(split, _choose(candidates, format, split))
    return layout


def _unknown_near_root(inventory: Inventory, suffixes: Collection[str]) -> list[Path]:
    files = [file for file in inventory.unknown if file.suffix.lower() in suffixes]
    return [file for file in files if is_near_root(file, inventory) and not inventory.has_image(file)]


def _named_after_a_split(files: list[Path], inventory: Inventory) -> list[Path]:
    return [file for file in files if any(map(split_of, inventory.parts(file)))]


def _by_split(files: list[Path], damaged: list[Path], inventory: Inventory) -> dict[str, list[Path]]:
    """Group files by the split in their names. Those with none are "train" if no readable file is."""
    splits = splits_by_name({inventory.parts(file) for file in files + damaged}, are_files=True)
    groups = group_by(files + damaged, lambda file: splits[inventory.parts(file)])
    by_split = {split: group for split, group in groups.items() if split}

    unnamed = [file for file in groups.get(None, []) if file not in damaged]
    if unnamed and set(by_split.get("train", ())).isdisjoint(files):
        by_split["train"] = unnamed
    return by_split


def _choose(files: list[Path], format: Format, split: str) -> LabelFiles:
    """One split's labels among the candidate `files`. Raises a DataError if that would be a guess."""
    files = list({real: file for file, real in real_paths(files).items()}.values())
    if len(files) == 1:
        return LabelFiles(format, files[0], tuple(files))

    # BDD100K's tracking labels have a file for each video, and Label Studio's storage one for each task.
    folder = common_folder(files)
    are_videos = format == "bdd100k" and not any(split_of(file.name) for file in files)
    are_tasks = format == "label_studio" and all(file.stem.isdecimal() for file in files)
    if (are_videos or are_tasks) and len({file.parent for file in files}) == 1:
        return LabelFiles(format, folder, tuple(files))

    names = abridge(file.absolute().relative_to(folder.absolute()) for file in files)
    fix = "give the files instead of the folder: --data FILE for each one to train on, and data.val=FILE"
    raise DataError(f"several files could be the {split} split: {names}", folder.absolute(), fix)


def find_per_image_files(
    inventory: Inventory, formats: Sequence[Format], names: ClassNames, only_list: Path | None = None
) -> Layout:
    """Look for a label file for each image, in one or several of `formats`.

    With `only_list`, the images that this list names are "train", and there are no others.
    """
    layout = Layout()
    by_format = _formats_to_read(inventory, formats)
    format_of = {file: format for format, files in by_format.items() for file in files}
    if not format_of:
        return layout

    # In YOLO, an image without a label file is a background image. It stands in for its label file here.
    folders = {file: file.parent for file in format_of}
    if "yolo" in by_format:
        folders |= _background_images(format_of, inventory)

    for split, members in assign_splits(folders, inventory, layout.notes, only_list).items():
        for format in by_format:
            files = [file for file in members if format_of.get(file, "yolo") == format]
            if format == "yolo":
                for labels in _by_class_names(files, folders, names):
                    layout.add(split, labels)
            elif files:
                layout.add(split, LabelFiles(format, common_folder(files), tuple(files)))
    return layout


def find_mask_files(inventory: Inventory, names: ClassNames) -> Layout:
    """Look for masks. Raises a DataError if there are photos too, and nothing in their names pairs the two."""
    masks = list(inventory.photo_stems)
    if masks and inventory.image_stems and not any(map(inventory.has_image, masks)):
        examples = f"one mask is {masks[0]}, and one photo is called {min(inventory.image_stems)}"
        what = f"no mask is named after a photo: {examples}"
        fix = "for a.jpg, call the mask masks/a.png or masks/CLASS/a.png, or put one for each object into masks/a/"
        raise DataError(what, inventory.root, fix)

    layout = find_per_image_files(inventory, ["masks"], names)
    settings = YoloSettings()
    with suppress(DataError):  # masks can do without names, and their reader says that they have none
        settings = names.of_folder(masks[0].parent) if masks else settings
    for sources in layout.splits.values():
        sources[:] = [replace(labels, settings=settings, photo_stems=inventory.photo_stems) for labels in sources]
    return layout


def _formats_to_read(inventory: Inventory, formats: Sequence[Format]) -> dict[Format, list[Path]]:
    """The formats to read, with their files.

    If one format labels all the images, the others are taken for copies of it. Formats that label
    different images are read together, because someone has changed the labelling tool midway.
    """
    by_format = {format: files for format in formats if (files := _label_files(inventory, format))}
    # Empty files do not count, since some tools leave one for every image that they show.
    stems = {
        format: {fold(file.stem) for file in files if inventory.has_image(file) and file.stat().st_size}
        for format, files in by_format.items()
    }
    with_images = [format for format in by_format if stems[format]]
    all_stems = set().union(*stems.values())
    for format in by_format:
        if stems[format] == all_stems:
            return {format: by_format[format]}
    if sum(map(len, stems.values())) == len(all_stems):
        return {format: by_format[format] for format in with_images}

    counts = " and ".join(f"{len(stems[format])} in {format}" for format in with_images)
    what = f"of {len(all_stems)} labelled images, there are {counts}; the formats overlap, but none has them all"
    fix = "choose one with " + " or ".join(f"data.format={format}" for format in with_images)
    raise DataError(what, inventory.root, fix)


def _label_files(inventory: Inventory, format: Format) -> list[Path]:
    files = [file for file, own_format in inventory.labels.items() if own_format == format]
    if format not in ALWAYS_PER_IMAGE:  # one file usually holds a whole split
        return [file for file in files if inventory.has_image(file)] if len(files) > 1 else []
    if format == "masks" or not any(map(inventory.has_image, files)):
        return files

    # A file that is alone in its folder and has no image is an example or a copy.
    counts = Counter(file.parent for file in files)
    return [file for file in files if counts[file.parent] > 1 or inventory.has_image(file)]


def _background_images(format_of: dict[Path, Format], inventory: Inventory) -> dict[Path, Path]:
    """The images among YOLO's that have no label file, each with the folder that would hold one."""
    yolo_files = [file for file, format in format_of.items() if format == "yolo"]
    in_other_formats = {fold(file.stem) for file, format in format_of.items() if format != "yolo"}
    as_walked = {folder.absolute(): folder for folder in {image.parent for image in inventory.images}}

    candidates: dict[Path, Path] = {}
    labelled: set[Path] = set()
    for folder, files in group_by(yolo_files, lambda file: file.parent).items():
        stems = {fold(file.stem) for file in files}
        for root in roots_beside(folder, None):  # the first that has any of its images is its image folder
            paths = as_walked.get(root, root).iterdir()
            images = sorted(path for path in paths if is_image(path) and not path.name.startswith("."))
            labelled_here = [image for image in images if fold(image.stem) in stems or fold(image.name) in stems]
            if labelled_here:
                for image in images:
                    candidates.setdefault(image, folder)
                labelled.update(labelled_here)
                break

    unlabelled = [image for image in candidates if image not in labelled]
    return {image: candidates[image] for image in unlabelled if fold(image.stem) not in in_other_formats}


def _by_class_names(files: list[Path], folders: dict[Path, Path], names: ClassNames) -> list[LabelFiles]:
    """Group YOLO's files by their class names. Each labelling session may have numbered the classes its own way."""
    settings = {folder: names.of_folder(folder) for folder in dict.fromkeys(folders[file] for file in files)}
    keys = {folder: frozenset(own.names.items()) for folder, own in settings.items()}
    groups = group_by(files, lambda file: keys[folders[file]]).values()
    return [LabelFiles("yolo", common_folder(group), tuple(group), settings[folders[group[0]]]) for group in groups]
