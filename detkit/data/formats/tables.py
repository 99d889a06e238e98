"""Tables of boxes, CSV or TSV, with a row for each object. `table_layout.py` finds their columns."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from detkit.config.data import DataConfig
from detkit.data.annotations import ImageEntry, Xywh
from detkit.data.formats.common import outlines, values
from detkit.data.formats.common.builder import Builder, Entry
from detkit.data.formats.label_files import LabelFiles
from detkit.data.formats.recognise import TABLE
from detkit.data.formats.table_layout import Columns, Row, Sheet, find_sheet, plain
from detkit.errors import abridge, suggest
from detkit.structures.masks import Size

GEOMETRY_COLUMN = re.compile(
    r"angle|rotat|theta|polygon|segmentation|contour|point|landmark|wkt|geometry|encodedpixels"
    r"|^(rle|masks?|[xy]\d+)$|(?<!center)(?<!centre)[ _.-][xy]$"
)
TOTAL = re.compile(r"(?i)(grand |sub)?(totals?|sum|average|mean):?")

Images = dict[tuple[Path, str], ImageEntry]  # by the table's folder and the name as written

EMPTY = {"", "-", "nan", "na", "n/a", "#n/a", "null", "none", "[]", "no_box"}
MAX_FRACTION = 1.5  # no coordinate in fractions of the image overhangs further

AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")  # 1,234 is a decimal, or a thousand times that
GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}(?:[.,' \u00a0\u202f\u2019]\d{3})+")
DECIMALS = re.compile(r"([.,])\d+(?:[eE][-+]?\d+)?$")


def read(labels: LabelFiles, builder: Builder) -> None:
    """Add the images that one split's tables name, and their boxes, to `builder`."""
    builder.box_format = None  # each table has its own format, so the boxes are converted here
    images: Images = {}
    by_unit: dict[bool, Path] = {}  # a table in fractions, and one in pixels
    for path in labels.files:
        with builder.noting(labels.unreadable_code, path):
            lines = values.read_lines(path)
            if len(labels.files) > 1 and not "".join(lines).strip():  # an image without objects
                builder.new_image(path, f"{path.stem}.*")
                continue

            table = _Table(path, _require_sheet(lines), images, builder)
            table.add_rows(labels.subset)
            if table.boxes.count:
                by_unit.setdefault(table.boxes.are_fractions(), path)

    builder.in_fractions = set(by_unit) == {True}
    if len(by_unit) > 1:
        mixed = f"{by_unit[True]} is in fractions, but {by_unit[False]} in pixels; list them apart in data.train"
        builder.findings.add("normalised_boxes", mixed)


def subsets(path: Path) -> Iterator[str]:
    """Each row's split."""
    sheet = _require_sheet(values.read_lines(path))
    if sheet.columns.subset is not None:
        for row in sheet.rows():
            yield row.cell(sheet.columns.subset)


def _require_sheet(lines: list[str]) -> Sheet:
    sheet = find_sheet(lines)
    if sheet is None:
        first = next((line for line in lines if line.strip()), "")
        raise ValueError(f"none of its columns are known as a box's; it begins {first[:80]!r}. Make it {TABLE}")
    return sheet


