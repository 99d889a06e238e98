"""Finds the table of boxes in a CSV or TSV file, and works out what each column holds.

No standard names the columns. They are recognised by their header or, without one, by their cells.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

from detkit.data.formats.common import values

# Names are compared as `plain` spells them. In each group, the likeliest comes first.
IMAGE = re.compile(r"(image|img|photo|picture|frame|file)s?(file)?(name|path|url|uri)?s?|(gcs)?(file)?path|fname|url")
IMAGE_ID = re.compile(r"(image|img|photo|picture|frame|file)_?ids?")
SUBSET = re.compile(r"split|set|subset|datasplit|mluse|partition")
SCORE = re.compile(r"scores?|conf|confidence|probability|prob")
CROWD = re.compile(r"iscrowd|crowd|isgroupof")
SPELLED_HEIGHT = re.compile(r"(image|img|im|original)(height|h)")
SPELLED_WIDTH = re.compile(r"(image|img|im|original)(width|w)")
BOX_LIST = re.compile(r"(b|bounding)?box(es)?(string)?|bbox(xywh|xyxy)")
BOX_PREFIX = re.compile(r"^(bbox|boundingbox|box|bndbox|bb|roi|rect)(?=.)")

# Where a column's name is in an earlier group than all others', it holds the class.
CLASSES = (
    re.compile(r"(class|label|category|object|tag)names?"),
    re.compile(r"class(es)?|labels?|category|annotationtag"),
    re.compile(r"name|(cell|object)?type|tag|object|.*species|.+(class|label|category)"),
    re.compile(r"(class|label|category)(id|index|idx)|cls"),
)

# Each way to write a box: its `data.box_format`, and its four columns. None means that it is ambiguous.
BOXES: tuple[tuple[str | None, str], ...] = (
    ("xyxy", "xmin ymin xmax ymax"),
    ("xyxy", "minx miny maxx maxy"),
    ("xyxy", "left top right bottom"),
    ("xyxy", "xtl ytl xbr ybr"),
    ("xyxy", "upperleftcornerx upperleftcornery lowerrightcornerx lowerrightcornery"),
    ("xyxy", "x0 y0 x1 y1"),
    ("xyxy", "x1 y1 x2 y2"),
    ("xyxy", "x y x2 y2"),
    ("xywh", "xmin ymin w h"),
    ("xywh", "left top w h"),
    ("xywh", "x0 y0 w h"),
    ("xywh", "x1 y1 w h"),
    ("cxcywh", "cx cy w h"),
    ("cxcywh", "xc yc w h"),
    ("cxcywh", "xcenter ycenter w h"),
    ("cxcywh", "centerx centery w h"),
    (None, "x y w h"),
)
QUADRILATERALS = ("x0 y0 x1 y1 x2 y2 x3 y3", "x1 y1 x2 y2 x3 y3 x4 y4")
NUMBER = re.compile(r"[-+]?(\d[\d.,'\s]*|\.\d+)([eE][-+]?\d+)?")

SEPARATORS = ",;\t| "
HEADER_ROWS = 30  # the header is looked for in this many rows that are not empty


@dataclass(frozen=True)
class Columns:
    """The positions of a table's columns, by what they hold. None: it has no such column."""

    # Four numbers; or a quadrilateral's eight; or one cell that lists the numbers.
    box: tuple[int, ...]
    box_format: str | None  # as `data.box_format`, if the table says
    names: tuple[str, ...] = ()  # as in the header, if there is one
    image: int | None = None
    classes: tuple[int, ...] = ()  # several, if they are equally likely
    size: tuple[int, ...] = ()  # the image's height and width
    subset: int | None = None
    crowd: int | None = None
    score: int | None = None

    def name_of(self, position: int) -> str:
        """What a message calls a column."""
        return self.names[position] if self.names else f"column {position + 1}"

    def others(self) -> list[int]:
        """The named columns that hold none of these."""
        known = {*self.box, *self.classes, *self.size, self.image, self.subset, self.crowd, self.score}
        return [position for position, name in enumerate(self.names) if name and position not in known]


