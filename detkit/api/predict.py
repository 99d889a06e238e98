"""`detkit predict`: detections in images and videos, as files."""

import logging
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from detkit.api.load import load
from detkit.errors import DataError, abridge, printable
from detkit.files import new_run_folder
from detkit.inference.backend import helper_threads, map_ahead, unlabelled
from detkit.inference.inputs import find_inputs
from detkit.inference.predictions import Prediction
from detkit.inference.predictor import Predictor
from detkit.inference.video import REENCODE, Video, is_video, open_video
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


@dataclass
class PredictedFiles:
    """What `predict` found. Files are named by their path from the inputs' common folder."""

    folder: Path
    threshold: float
    files: list[str]
    images: int = 0
    frames: int = 0
    counts: Counter[str] = field(default_factory=Counter)  # of the objects, by class
    unreadable: list[str] = field(default_factory=list)  # whole, or a video in part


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
    predictor = load(checkpoint, overrides)
    path.mkdir(parents=True, exist_ok=True)

    result = PredictedFiles(path, predictor.threshold if threshold is None else threshold, list(folder.files))
    with tempfile.TemporaryFile(dir=path) as file, sharing_the_cores(predictor.model.device):
        _Job(predictor, folder, Records(file), result).run()
    return result


class _Job:
    """Fills `records` and `result`. On a GPU, threads read and draw while the model works."""

    def __init__(self, predictor: Predictor, folder: ResultsFolder, records: Records, result: PredictedFiles) -> None:
        self._predictor = predictor
        self._folder = folder
        self._records = records
        self._result = result
        self._threads = helper_threads(predictor.model)
        self._done: set[str] = set()

        # An image's id is its place among the images, from 1. The frames' ids follow.
        images = [name for name, file in folder.files.items() if not is_video(file)]
        self._image_ids = {name: image_id for image_id, name in enumerate(images, 1)}
        self._last_id = len(images)

    def run(self) -> None:
        try:
            if self._image_ids:
                self._predict_images()
            for name in self._folder.files:
                if name not in self._image_ids:
                    self._try_video(name)
        finally:
            if self._records:
                self._folder.write_lists(self._records, self._predictor.model)
                self._folder.remove_outdated(self._done)

    def _predict_images(self) -> None:
        def finish(found: tuple[Sample, Prediction]) -> Record:
            sample, prediction = found
            place = Place(self._image_ids[sample.name], sample.name)
            if self._folder.extras.overlays:
                self._folder.write_overlay(sample.name, self._kept(prediction).draw(sample.image))
            return self._record(place, sample, prediction)

        samples = map_ahead(self._read_image, self._image_ids, self._threads)
        progress = progress_bar("predicting", samples, total=len(self._image_ids), unit="image")
        for record in map_ahead(finish, self._detect(filter(None, progress)), self._threads):
            self._add(record)
            self._result.images += 1

    def _read_image(self, name: str) -> Sample | None:
        try:
            return unlabelled(self._predictor.pixels(self._folder.files[name]), name)
        except DataError as error:
            self._leave_out(name, error)
            return None

    def _try_video(self, name: str) -> None:
        try:
            with open_video(self._folder.files[name]) as video:
                self._predict_video(name, video)
        except DataError as error:
            self._leave_out(name, error)
            return
        if video.damaged:
            self._leave_out(name, DataError(f"they are damaged: {abridge(video.damaged)}", fix=REENCODE), "frames of ")

    def _predict_video(self, name: str, video: Video) -> None:
        """Frames have one size, so they come out of the predictor in their order."""
        first_id = self._last_id + 1
        has_overlay = self._folder.extras.overlays

        def finish(found: tuple[Sample, Prediction]) -> tuple[int, Record, np.ndarray | None]:
            sample, prediction = found
            number = int(sample.name)
            picture = self._kept(prediction).draw(sample.image, smallest=0) if has_overlay else None
            return number, self._record(Place(first_id + number, name, number), sample, prediction), picture

        frames = progress_bar(name, video.frames(), total=video.stated_frames or None, unit="frame")
        samples = (unlabelled(self._predictor.pixels(rgb), str(number)) for number, rgb in frames)
        with ExitStack() as stack:
            writer = stack.enter_context(closing(self._folder.overlay_video(name, video.rate))) if has_overlay else None
            for number, record, picture in map_ahead(finish, self._detect(samples), self._threads):
                self._add(record)
                self._result.frames += 1
                if writer and picture is not None:
                    writer.add(number, picture)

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
        self._done.add(record.place.file_name)
        self._last_id = max(self._last_id, record.place.image_id)
        self._result.counts.update(row["category"] for row in record.results)

    def _leave_out(self, name: str, error: DataError, part: str = "") -> None:
        path = printable(str(self._folder.files[name]))
        log.warning("left out %s%s: %s\n  fix: %s", part, path, error.what, error.fix)
        self._result.unreadable.append(name)
