"""Merges the objects that several tiles of one image have seen.

1. A detection that a tile's edge cuts is dropped if another tile has all of it in view, and more.
2. Detections in two tiles are one object if they agree in the part that both tiles see.
3. An object is its best detection, and what the others add beyond that one's tile.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, combinations
from typing import Any

import numpy as np
import torch
from torchvision.ops import batched_nms, box_iou

from detkit.inference.predictions import Masks, Prediction
from detkit.structures.masks import Bitmap, Size, Window

SAME_IOU = 0.5
EDGE = 0.005  # of a tile's side: a box that ends this near to the edge may go on beyond it


def merge_tiles(found: Sequence[Prediction], windows: Sequence[Window], size: Size, nms_iou: float) -> Prediction:
    """`found` are in their `windows`' own pixels."""
    if len(found) == 1:
        return found[0]
    frames, margin = np.array(windows, np.float32), max(2, EDGE * max(windows[0].size))
    # A tile's view ends a margin before its edge, except at the image's border.
    views = np.where(frames == (0, 0, size[1], size[0]), (-np.inf,) * 2 + (np.inf,) * 2, frames + margin * _INWARD)
    moved = (_moved(one, window, size) for one, window in zip(found, windows, strict=True))
    parts = [one.take(np.flatnonzero(_is_needed(one.boxes, tile, views))) for tile, one in enumerate(moved)]
    whole, tiles = _joined(parts), np.repeat(np.arange(len(parts)), [len(part.boxes) for part in parts])
    objects = [_extent(group, whole, views[tiles]) for group in _groups(sorted(_links(parts, frames)), tiles)]
    merged = whole.take(np.array([rows[0] for rows in objects], np.int64))
    corners = [np.r_[whole.boxes[rows, :2].min(0), whole.boxes[rows, 2:].max(0)] for rows in objects]
    masks = whole.masks and Masks(partial(_union, [whole.masks.makers[row] for row in rows]) for rows in objects)
    merged = replace(merged, boxes=np.array(corners, np.float32).reshape(-1, 4), masks=masks)
    if whole.keypoints is not None and merged.keypoints is not None:
        for points, rows in zip(merged.keypoints, objects, strict=True):  # each from the tile that is surest of it
            points[:] = np.take_along_axis(whole.keypoints[rows], whole.keypoints[rows][..., 2:].argmax(0)[None], 0)[0]
    columns = (torch.from_numpy(column) for column in (merged.boxes, merged.scores, merged.labels))
    return merged.take(batched_nms(*columns, nms_iou).numpy())


_INWARD = np.array([1, 1, -1, -1])


def _moved(found: Prediction, window: Window, size: Size) -> Prediction:
    masks = found.masks and Masks(partial(_moved_mask, make, window) for make in found.masks.makers)
    keypoints = None if found.keypoints is None else found.keypoints + np.array([*window[:2], 0], np.float32)
    boxes = found.boxes + np.array(window[:2] * 2, np.float32)
    return replace(found, size=size, boxes=boxes, masks=masks, keypoints=keypoints)


def _moved_mask(make: Callable[[], Bitmap], window: Window) -> Bitmap:
    return make().moved(window.x0, window.y0)


def _is_inside(boxes: np.ndarray, views: np.ndarray) -> np.ndarray:
    """Both [..., 4] -> bool [...]."""
    return ((boxes - views) * _INWARD >= 0).all(-1)


def _is_needed(boxes: np.ndarray, tile: int, views: np.ndarray) -> np.ndarray:
    in_view = _is_inside(boxes[:, None], views)
    return in_view[:, tile] | ~in_view.any(1)


def _joined(parts: Sequence[Prediction]) -> Prediction:
    names = ("boxes", "scores", "labels", *(() if parts[0].keypoints is None else ("keypoints",)))
    columns: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
    makers = [make for part in parts if part.masks for make in part.masks.makers]
    return replace(
        parts[0],
        **columns,
        names=[name for part in parts for name in part.names],
        masks=None if parts[0].masks is None else Masks(makers),
        best_score=max(part.best_score for part in parts),
    )


def _links(parts: Sequence[Prediction], frames: np.ndarray) -> Iterator[tuple[float, int, int]]:
    """The pairs that may be one object, by their rows among all detections. The surest have the lowest rank."""
    firsts = [0, *accumulate(len(part.boxes) for part in parts)]
    for one, other in combinations([tile for tile, part in enumerate(parts) if len(part.boxes)], 2):
        low, high = np.maximum(frames[one, :2], frames[other, :2]), np.minimum(frames[one, 2:], frames[other, 2:])
        if (low < high).all():
            seen = (
                torch.from_numpy(parts[tile].boxes.clip(np.r_[low, low], np.r_[high, high])) for tile in (one, other)
            )
            iou = box_iou(*seen).nan_to_num(0).numpy()
            rank = -iou * np.minimum.outer(parts[one].scores, parts[other].scores)
            for row, column in np.argwhere((iou > SAME_IOU) & (parts[one].labels[:, None] == parts[other].labels)):
                yield rank[row, column], firsts[one] + row, firsts[other] + column


def _groups(links: Sequence[tuple[float, int, int]], tiles: np.ndarray) -> list[list[int]]:
    """Each object's rows. What one tile has told apart stays apart."""
    groups = [[row] for row in range(len(tiles))]
    for _, one, other in links:
        if set(tiles[groups[one]]).isdisjoint(tiles[groups[other]]):
            joined = groups[one] + groups[other]
            for row in joined:
                groups[row] = joined
    return [group for row, group in enumerate(groups) if group[0] == row]


def _extent(group: list[int], whole: Prediction, views: np.ndarray) -> list[int]:
    """The rows that make up an object, the best first."""
    best, *others = sorted(group, key=lambda row: -whole.scores[row])
    return [best, *(row for row in others if not _is_inside(whole.boxes[row], views[best]))]


def _union(makers: Sequence[Callable[[], Bitmap]]) -> Bitmap:
    pieces = [make() for make in makers]
    extents = np.array([piece.extent() for piece in pieces])
    window = Window(*extents[:, :2].min(0).tolist(), *extents[:, 2:].max(0).tolist())
    pixels = np.zeros(window.size, bool)
    for piece, (x0, y0, x1, y1) in zip(pieces, extents - window[:2] * 2, strict=True):
        pixels[y0:y1, x0:x1] |= piece.pixels
    return Bitmap(window.x0, window.y0, pixels)
