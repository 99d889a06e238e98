"""Expands the files, folders and globs of a command line into image and video files."""

import glob
import logging
import os
from collections.abc import Sequence
from pathlib import Path

from detkit.data.discovery.walk import walk
from detkit.data.images.naming import is_image
from detkit.errors import DataError, abridge, printable
from detkit.files import shared_folder
from detkit.inference.video import is_video

log = logging.getLogger(__name__)

MAX_DEPTH = 100  # of the folders below one that is given
# What `detkit predict` writes into its output folder.
OVERLAYS = "overlays"
PREDICTIONS = "predictions.json"


def find_inputs(inputs: Sequence[str | Path]) -> dict[str, Path]:
    """The images and videos that `inputs` name, each once. An input without any is a DataError.

    A folder or a glob gives its videos only if it has no images, which are often those videos' frames.
    The values are absolute paths. The keys are relative to the folder that all inputs share.
    """
    files: list[Path] = []
    folders: list[Path] = []
    for given in inputs:
        path = Path(given).expanduser()
        found: list[Path] = []
        for match in _matches(path):
            if match.is_dir():
                folders.append(match)
                found += _files_under(match)
            else:
                folders.append(match.parent)
                found.append(match)

        if not found:
            fix = "give images, videos, folders, or globs such as 'photos/**/*.jpg'"
            if path.is_dir():
                raise DataError("there are no images in this folder, and no videos", given, fix)
            raise DataError("this is not a file, and as a glob it matches no image or video", given, fix)
        files += _images_or_videos(found, given)

    root = shared_folder(folders)
    return {file.relative_to(root).as_posix(): file for file in files}


def _images_or_videos(files: list[Path], given: str | Path) -> list[Path]:
    videos = [file.name for file in files if is_video(file)]
    if len(videos) in (0, len(files)):
        return files
    log.warning("%s has images, so its videos are left out unless you name them: %s", given, abridge(videos))
    return [file for file in files if not is_video(file)]


def _is_input(path: Path) -> bool:
    return is_image(path) or is_video(path)


def _matches(path: Path) -> list[Path]:
    """The path itself if it exists, whatever its suffix; or else what it matches as a glob."""
    if os.path.lexists(path):
        return [_absolute(path)]

    names = sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
    matches = [_absolute(Path(name)) for name in names]
    return [match for match in matches if match.is_dir() or _is_input(match)]


def _files_under(top: Path) -> list[Path]:
    """The images and videos in a tree, without hidden ones and without an earlier prediction's overlays.

    A folder's own files come before those of its subfolders.
    """
    tree = walk(top, max_depth=MAX_DEPTH, skips_runs=False)
    for place, reason in tree.unread.items():
        log.warning("%s is not read: %s", printable(str(place)), reason)

    overlays = {file.parent / OVERLAYS for file in tree.files if file.name == PREDICTIONS}
    files = [file for file in tree.files if _is_input(file) and overlays.isdisjoint(file.parents)]
    broken_links = [place for place in tree.unread if _is_input(place)]  # they are reported as unreadable
    return sorted(files + broken_links, key=lambda file: (file.parent.parts, file.name))


def _absolute(path: Path) -> Path:
    """Unlike `Path.resolve`, this does not follow links."""
    return Path(os.path.normpath(path.absolute()))
