"""`detkit predict`: detections in images and videos, as files."""

import logging
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import numpy as np

from detkit.api.load import open_predictor
from detkit.data.images.bands import Picture
from detkit.data.images.decoding import DECODE_ERRORS, reason, render
from detkit.data.images.pages import Page, pages_of
from detkit.errors import DataError, abridge, printable
from detkit.files import new_run_folder
from detkit.inference.backend import helper_threads, map_ahead, unlabelled
from detkit.inference.inputs import find_inputs, is_video, require_readable
from detkit.inference.pixels import checked
from detkit.inference.predictions import Prediction
from detkit.inference.predictor import Predictor
from detkit.inference.video import COPY_AGAIN, Video, open_video
from detkit.ops.cpu.openmp import sharing_the_cores
from detkit.outputs import job_name
from detkit.progress import progress_bar
from detkit.results import (
    DOUBTFUL_SCORE,
    ExtraFiles,
    Place,
    Record,
    Records,
    ResultsFolder,
    expected_mistakes,
    label_rows,
    result_rows,
)
from detkit.structures.instances import Sample

log = logging.getLogger(__name__)

MOST_GAPS = 100  # that the message about one file lists


@dataclass
class PredictedFiles:
    """What `predict` found. Files are named by their path from the inputs' common folder."""

    folder: Path
    threshold: float
    files: list[str]
    images: int = 0
    frames: int = 0  # of videos, stacks and animations
    counts: Counter[str] = field(default_factory=Counter)  # of the objects, by class
    unreadable: list[str] = field(default_factory=list)  # whole, or in part


def predict(
    checkpoint: str | Path,
    inputs: Sequence[str | Path],
    out: str | Path | None = None,
    overrides: Sequence[str] = (),
    *,
    threshold: float | None = None,
    tile: int | None = None,
    overlays: bool = True,
    coco: bool = False,
    csv: bool = False,
) -> PredictedFiles:
    """Detect in images, videos, folders and globs, and write the results to the folder `out`.

    With `tile`, images are cut at full resolution into tiles of that side. `coco` adds a dataset to
    correct, and `csv` a table. Whatever ends the work early, the results so far are written.
    """
    path = Path(out).expanduser() if out else new_run_folder("predict")
    job = job_name("predict", checkpoint, *inputs)
    folder = ResultsFolder(path, job, find_inputs(inputs), ExtraFiles(overlays, coco, csv))
    if tile is not None:
        overrides = [*overrides, f"model.input.tiles.size={tile}"]
    predictor = open_predictor(checkpoint, overrides, threshold)
    path.mkdir(parents=True, exist_ok=True)

    result = PredictedFiles(path, predictor.threshold if threshold is None else threshold, list(folder.files))
    with tempfile.TemporaryFile(dir=path) as file, sharing_the_cores(predictor.model.device):
        _Job(predictor, folder, Records(file), result).run()
    return result


