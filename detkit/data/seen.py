"""What weights remember of the images that they have learnt from and were scored on."""

from __future__ import annotations

from typing import NamedTuple


class SeenImages(NamedTuple):
    """Short hashes of a model's images, in base64. They show neither a name nor a picture."""

    learnt: str = ""  # by the run, and by those whose weights it started from. Empty if that is not known
    scored: str = ""  # its validation split
    is_held_out: bool = False  # detkit took that split out of the training data


NOTHING_SEEN = SeenImages()
