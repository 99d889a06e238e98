"""Masks: images in which each object, or each class, has its own value or colour.

A photo may have several: one for each class, as in `masks/CLASS/image.png`, or one for each object.
A class mask beside an object mask, as in VOC, gives the objects their classes.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from detkit.data.annotations import ImageEntry
from detkit.data.formats.common.builder import Builder, Entry
from detkit.data.formats.label_files import LabelFiles
from detkit.data.formats.mask_values import BLACK, NEARLY_ALL, Blobs, Survey, find_background, objects_of, survey
from detkit.data.formats.yolo_settings import YoloSettings
from detkit.data.images.mask_pixels import Colour, MaskPixels, most_of_border, read_mask
from detkit.data.images.naming import MASK_WORDS, is_mask_folder, says_classes, split_of, stem_of_mask, words_of
from detkit.data.images.paths import ImageFinder
from detkit.structures.masks import Rle

BACKGROUND_NAME = re.compile(r"(?i)[\W_]*(background|bg|unlabell?ed|void|none)[\W_]*")
NAME_AND_NUMBER = re.compile(r"([^\W\d_]{3,}(?:[ _-][^\W\d_]+)*)[ _-]?\d*")  # such as `red_cell_12`


def read(labels: LabelFiles, builder: Builder) -> None:
    """Add the objects of each mask to `builder`."""
    reader = _Reader(labels, builder)
    paths = [path for path in labels.files if path in reader.stems]
    for path, (folder, class_name) in _places(paths, reader.stems, labels.path, builder).items():
        with builder.noting("unreadable_label_file", path):
            reader.add(path, folder, class_name)

    for code, example in reader.notes.items():
        builder.findings.add(code, f"{labels.path}: {example}")


class _Reader:
    """Reads one split's masks, in the way that suits all the masks of its dataset."""

    def __init__(self, labels: LabelFiles, builder: Builder) -> None:
        self.builder = builder
        self.notes: dict[str, str] = {}  # findings that are made once for the split
        self._images: dict[tuple[Path, str], ImageEntry] = {}
        self._stated = builder.config.mask_values

        stems = labels.photo_stems or {path: stem_of_mask(path) for path in labels.files}
        self._class_masks = {} if self._stated == "plain" else _class_masks(list(stems))
        of_classes = set(self._class_masks.values())
        self.stems = {path: stem for path, stem in stems.items() if path not in of_classes}
        self._background = _choose_background([path for path in labels.files if path in self.stems], builder)

        has_several = len({(path.parent, stem) for path, stem in self.stems.items()}) < len(self.stems)
        sampled = [] if self._stated == "plain" else list(self.stems)
        self._objects = survey(sampled, self._background, like_ids=has_several or bool(of_classes))
        self._classes = survey(sorted(of_classes), self._background) if of_classes else self._objects
        self._names = _names_by_value(labels.settings, self._classes)

        folders = {name for path in self.stems for name in path.parts[-3:-1]}
        says_objects = any(words_of(name) & {"instance", "instances", "object"} for name in folders)
        all_named = self._objects.values <= self._names.keys() and not (has_several or of_classes or says_objects)
        seem_classes = self._objects.are_classes or all_named or any(map(says_classes, folders))
        self._are_classes = self._stated == "classes" if self._stated else seem_classes

    def add(self, path: Path, folder: Path, class_name: str | None) -> None:
        """Add one mask's objects. The masks in `folder` that have the same stem are of one photo."""
        mask = read_mask(path)
        class_mask = self._class_mask_of(path, mask)
        objects = objects_of(mask, self._background)
        self._check_background(path, mask, objects)
        if mask.is_thresholded:
            self.builder.findings.add("soft_mask", str(path))

        stem = self.stems[path]
        if (folder, stem) not in self._images:
            names = [f"{stem}.*", f"{path.stem}.*"] if stem == stem_of_mask(path) else [f"{stem}.*"]
            self._images[folder, stem] = self.builder.new_image(path, *names, size=mask.ids.shape[:2])
        image = self._images[folder, stem]

        for id, rle in self._split(path, mask, self._without_void(mask, objects)):
            value = mask.colour_of(id) if self._are_classes else None
            if class_mask:
                value = self._class_under(rle, class_mask)
            name = class_name or self._name_of(value, mask.is_thresholded)
            entry = Entry(f"of value {id}", image.id, self.builder.category_named(name), segmentation=rle)
            self.builder.add_object(entry)

    def _without_void(self, mask: MaskPixels, objects: dict[int, Rle]) -> dict[int, Rle]:
        kept = {id: rle for id, rle in objects.items() if mask.colour_of(id) != self._objects.void}
        # Alone, 255 is a black-and-white mask's object. After 254, it is the next id.
        is_alone = not kept and (mask.is_thresholded or not self._are_classes)
        if is_alone or (254, 254, 254) in map(mask.colour_of, kept) or len(kept) == len(objects):
            return objects
        self.notes["not_an_object"] = f"{_describe(self._objects.void or BLACK)} marks the pixels to ignore"
        return kept

    def _split(self, path: Path, mask: MaskPixels, objects: dict[int, Rle]) -> Iterator[tuple[int, Rle]]:
        """Each object with its value: every blob if the values are classes, and else every value."""
        findings = self.builder.findings
        for id, rle in objects.items():
            blobs = Blobs(mask, id, rle)
            if not self._are_classes:
                if not self._stated and blobs.count_scattered(objects):
                    findings.add("one_id_many_blobs", f"{path} has {len(blobs.areas)} blobs of value {id}")
                yield id, rle
                continue

            is_speck = blobs.areas < self._objects.speck_area
            if is_speck.any():
                findings.add("not_an_object", f"{path}: {is_speck.sum()} specks of value {id}")
            if not self._stated and (count := (~is_speck).sum()) > 1:
                self.notes.setdefault("class_valued_masks", f"{path.name} has {count} blobs of value {id}")
            yield from ((id, blobs.bitmap(row).to_rle(rle.size)) for row in np.flatnonzero(~is_speck).tolist())

    def _class_mask_of(self, path: Path, mask: MaskPixels) -> MaskPixels | None:
        if not self._class_masks:
            return None
        if path not in self._class_masks:
            raise ValueError("it has no class mask, as the other masks do; data.mask_values=plain reads none")
        try:
            class_mask = read_mask(self._class_masks[path])
        except ValueError as error:
            raise ValueError(f"its class mask {self._class_masks[path]} cannot be read: {error}") from None
        if class_mask.ids.shape != mask.ids.shape:
            raise ValueError(f"its class mask {self._class_masks[path]} has another size")
        return class_mask

    def _class_under(self, rle: Rle, class_mask: MaskPixels) -> Colour:
        """The class that most of an object's pixels have."""
        bitmap = rle.rasterise(rle.size, rle.size)
        ids, counts = np.unique(bitmap.under(class_mask.ids)[bitmap.pixels], return_counts=True)
        for id in ids[np.argsort(-counts)].tolist():
            if class_mask.colour_of(id) not in (self._background, self._classes.void):
                return class_mask.colour_of(id)
        raise ValueError("an object has no class in its class mask; data.mask_values=plain reads no class masks")

    def _name_of(self, value: Colour | None, is_thresholded: bool) -> str:
        """The class of an object whose class has this `value`, if anything gives it one."""
        name = (value and self._names.get(value)) or self.builder.config.default_class
        if name:
            return name
        self.notes["unnamed_classes"] = "the masks are not in a folder for each class, and no list names their values"
        is_foreground = is_thresholded or (self._classes.is_binary and value in self._classes.values)
        return "object" if value is None or is_foreground else _describe(value).strip("[]").replace(",", "_")

    def _check_background(self, path: Path, mask: MaskPixels, objects: dict[int, Rle]) -> None:
        """An object that lines a mask's whole border may be the background of an inverted mask."""
        at_border, share = most_of_border(mask.ids)
        if at_border not in objects or share < NEARLY_ALL or self.builder.config.mask_background is not None:
            return
        has_background = sum(rle.area() for rle in objects.values()) < mask.ids.size
        code = "ambiguous_background" if has_background and self._stated != "plain" else "background_as_object"
        example = f"{path}: {_describe(mask.colour_of(at_border))} lines its border, not {_describe(self._background)}"
        self.builder.findings.add(code, example)


