"""Works out what a results file means by its ids and its boxes, from how well each reading fits the labels.

Programs number images and classes in their own ways, and many label formats have no ids at all.
The plain reading holds unless another fits so much better that no bad model would do that by chance.
"""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np
from pycocotools import mask as coco_mask

from detkit.data.annotations import Annotations, ImageEntry
from detkit.data.checks.box_convention import OTHER_FORMATS
from detkit.data.formats.common.builder import as_xywh
from detkit.errors import DataError, abridge
from detkit.evaluation.outcomes import Outcomes, rows_by_value
from detkit.evaluation.scoring import CocoResult
from detkit.structures.category import Id

log = logging.getLogger(__name__)

FORMATS = {"xywh": "[x, y, width, height]"} | OTHER_FORMATS
BY_ID, BY_STEM, BY_NUMBER = "its id", "its file's name", "the number in its file's name"

# A fit is measured as in `_fit`.
DECISIVE_FIT = 3  # one nearly exact box, or a few good ones
CHANCE_FIT = 0.02  # for each box
CENTRES_FIT = 1.2  # for each box: an IoU of 0.85, since boxes that are merely shifted fit better as centres too
ODDS = 3  # a reading must gain this many times as much as it loses
SURE_SHARE = 0.9  # of the detections on objects, that have the right class
MOST_MISPLACED = 0.02  # of the images, if their ids are a guess


class Reading(NamedTuple):
    """One way to understand the image ids and the boxes of a results file."""

    numbering: str  # what names an image
    images: Mapping[Id, int]  # positions in the labels' images
    format: str = "xywh"
    in_fractions: bool = False

    def boxes(self, written: np.ndarray, image: ImageEntry) -> np.ndarray:
        """Boxes [N, 4] as x, y, width and height in pixels."""
        boxes = as_xywh(written, self.format)
        return boxes * np.tile(image.size[::-1], 2) if self.in_fractions and image.size else boxes

    @property
    def has_coco_boxes(self) -> bool:
        return self.format == "xywh" and not self.in_fractions

    def describe_boxes(self) -> str:
        return FORMATS[self.format] + (" in fractions of the image" if self.in_fractions else "")


def choose_reading(
    ids: Collection[Id], sample: Mapping[Id, np.ndarray], truth: Annotations, are_named: bool, has_boxes: bool
) -> Reading:
    """The reading of a file with these image `ids`, from a `sample` of its surest boxes [N, 4] by image id.

    If its rows `are_named`, the ids are the labels' already. Unless it `has_boxes`, the sample's are those
    around its masks or keypoints. Raises a DataError if the ids fit the labels' images in no way that is sure.
    """
    numberings = _numberings(truth, are_named)
    possible = {name: images for name, images in numberings.items() if all(id in images for id in ids)}
    if not possible or not sample:  # the caller names the first row at fault
        return Reading(*max(numberings.items(), key=lambda item: sum(id in item[1] for id in ids)))

    may_be_fractions = has_boxes and all((abs(boxes) < 2).all() for boxes in sample.values())
    readings = [
        Reading(name, images, format, in_fractions)
        for name, images in possible.items()
        for in_fractions in ((False, True) if may_be_fractions else (False,))
        for format in (FORMATS if has_boxes else ["xywh"])
    ]
    reading = _best_fitting(readings, sample, truth)
    if not are_named and not (reading.numbering == BY_ID and truth.states_image_ids):
        _require_right_images(reading, sample, truth)
        level = logging.WARNING if truth.states_image_ids else logging.INFO
        log.log(level, "each image_id is read as %s", reading.numbering.replace("its", "the image's"))
    if not reading.has_coco_boxes:
        log.warning("the detections' boxes are read as %s, since only so they fit the labels", reading.describe_boxes())
    return reading


