"""Reads a split's label files with their format's reader."""

from pathlib import Path

from detkit.config.data import DataConfig, Format
from detkit.data.findings import Findings
from detkit.data.formats import (
    bdd100k,
    coco,
    createml,
    cvat,
    dota,
    geojson,
    label_studio,
    labelme,
    mask_images,
    tables,
    via,
    voc,
    yolo,
)
from detkit.data.formats.common.builder import Builder
from detkit.data.formats.label_files import BARE_BOXES, LabelFiles

READERS = {
    "coco": coco.read,
    "voc": voc.read,
    "yolo": yolo.read,
    "labelme": labelme.read,
    "via": via.read,
    "bdd100k": bdd100k.read,
    "masks": mask_images.read,
    "cvat": cvat.read,
    "table": tables.read,
    "label_studio": label_studio.read,
    "createml": createml.read,
    "dota": dota.read,
    "geojson": geojson.read,
}
# For the formats whose records may name their own split.
SUBSET_READERS = {"cvat": cvat.subsets, "table": tables.subsets}


def read_labels(labels: LabelFiles, config: DataConfig, findings: Findings, needs_keypoints: bool) -> Builder:
    """Read one split's labels, and add their faults to `findings`.

    Returns the filled `Builder`, whose `finish` gives the `Annotations`.
    """
    if labels.format not in BARE_BOXES:
        config = config.model_copy(update={"box_format": None, "coordinates": None})

    builder = Builder(labels.path, config, findings, needs_keypoints)
    builder.in_fractions = config.coordinates == "fractions"
    with builder.noting("unreadable_file", labels.path):
        READERS[labels.format](labels, builder)
    return builder


def subsets_of(format: Format, path: Path) -> list[str]:
    """The splits to which a file assigns its records, as it spells them, for `LabelFiles.subset`.

    "" is among them if only some records name one. The list is empty if none does, or if the file
    cannot be read, which `read_labels` reports.
    """
    if format not in SUBSET_READERS:
        return []
    try:
        subsets = list(dict.fromkeys(SUBSET_READERS[format](path)))
    except ValueError:
        return []
    return subsets if any(subsets) else []
