"""COCO JSON, as the many tools that write it spell it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from detkit.data.annotations import ImageEntry, Xywh
from detkit.data.formats import values
from detkit.data.formats.builder import NO_BOX, Builder, Entry
from detkit.structures.category import Id
from detkit.structures.keypoints import Skeleton

Row = dict[str, Any]


class _Outline(msgspec.Struct):
    """A file whose annotations are not decoded yet: all of them at once would take five times its size."""

    images: list[Any]
    annotations: list[msgspec.Raw]
    categories: list[Any]


class _PlainEntry(Entry, gc=False):
    """An annotation as the specification has it, which msgspec reads by itself. `_parse_object` reads any other."""

    id: int
    image_id: int
    category_id: int
    bbox: Xywh = NO_BOX
    segmentation: Sequence[Annotated[list[float], msgspec.Meta(min_length=6)]] = ()
    iscrowd: Literal[0, 1] = 0
    ignore: Literal[0] = 0


def read(files: Sequence[Path], builder: Builder) -> None:
    (path,) = files
    document = _load(path)
    if fault := _shape_fault(document):
        builder.findings.add("not_a_dataset", f"{path}: {fault}")
        return
    for position, row in enumerate(document.get("categories") or []):
        with builder.noting("bad_entry", f"{path}: categories[{position}]"):
            builder.add_category(values.parse_id(row.get("id"), "id"), values.parse_name(row.get("name")))
            if skeleton := _skeleton(row):
                builder.keypoints.declare(values.parse_id(row["id"], "id"), skeleton)
    for position, row in enumerate(images := document["images"] or []):
        try:
            builder.add_image(_parse_image(values.parse_object(row), path))
        except ValueError as error:
            builder.findings.add("bad_entry", f"{path}: images[{position}]: {error}")
    if images and isinstance(images[0], dict) and "neg_category_ids" in images[0]:
        builder.findings.add("federated_labels", str(path))
    for entry in _entries(document.get("annotations") or [], builder):
        builder.add_object(entry)


def _load(path: Path) -> Any:
    content = values.read_bytes(path)
    with suppress(msgspec.MsgspecError, UnicodeError, RecursionError):
        return msgspec.structs.asdict(msgspec.json.decode(content, type=_Outline))
    return values.decode_json(content)


def _shape_fault(document: object) -> str | None:
    if isinstance(document, list):
        first = document[0] if document and isinstance(document[0], dict) else {}
        if "score" in first:
            return "it is a list of detections, for `detkit eval --detections`"
        return "it is a list of Label Studio tasks; export them as COCO" if "annotations" in first else "it is a list"
    if not isinstance(document, dict) or "images" not in document:
        return "it has no `images`"
    for section in ("images", "annotations", "categories"):
        if not isinstance(document.get(section) or [], list):
            return f"its `{section}` is not a list"
    return None


def _entries(rows: list[Any], builder: Builder) -> Iterator[Entry]:
    decode_plain = msgspec.json.Decoder(_PlainEntry).decode
    for position, row in enumerate(rows):
        if isinstance(row, msgspec.Raw):
            try:
                plain = decode_plain(row)
                for polygon in plain.segmentation:
                    if len(polygon) % 2:
                        break
                else:
                    yield plain
                    continue
            except (msgspec.MsgspecError, UnicodeError):
                pass
            row = values.decode_json(bytes(row))
        if entry := _parse_object(row, f"annotations[{position}]", builder):
            yield entry


def _parse_object(row: Any, position: str, builder: Builder) -> Entry | None:
    code, where = "bad_entry", f"{builder.path}: {position}"
    try:
        id = position if values.parse_object(row).get("id") in (None, "") else values.parse_id(row["id"], "id")
        where = f"{builder.path}: annotation {id}"
        image = values.parse_id(row.get("image_id"), "image_id")
        where = builder.place(id, image)
        category = None if row.get("category_id") in (None, "") else values.parse_id(row["category_id"], "category_id")
        crowd, ignore = (values.parse_flag(row.get(name), name) for name in ("iscrowd", "ignore"))
        code = "bad_mask"
        mask = values.parse_mask(row.get("segmentation"))
        code = "bad_box"
        box = values.parse_box(row.get("bbox")) if row.get("bbox") or not mask else NO_BOX
    except ValueError as error:
        builder.findings.add(code, f"{where}: {error}")
        return None
    if ignore and not crowd:
        builder.findings.add("ignore_flag", where)
    return Entry(id, image, category, box, mask, _area(row), crowd or ignore, row.get("keypoints") or ())


def _skeleton(category: Row) -> Skeleton | None:
    """Its edges only serve for drawing, so those that make no sense are passed over."""
    listed = category.get("keypoints")
    if not listed or not isinstance(listed, list):
        return None
    names = [values.parse_keypoint_name(name) for name in listed]
    names = [name if name and names.count(name) == 1 else f"{name}_{number}" for number, name in enumerate(names, 1)]
    pairs = list(_edges(category.get("skeleton")))
    by_number: dict[Id, str] = dict(enumerate(names, 0 if any(0 in pair for pair in pairs) else 1))  # COCO's from 1
    known = [pair for pair in pairs if by_number.keys() >= set(pair)]
    return Skeleton(tuple(names), tuple((by_number[one], by_number[other]) for one, other in known))


def _edges(listed: object) -> Iterator[tuple[Id, Id]]:
    for edge in listed if isinstance(listed, list) else ():
        if isinstance(edge, list) and len(edge) == 2:
            with suppress(ValueError):
                yield values.parse_id(edge[0], "an edge"), values.parse_id(edge[1], "an edge")


def _parse_image(row: Row, path: Path) -> ImageEntry:
    url = str(row.get("coco_url") or "")  # LVIS names its images' folder only here
    file_name = str(row.get("file_name") or url.rpartition("/")[2])
    size = values.parse_size(row.get("height"), row.get("width"))
    folder_and_name = "/".join(url.split("/")[-2:])
    other_names = (folder_and_name,) if url and not url.endswith(f"/{row.get('file_name')}") else ()
    return ImageEntry(values.parse_id(row.get("id"), "id"), file_name, size, path, other_names)


def _area(row: Row) -> float:
    try:
        return values.parse_number(row.get("area"), "area")
    except ValueError:
        return -1
