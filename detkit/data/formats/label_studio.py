"""Label Studio's JSON and JSON-MIN.

Its several layouts are first parsed into `Task`s, whose regions then become objects.
"""

import io
import math
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np

from detkit.data.annotations import ImageEntry
from detkit.data.formats.common import outlines, values
from detkit.data.formats.common.builder import Builder
from detkit.data.formats.common.drawings import Drawing, add_drawings
from detkit.data.formats.label_files import LabelFiles
from detkit.data.limits import is_too_large
from detkit.errors import abridge
from detkit.structures.masks import Bitmap, Rle, Size

Json = dict[str, Any]

SIZE_KEYS = ("original_height", "original_width")
# A result with none of these is about the whole image, or relates two regions.
GEOMETRY_KEYS = ("x", "y", "width", "height", "radiusX", "points", "rle", "vertices", "imageDataURL", "sequence")
UPLOAD_PREFIX = re.compile(r"^(?:[0-9a-f]{8}|[0-9a-f]{32})-")

CHANNELS = 4  # a brush mask is stored as an RGBA picture


@dataclass
class Region:
    """One shape. Each control of the labelling interface that describes it writes a separate result."""

    value: Json = field(default_factory=dict)  # its geometry, in percent, and its image's size
    labels: dict[str, Any] = field(default_factory=dict)  # by the name of the control
    choices: dict[str, Any] = field(default_factory=dict)  # likewise
    id: object = None
    parent_id: object = None

    def add_result(self, control: str, value: Json) -> None:
        """Merge in one control's result."""
        self.value |= value
        for key, names in value.items():
            if key.endswith("labels") and names:
                self.labels[control] = names
            elif key == "choices" and names:
                self.choices[control] = names


class Annotation(NamedTuple):
    """One person's labels for a task."""

    regions: list[Region]
    rank: tuple[bool, str]  # whether it is the ground truth, and when it was saved


class Task(NamedTuple):
    """An image, and its annotations that were not cancelled."""

    id: str
    names: tuple[str, ...]  # to look for, best first
    annotations: list[Annotation]


def read(labels: LabelFiles, builder: Builder) -> None:
    """Add the annotated tasks of one split's JSON files to `builder`. Predictions are skipped."""
    builder.in_fractions = True
    drawings: list[Drawing] = []
    for path, task in _read_tasks(labels, builder):
        where = f"{path}: task {task.id} ({task.names[0]})"
        if not task.annotations:
            builder.findings.add("unlabelled_task", where)
            continue
        if len(task.annotations) > 1:
            builder.findings.add("several_annotations", f"{where} has {len(task.annotations)}")

        chosen = max(reversed(task.annotations), key=lambda annotation: annotation.rank)
        with builder.noting("bad_entry", where):
            image = builder.new_image(path, *task.names, size=_listed_size(chosen.regions))
            drawings += _draw_all(chosen.regions, image, builder)
    add_drawings(drawings, builder)


def _read_tasks(labels: LabelFiles, builder: Builder) -> list[tuple[Path, Task]]:
    """Each task once, although JSON-MIN and a target storage repeat it for each annotation."""
    tasks: dict[object, tuple[Path, Task]] = {}
    for path in labels.files:
        with builder.noting(labels.unreadable_code, path):
            for position, record in enumerate(values.read_records(path), 1):
                with builder.noting("bad_entry", f"{path}: entry {position}"):
                    task = _parse_task(values.parse_object(record))
                    _, first = tasks.setdefault((task.id, task.names[0]), (path, task))
                    if first is not task:
                        first.annotations.extend(task.annotations)
    return list(tasks.values())


def _parse_task(record: Json) -> Task:
    """Parse a task of a full export, a row of JSON-MIN, or an annotation from a target storage."""
    if "result" in record and isinstance(record.get("task"), dict):
        task = record["task"]
        written = [record]
    elif isinstance(record.get("data"), dict):
        task = record
        written = task.get("annotations") or task.get("completions") or []
    else:
        return _parse_minimal(record)

    written = [one for one in written if not one.get("was_cancelled") and not one.get("skipped")]
    results = [result for one in written for result in one.get("result") or []]
    shown = {result.get("to_name") for result in results if _has_geometry(result.get("value"))}
    names = _image_names(_image_in(task["data"], shown), task.get("file_upload"))

    annotations = [Annotation(_regions(one.get("result") or []), _rank(one)) for one in written]
    return Task(str(task.get("id")), names, annotations)


