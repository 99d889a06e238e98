"""Draws objects on an image."""

import colorsys
import io
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image, ImageDraw

from detkit.report.fonts import writable
from detkit.structures.masks import Bitmap, Extent

Colour = tuple[int, int, int]
IGNORED: Colour = (150, 150, 150)
MASK_OPACITY = 0.38
LONGEST_NAME = 32


@dataclass(frozen=True)
class Mark:
    """One object, in the pixels of the picture."""

    box: Extent
    name: str
    colour: Colour
    score: float | None = None
    mask: Bitmap | None = None


def class_colour(label: int) -> Colour:
    """Steps of the golden angle keep neighbours apart, however many classes there are."""
    red, green, blue = colorsys.hsv_to_rgb((0.56 + label * 0.618034) % 1, 0.78 - 0.18 * (label // 6 % 2), 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def draw(pixels: np.ndarray, marks: Sequence[Mark]) -> np.ndarray:
    """A copy of uint8 [H, W, 3] with the marks on it. The earlier marks come out on top."""
    canvas, scale = pixels.copy(), max(0.75, max(pixels.shape[:2]) / 640) ** 0.8
    for mark in reversed(marks):
        if mark.mask:
            _tint(canvas, mark.mask, mark.colour, max(1, round(scale)))
    picture = Image.fromarray(canvas)
    pen = ImageDraw.Draw(picture)
    for mark in reversed(marks):
        x0, y0, x1, y1 = mark.box
        width = max(1, round(scale * (1 if mark.mask else 2)))
        pen.rectangle((x0, y0, max(x0, x1 - 1), max(y0, y1 - 1)), outline=mark.colour, width=width)
    taken: list[Extent] = []
    for mark in marks:
        _caption(pen, mark, picture.size, round(13 * scale), taken)
    return np.asarray(picture)


def as_jpeg(pixels: np.ndarray, quality: int = 85) -> bytes:
    """Without chroma subsampling, which would smear thin coloured lines."""
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=quality, subsampling=0)
    return file.getvalue()


def _tint(canvas: np.ndarray, mask: Bitmap, colour: Colour, outline: int) -> None:
    x0, y0, x1, y1 = mask.extent()
    window, inside = canvas[y0:y1, x0:x1], np.ascontiguousarray(mask.pixels).view(np.uint8)
    tinted = cv2.transform(window, np.c_[np.eye(3) * (1 - MASK_OPACITY), np.multiply(colour, MASK_OPACITY)])
    np.copyto(window, tinted, where=mask.pixels[..., None])
    contours = cv2.findContours(inside, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=(x0, y0))[0]
    cv2.drawContours(canvas, contours, -1, colour, outline, cv2.LINE_AA)


def _caption(pen: ImageDraw.ImageDraw, mark: Mark, limits: tuple[int, int], size: int, taken: list[Extent]) -> None:
    """Above the box, or else inside or under it. In a throng, one that would cover another is left out."""
    if not mark.name:
        return
    name, font = writable(mark.name if len(mark.name) <= LONGEST_NAME else mark.name[: LONGEST_NAME - 3] + "...", size)
    text, margin = name if mark.score is None else f"{name} {mark.score:.2f}", size / 4
    width, height = pen.textlength(text, font) + 2 * margin, 1.3 * size
    x = max(0, min(mark.box[0], limits[0] - width))
    for y in (mark.box[1] - height, max(0, mark.box[1]), mark.box[3]):
        is_free = not any(x < x1 and x0 < x + width and y < y1 and y0 < y + height for x0, y0, x1, y1 in taken)
        if is_free and 0 <= y <= limits[1] - height:
            taken.append((x, y, x + width, y + height))
            pen.rectangle(taken[-1], fill=mark.colour)
            ink = "black" if np.dot(mark.colour, (0.299, 0.587, 0.114)) > 135 else "white"
            pen.text((x + margin, y + height / 2), text, ink, font, anchor="lm")
            return
