"""Infers what the values in a dataset's masks stand for: the background, objects or classes.

One mask cannot show it. An object may fill a whole mask, and two blobs of one value may be two objects
of a class, or one object behind a pole. So a sample of the masks decides for all of them.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from detkit.data.images.mask_pixels import Colour, MaskPixels, is_same_colour, most_of_border, read_mask
from detkit.data.limits import MAX_OBJECTS
from detkit.structures.masks import Bitmap, Rle, Window

BLACK, WHITE = (0, 0, 0), (255, 255, 255)
VOC_OUTLINE = (224, 224, 192)  # the colour of 255 in VOC's palette
MAX_CLASS_NUMBER = 100  # beside numbers under this, 255 is neither the next id nor a shade of gray

BACKGROUND_SAMPLE = 40  # masks, spread evenly over the set
VALUES_SAMPLE = 100
# Shares of the masks' borders. A road or a sea can take much of them, so it takes more to overrule 0.
MOST = 0.6
NEARLY_ALL = 0.9

MIN_BLOB_SHARE = 0.05  # of a usual blob's area; smaller ones say nothing about the values
MAX_SPECK = 9  # pixels
REACH = 2  # pixels, within which two blobs touch
MAX_PIECES = 3  # into which other objects usually cut one
FEW_CLASSES = 5  # more than this are seldom all in one image
MAX_CLASSES = 30  # more values than this are likely to be ids
# The share of all blobs that ids would merge into a distant one. From this on, the values are classes.
SCATTERED = 0.1
SCATTERED_IF_LIKE_IDS = 0.4


class Blobs:
    """The connected pieces of the value `id` in a mask. `rle` has the pixels of all of them."""

    def __init__(self, mask: MaskPixels, id: int, rle: Rle) -> None:
        x0, y0, x1, y1 = (int(bound) for bound in rle.extent())
        self._ids = mask.ids
        self._origin = x0, y0
        is_value = (mask.ids[y0:y1, x0:x1] == id).astype(np.uint8)
        _, self._numbers, stats, _ = cv2.connectedComponentsWithStats(is_value)
        self._boxes = stats[1:, :4]  # xywh from the origin, without the background
        self.areas = stats[1:, 4]

    def bitmap(self, row: int) -> Bitmap:
        """The pixels of one blob."""
        x, y, width, height = self._boxes[row].tolist()
        return Bitmap(x, y, self._numbers[y : y + height, x : x + width] == row + 1).moved(*self._origin)

    def neighbours(self, row: int) -> set[int]:
        """The ids in and around one blob."""
        blob = self.bitmap(row)
        grown = cv2.dilate(np.pad(blob.pixels, REACH).astype(np.uint8), np.ones((2 * REACH + 1,) * 2, np.uint8))
        height, width = self._ids.shape
        around = Bitmap(blob.x0 - REACH, blob.y0 - REACH, grown > 0).within(Window(0, 0, width, height))
        return set(np.unique(around.under(self._ids)[around.pixels]).tolist())

    def count_scattered(self, objects: Collection[int]) -> int:
        """How many blobs are unlikely to be pieces of the same object as the largest.

        Pieces are few, and either lie near each other, or touch one of the mask's `objects` that hides the rest.
        """
        largest = int(self.areas.argmax())
        sizeable = np.flatnonzero(self.areas >= MIN_BLOB_SHARE * self.areas[largest])
        if len(sizeable) == 1 or len(sizeable) > MAX_PIECES:
            return len(sizeable) - 1

        starts = self._boxes[:, :2]
        ends = starts + self._boxes[:, 2:]
        gaps = np.maximum(starts - ends[largest], starts[largest] - ends).max(1)
        far = sizeable[gaps[sizeable] > np.sqrt(self.areas[largest]) / 2]
        touched = self.neighbours(largest).intersection(objects)
        return sum(len(touched & self.neighbours(row)) < 2 for row in far)  # the value itself is one


class Survey(NamedTuple):
    """What a sample of a dataset's masks shows."""

    values: frozenset[Colour] = frozenset()  # without the background and the void
    void: Colour | None = None  # it marks outlines and other pixels that are to be ignored
    is_binary: bool = False  # the values only mark the foreground
    are_classes: bool = False
    speck_area: float = 0  # a smaller blob is noise


class _Value(NamedTuple):
    """One value in one mask."""

    largest_area: int
    scattered: int
    touches_others: bool


