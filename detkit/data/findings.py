"""Collects what the readers and checks find in a dataset, so that all of it is reported at once."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from detkit.data.annotations import Annotations, ImageEntry
from detkit.data.finding_kinds import BAD_RECORDS, ERRORS, REPAIRS, WARNINGS
from detkit.data.grouping import group_by
from detkit.errors import DataError, abridge, printable, without_secrets
from detkit.structures.masks import Mask

Level = Literal["error", "repaired", "warning"]
LEVELS = ("error", "repaired", "warning")
MAX_EXAMPLES = 10


class Spot(NamedTuple):
    """An object that a finding is about, with what the HTML report needs to draw it."""

    image: ImageEntry
    corners: list[float]  # x0 y0 x1 y1
    name: str  # of its class
    mask: Mask | None
    keypoints: np.ndarray  # [P, 3]


@dataclass
class Finding:
    """One kind of fault in a dataset: how often it occurs, and its first few examples."""

    code: str  # a key of one of the tables in finding_kinds.py
    level: Level
    what: str
    fix: str  # for a repair, what was done
    count: int = 0
    examples: list[str] = field(default_factory=list)
    spots: list[Spot] = field(default_factory=list)
    in_shared_examples: int = 0  # occurrences that are named in another one's example

    def describe(self, most: int = MAX_EXAMPLES) -> str:
        """The finding as lines of text: what was found, up to `most` examples, and the fix."""
        examples = [printable(example) for example in self.examples[:most]]
        lines = [f"{self.what} [{self.code}, {self.count}]", *examples]
        not_shown = self.count - self.in_shared_examples - len(examples)
        if not_shown > 0:
            lines.append(f"and {not_shown} more")

        heading = "done" if self.level == "repaired" else "fix"
        lines.append(f"{heading}: {self.fix}")
        return "\n  ".join(lines)

    def as_json(self) -> dict[str, Any]:
        """The finding as `detkit check --json` prints it."""
        return {
            "code": self.code,
            "level": self.level,
            "count": self.count,
            "message": f"{self.what}; {self.fix}",
            "examples": self.examples,
        }


class Findings:
    """Everything that was found in a dataset, as one Finding for each code.

    `drops` is `data.drop_bad_records`. With it, a bad record is a repair instead of an error.
    `accepted` is `data.accept`: the errors that are only warnings.
    """

    def __init__(self, drops: bool = False, accepted: Collection[str] = ()) -> None:
        self.drops = drops
        self._accepted = accepted
        self.dropped: list[str] = []  # every bad record that was left out
        self._by_code: dict[str, Finding] = {}

    def add(self, code: str, example: str) -> None:
        """Count one occurrence of `code`. `example` says where it is."""
        if code not in self._by_code:
            self._by_code[code] = self._new_finding(code)

        finding = self._by_code[code]
        finding.count += 1
        if len(finding.examples) < MAX_EXAMPLES:
            finding.examples.append(without_secrets(example))  # labels may name images by signed URLs
        if self._is_dropped(code):
            self.dropped.append(f"{code}: {example}")

    def add_image(self, code: str, image: ImageEntry, details: str) -> None:
        """Count one occurrence of `code` in an image."""
        self.add(code, f"{image.place()}: {details}")

    def add_each(self, code: str, found: ArrayLike, describe: Callable[[int], str]) -> None:
        """Count one occurrence for each row at which `found` [N] is true.

        `describe(row)` gives an example. It is called only for the rows that will be shown.
        """
        rows = np.flatnonzero(found)
        # dropped.txt lists every dropped record, not only the first few.
        described = rows if self._is_dropped(code) else rows[:MAX_EXAMPLES]
        for row in described.tolist():
            self.add(code, describe(row))
        if len(rows) > len(described):
            self._by_code[code].count += len(rows) - len(described)

    def add_files(self, code: str, files: Sequence[Path], reason: str = "") -> None:
        """Count each of `files`. Those of one folder share an example, so that every folder is named."""
        for first, *others in group_by(files, lambda file: file.parent).values():
            names = abridge([first, *(file.name for file in others)])
            self.add(code, f"{names}: {reason}" if reason else names)
            finding = self._by_code[code]
            finding.count += len(others)
            finding.in_shared_examples += len(others)

    def add_objects(
        self, code: str, annotations: Annotations, found: ArrayLike, describe: Callable[[int], str] | None = None
    ) -> None:
        """Count each object at which `found` [N] is true, and keep the first few for drawing."""
        self.add_each(code, found, describe or annotations.place)
        for row in np.flatnonzero(found)[:MAX_EXAMPLES].tolist():
            self.add_spot(code, annotations, row)

    def add_spot(self, code: str, annotations: Annotations, row: int) -> None:
        """Keep the object in `row` for drawing, under a code that has been added already."""
        selected = annotations.objects[row : row + 1]
        names = list(annotations.categories.values())
        spot = Spot(
            image=annotations.images[selected.image[0]],
            corners=selected.corners[0].tolist(),
            name=names[selected.category[0]],
            mask=None if code == "bad_mask" else annotations.masks[selected.mask[0]],  # it cannot be drawn
            keypoints=selected.keypoints[0],
        )
        self._by_code[code].spots.append(spot)

    def __iter__(self) -> Iterator[Finding]:
        """The errors, then the repairs, then the warnings."""
        return iter(sorted(self._by_code.values(), key=lambda finding: LEVELS.index(finding.level)))

    def errors(self) -> list[Finding]:
        """The findings that make the data unusable."""
        return [finding for finding in self if finding.level == "error"]

    def has_error_in(self, place: object) -> bool:
        """Whether an example of any error mentions `place`, such as a file's path."""
        return any(str(place) in example for error in self.errors() for example in error.examples)

    def refuse_errors(self) -> None:
        """Raise one DataError that lists all the errors, if there are any."""
        descriptions = [error.describe() for error in self.errors()]
        if descriptions:
            raise DataError("\n".join(["the data cannot be used as it is:", *descriptions]))

    def _is_dropped(self, code: str) -> bool:
        return self.drops and code in BAD_RECORDS

    def _new_finding(self, code: str) -> Finding:
        if code in BAD_RECORDS:
            what, fix = BAD_RECORDS[code]
            if self.drops:
                return Finding(code, "repaired", what, "the record is left out")
            fix += "; or leave such records out with data.drop_bad_records=true"
            return Finding(code, "error", what, fix)
        if code in ERRORS:
            return Finding(code, "warning" if code in self._accepted else "error", *ERRORS[code])
        if code in REPAIRS:
            return Finding(code, "repaired", *REPAIRS[code])
        return Finding(code, "warning", *WARNINGS[code])
