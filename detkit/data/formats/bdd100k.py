"""BDD100K and Scalabel: frames with boxes and polygons, in one JSON file or one for each video."""

from pathlib import Path
from typing import Any

from detkit.config.data import DataConfig
from detkit.data.annotations import ImageEntry
from detkit.data.formats.common import outlines, values
from detkit.data.formats.common.builder import Builder, Entry
from detkit.data.formats.label_files import LabelFiles

CROWD_FLAGS = ("crowd", "ignored")
# BDD100K's benchmarks score neither hits nor misses on these, for the class that each resembles.
IGNORED_CLASSES = {"other person": "pedestrian", "other vehicle": "car", "trailer": "truck"}


def read(labels: LabelFiles, builder: Builder) -> None:
    """Add the frames of one split's JSON files to `builder`."""
    for path in labels.files:
        with builder.noting(labels.unreadable_code, path):
            document = values.read_json(path)
            frames = document["frames"] if isinstance(document, dict) else document
            for position, frame in enumerate(frames):
                with builder.noting("bad_entry", f"{path}: frame {position}"):
                    _add_frame(frame, path, builder)


def _add_frame(frame: Any, path: Path, builder: Builder) -> None:
    # The oldest files hold one frame, are named after their image, and say `objects`.
    name = str(frame.get("name") or f"{path.stem}.*")
    labels = list(frame.get("labels") or frame.get("objects") or [])

    listed_size = frame.get("size") or {}
    size = values.parse_size(listed_size.get("height"), listed_size.get("width"))
    names = [name]
    if frame.get("videoName"):
        names.append(f"{frame['videoName']}/{name}")
    image = builder.new_image(path, *names, size=size)

    for number, label in enumerate(labels, 1):
        with builder.noting("bad_entry", builder.place(number, image.id)):
            _add_label(label, number, image, builder)


def _add_label(label: Any, number: int, image: ImageEntry, builder: Builder) -> None:
    has_id = label.get("id") not in (None, "")
    id = values.parse_id(label["id"], "id") if has_id else number
    name = values.parse_name(label.get("category"))
    where = builder.place(id, image.id)

    box = label.get("box2d")
    lines = label.get("poly2d") or []
    polygons = [_polygon(line) for line in lines if isinstance(line, dict) and line.get("closed", True)]
    mask = polygons or values.parse_mask(label.get("rle"))
    if not box and not mask:
        builder.findings.add("not_an_object", f"{where}: a {name!r} with no box or closed outline")
        return

    flags = label.get("attributes") or {}
    is_crowd = any(values.parse_flag(flags.get(flag), flag) for flag in CROWD_FLAGS)
    entry = Entry(id, image.id, None, segmentation=mask, iscrowd=is_crowd)
    if box:
        x0, y0, x1, y1 = values.parse_fields(box, "x1", "y1", "x2", "y2")
        entry.bbox = (x0, y0, x1 - x0 + 1, y1 - y0 + 1)  # a `box2d` includes its last column and row

    if name in IGNORED_CLASSES and not _has_rule(name, builder.config):
        builder.findings.add("ignored_class", f"{where}: {name!r} is ignored for {IGNORED_CLASSES[name]!r}")
        name = IGNORED_CLASSES[name]
        entry.iscrowd = True
    entry.category_id = builder.category_named(name)  # last, so that a bad label adds no class
    builder.add_object(entry)

    unread = values.unread_fields(label, read=("box2d", "poly2d", "rle"))
    if len(polygons) < len(lines):
        unread.append("poly2d")  # an open line
    for field in unread:
        builder.findings.add("unread_geometry", f"{where}: `{field}`")


def _has_rule(name: str, config: DataConfig) -> bool:
    return name in config.keep_classes or name in config.drop_classes or name in config.rename_classes


def _polygon(line: Any) -> list[float]:
    points = values.parse_points(line["vertices"])
    is_control = [kind == "C" for kind in line.get("types") or ""]
    return outlines.with_curves(points, is_control)
