"""The files that `detkit predict` writes: what is in each, and where it goes without replacing one of the user's."""

import csv
import io
import itertools
import json
import os
import pickle
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import tifffile

from detkit.data.formats.coco import category_rows, model_labelled, write_section
from detkit.data.images.naming import fold
from detkit.drawing.picture import LEAST_KEYPOINT_CONFIDENCE, as_jpeg
from detkit.inference.inputs import ID_MAPS, OVERLAYS, PREDICTIONS, is_video
from detkit.inference.predictions import ROTATED_COLUMNS, Prediction, keypoint_columns
from detkit.inference.video import VideoWriter
from detkit.models.detector import DetectorLike
from detkit.outputs import Output
from detkit.structures.category import Category, Id
from detkit.structures.keypoints import Skeleton
from detkit.structures.masks import Polygons, Size
from detkit.structures.measurements import Measurements, PixelSize

Row = dict[str, Any]

COLUMNS = ("class", "score", "x0", "y0", "x1", "y1", "mask_area")
SIZE_COLUMNS = (*Measurements._fields, "touches_border", "unit", "object_id")
FORMULA_STARTS = ("=", "+", "-", "@")
DECIMALS = 4
SMALL = 0.1  # a size under this keeps its digits, not its decimals

INFO = {"description": "Model-labelled by detkit, and not yet checked by a person"}
VISIBLE = 2
DOUBTFUL_SCORE = 0.05  # detections down to this count towards the expected mistakes

TABLE = "predictions.csv"
COUNTS = "images.csv"
DATASET = "dataset.json"
RANKING = "ranking.json"
IMAGES = "images"
FRAME_QUALITY = 95
FRAME_SUFFIXES = {True: ".jpg", False: ".tif"}  # by whether a frame is RGB


class Place(NamedTuple):
    """Which image, or which frame of which video, stack or animation."""

    image_id: int
    file_name: str  # its path from the inputs' common folder
    frame: int | None = None
    frame_suffix: str = ".jpg"  # of its file in the dataset

    def as_row(self) -> Row:
        """The keys that name it in predictions.json."""
        row: Row = {"image_id": self.image_id, "file_name": self.file_name}
        return row if self.frame is None else row | {"frame": self.frame}


class Record(NamedTuple):
    """One image's or frame's results, for each of the files. A list is empty if its file is not asked for."""

    place: Place
    size: Size
    results: list[Row]  # for predictions.json
    table: list[Row]  # for predictions.csv
    labels: list[Row]  # for dataset.json
    expected_mistakes: float


class Records:
    """Records in a temporary `file`, so that a video of any length takes the same memory.

    They may be added in any order, and are given back by `image_id`.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offsets: dict[int, int] = {}
        self.has_frames = False

    def add(self, record: Record) -> None:
        offset = self._file.seek(0, os.SEEK_END)
        pickle.dump(record, self._file)
        self._file.flush()
        self._offsets[record.place.image_id] = offset
        self.has_frames |= record.place.frame is not None

    def __len__(self) -> int:
        return len(self._offsets)

    def __iter__(self) -> Iterator[Record]:
        for image_id in sorted(self._offsets):
            self._file.seek(self._offsets[image_id])
            yield pickle.load(self._file)


def result_rows(place: Place, found: Prediction, classes: Sequence[Category]) -> list[Row]:
    """A row of a COCO results file for each object, which also names its image and its class."""
    rows = []
    for index, row in enumerate(found.coco_rows()):
        category = classes[found.labels[index]]
        if found.is_rotated:
            row["rotated_box"] = found[index].rotated_boxes[0].tolist()
        rows.append(place.as_row() | {"category_id": category.id, "category": category.name} | row)
    return rows


def table_rows(found: Prediction, pixel: PixelSize) -> list[Row]:
    """A row of predictions.csv for each object. `object_id` is its value in the id map."""
    return [row | {"unit": pixel.unit, "object_id": number} for number, row in enumerate(found.rows(pixel), 1)]


def _write_json_list(rows: Iterable[Row], path: Path) -> None:
    """Write one row a line."""
    with path.open("w", encoding="ascii", newline="") as file:
        file.write("[\n")
        for number, row in enumerate(rows):
            file.write((",\n" if number else "") + json.dumps(row))
        file.write("\n]\n")


def _write_table(rows: Iterable[Row], columns: Sequence[str], path: Path) -> None:
    """Without the byte order mark, Excel would not read UTF-8."""
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        # Text is quoted, since in some countries a spreadsheet would split it at a semicolon.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_cell, columns))
        for row in rows:
            writer.writerow(_cell(row.get(column), column in Measurements._fields) for column in columns)


def _cell(value: object, is_size: bool = False) -> object:
    """An apostrophe keeps a spreadsheet from running a name as a formula."""
    if isinstance(value, str) and value.lstrip().startswith(FORMULA_STARTS):
        return f"'{value}"
    if not isinstance(value, float):
        return value
    return float(f"{value:.{DECIMALS}g}") if is_size and abs(value) < SMALL else round(value, DECIMALS)


def copy_name(place: Place) -> str:
    """The image's name in the dataset. A video's frames are in a folder with the video's name."""
    if place.frame is None:
        return place.file_name
    return f"{place.file_name}/{Path(place.file_name).stem}_{place.frame:06}{place.frame_suffix}"


