"""Reads label files, and parses their values as the many tools that write them spell them.

Every fault raises ValueError, with a message that can follow the name of the file or the record.
Where a parser takes a `name`, that is what its message calls the value.
"""

import json
import math
import re
import reprlib
import unicodedata
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import msgspec
import numpy as np

from detkit.data.annotations import Xywh
from detkit.data.images.naming import IMAGE_SUFFIXES
from detkit.data.limits import is_too_large
from detkit.data.mask_table import MAX_COORDINATE, WrittenMask
from detkit.files import decode_text
from detkit.structures.category import Id
from detkit.structures.masks import Rle, Size, decompress_runs

MSGSPEC_ERRORS = (msgspec.MsgspecError, UnicodeError, RecursionError)
UNKNOWN_SIDE = {"None", "", "0", "0.0"}
TRUE_SPELLINGS = {"1", "1.0", "true"}
FALSE_SPELLINGS = {"0", "0.0", "false", "none", ""}

XML_DECLARATION = r"(?s)^\s*(<\?xml.*?\?>)?"  # the parser refuses a malformed one, or space before it
# A declared UTF is left to detection, since editors save a file in another one and leave the declaration as it was.
XML_CODE_PAGE = rb"(?i)\s*<\?xml[^>]*encoding=[\"'](?!utf)([\w-]+)"

# Tools add custom fields to every format, so unread geometry is recognised by the words in a field's name.
SHAPE_NAME = re.compile(
    r"(?i)box|poly|point|kpt|landmark|joints|seg[ms]|mask|contour|obb|quad|circle|ellipse|bezier|cuboid"
    r"|^(part|line|rle|graph|lm|pt)$"
)
ANGLE_NAME = re.compile(r"(?i)^(angle|rotation|theta)$")


def read_bytes(path: Path) -> bytes:
    """Read a regular file."""
    if not path.is_file():  # reading a pipe could wait for ever
        raise ValueError("there is no such file, or it is not a regular one")
    try:
        return path.read_bytes()
    except OSError as error:
        raise ValueError(str(error)) from None


def read_lines(path: Path) -> list[str]:
    """Read the lines of a text file in any usual encoding, without their line ends."""
    try:
        text = decode_text(read_bytes(path))
    except UnicodeError as error:
        raise ValueError(f"{path.name} is not text: {error}") from None
    return text.replace("\ufeff", "").splitlines()


def read_json(path: Path) -> Any:
    """Read a JSON file in any usual encoding."""
    return decode_json(read_bytes(path))


def decode_json(content: bytes) -> Any:
    """Parse JSON in any usual encoding."""
    # msgspec parses standard JSON straight from the bytes. `json` also takes NaN, and says more
    # about a fault, but it needs a decoded copy of the file.
    with suppress(*MSGSPEC_ERRORS):
        return msgspec.json.decode(content)
    try:
        return json.loads(decode_text(content))
    except json.JSONDecodeError as error:
        excerpt = error.doc[error.pos : error.pos + 20]
        found = f"it has {excerpt!r}" if excerpt else "it ends"
        raise ValueError(f"not valid JSON, or cut short: {error}, where {found}") from None
    except RecursionError:
        raise ValueError("its lists or objects are nested too deeply") from None


def read_records(path: Path) -> list[Any]:
    """Read a JSON file that holds a list of records, or just one."""
    document = read_json(path)
    return document if isinstance(document, list) else [document]


def read_xml(path: Path) -> ElementTree.Element:
    """The root element of an XML file, with no namespace in any tag."""
    text = _xml_text(read_bytes(path))
    if "<!ENTITY" in text:
        raise ValueError("it defines XML entities, which can expand without bound")
    try:
        root = ElementTree.fromstring(re.sub(XML_DECLARATION, "", text, count=1))
    except ElementTree.ParseError as error:
        raise ValueError(f"not valid XML, or cut short: {error}") from None

    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
    return root


def _xml_text(content: bytes) -> str:
    """A code page that the file declares beats a guess, unless the file is not in it."""
    if declared := re.match(XML_CODE_PAGE, content):
        with suppress(LookupError, UnicodeError):
            return content.decode(declared[1].decode())
    return decode_text(content)


def parse_object(value: Any) -> dict[str, Any]:
    """Return `value` if it is a JSON object."""
    if not isinstance(value, dict):
        raise ValueError(f"it is {reprlib.repr(value)}, not a JSON object")
    return value


def parse_name(value: object) -> str:
    """Parse a class name, which may be written as a whole number."""
    return _encodable(str(parse_id(value, "the class's name")))


def parse_keypoint_name(value: object) -> str:
    """Parse a keypoint's name.

    Keypoints are matched by name, so spaces around it or another encoding of its accents must not make a
    second one.
    """
    return _encodable(unicodedata.normalize("NFC", str(value).strip()))


def parse_id(value: object, name: str) -> Id:
    """Parse an id. 1, 1.0 and "1" are one id; "001" is another."""
    if isinstance(value, str):
        text = value.strip()
        if text.removeprefix("-").isdecimal() and str(int(text)) == text:
            return int(text)
        if text:
            return text
    elif isinstance(value, int | float) and not isinstance(value, bool) and value % 1 == 0:
        return int(value)
    raise _bad(name, value)


