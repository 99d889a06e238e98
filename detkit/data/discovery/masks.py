"""Decides which of a dataset's pictures are masks, and which photo each mask belongs to."""

import re
from collections.abc import Callable, Collection
from pathlib import Path

from detkit.data.discovery.walk import real_paths
from detkit.data.grouping import group_by
from detkit.data.images.mask_pixels import read_mask
from detkit.data.images.naming import (
    IMAGE_WORDS,
    MASK_WORDS,
    fold,
    is_mask_folder,
    says_classes,
    says_masks,
    stem_of_mask,
    words_of,
)

OBJECT_NUMBER = re.compile(r"[ _.-]+\d+$")


def find_masks(pictures: list[Path], root: Path, label_files: list[Path]) -> set[Path]:
    """The `pictures` under `root` that their names show to be masks, not photos.

    A folder's name is not enough: `with_mask/` and `instance-seg/images/` hold photos. So masks
    must also be named after other pictures, unless they are the only labels that there could be.
    """
    by_folder = group_by(pictures, lambda picture: picture.parent)
    homes = {folder: home for folder in by_folder if (home := _mask_home(folder, root))}
    homes = {folder: home for folder, home in homes.items() if not _beside_photos(by_folder[folder], root)}

    # In `mask_data/masks`, the outer folder is named after the whole dataset, and may hold the photos.
    plain_homes = {home for home in homes.values() if words_of(home.name) <= MASK_WORDS}
    outer_folders = {folder for home in plain_homes for folder in home.parents} - plain_homes
    mask_folders = {folder for folder, home in homes.items() if home not in outer_folders}

    stems = {fold(picture.stem) for picture in pictures if picture.parent not in mask_folders}
    labelled = {(file.parent, file.stem) for file in label_files}
    masks: set[Path] = set()
    for folder in mask_folders:
        group = by_folder[folder]
        if any((folder, picture.stem) in labelled for picture in group):  # only a photo has a label file
            continue

        names = [name for picture in group for name in (picture.stem, stem_of_mask(picture))]
        has_photos = not stems.isdisjoint(map(fold, (*names, *folder.parts[len(root.parts) :][-2:])))
        has_png = any(picture.suffix.lower() == ".png" for picture in group)
        # Beside other labels, these may well be the photos, so it takes both signs.
        if (has_photos and has_png) if label_files else (has_photos or has_png):
            masks.update(group)
    if not masks and not label_files:
        masks = _masks_by_other_names(pictures, root)
    return masks | {picture for picture in pictures if masks and _first_mask(picture) in masks}


def stated_masks(pictures: list[Path], root: Path, photos: Collection[Path], has_other_labels: bool) -> set[Path]:
    """The masks of a dataset that the user says has some, whatever its folders are called.

    `photos` are those in `data.images`. Each sign narrows the choice, unless it would leave nothing.
    """
    real_photos = set(real_paths(photos).values())
    others = [picture for picture, real in real_paths(pictures).items() if real not in real_photos] or pictures
    others = sorted(_beside_photos(others, root)) or others
    groups = list(group_by(others, lambda picture: (picture.parent, picture.suffix)).values())

    def is_in_images(picture: Path) -> bool:
        return any((words_of(name) - {"data"}) & IMAGE_WORDS for name in picture.parts[len(root.parts) : -1])

    painted = [group for group in groups if any(map(_is_painted, group[:3]))]
    groups = painted if painted or has_other_labels else groups  # their reader says what is wrong with them
    groups = [group for group in groups if not is_in_images(group[0])] or ([] if has_other_labels else groups)
    return {picture for group in groups for picture in group}


