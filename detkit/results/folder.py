"""The output folder of `detkit predict`: which files go where, and that they replace none of the user's."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from detkit.data.images.decoding import read_content
from detkit.drawing.picture import as_jpeg, is_drawn_jpeg
from detkit.inference.inputs import OVERLAYS, PREDICTIONS
from detkit.inference.video import VideoWriter, is_video
from detkit.models.detector import DetectorLike
from detkit.outputs import Output
from detkit.results.coco_results import are_results_for, write_results
from detkit.results.prelabels import copy_name, write_dataset, write_ranking
from detkit.results.records import Place, Records
from detkit.results.table import table_columns, write_table

TABLE = "predictions.csv"
DATASET = "dataset.json"
RANKING = "ranking.json"
IMAGES = "images"
FRAME_QUALITY = 95


class Wanted(NamedTuple):
    """The files to write besides predictions.json."""

    overlays: bool = True
    coco: bool = False
    csv: bool = False


class ResultsFolder:
    """Claims the paths for the results of `files`, by name, as it is made. Threads may share it."""

    def __init__(self, path: Path, job: str, files: Mapping[str, Path], wanted: Wanted) -> None:
        self.path = path
        self.wanted = wanted
        self._output = _open_output(path, job, files)
        self.files = _without_own(files, self._output)
        self._overlays = _overlay_paths(path, self.files) if wanted.overlays else {}
        self._copies = _copy_paths(path, self.files) if wanted.coco else {}

        is_written = {PREDICTIONS: True, TABLE: wanted.csv, DATASET: wanted.coco, RANKING: wanted.coco}
        self._lists = [path / name for name in is_written if is_written[name]]
        self._output.claim([*self._lists, *self._overlays.values(), *self._copies.values()])

    def write_overlay(self, name: str, picture: np.ndarray) -> None:
        self._output.write_bytes(self._overlays[name], as_jpeg(picture))

    def overlay_video(self, name: str, rate: float) -> VideoWriter:
        return VideoWriter(self._overlays[name], rate, self._output.atomic_write)

    def add_to_dataset(self, place: Place, pixels: np.ndarray) -> None:
        """Copy an image into the dataset, unless it lies there already, or save a frame."""
        if place.frame is not None:
            self._output.write_bytes(self.path / IMAGES / copy_name(place), as_jpeg(pixels, FRAME_QUALITY))
        elif place.file_name in self._copies:
            self._output.write_bytes(self._copies[place.file_name], read_content(self.files[place.file_name]))

    def write_lists(self, records: Records, model: DetectorLike) -> None:
        """Write the files that cover all images."""
        write = self._output.atomic_write
        with write(self.path / PREDICTIONS) as temporary:
            write_results(records, temporary)
        if self.wanted.csv:
            has_frames = any(map(is_video, self.files.values()))
            with write(self.path / TABLE) as temporary:
                write_table(records, table_columns(model.config, has_frames), temporary)
        if self.wanted.coco:
            names = [category.name for category in model.classes]
            with write(self.path / DATASET) as temporary:
                write_dataset(records, names, model.config.skeleton, temporary)
            with write(self.path / RANKING) as temporary:
                write_ranking(records, temporary)

    def remove_outdated(self, done: Iterable[str]) -> None:
        """Delete an earlier time's overlays and table, unless they were written again for the files that are `done`.

        A dataset stays, since somebody may be correcting it.
        """
        current = {*self._lists, *map(self._overlays.get, done)}
        overlays = [path for path in self._output.listed() if path.is_relative_to(self.path / OVERLAYS)]
        self._output.remove({*overlays, self.path / TABLE} - current)


def _open_output(folder: Path, job: str, files: Mapping[str, Path]) -> Output:
    """The owner of the results. It knows those of earlier releases, which kept no list, by their form."""
    rows = folder / PREDICTIONS
    has_videos = any(map(is_video, files.values()))  # they read none, and a video's rows may not fit in memory
    has_unlisted_results = not has_videos and are_results_for(files, rows)

    def recognises(path: Path) -> bool:
        is_overlay = path.is_relative_to(folder / OVERLAYS) and is_drawn_jpeg(path)
        return has_unlisted_results and (path == rows or is_overlay)

    return Output(folder, job, recognises)


def _without_own(files: Mapping[str, Path], output: Output) -> dict[str, Path]:
    """Leave out the overlays and copies that an earlier attempt has left among the inputs."""
    own = {os.path.abspath(path) for path in output.listed()}  # noqa: PTH100, as `find_inputs` does
    return {name: path for name, path in files.items() if str(path) not in own}


def _overlay_paths(folder: Path, files: Mapping[str, Path]) -> dict[str, Path]:
    """a.png becomes a.jpg; and if that is taken, a.png.jpg. A video's is an .mp4."""
    paths = {}
    taken = set()
    for name, file in files.items():
        suffix = ".mp4" if is_video(file) else ".jpg"
        overlay = Path(name).with_suffix(suffix).as_posix()
        while overlay.casefold() in taken:
            stem = overlay if overlay.startswith(name) else name
            overlay = stem + suffix
        paths[name] = folder / OVERLAYS / overlay
        taken.add(overlay.casefold())
    return paths


def _copy_paths(folder: Path, files: Mapping[str, Path]) -> dict[str, Path]:
    paths = {name: folder / IMAGES / name for name, file in files.items() if not is_video(file)}
    return {name: path for name, path in paths.items() if os.path.realpath(path) != os.path.realpath(files[name])}