class _Table:
    """Adds one file's rows to the `Builder`. `images` are shared with the split's other tables."""

    def __init__(self, path: Path, sheet: Sheet, images: Images, builder: Builder) -> None:
        self.path = path
        self.sheet = sheet
        self.columns = sheet.columns
        self.images = images
        self.builder = builder
        self.boxes = BoxReader(sheet, builder.config)
        self._has_file_names = any(values.is_image_name(row.cell(self.columns.image)) for row in sheet.rows())

    def add_rows(self, subset: str | None) -> None:
        """Add the rows of `subset`, or all of them, and report what is ambiguous or is not read."""
        findings = self.builder.findings
        try:
            class_column = _class_column(self.columns, self.builder)
        except ValueError as error:
            findings.add("ambiguous_class_attribute", f"{self.path}: {error}")
            return
        if self.columns.image is None:  # the table is one image's, and is named after it
            self._image(self.path.stem, None)

        for row in self.sheet.rows():
            if subset in (None, row.cell(self.columns.subset)):
                with self.builder.noting("bad_entry", f"{self.path}: line {row.line}"):
                    self._add_row(row, class_column)

        if ambiguity := self.boxes.ambiguity():
            findings.add("ambiguous_boxes", f"{self.path}: {ambiguity}")
        self._note_unnamed_classes(class_column)
        self._note_unread_columns()

    def _add_row(self, row: Row, class_column: int | None) -> None:
        columns = self.columns
        where = f"{self.path}: line {row.line}"
        name = self.path.stem if columns.image is None else row.cell(columns.image)
        if columns.names and any(row.cells[len(columns.names) :]):
            fault = f"it has {len(row.cells)} cells, and the header {len(columns.names)}"
            raise ValueError(f"{fault}; put a value with a {self.sheet.separator!r} in quotes")

        names_no_image = not name or (self._has_file_names and not values.is_image_name(name))
        is_total = names_no_image and any(TOTAL.fullmatch(cell) for cell in row.cells)
        boxes = [] if is_total else self.boxes.boxes_in(row)
        if names_no_image and not boxes:
            self.builder.findings.add("not_an_object", f"{where}: {abridge(filter(None, row.cells))}")
            return

        image = self._image(name, self._size(row, boxes))
        class_name = row.cell(class_column)
        if class_column is None:
            class_name = self.builder.config.default_class or "object"
        elif not boxes and class_name.lower() not in EMPTY:
            self.builder.findings.add("not_an_object", f"{where}: a {class_name!r} without a box")
        corners = self.boxes.rotated_corners(row) if boxes else []

        is_crowd = values.parse_flag(row.cell(columns.crowd).replace("-1", "0"), "iscrowd")  # -1: not known
        for number, box in enumerate(boxes, 1):
            category_id = self.builder.category_named(values.parse_name(class_name)) if class_name else None
            id = f"on line {row.line}" if len(boxes) == 1 else f"{number} on line {row.line}"
            self.builder.add_object(Entry(id, image.id, category_id, box, iscrowd=is_crowd), corners=corners)

    def _image(self, name: str, size: Size | None) -> ImageEntry:
        key = (self.path.parent, name)
        if key not in self.images:
            self.images[key] = self.builder.new_image(self.path, *values.image_names(name), size=size)

        image = self.images[key]
        if size and image.size and size != image.size:
            earlier = f"{image.size[1]} x {image.size[0]}"
            raise ValueError(f"it has {name} as {size[1]} x {size[0]}, and an earlier row as {earlier}")
        return image

    def _size(self, row: Row, boxes: list[Xywh]) -> Size | None:
        """The image's size, if the row has it. In some tables, `width` and `height` are the box's."""
        cells = {position: row.cell(position) for position in self.columns.size}
        if not cells or any(cell.lower() in EMPTY for cell in cells.values()):
            return None
        height, width = (self.boxes.numbers.parse(cell, self.columns.name_of(at)) for at, cell in cells.items())
        if any(abs(width - box[2]) <= 1 and abs(height - box[3]) <= 1 for box in boxes):
            return None
        return values.parse_size(height, width)

    def _note_unnamed_classes(self, class_column: int | None) -> None:
        config = self.builder.config
        if class_column is None:
            is_unnamed = not config.default_class
        else:
            names = {row.cell(class_column) for row in self.sheet.rows()} - {""}
            is_unnamed = bool(names) and all(map(str.isdecimal, names)) and not config.rename_classes
        if is_unnamed:
            self.builder.findings.add("unnamed_classes", str(self.path))

    def _note_unread_columns(self) -> None:
        for position in self.columns.others():
            name = self.columns.names[position]
            cells = (row.cell(position).lower() for row in self.sheet.rows())
            if GEOMETRY_COLUMN.search(name.lower()) and any(cell not in {*EMPTY, "0", "0.0"} for cell in cells):
                self.builder.findings.add("unread_geometry", f"{self.path}: the column {name!r}")


def _class_column(columns: Columns, builder: Builder) -> int | None:
    """The column with the classes, or None if there is none. Raises ValueError if it is ambiguous."""
    chosen = builder.config.class_attribute
    if chosen and columns.names:
        names = [plain(name) for name in columns.names]
        if plain(chosen) not in names:
            raise ValueError(f"it has no column {chosen!r}; {suggest(chosen, columns.names)}")
        return names.index(plain(chosen))

    if len(columns.classes) == 1:
        return columns.classes[0]
    if columns.classes:
        raise ValueError(f"it has the columns {abridge(map(columns.name_of, columns.classes))}")
    if columns.others() and not builder.config.default_class:
        others = abridge(map(columns.name_of, columns.others()))
        raise ValueError(f"its other columns are {others}; if none holds the class, set data.default_class=NAME")
    return None


