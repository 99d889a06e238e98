"""The errors that detkit raises for faults in what it was given."""

import re
import signal
from collections.abc import Iterable
from difflib import get_close_matches


class DetkitError(Exception):
    """A fault that the user can mend: it says what is wrong, where, and the fix."""

    def __init__(self, what: str, where: object = "", fix: str = "") -> None:
        super().__init__(what, str(where), fix)
        self.what, self.where, self.fix = what, str(where), fix

    def __str__(self) -> str:
        details = (("where", self.where), ("fix", self.fix))
        return "\n".join([self.what, *(f"  {name}: {text}" for name, text in details if text)])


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


class Stopped(BaseException):
    """A signal has ended a run. Nothing is at fault."""

    by_all = False  # every process is stopping at this same point


class Interrupted(Stopped, KeyboardInterrupt):
    """By Ctrl-C."""


class Terminated(SystemExit, Stopped):
    """By SIGTERM."""


def stopped_by(number: int, by_all: bool = False) -> Stopped:
    error = Interrupted("Ctrl-C") if number == signal.SIGINT else Terminated(128 + number)
    error.by_all = by_all
    return error


def require_known_format(version: int, newest: int, path: object) -> None:
    if version > newest:
        raise DetkitError(
            f"this file has format {version}, and this detkit reads up to {newest}", path, "upgrade detkit"
        )


def suggest(name: str, valid: Iterable[str], most: int = 20) -> str:
    """A fix for a misspelt name: the nearest valid one, or else the choice."""
    names = list(valid)
    if nearest := get_close_matches(name, names, n=1, cutoff=0.5):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from: {abridge(names, most)}"


def printable(text: str) -> str:
    """With control characters spelt out, so that a name in a file cannot steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda control: ascii(control[0])[1:-1], text)


def abridge(names: Iterable[object], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    texts = [printable(str(name)) for name in names]
    rest = f" and {len(texts) - most} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest
