"""Collects a reader's keypoints into one array."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Sequence

import numpy as np

from detkit.structures.category import Id
from detkit.structures.keypoints import Skeleton


class KeypointTable:
    """The keypoints of a split's objects. Classes may list different ones, which are matched by name."""

    def __init__(self) -> None:
        self._skeletons: dict[Id | None, Skeleton] = {}
        # For each category: its objects' rows, and their x, y and visibility one after the other.
        self._by_category: dict[Id | None, tuple[array[int], array[float]]] = {}

    def declare(self, category: Id | None, skeleton: Skeleton) -> None:
        """Name a category's keypoints. The first declaration wins."""
        self._skeletons.setdefault(category, skeleton)

    def add(self, row: int, category: Id | None, numbers: Sequence[float]) -> None:
        """Add the keypoints of the object in `row`.

        Raises ValueError unless `numbers` are x, y and visibility for each of the category's.
        """
        if len(numbers) % 3 == 0:
            self.declare(category, Skeleton.numbered(len(numbers) // 3))

        count = len(self._skeletons[category].names) if category in self._skeletons else None
        if count is None or len(numbers) != 3 * count:
            expected = f"x, y and visibility for {count or 'some'} keypoints"
            raise ValueError(f"it has {len(numbers)} numbers, not {expected}")
        bad_visibilities = set(numbers[2::3]) - {0, 1, 2}
        if bad_visibilities:
            raise ValueError(f"a visibility is {bad_visibilities.pop():g}, not 0, 1 or 2")

        rows, values = self._by_category.setdefault(category, (array("q"), array("d")))
        rows.append(row)
        values.extend(numbers)

    def finish(self, objects: int) -> tuple[Skeleton, np.ndarray]:
        """The joint skeleton of the categories that have keypoints, and float32 [objects, P, 3]."""
        used = (skeleton for category, skeleton in self._skeletons.items() if category in self._by_category)
        skeleton = Skeleton.union(used)

        table = np.zeros((objects, len(skeleton.names), 3), np.float32)
        for category, (rows, values) in self._by_category.items():
            columns = [skeleton.names.index(name) for name in self._skeletons[category].names]
            points = np.reshape(values, (len(rows), -1, 3))
            table[np.ix_(rows, columns)] = points.clip(-1e15, 1e15)
        return skeleton, table


def distinct_names(listed: Sequence[str]) -> tuple[str, ...]:
    """A class's keypoint names, with its number added to each that is empty or repeated."""
    counts = Counter(listed)
    names = []
    for number, name in enumerate(listed, 1):
        is_unique = name != "" and counts[name] == 1
        names.append(name if is_unique else f"{name}_{number}")
    return tuple(names)