def parse_number(value: Any, name: str) -> float:
    """Parse a finite number, which may be written as a string."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        raise _bad(name, value) from None
    if isinstance(value, bool) or not math.isfinite(number):
        raise _bad(name, value)
    return number


def parse_fields(record: Any, *names: str) -> list[float]:
    """Parse these fields of a JSON object, or these attributes of an XML element, as coordinates or angles."""
    numbers = []
    for name in names:
        number = parse_number(record.get(name), name)
        if abs(number) > MAX_COORDINATE:  # rotating the shape would overflow
            raise ValueError(f"{name} is {number:g}")
        numbers.append(number)
    return numbers


def parse_side(value: object, name: str) -> int:
    """Parse a height or a width: a positive whole number."""
    side = parse_number(value, name)
    if side % 1 or not 0 < side < 2**31:
        raise _bad(name, value)
    return int(side)


def parse_size(height: object, width: object) -> Size | None:
    """Parse an image's size. It is None if the tool did not know it, and wrote nothing or 0."""
    if str(height).strip() in UNKNOWN_SIDE or str(width).strip() in UNKNOWN_SIDE:
        return None
    return parse_side(height, "height"), parse_side(width, "width")


def parse_flag(value: object, name: str) -> bool:
    """Parse a flag such as `iscrowd`. A missing one is false."""
    spelling = str(value).strip().lower()
    if spelling in FALSE_SPELLINGS:
        return False
    if spelling in TRUE_SPELLINGS:
        return True
    raise _bad(name, value)


def parse_box(value: object) -> Xywh:
    """Parse a COCO `bbox`: a list of four numbers."""
    if not isinstance(value, list):
        raise _bad("bbox", value)
    try:
        x, y, width, height = (parse_number(item, "bbox") for item in value)
    except ValueError:
        raise _bad("bbox", value) from None
    return x, y, width, height


def parse_mask(value: object) -> WrittenMask:
    """Parse a COCO `segmentation` into an RLE or a list of flat polygons, which may be empty."""
    if not value:
        return []
    if isinstance(value, dict):
        rle = parse_rle(value)
        return rle if rle.area() else []
    if not isinstance(value, list):
        raise _bad("segmentation", value)

    # Some tools write a single polygon without the list around it.
    is_flat = not any(isinstance(part, list) for part in value)
    is_points = len(value) > 2 and all(_is_point(part) for part in value)
    polygons = [value] if is_flat or is_points else value
    return [parse_points(polygon).ravel().tolist() for polygon in polygons if polygon != []]


def parse_rle(value: dict[str, Any]) -> Rle:
    """Parse a COCO RLE, compressed or not, whose runs must cover its size exactly."""
    size = value.get("size")
    if not isinstance(size, list) or len(size) != 2:
        raise _bad("the RLE's size", size)
    height, width = (parse_side(side, "the RLE's size") for side in size)
    if is_too_large((height, width)):
        raise _bad("the RLE's size", size)

    counts = value.get("counts")
    name = "the RLE's counts"
    runs = decompress_runs(counts) if isinstance(counts, str) else _parse_numbers(counts, name)
    pixels = height * width
    if runs.ndim != 1 or (runs < 0).any() or (runs > pixels).any() or (runs % 1).any():
        raise _bad(name, counts)
    if runs.sum() != pixels:
        covered = f"the RLE's runs cover {runs.sum():.0f} pixels"
        raise ValueError(f"{covered}, not its size of {height} x {width}")
    return Rle((height, width), runs.astype(np.int64))


def parse_points(value: object) -> np.ndarray:
    """Parse a polygon, written as a flat list or as pairs, into float64 [P, 2]."""
    numbers = _parse_numbers(value, "a polygon")
    if numbers.size == 0 or (numbers.ndim > 1 and numbers.shape[-1] != 2):
        raise _bad("a polygon", value)
    if numbers.size % 2:
        raise ValueError(f"a polygon has an odd number of coordinates ({numbers.size})")
    return numbers.reshape(-1, 2)


def parse_keypoints(value: object) -> list[float]:
    """Parse keypoints, written flat as in COCO or as triples, into a flat list x, y, visibility."""
    numbers = _parse_numbers(value, "keypoints")
    if numbers.shape[1:] not in ((), (3,)):
        raise _bad("keypoints", value)
    return numbers.ravel().tolist()


def is_image_name(text: str) -> bool:
    """Whether the text ends like an image's file name or URL."""
    _, dot, suffix = _without_query(text).rpartition(".")
    return (dot + suffix).lower() in IMAGE_SUFFIXES


def image_names(written: object) -> list[str]:
    """The names to look for, for `Builder.new_image`."""
    if not isinstance(written, str) or not written.strip():
        raise ValueError("the image's name is missing")
    name = _without_query(written.strip())
    return [name] if is_image_name(name) else [f"{name}.*", name]


def unread_fields(fields: Mapping[str, Any], read: Collection[str]) -> list[str]:
    """The names of those `fields` of a JSON object that hold a shape or an angle, and are not `read`."""
    unread = []
    for name, value in fields.items():
        if name in read or not value:
            continue
        is_shape = isinstance(value, list | dict) and SHAPE_NAME.search(name)
        is_angle = isinstance(value, int | float) and ANGLE_NAME.search(name)
        if is_shape or is_angle:
            unread.append(name)
    return unread


def _without_query(text: str) -> str:
    return text.partition("?")[0] if re.match(r"\w+://", text) else text


def _parse_numbers(value: object, name: str) -> np.ndarray:
    try:
        numbers = np.array(value, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        raise _bad(name, value) from None
    if numbers.ndim == 0 or not np.isfinite(numbers).all():
        raise _bad(name, value)
    return numbers


def _is_point(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2 and not isinstance(value[0], list)


def _encodable(text: str) -> str:
    """Replace half of a surrogate pair, which JSON allows but which cannot be printed or stored."""
    return text.encode(errors="replace").decode()


def _bad(name: str, value: object) -> ValueError:
    shown = "missing" if value is None else reprlib.repr(value)
    return ValueError(f"{name} is {shown}")
