"""Lists the files under a folder, through symbolic links."""

import os
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from detkit.data.limits import MAX_FOLDER_DEPTH

# A folder with all the files of one of these is a training run of detkit, Ultralytics or YOLOv5.
# Its predictions would look like labels.
RUN_MARKS = ({"metrics.jsonl"}, {"held_out.json"}, {"args.yaml", "results.csv"}, {"opt.yaml", "hyp.yaml"})
ULTRALYTICS_TASKS = {"detect", "segment", "pose", "obb"}  # the folders in its runs/
HIDDEN = (".", "__MACOSX")
# Links can multiply the paths to one folder without end. A few are normal, such as a link for each split.
MAX_VISITS = 8


@dataclass
class Tree:
    """The files under a folder in the order of their names, and the places that were not listed."""

    files: list[Path] = field(default_factory=list)
    unread: dict[Path, str] = field(default_factory=dict)  # with the reason


def walk(
    root: Path, skipped: Collection[Path] = (), max_depth: int = MAX_FOLDER_DEPTH, skips_runs: bool = True
) -> Tree:
    """List the files under `root`, except hidden ones, run folders and the resolved paths in `skipped`."""
    tree = Tree()
    visits: Counter[Path] = Counter()
    skipped_names = {path.name for path in skipped}  # to resolve only those paths

    def visit(folder: Path, above: tuple[Path, ...]) -> None:
        real = folder.resolve()
        leads_back = any(ancestor.is_relative_to(real) for ancestor in above)
        if leads_back or (above and real in skipped):
            return

        visits[real] += 1
        if visits[real] > MAX_VISITS:
            tree.unread[folder] = f"more than {MAX_VISITS} links lead to it"
            return
        if len(above) > max_depth:
            tree.unread[folder] = f"it is more than {max_depth} folders down"
            return
        try:
            with os.scandir(folder) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except OSError as error:
            tree.unread[folder] = str(error.strerror)
            return
        if skips_runs and above and _holds_runs(folder, {entry.name for entry in entries}):
            return

        for entry in entries:
            if entry.name.startswith(HIDDEN):
                continue
            path = folder / entry.name
            if entry.is_symlink() and not os.path.exists(path):  # noqa: PTH110, which never raises
                tree.unread[path] = f"it is a link to {path.readlink()}, which does not exist"
            elif entry.is_dir():
                visit(path, (*above, real))
            elif entry.name not in skipped_names or path.resolve() not in skipped:
                tree.files.append(path)

    visit(root, ())
    return tree


def real_paths(files: Iterable[Path]) -> dict[Path, Path]:
    """Each file's path with its folder resolved, so that two ways to one file are equal.

    A link to a single file stays itself: some caches link all equal files to one copy.
    """
    real_folders: dict[Path, Path] = {}
    paths = {}
    for file in files:
        folder = file.parent
        if folder not in real_folders:
            real_folders[folder] = folder.resolve()
        real_folder = real_folders[folder]
        paths[file] = file if real_folder == folder else real_folder / file.name
    return paths


def _holds_runs(folder: Path, names: set[str]) -> bool:
    is_ultralytics = folder.name == "runs" and not names.isdisjoint(ULTRALYTICS_TASKS)
    return is_ultralytics or any(marks <= names for marks in RUN_MARKS)