def label_rows(found: Prediction) -> list[Row]:
    """Each object as a COCO annotation, without its own id and its image's."""
    all_polygons = found.polygons if found.masks is not None else None
    rows = []
    for index, box in enumerate(found.boxes.astype(float).round(2).tolist()):
        row: Row = {"category_id": int(found.labels[index]) + 1, "iscrowd": 0, "score": float(found.scores[index])}
        row |= model_labelled(row["score"]) | _shape(box, None if all_polygons is None else all_polygons[index])
        if found.keypoints is not None:
            row |= _keypoints(found.keypoints[index])
        rows.append(row)
    return rows


def expected_mistakes(scores: np.ndarray, threshold: float) -> float:
    """How many of an image's detections, also those under the threshold, are on its wrong side.

    One at the threshold is a coin toss, and one that scores 0 or 1 is certain. The images with
    the most of them teach the most.
    """
    return float(np.interp(scores, [0, threshold, 1], [0, 0.5, 0]).sum())


def write_dataset(records: Iterable[Record], class_names: Sequence[str], skeleton: Skeleton, path: Path) -> None:
    """Write dataset.json, a COCO dataset for a person to correct. It reads `records` twice.

    It has the images without detections too. CVAT and Label Studio need integer ids from 1, each
    image's size, `iscrowd`, and polygons rather than run lengths. Some versions of Label Studio's
    converter also need a `score`.
    """
    categories: dict[Id, str] = dict(enumerate(class_names, 1))
    with path.open("w", encoding="ascii") as file:
        file.write(f'{{"info": {json.dumps(INFO)}, "licenses": []')
        write_section(file, "categories", category_rows(categories, skeleton))
        write_section(file, "images", map(_image_row, records))
        write_section(file, "annotations", _annotation_rows(records))
        file.write("}\n")


def write_ranking(records: Iterable[Record], path: Path) -> None:
    """Write a JSON list of the images, with those first that would teach the most."""
    rows = [(copy_name(record.place), round(record.expected_mistakes, 3)) for record in records]
    rows.sort(key=lambda row: -row[1])
    _write_json_list(({"file_name": name, "expected_mistakes": mistakes} for name, mistakes in rows), path)


def _shape(box: list[float], parts: list[np.ndarray] | None) -> Row:
    """The box is the predicted one, as in predictions.json. An empty mask becomes its box."""
    outline = Polygons(tuple(parts)) if parts else Polygons.of_box(*box)
    x0, y0, x1, y1 = box
    return {
        "bbox": [x0, y0, round(x1 - x0, 2), round(y1 - y0, 2)],
        "area": round(outline.area(), 2),
        "segmentation": [] if parts is None else [part.ravel().tolist() for part in outline.parts],
    }


