"""Matches detections to objects, in memory that grows only with their numbers.

COCO matches a cell at a time: the objects and detections of one class in one image. hotcoco holds
the IoU of every pair in a cell, so a crowded one is split first. The AP of any choice of images
follows from the resulting `Matches`.
"""

from __future__ import annotations

import gc
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

import hotcoco
import numpy as np
from pycocotools import mask as coco_mask

from detkit.data.annotations import ImageEntry
from detkit.evaluation.metrics import Kind
from detkit.structures.category import Id

MOST_PAIRS = 1 << 16  # in a block

Row = dict[str, Any]  # a COCO annotation, without ids

CROWDED = 200  # with more objects and more detections than this, a cell is taken apart
LEAST_IOU = 0.499  # COCO matches from 0.5; the rest is a margin for rounding

IOU_COUNT = 10
CELLS_AT_A_TIME = 2000  # hotcoco hands its matches over as Python lists, which are large


def nearby_blocks(detections: np.ndarray, objects: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Cut one image's detections x objects matrix into small blocks that hold all its overlaps.

    Both are boxes [N, 4] as x, y, w, h. Yields each block's rows and columns, both ascending and
    never empty. A detection is in at most one block, with every object that it touches.
    """
    centres = detections[:, :2] + detections[:, 2:] / 2
    pending = [(np.arange(len(detections)), np.arange(len(objects)))]
    while pending:
        rows, columns = pending.pop()
        pairs = len(rows) * len(columns)
        if pairs > MOST_PAIRS and len(rows) > 1:
            for half in _halves(rows, centres[rows]):
                is_near = _touches_bounds(objects[columns], detections[half])
                pending.append((half, columns[is_near]))
        elif pairs:
            yield rows, columns


def _halves(rows: np.ndarray, centres: np.ndarray) -> list[np.ndarray]:
    """Part the rows across the direction in which their centres [N, 2] spread the most."""
    axis = np.ptp(centres, axis=0).argmax()
    along_axis = rows[np.argsort(centres[:, axis])]
    return [np.sort(half) for half in np.array_split(along_axis, 2)]


def _touches_bounds(boxes: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Which of the boxes [N, 4] touch the box around all the `others`, bool [N]."""
    low = others[:, :2].min(0)
    high = (others[:, :2] + others[:, 2:]).max(0)
    starts = boxes[:, :2]
    ends = starts + boxes[:, 2:]
    return ((starts <= high) & (ends >= low)).all(1)


@dataclass(frozen=True, slots=True)
class Cell:
    """Objects and detections that can match each other, and no others."""

    image: ImageEntry
    label: int  # a position in the ground truth's categories
    objects: list[Row] = field(default_factory=list)
    detections: list[Row] = field(default_factory=list)  # by falling score


def split_if_crowded(cell: Cell, kind: Kind) -> list[Cell]:
    """Small cells in which the same matches are made, or just `cell` if it is not crowded.

    Objects stay together if one detection could match either. Keypoints match at a distance, so
    their cells stay whole.
    """
    if kind == "keypoints" or min(len(cell.objects), len(cell.detections)) <= CROWDED:
        return [cell]

    is_crowd = np.array([row["iscrowd"] for row in cell.objects], bool)
    groups = _Groups(len(cell.objects))
    candidates: list[list[int]] = [[] for _ in cell.detections]
    regions: list[list[int]] = [[] for _ in cell.detections]
    for detection, objects in _possible_matches(cell, kind, is_crowd):
        rivals = objects[~is_crowd[objects]].tolist()
        groups.join(rivals)
        candidates[detection] = rivals[:1]  # one stands for its whole group
        regions[detection] = objects[is_crowd[objects]].tolist()

    objects_by_group: dict[int, set[int]] = defaultdict(set)
    for position in np.flatnonzero(~is_crowd).tolist():
        objects_by_group[groups.of(position)].add(position)

    detections_by_group: dict[int, list[Row]] = defaultdict(list)
    for position, row in enumerate(cell.detections):
        # One that can match no object is a group by itself, with a number that no object has.
        group = groups.of(candidates[position][0]) if candidates[position] else -1 - position
        detections_by_group[group].append(row)
        # A crowd region is never used up and never counted, so each part can have a copy.
        objects_by_group[group].update(regions[position])

    parts = []
    for group, positions in objects_by_group.items():
        own_objects = [cell.objects[position] for position in sorted(positions)]
        parts.append(replace(cell, objects=own_objects, detections=detections_by_group[group]))
    return parts


def _possible_matches(cell: Cell, kind: Kind, is_crowd: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """A detection's position, with those of the objects that it overlaps enough to match."""
    detection_shapes, detection_boxes = _shapes_and_boxes(cell.detections, kind)
    object_shapes, object_boxes = _shapes_and_boxes(cell.objects, kind)
    for rows, columns in nearby_blocks(detection_boxes, object_boxes):
        iou = coco_mask.iou(
            [detection_shapes[row] for row in rows],
            [object_shapes[column] for column in columns],
            is_crowd[columns].astype(np.uint8),
        )
        for row, overlaps in zip(rows.tolist(), iou >= LEAST_IOU, strict=True):
            yield row, columns[overlaps]


def _shapes_and_boxes(rows: list[Row], kind: Kind) -> tuple[list[Any], np.ndarray]:
    """What the IoU is measured on, and the box [N, 4] around each."""
    if kind == "segm":
        masks = [row["segmentation"] for row in rows]
        return masks, coco_mask.toBbox(masks)
    boxes = [row["bbox"] for row in rows]
    return boxes, np.array(boxes, np.float64)


class _Groups:
    """Disjoint sets of the numbers below `count`, which start each by itself (union-find)."""

    def __init__(self, count: int) -> None:
        self._parents = list(range(count))

    def of(self, member: int) -> int:
        """The member that stands for this one's group."""
        parents = self._parents
        while parents[member] != member:
            parents[member] = parents[parents[member]]
            member = parents[member]
        return member

    def join(self, members: list[int]) -> None:
        for member in members[1:]:
            self._parents[self.of(member)] = self.of(members[0])


class Matches(NamedTuple):
    """D detections, in any order, and the N objects that count. Images and classes are positions."""

    scores: np.ndarray  # [D], all different
    images: np.ndarray  # [D]
    classes: np.ndarray  # [D]
    is_matched: np.ndarray  # bool [D, IoUs]
    is_ignored: np.ndarray  # bool [D, IoUs]
    object_images: np.ndarray  # [N]
    object_classes: np.ndarray  # [N]

    @classmethod
    def join(cls, parts: Sequence[Matches]) -> Matches:
        """The detections and objects of all parts."""
        return cls(*map(np.concatenate, zip(_of_cells([], [], {}), *parts, strict=True)))


def read_matches(coco_eval: hotcoco.COCOeval, cells: Sequence[Cell], image_positions: Mapping[Id, int]) -> Matches:
    """Read the matches of `coco_eval`, whose images are the `cells`, numbered from 1.

    hotcoco hands them over only whole, as Python lists for each of four area ranges. Matching again,
    a few cells at a time and for one range, builds a quarter of those lists and holds few at once.
    """
    coco_eval.params.area_rng = coco_eval.params.area_rng[:1]
    coco_eval.params.area_rng_lbl = coco_eval.params.area_rng_lbl[:1]
    numbers = [number for number, cell in enumerate(cells, 1) if cell.objects]

    parts = [_of_cells([cell for cell in cells if not cell.objects], [], image_positions)]
    with _without_collections():
        for first in range(0, len(numbers), CELLS_AT_A_TIME):
            coco_eval.params.img_ids = numbers[first : first + CELLS_AT_A_TIME]
            coco_eval.evaluate()
            evaluated = [row for row in coco_eval.eval_imgs if row]
            parts.append(_of_cells([cells[row["image_id"] - 1] for row in evaluated], evaluated, image_positions))
    return Matches.join(parts)


def _of_cells(cells: Sequence[Cell], evaluated: Sequence[dict[str, Any]], image_positions: Mapping[Id, int]) -> Matches:
    """`evaluated` are COCOeval's for each cell. There are none for cells without objects, where nothing matches."""
    images = np.array([image_positions[cell.image.id] for cell in cells], np.int64)
    classes = np.array([cell.label for cell in cells], np.int64)
    scores = np.array([row["score"] for cell in cells for row in cell.detections], np.float64)
    detections = np.array([len(cell.detections) for cell in cells], np.int64)

    objects = np.zeros(len(cells), np.int64)
    is_matched = is_ignored = np.zeros((len(scores), IOU_COUNT), bool)
    if evaluated:
        objects[:] = [row["gtIgnore"].count(False) for row in evaluated]
        is_matched = _flags(evaluated, "dtMatched")
        is_ignored = _flags(evaluated, "dtIgnore")

    return Matches(
        scores,
        images.repeat(detections),
        classes.repeat(detections),
        is_matched,
        is_ignored,
        object_images=images.repeat(objects),
        object_classes=classes.repeat(objects),
    )


def _flags(evaluated: Sequence[dict[str, Any]], key: str) -> np.ndarray:
    """Each cell's lists [IoUs, detections] -> bool [D, IoUs]."""
    by_iou = [bytes(chain.from_iterable(row[key][iou] for row in evaluated)) for iou in range(IOU_COUNT)]
    return np.stack([np.frombuffer(flags, bool) for flags in by_iou], axis=1)


@contextmanager
def _without_collections() -> Iterator[None]:
    """So many new lists would make Python search all detections for cycles, which takes ten times as long."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
