"""XML label files, as tools and editors save them."""

import re
from pathlib import Path
from xml.etree import ElementTree

from detkit.data.formats.common import values
from detkit.files import decode_text

DECLARATION = r"(?s)^\s*(<\?xml.*?\?>)?"


def read_xml(path: Path) -> ElementTree.Element:
    """The root element of an XML file, with no namespace in any tag. A fault raises ValueError."""
    text = decode_text(values.read_bytes(path))
    if "<!ENTITY" in text:
        raise ValueError("it defines XML entities, which can expand without bound")
    try:
        root = ElementTree.fromstring(re.sub(DECLARATION, "", text, count=1))
    except ElementTree.ParseError as error:
        raise ValueError(f"not valid XML, or cut short: {error}") from None

    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]  # without a namespace
    return root