def _keypoints(keypoints: np.ndarray) -> Row:
    """[P, 3]. A keypoint that the model doubts is left for the person to place."""
    is_found = keypoints[:, 2] >= LEAST_KEYPOINT_CONFIDENCE
    numbers: list[float] = []
    for (x, y), found in zip(keypoints[:, :2].tolist(), is_found, strict=True):
        numbers += (round(x, 2), round(y, 2), VISIBLE) if found else (0, 0, 0)
    return {"keypoints": numbers, "num_keypoints": int(is_found.sum())}


def _image_row(record: Record) -> Row:
    """`video_id` keeps one file's frames in one split."""
    place = record.place
    height, width = record.size
    row = {"id": place.image_id, "file_name": copy_name(place), "height": height, "width": width}
    return row if place.frame is None else row | {"video_id": place.file_name, "frame": place.frame}


def _annotation_rows(records: Iterable[Record]) -> Iterator[Row]:
    ids = itertools.count(1)
    for record in records:
        for label in record.labels:
            yield {"id": next(ids), "image_id": record.place.image_id} | label


class ExtraFiles(NamedTuple):
    """The files to write besides predictions.json."""

    overlays: bool = True
    coco: bool = False
    csv: bool = False
    id_maps: bool = False
    geojson: bool = False
    tracks: bool = False  # as a column


class ResultsFolder:
    """Claims the paths for the results of `files`, by name, as it is made. Threads may share it."""

    def __init__(self, path: Path, job: str, files: Mapping[str, Path], extras: ExtraFiles) -> None:
        self.path = path
        self.extras = extras
        self._output = Output(path, job)
        self.files = _without_own(files, self._output)
        self._overlays = _paths_by_stem(path / OVERLAYS, self.files, ".jpg", ".mp4") if extras.overlays else {}
        self._id_maps = _paths_by_stem(path / ID_MAPS, self.files, ".png") if extras.id_maps else {}
        self._layers = _paths_by_stem(path, self.files, ".geojson") if extras.geojson else {}
        self._copies = _copy_paths(path, self.files) if extras.coco else {}

        is_written = {
            PREDICTIONS: True,
            TABLE: extras.csv,
            COUNTS: extras.csv,
            DATASET: extras.coco,
            RANKING: extras.coco,
        }
        self._lists = [path / name for name in is_written if is_written[name]]
        self._drawn: set[Path] = set()
        by_file = (self._overlays, self._id_maps, self._layers, self._copies)
        self._output.claim([*self._lists, *(path for paths in by_file for path in paths.values())])

    def write_overlay(self, place: Place, picture: np.ndarray) -> None:
        self._write_for(place, self._overlays, OVERLAYS, as_jpeg(picture))

    def write_id_map(self, place: Place, content: bytes) -> None:
        self._write_for(place, self._id_maps, ID_MAPS, content)

    def write_geojson(self, place: Place, text: str) -> None:
        self._write_for(place, self._layers, "", text.encode())

    def _write_for(self, place: Place, paths: Mapping[str, Path], folder: str, content: bytes) -> None:
        """Each page or frame gets a file of its own, in a folder with its stack's name."""
        path = paths[place.file_name]
        if place.frame is not None:
            path = (self.path / folder / copy_name(place)).with_suffix(path.suffix)
        self._output.write_bytes(path, content)
        self._drawn.add(path)

    @contextmanager
    def overlay_video(self, name: str, rate: Fraction) -> Iterator[VideoWriter | None]:
        """None if no overlays are asked for."""
        if not self.extras.overlays:
            yield None
            return
        with closing(VideoWriter(self._overlays[name], rate, self._output.atomic_write)) as writer:
            try:
                yield writer
            finally:
                if writer.count:
                    self._drawn.add(self._overlays[name])

    def add_to_dataset(self, place: Place, pixels: np.ndarray) -> None:
        """Copy an image into the dataset, unless it lies there already, or save a frame."""
        if place.frame is not None:
            self._output.write_bytes(self.path / IMAGES / copy_name(place), frame_file(pixels, place))
        elif place.file_name in self._copies:
            with self._output.atomic_write(self._copies[place.file_name]) as temporary:
                shutil.copyfile(self.files[place.file_name], temporary)

    def write_lists(self, records: Records, model: DetectorLike) -> None:
        """Write the files that cover all images."""
        write = self._output.atomic_write
        with write(self.path / PREDICTIONS) as temporary:
            _write_json_list((row for record in records for row in record.results), temporary)
        if self.extras.csv:
            place = ["file_name", "frame"] if records.has_frames else ["file_name"]
            with write(self.path / TABLE) as temporary:
                objects = (record.place.as_row() | row for record in records for row in record.table)
                columns = [*place, *COLUMNS, *keypoint_columns(model.config.skeleton), *SIZE_COLUMNS]
                columns += ROTATED_COLUMNS if model.config.mask_head and model.config.mask_head.rotated_boxes else ()
                _write_table(objects, columns + ["track_id"] * self.extras.tracks, temporary)
            with write(self.path / COUNTS) as temporary:
                by_class = [f"count_{category.name}" for category in model.classes if len(model.classes) > 1]
                counts = (dict.fromkeys(by_class, 0) | _count_row(record) for record in records)
                _write_table(counts, [*place, "count", *by_class], temporary)
        if self.extras.coco:
            names = [category.name for category in model.classes]
            with write(self.path / DATASET) as temporary:
                write_dataset(records, names, model.config.skeleton, temporary)
            with write(self.path / RANKING) as temporary:
                write_ranking(records, temporary)

    def remove_outdated(self) -> None:
        """Delete earlier overlays, id maps and tables, unless they were written again.

        A dataset and GeoJSON stay, since somebody may be correcting them.
        """
        folders = {self.path / OVERLAYS, self.path / ID_MAPS}
        pictures = [path for path in self._output.listed() if folders.intersection(path.parents)]
        self._output.remove({*pictures, self.path / TABLE, self.path / COUNTS} - {*self._lists, *self._drawn})


