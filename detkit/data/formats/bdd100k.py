"""BDD100K and Scalabel: frames with boxes and polygons, in one JSON file or in one for each video."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from detkit.data.annotations import ImageEntry
from detkit.data.formats import outlines, values
from detkit.data.formats.builder import Builder, Entry


def read(files: Sequence[Path], builder: Builder) -> None:
    for path in files:
        with builder.noting("unreadable_label_file" if len(files) > 1 else "unreadable_file", path):
            document = values.read_json(path)
            frames = document["frames"] if isinstance(document, dict) else document
            for position, frame in enumerate(frames):
                with builder.noting("bad_entry", f"{path}: frame {position}"):
                    _add_frame(frame, path, builder)


def _add_frame(frame: Any, path: Path, builder: Builder) -> None:
    # The oldest files hold one frame, are named after their image, and say `objects`.
    name, labels = str(frame.get("name") or f"{path.stem}.*"), list(frame.get("labels") or frame.get("objects") or [])
    size = values.parse_size(*((frame.get("size") or {}).get(side) for side in ("height", "width")))
    image = builder.new_image(
        path, name, *([f"{frame['videoName']}/{name}"] if frame.get("videoName") else []), size=size
    )
    for number, label in enumerate(labels, 1):
        with builder.noting("bad_entry", builder.place(number, image.id)):
            _add_label(label, number, image, builder)


def _add_label(label: Any, number: int, image: ImageEntry, builder: Builder) -> None:
    id = number if label.get("id") in (None, "") else values.parse_id(label["id"], "id")
    name, box = values.parse_name(label.get("category")), label.get("box2d")
    rings = [_ring(ring) for ring in label.get("poly2d") or [] if isinstance(ring, dict) and ring.get("closed", True)]
    if not box and not rings:
        builder.findings.add(
            "not_an_object", f"{builder.place(id, image.id)}: a {name!r} with no box or closed outline"
        )
        return
    flags = label.get("attributes") or {}
    crowd = any(values.parse_flag(flags.get(flag), flag) for flag in ("crowd", "ignored"))
    entry = Entry(id, image.id, None, segmentation=rings, iscrowd=crowd)
    if box:
        x0, y0, x1, y1 = (values.parse_number(box.get(corner), corner) for corner in ("x1", "y1", "x2", "y2"))
        entry.bbox = x0, y0, x1 - x0, y1 - y0
    entry.category_id = builder.category_named(name)
    builder.add_object(entry)


def _ring(ring: Any) -> list[float]:
    return outlines.with_curves(
        values.parse_points(ring["vertices"]), [kind == "C" for kind in ring.get("types") or ""]
    )
