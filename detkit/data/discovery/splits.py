"""Decides which split a label file is in: by a list such as ImageSets/Main/train.txt, or else by its name."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path, PurePosixPath

from detkit.data.discovery.inventory import SECOND_NAMES_OF_VAL, Inventory
from detkit.data.discovery.walk import real_paths
from detkit.data.formats.common import values
from detkit.data.grouping import group_by
from detkit.data.images.naming import (
    IMAGE_WORDS,
    LABEL_WORDS,
    SPLIT_WORDS,
    fold,
    is_image,
    is_mask_folder,
    plain_split_of,
    shared_start,
    split_of,
    telling_words,
)
from detkit.errors import DataError

Names = tuple[str, ...]  # the parts of a path
Notes = list[tuple[str, str]]  # each is a finding's code and example
FolderSplits = Mapping[Path, str | None]  # for each label file, the split that its folder is named after

# A label's path and its image's path differ in these folders, so they are left out when the two are compared.
NEUTRAL_FOLDERS = IMAGE_WORDS | LABEL_WORDS | {".", "..", "/"}


def splits_by_name(places: Collection[Names], are_files: bool = False) -> dict[Names, str | None]:
    """The split that each of `places` is named after, or None.

    A plain name, such as `val2017` or `train_images`, always counts. A name with other words counts
    only if the other places confirm it: `fruit_test` beside `fruit_train`, but not `test_tube`
    beside `beaker`. `are_files` says that each place is a label file, so none is a class's folder.
    """
    shared = len(shared_start(places)) if len(places) > 1 else 0
    plain = {place: _innermost(place[shared:], plain_split_of) for place in places}
    loose = {place: plain[place] or _innermost(place[shared:], split_of) for place in places}

    named = set(loose.values()) - {None}
    if len(named) > 1 or (are_files and len(places) > 1):
        splits = loose
    elif len(places) <= 2:  # as in `fruit` and `fruit_test`; more folders are probably classes
        splits = {place: plain[place] or _innermost(place[shared:], _split_in_last_word) for place in places}
    else:
        splits = plain

    if not any(splits.values()):  # the folders that they share may still name one
        return {place: _innermost(place[:shared], plain_split_of) for place in places}
    if "train" in splits.values() and "val" not in splits.values():
        return {place: split or _innermost(place, _val_by_second_name) for place, split in splits.items()}
    return splits


def _innermost(names: Names, split_named_by: Callable[[str], str | None]) -> str | None:
    return next(filter(None, map(split_named_by, reversed(names))), None)


def _split_in_last_word(name: str) -> str | None:
    words = telling_words(name)
    return split_of(words[-1]) if words else None


def _val_by_second_name(name: str) -> str | None:
    words = telling_words(name)
    return "val" if len(words) == 1 and words[0] in SECOND_NAMES_OF_VAL else None


def assign_splits(
    folders: Mapping[Path, Path], inventory: Inventory, notes: Notes, only_list: Path | None = None
) -> dict[str, list[Path]]:
    """Group label files by the split whose list names them, or else that their folder is named after.

    `folders` gives the folder of each label file. Files with no split are "train" if no others are,
    and are otherwise left out. With `only_list`, those that it names are "train", and there are no others.
    """
    labels = list(folders)
    folder_splits = _splits_of_folders(folders, inventory)
    if only_list:
        members = _listed_labels([("train", only_list)], folder_splits, inventory, notes)
        return {split: [label for label in labels if label in listed] for split, listed in members.items()}

    lists = _choose_lists(inventory)
    folders_differ = len(set(folder_splits.values())) > 1
    if folders_differ:  # a list such as autosplit_train.txt is then some tool's leftover
        lists = [(split, file) for split, file in lists if plain_split_of(file.name)]
    members = _listed_labels(lists, folder_splits, inventory, notes)

    listed_splits = set(members)
    for label, split in folder_splits.items():
        if split and split not in listed_splits and (folders_differ or not listed_splits):
            members.setdefault(split, set()).add(label)
            for other in listed_splits:  # a train.txt of all images must not pull val/ into training
                members[other].discard(label)

    real = real_paths(labels)
    if not members.get("train"):
        taken = {real[label] for group in members.values() for label in group}
        members["train"] = {label for label in labels if real[label] not in taken}

    by_split = {split: [label for label in labels if label in members.get(split, ())] for split in SPLIT_WORDS}
    return {split: _each_once(group, real, inventory) for split, group in by_split.items() if group}


def _each_once(labels: list[Path], real: dict[Path, Path], inventory: Inventory) -> list[Path]:
    """Where two paths lead to one file, keep the one through a link: someone made it to fit the layout."""
    if len({real[label] for label in labels}) == len(labels):
        return labels

    real_root = inventory.root.resolve()
    kept: dict[Path, Path] = {}
    for label in labels:
        is_link = real[label] != real_root.joinpath(*inventory.parts(label))
        if is_link or real[label] not in kept:
            kept[real[label]] = label
    return [label for label in labels if kept[real[label]] == label]


def _splits_of_folders(folders: Mapping[Path, Path], inventory: Inventory) -> FolderSplits:
    """The split that each label's folder is named after, or else its image's folder."""
    names = {folder: inventory.parts(folder) for folder in set(folders.values())}

    # In VOC and LabelMe, each class may have a folder. `train` beside `car` and `bus` is then a vehicle.
    samples = {label.parent: label for label in folders}
    if len(samples) > 1 and all(_has_class(label, folder.name) for folder, label in samples.items()):
        names = {folder: parts[:-1] for folder, parts in names.items()}

    splits = splits_by_name(set(names.values()))
    by_label = {label: splits[names[folder]] for label, folder in folders.items()}
    return by_label if any(splits.values()) else by_label | _splits_of_images(folders, inventory)


def _has_class(label: Path, name: str) -> bool:
    pattern = rf'(?i)(<name>|"label":\s*"){re.escape(name)}["<]'
    try:
        return bool(re.search(pattern.encode(errors="replace"), label.read_bytes()))
    except OSError:  # its reader reports that
        return False


def _splits_of_images(labels: Collection[Path], inventory: Inventory) -> dict[Path, str | None]:
    """For one folder of labels beside `images/train` and `images/val`, the split of each label's image."""
    names = {folder: inventory.parts(folder) for folder in {image.parent for image in inventory.images}}
    splits = splits_by_name(set(names.values()))
    if not any(splits.values()):
        return {}

    by_stem: dict[str, set[str | None]] = {}
    for image in inventory.images:
        by_stem.setdefault(fold(image.stem), set()).add(splits[names[image.parent]])

    found = {label: by_stem[fold(label.stem)] for label in labels if fold(label.stem) in by_stem}
    is_clear = all(len(options) == 1 and None not in options for options in found.values())
    if not is_clear or len(set().union(*found.values())) < 2:
        return {}
    # A label whose image is lost stays in, so that the missing image is reported.
    return {label: next(iter(found.get(label, {"train"}))) for label in labels}


