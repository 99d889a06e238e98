"""Ways to sort things into groups, which discovery, the checks and the hold-out share."""

from collections.abc import Callable, Hashable, Iterable
from typing import Generic, TypeVar

import numpy as np

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


def group_by(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """The items that share each key. Both the groups and their items keep the order of `items`."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


class Links(Generic[K]):
    """Sets of items that a chain of pairs links (union-find)."""

    def __init__(self, pairs: Iterable[tuple[K, K]] = ()) -> None:
        self._leaders: dict[K, K] = {}
        for first, second in pairs:
            self.link(first, second)

    def link(self, first: K, second: K) -> None:
        self._leaders[self.leader_of(first)] = self.leader_of(second)

    def leader_of(self, item: K) -> K:
        """The item that stands for this one's set."""
        leaders = self._leaders
        while leaders.setdefault(item, item) != item:
            leaders[item] = leaders[leaders[item]]
            item = leaders[item]
        return item


def rows_by_value(values: np.ndarray, count: int) -> list[np.ndarray]:
    """For each number below `count`, the positions in `values` [N] that hold it, in order."""
    ends = np.bincount(values, minlength=count).cumsum()
    return np.split(np.argsort(values, kind="stable"), ends)[:-1]
