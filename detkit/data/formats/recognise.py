"""Tells a label file's format from how it starts."""

import re
from pathlib import Path

from detkit.config.schema import Format

HEAD = 1 << 18
# In this order: a COCO file may have any of the other formats' words among its attributes.
JSON_MARKS: dict[Format, bytes] = {
    "coco": rb'"(images|annotations)"\s*:\s*\[|"synset"',
    "labelme": rb'"shapes"\s*:',
    "via": rb'"_via_(settings|img_metadata)"|"regions"\s*:',
    "bdd100k": rb'"(box2d|poly2d|videoName)"\s*:',
}
YOLO_ROW = rb"(?m)^\W*\d+(\.0*)?([ \t,]+[-+\d.,eE]+){4}"


def format_of(path: Path) -> Format | None:
    suffix = path.suffix.lower()
    try:
        if suffix not in (".json", ".xml", ".txt") or not path.is_file():
            return None
        with path.open("rb") as file:
            head = file.read(HEAD if suffix == ".json" else 2048).replace(b"\0", b"")  # whatever its encoding
    except OSError:
        return None
    if suffix == ".json":
        return next((format for format, mark in JSON_MARKS.items() if re.search(mark, head)), None)
    if suffix == ".xml":
        return "voc" if re.search(rb"<(\w+:)?annotations?\b", head) else None
    return "yolo" if re.search(YOLO_ROW, head) else None
