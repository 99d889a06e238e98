"""`detkit predict`: detections in images and videos, as files."""

import logging
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from detkit.api.load import open_predictor
from detkit.data.images.bands import Picture, choose_bands, picture_of_array
from detkit.data.images.decoding import DECODE_ERRORS, Page, pages_of, reading, render
from detkit.data.images.geo import Georeference, has_rasterio, is_tiff
from detkit.data.limits import is_too_large
from detkit.drawing.style import Style
from detkit.errors import DataError, DetkitError, abridge, printable, require_packages
from detkit.files import new_run_folder
from detkit.inference.backend import helper_threads, map_ahead, unlabelled
from detkit.inference.inputs import find_inputs, is_video, require_readable
from detkit.inference.pixels import checked
from detkit.inference.predictions import Prediction
from detkit.inference.predictor import Predictor
from detkit.inference.tracking import with_tracks
from detkit.inference.video import COPY_AGAIN, USUAL_RATE, Video, VideoWriter, open_video
from detkit.map_files import geojson, id_map
from detkit.ops.cpu.openmp import sharing_the_cores
from detkit.outputs import job_name
from detkit.progress import progress_bar
from detkit.results import (
    DOUBTFUL_SCORE,
    FRAME_SUFFIXES,
    ExtraFiles,
    Place,
    Record,
    Records,
    ResultsFolder,
    expected_mistakes,
    label_rows,
    result_rows,
    table_rows,
)
from detkit.structures.instances import Sample
from detkit.structures.measurements import PixelSize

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
    tracks: dict[str, int] = field(default_factory=dict)  # the number of distinct objects in each video
    unreadable: list[str] = field(default_factory=list)  # whole, or in part


def predict(
    checkpoint: str | Path,
    inputs: Sequence[str | Path],
    out: str | Path | None = None,
    overrides: Sequence[str] = (),
    *,
    threshold: float | None = None,
    tile: int | None = None,
    extras: ExtraFiles | None = None,
    pixel_size: PixelSize | None = None,
    style: Style | None = None,
) -> PredictedFiles:
    """Detect in images, videos, folders and globs, and write the results to the folder `out`.

    With `tile`, images are cut at full resolution into tiles of that side. `pixel_size` takes the place of
    a GeoTIFF's own. Whatever ends the work early, the results so far are written.
    """
    extras = extras or ExtraFiles()
    if extras.geojson:
        require_packages(["rasterio"], "--geojson")
    if extras.tracks:
        require_packages(["trackers"], "--track")
    path = Path(out).expanduser() if out else new_run_folder("predict")
    job = job_name("predict", checkpoint, *inputs)
    folder = ResultsFolder(path, job, find_inputs(inputs), extras)
    if tile is not None:
        overrides = [*overrides, f"model.input.tiles.size={tile}"]
    predictor = open_predictor(checkpoint, overrides, threshold)
    if extras.id_maps and not predictor.model.config.mask_head:
        raise DetkitError("this model predicts no masks", "--id-maps", "leave it out, or train on labels with masks")
    path.mkdir(parents=True, exist_ok=True)

    result = PredictedFiles(path, predictor.threshold if threshold is None else threshold, list(folder.files))
    with tempfile.TemporaryFile(dir=path) as file, sharing_the_cores(predictor.model.device):
        _Job(predictor, folder, Records(file), result, pixel_size, style or Style()).run()
    return result


