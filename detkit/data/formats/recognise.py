"""Detects a label file's format from how it starts.

That includes the formats that detkit does not read, so that it can name them and say how to convert them.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from detkit.config.data import Format
from detkit.data.formats.common import values
from detkit.data.formats.table_layout import Sheet, find_sheet
from detkit.files import decode_text


class UnsupportedFormat(NamedTuple):
    """A format that detkit does not read. The error names it, so that it is not mistaken for a damaged file."""

    name: str
    fix: str


TABLE = "a CSV table with the columns filename, class, xmin, ymin, xmax, ymax"
AS_TABLE = f"write its boxes as {TABLE}"
AS_COCO = "convert it to COCO JSON"

PANOPTIC = UnsupportedFormat(
    "COCO panoptic (`segments_info`)",
    "use the dataset's instances_*.json, or make one with panopticapi's panoptic2detection_coco_format.py",
)
CVAT_VIDEO = UnsupportedFormat(
    "CVAT for video",
    "export the task as `CVAT for images` or `COCO`, and save its images too",
)
TFRECORD = UnsupportedFormat(
    "TFRecord",
    "give the XML or CSV files that it was made from, with the images, or download the dataset as COCO",
)
WORKBOOK = UnsupportedFormat("a spreadsheet workbook", "if it holds boxes, save that sheet as CSV")
JSON_LINES = UnsupportedFormat("a JSON Lines manifest", f"{AS_COCO}, or {AS_TABLE}")

BY_SUFFIX: dict[str, Format | UnsupportedFormat] = {
    ".tfrecord": TFRECORD,
    ".tfrecords": TFRECORD,
    ".record": TFRECORD,
    ".xlsx": WORKBOOK,
    ".xls": WORKBOOK,
    ".ods": WORKBOOK,
    ".geojson": "geojson",
    ".parquet": UnsupportedFormat("Parquet", f"save its images as files, and {AS_TABLE}"),
}

# An XML file's root, and the tags that must follow if other files have that root too.
BY_XML_TAGS = {
    ("HRSC_Image",): UnsupportedFormat("HRSC2016's XML", AS_TABLE),
    ("ASAP_Annotations",): UnsupportedFormat("ASAP's XML", f"cut the slides into tiles, and {AS_COCO}"),
    ("PcGts",): UnsupportedFormat("PAGE XML", AS_COCO),
    ("dataset", "images"): UnsupportedFormat("dlib's imglab XML", AS_TABLE),
    ("sequence", "target_list"): UnsupportedFormat("UA-DETRAC's XML", AS_TABLE),
}

# The marks that a JSON file must all have, as `_json_marks` spells them.
BY_JSON_MARKS: dict[tuple[str, ...], Format | UnsupportedFormat] = {
    ('description"ISAT"',): UnsupportedFormat("ISAT", "export it as COCO with ISAT's own converter"),
    ("item1{", "bounding_box"): UnsupportedFormat(
        "DeepFashion2's JSON for each image",
        "convert it with deepfashion2_to_coco.py, from DeepFashion2's repository",
    ),
    ("objects[", "classTitle"): UnsupportedFormat(
        "Supervisely's own JSON",
        "export the project with Supervisely's app `Export to COCO`",
    ),
    ("objects[", "imgHeight"): UnsupportedFormat(
        "Cityscapes' JSON",
        "convert it with MMDetection's tools/dataset_converters/cityscapes.py, which writes COCO",
    ),
    ("items[", "categories{"): UnsupportedFormat("Datumaro", "export it as COCO, from CVAT or with `datum convert`"),
    ("asset{", "regions["): UnsupportedFormat("VoTT's JSON", "export the project from VoTT as CSV or Pascal VOC"),
    ("item{", "slots["): UnsupportedFormat("V7's Darwin JSON", "export the dataset from V7 as COCO"),
    ("project{", "metadata{", "xy["): UnsupportedFormat("VIA 3", f"{AS_COCO}, or {AS_TABLE}"),
    ("annotations[", "bbox_mode"): UnsupportedFormat(
        "detectron2's list of dataset dicts",
        "write it as COCO with detectron2's `convert_to_coco_json`",
    ),
    ("instances[", "metadata{"): UnsupportedFormat("SuperAnnotate's JSON", AS_COCO),
    ("captures[", "sequence"): UnsupportedFormat("Unity Perception's JSON", AS_COCO),
    ("boundingBoxes",): UnsupportedFormat("Edge Impulse's JSON", AS_TABLE),
    ('type"FeatureCollection"',): "geojson",
}
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".manifest", ".odgt")
JSON_LINES_GEOMETRY = re.compile(r'(?i)(box|boxes|annotations|polygon)"\s*:\s*[\[{]|<loc\d')

# By a column's name, for a table that has no boxes.
BY_COLUMN = {
    "region_shape_attributes": UnsupportedFormat("VIA's CSV", "export the annotations from VIA as JSON"),
    "original_width": UnsupportedFormat("Label Studio's CSV", "export the project as JSON or COCO"),
    "encodedpixels": UnsupportedFormat(
        "a table of run lengths (`EncodedPixels`)",
        "draw each image's masks into a PNG under masks/, with a value for each object",
    ),
}

_NUMBER = r"-?\d+(?:\.\d*)?(?:e[-+]?\d+)?"
_PIXELS = r"(?:[2-9]|[1-9]\d+)(?:\.\d*)?"  # too large for YOLO's fractions
_HAS_PIXELS = rf"(?=.*[ ,]{_PIXELS}[ ,])"
_IMAGE = r".+\.(?:jpe?g|png|bmp|tiff?|webp)"

# What every line of a text file must look like, with single spaces between its words.
BY_ROWS: dict[str, Format | UnsupportedFormat] = {
    rf"(?i:imagesource|gsd|acquisition dates?) ?:.*|{_HAS_PIXELS}(?:{_NUMBER} ){{8}}[^\W\d].*": "dota",
    r"(?:-?\d+,){4}[01],\d+,[0-2],[0-2],?": UnsupportedFormat(
        "VisDrone",
        f"{AS_TABLE}; its rows begin with left, top, width and height, and the sixth number is the class",
    ),
    rf"\d+, ?-?\d+(?:, ?{_NUMBER}){{2}}{_HAS_PIXELS}(?:, ?{_NUMBER}){{5,6}},?": UnsupportedFormat(
        "MOT or VisDrone video tracks",
        f"{AS_TABLE}; its rows begin with the frame, the track, left, top, width and height",
    ),
    rf"{_HAS_PIXELS}(?:-?\d+, ?){{8}}.*[^\d, ].*": UnsupportedFormat("ICDAR's text boxes", AS_TABLE),
    rf"[^\W\d]\S*(?: {_NUMBER}){{14}}": UnsupportedFormat(
        "KITTI",
        f"{AS_TABLE}; each row's fifth to eighth values are these corners",
    ),
    rf"{_IMAGE}(?: (?:{_NUMBER},){{4}}\d+)*": UnsupportedFormat(
        "Keras YOLO's list of images with boxes (Roboflow's `_annotations.txt`)",
        f"download the dataset as COCO or YOLOv8, or {AS_TABLE}",
    ),
    rf"{_IMAGE}|\d+|(?:\d+ ){{9}}\d": UnsupportedFormat("WIDER FACE", AS_TABLE),
    rf"[^\W\d][^\d:=]*(?: {_NUMBER}){{4}}": UnsupportedFormat(
        "rows of a class name and four numbers, as the OIDv4 toolkit writes them",
        f"{AS_TABLE}; YOLO's rows begin with the class's number instead",
    ),
    rf"(?:{_NUMBER}(?:, ?| )){{4}}[^\W\d]\D*|0\.\d*[1-9]\d*(?:(?:, ?| ){_NUMBER}){{3}}(?:, ?| )\d+": UnsupportedFormat(
        "rows of four numbers, with the class last",
        f"{AS_TABLE}; YOLO's rows begin with the class's number instead",
    ),
}

Recognised = Format | UnsupportedFormat | None

# How much of a file is looked at.
HEAD_BYTES = {".json": 1 << 18, ".xml": 1 << 16, ".txt": 1 << 12, ".csv": 1 << 14, ".tsv": 1 << 14}
HEAD_BYTES |= dict.fromkeys(JSON_LINES_SUFFIXES, 1 << 14)
LABEL_SUFFIXES = frozenset({*HEAD_BYTES, *BY_SUFFIX})  # in lower case

JSON_MARK = re.compile(r'"(\w+)"\s*:\s*([\[{]|"\w{1,20}")?')
XML_ROOT = re.compile(r"(?s)<!--.*?(?:-->|$)|<(?:\w+:)?(\w+)")
YOLO_ROW = re.compile(r"\W*\d+(\.0*|(\.\d*)?[eE]\+?\d+)?([ \t,]+[-+\d.,eE]+){4}")  # NumPy writes the class as 1.0e+00
USUAL_YOLO_START = re.compile(rb"\d+( [01]\.\d+){4,}\r?(\n|$)")
USUAL_VOC_START = re.compile(rb"(<\?xml[^>]*>)?\s*<annotation[\s>]")
# Darknet's anchors, or a list of ids: unlike a YOLO row, it has no class 0 and few fractions.
NUMBER_LIST = re.compile(r"(?:0\.\d+, ?){0,2}(?:[1-9]\d*(?:\.\d+)?(?:, ?| )){5,}[1-9][\d.]*,?")
THREE_NUMBERS = re.compile(r"\d[ ,] ?-?\d+(\.\d*)?[ ,] ?-?\d")
COUNTS_HEADER = re.compile(r"\W*file_name\W+(frame\W+)?count\b")  # of the images.csv that `predict` writes
SAMPLED_LINES = 20


def format_of(path: Path) -> Recognised:
    """The format of a label file, or None if it is no label file or cannot be read."""
    suffix = path.suffix.lower()
    try:
        if suffix not in LABEL_SUFFIXES or not path.is_file():
            return None
        if suffix in BY_SUFFIX:
            return BY_SUFFIX[suffix]

        with path.open("rb") as file:
            content = file.read(HEAD_BYTES[suffix])
        # These have a file for each image, and decoding a million of them would take minutes.
        if suffix == ".txt" and USUAL_YOLO_START.match(content):
            return "yolo"
        if suffix == ".xml" and USUAL_VOC_START.match(content):
            return "voc"

        head = decode_text(content, errors="ignore")  # it may be cut inside a character
    except (OSError, UnicodeError):
        return None

    if suffix == ".json":
        return _json_format(head)
    if suffix == ".xml":
        return _xml_format(head)
    if suffix in JSON_LINES_SUFFIXES:
        return JSON_LINES if JSON_LINES_GEOMETRY.search(head) else None

    lines = [line for line in head.splitlines() if line.strip()]
    if len(content) == HEAD_BYTES[suffix] and len(lines) > 1:
        lines.pop()  # it may be cut short
    return _text_format(lines) if suffix == ".txt" else _table_format(lines) or _rows_format(lines)


def _json_marks(text: str) -> set[str]:
    """The keys in a piece of JSON: each alone, and with the bracket or the word that follows it.

    `{"images": [], "type": "a"}` has the marks `images`, `images[`, `type` and `type"a"`.
    """
    pairs = set(JSON_MARK.findall(text))
    return {key for key, _ in pairs} | {key + value for key, value in pairs}


def _json_format(head: str) -> Recognised:
    marks = _json_marks(head)
    is_list = head.lstrip().startswith("[")
    if "segments_info[" in marks:
        return PANOPTIC
    # First, since a COCO file may have any of the other formats' words among its attributes.
    if not is_list and ("images[" in marks or {"annotations[", "image_id"} <= marks):
        return "coco"

    for required, format in BY_JSON_MARKS.items():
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


def _xml_format(head: str) -> Recognised:
    tags = (match[1] for match in XML_ROOT.finditer(head) if match[1])
    root = next(tags, "")
    if root == "annotation":
        return "voc"

    inner = set(tags)
    if root == "annotations":
        if "track" in inner and "image" not in inner:
            return CVAT_VIDEO
        return "cvat" if inner & {"version", "meta", "image"} else None
    return next(
        (format for tags, format in BY_XML_TAGS.items() if tags[0] == root and inner.issuperset(tags[1:])), None
    )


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


def _rows_format(lines: list[str]) -> Recognised:
    """The format that all of a text file's first lines fit."""
    rows = [" ".join(line.split()) for line in lines[:SAMPLED_LINES]]
    # A list of images fits some of the patterns, but it has no numbers.
    if not any(THREE_NUMBERS.search(row) and not values.is_image_name(row) for row in rows):
        return None
    return next(
        (format for pattern, format in BY_ROWS.items() if all(re.fullmatch(pattern, row) for row in rows)), None
    )


def _table_format(lines: list[str]) -> Recognised:
    if lines and COUNTS_HEADER.match(lines[0]):
        return None
    sheet = find_sheet(lines)
    if sheet:
        return None if _holds_detections(sheet) else "table"

    top = "\n".join(lines[:SAMPLED_LINES]).lower()
    return next((format for name, format in BY_COLUMN.items() if name in top), None)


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