def _choose_background(paths: Sequence[Path], builder: Builder) -> Colour:
    stated = builder.config.mask_background
    if stated is not None:
        red, green, blue = [stated] * 3 if isinstance(stated, int) else stated
        return red, green, blue

    colour, rival = find_background(paths)
    if colour != BLACK:
        builder.findings.add("mask_background", f"{builder.path}: the background is {_describe(colour)}")
    if rival:
        example = f"{builder.path}: {_describe(rival)} lines most of the masks' borders, but they have 0 too"
        is_plain = builder.config.mask_values == "plain"
        builder.findings.add("background_as_object" if is_plain else "ambiguous_background", example)
    return colour


def _class_masks(paths: Sequence[Path]) -> dict[Path, Path]:
    """For each mask that has one, its namesake in a folder like `SegmentationClass` beside its own."""
    finder = ImageFinder()

    @cache
    def folders_for(folder: Path) -> list[Path]:
        homes = [home for home in (folder, *folder.parents[:2]) if is_mask_folder(home.name)]
        if any(map(says_classes, folder.parts[-2:])):
            return []
        pairs = [(home, other) for home in homes for other in sorted(home.parent.iterdir()) if says_classes(other.name)]
        return [
            other / folder.relative_to(home) for home, other in pairs if split_of(other.name) == split_of(home.name)
        ]

    found = {path: finder.find_in(f"{path.stem}.*", folders_for(path.parent)) for path in paths}
    return {path: class_mask for path, class_mask in found.items() if class_mask}


