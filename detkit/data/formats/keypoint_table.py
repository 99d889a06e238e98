"""Collects a reader's keypoints. Classes may list different ones, which meet by name in one table."""

from __future__ import annotations

from array import array
from collections.abc import Sequence

import numpy as np

from detkit.structures.category import Id
from detkit.structures.keypoints import Skeleton


class KeypointTable:
    def __init__(self) -> None:
        self._skeletons: dict[Id | None, Skeleton] = {}
        self._rows: dict[Id | None, tuple[array[int], array[float]]] = {}  # by category: the objects, their numbers

    def declare(self, category: Id | None, skeleton: Skeleton) -> None:
        self._skeletons.setdefault(category, skeleton)

    def add(self, row: int, category: Id | None, numbers: Sequence[float]) -> None:
        """Raises ValueError unless they are x, y and visibility for each of the category's keypoints."""
        if len(numbers) % 3 == 0:
            self.declare(category, Skeleton.numbered(len(numbers) // 3))
        count = len(self._skeletons[category].names) if category in self._skeletons else None
        if count is None or len(numbers) != 3 * count:
            raise ValueError(f"it has {len(numbers)} numbers, not x, y and visibility for {count or 'some'} keypoints")
        if odd := set(numbers[2::3]) - {0, 1, 2}:
            raise ValueError(f"a visibility is {odd.pop():g}, not 0, 1 or 2")
        rows, values = self._rows.setdefault(category, (array("q"), array("d")))
        rows.append(row)
        values.extend(numbers)

    def finish(self, objects: int) -> tuple[Skeleton, np.ndarray]:
        """The keypoints of the categories that have any, and float32 [objects, P, 3]."""
        skeleton = Skeleton.union(own for category, own in self._skeletons.items() if category in self._rows)
        table = np.zeros((objects, len(skeleton.names), 3), np.float32)
        for category, (rows, values) in self._rows.items():
            columns = [skeleton.names.index(name) for name in self._skeletons[category].names]
            table[np.ix_(rows, columns)] = np.reshape(values, (len(rows), -1, 3)).clip(-1e15, 1e15)
        return skeleton, table
