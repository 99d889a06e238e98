"""DOTA: a text file for each image. A line has a rotated box's four corners in pixels, its class, and `difficult`."""

import re

from detkit.data.formats.common import values
from detkit.data.formats.common.builder import Builder, Entry
from detkit.data.formats.label_files import LabelFiles
from detkit.data.images.naming import image_names_for

HEADER = re.compile(r"(?i)(imagesource|gsd|acquisition dates?)\s*:")
ROW = re.compile(r"(?P<corners>(?:[^\s,;]+[\s,;]+){8})(?P<name>.+?)(?:[\s,;]+(?P<difficult>[012]))?")


def read(labels: LabelFiles, builder: Builder) -> None:
    """Add the image and the objects of each text file to `builder`. Difficult ones are ignored, as in DOTA."""
    for path in labels.files:
        with builder.noting("unreadable_label_file", path):
            lines = [line.strip() for line in values.read_lines(path)]
            image = builder.new_image(path, *image_names_for(path))
            for number, line in enumerate(lines, 1):
                if not line or HEADER.match(line):
                    continue
                id = f"on line {number}"
                with builder.noting("bad_entry", builder.place(id, image.id)):
                    row = ROW.fullmatch(line)
                    if row is None:
                        raise ValueError("it is not eight numbers and a class")
                    corners = [
                        values.parse_number(word, "a corner") for word in re.findall(r"[^\s,;]+", row["corners"])
                    ]
                    category = builder.category_named(values.parse_name(row["name"]))
                    is_difficult = row["difficult"] in ("1", "2")
                    builder.add_object(Entry(id, image.id, category, segmentation=[corners], iscrowd=is_difficult))