def _names_by_value(settings: YoloSettings, classes: Survey) -> dict[Colour, str]:
    """The class names of the masks' values. A list that leaves out the background must fit the values."""
    names = {number: name for number, name in settings.names.items() if isinstance(number, int)}
    if BACKGROUND_NAME.fullmatch(names.get(0, "")):
        del names[0]
    elif 0 in names and len(names) > 1:
        fits = max(classes.values, default=BLACK) == (len(names),) * 3
        names = {number + 1: name for number, name in names.items() if fits}

    if classes.is_binary and len(names) == 1:
        return dict.fromkeys(classes.values, *names.values())
    return {(number, number, number): name for number, name in names.items() if number} | settings.colours


def _places(
    paths: Sequence[Path], stems: Mapping[Path, str], top: Path, builder: Builder
) -> dict[Path, tuple[Path, str | None]]:
    """For each mask, its folder without that of a class or a photo, and the class that its path names."""
    by_folder = [path for path, stem in stems.items() if stem != stem_of_mask(path) and stem in path.parts[-4:-1]]
    in_photos_folder = {path for path in by_folder if path.parent.name == stems[path]}
    folders = {path: path.parent.parent if path in in_photos_folder else path.parent for path in paths}
    if top.parent in folders.values():  # the split has one photo
        top = top.parent
    # If the user says that these are masks, their folder is one of masks, unless it holds the photos too.
    finder = ImageFinder()
    has_photos = any(stems[path] != path.stem and finder.find_in(f"{stems[path]}.*", [path.parent]) for path in paths)
    is_stated = builder.config.format == "masks" and builder.config.mask_values != "plain" and not has_photos
    class_folders = _class_folders(set(folders.values()), top, is_stated)

    # In a photo's own folder, `cat_1.png` and `dog.png` name classes, but `mask_1.png` and `3f2a.png` do not.
    matches = {path: NAME_AND_NUMBER.fullmatch(stem_of_mask(path)) for path in by_folder}
    words = {path: match[1] for path, match in matches.items() if match and not is_mask_folder(match[1])}
    if len(words) < len(matches) or len(set(words.values())) < 2:
        words = {}

    places = {}
    for path, folder in folders.items():
        own = class_folders[folder]
        places[path] = (own.parent / folder.relative_to(own), own.name) if own else (folder, words.get(path))
    return places


def _class_folders(folders: set[Path], top: Path, is_top_masks: bool) -> dict[Path, Path | None]:
    """For each folder with masks, the folder that names their class, if one does.

    That is the nearest one that is not a split's, and it must lie below a mask folder.
    `is_top_masks` says that `top`, which holds them all, is one whatever its name.
    """
    top = _without_splits(top)
    nearest = {folder: _without_splits(folder) for folder in folders}
    # With only one class, the files' common folder is that class's own.
    outer = _without_splits(top.absolute().parent).name
    is_top_in_masks = outer.lower() in MASK_WORDS if is_top_masks else is_mask_folder(outer)

    def is_below_masks(folder: Path) -> bool:
        if folder == top or not folder.is_relative_to(top):
            return folder == top and is_top_in_masks
        above = [top.absolute().name, *folder.relative_to(top).parts[:-1]]
        return is_top_masks or is_top_in_masks or any(is_mask_folder(name) for name in above)

    classes = {folder for folder in nearest.values() if is_below_masks(folder)}
    # `masks/face_mask` is a class beside `masks/helmet`, but `masks/instances` alone is none.
    parents = {folder.parent for folder in classes if not is_mask_folder(folder.name)}
    return {folder: near if near in classes and near.parent in parents else None for folder, near in nearest.items()}


def _without_splits(folder: Path) -> Path:
    """`masks/train` is `masks`. A folder like `train_masks` stays."""
    while split_of(folder.name) and not is_mask_folder(folder.name):
        folder = folder.parent
    return folder


def _describe(colour: Colour) -> str:
    """A colour as `data.mask_background` takes it."""
    red, green, blue = colour
    return str(red) if red == green == blue else f"[{red},{green},{blue}]"
