"""Keeps the user's folders and name out of the files that people share, along with the secrets of URLs.

Weights, ONNX files, reports and trackers get only a path's last name: see `shareable` and `shareable_text`.
A run's config.yaml and its resume states must find the data again, so their paths are whole, but `portable`.
"""

import getpass
import os
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

from detkit.errors import HIDDEN, without_secrets

USER = "${USER}"
# The settings that hold paths or URLs. So may the options of a custom part.
LOCATION_KEYS = re.compile(
    r"data\.(train|val|images|names|unlabelled)|train\.teacher"
    r"|model\.(weights|weights_classes|backbone\.(cnn_)?weights)|.*\.options"
)
# How a path starts if it leads out of the working folder, on any system.
ROOT = r"(?:(?:~\w*|(?:\./)?\.\.|[A-Za-z]:|file:)[/\\]|/|\\\\)"
PATH_START = re.compile(rf"""(?<![^\s(\['"=])(?={ROOT})""")  # in a sentence
# The folders of a file on another machine. With only one it may be a class, as in Open Images: /m/01yrx.
FOREIGN_FOLDERS = re.compile(rf"{ROOT}/*(?:[^/\\:\n]+[/\\]+){{2,}}?(?=[^/\\:\n]*\.[A-Za-z]\w+(?![\w./\\]))")
ANYBODYS_HOME = re.compile(r"^([A-Za-z]:)?[/\\](home|Users)[/\\][^/\\]+(?=[/\\])")


def shareable(settings: Any) -> Any:
    """A tree of settings in which /home/me/cats is `***/cats`, and a URL has `***` for its login and its query."""
    return _with_locations(settings, _hidden)


def is_hidden(value: object) -> bool:
    """Whether a part of this stored setting was left out."""
    return HIDDEN in str(value)


def recalled(shared: Any, own: Any) -> Any:
    """Undo `shareable`, wherever the settings in `own` have the value that was hidden."""

    def fill(stored: Any, whole: Any, hidden: Any) -> Any:
        if isinstance(stored, dict) and isinstance(whole, dict):
            return {name: fill(value, whole.get(name), hidden.get(name)) for name, value in stored.items()}
        return whole if stored == hidden else stored

    return fill(shared, own, shareable(own))


def portable(settings: Any) -> Any:
    """A tree of settings with `portable_path`s. A URL has `***` for its login and its query."""
    return _with_locations(settings, lambda text: without_secrets(text) if "://" in text else portable_path(text))


def expanded(settings: Any) -> Any:
    """Undo `portable`, as far as the paths go."""
    return _with_locations(settings, expanded_path)


def portable_path(path: str) -> str:
    """The path with `~` for the home folder, and `${USER}` for a folder that has the user's name."""
    if not re.match(ROOT, path):
        return path
    home = Path(expanded_path("~"))
    if home.is_absolute() and home.name:  # a container's user may have no home, or `/`
        for spelling in (home, home.resolve()):
            if Path(path).is_relative_to(spelling):
                return Path("~", Path(path).relative_to(spelling)).as_posix()
    return re.sub(rf"(?<=[/\\]){re.escape(_login())}(?![^/\\])", USER, path)


def path_from(folder: Path, image: Path) -> str:
    """An image's path from the home folder, or else from `folder`, so that it does not name the user."""
    path = portable_path(str(image.absolute()))
    if Path(path).drive == folder.absolute().drive and not path.startswith("~"):
        return portable_path(os.path.relpath(image.parent.resolve() / image.name, folder.resolve()))
    return path


def expanded_path(path: str) -> str:
    """Undo `portable_path`, for the present user."""
    if USER in path:
        path = path.replace(USER, _login())
    return os.path.expanduser(path) if path.partition("/")[0] == "~" else path  # noqa: PTH111, which never raises


def shareable_text(text: str, datasets: Iterable[str] = ()) -> str:
    """A message without the folders of its paths. A file in one of the `datasets` is named from that dataset on."""
    kept = {Path(expanded_path(dataset)).resolve() for dataset in datasets}
    start, *from_paths_on = PATH_START.split(without_secrets(text))
    return start + "".join(_without_folders(part, kept) for part in from_paths_on)


def shareable_names(file_names: Sequence[str]) -> list[str]:
    """The images' names that labels give. Those that are whole paths lose the folder that they share."""
    whole = {name: ANYBODYS_HOME.sub("~", portable_path(name)) for name in file_names if re.match(ROOT, name)}
    parts = {name: PureWindowsPath(path).parts for name, path in whole.items()}  # it takes both kinds of slashes
    shared = len(os.path.commonprefix([one[:-1] for one in parts.values()]))  # noqa: RUF071, as these are tuples
    return ["/".join(parts[name][max(shared, 1) :]) if name in parts else without_secrets(name) for name in file_names]


def _with_locations(value: Any, change: Callable[[str], str], key: str = "") -> Any:
    """A copy of a tree of settings, in which each text under one of the LOCATION_KEYS is changed."""
    is_location = LOCATION_KEYS.fullmatch(key)
    if isinstance(value, dict):
        inner_keys = {name: key if is_location else f"{key}.{name}".lstrip(".") for name in value}
        return {name: _with_locations(inner, change, inner_keys[name]) for name, inner in value.items()}
    if isinstance(value, list):
        return [_with_locations(inner, change, key) for inner in value]
    return change(value) if is_location and isinstance(value, str) else value


def _hidden(location: str) -> str:
    location = without_secrets(location)
    name = PureWindowsPath(location).name
    if not name or not re.match(rf"(\w+://)?{ROOT}", location):
        return location
    return HIDDEN if name == _login() else f"{HIDDEN}/{name}"


def _without_folders(text: str, kept: set[Path]) -> str:
    """Cut the folders off the path with which `text` starts, down to the first one that is `kept`.

    A folder's name may hold spaces and punctuation, so only the disk can say where the path ends.
    """
    foreign = FOREIGN_FOLDERS.match(text)
    end = 0
    for slash in re.finditer(r"[/\\]", text):
        folder = expanded_path(text[: slash.end()])
        if not os.path.isdir(folder):  # noqa: PTH112, which never raises
            end = max(end, foreign.end() if foreign else 0)
            break
        if Path(folder).resolve() in kept:
            break
        end = slash.end()

    if end <= 1:  # a slash alone is no folder
        return text
    return re.sub(rf"^{re.escape(_login())}(?![^/\\\s:,;)])", HIDDEN, text[end:])


def _login() -> str:
    with suppress(KeyError, OSError, ImportError):  # a container's user may have no name; Windows then lacks `pwd`
        return getpass.getuser()
    return USER
