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
    r"data\.(train|val|images|names|unlabelled)|model\.(weights|weights_classes|backbone\.weights)|.*\.options"
)
# How a path starts if it leads out of the working folder, on any system.
ROOT = r"(?:(?:~\w*|(?:\./)?\.\.|[A-Za-z]:|file:)[/\\]|/|\\\\)"
# In a sentence, a path starts a word. A folder's name may hold spaces, but not the end of a clause or of a file's name.
WORD_START = r"""(?<![^\s(\['"=])"""
FOLDER = r"(?:(?![:,;]\s|\.\w+\s|\s/)[^/\\\n])*[/\\]"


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
    for home in _homes():
        if Path(path).is_relative_to(home):
            return Path("~", Path(path).relative_to(home)).as_posix()
    return re.sub(_as_a_folder(_login()), USER, path)


def expanded_path(path: str) -> str:
    """Undo `portable_path`, for the present user."""
    if USER in path:
        path = path.replace(USER, _login())
    return os.path.expanduser(path) if path.partition("/")[0] == "~" else path  # noqa: PTH111, which never raises


def shareable_text(text: str, datasets: Iterable[str] = ()) -> str:
    """A message without the folders of its paths. A file in one of the `datasets` is named from that dataset on."""
    for dataset in datasets:
        path = Path(expanded_path(dataset))
        for spelling in (path.resolve(), path.absolute(), path):
            if spelling.name:
                start = WORD_START + re.escape(str(spelling)) + r"(?![^/\\\s:,;)])"
                text = re.sub(start, path.resolve().name.replace("\\", r"\\"), text)
    return re.sub(rf"{WORD_START}{ROOT}(?=\S)(?:{FOLDER})*", "", _without_user(without_secrets(text)))


def shareable_names(file_names: Sequence[str]) -> list[str]:
    """The images' names that labels give. Those that are whole paths lose the folder that they share."""
    parts = {name: PureWindowsPath(name).parts for name in file_names if re.match(ROOT, name)}
    shared = len(os.path.commonprefix([whole[:-1] for whole in parts.values()]))  # noqa: RUF071, as these are tuples
    short = {name: _without_user("/" + "/".join(whole[max(shared, 1) :]))[1:] for name, whole in parts.items()}
    return [
        without_secrets(name) if "://" in name and name not in short else short.get(name, name) for name in file_names
    ]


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
    if re.match(r"\w\w+://[^/]", location):
        return location
    anonymous = _without_user(location)
    name = PureWindowsPath(anonymous).name  # it takes both kinds of slashes
    is_private = anonymous != location or re.match(rf"(\w+://)?{ROOT}", location)
    return f"{HIDDEN}/{name}" if is_private and name else location


def _without_user(text: str) -> str:
    """Hide the user's name where it is a folder's, and anybody's under /home or /Users."""
    for name in {_login(), *(home.name for home in _homes())}:
        text = re.sub(_as_a_folder(name), HIDDEN, text)
    return re.sub(r"([/\\](?:home|Users)[/\\])[^/\\\s:,;]+", rf"\1{HIDDEN}", text)


def _as_a_folder(name: str) -> str:
    """The pattern for `name` as a whole part of a path. As a mere word it may be a class, such as `root`."""
    name = re.escape(name)
    return rf"(?<=[/\\]){name}(?![^/\\\s:,;])|{WORD_START}{name}(?=[/\\])"


def _homes() -> list[Path]:
    """The home folder, and where it leads if it is a link. A container's user may have none, or `/`."""
    home = Path(expanded_path("~"))
    return [home, home.resolve()] if home.is_absolute() and home.name else []


def _login() -> str:
    with suppress(KeyError, OSError):  # a container's user may have no name
        return getpass.getuser()
    return USER
