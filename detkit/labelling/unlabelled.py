"""`data.unlabelled`: finds the images that a run may learn from, and has the teacher label them."""

import json
import logging
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from detkit.config.data import DataConfig
from detkit.config.schema import Config
from detkit.data.annotations import Annotations, ImageEntry, labelled_only_for
from detkit.data.checks.images import check_images
from detkit.data.checks.inspection import Inspection
from detkit.data.copies import MAX_DISTANCE, perceptual_hash, spectra_of
from detkit.data.discovery.sources import DatasetLabels
from detkit.data.findings import Findings
from detkit.data.formats.coco import category_rows, model_labelled
from detkit.data.formats.label_files import LabelFiles
from detkit.data.images.bands import picture_of_array
from detkit.data.images.decoding import read_image, reading, render
from detkit.data.leaks import unrelated_images
from detkit.errors import DataError
from detkit.inference.backend import ImageDetector, helper_threads, map_ahead, unlabelled
from detkit.inference.inputs import find_inputs, is_video, require_readable
from detkit.inference.predictions import Prediction
from detkit.inference.video import COPY_AGAIN, open_video
from detkit.outputs import Output
from detkit.progress import progress_bar
from detkit.results import FRAME_SUFFIXES, Place, copy_name, frame_file
from detkit.sharing import path_from
from detkit.structures.category import Id

log = logging.getLogger(__name__)
LABELS = "teacher-labels.json"  # in the run's folder, like the FRAMES of the videos
FRAMES = "frames"
MOST_FRAMES = 1000  # of one video, which otherwise gives one a second
UNSURE_SHARE = 0.4  # a detection that scores between this share of the threshold and the threshold is ignored
# detkit wrote these labels, so nothing in them is to be guessed or doubted.
AS_WRITTEN = DataConfig(box_format="xywh", coordinates="pixels", images_without_labels="background")


def find_unlabelled(inspection: Inspection, output: Output) -> list[ImageEntry]:
    """The checked images and frames of `data.unlabelled`, without those that the dataset has or that would leak."""
    config = inspection.config
    images = []
    for name, path in find_inputs(config.data.unlabelled).items():
        require_readable(path)
        if not path.is_relative_to(output.folder.absolute()):
            files = _save_frames(name, path, inspection, output) if is_video(path) else [path]
            images += [ImageEntry(str(file), file.name, None, path, path=file) for file in files]

    findings = Findings(drops=config.data.drop_bad_records)
    check_images(images, LabelFiles("coco", Path(config.data.unlabelled[0]), ()), config.model.input, findings)
    findings.refuse_errors()

    usable = unrelated_images([image for image in images if image.digest], inspection)
    if not usable:
        what = "every unlabelled image is in the dataset already, or is a copy or a frame of what is scored"
        raise DataError(what, "data.unlabelled", "give other images, or leave it out")
    if len(usable) < len(images):
        why = "they are unreadable or labelled, or are copies or frames of what is scored"
        log.info("%d of the %d unlabelled images are left out: %s", len(images) - len(usable), len(images), why)
    return usable


def _save_frames(name: str, path: Path, inspection: Inspection, output: Output) -> list[Path]:
    """Also save each frame that is the likest so far to a scored image, so that a leak shows."""
    input = inspection.config.model.input
    scored = [image for split, labels in inspection.repaired.items() if split != "train" for image in labels.images]
    spectra = spectra_of(scored).reshape(-1, 64)
    nearest = np.full(len(scored), MAX_DISTANCE)

    files = []
    with open_video(path) as video, reading(path):
        step = max(round(video.rate), math.ceil(video.stated_frames / MOST_FRAMES), 1)
        for number, bands in progress_bar(name, video.frames(), total=video.stated_frames or None, leave=False):
            pixels = render(picture_of_array(bands, input), input)
            distances = np.linalg.norm(spectra - np.frombuffer(perceptual_hash(pixels) or bytes(128), "<f2"), axis=1)
            if number % step == 0 or (distances < nearest).any():
                nearest = np.minimum(nearest, distances)
                place = Place(0, name, number, FRAME_SUFFIXES[input.bands == 3])
                files.append(output.folder.absolute() / FRAMES / copy_name(place))
                output.write_bytes(files[-1], frame_file(pixels, place))
        if video.damaged and not inspection.config.data.drop_bad_records:
            raise DataError("some frames are damaged", path, f"{COPY_AGAIN}, or set data.drop_bad_records=true")
    return files


def write_labels(
    images: Sequence[ImageEntry], teacher: ImageDetector, threshold: float, seconds: float, output: Output
) -> None:
    """Write what the teacher finds in the images as a COCO file. After `seconds`, it leaves the rest out."""
    model = teacher.model
    deadline = time.monotonic() + seconds

    def in_time() -> Iterator[Path]:
        for image in progress_bar("the teacher labels images", images, unit="image"):
            yield image.path or Path()
            if time.monotonic() > deadline:
                log.info("the other unlabelled images are left out; raise train.max_minutes to use them")
                return

    samples = map_ahead(lambda path: unlabelled(read_image(path, model.config.input)), in_time(), helper_threads(model))
    image_rows, rows = [], []
    for found in teacher(samples, UNSURE_SHARE * threshold):
        height, width = found.prediction.size
        file_name = path_from(output.folder, images[found.index].path or Path())
        image_rows.append({"id": found.index, "file_name": file_name, "height": height, "width": width})
        rows += [{"image_id": found.index} | row for row in _label_rows(found.prediction, threshold)]

    names: dict[Id, str] = dict(enumerate(category.name for category in model.classes))
    document = {
        "categories": list(category_rows(names, model.config.skeleton)),
        "images": image_rows,
        "annotations": [{"id": number} | row for number, row in enumerate(rows, 1)],
    }
    output.write_text(output.folder / LABELS, json.dumps(document))


def _label_rows(found: Prediction, threshold: float) -> Iterator[dict[str, Any]]:
    """What the teacher is unsure of becomes a crowd region, which is taught neither as object nor as background."""
    for label, row in zip(found.labels.tolist(), found.coco_rows(), strict=True):
        score = row.pop("score")
        if score <= threshold:
            row = {"bbox": row["bbox"], "iscrowd": 1}
        elif "keypoints" in row:
            row["keypoints"][2::3] = [2 * (confidence > threshold) for confidence in row["keypoints"][2::3]]
        yield {"category_id": label} | row | model_labelled(score)


def read_labels(folder: Path, config: Config, class_names: Sequence[str]) -> Annotations:
    """The labels that `write_labels` wrote. An image counts as labelled only for the classes that the teacher knows."""
    path = folder / LABELS
    inspection = Inspection(config.model_copy(update={"data": AS_WRITTEN}))
    inspection.read(DatasetLabels({"train": [LabelFiles("coco", path, (path,))]}))
    for error in inspection.findings.errors():
        if error.code in ("unreadable_file", "missing_image", "unreadable_image", "image_size_differs"):
            raise DataError(f"{error.what}: {error.examples[0]}", path, "restore it, or delete this file to label anew")

    labels = inspection.repaired["train"].with_skeleton(config.model.skeleton)
    unsure = int(labels.objects.crowd.sum())
    counts = len(labels.objects) - unsure, len(labels.images), unsure
    log.info("the teacher has found %d objects in %d unlabelled images, and %d unsure ones, which are ignored", *counts)
    known = set(labels.categories.values())
    return labels if known.issuperset(class_names) else labelled_only_for(labels, known)