def plain(name: str) -> str:
    """A column's name in lower case, without spaces, punctuation or a unit: "X min (px)" is xmin."""
    without_unit = re.sub(r"[(\[][^()\[\]]*[)\]]|[ _](px|pixels|norm|normali[sz]ed|rel)$", "", name.lower())
    return re.sub(r"[\W_]", "", without_unit).replace("centre", "center")


def _from_header(header: Sequence[str], first_row: Sequence[str]) -> Columns | None:
    """The columns that `header` names, or None if it names no box."""
    names = [plain(name) for name in header]
    columns = _find_box(names)
    if columns is None:
        return None

    free = {position: name for position, name in enumerate(names) if position not in columns.box}
    image = _find_image(free, first_row)
    free = {position: name for position, name in free.items() if position != image}
    classes = (_all_named(group, free) for group in CLASSES)
    return replace(
        columns,
        names=tuple(header),
        image=image,
        classes=next(filter(None, classes), ()),
        size=_find_size(free),
        subset=_first_named(SUBSET, free),
        crowd=_first_named(CROWD, free),
        score=_first_named(SCORE, free),
    )


def _from_row(row: Sequence[str]) -> Columns | None:
    """The columns of a table without a header, if `row` is laid out as a known tool's are."""
    kinds = "".join(_kind_of(cell) for cell in row).rstrip("-")

    # AutoML: perhaps a split, the image, the class, and two or all of the four corners.
    automl = re.fullmatch(r"([t-]?)i[tn](nn--nn|n{8})", kinds)
    if automl:
        image = len(automl[1])
        corners = tuple(range(image + 2, image + 10))
        return Columns(corners, "xyxy", image=image, classes=(image + 1,), subset=0 if image else None)

    if re.fullmatch(r"innnn[tn]?", kinds):  # RetinaNet's and Roboflow's
        return Columns((1, 2, 3, 4), None, image=0, classes=(5,))
    if kinds == "innnntnn":  # SKU-110K's
        return Columns((1, 2, 3, 4), None, image=0, classes=(5,), size=(7, 6))
    if kinds == "inntnnnn":  # TensorFlow's
        return Columns((4, 5, 6, 7), "xyxy", image=0, classes=(3,), size=(2, 1))
    if re.fullmatch(r"[tn]nnnninn", kinds):  # makesense's
        return Columns((1, 2, 3, 4), "xywh", image=5, classes=(0,), size=(7, 6))
    if kinds == "itnnnn":
        return Columns((2, 3, 4, 5), None, image=0, classes=(1,))
    return None


def _kind_of(cell: str) -> str:
    """i for an image's name, n for a number, t for other text, and - for an empty cell."""
    if not cell:
        return "-"
    if values.is_image_name(cell):
        return "i"
    return "n" if NUMBER.fullmatch(cell) else "t"


def _find_box(names: list[str]) -> Columns | None:
    # Beside `w` or `bbox_width`, a plain `width` is the image's. So the later ones overwrite it.
    sides = {"width": "w", "height": "h"}
    positions = {sides[name]: position for position, name in enumerate(names) if name in sides}
    for position, name in enumerate(names):
        if name not in sides:
            bare = BOX_PREFIX.sub("", name)
            positions[sides.get(bare, bare)] = position

    layouts = [*(("xyxy", corners) for corners in QUADRILATERALS), *BOXES]
    for box_format, spelling in layouts:
        wanted = spelling.split()
        if all(name in positions for name in wanted):
            return Columns(tuple(positions[name] for name in wanted), box_format)

    listed = _first_named(BOX_LIST, dict(enumerate(names)))
    if listed is None:
        return None
    return Columns((listed,), {"bboxxywh": "xywh", "bboxxyxy": "xyxy"}.get(names[listed]))


