"""Draws boxes, masks, keypoints and captions on an image."""

import base64
import colorsys
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw

from detkit.data.images.decoding import viewable
from detkit.drawing.captions import Captions
from detkit.structures.keypoints import Skeleton
from detkit.structures.masks import Bitmap, Extent, Mask, Size

Colour = tuple[int, int, int]

IGNORED = (150, 150, 150)  # gray
CORRECT = (60, 220, 130)  # green
WRONG = (240, 40, 70)  # red
WHITE = (255, 255, 255)
# Each can be told from the others, on a photograph and as a line on a white page.
PALETTE = (
    *("38a8f8", "f5b400", "c83cf0", "1fc77e", "ff6333", "4450f0", "f857a6", "9ccc1c", "a8642c"),
    *("17cfd4", "c4123f", "0f7d3c", "b79cff", "ffab85", "0b6e8f", "8a8a12", "7a1f8f", "8fb8a0"),
)

PAGE_SIDE = 560  # the long side of a picture in a report
MASK_OPACITY = 0.38
MOST_CAPTIONS = 500
LEAST_KEYPOINT_CONFIDENCE = 0.15  # for it to be drawn


@dataclass(frozen=True)
class Mark:
    """One object to draw, in the pixels of the picture that it is drawn on."""

    box: Extent
    name: str  # without one, it has no caption
    colour: Colour
    score: float | None = None
    mask: Bitmap | None = None
    keypoints: np.ndarray | None = None  # [P, 3]: x, y, and a confidence or a visibility
    outline: np.ndarray | None = None  # [points, 2]: a rotated box, which takes the upright one's place
    is_filled: bool = True  # if not, a mask's outline stands alone, without its box


class Picture:
    """An image resized so that its long side is `side`, for drawing on.

    `mark` takes an object in the pixels of the original, and `with_marks` draws such marks.
    If `image` is a mosaic's overview, the original has another `size`.
    """

    def __init__(
        self, image: np.ndarray, side: int = PAGE_SIDE, skeleton: Skeleton | None = None, size: Size | None = None
    ) -> None:
        image = viewable(image)
        height, width = image.shape[:2]
        scale = side / max(height, width)
        new_height = max(1, round(height * scale))
        new_width = max(1, round(width * scale))

        if scale != 1:
            interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
            image = cv2.resize(image, (new_width, new_height), interpolation=interpolation)

        self._pixels = image
        self._original_size: Size = size or (height, width)
        self._size: Size = (new_height, new_width)
        self._skeleton = skeleton

    def mark(
        self,
        corners: Sequence[float],
        name: str,
        colour: Colour,
        score: float | None = None,
        mask: Mask | Bitmap | None = None,
        keypoints: ArrayLike | None = None,
        outline: np.ndarray | None = None,
    ) -> Mark:
        """Scale an object to this picture. `corners` are x0 y0 x1 y1, and `keypoints` [P, 3]."""
        y_scale, x_scale = np.divide(self._size, self._original_size)
        x0, y0, x1, y1 = np.multiply(corners, (x_scale, y_scale, x_scale, y_scale)).tolist()
        bitmap = mask.rasterise(self._original_size, self._size) if mask else None

        points = None
        if keypoints is not None:
            points = np.reshape(keypoints, (-1, 3)) * (x_scale, y_scale, 1)
        outline = None if outline is None else outline * (x_scale, y_scale)
        return Mark((x0, y0, x1, y1), name, colour, score, bitmap, points, outline)

    def with_marks(self, marks: Iterable[Mark]) -> np.ndarray:
        """A copy of the picture with the marks on it, uint8 [H, W, 3]."""
        return draw(self._pixels, marks, self._skeleton)


def class_colour(label: int) -> Colour:
    """A class's colour. After the palette, steps of the golden angle keep neighbours apart."""
    if label < len(PALETTE):
        channels = bytes.fromhex(PALETTE[label])
        return channels[0], channels[1], channels[2]

    hue = (0.56 + label * 0.618034) % 1
    paleness = label // 6 % 2
    saturation = 0.78 - 0.18 * paleness
    red, green, blue = colorsys.hsv_to_rgb(hue, saturation, 0.9)
    return round(255 * red), round(255 * green), round(255 * blue)


def object_colour(number: int) -> Colour:
    """A bright colour for each object, since a thin line of a dark one vanishes. Consecutive ones lie far apart."""
    red, green, blue = colorsys.hsv_to_rgb((0.56 + number * 0.618034) % 1, 0.85, 1)
    return round(255 * red), round(255 * green), round(255 * blue)


def class_colours(model_names: Sequence[str], other_names: Iterable[str] = ()) -> dict[str, Colour]:
    """By name: the colours of a model's classes, and further ones for those that it lacks."""
    names = dict.fromkeys([*model_names, *other_names])
    return {name: class_colour(label) for label, name in enumerate(names)}


