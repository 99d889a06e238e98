"""Apple's Create ML: a JSON list of images with boxes, for a whole split or for one image."""

from pathlib import Path
from typing import Any

from detkit.data.annotations import ImageEntry
from detkit.data.formats.common import outlines, values
from detkit.data.formats.common.builder import Builder, Entry
from detkit.data.formats.label_files import LabelFiles

# Apple's documents have the last spellings. Roboflow and labelImg write the first.
IMAGE_KEYS = ("image", "imageURL", "imagefilename")
OBJECT_KEYS = ("annotations", "annotation")


def read(labels: LabelFiles, builder: Builder) -> None:
    """Add the images of one split's JSON files, and their boxes, to `builder`."""
    for path in labels.files:
        with builder.noting(labels.unreadable_code, path):
            records = values.read_records(path)
            is_named_after_image = len(labels.files) > 1 and len(records) == 1
            for position, record in enumerate(records, 1):
                with builder.noting("bad_entry", f"{path}: entry {position}"):
                    _add_image(values.parse_object(record), path, is_named_after_image, builder)


def _add_image(record: dict[str, Any], path: Path, is_named_after_image: bool, builder: Builder) -> None:
    objects = _first_of(record, OBJECT_KEYS) or []
    if not isinstance(objects, list):
        raise ValueError("its annotations are not a list")
    names = values.image_names(_first_of(record, IMAGE_KEYS))
    if is_named_after_image:  # files get renamed with their images, and the name inside stays behind
        names.insert(0, f"{path.stem}.*")

    image = builder.new_image(path, *names)
    for number, written in enumerate(objects, 1):
        with builder.noting("bad_entry", builder.place(number, image.id)):
            _add_box(values.parse_object(written), number, image, builder)


def _add_box(written: dict[str, Any], number: int, image: ImageEntry, builder: Builder) -> None:
    coordinates = values.parse_object(written["coordinates"])
    box = outlines.to_xywh(values.parse_fields(coordinates, "x", "y", "width", "height"), "cxcywh")

    label = written.get("label")
    category_id = None if label in (None, "") else builder.category_named(values.parse_name(label))
    builder.add_object(Entry(number, image.id, category_id, box))


def _first_of(record: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if key in record:
            return record[key]
    raise KeyError(keys[0])
