"""Ways to sort things into groups, which discovery, the checks and the hold-out share."""

from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

import numpy as np

T = TypeVar("T")
K = TypeVar("K", bound=Hashable)


def group_by(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    """The items that share each key. Both the groups and their items keep the order of `items`."""
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def linked(pairs: Iterable[tuple[K, K]]) -> dict[K, K]:
    """For each item of the `pairs`, one that stands for all which a chain of pairs links it with (union-find)."""
    leaders: dict[K, K] = {}

    def leader_of(item: K) -> K:
        while leaders.setdefault(item, item) != item:
            leaders[item] = leaders[leaders[item]]
            item = leaders[item]
        return item

    for first, second in pairs:
        leaders[leader_of(first)] = leader_of(second)
    return {item: leader_of(item) for item in leaders}


def rows_by_value(values: np.ndarray, count: int) -> list[np.ndarray]:
    """For each number below `count`, the positions in `values` [N] that hold it, in order."""
    ends = np.bincount(values, minlength=count).cumsum()
    return np.split(np.argsort(values, kind="stable"), ends)[:-1]
