"""The list of what the checks found in a dataset."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from detkit.data.annotations import Annotations, ImageEntry
from detkit.data.finding_kinds import BAD_RECORDS, ERRORS, REPAIRS, WARNINGS
from detkit.errors import DataError, printable
from detkit.structures.masks import Mask

Level = Literal["error", "repaired", "warning"]
LEVELS = ("error", "repaired", "warning")
MAX_EXAMPLES = 10


class Spot(NamedTuple):
    """An object that a finding is about, for drawing."""

    image: ImageEntry
    corners: list[float]
    name: str
    mask: Mask | None
    keypoints: np.ndarray


@dataclass
class Finding:
    code: str
    level: Level
    what: str
    fix: str  # or what was done
    count: int = 0
    examples: list[str] = field(default_factory=list)
    spots: list[Spot] = field(default_factory=list)

    def describe(self, most: int = MAX_EXAMPLES) -> str:
        shown = [printable(example) for example in self.examples[:most]]
        more = [f"and {self.count - len(shown)} more"] if self.count > len(shown) else []
        last = f"{'done' if self.level == 'repaired' else 'fix'}: {self.fix}"
        return "\n  ".join([f"{self.what} [{self.code}, {self.count}]", *shown, *more, last])

    def as_json(self) -> dict[str, Any]:
        message = f"{self.what}; {self.fix}"
        return {
            "code": self.code,
            "level": self.level,
            "count": self.count,
            "message": message,
            "examples": self.examples,
        }


class Findings:
    def __init__(self, drops: bool = False) -> None:
        self.drops = drops
        self.dropped: list[str] = []  # every bad record that was left out
        self._by_code: dict[str, Finding] = {}

    def add(self, code: str, example: str) -> None:
        if code not in self._by_code:
            self._by_code[code] = self._new(code)
        finding = self._by_code[code]
        finding.count += 1
        if len(finding.examples) < MAX_EXAMPLES:
            finding.examples.append(example)
        if self.drops and code in BAD_RECORDS:
            self.dropped.append(f"{code}: {example}")

    def add_each(self, code: str, found: ArrayLike, describe: Callable[[int], str]) -> None:
        """One for each place at which `found` [N] is true. Only those that will be shown are described."""
        rows = np.flatnonzero(found)
        described = rows if self.drops and code in BAD_RECORDS else rows[:MAX_EXAMPLES]
        for row in described.tolist():
            self.add(code, describe(row))
        if len(rows) > len(described):
            self._by_code[code].count += len(rows) - len(described)

    def add_objects(
        self, code: str, annotations: Annotations, found: ArrayLike, describe: Callable[[int], str] | None = None
    ) -> None:
        """As `add_each`, for objects."""
        self.add_each(code, found, describe or annotations.place)
        for row in np.flatnonzero(found)[:MAX_EXAMPLES].tolist():
            self.add_spot(code, annotations, row)

    def add_spot(self, code: str, annotations: Annotations, row: int) -> None:
        one = annotations.objects[row : row + 1]
        name = list(annotations.categories.values())[one.category[0]]
        mask = None if code == "bad_mask" else annotations.masks[one.mask[0]]
        self._by_code[code].spots.append(
            Spot(annotations.images[one.image[0]], one.corners[0].tolist(), name, mask, one.keypoints[0])
        )

    def __iter__(self) -> Iterator[Finding]:
        """Errors first."""
        return iter(sorted(self._by_code.values(), key=lambda finding: LEVELS.index(finding.level)))

    def errors(self) -> list[Finding]:
        return [finding for finding in self if finding.level == "error"]

    def has_error_in(self, place: object) -> bool:
        return any(str(place) in example for error in self.errors() for example in error.examples)

    def refuse_errors(self) -> None:
        if errors := self.errors():
            raise DataError("\n".join(["the data cannot be used as it is:", *(e.describe() for e in errors)]))

    def _new(self, code: str) -> Finding:
        if code in BAD_RECORDS:
            what, fix = BAD_RECORDS[code]
            if self.drops:
                return Finding(code, "repaired", what, "the record is left out")
            return Finding(code, "error", what, f"{fix}; or leave such records out with data.drop_bad_records=true")
        if code in ERRORS:
            return Finding(code, "error", *ERRORS[code])
        return (
            Finding(code, "repaired", *REPAIRS[code]) if code in REPAIRS else Finding(code, "warning", *WARNINGS[code])
        )