def home_of(split_list: Path) -> Path:
    """The folder whose images a list names."""
    for folder in split_list.parents[:2]:
        if folder.name.lower() == "imagesets":
            return folder.parent
    return split_list.parent


def read_list(path: Path) -> list[str]:
    """The lines of a list that are not empty."""
    try:
        lines = [line.strip() for line in values.read_lines(path)]
    except ValueError as error:
        raise DataError(f"a split's list cannot be read: {error}", path, "correct that file") from None
    return [line for line in lines if line]


def _choose_lists(inventory: Inventory) -> list[tuple[str, Path]]:
    """Each split with its list, in each part of the dataset that has lists, such as VOC2007 and VOC2012."""
    chosen = []
    for files in group_by(inventory.split_lists, home_of).values():
        # Beside VOC's train.txt, there is a list for each class, such as cat_train.txt.
        if any(plain_split_of(file.name) for file in files):
            files = [file for file in files if plain_split_of(file.name) or not split_of(file.name)]

        splits = splits_by_name({(file.name,) for file in files}, are_files=True)
        for split in SPLIT_WORDS:
            by_rank = group_by((file for file in files if splits[file.name,] == split), _rank)
            best = by_rank[min(by_rank)] if by_rank else []
            if len(best) == 1:  # several are the folds of a cross-validation
                chosen.append((split, best[0]))
    return chosen


