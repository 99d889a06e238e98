"""The errors that detkit raises for faults in what it was given, and helpers for their messages."""

import os
import re
import shlex
import signal
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from importlib.util import find_spec

IS_WINDOWS = os.name == "nt"

HIDDEN = "***"
# A URL that was taken for a path has one slash after its scheme. A password may hold a slash, but is no port.
URL_LOGIN = re.compile(r"(\w\w:[/\\]+)(?:[^/?#\s]*|[^/:\[\s]*:(?!\d+[/?#])\S*?)@")
# From the `?` or `#` of a URL to the end of the word. A file's checksum is no secret.
CHECKSUM = r"sha256=[0-9a-fA-F]+"
WORD_END = r"""['")\],;:]*(?:\s|$)"""
BEFORE_QUERY = rf"\w\w:[/\\][^?#\s]*(?:\?|#(?!{CHECKSUM}{WORD_END}))"
# A mistyped URL may have a space, or no scheme. But without a host, a.jpg?w=640 is a file's name.
BEFORE_MISTYPED_QUERY = r"(?:\w\w:|\w\.[a-z]{2,}(?::\d+)?)[/\\][^?\n]*\?(?=[\w%.-]+=)"
URL_QUERY = re.compile(rf"({BEFORE_QUERY}|{BEFORE_MISTYPED_QUERY})\S+?(?=(?:#{CHECKSUM})?{WORD_END})")


class DetkitError(Exception):
    """A fault that the user can fix: it says what is wrong, where, and what to do."""

    def __init__(self, what: str, where: object = "", fix: str = "") -> None:
        self.what = without_secrets(str(what))
        self.where = without_secrets(str(where))
        self.fix = without_secrets(fix)
        super().__init__(self.what, self.where, self.fix)

    def __str__(self) -> str:
        lines = [self.what]
        if self.where:
            lines.append(f"  where: {self.where}")
        if self.fix:
            lines.append(f"  fix: {self.fix}")
        return encodable("\n".join(lines))


class ConfigError(DetkitError):
    """A setting is unknown, of the wrong type, or contradicts another."""


class DataError(DetkitError):
    """Images, labels or tensors cannot be used as they are."""


class WeightsError(DetkitError):
    """Weights cannot be fetched or read, or do not fit the model."""


class KernelError(DetkitError):
    """A CUDA kernel cannot be compiled or launched, or gives wrong results."""


class RunError(DetkitError):
    """A run cannot start or go on: its folder, its device or its losses are at fault."""


class OutputError(DetkitError):
    """Writing would replace a file that is not detkit's."""


class Stopped(BaseException):
    """A signal has ended a run. Nothing is at fault."""

    by_all = False  # whether every process is stopping at this same point


class Interrupted(Stopped, KeyboardInterrupt):
    """A run was stopped by Ctrl-C."""


class Terminated(SystemExit, Stopped):
    """A run was stopped by SIGTERM."""


def stopped_by(number: int, by_all: bool = False) -> Stopped:
    """The exception that ends a run after the signal `number`. For `by_all`, see `Stopped`."""
    error = Interrupted("Ctrl-C") if number == signal.SIGINT else Terminated(128 + number)
    error.by_all = by_all
    return error


def as_detkit_error(error: BaseException) -> DetkitError:
    """Any error as one that can be shown in a line, and sent to another process."""
    if isinstance(error, DetkitError):
        return error
    return DetkitError(f"{type(error).__name__}: {error}")


def require_known_format(version: int, newest: int, path: object) -> None:
    """Refuse a stored file whose format `version` is above the `newest` that this detkit reads."""
    if version > newest:
        what = f"this file has format {version}, and this detkit reads up to {newest}"
        raise DetkitError(what, path, "upgrade detkit")


def suggest(name: str, valid: Iterable[str], most: int = 20) -> str:
    """The fix for a misspelt name: the nearest valid name, or else a list of the first `most`."""
    names = list(valid)
    nearest = get_close_matches(name, names, n=1, cutoff=0.5)
    if nearest:
        return f"did you mean {nearest[0]!r}?"
    return f"choose from: {abridge(names, most)}"


def without_secrets(text: str) -> str:
    """Put `***` for the user name, the password, the query and the fragment of each URL in a text."""
    return URL_QUERY.sub(rf"\1{HIDDEN}", URL_LOGIN.sub(rf"\1{HIDDEN}@", text))


def encodable(text: str) -> str:
    """Escape the bytes of a file's name that are not UTF-8, as JSON does, so that any stream takes them."""
    return text.encode(errors="backslashreplace").decode()


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot steer the terminal.

    The bytes of a path that are not UTF-8, which many streams refuse, are escaped too.
    """
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda control: ascii(control[0])[1:-1], text)


def shell_quoted(path: object) -> str:
    """A path as one word of a command that the user can paste. Windows' cmd knows no single quotes."""
    text = str(path)
    if not IS_WINDOWS:
        return shlex.quote(text)
    is_plain = re.fullmatch(r"[\w.:/\\-]+", text)
    return text if is_plain else f'"{text}"'


def abridge(names: Iterable[object], most: int = 5) -> str:
    """List the first `most` names for a message, as in "cat, dog and 3 more"."""
    texts = [printable(str(name)) for name in names]
    listed = ", ".join(texts[:most])
    if len(texts) > most:
        return f"{listed} and {len(texts) - most} more"
    return listed


def require_packages(names: Sequence[str], purpose: str) -> None:
    """Raise a DetkitError unless these packages of an extra are installed."""
    if missing := [name for name in names if not find_spec(name)]:
        raise DetkitError(f"{purpose} needs {abridge(missing)}", fix=f"pip install {' '.join(names)}")
