"""Detects in a large image tile by tile, and merges the objects that several tiles have seen.

1. A detection that a tile's edge cuts is dropped if another tile sees all of it, and more.
2. Detections in two tiles are one object if they agree in the part that both tiles see.
3. An object is its best detection, plus what the others add beyond that one's tile.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, count, groupby
from typing import NamedTuple

import numpy as np

from detkit.config.model import InputConfig, TilesConfig
from detkit.data.transforms.geometry import tile_windows, tiles_of, touches_window
from detkit.inference.backend import Found, ImageDetector, mean_losses
from detkit.inference.fusion import after_nms, box_iou, surest_keypoints
from detkit.inference.mosaic import Mosaic
from detkit.inference.predictions import Masks, Prediction
from detkit.progress import progress_bar
from detkit.structures.instances import Sample
from detkit.structures.masks import Bitmap, Size, Window

UNSCALED = InputConfig(tiles=TilesConfig(scale=1))  # the back end resizes each tile
SAME_IOU = 0.5
EDGE = 0.005  # of a tile's side: a box that ends this near to the edge may go on beyond it
_INWARD = np.array([1, 1, -1, -1])  # the direction in which x0, y0, x1 and y1 shrink a box


class Tiled(ImageDetector):
    """Runs `detector` on overlapping tiles of each image."""

    def __init__(self, detector: ImageDetector, config: TilesConfig) -> None:
        self.model = detector.model
        self.is_training = detector.is_training
        self.growth = detector.growth
        self._detector = detector
        self._config = config

    def __call__(self, samples: Iterable[Sample], threshold: float) -> Iterator[Found]:
        # A loop's variable would keep each large image in memory while the next is decoded.
        return map(partial(self._in_image, threshold), count(), samples)

    def passes(self, size: Size) -> int:
        return sum(self._detector.passes(window.size) for window in tile_windows(size, self._config))

    def _in_image(self, threshold: float, index: int, sample: Sample) -> Found:
        box_head = self.model.config.box_head
        windows = tile_windows(sample.size, self._config)
        image: object = sample.image
        mosaic = image if isinstance(image, Mosaic) else None
        used: list[Window] = []

        def tiles() -> Iterator[Sample]:
            for window in progress_bar("tiles", windows, leave=False, delay=3):
                # One is needed in any case, for an empty Prediction with the model's fields.
                if not mosaic or mosaic.has_data(window) or (window is windows[-1] and not used):
                    used.append(window)
                    yield from tiles_of(sample, [window], UNSCALED)

        # A piece of an object may score under the threshold, and still belong to it.
        by_tile = []
        for tile in self._detector(tiles(), min(threshold, box_head.score_threshold)):
            by_tile.append(replace(tile, prediction=_compact(tile.prediction, threshold)) if mosaic else tile)
        by_tile.sort(key=lambda tile: tile.index)

        found = [tile.prediction for tile in by_tile]
        if mosaic and len(used) == 1 and not mosaic.has_data(used[0]):
            found = [found[0][:0]]
        merged = merge_tiles(found, used, sample.size, box_head.nms_iou)
        losses = mean_losses([tile.losses for tile in by_tile[:: self._detector.batch_size]])  # one for each batch
        return Found(index, merged.above(threshold), losses)


class TiledInMosaics(ImageDetector):
    """Runs `detector` on the tiles of each mosaic, and on any other image whole."""

    def __init__(self, detector: ImageDetector, config: TilesConfig) -> None:
        self.model = detector.model
        self.growth = detector.growth
        self._whole, self._tiled = detector, Tiled(detector, config)

    def __call__(self, samples: Iterable[Sample], threshold: float) -> Iterator[Found]:
        done = 0
        for is_mosaic, group in groupby(samples, lambda sample: isinstance(sample.image, Mosaic)):
            first = done
            for found in (self._tiled if is_mosaic else self._whole)(group, threshold):
                done += 1
                yield replace(found, index=first + found.index)


def _compact(found: Prediction, threshold: float) -> Prediction:
    """What to keep of one of a mosaic's thousands of tiles: masks as bits, and only the weak pieces at its edge."""
    margin = max(2, EDGE * max(found.size))
    view = np.array([0, 0, *found.size[::-1]]) + margin * _INWARD
    found = found[(found.scores > threshold) | ~_is_inside(found.boxes, view)]
    if found.masks is None:
        return found
    makers = [partial(_unpacked, mask.x0, mask.y0, mask.pixels.shape, np.packbits(mask.pixels)) for mask in found.masks]
    return replace(found, masks=Masks(makers, found.size))


