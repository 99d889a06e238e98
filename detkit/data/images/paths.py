"""Finds the images that labels belong to, although their paths were written on another machine."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import unquote

from detkit.data.images.geo import block_window
from detkit.data.images.naming import (
    IMAGE_SUFFIXES,
    IMAGE_WORDS,
    LABEL_WORDS,
    fold,
    is_mask_folder,
    plain_split_of,
    says_classes,
    split_of,
    telling_words,
    words_of,
)
from detkit.sharing import expanded_path

# The folders that CVAT and BDD100K put between the images' folder and a split's.
SUBSETS = ("default", "100k", "10k", "track")
LABEL_ROOTS = ("annotations", "labels")
MAX_PARTS = 32  # of a written path that are matched, counted from its end


def roots_for(annotation_file: Path, chosen: Path | None) -> list[Path]:
    """The folders that may hold the images of a file with a whole split's labels, best first.

    Another split's folder is never among them: it may hold other images of the same names.
    `chosen` is the folder that the user gave, if any, and then the search stays inside it.
    """
    folder = annotation_file.absolute().parent
    label_root = next((above for above in (folder, folder.parent) if above.name.lower() in LABEL_ROOTS), None)
    homes = [chosen] if chosen else [folder, *([label_root.parent] if label_root else [])]
    general = _with_image_folders(homes)
    general += _subfolders(general, lambda name: name in SUBSETS)

    # In `annotations/day/x.json` or `day.json`, the name `day` says which images are meant.
    names = [annotation_file.name, folder.name] if label_root == folder.parent else [annotation_file.name]
    split = next(filter(None, map(split_of, names)), None)
    if not split:
        wanted = [words for words in map(telling_words, names) if words]
        namesakes = _subfolders(general, lambda name: telling_words(name) in wanted)
        namesakes.sort(key=lambda root: root.name not in (folder.name, annotation_file.stem))
        return general + _with_image_folders(namesakes) + _of_enclosing_split(general, homes[-1])

    of_split = _subfolders(general, lambda name: split_of(name) == split)
    # With train2014 and train2017 side by side, the one in the file's name comes first.
    of_split.sort(key=lambda root: root.name not in annotation_file.name)
    return _with_image_folders(of_split) + general


def roots_beside(labels: Path, chosen: Path | None, are_masks: bool = False) -> list[Path]:
    """The folders that may hold the images of a folder of label files, best first.

    For example, `labels/train` has them in `images/train`. `chosen` is as in `roots_for`.
    """
    labels = labels.absolute()
    label_root = _label_root(labels, are_masks)
    roots = _mirrored_folders(labels, label_root, chosen) if label_root else []

    if chosen:
        roots.append(chosen)
    elif not are_masks:  # a mask would find itself
        roots = _with_image_folders([labels]) + roots
    return [root for root in dict.fromkeys(roots) if root.is_dir()]


class ImageFinder:
    """Finds image files by the names that labels give them. It lists each folder only once."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def find(self, name: str, roots: Sequence[Path]) -> Path | None:
        """The file under one of `roots` that matches the longest end of `name`, whatever its case.

        The name `a.*` stands for an image `a` with any suffix.
        """
        for spelling in dict.fromkeys([expanded_path(name), unquote(name)]):
            written_parts = spelling.replace("\\", "/").split("/")
            parts = [part for part in written_parts if part not in ("", ".")]
            found = None
            if spelling.startswith("/"):
                found = self._follow(Path("/"), parts)
            elif written_parts[0][1:] == ":":  # a drive of Windows
                found = self._follow(Path(f"{parts[0]}/"), parts[1:])
            if found:
                return found

            for first in range(max(0, len(parts) - MAX_PARTS), len(parts)):
                for root in roots:
                    found = self._follow(root, parts[first:])
                    if found:
                        return found
        return None

    def find_in(self, name: str, folders: Sequence[Path]) -> Path | None:
        """The file called `name`, whatever its case, in the first of `folders` that has one."""
        found = (self._follow(folder, [name]) for folder in folders)
        return next(filter(None, found), None)

    def _follow(self, path: Path, parts: Sequence[str]) -> Path | None:
        """The file at `parts` below `path`. Each must match exactly, or else only one name."""
        for part in parts:
            if block_window(path / part):
                return path / part
            matches = [part] if part == ".." else self._listing(path).get(fold(part), [])
            if part.endswith(".*"):
                same_case = [name for name in matches if name.rpartition(".")[0] == part[:-2]]
                matches = same_case or matches

            if part in matches:
                path = path / part
            elif len(matches) == 1:
                path = path / matches[0]
            else:
                return None
        # Unlike Path.is_file, this does not raise for a name that is too long.
        return path if os.path.isfile(path) else None  # noqa: PTH113

    def _listing(self, folder: Path) -> dict[str, list[str]]:
        """The names in a folder, by their `fold`. An image `a.jpg` is also under `a.*`."""
        if folder not in self._listings:
            listing: dict[str, list[str]] = {}
            for name in _names_in(folder):
                listing.setdefault(fold(name), []).append(name)
                stem, dot, suffix = name.rpartition(".")
                if (dot + suffix).lower() in IMAGE_SUFFIXES:
                    listing.setdefault(fold(f"{stem}.*"), []).append(name)
            self._listings[folder] = listing
        return self._listings[folder]