class _Job:
    """Fills `records` and `result`. On a GPU, threads read and draw while the model works."""

    def __init__(self, predictor: Predictor, folder: ResultsFolder, records: Records, result: PredictedFiles) -> None:
        self._predictor = predictor
        self._config = predictor.model.config.input
        self._folder = folder
        self._records = records
        self._result = result
        self._threads = helper_threads(predictor.model)
        self._last_id = 0

    def run(self) -> None:
        """An image's id is its place among the images, from 1. The frames' ids follow."""
        names = list(self._folder.files)
        has_frames = dict(zip(names, map_ahead(self._has_frames, names, self._threads), strict=True))
        try:
            if images := [name for name in names if not has_frames[name]]:
                self._predict_images(images)
            for name in filter(has_frames.get, names):
                self._try_frames(name)
        finally:
            if self._records:
                self._folder.write_lists(self._records, self._predictor.model)
                self._folder.remove_outdated()

    def _has_frames(self, name: str) -> bool:
        path = self._folder.files[name]
        with suppress(DataError, *DECODE_ERRORS):  # reading it as an image says why
            require_readable(path)
            with path.open("rb") as file:
                return is_video(path) or bool(pages_of(file, self._config))
        return False

    def _predict_images(self, names: list[str]) -> None:
        places = {name: Place(image_id, name) for image_id, name in enumerate(names, 1)}
        self._last_id = len(names)
        samples = map_ahead(self._read_image, names, self._threads)
        progress = progress_bar("predicting", samples, total=len(names), unit="image")
        self._predict_pictures(filter(None, progress), places.__getitem__)

    def _predict_pictures(self, samples: Iterator[Sample], place_of: Callable[[str], Place]) -> None:
        """Images or pages, which each get an overlay of their own."""

        def finish(found: tuple[Sample, Prediction]) -> Record:
            sample, prediction = found
            place = place_of(sample.name)
            if self._folder.extras.overlays:
                self._folder.write_overlay(place, self._kept(prediction).draw(sample.image))
            return self._record(place, sample, prediction)

        for record in map_ahead(finish, self._detect(samples), self._threads):
            self._add(record)

    def _read_image(self, name: str) -> Sample | None:
        try:
            require_readable(self._folder.files[name])
            return unlabelled(self._predictor.pixels(self._folder.files[name]), name)
        except DataError as error:
            self._leave_out(name, error)
            return None

    def _try_frames(self, name: str) -> None:
        path = self._folder.files[name]
        try:
            if is_video(path):
                with open_video(path) as video:
                    self._predict_video(name, video)
            else:
                with path.open("rb") as file:
                    self._predict_pages(name, pages_of(file, self._config))
        except DataError as error:
            self._leave_out(name, error)

    def _predict_pages(self, name: str, pages: list[Page]) -> None:
        faults: dict[int, str] = {}

        def pictures() -> Iterator[tuple[int, Picture]]:
            for number, page in enumerate(pages):
                try:
                    yield number, page()
                except DECODE_ERRORS as error:
                    faults[number] = reason(error)

        # One check for the whole file: a dark page among bright ones is just dark.
        first = [picture for _, picture in islice(pictures(), 1)]
        is_deep = first and first[0].pixels.dtype != np.uint8
        candidates = (picture for _, picture in pictures()) if is_deep else first
        if brightest := max(candidates, key=lambda picture: np.nan_to_num(picture.pixels).max(), default=None):
            checked(brightest, self._config, self._folder.files[name])

        progress = progress_bar(name, pictures(), total=len(pages), unit="page")
        samples = (unlabelled(render(picture, self._config), str(number)) for number, picture in progress)
        self._predict_pictures(samples, self._frame_places(name))
        if faults:
            what = f"frames {abridge(sorted(faults), MOST_GAPS)} cannot be read: {faults[min(faults)]}"
            raise DataError(what, fix="" if "model.input." in what else COPY_AGAIN)

    def _predict_video(self, name: str, video: Video) -> None:
        """Frames have one size, so they come out of the predictor in their order."""
        place_of = self._frame_places(name)
        has_overlay = self._folder.extras.overlays

        def finish(found: tuple[Sample, Prediction]) -> tuple[int, Record, np.ndarray | None]:
            sample, prediction = found
            picture = self._kept(prediction).draw(sample.image, smallest=0) if has_overlay else None
            return int(sample.name), self._record(place_of(sample.name), sample, prediction), picture

        frames = progress_bar(name, video.frames(), total=video.stated_frames or None, unit="frame")
        samples = (unlabelled(self._predictor.pixels(rgb), str(number)) for number, rgb in frames)
        with ExitStack() as stack:
            writer = stack.enter_context(self._folder.overlay_video(name, video.rate)) if has_overlay else None
            for number, record, picture in map_ahead(finish, self._detect(samples), self._threads):
                self._add(record)
                if writer and picture is not None:
                    writer.add(number, picture)

        if video.damaged:
            gaps = abridge((f"{gap[0]} to {gap[-1]}" if gap[1:] else gap[0] for gap in video.damaged), MOST_GAPS)
            raise DataError(f"these frames are lost or damaged: {gaps}", fix=COPY_AGAIN)

    def _frame_places(self, name: str) -> Callable[[str], Place]:
        """For the samples of the next file with frames, which are named by their numbers."""
        first_id = self._last_id + 1
        suffix = ".jpg" if self._config.bands == 3 else ".tif"
        return lambda number: Place(first_id + int(number), name, int(number), suffix)

    def _detect(self, samples: Iterator[Sample]) -> Iterator[tuple[Sample, Prediction]]:
        """For a dataset, also what is under the threshold: that shows where the model is unsure."""
        threshold = self._result.threshold
        if self._folder.extras.coco:
            threshold = min(threshold, DOUBTFUL_SCORE)
        return self._predictor.stream(samples, threshold)

    def _kept(self, prediction: Prediction) -> Prediction:
        return prediction.above(self._result.threshold)

    def _record(self, place: Place, sample: Sample, prediction: Prediction) -> Record:
        extras = self._folder.extras
        if extras.coco:
            self._folder.add_to_dataset(place, sample.image)

        kept = self._kept(prediction)
        return Record(
            place,
            sample.size,
            results=result_rows(place, kept, self._predictor.model.classes),
            table=kept.rows() if extras.csv else [],
            labels=label_rows(kept) if extras.coco else [],
            expected_mistakes=expected_mistakes(prediction.scores, self._result.threshold),
        )

    def _add(self, record: Record) -> None:
        self._records.add(record)
        self._result.images += record.place.frame is None
        self._result.frames += record.place.frame is not None
        self._last_id = max(self._last_id, record.place.image_id)
        self._result.counts.update(row["category"] for row in record.results)

    def _leave_out(self, name: str, error: DataError) -> None:
        path = printable(str(self._folder.files[name]))
        log.warning("%s: %s", path, DataError(error.what, fix=error.fix))
        self._result.unreadable.append(name)
