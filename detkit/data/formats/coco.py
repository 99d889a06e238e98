"""Reads COCO JSON as the many tools that write it spell it, and writes it as the specification has it."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, TextIO

import msgspec

from detkit.config.data import DataConfig
from detkit.data.annotations import Annotations, ImageEntry, ObjectEntry, Xywh, is_partial
from detkit.data.formats.common import values
from detkit.data.formats.common.builder import NO_BOX, Builder, Coverage, Entry, categories_by_image
from detkit.data.formats.common.keypoint_table import distinct_names
from detkit.data.formats.label_files import LabelFiles
from detkit.data.formats.recognise import PANOPTIC
from detkit.files import AtomicWrite, atomic_write
from detkit.outputs import starts_with
from detkit.structures.category import Id
from detkit.structures.keypoints import Skeleton
from detkit.structures.masks import Polygons, Rle

Row = dict[str, Any]
READ_FIELDS = ("bbox", "segmentation", "keypoints")
SURVEYED_ROWS = 2000  # the annotations, spread over the file, that show what else its tool writes

OPENING = '{"info": {}, "licenses": []'


class _LazyDocument(msgspec.Struct):
    """A file whose annotations are not decoded yet: all at once would take five times its size."""

    images: list[Any]
    annotations: list[msgspec.Raw]
    categories: list[Any]


class _UprightAttributes(msgspec.Struct, gc=False):
    """CVAT's attributes of a box that is not rotated."""

    rotation: Annotated[float, msgspec.Meta(ge=0, le=0)] = 0


class _StandardEntry(Entry, gc=False):
    """An annotation as the specification has it, which msgspec decodes and validates by itself.

    `_add_unusual_object` reads any other.
    """

    id: int
    image_id: int
    category_id: int
    bbox: Xywh = NO_BOX
    segmentation: Sequence[Annotated[list[float], msgspec.Meta(min_length=6)]] = ()
    iscrowd: Literal[0, 1] = 0
    ignore: Literal[0] = 0
    attributes: _UprightAttributes | list[Any] | None = None


def read(labels: LabelFiles, builder: Builder) -> None:
    """Add the content of one COCO file to `builder`."""
    (path,) = labels.files
    document = _load(path)
    fault = _why_not_a_dataset(document)
    if fault:
        builder.findings.add("not_a_dataset", f"{path}: {fault}")
        return

    rows = document.get("annotations") or []
    surveyed = _survey(rows)
    if any("segments_info" in row for row in surveyed):
        builder.findings.add("not_a_dataset", f"{path}: it is {PANOPTIC.name}; {PANOPTIC.fix}")
        return
    for name in dict.fromkeys(name for row in surveyed for name in values.unread_fields(row, READ_FIELDS)):
        builder.findings.add("unread_geometry", f"{path}: `{name}` in its annotations")

    _add_categories(document.get("categories") or [], path, builder)
    _add_images(document["images"] or [], path, builder)
    _add_objects(rows, _angle_unit(surveyed), builder)


def _load(path: Path) -> Any:
    content = values.read_bytes(path)
    with suppress(*values.MSGSPEC_ERRORS):
        return msgspec.structs.asdict(msgspec.json.decode(content, type=_LazyDocument))
    return values.decode_json(content)


def _why_not_a_dataset(document: object) -> str | None:
    if isinstance(document, list):
        first = document[0] if document and isinstance(document[0], dict) else {}
        if "score" in first:
            return "it is a list of detections, for `detkit eval --detections`"
        if "annotations" in first:
            return "it is a list, as Label Studio and CreateML write; leave data.format unset for those"
        return "it is a list"

    if not isinstance(document, dict) or "images" not in document:
        return "it has no `images`"
    for section in ("images", "annotations", "categories"):
        if not isinstance(document.get(section) or [], list):
            return f"its `{section}` is not a list"
    return None