def _regions(results: list[Json]) -> list[Region]:
    regions: dict[object, Region] = {}
    for position, result in enumerate(results):
        if not _has_geometry(result.get("value")):
            continue
        value = result["value"]
        id = result.get("id")

        # Some converters give all their results one id, and then only their shapes differ.
        key = (id, _geometry(value)) if id else position
        region = regions.setdefault(key, Region(id=id, parent_id=result.get("parentID")))
        size = {side: result[side] for side in SIZE_KEYS if side in result}
        region.add_result(str(result.get("from_name")), value | size)
    return list(regions.values())


def _parse_minimal(row: Json) -> Task:
    """A row has the task's data, and each control's values under the control's name."""
    regions: dict[object, Region] = {}
    for control, listed in row.items():
        seen: Counter[str] = Counter()
        for value in listed if isinstance(listed, list) else []:
            if _has_geometry(value):
                geometry = _geometry(value)
                seen[geometry] += 1
                region = Region(id=value.get("id"), parent_id=value.get("parentID"))
                regions.setdefault((geometry, seen[geometry]), region).add_result(control, value)

    is_annotated = bool(regions) or row.get("annotation_id", True) not in (None, "")
    annotations = [Annotation(list(regions.values()), _rank(row))] if is_annotated else []
    return Task(str(row.get("id")), _image_names(_image_in(row, set()), None), annotations)


def _has_geometry(value: object) -> bool:
    return isinstance(value, dict) and any(key in value for key in GEOMETRY_KEYS)


def _geometry(value: Any) -> str:
    return repr([value.get(key) for key in GEOMETRY_KEYS])


def _rank(annotation: Json) -> tuple[bool, str]:
    saved = annotation.get("updated_at") or annotation.get("created_at") or ""
    return values.parse_flag(annotation.get("ground_truth"), "ground_truth"), str(saved)


def _image_in(data: Json, shown: set[object]) -> str:
    """The image among a task's data, whose keys the user names. The regions lie on the tags `shown`."""
    if len(shown) > 1:
        raise ValueError(f"its regions are on several images ({abridge(sorted(map(str, shown)))})")
    texts = {key: text for key, text in data.items() if isinstance(text, str)}
    images = {key: text for key, text in texts.items() if values.is_image_name(_path_in(text))}
    for key in [*shown, "image"]:
        if key in images or (key in texts and not images):
            return texts[str(key)]

    candidates = set(images.values())
    if len(candidates) != 1:
        raise ValueError(f"its data does not name one image; it has {abridge(data)}")
    return candidates.pop()


def _path_in(url: str) -> str:
    """Local storage is served as `/data/local-files/?d=PATH`."""
    local = re.search(r"[?&]d=([^&]*)", url)
    return unquote(local[1]) if local else url


def _image_names(url: str, upload: object) -> tuple[str, ...]:
    """An uploaded file gets a random prefix, and underscores for its spaces; the user's copy has neither."""
    names = values.image_names(_path_in(url))
    if isinstance(upload, str) and values.is_image_name(upload):
        names.append(upload)

    for name in list(names):
        file_name = name.rpartition("/")[2]
        original = UPLOAD_PREFIX.sub("", file_name)
        if original != file_name:
            names += [original, original.replace("_", " ")]
    return tuple(dict.fromkeys(names))


def _listed_size(regions: list[Region]) -> Size | None:
    sizes = (values.parse_size(*map(region.value.get, SIZE_KEYS)) for region in regions)
    # A region that was saved before its image had loaded says 1 x 1.
    return next((size for size in sizes if size not in (None, (1, 1))), None)


def _draw_all(regions: list[Region], image: ImageEntry, builder: Builder) -> list[Drawing]:
    """The objects. A point is a keypoint of the region that it was put under, if there is one."""
    drawings = []
    by_id = {}
    points = []
    for number, region in enumerate(regions, 1):
        if _is_point(region.value):
            points.append((number, region))
            continue
        with builder.noting("bad_entry", builder.place(number, image.id)):
            drawing = Drawing(number, image, _class_of(region, builder.config.class_attribute))
            _draw(region.value, drawing, builder)
            drawings.append(drawing)
            by_id[region.id] = drawing

    for number, region in points:
        where = builder.place(number, image.id)
        with builder.noting("bad_entry", where):
            name = _class_of(region, None)
            if name and region.parent_id and region.parent_id in by_id:
                x, y = _fractions(region.value, "x", "y")
                by_id[region.parent_id].add_keypoint(name, (x, y, 2))
            else:
                builder.findings.add("not_an_object", f"{where}: a point called {name!r}, under no region")
    return drawings


def _is_point(value: Json) -> bool:
    is_labelled_so = "keypointlabels" in value
    return is_labelled_so or ("x" in value and not value.keys() & {"height", "radiusX", "rectanglelabels"})


