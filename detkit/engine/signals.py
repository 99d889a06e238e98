"""Holds Ctrl-C and SIGTERM back until the step has ended and the run is saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self

from detkit.errors import stopped_by


class Signals:
    def __init__(self) -> None:
        self.received = 0  # the signal's number
        self._holds = True
        self._earlier: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # no other may handle signals
            self._earlier = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    @contextmanager
    def at_once(self) -> Iterator[None]:
        """For long work that follows a save, so that stopping loses nothing."""
        self._holds = False
        try:
            if self.received:
                raise stopped_by(self.received)
            yield
        finally:
            self._holds = True

    def _handle(self, number: int, frame: FrameType | None) -> None:
        is_second_ctrl_c = self.received == number == signal.SIGINT
        self.received = number
        if is_second_ctrl_c or not self._holds:
            raise stopped_by(number)
