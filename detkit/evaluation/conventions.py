"""Checks that a results file means by its boxes and its ids what the labels mean.

A file is always scored as it is written. It is refused if another usual reading fits the labels
far better, since its AP would then be low without the model being at fault.
"""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import numpy as np

from detkit.data.annotations import Annotations, ImageEntry
from detkit.data.checks.box_convention import OTHER_FORMATS
from detkit.data.formats.common.builder import as_xywh
from detkit.errors import DataError, abridge
from detkit.evaluation.matching import CocoResult, Pairs, overlapping_pairs, ranked
from detkit.structures.category import Id

log = logging.getLogger(__name__)

CLOSE_IOU = 0.7  # a box is seldom this close to an object by chance
FITTING_SHARE = 0.25  # of the surest detections; if so many are close to an object, a reading fits
MANY_OBJECTS = 20  # that only another reading finds. That is no chance, even with a weak model


def images_by_stem(images: Sequence[ImageEntry]) -> dict[Id, ImageEntry]:
    """The images by the ids that Ultralytics and YOLOv5 give them: the file's stem, as a number if it is one."""
    keyed: list[tuple[Id, ImageEntry]] = []
    for image in images:
        file = PureWindowsPath(image.path or image.file_name)  # it takes either slash
        keys: set[Id] = {file.name, file.stem, int(file.stem) if file.stem.isdecimal() else file.stem}
        keyed += [(key, image) for key in keys]
    uses = Counter(key for key, _ in keyed)
    return {key: image for key, image in keyed if uses[key] == 1}


class ConventionCheck:
    """Compares the surest detections of the file `path` with the labels. Each check may raise a DataError."""

    def __init__(self, results: Sequence[CocoResult], truth: Annotations, path: Path) -> None:
        covered = {result.image for result in results}
        is_covered = np.array([image.id in covered for image in truth.images])
        count = int(is_covered[truth.objects.image].sum())

        self._truth = truth.with_objects(~truth.objects.crowd)
        self._path = path
        self._ids = {result.category for result in results}
        self._surest = ranked(results)[:count]
        self._pairs = self._close_pairs(self._surest)

    def check_boxes(self) -> None:
        boxes = np.array([result.box for result in self._surest]).reshape(-1, 4)
        if len(boxes) and abs(boxes).max() < 2 and (boxes % 1).any():
            fix = "multiply them by the image's width and height"
            raise DataError("the detections' boxes are in fractions of the image", self._path, fix)

        readings = {}
        for format in OTHER_FORMATS:
            rows = zip(self._surest, as_xywh(boxes, format).tolist(), strict=True)
            readings[format] = self._close_pairs([replace(result, box=box) for result, box in rows])
        format = max(readings, key=lambda format: len(readings[format].objects))
        self._refuse_if_better(
            readings[format],
            self._pairs,
            f"the boxes fit the labels far better as {OTHER_FORMATS[format]} than as COCO's [x, y, width, height]",
            f"state their format: data.results_box_format={format}, or data.results_box_format=xywh",
        )

    def check_images(self, used: Mapping[Id, ImageEntry], other: Mapping[Id, ImageEntry], is_guess: bool) -> None:
        """The file's image ids were looked up in `used`, and may mean the `other` images instead.

        If that look-up `is_guess`, the boxes must confirm it.
        """
        fix = "give each row its image's file_name, or give --data the COCO file that the ids are from"
        moved = {image.id: other[id].id for id, image in used.items() if id in other}
        pairs = self._close_pairs([replace(one, image=moved[one.image]) for one in self._surest if one.image in moved])
        what = "the detections fit the labels far better if each image_id means another image"
        self._refuse_if_better(pairs, self._pairs, what, fix)

        if is_guess and not self._fits(self._pairs):
            what = f"an image_id may be a file's name or its position, and the boxes do not fit {self._truth.path}"
            raise DataError(what, self._path, fix)

    def check_classes(self) -> None:
        truth = self._truth
        ids = list(truth.categories)
        written = [self._surest[row].category for row in self._pairs.detections]
        true = [ids[label] for label in truth.objects.category[self._pairs.objects]]
        own = {id: id for id in ids} | truth.merged_ids
        fix = f"write the dataset's own category ids ({abridge(f'{id} for {truth.categories[id]}' for id in ids)}), "
        fix += "or give each row its class's name as `category`"

        def agreeing(meanings: Mapping[Id, Id]) -> Pairs:
            pairs = zip(written, true, strict=True)
            return self._pairs.where(np.array([meanings.get(id) == category for id, category in pairs], bool))

        if truth.states_category_ids:
            numbers = sorted(id for id in own if isinstance(id, int))
            countings: list[dict[Id, Id]] = [{id + shift: own[id] for id in numbers} for shift in (1, -1)]
            for order in (numbers, list(own)):
                countings += [{number: own[id] for number, id in enumerate(order, first)} for first in (0, 1)]
            best = max(map(agreeing, countings), key=lambda pairs: len(pairs.objects))
            what = f"the category ids ({abridge(self._ids)}) count the classes in another way than {truth.path}"
            if len(set(best.objects)) > len(set(self._pairs.objects)) / 2:  # a model that mixes up classes fits none
                self._refuse_if_better(best, agreeing(own), what, fix)
        elif len(ids) > 1:
            # detkit has made the ids up, so each must lie most often on the class that it is taken for.
            votes = Counter(zip(written, true, strict=True))
            if not votes or any(count > votes[id, own.get(id, "")] for (id, _), count in votes.items()):
                what = f"{truth.path} has no category ids, and the detections' do not fit those that detkit gives it"
                raise DataError(what, self._path, fix)

    def warn_if_nothing_fits(self) -> None:
        """The model may be that bad, or the file may be in a convention that no check knows."""
        if len(self._pairs.objects) < len(self._surest) / 50:
            log.warning(
                "hardly any detection is on an object; if the model is better than that, check that the boxes are "
                "in pixels of the original images, not of resized ones, and that each image_id is the labels' own"
            )

    def _close_pairs(self, results: Sequence[CocoResult]) -> Pairs:
        scored = {image.id for image in self._truth.images}
        return overlapping_pairs(self._truth, [one for one in results if one.image in scored], "bbox", CLOSE_IOU)

    def _fits(self, pairs: Pairs) -> bool:
        return len(set(pairs.objects.tolist())) >= FITTING_SHARE * len(self._surest)

    def _refuse_if_better(self, other: Pairs, written: Pairs, what: str, fix: str) -> None:
        """A bad model may fit another reading on a few objects by chance, so that is only a warning."""
        gained = np.setdiff1d(other.objects, written.objects).size
        lost = np.setdiff1d(written.objects, other.objects).size
        if gained <= 3 * lost + 1 + len(self._surest) / 20:
            return
        if self._fits(other) or gained >= MANY_OBJECTS:
            raise DataError(what, self._path, fix)
        log.warning("%s: %s, though they fit badly either way\n  fix: %s", self._path, what, fix)
