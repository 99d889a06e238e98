"""The values inside COCO files, as the many tools that write them spell them. Faults raise ValueError."""

import json
import math
import reprlib
from pathlib import Path
from typing import Any

import numpy as np

from detkit.data.annotations import Xywh
from detkit.files import read_text
from detkit.structures.category import Id
from detkit.structures.masks import Mask, Polygons, Rle, decompress_runs

FLAGS = {"0": False, "0.0": False, "false": False, "none": False, "": False, "1": True, "1.0": True, "true": True}


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"not valid JSON, or cut short: {error}") from None
    except (OSError, UnicodeError, RecursionError) as error:
        raise ValueError(str(error)) from None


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


def box_of(mask: Mask) -> Xywh:
    x0, y0, x1, y1 = mask.extent()
    return x0, y0, x1 - x0, y1 - y0


def parse_mask(value: object) -> tuple[Mask | None, int]:
    """A `segmentation`, and how many degenerate polygons were dropped from it."""
    if not value:
        return None, 0
    if isinstance(value, dict):
        rle = parse_rle(value)
        return (rle if rle.area() else None), 0
    if not isinstance(value, list):
        raise _bad("segmentation", value)
    is_flat = not any(isinstance(part, list) for part in value)
    is_points = len(value) > 2 and all(_is_point(part) for part in value)
    parts = [_parse_polygon(part) for part in ([value] if is_flat or is_points else value) if part != []]
    kept = tuple(part for part in parts if _spans_area(part))
    return (Polygons(kept) if kept else None), len(parts) - len(kept)


def parse_rle(value: dict[str, Any]) -> Rle:
    size, counts = value.get("size"), value.get("counts")
    if not isinstance(size, list) or len(size) != 2:
        raise _bad("the RLE's size", size)
    height, width = (parse_side(side, "the RLE's size") for side in size)
    runs = decompress_runs(counts) if isinstance(counts, str) else _parse_numbers(counts, "the RLE's counts")
    if runs.ndim != 1 or (runs < 0).any() or (runs % 1).any():
        raise _bad("the RLE's counts", counts)
    if runs.sum() != height * width:
        raise ValueError(f"the RLE's runs cover {runs.sum():.0f} pixels, not its size of {height} x {width}")
    return Rle((height, width), runs.astype(np.int64))


def _is_point(value: object) -> bool:
    return isinstance(value, list) and len(value) == 2 and not isinstance(value[0], list)


def _parse_polygon(value: object) -> np.ndarray:
    numbers = _parse_numbers(value, "a polygon")
    if numbers.ndim > 1 and numbers.shape[-1] != 2:
        raise _bad("a polygon", value)
    if numbers.size % 2:
        raise ValueError(f"a polygon has an odd number of coordinates ({numbers.size})")
    return numbers.reshape(-1, 2)


def _parse_numbers(value: object, name: str) -> np.ndarray:
    try:
        numbers = np.array(value, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        raise _bad(name, value) from None
    if numbers.ndim == 0 or not np.isfinite(numbers).all():
        raise _bad(name, value)
    return numbers


def _spans_area(points: np.ndarray) -> bool:
    """Whether the points leave a straight line. A signed area would miss a figure of eight."""
    if len(points) < 3:
        return False
    x, y = (points - points[0]).T
    return bool((x @ x) * (y @ y) > (x @ y) ** 2)


def _bad(name: str, value: object) -> ValueError:
    return ValueError(f"{name} is {'missing' if value is None else reprlib.repr(value)}")