def survey(paths: Sequence[Path], background: Colour, like_ids: bool = False) -> Survey:
    """Look at a sample of the masks. `like_ids` says that their layout is usual for ids, or for single objects."""
    samples = []
    for path in paths[:: 1 + len(paths) // VALUES_SAMPLE]:
        with suppress(ValueError):  # the reader reports that
            samples.append(_values_in(read_mask(path), background))

    void = _void_of(samples)
    samples = [kept for sample in samples if (kept := {key: value for key, value in sample.items() if key != void})]
    if not samples:
        return Survey()

    values = frozenset().union(*samples)
    is_binary = len(values) == 1 or (values == {(1, 1, 1), WHITE} and max(map(len, samples)) == 1)
    scattered = sum(value.scattered for sample in samples for value in sample.values())
    share = scattered / (scattered + sum(map(len, samples)))

    # Ids count up, so a mask with more objects has all the values of one with fewer.
    sets = sorted({frozenset(sample) for sample in samples}, key=len)
    count_up = (len(sets) > 2 or len(values) > FEW_CLASSES) and all(map(frozenset.issubset, sets, sets[1:]))
    if like_ids or count_up or len(values) > MAX_CLASSES:
        are_classes = share >= SCATTERED_IF_LIKE_IDS
    else:
        are_classes = is_binary or share >= SCATTERED

    usual_area = np.median([max(value.largest_area for value in sample.values()) for sample in samples])
    return Survey(values, void, is_binary, are_classes, min(MAX_SPECK + 1, MIN_BLOB_SHARE * float(usual_area)))


def _values_in(mask: MaskPixels, background: Colour) -> dict[Colour, _Value]:
    values = {}
    objects = objects_of(mask, background)
    for id, rle in objects.items():
        blobs = Blobs(mask, id, rle)
        colour = WHITE if mask.is_thresholded else mask.colour_of(id)  # JPEG moves any other colour a little
        touches = colour == WHITE and len(blobs.neighbours(int(blobs.areas.argmax())).intersection(objects)) > 1
        values[colour] = _Value(int(blobs.areas.max()), blobs.count_scattered(objects), touches)
    return values


def _void_of(samples: list[dict[Colour, _Value]]) -> Colour | None:
    """VOC's outlines keep their 255 or their colour when the masks are saved without a palette."""
    others = {colour for sample in samples for colour in sample} - {WHITE}
    are_numbers = all(len(set(colour)) == 1 and colour[0] < MAX_CLASS_NUMBER for colour in others)
    touches = any(value.touches_others for sample in samples for value in sample.values())
    if are_numbers and (touches or len(others) > 1):
        return WHITE
    return VOC_OUTLINE if len(others) > 1 else None


def objects_of(mask: MaskPixels, background: Colour) -> dict[int, Rle]:
    """The pixels of each id, apart from the background."""
    return {id: rle for id, rle in _rles(mask.ids) if not mask.shows(id, background)}


def _rles(ids: np.ndarray) -> Iterator[tuple[int, Rle]]:
    """Each id with its RLE, from one pass over the image."""
    by_column = ids.T.ravel()
    changes = np.flatnonzero(by_column[1:] != by_column[:-1]) + 1
    starts = np.append(0, changes)
    ends = np.append(changes, ids.size)
    spans = np.stack([starts, ends], 1)  # [runs, 2]
    span_values = by_column[starts]

    order = np.argsort(span_values, kind="stable")
    distinct, first_spans = np.unique(span_values[order], return_index=True)
    if len(distinct) > MAX_OBJECTS:
        fault = f"it has {len(distinct)} different values"
        raise ValueError(f"{fault}, so it is a picture and not a mask")

    spans_by_value = np.split(spans[order], first_spans[1:])
    for value, value_spans in zip(distinct.tolist(), spans_by_value, strict=True):
        runs = np.diff(value_spans.ravel(), prepend=0, append=ids.size)
        if runs[-1] == 0:
            runs = runs[:-1]
        yield value, Rle(ids.shape[:2], runs)


def find_background(paths: Sequence[Path]) -> tuple[Colour, Colour | None]:
    """The background's colour, which is not always 0, and another colour that might be it instead.

    One mask is not enough, since an object may fill it. The background is what lines the borders of
    most masks in a sample. Unreadable ones are skipped.
    """
    borders = []  # each mask's most common colour on its border, its share, and whether it may be a little off
    has_black = False
    has_objects = False
    for path in paths[:: 1 + len(paths) // BACKGROUND_SAMPLE]:
        with suppress(ValueError):
            mask = read_mask(path)
            id, share = most_of_border(mask.ids)
            borders.append((mask.colour_of(id), share, mask.is_thresholded))
            has_black |= not mask.ids.all()
            has_objects |= bool(np.any(mask.ids != id))
    if not has_objects:
        return BLACK, None

    def share_of(colour: Colour) -> float:
        return sum(share for other, share, is_off in borders if is_same_colour(other, colour, is_off)) / len(borders)

    colour = max((colour for colour, _, _ in borders), key=share_of)
    if colour == BLACK or share_of(colour) < MOST:
        return BLACK, None
    if share_of(colour) >= NEARLY_ALL or not has_black:
        return colour, None
    return BLACK, colour