def _numberings(truth: Annotations, are_named: bool) -> dict[str, dict[Id, int]]:
    """The images' positions under each way to name them, the plain one first."""

    def positions(keys_of: Callable[[PureWindowsPath], Iterable[Id]]) -> dict[Id, int]:
        found: dict[Id, set[int]] = defaultdict(set)
        for position, image in enumerate(truth.images):
            for key in keys_of(PureWindowsPath(image.path or image.file_name)):  # it takes either slash
                found[key].add(position)
        return {key: min(namesakes) for key, namesakes in found.items() if len(namesakes) == 1}

    by_id = {BY_ID: {image.id: position for position, image in enumerate(truth.images)}}
    if are_named:
        return by_id
    # Ultralytics writes the stem, as a number if it is one.
    by_stem = {BY_STEM: positions(lambda file: [file.name, file.stem, *map(int, re.findall(r"^\d+$", file.stem))])}
    by_number = {BY_NUMBER: positions(lambda file: map(int, re.findall(r"\d+", file.stem)[-1:]))}
    return (by_id | by_stem if truth.states_image_ids else by_stem | by_id) | by_number


def _first_entries(truth: Annotations) -> list[int]:
    """For each image, the position of the entry that has its objects: its own, unless it is another's copy."""
    firsts = {copy.id: position for position, image in enumerate(truth.images) for copy in image.copies}
    return [firsts.get(image.id, position) for position, image in enumerate(truth.images)]


def _fit(boxes: np.ndarray, objects: np.ndarray) -> np.ndarray:
    """How hard each of the objects [M, 4] is to hit by chance as closely as one of the boxes [N, 4] does, [M].

    It is 0 up to an IoU of 0.5, 1.6 at 0.9, and 3.9 from 0.99.
    """
    if not len(objects):
        return np.zeros(0)
    iou = coco_mask.iou(boxes, objects, np.zeros(len(objects), np.uint8)).max(0)
    return -np.log(2 * (1 - np.nan_to_num(iou).clip(0.5, 0.99)))


def _best_fitting(readings: Sequence[Reading], sample: Mapping[Id, np.ndarray], truth: Annotations) -> Reading:
    """The first of the readings, unless another fits decisively better."""
    rows_by_image = rows_by_value(truth.objects.image, len(truth.images))
    firsts = _first_entries(truth)
    fits = np.zeros((len(readings), len(sample)))
    for row, reading in enumerate(readings):
        for column, (id, written) in enumerate(sample.items()):
            image = reading.images[id]
            objects = truth.objects.boxes[rows_by_image[firsts[image]]]
            fits[row, column] = _fit(reading.boxes(written, truth.images[image]), objects).sum()

    box_count = sum(map(len, sample.values()))
    best = int(fits.sum(1).argmax())
    gains = fits[best] - fits[0]
    if gains.clip(min=0).sum() <= -ODDS * gains.clip(max=0).sum() + DECISIVE_FIT + CHANCE_FIT * box_count:
        return readings[0]

    reading = readings[best]
    if reading.format == "cxcywh" and not reading.in_fractions and fits[best].sum() < CENTRES_FIT * box_count:
        log.warning("the boxes would fit better as %s; if they are, write them as COCO's", reading.describe_boxes())
        return _best_fitting([other for other in readings if other.format != "cxcywh"], sample, truth)
    return reading


def _require_right_images(reading: Reading, sample: Mapping[Id, np.ndarray], truth: Annotations) -> None:
    """A file's name is trusted unless the boxes speak against it, and any other guess only if they bear it out."""
    firsts = _first_entries(truth)
    own = np.zeros(len(sample))
    best = np.zeros(len(sample))
    for row, (id, written) in enumerate(sample.items()):
        image = reading.images[id]
        fits = _fit(reading.boxes(written, truth.images[image]), truth.objects.boxes)
        by_image = np.bincount(truth.objects.image, fits, len(truth.images))
        own[row], best[row] = by_image[firsts[image]], by_image.max()

    misplaced = (best > 2 * own + DECISIVE_FIT).mean()
    if reading.numbering == BY_STEM:
        is_sure = misplaced <= 0.5
    else:
        is_sure = len(truth.images) == 1 or (misplaced <= MOST_MISPLACED and (own > 0).mean() > 0.5)
    if not is_sure:
        cause = "has other image ids" if truth.states_image_ids else "has no image ids of its own"
        what = f"{truth.path} {cause}, and the detections' boxes do not show which image an image_id means"
        fix = "give each row its image's file_name, or give --data the COCO file that the ids are from"
        raise DataError(what, fix=fix)


