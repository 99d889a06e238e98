"""Shows how far long work has come: as a bar in a terminal, and elsewhere as a line now and then."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from tqdm import tqdm

from detkit.errors import printable

# The pause between two lines is a quarter of the time so far, within these seconds.
SHORTEST_PAUSE = 30
LONGEST_PAUSE = 600


def progress_bar(title: str, items: Iterable[Any] | None = None, **options: Any) -> tqdm:
    """A tqdm on stderr, over `items` or for calls of `update`. `options` are tqdm's own.

    A log file or a notebook keeps all that a bar redraws, so there it prints lines.
    """
    kind = tqdm if sys.stderr.isatty() else _ProgressLines
    return kind(items, printable(title), **options)


class _ProgressLines(tqdm):
    """Prints about 160 lines in a day, and a last one if the bar is to `leave` its result."""

    def __init__(self, items: Any, title: str, **options: Any) -> None:
        self._due = SHORTEST_PAUSE
        options.update(ncols=0, dynamic_ncols=False)  # just the numbers
        super().__init__(items, title, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        """tqdm calls this to draw the bar, or with a `msg` to erase it."""
        elapsed = self.format_dict["elapsed"]
        if msg is None and elapsed >= self._due:
            self._due = elapsed + min(max(elapsed / 4, SHORTEST_PAUSE), LONGEST_PAUSE)
            self._print_line()
        return False

    def clear(self, nolock: bool = False) -> None:
        """A printed line is not erased to make room for a message."""

    def close(self) -> None:
        if not self.disable and self.leave:
            self._print_line()
        self.leave = False
        super().close()

    def _print_line(self) -> None:
        with suppress(OSError):  # the log's disk may be full while the run's is not
            print(self, file=self.fp, flush=True)