def _class_of(region: Region, chosen_control: str | None) -> str | None:
    """The region's label, or else its choice; `chosen_control` says which, where it has several."""
    by_control = region.labels or region.choices
    all_controls = region.choices | region.labels
    if chosen_control in all_controls:
        by_control = {chosen_control: all_controls[chosen_control]}

    listed = [names if isinstance(names, list) else [names] for names in by_control.values()]
    names = list(dict.fromkeys(values.parse_name(name) for names in listed for name in names))
    if len(names) > 1:
        fault = f"it has several classes: {abridge(names)}"
        if len(by_control) > 1:
            fault += f"; set data.class_attribute to one of {abridge(by_control)}"
        raise ValueError(fault)
    return names[0] if names else None


def _draw(value: Json, drawing: Drawing, builder: Builder) -> None:
    """Give `drawing` the shape in `value`, in fractions of the image."""
    if "rle" in value:
        drawing.painted.append(_decode_brush(value["rle"], _size_for("a painted mask", drawing.image)))
    elif "points" in value:
        drawing.polygons.append((values.parse_points(value["points"]) / 100).ravel().tolist())
    elif "radiusX" in value:
        # Its x and y are its centre. That is how the editor draws it, although its manual says a corner.
        ellipse = outlines.ellipse(0, 0, *_fractions(value, "radiusX", "radiusY"))
        drawing.polygons.append(_rotated(ellipse, value, drawing.image))
    elif "x" in value or "width" in value:
        x, y, width, height = _fractions(value, "x", "y", "width", "height")
        drawing.box = x, y, width, height
        if _rotation(value):  # about its top left corner
            corners = _rotated(outlines.rectangle(0, 0, width, height), value, drawing.image)
            drawing.box, drawing.corners = outlines.enclosing_box(corners), corners
    else:
        raise ValueError(f"it is no rectangle, polygon, ellipse or brush mask; it has {abridge(value)}")


def _rotated(polygon: list[float], value: Json, image: ImageEntry) -> list[float]:
    """Rotate a polygon about the origin by the region's angle, and move it to the region's x and y."""
    points = np.reshape(polygon, (-1, 2))
    if degrees := _rotation(value):  # in pixels, since fractions of unequal sides would distort it
        height, width = _size_for("a rotation", image)
        pixels = outlines.rotated(points * (width, height), math.radians(degrees))
        points = pixels.reshape(-1, 2) / (width, height)
    return (points + _fractions(value, "x", "y")).ravel().tolist()


def _rotation(value: Json) -> float:
    return values.parse_number(value.get("rotation") or 0, "rotation") % 360


def _fractions(value: Json, *names: str) -> list[float]:
    return [percent / 100 for percent in values.parse_fields(value, *names)]


def _size_for(purpose: str, image: ImageEntry) -> Size:
    if image.size is None:
        raise ValueError(f"{purpose} needs original_width and original_height")
    return image.size


def _decode_brush(rle: object, size: Size) -> Rle:
    """The mask in a region's `rle`, a list of bytes. Raises ValueError if it is no mask of `size`."""
    if not isinstance(rle, list) or not all(type(byte) is int and 0 <= byte < 256 for byte in rle):
        raise ValueError("its rle is not a list of bytes")
    if is_too_large(size):
        raise ValueError("its mask has too many pixels")

    height, width = size
    levels, lengths = _runs(bytes(rle), CHANNELS * height * width)
    # Each pixel's last value is its opacity, so a run has as many pixels as it has such values.
    pixel_counts = np.diff(np.cumsum(lengths) // CHANNELS, prepend=0)
    # The brush's edge is smoothed.
    is_painted = 2 * levels > levels[pixel_counts > 0].max()
    return Bitmap.crop(np.repeat(is_painted, pixel_counts).reshape(size)).to_rle(size)


def _runs(content: bytes, expected: int) -> tuple[np.ndarray, np.ndarray]:
    """The level and the length of each run of the picture's values, which go row by row."""
    bits = io.StringIO("".join(f"{byte:08b}" for byte in content))

    def take(width: int) -> int:
        digits = bits.read(width)
        if len(digits) < width:
            raise ValueError("its rle is cut short")
        return int(digits, 2)

    total = take(32)
    if total != expected:
        raise ValueError(f"its rle has {total // CHANNELS} pixels, but its image has {expected // CHANNELS}")
    level_width = take(5) + 1
    length_widths = [take(4) + 1 for _ in range(4)]

    levels = []
    lengths = []
    remaining = total
    while remaining:
        is_repeated = take(1)
        length = min(take(length_widths[take(2)]) + 1, remaining)
        remaining -= length
        if is_repeated:
            levels.append(take(level_width))
            lengths.append(length)
        else:
            levels += [take(level_width) for _ in range(length)]
            lengths += [1] * length
    return np.array(levels), np.array(lengths)