def _of_enclosing_split(folders: list[Path], home: Path) -> list[Path]:
    """The last resort for labels in a split's own folder: `train/images/train` in the home `train`."""
    split = plain_split_of(home.name)
    return _with_image_folders(_subfolders(folders, lambda name: split is not None and split_of(name) == split))


def _label_root(labels: Path, are_masks: bool) -> Path | None:
    """The nearest folder, from `labels` upwards, with a name like `labels` or `masks`."""
    for folder in [labels, *labels.parents[:3]]:
        holds_masks = is_mask_folder(folder.name) or says_classes(folder.name)
        if words_of(folder.name) & LABEL_WORDS or (are_masks and holds_masks):
            return folder
    return None


def _mirrored_folders(labels: Path, label_root: Path, chosen: Path | None) -> list[Path]:
    """The path of `labels`, with an images' folder in place of `label_root`, and without it."""
    if chosen:
        homes = [chosen]
    else:
        siblings = _subfolders([label_root.parent], _mentions_images)
        allowed_splits = (None, split_of(label_root.name))
        homes = [home for home in siblings if split_of(home.name) in allowed_splits]
        homes = [home for home in homes if home != label_root]
        # Of `day_images` and `night_images`, only one is for `day_labels`.
        label_words = telling_words(label_root.name)
        namesakes = [home for home in homes if label_words and telling_words(home.name) == label_words]
        homes = sorted(namesakes or homes, key=lambda home: _digits(home.name) != _digits(label_root.name))

    inner = labels.relative_to(label_root).parts
    only_splits = [name for name in inner if split_of(name)]  # without a class's folder
    folders = []
    for home in [*homes, label_root.parent]:
        folders += [home.joinpath(*inner), home.joinpath(*only_splits)]
    return folders


def _digits(name: str) -> str:
    return "".join(filter(str.isdecimal, name))


def _mentions_images(name: str) -> bool:
    return bool(words_of(name) & IMAGE_WORDS) or "images" in name


def _with_image_folders(homes: list[Path]) -> list[Path]:
    """Each of `homes`, followed by its subfolders with a name like `images`."""
    folders = []
    for home in homes:
        folders.append(home)
        folders += _subfolders([home], lambda name: name in IMAGE_WORDS)
    return folders


def _subfolders(parents: list[Path], is_wanted: Callable[[str], bool]) -> list[Path]:
    """The folders in each of `parents` whose names, in lower case, are wanted."""
    folders = []
    for parent in parents:
        wanted = []
        for name in _names_in(parent):
            looks_like_file = "." in name and name.rpartition(".")[2].isalpha()
            if not looks_like_file and is_wanted(name.lower()):
                wanted.append(parent / name)
        folders += sorted(path for path in wanted if path.is_dir())
    return folders


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208, since a Path for each of 100,000 names is slow
    except OSError:
        return []