def with_dataset_categories(results: list[CocoResult], truth: Annotations, path: Path) -> list[CocoResult]:
    """The results with the labels' category ids, if the file `path` counts its classes in another way.

    Raises a DataError if it does, but the objects under the detections leave open in which.
    """
    ids = {result.category for result in results}
    # Roboflow lists a category 0 without objects, which is no class.
    classes = {id: name for id, name in truth.categories.items() if id != 0 or truth.class_counts()[name]}
    is_coco = truth.states_image_ids and truth.states_category_ids
    if not ids or (is_coco and ids <= {*classes, *truth.merged_ids}):
        return results

    votes = _votes(results, truth)

    def agreeing(mapping: Mapping[Id, Id]) -> Counter[tuple[Id, Id]]:
        return Counter({(id, true): count for (id, true), count in votes.items() if mapping.get(id) == true})

    def strays(mapping: Mapping[Id, Id]) -> int:
        return sum(mapping.get(id) not in classes for id in ids)

    written = {id: id for id in truth.categories} | truth.merged_ids
    listed = classes | {id: truth.categories[into] for id, into in truth.merged_ids.items()}
    countings = _countings(listed, by_name=not truth.states_category_ids)
    mappings: list[dict[Id, Id]] = [written]
    mappings += [{number: written[id] for number, id in counting.items()} for counting in countings]
    best = max(mappings, key=lambda mapping: (agreeing(mapping).total(), -strays(mapping)))
    wins, losses = (agreeing(best) - agreeing(written)).total(), (agreeing(written) - agreeing(best)).total()
    is_tighter = strays(best) < strays(written) and wins >= ODDS * losses
    is_sure = strays(best) <= strays(written) and wins > ODDS * losses
    is_sure &= agreeing(best).total() >= SURE_SHARE * votes.total()

    if not truth.states_category_ids:
        _require_right_classes(best, votes, truth, path)
    elif is_coco and is_tighter and wins and not is_sure:
        fix = f"write the dataset's own category ids ({abridge(truth.categories)}), not the model's labels"
        raise DataError(f"the detections' category ids ({abridge(ids)}) are not those of {truth.path}", path, fix)
    elif not is_sure and (is_coco or not is_tighter):
        return results

    if best is not written or not truth.states_category_ids:
        pairs = (f"{id} as {truth.categories[true]}" for id, true in best.items() if id in ids)
        log.warning("the category ids are read as they fit the labels: %s", abridge(pairs))
    # An id that this counting lacks must not fall to the class that has it in the labels.
    return [replace(result, category=best.get(result.category, f"{result.category} ")) for result in results]


def _countings(classes: Mapping[Id, str], by_name: bool) -> list[Mapping[int, Id]]:
    """The usual other ways to number the classes, as their ids in the labels by those numbers."""
    numbers = sorted(id for id in classes if isinstance(id, int))
    orders: list[Sequence[Id]] = [numbers, list(classes)]
    if by_name:
        orders.append(sorted(classes, key=classes.__getitem__))
    shifted = [{id + shift: id for id in numbers} for shift in (1, -1)]
    return [*shifted, *(dict(enumerate(order, first)) for order in orders for first in (0, 1))]


def _votes(results: Sequence[CocoResult], truth: Annotations) -> Counter[tuple[Id, Id]]:
    """How many objects of each of the labels' categories a detection of each id lies on."""
    surest = sorted(results, key=lambda result: -result.score)[: 2 * len(truth.objects)]
    objects = replace(truth.objects, category=np.zeros_like(truth.objects.category))
    as_one_class = replace(truth, categories={0: ""}, objects=objects)
    outcomes = Outcomes.of(as_one_class, [replace(result, category=0) for result in surest])

    ids = list(truth.categories)
    rows = np.flatnonzero(outcomes.is_true_positive)
    return Counter((surest[row].category, ids[truth.objects.category[outcomes.objects[row]]]) for row in rows)


def _require_right_classes(
    mapping: Mapping[Id, Id], votes: Counter[tuple[Id, Id]], truth: Annotations, path: Path
) -> None:
    """Each id must lie most often on the class that it is taken for."""
    for (id, true), count in votes.most_common():
        if count > votes[id, mapping.get(id, "")]:
            what = (
                f"{truth.path} has no category ids of its own, and the detections' are in no usual order: "
                f"{id} lies most often on {truth.categories[true]!r}"
            )
            raise DataError(what, path, "give each row its class's name as `category`")
