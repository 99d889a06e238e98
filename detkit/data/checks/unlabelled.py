"""Tells images that show only background from images that nobody has labelled yet.

Training on the second kind teaches the model that its objects are background, and scoring them
counts its right detections as false.
"""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

from detkit.config.data import DataConfig
from detkit.data.annotations import Annotations
from detkit.data.findings import Findings
from detkit.data.formats.coco import is_written_coco
from detkit.data.formats.label_files import LabelFiles
from detkit.data.images.naming import is_image
from detkit.errors import abridge
from detkit.structures.category import Id

# Their tools export every image of a job, whether or not anyone has looked at it.
LISTING_FORMATS = ("coco", "cvat", "via", "createml")
FEW = 2  # so many images are background in a split of any size
MAX_WITHOUT_FILE = 0.2  # Ultralytics advises up to a tenth of background images
MAX_WITHOUT_OBJECTS = 0.6  # half of the images in COCO's keypoint files show no person


def without_unlabelled(
    source: Annotations, labels: LabelFiles, examined: Collection[Id], config: DataConfig, findings: Findings
) -> Annotations:
    """Apply `data.images_without_labels`. `examined` are the images that the labels say something about."""
    choice = config.images_without_labels
    if labels.format == "yolo":  # an empty file states background, and a missing one states nothing
        is_open = np.array([is_image(image.source) for image in source.images], bool)
    elif labels.format in LISTING_FORMATS and not labels.is_per_image:
        is_open = np.array([image.id not in examined for image in source.images], bool)
    else:
        return source
    if choice == "background" or not is_open.any():
        return source

    images = tuple(source.images[position] for position in np.flatnonzero(is_open))
    files = [image.path or Path(image.file_name) for image in images]
    share = f"{len(images)} of the {len(is_open)} images of {source.path}"
    if choice == "auto" and labels.format != "yolo":
        # Datasets with many true negatives look the same, so only the user can tell.
        is_checked = findings.has_error_in(source.path) or is_written_coco(labels.path)
        if _looks_unfinished(is_open) and not is_checked:
            findings.add("mostly_unlabelled", f"{share}: {abridge(file.name for file in files)}")
        return source
    if choice == "auto" and len(images) <= max(FEW, MAX_WITHOUT_FILE * len(is_open)):
        findings.add_files("image_without_labels", files)
        return source

    findings.add_files("unlabelled_image", files, share)
    return replace(source.with_images(~is_open), left_out=images)


def _looks_unfinished(is_open: np.ndarray) -> bool:
    """Whether most listed images have no objects, or the whole second half of the list has none.

    A file without any object is a set of negatives, or a test split that is published without labels.
    """
    if is_open.all() or is_open.sum() <= 2 * FEW:
        return False
    return bool(is_open.mean() > MAX_WITHOUT_OBJECTS or is_open[len(is_open) // 2 :].all())