def _count_row(record: Record) -> Row:
    by_class = Counter(f"count_{row['category']}" for row in record.results)
    return record.place.as_row() | {"count": len(record.results)} | by_class


def frame_file(pixels: np.ndarray, place: Place) -> bytes:
    """The content of the image file for a frame, uint8 [H, W, bands]."""
    if place.frame_suffix == ".jpg":
        return as_jpeg(pixels, FRAME_QUALITY)
    file = io.BytesIO()
    tifffile.imwrite(file, pixels.transpose(2, 0, 1), photometric="minisblack", compression="zlib")
    return file.getvalue()


def _without_own(files: Mapping[str, Path], output: Output) -> dict[str, Path]:
    """Leave out the overlays and copies that an earlier attempt has left among the inputs."""
    own = {os.path.abspath(path) for path in output.listed()}  # noqa: PTH100, as `find_inputs` does
    return {name: path for name, path in files.items() if str(path) not in own}


def _paths_by_stem(folder: Path, files: Mapping[str, Path], usual: str, for_videos: str = "") -> dict[str, Path]:
    """With the `usual` suffix .jpg, a.png becomes a.jpg; and if that is taken, a.png.jpg."""
    paths = {}
    taken = set()
    for name, file in files.items():
        suffix = for_videos if for_videos and is_video(file) else usual
        path = Path(name).with_suffix(suffix).as_posix()
        while fold(path) in taken:
            stem = path if path.startswith(name) else name
            path = stem + suffix
        paths[name] = folder / path
        taken.add(fold(path))
    return paths


def _copy_paths(folder: Path, files: Mapping[str, Path]) -> dict[str, Path]:
    paths = {name: folder / IMAGES / name for name, file in files.items() if not is_video(file)}
    return {name: path for name, path in paths.items() if os.path.realpath(path) != os.path.realpath(files[name])}
