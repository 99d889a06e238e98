"""Warns of class names that may be garbled, because their file is not in Unicode."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from detkit.data.annotations import Annotations
from detkit.data.findings import Findings
from detkit.data.formats.common import values
from detkit.data.formats.label_files import LabelFiles
from detkit.errors import abridge
from detkit.files import encoding_of


def check_name_encoding(annotations: Annotations, labels: LabelFiles, findings: Findings) -> None:
    """Add `names_not_utf8` for class names that were read from a code page.

    A few names are too little to detect a code page reliably: the bytes of Shift-JIS or
    Windows-1251 are often valid in Windows-1252 or GBK too, and give other letters there.
    """
    if labels.format == "masks":  # its folders name the classes
        return

    names_by_file: dict[Path, list[str]] = {}
    for position, name in enumerate(annotations.categories.values()):
        if not name.isascii():
            names_by_file.setdefault(_file_naming(position, annotations, labels), []).append(name)

    for file, names in names_by_file.items():
        with suppress(ValueError):  # the reader has reported an unreadable file
            encoding = encoding_of(values.read_bytes(file))
            if not encoding.lower().startswith(("ascii", "utf")):
                findings.add("names_not_utf8", f"{file}, read as {encoding}: {abridge(map(repr, names))}")


def _file_naming(category: int, annotations: Annotations, labels: LabelFiles) -> Path:
    """The file that gives a category its name."""
    if labels.settings.file:
        return labels.settings.file
    rows = np.flatnonzero(annotations.objects.category == category)
    if labels.is_per_image and len(rows):
        return annotations.images[annotations.objects.image[rows[0]]].source
    return labels.files[0]