def photo_stems(masks: Collection[Path], photos: Collection[Path], root: Path) -> dict[Path, str]:
    """The stem of each mask's photo, by the one way of naming that gives the most photos a mask.

    A mask that it leads to no photo keeps its own name, under which its photo is reported as missing.
    """
    stems = {fold(photo.stem): photo.stem for photo in photos}
    keys = _distinctive_parts(masks) | _distinctive_parts(photos)
    by_key = group_by(photos, keys.__getitem__)
    by_home = group_by(photos, lambda photo: photo.parents[photo.parent.name.lower() in IMAGE_WORDS])

    def only_stem(candidates: Collection[Path]) -> list[str]:
        return list(names) if len(names := {photo.stem for photo in candidates}) == 1 else []

    ways: list[Callable[[Path], Collection[str]]] = [
        lambda mask: [stem_of_mask(mask), mask.stem],  # a_mask.png
        lambda mask: only_stem(by_key.get(keys[mask], [])),  # 1_label.png for 1_raw.jpg
        lambda mask: mask.parts[len(root.parts) : -1][::-1],  # a/masks/x.png or masks/a/x.png
        lambda mask: [stem_of_mask(mask.with_name(OBJECT_NUMBER.sub("", stem_of_mask(mask)) + ".png"))],  # a_1.png
        lambda mask: only_stem(by_home.get(mask.parent.parent, [])),  # 1/masks/x.png for 1/images/a.jpg
    ]
    pairings = [{mask: name for mask in masks for name in way(mask) if fold(name) in stems} for way in ways]
    best = max(pairings, key=lambda pairing: len(set(map(fold, pairing.values()))))
    firsts = {mask: _first_mask(mask) for mask in masks}
    stems_by_mask = {mask: stem_of_mask(first if first in firsts else mask) for mask, first in firsts.items()}
    return stems_by_mask if best is pairings[0] else stems_by_mask | best


def _first_mask(picture: Path) -> Path:
    """`a_mask.png` for `a_mask_1.png`, which has a further object. Any other picture is its own."""
    first = picture.with_name(OBJECT_NUMBER.sub("", picture.stem) + picture.suffix)
    return first if stem_of_mask(first) != first.stem else picture


def _distinctive_parts(pictures: Collection[Path]) -> dict[Path, tuple[str, ...]]:
    """The words and numbers in each stem, without the words that all pictures in its folder have."""
    keys = {}
    for group in group_by(pictures, lambda picture: picture.parent).values():
        parts = {picture: re.findall(r"[^\W\d_]+|\d+", fold(picture.stem)) for picture in group}
        shared = set.intersection(*map(set, parts.values()))
        for picture, own in parts.items():
            keys[picture] = tuple(part for part in own if part.isdecimal() or part not in shared) or tuple(own)
    return keys


def _is_painted(picture: Path) -> bool:
    try:
        read_mask(picture)
    except ValueError:
        return False
    return True


def _masks_by_other_names(pictures: list[Path], root: Path) -> set[Path]:
    """The pictures that are named after a photo, like `a_mask.png` or `gt/a.png` for `a.jpg`."""
    of_objects, of_classes = set(), set()
    for picture in pictures:
        folders = picture.parts[len(root.parts) : -1][-2:]
        telling = () if words_of(picture.parent.name) & IMAGE_WORDS else folders
        if any(map(says_classes, telling)):
            of_classes.add(picture)
        elif any(map(is_mask_folder, telling)) or stem_of_mask(picture) != picture.stem:
            of_objects.add(picture)

    return _if_paired(of_objects or of_classes, pictures, root)


def _beside_photos(pictures: list[Path], root: Path) -> set[Path]:
    """The masks with names like `a_mask.png`, if their photos are among the `pictures` too."""
    return _if_paired({picture for picture in pictures if stem_of_mask(picture) != picture.stem}, pictures, root)


def _if_paired(masks: set[Path], pictures: list[Path], root: Path) -> set[Path]:
    """The `masks`, or none if none of them is named after one of the other `pictures`."""
    photos = [picture for picture in pictures if picture not in masks] if masks else []
    stems = map(fold, photo_stems(masks, photos, root).values())
    return set() if {fold(photo.stem) for photo in photos}.isdisjoint(stems) else masks


def _mask_home(folder: Path, root: Path) -> Path | None:
    """The nearest folder with a name like `masks` at or above `folder`, unless an `images` comes first."""
    names = (root.resolve().name, *folder.parts[len(root.parts) :])
    for name, home in zip(reversed(names), (folder, *folder.parents), strict=False):
        if says_masks(name):
            is_datasets_name = home == root and folder != root and len(words_of(name)) > 1  # like `face_mask`
            return None if is_datasets_name else home
        if words_of(name) & IMAGE_WORDS:
            return None
    return None
