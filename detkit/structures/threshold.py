"""Checks a score threshold: the score that a detection must exceed to be kept."""

from numbers import Real

from detkit.errors import DataError

FALLBACK_THRESHOLD = 0.5  # where no evaluation has chosen one: an object is likelier than not


def checked_threshold(threshold: object) -> float:
    """`threshold` as a float. Raises a DataError unless it is a number from 0 to 1."""
    if not isinstance(threshold, Real) or not 0 <= float(threshold) <= 1:
        raise DataError(f"the threshold is {threshold!r}", fix="give a score from 0 to 1")
    return float(threshold)
