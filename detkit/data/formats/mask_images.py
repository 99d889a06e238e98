"""Masks: images in which each object, or each class, has its own value or colour.

A photo may have several: one for each class, as in `masks/CLASS/image.png`, or one for each object.
A class mask beside an object mask, as in VOC, gives the objects their classes.
"""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from detkit.data.annotations import ImageEntry
from detkit.data.formats.common.builder import Builder, Entry
from detkit.data.formats.label_files import LabelFiles
from detkit.data.formats.mask_values import (
    BLACK,
    MANY_SCATTERED,
    NEARLY_ALL,
    TOO_SCATTERED_FOR_IDS,
    Regions,
    Survey,
    find_background,
    survey,
)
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
    for path, (folder, class_name) in _places(reader.paths, reader.stems, labels.path, builder).items():
        with builder.noting("unreadable_label_file", path):
            reader.add(path, folder, class_name)

    for code, example in reader.notes.items():
        builder.findings.add(code, f"{labels.path}: {example}")


class _Meaning:
    """What the values mean in all the masks of a dataset. `stated` is `data.mask_values`."""

    def __init__(self, labels: LabelFiles, background: Colour, stated: str | None) -> None:
        stems, class_masks = _object_masks(labels, stated)
        self.objects = survey([] if stated == "plain" else list(stems), background)
        self.classes = survey(list(class_masks.values()), background) if class_masks else self.objects
        self.names = _names_by_value(YoloSettings() if stated == "plain" else labels.settings, self.classes)

        folders = {name for path in stems for name in path.parts[-3:-1]}
        says_objects = any(words_of(name) & {"instance", "instances", "object"} for name in folders)
        has_file_per_object = len({(path.parent, stem) for path, stem in stems.items()}) < len(stems)
        scattered = self.objects.scattered

        self.are_classes: bool | None  # None: it is not clear
        if stated or any(map(says_classes, folders)):
            self.are_classes = stated in ("classes", None)
        elif scattered < TOO_SCATTERED_FOR_IDS and (class_masks or has_file_per_object):
            self.are_classes = None if has_file_per_object and scattered >= MANY_SCATTERED else False
        else:
            self.are_classes = self.objects.are_classes(self.objects.values <= self.names.keys() and not says_objects)

    def name_of(self, value: Colour | None, default: str | None) -> str | None:
        """The class that has this `value`, if anything names it. None stands for an object whose class has none."""
        names = set(self.names.values())
        if value:
            return self.names.get(value, default)
        return default or (names.pop() if len(names) == 1 else None)


class _Reader:
    """Reads one split's masks, in the way that suits all the masks of its dataset."""

    def __init__(self, labels: LabelFiles, builder: Builder) -> None:
        self.builder = builder
        self.notes: dict[str, str] = {}  # findings that are made once for the split
        self._images: dict[tuple[Path, str], ImageEntry] = {}
        self._stated = builder.config.mask_values
        # An inverted mask is an error, except where the user has asked for the values as they are.
        self._doubt = "background_as_object" if self._stated == "plain" else "ambiguous_background"

        self.stems, self._class_masks = _object_masks(labels, self._stated)
        self.paths = [path for path in labels.files if path in self.stems]
        self._background = self._choose_background()

        self._meaning = _Meaning(labels, self._background, self._stated)
        if labels.training_masks:  # a value must mean the same in both splits
            in_training = _Meaning(labels.training_masks, self._background, self._stated)
            if self._meaning.classes.values <= in_training.classes.values:
                self._meaning = in_training
        if self._meaning.are_classes is None:
            share = f"{self._meaning.objects.scattered:.0%} of the blobs lie apart from another of their value"
            named = ", and a list of classes names all the values" if self._meaning.names else ""
            self.notes["ambiguous_mask_values"] = share + named

    def add(self, path: Path, folder: Path, class_name: str | None) -> None:
        """Add one mask's objects. The masks in `folder` that have the same stem are of one photo."""
        mask = read_mask(path)
        class_mask = self._class_mask_of(path, mask)
        regions = Regions(mask, self._background)
        self._check_background(path, regions)
        if mask.is_thresholded:
            self.builder.findings.add("soft_mask", str(path))

        stem = self.stems[path]
        if (folder, stem) not in self._images:
            names = [f"{stem}.*", f"{path.stem}.*"] if stem == stem_of_mask(path) else [f"{stem}.*"]
            self._images[folder, stem] = self.builder.new_image(path, *names, size=mask.ids.shape[:2])
        image = self._images[folder, stem]

        for id in self._without_void(regions):
            for rle in self._objects_of(id, regions, path):
                value = mask.colour_of(id) if self._meaning.are_classes and not mask.is_thresholded else None
                name = class_name or self._name_of(self._class_under(rle, class_mask) if class_mask else value)
                entry = Entry(f"of value {id}", image.id, self.builder.category_named(name), segmentation=rle)
                self.builder.add_object(entry)

    def _without_void(self, regions: Regions) -> list[int]:
        ids = {regions.mask.colour_of(id): id for id in regions.rles}
        void = self._meaning.objects.void
        # Alone, 255 is a black-and-white mask's object. After 254, it is the next id.
        is_alone = len(ids) == 1 and (regions.mask.is_thresholded or not self._meaning.are_classes)
        if void in ids and not is_alone and (254, 254, 254) not in ids:
            self.notes["not_an_object"] = f"{_describe(void)} marks the pixels to ignore"
            del ids[void]
        return list(ids.values())

    def _objects_of(self, id: int, regions: Regions, path: Path) -> list[Rle]:
        """Every blob of an id if the values are classes, and else the id as a whole."""
        rle = regions.rles[id]
        if not self._meaning.are_classes:
            if not self._stated and regions.count_scattered(blobs := regions.blobs(id)):
                self.builder.findings.add("one_id_many_blobs", f"{path} has {len(blobs)} blobs of value {id}")
            return [rle]

        blobs = regions.blobs(id)
        kept = [blob.to_rle(rle.size) for blob in blobs if blob.area() >= self._meaning.objects.speck_area]
        if len(kept) < len(blobs):
            self.builder.findings.add("not_an_object", f"{path}: {len(blobs) - len(kept)} specks of value {id}")
        if not self._stated and len(kept) > 1:
            self.notes.setdefault("class_valued_masks", f"{path.name} has {len(kept)} blobs of value {id}")
        return kept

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
            if class_mask.colour_of(id) not in (self._background, self._meaning.classes.void):
                return class_mask.colour_of(id)
        raise ValueError("an object has no class in its class mask; data.mask_values=plain reads no class masks")

    def _name_of(self, value: Colour | None) -> str:
        """The class of an object whose class has this `value`, if anything gives it one."""
        if self._meaning.classes.is_binary and value not in self._meaning.names:
            value = None  # it only marks the foreground
        if name := self._meaning.name_of(value, self.builder.config.default_class):
            return name
        self.notes["unnamed_classes"] = "the masks are not in a folder for each class, and no list names their values"
        return _describe(value).strip("[]").replace(",", "_") if value else "object"

    def _choose_background(self) -> Colour:
        stated = self.builder.config.mask_background
        if stated is not None:
            red, green, blue = [stated] * 3 if isinstance(stated, int) else stated
            return red, green, blue

        colour, rival = find_background(self.paths)
        if colour != BLACK:
            self.notes["mask_background"] = f"the background is {_describe(colour)}"
        if rival:
            self.notes[self._doubt] = f"{_describe(rival)} lines most of the masks' borders, but they have 0 too"
        return colour

    def _check_background(self, path: Path, regions: Regions) -> None:
        """An object that lines a mask's whole border may be the background of an inverted mask."""
        mask = regions.mask
        at_border, share = most_of_border(mask.ids)
        if at_border not in regions.rles or share < NEARLY_ALL or self.builder.config.mask_background is not None:
            return
        has_background = sum(rle.area() for rle in regions.rles.values()) < mask.ids.size
        example = f"{path}: {_describe(mask.colour_of(at_border))} lines its border, not {_describe(self._background)}"
        self.builder.findings.add(self._doubt if has_background else "background_as_object", example)


def _object_masks(labels: LabelFiles, stated: str | None) -> tuple[dict[Path, str], dict[Path, Path]]:
    """For each mask of a whole dataset, apart from its class masks: its photo's stem, and any class mask."""
    stems = labels.photo_stems or {path: stem_of_mask(path) for path in labels.files}
    if stated == "plain":  # a photo has one mask in a folder, so `a_mask_1.png` beside `a_mask.png` is not read
        usual = {(path.parent, stem) for path, stem in stems.items() if stem == stem_of_mask(path)}
        return {
            path: stem for path, stem in stems.items() if stem == stem_of_mask(path) or (path.parent, stem) not in usual
        }, {}
    class_masks = _class_masks(list(stems))
    of_classes = set(class_masks.values())
    return {path: stem for path, stem in stems.items() if path not in of_classes}, class_masks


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
    if 0 in names and not BACKGROUND_NAME.fullmatch(names[0]):
        fits = len(names) == 1 or max(classes.values, default=BLACK) == (len(names),) * 3
        names = {number + 1: name for number, name in names.items() if fits}

    by_value = {(number, number, number): name for number, name in names.items()} | settings.colours
    return {value: name for value, name in by_value.items() if not BACKGROUND_NAME.fullmatch(name)}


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
    is_top_masks &= len({near.name for near in nearest.values()}) > 1  # `1/truth` and `2/truth` are no classes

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