def _rank(split_list: Path) -> tuple[bool, bool, bool]:
    """Lower is better. VOC's lists for detection are in Main, and its trainval.txt overlaps val.txt."""
    stem = split_list.stem.lower()
    return split_list.parent.name != "Main", "train" in stem and "val" in stem, not stem.isalpha()


def _listed_labels(
    lists: list[tuple[str, Path]], folder_splits: FolderSplits, inventory: Inventory, notes: Notes
) -> dict[str, set[Path]]:
    """The label files that each split's lists name. A list that names none of them is ignored."""
    if not lists:
        return {}

    # Where several parts of a dataset have lists, each list means the labels in its own part, if there are any.
    homes = {home_of(file) for _, file in lists}
    at_home: dict[Path, list[Path]] = {}
    if len(homes) > 1:
        for label in folder_splits:
            for home in homes.intersection(label.parents):
                at_home.setdefault(home, []).append(label)
    whole = _LabelIndex(folder_splits, inventory)
    indices = {home: _LabelIndex(labels, inventory) for home, labels in at_home.items()}

    members: dict[str, set[Path]] = {}
    for split, file in lists:
        index = indices.get(home_of(file), whole)
        found = {line: index.find(line) for line in read_list(file)}
        if not any(found.values()):
            continue
        for line, matches in found.items():
            # The stem 0001 may be in both train/ and val/.
            in_own_folder = [label for label in matches if folder_splits[label] == split]
            members.setdefault(split, set()).update(in_own_folder or matches)
            if not matches:
                notes.append(("listed_but_missing", f"{file}: {line}"))
    return members


class _LabelIndex:
    """Finds the label files that a line of a list names.

    Lists are often written on another machine, so only the end of a path can be trusted. Labels and
    lines are therefore compared by a key: their stem, and their folders apart from the neutral ones.
    """

    def __init__(self, labels: Collection[Path], inventory: Inventory) -> None:
        self._keys = {label: _key_of_label(label, inventory) for label in labels}
        self._folders = {name for key in self._keys.values() for name in key[:-1]}
        self._by_ending: dict[Names, list[Path]] = {}
        for label, key in self._keys.items():
            for first in range(len(key)):
                self._by_ending.setdefault(key[first:], []).append(label)

    def find(self, line: str) -> list[Path]:
        """The labels that match the longest end of the line's path. A bare stem may match several."""
        # Some lists have a second column, such as the label file or a number.
        first_column = line.replace(",", " ").split()[:1]
        matches = (self._match(_key_of_line(text)) for text in (line, *first_column))
        return next(filter(None, matches), [])

    def _match(self, key: Names) -> list[Path]:
        if key in self._by_ending:
            return self._by_ending[key]

        for first in range(1, len(key)):
            ending = key[first:]
            found = self._by_ending.get(ending, [])
            wholly_matched = [label for label in found if self._keys[label] == ending]
            if wholly_matched:
                return wholly_matched
            if found:
                # The folders differ from here up. That is fine for another machine's path, but not
                # for another of this dataset's folders, where a different image has the same name.
                is_another_folder = key[first - 1] in self._folders or len(found) > 1
                return [] if is_another_folder else found
        return []


def _key_of_label(label: Path, inventory: Inventory) -> Names:
    folders = inventory.parts(label)[:-1]
    if inventory.labels.get(label) == "masks":  # its other folders name a class
        return _key([name for name in folders if split_of(name)], inventory.photo_stems[label])
    return _key(folders, label.stem)


def _key_of_line(line: str) -> Names:
    """A line is a path or a bare stem, which may itself have a dot."""
    path = PurePosixPath(line.strip("\"'").replace("\\", "/"))
    has_suffix = is_image(path) or path.suffix.lower() in (".xml", ".txt", ".json")
    return _key(path.parts[:-1], path.stem if has_suffix else path.name)


def _key(folders: Sequence[str], stem: str) -> Names:
    kept = [name for name in folders if name.lower() not in NEUTRAL_FOLDERS and not is_mask_folder(name)]
    return tuple(fold(name) for name in (*kept, stem))
