"""Pictures of training samples, of predictions, and of the images with the most errors. All are uint8 [H, W, 3]."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from detkit.data.annotations import Annotations
from detkit.data.loading.dataset import Source
from detkit.drawing.picture import CORRECT, IGNORED, WRONG, Colour, Mark, Picture, class_colour, class_colours, draw
from detkit.errors import DataError
from detkit.evaluation.analysis import count_by
from detkit.evaluation.matching import CocoResult
from detkit.evaluation.outcomes import MatchType, Outcomes
from detkit.structures.instances import Sample
from detkit.structures.keypoints import Skeleton
from detkit.structures.masks import Rle, decompress_runs

SAMPLE_IMAGES = 4

MOST_IMAGES = 12
MOST_MASK_IMAGES = 4

ImageReader = Callable[[int], np.ndarray]  # a position in the split -> uint8 [H, W, bands]


def draw_sample(sample: Sample, names: Sequence[str], skeleton: Skeleton) -> np.ndarray:
    """Draw a resized sample with its ground truth. Crowd regions, which are ignored, are gray."""
    instances = sample.instances
    marks = []
    for row, (x0, y0, x1, y1) in enumerate(instances.boxes.tolist()):
        if instances.crowd[row]:
            name = "ignored"
            colour = IGNORED
        else:
            name = names[instances.labels[row]]
            colour = class_colour(instances.labels[row])
        mask = instances.masks[row]
        keypoints = instances.keypoints[row]
        marks.append(Mark((x0, y0, x1, y1), name, colour, mask=mask, keypoints=keypoints))
    return draw(sample.image, marks, skeleton)


def sample_predictions(
    outcomes: Outcomes, threshold: float, images: Source, class_names: Sequence[str]
) -> Iterator[np.ndarray]:
    """Draw the detections above `threshold` on a few images, the same at every evaluation."""
    names = list(outcomes.truth.categories.values())
    colours = class_colours(class_names, names)
    evenly_spread = np.linspace(0, len(images) - 1, SAMPLE_IMAGES).astype(int)
    for index in np.unique(evenly_spread).tolist():
        picture = Picture(images.sample(index).image, skeleton=outcomes.truth.skeleton)
        rows = np.flatnonzero((outcomes.images == index) & (outcomes.scores > threshold))
        marks = (detection_mark(picture, outcomes, row, colours[names[outcomes.classes[row]]]) for row in rows)
        yield picture.with_marks(marks)


def detection_mark(picture: Picture, outcomes: Outcomes, row: int | np.integer, colour: Colour) -> Mark:
    """The Mark on `picture` for the detection `row` of an evaluation's outcomes."""
    result = outcomes.results[row]
    x, y, width, height = result.box
    corners = (x, y, x + width, y + height)
    name = outcomes.truth.categories[result.category]
    return picture.mark(corners, name, colour, result.score, result_mask(result), result.keypoints)


def result_mask(result: CocoResult) -> Rle | None:
    """A detection's mask, if it has one."""
    return Rle(tuple(result.mask["size"]), decompress_runs(result.mask["counts"])) if result.mask else None


@dataclass(frozen=True)
class WorstImage:
    """One image's errors, counted and drawn."""

    name: str
    true_positives: int
    false_positives: int
    false_negatives: int
    # With the ground truth and with the detections; None if the image cannot be read.
    pictures: tuple[np.ndarray, np.ndarray] | None


def worst_images(outcomes: Outcomes, threshold: float, read_image: ImageReader) -> list[WorstImage]:
    """The images with the most errors above `threshold`. The fewest true positives break a tie."""
    counts = count_by(outcomes, "image", threshold)
    errors = counts.false_positives + counts.false_negatives
    worst_first = np.lexsort((counts.true_positives, -errors))
    shown = min(MOST_IMAGES, int(np.count_nonzero(errors)))
    return _drawn(outcomes, threshold, worst_first[:shown], read_image)


def worst_masks(by_boxes: Outcomes, by_masks: Outcomes, threshold: float, read_image: ImageReader) -> list[WorstImage]:
    """The images with the most detections whose box is right and whose mask is not."""
    is_wrong = (by_boxes.scores > threshold) & by_boxes.is_true_positive & by_masks.is_false_positive
    errors = np.bincount(by_boxes.images[is_wrong])
    shown = min(MOST_MASK_IMAGES, int(np.count_nonzero(errors)))
    return _drawn(by_masks, threshold, np.argsort(-errors, kind="stable")[:shown], read_image)


def _drawn(outcomes: Outcomes, threshold: float, indices: np.ndarray, read_image: ImageReader) -> list[WorstImage]:
    counts = count_by(outcomes, "image", threshold)
    return [
        WorstImage(
            name=outcomes.truth.images[index].file_name,
            true_positives=int(counts.true_positives[index]),
            false_positives=int(counts.false_positives[index]),
            false_negatives=int(counts.false_negatives[index]),
            pictures=_draw_errors(outcomes, threshold, index, read_image),
        )
        for index in indices.tolist()
    ]


def _draw_errors(
    outcomes: Outcomes, threshold: float, index: int, read_image: ImageReader
) -> tuple[np.ndarray, np.ndarray] | None:
    """In both pictures the errors come first, so that they are on top and keep their captions."""
    try:
        picture = Picture(read_image(index), skeleton=outcomes.truth.skeleton)
    except DataError:
        return None

    is_kept = outcomes.scores > threshold
    is_missed = outcomes.unmatched(is_kept & outcomes.is_true_positive)
    truth_marks = _truth_marks(picture, outcomes.truth, index, is_missed)
    detection_marks = _detection_marks(picture, outcomes, is_kept & (outcomes.images == index))
    return picture.with_marks(truth_marks), picture.with_marks(detection_marks)


def _truth_marks(picture: Picture, truth: Annotations, index: int, is_missed: np.ndarray) -> Iterator[Mark]:
    names = list(truth.categories.values())
    rows = np.flatnonzero(truth.objects.image == index)
    rows = rows[np.argsort(~is_missed[rows], kind="stable")]

    objects = truth.objects
    for row, corners in zip(rows, objects[rows].corners, strict=True):
        colour = WRONG if is_missed[row] else IGNORED if objects.crowd[row] else CORRECT
        mask = truth.masks[objects.mask[row]]
        yield picture.mark(corners, names[objects.category[row]], colour, mask=mask, keypoints=objects.keypoints[row])


def _detection_marks(picture: Picture, outcomes: Outcomes, is_shown: np.ndarray) -> Iterator[Mark]:
    colours = {MatchType.TRUE_POSITIVE: CORRECT, MatchType.IGNORED: IGNORED}
    rows = np.flatnonzero(is_shown)
    for row in rows[np.argsort(-outcomes.match_types[rows], kind="stable")]:
        yield detection_mark(picture, outcomes, row, colours.get(outcomes.match_types[row], WRONG))
