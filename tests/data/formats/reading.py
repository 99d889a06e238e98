"""Reads label files with one format's reader, without discovery and without images."""

import numpy as np

from detkit.config.data import DataConfig
from detkit.data.annotations import to_pixels
from detkit.data.findings import Findings
from detkit.data.formats.label_files import LabelFiles
from detkit.data.formats.readers import read_labels
from detkit.data.formats.recognise import format_of


def read_files(*paths, format=None, subset=None, **settings):
    """The annotations in pixels, and the examples of each finding by its code."""
    findings = Findings()
    labels = LabelFiles(format or format_of(paths[0]), paths[0], paths, subset=subset)
    builder = read_labels(labels, DataConfig(**settings), findings, needs_keypoints=False)
    annotations = builder.finish()
    found = {finding.code: "\n".join(finding.examples) for finding in findings}
    return to_pixels(annotations) if builder.in_fractions else annotations, found


def boxes_of(annotations):
    """Each object's file name, class and box, in the order read."""
    return [
        (image.file_name, annotations.categories[entry.category], *np.round(entry.box, 3).tolist())
        for image, entry in annotations.entries()
    ]


def masks_of(annotations):
    """Each object's mask, as bool [H, W]."""
    return [entry.mask.rasterise(image.size, image.size).to_array(image.size) for image, entry in annotations.entries()]
