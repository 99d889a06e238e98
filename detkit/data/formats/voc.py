"""Pascal VOC: an XML file of boxes for each image."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

from detkit.data.formats import values
from detkit.data.formats.builder import Builder, Entry
from detkit.files import decode_text

CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read(files: Sequence[Path], builder: Builder) -> None:
    objects = []
    for path in files:
        with builder.noting("unreadable_label_file", path):
            root = _parse(path)
            size = values.parse_size(root.findtext("size/height"), root.findtext("size/width"))
            # Files get renamed with their images, and the name inside stays behind.
            image = builder.new_image(path, f"{path.stem}.*", (root.findtext("filename") or "").strip(), size=size)
            for number, element in enumerate(root.findall("object"), 1):
                with builder.noting("bad_entry", builder.place(number, image.id)):
                    corners = [values.parse_number(element.findtext(f"bndbox/{name}"), name) for name in CORNERS]
                    category = builder.category_named(values.parse_name(element.findtext("name")))
                    objects.append((number, image.id, category, corners))
    # VOC counts whole pixels from 1. Tools that write a 0 or a fraction give coordinates instead.
    counts_from_1 = all(value >= 1 and value % 1 == 0 for *_, corners in objects for value in corners)
    for number, image_id, category, (x0, y0, x1, y1) in objects:
        if counts_from_1 and x0 < x1 and y0 < y1:  # a stray click stays empty
            x0, y0 = x0 - 1, y0 - 1
        builder.add_object(Entry(number, image_id, category, (x0, y0, x1 - x0, y1 - y0)))


def _parse(path: Path) -> ElementTree.Element:
    try:
        text = _decode(path)
        if "<!ENTITY" in text:
            raise ValueError("it defines XML entities, which can expand without bound")
        root = ElementTree.fromstring(re.sub(r"^\s*(<\?xml.*?\?>)?", "", text, count=1, flags=re.DOTALL))
    except ElementTree.ParseError as error:
        raise ValueError(f"not valid XML, or cut short: {error}") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]  # without a namespace
    if root.tag != "annotation":
        raise ValueError(f"its root is <{root.tag}>, not VOC's <annotation>; CVAT can export COCO instead")
    return root


def _decode(path: Path) -> str:
    """As declared, unless that is Unicode: editors save a file in another form and leave the declaration."""
    content = values.read_bytes(path)
    if declared := re.match(rb"(?i)\s*<\?xml[^>]*encoding=[\"'](?!utf)([\w-]+)", content):
        with suppress(UnicodeError, LookupError):
            return content.decode(declared[1].decode())
    return decode_text(content)
