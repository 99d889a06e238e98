"""Infers what the values in a dataset's masks stand for: the background, objects or classes.

One mask cannot show it. An object may fill a whole mask, and two blobs of one value may be two objects
of a class, or one object behind a pole. So a sample of the masks decides for all of them.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from detkit.data.images.mask_pixels import Colour, MaskPixels, is_same_colour, most_of_border, read_mask
from detkit.data.limits import MAX_OBJECTS
from detkit.structures.masks import Bitmap, Rle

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
MAX_PIECES = 3  # into which other objects usually cut one
FEW_CLASSES = 5  # more than this are seldom all in one image
# Limits for `Survey.scattered`. Ids are usually under the first, and classes over the second.
FEW_SCATTERED, MANY_SCATTERED, TOO_SCATTERED_FOR_IDS = 0.1, 0.25, 0.4


class Regions:
    """The pixels of each id in a mask, apart from the background."""

    def __init__(self, mask: MaskPixels, background: Colour) -> None:
        self.mask = mask
        self.rles = {id: rle for id, rle in _rles(mask.ids) if not mask.shows(id, background)}

    def blobs(self, id: int) -> list[Bitmap]:
        """The connected pieces of an id, the largest first."""
        x0, y0, x1, y1 = (int(bound) for bound in self.rles[id].extent())
        is_id = (self.mask.ids[y0:y1, x0:x1] == id).astype(np.uint8)
        _, numbers, stats, _ = cv2.connectedComponentsWithStats(is_id)
        boxes = enumerate(stats[1:, :4].tolist(), 1)  # without the background
        blobs = [Bitmap(x0 + x, y0 + y, numbers[y : y + h, x : x + w] == number) for number, (x, y, w, h) in boxes]
        return sorted(blobs, key=Bitmap.area, reverse=True)

    def count_scattered(self, blobs: list[Bitmap]) -> int:
        """How many of an id's `blobs` are unlikely to be pieces of the same object as the largest.

        Pieces are few, and they either lie near each other or are joined by the objects that hide the rest.
        """
        largest = blobs[0]
        others = [blob for blob in blobs[1:] if blob.area() >= MIN_BLOB_SHARE * largest.area()]
        if len(others) >= MAX_PIECES:
            return MAX_PIECES  # and no more, so that one object in many pieces does not decide
        far = [blob for blob in others if _gap(blob, largest) > largest.area() ** 0.5 / 2]
        return sum(not self.are_joined(blob, largest) for blob in far)

    def are_joined(self, one: Bitmap, other: Bitmap) -> bool:
        """Whether two blobs touch, or a chain of touching objects leads from one to the other."""
        first, second = (blob.under(self._clusters)[blob.pixels][0] for blob in (one, other))
        return bool(first == second)

    @cached_property
    def _clusters(self) -> np.ndarray:
        """A number for each group of touching objects, [H, W]. It bridges thin outlines of background."""
        is_object = np.isin(self.mask.ids, list(self.rles)).astype(np.uint8)
        return cv2.connectedComponents(cv2.dilate(is_object, np.ones((3, 3), np.uint8)))[1]


def _gap(one: Bitmap, other: Bitmap) -> int:
    """The distance between two blobs' boxes."""
    first, second = one.extent(), other.extent()
    return max(first.x0 - second.x1, second.x0 - first.x1, first.y0 - second.y1, second.y0 - first.y1)


class Survey(NamedTuple):
    """What a sample of a dataset's masks shows."""

    values: frozenset[Colour] = frozenset()  # without the background and the void
    void: Colour | None = None  # it marks outlines and other pixels that are to be ignored
    is_binary: bool = False  # the values only mark the foreground
    scattered: float = 0  # the share of the objects that would be lost if the values were read as ids
    count_up: bool = False  # each mask starts with the same value, and goes on as far as it needs
    are_chosen: bool = False  # each mask has its own choice from the same few values
    speck_area: float = 0  # a smaller blob is noise

    def are_classes(self, are_named: bool) -> bool | None:
        """Whether the values are classes and not ids, or None if unclear. `are_named`: a list names them all."""
        if self.is_binary or self.scattered >= TOO_SCATTERED_FOR_IDS:
            return True
        if self.count_up:
            return None if are_named else False
        if are_named or self.are_chosen or self.scattered >= MANY_SCATTERED:
            return True
        return None if self.scattered >= FEW_SCATTERED else False


def survey(paths: Sequence[Path], background: Colour) -> Survey:
    """Look at a sample of the masks."""
    masks = []  # for each, the count of scattered blobs by value
    areas = []  # of each mask's largest blob
    white_touches = False
    for path in paths[:: 1 + len(paths) // VALUES_SAMPLE]:
        with suppress(ValueError):  # the reader reports that
            regions = Regions(mask := read_mask(path), background)
            # JPEG shifts a colour a little in each file, so a thresholded mask counts as white.
            blobs = {WHITE if mask.is_thresholded else mask.colour_of(id): regions.blobs(id) for id in regions.rles}
            masks.append({value: regions.count_scattered(pieces) for value, pieces in blobs.items()})
            largest = {value: pieces[0] for value, pieces in blobs.items()}
            areas += sorted(map(Bitmap.area, largest.values()))[-1:]
            if white := largest.pop(WHITE, None):
                white_touches |= any(regions.are_joined(white, blob) for blob in largest.values())

    void = _void_of(set().union(*masks), white_touches)
    masks = [kept for counts in masks if (kept := {value: counts[value] for value in counts if value != void})]
    if not masks:
        return Survey()

    uses = Counter(value for counts in masks for value in counts)
    lost = sum(sum(counts.values()) for counts in masks)
    scattered = lost / (lost + uses.total())
    lengths = set(map(len, masks))

    # A mask with three ids has the three commonest, unless one of its objects is wholly hidden.
    commonest = [value for value, _ in uses.most_common()]
    are_in_order = sum(len(counts.keys() & commonest[: len(counts)]) for counts in masks) >= NEARLY_ALL * uses.total()
    # If masks with several values never repeat one, the values may be ids from a short list of colours.
    may_be_chosen = uses.total() >= 1.5 * len(uses) and (lengths == {1} or scattered >= FEW_SCATTERED)
    return Survey(
        values=frozenset(uses),
        void=void,
        is_binary=len(uses) == 1 or (uses.keys() == {(1, 1, 1), WHITE} and lengths == {1}),
        scattered=scattered,
        count_up=are_in_order and (len(lengths) > 2 or len(uses) > FEW_CLASSES),
        are_chosen=may_be_chosen and not are_in_order,
        speck_area=min(MAX_SPECK + 1, MIN_BLOB_SHARE * float(np.median(areas))),
    )


def _void_of(values: set[Colour], white_touches: bool) -> Colour | None:
    """VOC's outlines keep their 255 or their colour when the masks are saved without a palette."""
    others = values - {WHITE}
    are_numbers = all(len(set(colour)) == 1 and colour[0] < MAX_CLASS_NUMBER for colour in others)
    if are_numbers and (white_touches or len(others) > 1):
        return WHITE
    return VOC_OUTLINE if len(others) > 1 else None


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