def _survey(rows: list[Any]) -> list[Row]:
    """Some annotations in full. The quick way of reading them all skips the fields that it does not know."""
    spread = rows[:: 1 + len(rows) // SURVEYED_ROWS]
    decoded = [values.decode_json(bytes(row)) if isinstance(row, msgspec.Raw) else row for row in spread]
    return [row for row in decoded if isinstance(row, dict)]


def _angle_unit(surveyed: list[Row]) -> float | None:
    """The radians in one unit of a `bbox`'s fifth number. None if it might be a score instead.

    detectron2 gives degrees, and PaddleDetection and NVIDIA's ODTK give radians.
    """
    boxes = [row["bbox"] for row in surveyed if _has_five_numbers(row)]
    fifths = [box[4] for box in boxes if isinstance(box[4], int | float)]
    if all(0 <= fifth <= 1 for fifth in fifths):
        return None
    return math.radians(1) if max(map(abs, fifths)) > math.tau else 1


def _has_five_numbers(row: Row) -> bool:
    return isinstance(row.get("bbox"), list) and len(row["bbox"]) == 5


def _add_categories(rows: list[Any], path: Path, builder: Builder) -> None:
    for position, row in enumerate(rows):
        with builder.noting("bad_entry", f"{path}: categories[{position}]"):
            id = values.parse_id(row.get("id"), "id")
            builder.add_category(id, values.parse_name(row.get("name")))
            skeleton = _parse_skeleton(row)
            if skeleton:
                builder.keypoints.declare(id, skeleton)


def _parse_skeleton(category: Row) -> Skeleton | None:
    listed = category.get("keypoints")
    if not listed or not isinstance(listed, list):
        return None

    names = distinct_names([values.parse_keypoint_name(name) for name in listed])

    # Edges only serve for drawing, so those that make no sense are skipped.
    pairs = []
    for edge in category["skeleton"] if isinstance(category.get("skeleton"), list) else ():
        if isinstance(edge, list) and len(edge) == 2:
            with suppress(ValueError):
                pairs.append([values.parse_id(end, "an edge") for end in edge])

    first_number = 0 if any(0 in pair for pair in pairs) else 1  # COCO itself counts from 1
    by_number: dict[Id, str] = dict(enumerate(names, first_number))
    edges = [(by_number[one], by_number[other]) for one, other in pairs if one in by_number and other in by_number]
    return Skeleton(names, tuple(edges), _parse_mirrors(category.get("keypoint_flip_map"), names))


def _parse_mirrors(listed: Any, names: Sequence[str]) -> tuple[tuple[str, str], ...]:
    """The pairs of names that a flip swaps, as `write_coco` lists them."""
    pairs = []
    for pair in listed or ():
        is_pair = isinstance(pair, list) and len(pair) == 2
        if not is_pair or not all(name in names for name in pair):
            raise ValueError(f"{pair!r} in its keypoint_flip_map is not a pair of its keypoints")
        pairs.append((pair[0], pair[1]))
    return tuple(pairs)


def _add_images(rows: list[Any], path: Path, builder: Builder) -> None:
    for position, row in enumerate(rows):
        try:
            image = _parse_image(values.parse_object(row), path)
            builder.add_image(image)
            if builder.config.labelled_classes != "all" and (coverage := _parse_coverage(row)):
                builder.coverages[image.id] = coverage
        except ValueError as error:
            builder.findings.add("bad_entry", f"{path}: images[{position}]: {error}")


def _parse_coverage(image: Row) -> Coverage | None:
    """LVIS's two lists, if the image has either."""
    absent = _parse_category_ids(image, "neg_category_ids")
    incomplete = _parse_category_ids(image, "not_exhaustive_category_ids")
    if absent is None and not incomplete:
        return None
    return Coverage(absent, incomplete or ())


def _parse_category_ids(image: Row, key: str) -> tuple[Id, ...] | None:
    listed = image.get(key)
    if listed is None:
        return None
    if not isinstance(listed, list):
        raise ValueError(f"its {key} is {listed!r}, not a list of category ids")
    return tuple(values.parse_id(id, f"an entry of {key}") for id in listed)


def _parse_image(row: Row, path: Path) -> ImageEntry:
    url = str(row.get("coco_url") or "")  # LVIS names its images' folder only here
    file_name = str(row.get("file_name") or url.rpartition("/")[2])
    other_names: tuple[str, ...] = ()
    if url and not url.endswith(f"/{row.get('file_name')}"):
        folder_and_name = "/".join(url.split("/")[-2:])
        other_names = (folder_and_name,)

    size = values.parse_size(row.get("height"), row.get("width"))
    id = values.parse_id(row.get("id"), "id")
    video = None if row.get("video_id") in (None, -1) else str(row["video_id"])  # -1: a still
    return ImageEntry(id, file_name, size, path, other_names, video=video)


def _add_objects(rows: list[Any], angle_unit: float | None, builder: Builder) -> None:
    """Add the readable annotations. This runs millions of times, so a standard row costs one call."""
    decode_standard = msgspec.json.Decoder(_StandardEntry).decode
    for position, row in enumerate(rows):
        if isinstance(row, msgspec.Raw):
            try:
                standard = decode_standard(row)
                for polygon in standard.segmentation:
                    if len(polygon) % 2:
                        break  # `_add_unusual_object` reports it
                else:
                    builder.add_object(standard)
                    continue
            except (msgspec.MsgspecError, UnicodeError):
                pass
            row = values.decode_json(bytes(row))

        _add_unusual_object(row, f"annotations[{position}]", angle_unit, builder)


def _add_unusual_object(row: Any, position: str, angle_unit: float | None, builder: Builder) -> None:
    """Parse an annotation leniently, and add it. One that cannot be used becomes a finding."""
    # Both are updated as the parsing goes on, so that a finding is as exact as it can be.
    code = "bad_entry"
    where = f"{builder.path}: {position}"
    try:
        row = values.parse_object(row)
        has_id = row.get("id") not in (None, "")
        id = values.parse_id(row["id"], "id") if has_id else position
        where = f"{builder.path}: annotation {id}"

        image_id = values.parse_id(row.get("image_id"), "image_id")
        where = builder.place(id, image_id)

        has_category = row.get("category_id") not in (None, "")
        category_id = values.parse_id(row["category_id"], "category_id") if has_category else None
        is_crowd = values.parse_flag(row.get("iscrowd"), "iscrowd")
        is_ignored = values.parse_flag(row.get("ignore"), "ignore")

        code = "bad_mask"
        mask = values.parse_mask(row.get("segmentation"))

        code = "bad_box"
        box, angle = _parse_box(row, bool(mask), angle_unit, builder.config)
    except ValueError as error:
        builder.findings.add(code, f"{where}: {error}")
        return

    if is_ignored and not is_crowd:
        builder.findings.add("ignore_flag", where)
    keypoints = row.get("keypoints") or ()
    entry = Entry(id, image_id, category_id, box, mask, iscrowd=is_crowd or is_ignored, keypoints=keypoints)
    for key in ("area", "model_confidence"):
        with suppress(ValueError):  # both may be missing
            setattr(entry, key, values.parse_number(row.get(key), key))
    builder.add_object(entry, angle)


def _parse_box(row: Row, has_mask: bool, angle_unit: float | None, config: DataConfig) -> tuple[Xywh, float]:
    """The box as written, and the radians by which it is rotated about its centre."""
    if has_mask and not row.get("bbox"):
        return NO_BOX, 0

    if _has_five_numbers(row):
        box = values.parse_box(row["bbox"][:4])
        if angle_unit is None:
            raise ValueError(f"bbox is {row['bbox']}; its fifth number may be a score or an angle, so remove it")
        angle = values.parse_number(row["bbox"][4], "the bbox's angle") * angle_unit
        if not has_mask and config.box_format is None:
            fault = f"bbox is {row['bbox']}, a rotated box that may start with its centre or with a corner"
            raise ValueError(f"{fault}; set data.box_format=cxcywh (detectron2's) or data.box_format=xywh")
    else:
        box = values.parse_box(row.get("bbox"))
        angle = math.radians(_rotation_attribute(row))

    if has_mask and (angle or _has_five_numbers(row)):
        return NO_BOX, angle  # the mask is already rotated, and shows where the object is
    if angle and config.coordinates == "fractions":
        raise ValueError("its box is rotated, and so must be in pixels, not in fractions")
    return box, angle


def _rotation_attribute(row: Row) -> float:
    """The degrees by which CVAT rotates the box about its centre."""
    attributes = row.get("attributes")
    if isinstance(attributes, dict):
        with suppress(ValueError):  # none, or a custom attribute, such as "left"
            return values.parse_number(attributes.get("rotation"), "rotation")
    return 0


def write_coco(
    annotations: Annotations, file_names: Sequence[str], path: Path, write: AtomicWrite = atomic_write
) -> None:
    """Write `annotations` to `path` as COCO JSON, with one of `file_names` for each image.

    Objects are numbered from 1. Images keep their ids if all of those are integers.
    """
    image_ids = _new_image_ids(annotations)
    with write(path) as temporary, temporary.open("w", encoding="ascii") as file:
        file.write(OPENING)
        write_section(file, "categories", category_rows(annotations.categories, annotations.skeleton))
        write_section(file, "images", _image_rows(annotations, image_ids, file_names))
        write_section(file, "annotations", _object_rows(annotations, image_ids))
        file.write("}\n")


def is_written_coco(path: Path) -> bool:
    """Whether a file begins as those of `write_coco` do, with either system's line ends."""
    return any(starts_with(path, f'{OPENING},{end}"categories": ['.encode()) for end in ("\n", "\r\n"))


def write_section(file: TextIO, name: str, rows: Iterable[Row]) -> None:
    """Write a list row by row, since there can be millions."""
    file.write(f',\n"{name}": [')
    separator = "\n"
    for row in rows:
        file.write(separator + json.dumps(row))
        separator = ",\n"
    file.write("\n]")


def _new_image_ids(annotations: Annotations) -> dict[Id, Id]:
    ids = [image.id for image in annotations.images]
    if all(isinstance(id, int) for id in ids):
        return {id: id for id in ids}
    return {id: number for number, id in enumerate(ids, 1)}


def category_rows(categories: dict[Id, str], skeleton: Skeleton) -> Iterator[Row]:
    """The `categories` of a COCO file, from their names by id."""
    edges = [[one + 1, other + 1] for one, other in skeleton.pairs()]  # COCO counts from 1
    for id, name in categories.items():
        row: Row = {"id": id, "name": name}
        if skeleton.names:
            row["keypoints"] = skeleton.names
            row["skeleton"] = edges
        if skeleton.mirrors:
            row["keypoint_flip_map"] = skeleton.mirrors  # as detectron2 calls it
        yield row


def _image_rows(annotations: Annotations, ids: dict[Id, Id], names: Sequence[str]) -> Iterator[Row]:
    present = categories_by_image(annotations) if is_partial(annotations) else {}
    for position, (image, file_name) in enumerate(zip(annotations.images, names, strict=True)):
        row: Row = {"id": ids[image.id], "file_name": file_name}
        if image.size:
            row["height"], row["width"] = image.size
        if image.labelled is not None:
            row |= _coverage_fields(image.labelled, present[position], annotations.categories)
        yield row


def _coverage_fields(labelled: frozenset[str], present: set[Id], categories: dict[Id, str]) -> Row:
    """LVIS's two lists for an image that has objects of the categories `present`.

    An image that is labelled for most classes lists only the others, since there can be thousands.
    """
    unlabelled = [id for id, name in categories.items() if name not in labelled]
    if 2 * len(unlabelled) < len(categories):
        return {"not_exhaustive_category_ids": unlabelled}
    return {
        "neg_category_ids": [id for id, name in categories.items() if name in labelled and id not in present],
        "not_exhaustive_category_ids": [id for id in unlabelled if id in present],
    }


def _object_rows(annotations: Annotations, image_ids: dict[Id, Id]) -> Iterator[Row]:
    for number, (image, entry) in enumerate(annotations.entries(), 1):
        row: Row = {
            "id": number,
            "image_id": image_ids[image.id],
            "category_id": entry.category,
            "bbox": [round(value, 6) for value in entry.box],
            "area": round(entry.area, 6),
            "iscrowd": int(entry.crowd),
        }
        keypoints = entry.keypoints
        if len(keypoints):
            row["keypoints"] = keypoints.astype(float).round(3).ravel().tolist()
            row["num_keypoints"] = int((keypoints[:, 2] > 0).sum())
        if not math.isnan(entry.model_confidence):
            row |= model_labelled(entry.model_confidence)
        row["segmentation"] = _segmentation(entry)
        yield row


def model_labelled(confidence: float) -> Row:
    """The keys that mark an annotation as a model's work."""
    return {"model_labelled": True, "model_confidence": round(confidence, 4)}


def _segmentation(entry: ObjectEntry) -> object:
    if isinstance(entry.mask, Polygons):
        return [part.round(3).ravel().tolist() for part in entry.mask.parts]
    if isinstance(entry.mask, Rle):
        return entry.mask.encode(entry.mask.size)
    return []