def _find_image(free: dict[int, str], first_row: Sequence[str]) -> int | None:
    """A column that holds file names is preferred to one that only has a fitting name."""
    with_files = [position for position, cell in enumerate(first_row) if values.is_image_name(cell)]
    named = _all_named(IMAGE, free)
    both = [position for position in named if position in with_files]
    candidates = [*both, *with_files, *named, *_all_named(IMAGE_ID, free)]
    return candidates[0] if candidates else None


def _find_size(free: dict[int, str]) -> tuple[int, ...]:
    spelled = _all_named(SPELLED_HEIGHT, free)[:1] + _all_named(SPELLED_WIDTH, free)[:1]
    if len(spelled) == 2:
        return spelled
    positions = {name: position for position, name in free.items()}
    if "height" in positions and "width" in positions:
        return positions["height"], positions["width"]
    return ()


def _all_named(pattern: re.Pattern[str], names: dict[int, str]) -> tuple[int, ...]:
    return tuple(position for position, name in names.items() if pattern.fullmatch(name))


def _first_named(pattern: re.Pattern[str], names: dict[int, str]) -> int | None:
    return next(iter(_all_named(pattern, names)), None)


class Row(NamedTuple):
    """A row that is not empty. Its cells have no spaces around them."""

    line: int  # in the file, from 1
    cells: list[str]

    def cell(self, position: int | None) -> str:
        """The cell in a column, or "" if the table lacks the column or the row ends before it."""
        return self.cells[position] if position is not None and position < len(self.cells) else ""


@dataclass(frozen=True)
class Sheet:
    """A table of boxes within a file's `lines`."""

    lines: Sequence[str]
    separator: str
    columns: Columns
    first_line: int  # of the rows, from 1
    unknown_header: tuple[str, ...] = ()  # a header with unknown names; the columns were inferred from the rows

    def rows(self) -> Iterator[Row]:
        """The rows below the header. Raises ValueError if the text cannot be split into cells."""
        header = list(self.columns.names)
        for row in _split(self.lines, self.separator, strict=True):
            # Tables that were joined end to end repeat their header.
            if row.line >= self.first_line and row.cells != header:
                yield row


def find_sheet(lines: Sequence[str]) -> Sheet | None:
    """The table of boxes in `lines`, by the separator with which its columns make sense."""
    for separator in SEPARATORS:
        try:
            top = list(islice(_split(lines, separator), HEADER_ROWS))
        except ValueError:
            continue
        sheet = _with_header(lines, separator, top) or _without_header(lines, separator, top)
        if sheet:
            return sheet
    return None


def _with_header(lines: Sequence[str], separator: str, top: list[Row]) -> Sheet | None:
    for index, row in enumerate(top):
        below = top[index + 1].cells if index + 1 < len(top) else []
        columns = _from_header(row.cells, below[: len(row.cells)])
        # A title may have the word "boxes" in it, but it has no column for the image.
        if columns and (len(columns.box) > 1 or (separator != " " and columns.image is not None)):
            return Sheet(lines, separator, columns, row.line + 1)
    return None


def _without_header(lines: Sequence[str], separator: str, top: list[Row]) -> Sheet | None:
    with_images = [row for row in top if any(values.is_image_name(cell) for cell in row.cells)]
    for row in with_images:  # the first ones may show no object
        columns = _from_row(row.cells)
        if columns is None:
            continue

        first_line = with_images[0].line
        above = [other.cells for other in top if other.line < first_line]
        headers = [cells for cells in above if len(cells) == len(row.cells) and all(cells)]
        if headers:
            return Sheet(lines, separator, replace(columns, box_format=None), first_line, tuple(headers[-1]))
        return Sheet(lines, separator, columns, first_line)
    return None


def _split(lines: Sequence[str], separator: str, strict: bool = False) -> Iterator[Row]:
    """Unless it is `strict`, a stray quote swallows the rows below it."""
    ended_lines = (line.replace("\0", "") + "\n" for line in lines)
    reader = csv.reader(ended_lines, delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for written in reader:
            cells = [cell.strip() for cell in written]
            if any(cells):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line} has a stray quote, or a cell that is too long: {error}") from None
