"""The values inside label files, as the many tools that write them spell them. Faults raise ValueError."""

import json
import math
import reprlib
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np

from detkit.data.annotations import Xywh
from detkit.data.limits import is_too_large
from detkit.data.mask_table import WrittenMask
from detkit.files import decode_text
from detkit.structures.category import Id
from detkit.structures.masks import Rle, Size, decompress_runs

NO_SIZE = {"None", "", "0", "0.0"}
FLAGS = {"0": False, "0.0": False, "false": False, "none": False, "": False, "1": True, "1.0": True, "true": True}


def read_json(path: Path) -> Any:
    return decode_json(read_bytes(path))


def read_bytes(path: Path) -> bytes:
    if not path.is_file():  # reading a pipe could wait for ever
        raise ValueError("there is no such file, or it is not a regular one")
    try:
        return path.read_bytes()
    except OSError as error:
        raise ValueError(str(error)) from None


def decode_json(content: bytes) -> Any:
    try:
        return json.loads(decode_text(content))
    except json.JSONDecodeError as error:
        found = f"it has {error.doc[error.pos : error.pos + 20]!r}" if error.pos < len(error.doc) else "it ends"
        raise ValueError(f"not valid JSON, or cut short: {error}, where {found}") from None
    except RecursionError:
        raise ValueError("its lists or objects are nested too deeply") from None


def read_lines(path: Path) -> list[str]:
    try:
        return decode_text(read_bytes(path)).replace("\ufeff", "").splitlines()
    except UnicodeError as error:
        raise ValueError(f"{path.name} is not text: {error}") from None


def parse_object(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"it is {reprlib.repr(value)}, not a JSON object")
    return value


def parse_name(value: object) -> str:
    """A class's."""
    return _encodable(str(parse_id(value, "the class's name")))


def parse_keypoint_name(value: object) -> str:
    """Keypoints meet by name, so spaces around it or another encoding of its accents must not make a second one."""
    return _encodable(unicodedata.normalize("NFC", str(value).strip()))


def _encodable(text: str) -> str:
    """Half of a surrogate pair, which JSON allows, could not be printed or stored."""
    return text.encode(errors="replace").decode()


def parse_id(value: object, name: str) -> Id:
    """1, 1.0 and "1" are one id; "001" is another."""
    if isinstance(value, str) and (text := value.strip()):
        return int(text) if text.removeprefix("-").isdecimal() and str(int(text)) == text else text
    if isinstance(value, int | float) and not isinstance(value, bool) and value % 1 == 0:
        return int(value)
    raise _bad(name, value)


def parse_number(value: Any, name: str) -> float:
    try:
        if not isinstance(value, bool) and math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise _bad(name, value)


def parse_side(value: object, name: str) -> int:
    side = parse_number(value, name)
    if side % 1 or not 0 < side < 2**31:
        raise _bad(name, value)
    return int(side)


def parse_size(height: object, width: object) -> Size | None:
    """Tools write nothing, or 0, for a size that they do not know."""
    if str(height).strip() in NO_SIZE or str(width).strip() in NO_SIZE:
        return None
    return parse_side(height, "height"), parse_side(width, "width")


def parse_flag(value: object, name: str) -> bool:
    if (flag := FLAGS.get(str(value).strip().lower())) is None:
        raise _bad(name, value)
    return flag


def parse_box(value: object) -> Xywh:
    try:
        x, y, width, height = (parse_number(item, "bbox") for item in (value if isinstance(value, list) else ()))
    except ValueError:
        raise _bad("bbox", value) from None
    return x, y, width, height


def parse_mask(value: object) -> WrittenMask:
    """A COCO `segmentation`."""
    if not value:
        return []
    if isinstance(value, dict):
        rle = parse_rle(value)
        return rle if rle.area() else []
    if not isinstance(value, list):
        raise _bad("segmentation", value)
    is_flat = not any(isinstance(part, list) for part in value)
    is_points = len(value) > 2 and all(_is_point(part) for part in value)
    return [parse_points(part).ravel().tolist() for part in ([value] if is_flat or is_points else value) if part != []]


def parse_rle(value: dict[str, Any]) -> Rle:
    size, counts = value.get("size"), value.get("counts")
    if not isinstance(size, list) or len(size) != 2:
        raise _bad("the RLE's size", size)
    height, width = (parse_side(side, "the RLE's size") for side in size)
    if is_too_large((height, width)):
        raise _bad("the RLE's size", size)
    runs = decompress_runs(counts) if isinstance(counts, str) else _parse_numbers(counts, "the RLE's counts")
    if runs.ndim != 1 or (runs < 0).any() or (runs > height * width).any() or (runs % 1).any():
        raise _bad("the RLE's counts", counts)
    if runs.sum() != height * width:
        raise ValueError(f"the RLE's runs cover {runs.sum():.0f} pixels, not its size of {height} x {width}")
    return Rle((height, width), runs.astype(np.int64))


def _is_point(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2 and not isinstance(value[0], list)


def parse_points(value: object) -> np.ndarray:
    """[P, 2], from a flat list or from pairs."""
    numbers = _parse_numbers(value, "a polygon")
    if numbers.size == 0 or (numbers.ndim > 1 and numbers.shape[-1] != 2):
        raise _bad("a polygon", value)
    if numbers.size % 2:
        raise ValueError(f"a polygon has an odd number of coordinates ({numbers.size})")
    return numbers.reshape(-1, 2)


def parse_keypoints(value: object) -> list[float]:
    """Flat, as COCO has them, or as a list of triples."""
    numbers = _parse_numbers(value, "keypoints")
    if numbers.shape[1:] not in ((), (3,)):
        raise _bad("keypoints", value)
    return numbers.ravel().tolist()


def _parse_numbers(value: object, name: str) -> np.ndarray:
    try:
        numbers = np.array(value, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        raise _bad(name, value) from None
    if numbers.ndim == 0 or not np.isfinite(numbers).all():
        raise _bad(name, value)
    return numbers


def _bad(name: str, value: object) -> ValueError:
    return ValueError(f"{name} is {'missing' if value is None else reprlib.repr(value)}")
