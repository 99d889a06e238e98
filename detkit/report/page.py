"""Fills a template and writes it as one self-contained page."""

import base64
import logging
import re
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from detkit.errors import RunError, printable
from detkit.files import write_text
from detkit.report.drawing import as_jpeg

log = logging.getLogger(__name__)
SIGNATURE = '<meta name="generator" content="detkit">'


def write_page(template: str, path: Path, **values: Any) -> None:
    """Every value is escaped, and the page's policy forbids scripts and requests anyway."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["figure"] = lambda value: "n/a" if value is None else f"{value:.1f}"
    environment.filters["picture"] = _data_uri
    write_text(path, environment.get_template(template).render(values))
    log.info("report: %s", path)


def check_destination(path: Path) -> None:
    """A page may replace an earlier page, and nothing else."""
    if path.is_dir() or not re.fullmatch(r"\.html?", path.suffix.lower()):
        raise RunError("a report is one .html file", path, "give --report a name like report.html")
    if path.exists() and SIGNATURE.encode() not in path.read_bytes()[:500]:
        raise RunError("this would overwrite a file that is no detkit report", path, "choose another --report")


def _data_uri(pixels: np.ndarray) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(as_jpeg(pixels, quality=80)).decode()
