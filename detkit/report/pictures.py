"""Pictures of samples, labels and results."""

from collections.abc import Iterable, Iterator, Sequence

import cv2
import numpy as np

from detkit.data.annotations import Annotations
from detkit.data.dataset import Source
from detkit.evaluation.evaluator import Evaluation
from detkit.evaluation.scoring import Result
from detkit.report.drawing import IGNORED, Mark, class_colour, draw
from detkit.structures.instances import Sample
from detkit.structures.masks import Extent, Rle, Size, decompress_runs

PICTURE_SIDE = 560
SAMPLES, SAMPLE_THRESHOLD = 4, 0.3


def draw_sample(sample: Sample, names: Sequence[str]) -> np.ndarray:
    """A resized sample with its labels. Regions to ignore are gray."""
    own = sample.instances
    marks = [
        Mark(tuple(box), "ignored" if crowd else names[label], IGNORED if crowd else class_colour(label), mask=mask)
        for box, label, crowd, mask in zip(own.boxes.tolist(), own.labels.tolist(), own.crowd, own.masks, strict=True)
    ]
    return draw(sample.image, marks)


def sample_predictions(evaluation: Evaluation, images: Source) -> Iterator[np.ndarray]:
    """The same few images at every evaluation, spread over the split."""
    truth = evaluation.truth
    assert truth is not None
    for index in np.unique(np.linspace(0, len(images) - 1, SAMPLES).astype(int)).tolist():
        id = truth.images[index].id
        results = [one for one in evaluation.results if one.image == id and one.score >= SAMPLE_THRESHOLD]
        picture = Picture(images.sample(index).image)
        yield picture.with_marks(picture.of_results(results, truth))


class Picture:
    """An image at a size for looking at, which turns objects in the original's pixels into marks."""

    def __init__(self, image: np.ndarray) -> None:
        self._original: Size = image.shape[0], image.shape[1]
        scale = PICTURE_SIDE / max(self._original)
        self._size: Size = max(1, round(image.shape[0] * scale)), max(1, round(image.shape[1] * scale))
        self._pixels = cv2.resize(
            image, self._size[::-1], interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
        )

    def with_marks(self, marks: Iterable[Mark]) -> np.ndarray:
        return draw(self._pixels, list(marks))

    def of_results(self, results: Iterable[Result], truth: Annotations) -> Iterator[Mark]:
        colours = {id: class_colour(position) for position, id in enumerate(truth.categories)}
        for result in results:
            rle = Rle(self._original, decompress_runs(result.mask["counts"])) if result.mask else None
            mask = rle.rasterise(self._original, self._size) if rle else None
            name = truth.categories[result.category]
            yield Mark(self._scaled(result.box), name, colours[result.category], result.score, mask)

    def _scaled(self, box: Sequence[float]) -> Extent:
        """From x, y, width and height."""
        x, y, width, height = np.multiply(box, np.tile(np.divide(self._size, self._original)[::-1], 2)).tolist()
        return x, y, x + width, y + height