def _unpacked(x0: int, y0: int, shape: tuple[int, ...], bits: np.ndarray) -> Bitmap:
    return Bitmap(x0, y0, np.unpackbits(bits, count=shape[0] * shape[1]).reshape(shape).view(bool))


class _Link(NamedTuple):
    """Two detections that may be one object, by their rows among all tiles' detections."""

    rank: float  # lowest for the surest pair
    first: int
    second: int


def merge_tiles(found: Sequence[Prediction], windows: Sequence[Window], size: Size, nms_iou: float) -> Prediction:
    """One Prediction for an image of `size`, from one for each window, in that window's pixels."""
    if windows[0].size == size:
        return found[0]

    views = _views(windows, size)
    tile_boxes = np.array(windows)
    neighbours = [np.flatnonzero(touches_window(tile_boxes, window)) for window in windows]
    by_tile = []
    for tile, (prediction, window) in enumerate(zip(found, windows, strict=True)):
        in_image = _in_image_pixels(prediction, window, size)
        by_tile.append(_without_cut_copies(in_image, views[tile], views[neighbours[tile]]))

    detections = _concatenate(by_tile)
    tile_of_row = np.repeat(np.arange(len(by_tile)), [len(part.boxes) for part in by_tile])
    groups = _group(_links(by_tile, tile_boxes, neighbours), tile_of_row)

    view_of_row = views[tile_of_row]
    objects = [_contributing_rows(group, detections, view_of_row) for group in groups]
    return after_nms(_fuse(detections, objects), nms_iou)


def _views(windows: Sequence[Window], size: Size) -> np.ndarray:
    """The box in which each tile sees objects uncut, [tiles, 4].

    It ends a margin before the tile's edge, except at the image's border, where it has no end.
    """
    height, width = size
    tile_boxes = np.array(windows, np.float32)
    margin = max(2, EDGE * max(windows[0].size))

    is_at_border = tile_boxes == (0, 0, width, height)
    endless = (-np.inf, -np.inf, np.inf, np.inf)
    return np.where(is_at_border, endless, tile_boxes + margin * _INWARD)


def _is_inside(boxes: np.ndarray, views: np.ndarray) -> np.ndarray:
    """Both [..., 4] -> bool [...]."""
    return ((boxes - views) * _INWARD >= 0).all(-1)


def _in_image_pixels(prediction: Prediction, window: Window, size: Size) -> Prediction:
    x, y = window.x0, window.y0
    boxes = prediction.boxes + np.array([x, y, x, y], np.float32)

    masks = None
    if prediction.masks is not None:
        masks = Masks((partial(_moved_mask, make, x, y) for make in prediction.masks.makers), size)

    keypoints = None
    if prediction.keypoints is not None:
        keypoints = prediction.keypoints + np.array([x, y, 0], np.float32)

    return replace(prediction, size=size, boxes=boxes, masks=masks, keypoints=keypoints)


def _moved_mask(make: Callable[[], Bitmap], x: int, y: int) -> Bitmap:
    return make().moved(x, y)


def _without_cut_copies(prediction: Prediction, view: np.ndarray, views: np.ndarray) -> Prediction:
    """Keep the detections that a tile's `view` [4] has uncut, and those that none of the `views` [tiles, 4] has."""
    in_view = _is_inside(prediction.boxes[:, None], views)  # [N, tiles]
    return prediction[_is_inside(prediction.boxes, view) | ~in_view.any(1)]


