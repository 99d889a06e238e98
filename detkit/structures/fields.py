"""How each kind of per-object field follows its image through the augmentations.

A field is an array with one row for each of an image's N objects. A transform only describes its
geometry, as an `Affine`, a window to crop to, or pixels to cover. Each field's kind does the rest.

A field that does not depend on geometry, such as a weight, needs no code. To add one that does,
subclass `Field`, write its `moved`, and list it in `KINDS`. It then lives in `Instances.extras`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from detkit.structures.masks import Bitmap, Size, Window


class Affine(NamedTuple):
    """An affine map from an image's x and y to a new image's.

    It brings its own way to move a mask, because only a rotation has to resample a Bitmap. A flip or
    a shift is a view of the same pixels, and resizing draws a polygon at its new size.
    """

    matrix: np.ndarray  # float64 [2, 3]
    move_mask: Callable[[Any], Bitmap]

    @classmethod
    def resize(cls, old: Size, new: Size) -> Affine:
        """From an image of size `old` to one of size `new`. Polygons and RLEs become Bitmaps."""
        matrix = np.array([[new[1] / old[1], 0, 0], [0, new[0] / old[0], 0]])
        return cls(matrix, lambda mask: mask.rasterise(old, new))

    @classmethod
    def shift(cls, x: int, y: int) -> Affine:
        """`x` pixels to the right and `y` pixels down."""
        return cls(np.array([[1.0, 0, x], [0, 1, y]]), lambda mask: mask.moved(x, y))

    @classmethod
    def flip(cls, width: int) -> Affine:
        """Left to right, in an image of this width."""
        return cls(np.array([[-1.0, 0, width], [0, 1, 0]]), lambda mask: mask.flipped(width))

    @classmethod
    def vertical_flip(cls, height: int) -> Affine:
        """Top to bottom, in an image of this height."""
        matrix = np.array([[1.0, 0, 0], [0, -1, height]])
        return cls(matrix, lambda mask: mask.transposed().flipped(height).transposed())

    @classmethod
    def quarter_turn(cls, height: int) -> Affine:
        """Clockwise by 90 degrees, from an image of this height."""
        return cls(np.array([[0.0, -1, height], [1, 0, 0]]), lambda mask: mask.transposed().flipped(height))


def move_points(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Apply an affine `matrix` [2, 3] to points [..., 2], in float64."""
    return points @ matrix[:, :2].T + matrix[:, 2]


class Field:
    """A plain field, such as labels or weights: geometry does not change it.

    Every method takes the field's `values` [N, ...] and returns N rows, without writing into them.
    """

    def moved(self, values: np.ndarray, affine: Affine) -> np.ndarray:
        """The values after the image has been resized, shifted, flipped or rotated."""
        return values

    def cropped(self, values: np.ndarray, window: Window) -> np.ndarray:
        """The values after the image has been cropped to `window`."""
        return self.moved(values, Affine.shift(-window.x0, -window.y0))

    def covered(self, values: np.ndarray, cover: np.ndarray) -> np.ndarray:
        """The values after something has been pasted over the pixels `cover`, bool [H, W]."""
        return values

    def joined(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """The values of several images' objects, one after another."""
        # NumPy would make float64 of one image's int64 and another's float32.
        has_float32 = any(np.asarray(part).dtype == np.float32 for part in parts)
        return np.concatenate(parts, dtype=np.float32 if has_float32 else None)


class Boxes(Field):
    """float32 [N, 4]: x0, y0, x1, y1."""

    def moved(self, values: np.ndarray, affine: Affine) -> np.ndarray:
        linear = affine.matrix[:, :2]
        keeps_boxes_upright = np.count_nonzero(linear) == 2
        if keeps_boxes_upright:
            corners = move_points(values.reshape(-1, 2), affine.matrix).astype(np.float32)
            one, other = corners[::2], corners[1::2]
            return np.concatenate([np.minimum(one, other), np.maximum(one, other)], axis=1)

        # Few objects fill their box's corners, so a box around the rotated corners would be too large.
        # Rotate the inscribed ellipse (Kalra et al., "Towards rotation invariance in object detection").
        centres = move_points((values[:, :2] + values[:, 2:]) / 2, affine.matrix)
        radii = (values[:, 2:] - values[:, :2]) / 2
        reach = np.sqrt(radii**2 @ (linear**2).T)
        return np.hstack([centres - reach, centres + reach]).astype(np.float32)

    def cropped(self, values: np.ndarray, window: Window) -> np.ndarray:
        height, width = window.size
        shifted = values - np.array([window.x0, window.y0, window.x0, window.y0], np.float32)
        return shifted.clip(0, np.array([width, height, width, height], np.float32))


class Masks(Field):
    """object [N]: None for an object without a mask. Until the image is resized, a mask may be any `Mask`."""

    def moved(self, values: np.ndarray, affine: Affine) -> np.ndarray:
        return self._map(affine.move_mask, values)

    def cropped(self, values: np.ndarray, window: Window) -> np.ndarray:
        return self._map(lambda mask: mask.within(window), values)

    def covered(self, values: np.ndarray, cover: np.ndarray) -> np.ndarray:
        return self._map(lambda mask: mask.without(cover), values)

    @staticmethod
    def _map(change: Callable[[Bitmap], Bitmap], masks: np.ndarray) -> np.ndarray:
        return np.fromiter((None if mask is None else change(mask) for mask in masks), dtype=object)


class Keypoints(Field):
    """float32 [N, P, 3]: x, y and a flag. A keypoint that is cropped off or covered gets the flag 0, unlabelled."""

    def moved(self, values: np.ndarray, affine: Affine) -> np.ndarray:
        moved = values.copy()
        if values.size:
            moved[..., :2] = move_points(values[..., :2], affine.matrix)
        return moved

    def cropped(self, values: np.ndarray, window: Window) -> np.ndarray:
        height, width = window.size
        moved = values - np.array([window.x0, window.y0, 0], np.float32)
        points = moved[..., :2]
        moved[..., 2] *= ((points >= 0) & (points <= (width, height))).all(2)
        return moved

    def covered(self, values: np.ndarray, cover: np.ndarray) -> np.ndarray:
        height, width = cover.shape
        columns = values[..., 0].clip(0, width - 1).astype(int)
        rows = values[..., 1].clip(0, height - 1).astype(int)
        covered = values.copy()
        covered[..., 2] *= ~cover[rows, columns]
        return covered

    def joined(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        # An image whose target has no keypoints has P = 0. Its objects get unlabelled ones.
        count = max(part.shape[1] for part in parts)
        return np.concatenate([part if part.shape[1] == count else _padded(part, count) for part in parts])


def _padded(keypoints: np.ndarray, count: int) -> np.ndarray:
    return np.pad(keypoints, ((0, 0), (0, count - keypoints.shape[1]), (0, 0)))


# The fields that depend on geometry, by name. Any other is plain.
KINDS: dict[str, Field] = {"boxes": Boxes(), "masks": Masks(), "keypoints": Keypoints()}
PLAIN = Field()


def kind_of(name: str) -> Field:
    """The kind of the field with this name."""
    return KINDS.get(name, PLAIN)
