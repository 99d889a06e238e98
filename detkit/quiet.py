"""Keeps a library's notes for its own developers from the user."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def quiet(*logger_names: str) -> Iterator[None]:
    """While it lasts, these loggers report only errors, and Python's warnings are not shown."""
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        for logger in map(logging.getLogger, logger_names):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield
