"""Tells a label file's format from how it starts."""

import os
import re
from contextlib import suppress
from pathlib import Path

from detkit.config.schema import Format
from detkit.data.formats import unsupported
from detkit.data.formats.common.image_names import is_image_name
from detkit.data.formats.tables.sheet import Sheet, find_sheet
from detkit.data.formats.unsupported import UnsupportedFormat
from detkit.files import decode_text

Recognised = Format | UnsupportedFormat | None

# How much of a file is looked at.
HEAD_BYTES = {".json": 1 << 18, ".xml": 1 << 16, ".txt": 1 << 12, ".csv": 1 << 14, ".tsv": 1 << 14}
HEAD_BYTES |= dict.fromkeys(unsupported.JSON_LINES_SUFFIXES, 1 << 14)
LABEL_SUFFIXES = frozenset({*HEAD_BYTES, *unsupported.BY_SUFFIX})  # in lower case

JSON_MARK = re.compile(r'"(\w+)"\s*:\s*([\[{]|"\w{1,20}")?')
XML_ROOT = re.compile(r"(?s)<!--.*?(?:-->|$)|<(?:\w+:)?(\w+)")
YOLO_ROW = re.compile(r"\W*\d+(\.0*)?([ \t,]+[-+\d.,eE]+){4}")
PLAIN_YOLO_ROW = re.compile(rb"\d+( [01]\.\d+){4,}\r?(\n|$)")
# Darknet's anchors, or a list of ids: unlike a YOLO row, it has no class 0 and few fractions.
NUMBER_LIST = re.compile(r"(?:0\.\d+, ?){0,2}(?:[1-9]\d*(?:\.\d+)?(?:, ?| )){5,}[1-9][\d.]*,?")
THREE_NUMBERS = re.compile(r"\d[ ,] ?-?\d+(\.\d*)?[ ,] ?-?\d")
SAMPLED_LINES = 20


def format_of(path: Path) -> Recognised:
    """The format of a label file, or None if it is no label file or cannot be read."""
    suffix = path.suffix.lower()
    try:
        if suffix not in LABEL_SUFFIXES or not path.is_file():
            return None
        if suffix in unsupported.BY_SUFFIX:
            return unsupported.BY_SUFFIX[suffix]

        with path.open("rb") as file:
            content = file.read(HEAD_BYTES[suffix])
        if suffix == ".txt" and PLAIN_YOLO_ROW.match(content):  # there may be a million such files
            return "yolo"
        head = decode_text(content, errors="ignore")  # it may be cut inside a character
        is_cut = len(content) == HEAD_BYTES[suffix]

        if suffix == ".json":
            format = _json_format(head)
            if format == "coco" and is_cut and _ends_as_panoptic(path):
                return unsupported.PANOPTIC
            return format
    except (OSError, UnicodeError):
        return None

    if suffix == ".xml":
        return _xml_format(head)
    if suffix in unsupported.JSON_LINES_SUFFIXES:
        return unsupported.JSON_LINES if unsupported.JSON_LINES_GEOMETRY.search(head) else None

    lines = [line for line in head.splitlines() if line.strip()]
    if is_cut and len(lines) > 1:
        lines.pop()
    return _text_format(lines) if suffix == ".txt" else _table_format(lines) or _rows_format(lines)


def json_marks(text: str) -> set[str]:
    """The keys in a piece of JSON: each alone, and with the bracket or the word that follows it.

    `{"images": [], "type": "a"}` has the marks `images`, `images[`, `type` and `type"a"`.
    """
    pairs = set(JSON_MARK.findall(text))
    return {key for key, _ in pairs} | {key + value for key, value in pairs}


def _json_format(head: str) -> Recognised:
    marks = json_marks(head)
    is_list = head.lstrip().startswith("[")
    if "segments_info[" in marks:
        return unsupported.PANOPTIC
    # First, since a COCO file may have any of the other formats' words among its attributes.
    if not is_list and ("images[" in marks or {"annotations[", "image_id"} <= marks):
        return "coco"

    for required, format in unsupported.BY_JSON_MARKS.items():
        if marks.issuperset(required):
            return format
    if _is_label_studio(marks, is_list):
        return "label_studio"
    if _is_createml(marks, is_list):
        return "createml"

    if marks & {"images[", "annotations[", "synset"}:
        return "coco"
    if "shapes" in marks:
        return "labelme"
    if marks & {"_via_settings", "_via_img_metadata", "regions"}:
        return "via"
    if marks & {"box2d", "poly2d", "videoName"}:
        return "bdd100k"
    return None


def _is_label_studio(marks: set[str], is_list: bool) -> bool:
    has_task = "data{" in marks and bool(marks & {"annotations[", "completions["})
    # One painted mask may fill the whole head.
    has_results = "result[" in marks and bool(marks & {"from_name", "completed_by", "annotations["})
    is_minimal = bool(marks & {"original_width", 'format"rle"'}) or {"annotator", "annotation_id"} <= marks
    return has_task or has_results or (is_list and is_minimal and "image_id" not in marks)


def _is_createml(marks: set[str], is_list: bool) -> bool:
    has_objects = bool(marks & {"annotations[", "annotation["})
    has_image = bool(marks & {"image", "imagefilename", "imageURL"})
    # The first images may all be without objects.
    has_only_images = is_list and has_image and not marks & {"bbox", "label", "id"}
    return has_objects and ("coordinates{" in marks or has_only_images)


def _ends_as_panoptic(path: Path) -> bool:
    """A large file's images fill its head, but its annotations then reach nearly to its end."""
    with path.open("rb") as file:
        file.seek(-HEAD_BYTES[".json"], os.SEEK_END)
        return "segments_info[" in json_marks(decode_text(file.read(), errors="ignore"))


def _xml_format(head: str) -> Recognised:
    tags = (match[1] for match in XML_ROOT.finditer(head) if match[1])
    root = next(tags, "")
    if root == "annotation":
        return "voc"

    inner = set(tags)
    if root == "annotations":
        if "track" in inner and "image" not in inner:
            return unsupported.CVAT_VIDEO
        return "cvat" if inner & {"version", "meta", "image"} else None
    for (known_root, tag), format in unsupported.BY_XML_TAGS.items():
        if root == known_root and tag in inner:
            return format
    return unsupported.BY_XML_ROOT.get(root)


def _text_format(lines: list[str]) -> Recognised:
    other = _rows_format(lines)
    if other:
        return other
    if len(lines) == 1 and "," in lines[0] and NUMBER_LIST.fullmatch(" ".join(lines[0].split())):
        return None

    # A first row without letters names no image and no column, so this is no table.
    if lines and YOLO_ROW.match(lines[0]) and not re.search(r"[^\W\deE]", lines[0]):
        return "yolo"
    sheet = find_sheet(lines)
    if sheet and sheet.columns.image is not None and _has_numbers(sheet):  # a README may list the columns
        return None if _holds_detections(sheet) else "table"
    return "yolo" if any(YOLO_ROW.match(line) for line in lines) else None


def _rows_format(lines: list[str]) -> UnsupportedFormat | None:
    """The format that all of a text file's first lines fit."""
    rows = [" ".join(line.split()) for line in lines[:SAMPLED_LINES]]
    # A list of images fits some of the patterns, but it has no numbers.
    if not any(THREE_NUMBERS.search(row) and not is_image_name(row) for row in rows):
        return None
    for pattern, format in unsupported.BY_ROWS.items():
        if all(pattern.fullmatch(row) for row in rows):
            return format
    return None


def _table_format(lines: list[str]) -> Recognised:
    sheet = find_sheet(lines)
    if sheet:
        return None if _holds_detections(sheet) else "table"

    top = "\n".join(lines[:SAMPLED_LINES]).lower()
    return next((format for name, format in unsupported.BY_COLUMN.items() if name in top), None)


def _has_numbers(sheet: Sheet) -> bool:
    with suppress(ValueError):
        return any(re.match(r"\W*\d", row.cell(sheet.columns.box[0])) for row in sheet.rows())
    return False


def _holds_detections(sheet: Sheet) -> bool:
    """Open Images' labels have a confidence too, but it is 1."""
    with suppress(ValueError):
        scores = (row.cell(sheet.columns.score) for row in sheet.rows())
        return any(re.match(r"0?[.,]\d", score) for score in scores)
    return False