class BoxReader:
    """Reads the boxes of one table. `ambiguity` and `are_fractions` depend on the rows read so far."""

    def __init__(self, sheet: Sheet, config: DataConfig) -> None:
        self._columns = columns = sheet.columns
        self._config = config
        self._unknown_header = sheet.unknown_header
        # With no header, four numbers are corners, as in RetinaNet's tables.
        self._format = columns.box_format or config.box_format or ("xywh" if columns.names else "xyxy")

        self._is_listed = len(columns.box) == 1  # one cell holds all four numbers
        numeric = columns.size if self._is_listed else columns.box + columns.size
        cells = (row.cell(position) for row in sheet.rows() for position in numeric)
        self.numbers = Numbers(cells, sheet.separator)

        self.count = 0
        self._like_corners = 0  # the boxes whose last two numbers exceed their first two
        self._largest = 0.0

    def boxes_in(self, row: Row) -> list[Xywh]:
        """The row's boxes; none if its cells are empty. Raises ValueError if they hold no box."""
        cells = [row.cell(position) for position in self._columns.box]
        if all(cell.lower() in EMPTY for cell in cells):
            return []
        if self._is_listed:
            written = _listed_boxes(cells[0], self._columns.name_of(self._columns.box[0]))
        elif len(cells) == 8:
            x, y, width, height = outlines.enclosing_box(self._corners(row))
            written = [[x, y, x + width, y + height]]
        else:
            written = [self._parse(row, self._columns.box)]

        for box in written:
            self.count += 1
            self._like_corners += box[2] > box[0] and box[3] > box[1]
            self._largest = max(self._largest, *box)
        return [outlines.to_xywh(box, self._format) for box in written]

    def rotated_corners(self, row: Row) -> list[float]:
        """The row's four corners, if it has them and they are not those of an upright box."""
        corners = self._corners(row) if len(self._columns.box) == 8 else []
        return corners if len(set(corners[0::2])) > 2 or len(set(corners[1::2])) > 2 else []

    def are_fractions(self) -> bool:
        """Whether the coordinates run from 0 to 1."""
        if self._config.coordinates:
            return self._config.coordinates == "fractions"
        return 0 < self._largest <= MAX_FRACTION

    def ambiguity(self) -> str | None:
        """Why the boxes may mean something else, if neither the table nor the config says what."""
        if self._columns.box_format or self._config.box_format or not self.count:
            return None
        if self._unknown_header:
            names = ", ".join(self._unknown_header[position] for position in self._columns.box)
            return f"detkit does not know the columns {names}"
        if not self._columns.names:
            if self._like_corners < self.count / 2:
                return "it has no header, and most of its boxes cannot be corners, as RetinaNet's are"
        elif self._is_listed and self._like_corners == self.count:
            return "its boxes may be corners (xyxy), or a corner and a size (xywh)"
        elif self.are_fractions():
            return "its x and y may be a corner (xywh), or the centre (cxcywh) as in YOLO's fractions"
        return None

    def _corners(self, row: Row) -> list[float]:
        """AutoML leaves two of the four empty."""
        positions = self._columns.box
        if not any(row.cell(position) for position in positions[2:4] + positions[6:]):
            positions = positions[:2] + positions[4:6]
        return self._parse(row, positions)

    def _parse(self, row: Row, positions: tuple[int, ...]) -> list[float]:
        return [self.numbers.parse(row.cell(position), self._columns.name_of(position)) for position in positions]


def _listed_boxes(cell: str, name: str) -> list[list[float]]:
    """The boxes in one cell, such as `[1, 2, 3, 4]`, `[[1, 2, 3, 4], [5, 6, 7, 8]]` or `1 2 3 4;5 6 7 8`."""

    def words_in(text: str) -> list[str]:
        return re.findall(r"[^\s,;\[\]()]+", text)

    pieces = [cell] if len(words_in(cell)) == 4 else re.split(r"[;\])]", cell)
    boxes = [words for words in map(words_in, pieces) if words]
    if any(len(words) != 4 for words in boxes):
        raise ValueError(f"{name} is {cell[:40]!r}, not four numbers for each box")
    return [[values.parse_number(word, name) for word in words] for words in boxes]


class Numbers:
    """Parses the numbers of one table as spreadsheets write them. Its decimal mark is inferred from all `cells`."""

    def __init__(self, cells: Iterable[str], separator: str) -> None:
        self._decimal_marks: set[str] = set()
        ambiguous_marks = set()
        has_whole_numbers = False
        for cell in cells:
            if cell.isdecimal():
                has_whole_numbers = True
            elif ambiguous := AMBIGUOUS.fullmatch(cell):
                ambiguous_marks.add(ambiguous[1])
            elif not GROUPED.fullmatch(cell):
                self._decimal_marks.update(DECIMALS.findall(cell))

        if self._decimal_marks:
            return
        if not has_whole_numbers:  # all were written with three decimals
            self._decimal_marks = ambiguous_marks
        elif separator == "," and ambiguous_marks == {"."}:
            # Where points separate thousands, the comma marks decimals, and so it does not separate cells.
            self._decimal_marks = {"."}

    def parse(self, cell: str, name: str) -> float:
        """The number in a cell of the column `name`. Raises ValueError if it is none, or ambiguous."""
        if cell.isdecimal():
            return values.parse_number(cell, name)

        ambiguous = AMBIGUOUS.fullmatch(cell)
        if ambiguous and not self._decimal_marks:
            both = f"{cell.replace(',', '.')} or {cell.replace(ambiguous[1], '')}"
            raise ValueError(f"{name} is {cell!r}, which may be {both}; save it without thousands separators")

        cell = cell.replace("\N{MINUS SIGN}", "-").replace("\N{FULLWIDTH FULL STOP}", ".")
        decimals = DECIMALS.search(cell)
        if decimals and decimals[1] in self._decimal_marks:
            whole = _ungrouped(cell[: decimals.start()])
            return values.parse_number(f"{whole}.{decimals[0][1:]}", name)
        return values.parse_number(_ungrouped(cell) or None, name)


def _ungrouped(text: str) -> str:
    return re.sub(r"[^-+\d]", "", text) if GROUPED.fullmatch(text) else text