class _Job:
    """Fills `records` and `result`. On a GPU, threads read and draw while the model works."""

    def __init__(
        self,
        predictor: Predictor,
        folder: ResultsFolder,
        records: Records,
        result: PredictedFiles,
        pixel_size: PixelSize | None,
        style: Style,
    ) -> None:
        self._pixel_size = pixel_size
        self._style = style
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
        if self._folder.extras.tracks and not any(has_frames.values()):
            raise DataError("no input is a video or a stack", "--track", "join the frames into one, or leave it out")
        try:
            if images := [name for name in names if not has_frames[name]]:
                self._predict_images(images)
            for name in filter(has_frames.get, names):
                self._predict_frames(name)
        finally:
            if self._records:
                self._folder.write_lists(self._records, self._predictor.model)
                self._folder.remove_outdated()

    def _has_frames(self, name: str) -> bool:
        path = self._folder.files[name]
        with suppress(DataError, *DECODE_ERRORS):  # reading it as an image says why
            require_readable(path)
            with path.open("rb") as file:
                return is_video(path) or len(list(pages_of(file, self._config, splits_channels=True))) > 1
        return False

    def _predict_images(self, names: list[str]) -> None:
        places = {name: Place(image_id, name) for image_id, name in enumerate(names, 1)}
        self._last_id = len(names)
        samples = map_ahead(self._read_image, names, self._threads)
        progress = progress_bar("predicting", samples, total=len(names), unit="image")
        self._predict(filter(None, progress), places.__getitem__)

    def _read_image(self, name: str) -> Sample | None:
        try:
            require_readable(self._folder.files[name])
            sample = unlabelled(self._predictor.pixels(self._folder.files[name]), name)
            if self._folder.extras.id_maps and is_too_large(sample.size):
                raise DataError("the image has too many pixels for an id map", fix="use --geojson, not --id-maps")
            return sample
        except DataError as error:
            self._leave_out(name, error)
            return None

    def _predict_frames(self, name: str) -> None:
        """A video, a stack or an animation. Its samples are named by their numbers."""
        path = self._folder.files[name]
        first_id = self._last_id + 1
        suffix = FRAME_SUFFIXES[self._config.bands == 3]

        def place_of(number: str) -> Place:
            return Place(first_id + int(number), name, int(number), suffix)

        try:
            if is_video(path):
                with open_video(path) as video, self._folder.overlay_video(name, video.rate) as writer:
                    self._predict(self._read_video(name, video), place_of, writer, float(video.rate))
                if gaps := [f"{gap[0]} to {gap[-1]}" if gap[1:] else gap[0] for gap in video.damaged]:
                    raise DataError(f"these frames are lost or damaged: {abridge(gaps, MOST_GAPS)}", fix=COPY_AGAIN)
            else:
                faults: dict[int, DataError] = {}
                with path.open("rb") as file:
                    pages = list(pages_of(file, self._config, splits_channels=True))
                    self._predict(self._read_pages(name, pages, faults), place_of, frame_rate=float(USUAL_RATE))
                if faults:
                    fault = faults[min(faults)]
                    raise DataError(f"frames {abridge(sorted(faults), MOST_GAPS)}: {fault.what}", fix=fault.fix)
        except DataError as error:
            self._leave_out(name, error)

    def _read_video(self, name: str, video: Video) -> Iterator[Sample]:
        """Only the first frame is checked, so that a warning comes once."""
        path = self._folder.files[name]
        frames = progress_bar(name, video.frames(), total=video.stated_frames or None, unit="frame")
        for count, (number, bands) in enumerate(frames):
            with reading(path):
                picture = picture_of_array(bands, self._config)
            pixels = render(picture, self._config) if count else checked(picture, self._config, path)
            yield unlabelled(pixels, str(number))

    def _read_pages(self, name: str, pages: list[Page], faults: dict[int, DataError]) -> Iterator[Sample]:
        """The pages that can be read. The others are added to `faults`."""
        path = self._folder.files[name]

        def pictures() -> Iterator[tuple[int, Picture]]:
            for number, page in enumerate(pages):
                try:
                    with reading(path):
                        yield number, choose_bands(page(), self._config)
                except DataError as error:
                    faults[number] = error

        # Only the brightest page is checked: a dark one among bright ones is just dark.
        if brightest := next((picture for _, picture in pictures()), None):
            if brightest.pixels.dtype != np.uint8:
                _, brightest = max(pictures(), key=lambda page: np.nan_to_num(page[1].pixels).max())
            checked(brightest, self._config, path)
        for number, picture in progress_bar(name, pictures(), total=len(pages), unit="page"):
            yield unlabelled(render(picture, self._config), str(number))

    def _predict(
        self,
        samples: Iterator[Sample],
        place_of: Callable[[str], Place],
        writer: VideoWriter | None = None,
        frame_rate: float | None = None,
    ) -> None:
        """Each sample gets an overlay of its own, unless there is a `writer`. Samples of one size keep their order."""
        extras, threshold = self._folder.extras, self._result.threshold
        style = self._style
        if frame_rate:  # without a track, an object's colour would change in every frame
            style = style._replace(colours=style.colours or ("object" if extras.tracks else "class"))

        def finish(found: tuple[Sample, Prediction]) -> tuple[Record, np.ndarray | None]:
            sample, prediction = found
            place, kept = place_of(sample.name), prediction.above(threshold)
            if extras.overlays and not writer:
                self._folder.write_overlay(place, kept.draw(sample.image, style=style))
            if extras.coco:
                self._folder.add_to_dataset(place, sample.image)

            table = []
            try:
                table = self._measure(place, kept)
                if extras.id_maps:
                    self._folder.write_id_map(place, id_map(kept))
            except DataError as error:
                self._leave_out(place.file_name, error)

            record = Record(
                place,
                sample.size,
                results=result_rows(place, kept, self._predictor.model.classes),
                table=table if extras.csv else [],
                labels=label_rows(kept) if extras.coco else [],
                expected_mistakes=expected_mistakes(prediction.scores, threshold),
            )
            return record, kept.draw(sample.image, smallest=0, style=style) if writer else None

        # For a dataset, also what is under the threshold: that shows where the model is unsure.
        found = self._predictor.stream(samples, min(threshold, DOUBTFUL_SCORE) if extras.coco else threshold)
        if extras.tracks and frame_rate:
            found = with_tracks(found, threshold, frame_rate)
        for record, frame in map_ahead(finish, found, self._threads):
            self._add(record)
            if writer and frame is not None:
                writer.add(record.place.frame or 0, frame)

    def _measure(self, place: Place, found: Prediction) -> list[dict[str, Any]]:
        """An image's rows of the table. It also writes the image's GeoJSON, if that is asked for."""
        extras, path = self._folder.extras, self._folder.files[place.file_name]
        rows = []
        if extras.csv or extras.geojson:
            with reading(path):
                on_map = Georeference.of(path) if has_rasterio() and (extras.geojson or is_tiff(path)) else None
                pixel = self._pixel_size or (on_map and on_map.pixel_size()) or PixelSize.square()
                rows = table_rows(found, pixel)
                if extras.geojson:
                    self._folder.write_geojson(place, geojson(found, rows, on_map))
            if extras.geojson and not place.frame and not (on_map and on_map.earth_crs):
                log.warning("%s names no coordinate system, so its GeoJSON is not on a map", printable(str(path)))
        return rows

    def _add(self, record: Record) -> None:
        self._records.add(record)
        self._result.images += record.place.frame is None
        self._result.frames += record.place.frame is not None
        self._last_id = max(self._last_id, record.place.image_id)
        self._result.counts.update(row["category"] for row in record.results)
        if self._folder.extras.tracks and record.place.frame is not None:  # the ids count from 1
            tracks, name = self._result.tracks, record.place.file_name
            tracks[name] = max([tracks.get(name, 0), *(row["track_id"] or 0 for row in record.results)])

    def _leave_out(self, name: str, error: DataError) -> None:
        path = printable(str(self._folder.files[name]))
        log.warning("%s: %s", path, DataError(error.what, fix=error.fix))
        self._result.unreadable.append(name)
