"""A class of objects."""

from typing import NamedTuple

Id = int | str


class Category(NamedTuple):
    """A class is known by its name; `id` is what the file that it came from called it."""

    id: Id
    name: str


def is_background(name: str) -> bool:
    """torchvision's users list the background among their classes."""
    return name.strip("_").lower() in ("background", "bg")
