"""Fills a template and writes it as one self-contained page."""

import logging
import re
import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from detkit.drawing.picture import as_data_uri
from detkit.errors import RunError, printable
from detkit.evaluation.metrics import cell
from detkit.files import write_bytes
from detkit.outputs import Output
from detkit.sharing import shareable_text

log = logging.getLogger(__name__)
SIGNATURE = b'<meta name="generator" content="detkit">'
# A page is passed around alone, so it carries its own checksum, just after the signature.
SEAL = re.compile(rb'<meta name="detkit-crc32" content="\w*">')


def write_page(template: str, path: Path, datasets: Sequence[str] = (), **values: Any) -> None:
    """Render a file of templates/ with `values`, and write it to `path`.

    Every value is escaped, and the page's policy forbids scripts and requests anyway. A text that may
    hold a path goes through the filter `shareable`, which names files from their folder among `datasets`.
    """
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_printable_if_text,
    )
    environment.filters["figure"] = cell
    environment.filters["picture"] = as_data_uri
    environment.filters["shareable"] = partial(shareable_text, datasets=datasets)

    html = environment.get_template(template).render(values)
    check_destination(path)
    write_bytes(path, _sealed(html.encode(errors="backslashreplace")))
    log.info("report: %s", path)


def check_destination(path: Path, flag: str = "--report") -> None:
    """Raise an error unless `path` is an .html file that is new, or is an unchanged detkit report."""
    if path.is_dir() or path.suffix.lower() not in (".html", ".htm"):
        raise RunError("a report must be an .html file", path, "give --report a name like report.html")
    Output(path.parent, "report", is_report, flag).claim([path])


def is_report(path: Path) -> bool:
    """Whether a file is a page as detkit wrote it. Those of earlier releases have no checksum."""
    page = path.read_bytes()
    if SIGNATURE not in page[:500]:
        return False
    unsealed, seals = SEAL.subn(b"", page, count=1)
    return page == _sealed(unsealed) if seals else page.rstrip().endswith(b"</html>")


def _sealed(page: bytes) -> bytes:
    seal = b'<meta name="detkit-crc32" content="%08x">' % zlib.crc32(page)
    return page.replace(SIGNATURE, SIGNATURE + seal, 1)


def _printable_if_text(value: object) -> object:
    # Not `isinstance`: a macro's HTML is a subclass of str, and as a plain str would be escaped.
    return printable(value) if type(value) is str else value