def css(colour: Colour) -> str:
    """A colour as #rrggbb."""
    return "#" + bytes(colour).hex()


def draw(pixels: np.ndarray, marks: Iterable[Mark], skeleton: Skeleton | None = None) -> np.ndarray:
    """A copy of an image [H, W, bands] with the marks on it, uint8 [H, W, 3].

    The earlier marks' boxes and captions come out on top.
    """
    canvas = viewable(pixels).copy()
    scale = max(0.75, max(pixels.shape[:2]) / 640) ** 0.8  # of lines and text
    thin_line = max(1, round(scale))
    thick_line = max(1, round(2 * scale))
    limbs = skeleton.pairs() if skeleton else []

    # Masks can be large, so each is drawn as its mark arrives, and is not kept.
    boxes = []
    for mark in marks:
        if mark.mask:
            outline_width = thin_line if mark.is_filled else min(round(1.4 * scale), 2)
            _draw_mask(canvas, mark.mask, mark.colour, outline_width, mark.is_filled)
        if mark.keypoints is not None:
            _draw_keypoints(canvas, mark.keypoints, limbs, mark.colour, scale)
        line_width = thin_line if mark.mask or not mark.name else thick_line
        if mark.mask and not mark.is_filled:
            line_width = 0
        boxes.append((replace(mark, mask=None), line_width))

    image = Image.fromarray(canvas)
    for mark, line_width in reversed(boxes):
        if mark.outline is not None:
            ImageDraw.Draw(image).line([*map(tuple, mark.outline), tuple(mark.outline[0])], mark.colour, line_width)
        elif line_width:
            _draw_box(image, mark, line_width)

    captions = Captions(image, [mark.box for mark, _ in boxes], font_size=round(13 * scale))
    for mark, _ in boxes[:MOST_CAPTIONS]:
        if mark.name:
            box = mark.box
            if mark.outline is not None:  # at its top corner, since the upright box's may be far from the object
                box = (mark.outline[mark.outline[:, 1].argmin(), 0], *box[1:])
            captions.add(box, mark.name, mark.score, mark.colour)
    return np.asarray(image)


def as_jpeg(pixels: np.ndarray, quality: int = 85) -> bytes:
    """Encode uint8 [H, W, 3] without chroma subsampling, which would smear thin coloured lines."""
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=quality, subsampling=0)
    return file.getvalue()


def as_data_uri(pixels: np.ndarray) -> str:
    """uint8 [H, W, 3] as the `src` of a picture inside a page."""
    jpeg = as_jpeg(pixels, quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()


def _draw_mask(canvas: np.ndarray, mask: Bitmap, colour: Colour, line_width: int, is_filled: bool) -> None:
    x0, y0, x1, y1 = mask.extent()
    window = canvas[y0:y1, x0:x1]
    inside = np.ascontiguousarray(mask.pixels).view(np.uint8)

    if is_filled:
        # The affine map [3, 4] from a pixel to its blend with the colour.
        blend = np.column_stack([np.eye(3) * (1 - MASK_OPACITY), np.multiply(colour, MASK_OPACITY)])
        cv2.copyTo(cv2.transform(window, blend), inside, window)

    contours, _ = cv2.findContours(inside, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE, offset=(x0, y0))
    cv2.drawContours(canvas, contours, -1, colour, line_width, cv2.LINE_AA)


def _draw_keypoints(
    canvas: np.ndarray, keypoints: np.ndarray, limbs: list[tuple[int, int]], colour: Colour, scale: float
) -> None:
    points = keypoints[:, :2].clip(-1e5, 1e5).astype(int).tolist()
    is_shown = keypoints[:, 2] >= LEAST_KEYPOINT_CONFIDENCE

    line_width = max(1, round(2 * scale))
    for start, end in limbs:
        if is_shown[start] and is_shown[end]:
            cv2.line(canvas, points[start], points[end], colour, line_width, cv2.LINE_AA)

    for index in np.flatnonzero(is_shown):
        cv2.circle(canvas, points[index], round(3.6 * scale), colour, cv2.FILLED, cv2.LINE_AA)
        cv2.circle(canvas, points[index], round(2.2 * scale), WHITE, cv2.FILLED, cv2.LINE_AA)


def _draw_box(image: Image.Image, mark: Mark, line_width: int) -> None:
    x0, y0, x1, y1 = np.clip(mark.box, -line_width, max(image.size) + line_width).tolist()
    corners = (x0, y0, max(x0, x1 - 1), max(y0, y1 - 1))  # Pillow's last pixel is inside the box
    ImageDraw.Draw(image).rectangle(corners, outline=mark.colour, width=line_width)
