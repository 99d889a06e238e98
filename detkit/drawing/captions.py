"""Writes each object's class and score beside its box: where they hide the least, in a font for their script."""

import logging
import os
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from detkit.errors import printable
from detkit.structures.instances import LUMA_WEIGHTS
from detkit.structures.masks import Extent

log = logging.getLogger(__name__)

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

BUNDLED_FONT = Path(__file__).with_name("DejaVuSans.ttf")  # Latin, Greek, Cyrillic and more, also on a bare server
FONT_FOLDERS = (
    *("/usr/share/fonts", "/usr/local/share/fonts", "~/.local/share/fonts", "~/.fonts"),
    *("/System/Library/Fonts", "/Library/Fonts", "~/Library/Fonts"),
    *("$WINDIR/Fonts", "$LOCALAPPDATA/Microsoft/Windows/Fonts"),
)
NO_CHARACTER = "\uffff"  # every font draws its box for missing glyphs

LONGEST_NAME = 32


def text_and_font(name: str, size: int) -> tuple[str, Font]:
    """The text to draw for a name, and its font. If no font has it, the text is code points."""
    name = printable(name)
    path = None if name.isascii() else _font_file_for(name)
    if path:
        return name, _font(path, size)

    escaped = name.encode("ascii", "backslashreplace").decode()
    return escaped, _font(None, size)


@lru_cache(64)
def _font(path: str | None, size: int) -> Font:
    return ImageFont.truetype(path, size) if path else ImageFont.load_default(size)


@cache
def _font_file_for(name: str) -> str | None:
    """The first font that can write the name with a score. Cached, so that it warns once."""
    text = f"{name} 0.9"
    if _can_write(str(BUNDLED_FONT), text):
        return str(BUNDLED_FONT)
    for path in sorted(_system_fonts(), key=_plainest_first):
        if _can_write(path, text):
            return path

    log.warning("no installed font can draw the class %r; install one, such as Debian's fonts-noto-cjk", name)
    return None


def _system_fonts() -> list[str]:
    folders = [Path(os.path.expandvars(os.path.expanduser(folder))) for folder in FONT_FOLDERS]  # noqa: PTH111
    files = [path for folder in folders for path in folder.rglob("*")]
    return [str(path) for path in files if path.suffix.lower() in (".ttf", ".ttc", ".otf")]


def _plainest_first(path: str) -> tuple[bool, bool, str]:
    return "Regular" not in path, "Sans" not in path, path


def _can_write(path: str, text: str) -> bool:
    try:
        # This fails for a bitmap font, which has only a few sizes.
        font = ImageFont.truetype(path, 24, layout_engine=ImageFont.Layout.BASIC)
        missing = bytes(font.getmask(NO_CHARACTER))
        return all(bytes(font.getmask(character)) != missing for character in set(text) if not character.isspace())
    except OSError:
        return False


class Captions:
    """Draws captions on an image with objects at `boxes`. Those added first get the best places."""

    def __init__(self, image: Image.Image, boxes: Sequence[Extent], font_size: int) -> None:
        self._pen = ImageDraw.Draw(image)
        self._image_width, self._image_height = image.size
        self._font_size = font_size
        self._height = 1.3 * font_size
        self._occupied = np.array(boxes).reshape(-1, 4)  # the objects, and the captions so far

    def add(self, box: Extent, name: str, score: float | None, colour: tuple[int, int, int]) -> None:
        """Draw one caption, unless it would hide a small object or another caption."""
        if len(name) > LONGEST_NAME:
            name = name[: LONGEST_NAME - 3] + "..."
        text, font = text_and_font(name, self._font_size)
        if score is not None:
            text = f"{text} {score:.2f}"

        margin = self._font_size / 4
        place = self._free_place(box, width=self._pen.textlength(text, font) + 2 * margin)
        if place is None:
            return

        x, y = place[:2]
        ink = "black" if np.dot(colour, LUMA_WEIGHTS) > 135 else "white"
        self._pen.rectangle(place, fill=colour)
        self._pen.text((x + margin, y + self._height / 2), text, ink, font, anchor="lm")
        self._occupied = np.vstack([self._occupied, place])

    def _free_place(self, box: Extent, width: float) -> Extent | None:
        """Above the box, or else inside it, or else below it."""
        left, top, _, bottom = box
        x = max(0, min(left, self._image_width - width))
        for y in (top - self._height, max(0, top), bottom):
            place = (x, y, x + width, y + self._height)
            is_in_image = 0 <= y <= self._image_height - self._height
            if is_in_image and self._hides_little(place):
                return place
        return None

    def _hides_little(self, place: Extent) -> bool:
        """It may touch another caption at most, and may hide a quarter of an object."""
        x0, y0, x1, y1 = self._occupied.T
        left, top, right, bottom = place
        # Few are touched, and an image may have tens of thousands.
        touched = self._occupied[(x0 < right) & (x1 > left) & (y0 < bottom) & (y1 > top)]

        low, high = touched[:, :2], touched[:, 2:]
        sides = high - low
        is_caption = np.isclose(sides[:, 1], self._height)
        allowed_area = np.where(is_caption, 0, sides.prod(1) / 4)

        overlap = np.minimum(high, place[2:]) - np.maximum(low, place[:2])
        hidden_area = overlap.clip(min=0).prod(1)
        return bool((hidden_area <= allowed_area + 1).all())