def _concatenate(parts: Sequence[Prediction]) -> Prediction:
    makers = [make for part in parts if part.masks for make in part.masks.makers]
    keypoints = [part.keypoints for part in parts if part.keypoints is not None]
    return Prediction(
        size=parts[0].size,
        boxes=np.concatenate([part.boxes for part in parts]),
        scores=np.concatenate([part.scores for part in parts]),
        labels=np.concatenate([part.labels for part in parts]),
        names=[name for part in parts for name in part.names],
        masks=None if parts[0].masks is None else Masks(makers, parts[0].size),
        best_score=max(part.best_score for part in parts),
        keypoints=np.concatenate(keypoints) if keypoints else None,
        skeleton=parts[0].skeleton,
        cut_score=max(part.cut_score for part in parts),
    )


def _links(by_tile: Sequence[Prediction], tile_boxes: np.ndarray, neighbours: Sequence[np.ndarray]) -> Iterator[_Link]:
    """The pairs of one class that agree in the region which both of their tiles cover."""
    first_row = [0, *accumulate(len(part.boxes) for part in by_tile)]
    pairs = ((tile, other) for tile, near in enumerate(neighbours) for other in near[near > tile].tolist())
    for tile, other_tile in pairs:
        one, other = by_tile[tile], by_tile[other_tile]
        if not (one and other):
            continue

        low = np.maximum(tile_boxes[tile, :2], tile_boxes[other_tile, :2]).astype(np.float32)
        high = np.minimum(tile_boxes[tile, 2:], tile_boxes[other_tile, 2:]).astype(np.float32)
        shared = np.tile(low, 2), np.tile(high, 2)
        iou = box_iou(one.boxes.clip(*shared), other.boxes.clip(*shared))
        rank = -iou * np.minimum.outer(one.scores, other.scores)
        is_same_class = one.labels[:, None] == other.labels
        for row, column in np.argwhere((iou > SAME_IOU) & is_same_class):
            yield _Link(rank[row, column], first_row[tile] + row, first_row[other_tile] + column)


def _group(links: Iterable[_Link], tile_of_row: np.ndarray) -> list[list[int]]:
    """Each object's rows, joining the surest links first. Two detections of one tile are never joined."""
    group_of_row = [[row] for row in range(len(tile_of_row))]
    for link in sorted(links):
        one, other = group_of_row[link.first], group_of_row[link.second]
        if set(tile_of_row[one]).isdisjoint(tile_of_row[other]):
            joined = one + other
            for row in joined:
                group_of_row[row] = joined
    return [group for row, group in enumerate(group_of_row) if group[0] == row]


def _contributing_rows(group: list[int], detections: Prediction, view_of_row: np.ndarray) -> list[int]:
    """The group's best detection, followed by those that reach beyond its tile's view."""
    best, *others = sorted(group, key=lambda row: -detections.scores[row])
    beyond = [row for row in others if not _is_inside(detections.boxes[row], view_of_row[best])]
    return [best, *beyond]


def _fuse(detections: Prediction, objects: Sequence[list[int]]) -> Prediction:
    """One detection for each object's rows. Its score and class are the first row's."""
    best = detections[[rows[0] for rows in objects]]

    enclosing = [_enclosing_box(detections.boxes[rows]) for rows in objects]
    boxes = np.array(enclosing, np.float32).reshape(-1, 4)

    masks = None
    if detections.masks is not None:
        makers = detections.masks.makers
        masks = Masks((partial(_union, [makers[row] for row in rows]) for rows in objects), detections.size)

    keypoints = None
    if detections.keypoints is not None:
        keypoints = np.empty_like(detections.keypoints[: len(objects)])
        for index, rows in enumerate(objects):
            keypoints[index] = surest_keypoints(detections.keypoints[rows])

    return replace(best, boxes=boxes, masks=masks, keypoints=keypoints)


def _enclosing_box(boxes: np.ndarray) -> np.ndarray:
    """[N, 4] -> [4]."""
    return np.concatenate([boxes[:, :2].min(0), boxes[:, 2:].max(0)])


def _union(makers: Sequence[Callable[[], Bitmap]]) -> Bitmap:
    pieces = [make() for make in makers]
    extents = np.array([piece.extent() for piece in pieces])
    window = Window(*_enclosing_box(extents).tolist())

    pixels = np.zeros(window.size, bool)
    for piece in pieces:
        x0, y0, x1, y1 = piece.moved(-window.x0, -window.y0).extent()
        pixels[y0:y1, x0:x1] |= piece.pixels
    return Bitmap(window.x0, window.y0, pixels)
