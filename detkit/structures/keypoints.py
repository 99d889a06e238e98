"""Keypoints are known by name. An object's are float32 [P, 3]: x, y, and 0 where one is not labelled."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np


class Skeleton(NamedTuple):
    names: tuple[str, ...] = ()
    edges: tuple[tuple[str, str], ...] = ()

    @classmethod
    def numbered(cls, count: int) -> Skeleton:
        return cls(tuple(f"point_{number}" for number in range(1, count + 1)))

    @classmethod
    def union(cls, skeletons: Iterable[Skeleton]) -> Skeleton:
        own = list(skeletons)
        names, edges = (name for one in own for name in one.names), (edge for one in own for edge in one.edges)
        return cls(tuple(dict.fromkeys(names)), tuple(dict.fromkeys(edges)))

    def only(self, names: Sequence[str]) -> Skeleton:
        return Skeleton(tuple(names), tuple(edge for edge in self.edges if set(edge) <= set(names)))

    def pairs(self) -> list[tuple[int, int]]:
        return [(self.names.index(one), self.names.index(other)) for one, other in self.edges]


def rearranged(keypoints: np.ndarray, old: Sequence[str], new: Sequence[str]) -> np.ndarray:
    """[N, old, 3] -> [N, new, 3]. A name that `old` lacks is not labelled."""
    if tuple(old) == tuple(new):
        return keypoints
    places = [old.index(name) if name in old else len(old) for name in new]
    return np.pad(keypoints, ((0, 0), (0, 1), (0, 0)))[:, np.array(places, np.int64)]


_PAIRED = {"eye": 25, "ear": 35, "shoulder": 79, "elbow": 72, "wrist": 62, "hip": 107, "knee": 87, "ankle": 89}
# How far COCO's labellers were from each other, which OKS takes as each keypoint's tolerance.
COCO_SIGMAS = {"nose": 0.026} | {
    f"{side}_{part}": _PAIRED[part] / 1000 for part in _PAIRED for side in ("left", "right")
}
_LIMBS = "eye-ear ear-shoulder shoulder-elbow elbow-wrist shoulder-hip hip-knee knee-ankle"
COCO_SKELETON = Skeleton(
    tuple(COCO_SIGMAS),
    (
        *(
            (f"{side}_{a}", f"{side}_{b}")
            for a, b in (limb.split("-") for limb in _LIMBS.split())
            for side in ("left", "right")
        ),
        *((f"left_{part}", f"right_{part}") for part in ("eye", "shoulder", "hip")),
        ("nose", "left_eye"),
        ("nose", "right_eye"),
    ),
)
