"""Finds a font for a class name in any script."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from PIL import ImageFont

from detkit.errors import printable

log = logging.getLogger(__name__)
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def writable(name: str, size: int) -> tuple[str, Font]:
    """The text to draw for a name, and its font. A name that no font has is spelt in code points."""
    name = printable(name)
    if not name.isascii() and (path := _font_with(name)):
        return name, _font(path, size)
    return name.encode("ascii", "backslashreplace").decode(), _font(None, size)


@lru_cache(64)
def _font(path: str | None, size: int) -> Font:
    return ImageFont.truetype(path, size) if path else ImageFont.load_default(size)


@cache
def _font_with(name: str) -> str | None:
    if path := next((path for path in _font_files() if set(map(ord, f"{name} 0.9")) <= _characters(path)), None):
        return path
    log.warning("no installed font can draw the class %r; install one, such as Debian's fonts-noto-cjk", name)
    return None


def _font_files() -> Iterator[str]:
    """matplotlib brings one font, which serves on a bare server, and knows where each system keeps the others."""
    import matplotlib

    yield str(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSans.ttf"))
    from matplotlib.font_manager import findSystemFonts

    yield from sorted(findSystemFonts(), key=lambda path: ("Regular" not in path, "Sans" not in path, path))


@lru_cache(16)
def _characters(path: str) -> frozenset[int]:
    from matplotlib.ft2font import FT2Font

    with suppress(OSError, RuntimeError):
        ImageFont.truetype(path, 13)  # fonts of bitmaps have only a few sizes
        return frozenset(FT2Font(path).get_charmap())
    return frozenset()
