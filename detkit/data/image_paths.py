"""Finds the images that an annotation file lists, although their paths were written on another machine."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from detkit.data.layout import split_of

IMAGE_FOLDERS = ("images", "image", "jpegimages", "imgs", "img", "data")


def image_roots(annotation_file: Path, chosen: Path | None) -> list[Path]:
    """The folders to look in, best first. Never another split's: it may hold other images of the same names."""
    folder = annotation_file.absolute().parent
    split = split_of(annotation_file.name) or split_of(folder.name)
    homes = [chosen] if chosen else [folder]
    if not chosen and folder.name.lower() in ("annotations", "labels"):
        homes.append(folder.parent)
        split = split or split_of(folder.parent.name)
    general = [root for home in homes for root in (home, *_folders(home, IMAGE_FOLDERS))]
    own = [inner for root in general for inner in _folders(root) if split_of(inner.name) == split and split]
    # With train2014 and train2017 side by side, the one in the file's name comes first.
    own.sort(key=lambda inner: inner.name not in annotation_file.name)
    default = [inner for root in general for inner in _folders(root, ("default",))]  # CVAT's unnamed split
    return [*(root for inner in own for root in (inner, *_folders(inner, IMAGE_FOLDERS))), *general, *default]


class ImageFinder:
    def __init__(self, roots: Sequence[Path]) -> None:
        self.roots = roots
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def find(self, file_name: str) -> Path | None:
        """The file under a root that matches the longest end of `file_name`, whatever its case."""
        for spelling in dict.fromkeys([file_name, unquote(file_name)]):
            parts = [part for part in spelling.replace("\\", "/").split("/") if part not in ("", ".")]
            if spelling.startswith("/") and (found := self._walk(Path("/"), parts)):
                return found
            for first in range(len(parts)):
                for root in self.roots:
                    if found := self._walk(root, parts[first:]):
                        return found
        return None

    def _walk(self, path: Path, parts: Sequence[str]) -> Path | None:
        for part in parts:
            names = [part] if part == ".." else self._listing(path).get(_fold(part), [])
            if part not in names and len(names) != 1:
                return None
            path = path / (part if part in names else names[0])
        return path if path.is_file() else None

    def _listing(self, folder: Path) -> dict[str, list[str]]:
        if folder not in self._listings:
            self._listings[folder] = {}
            for entry in _entries(folder):
                self._listings[folder].setdefault(_fold(entry.name), []).append(entry.name)
        return self._listings[folder]


def _fold(name: str) -> str:
    # macOS spells accents apart from their letters, and Windows and macOS disregard case.
    return unicodedata.normalize("NFC", name).casefold()


def _folders(parent: Path, names: Sequence[str] | None = None) -> list[Path]:
    wanted = (entry for entry in _entries(parent) if names is None or entry.name.lower() in names)
    return sorted(entry for entry in wanted if not entry.suffix[1:].isalpha() and entry.is_dir())


def _entries(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:
        return []
