"""The names of keypoints and the edges between them, and COCO's for a person.

Keypoints are identified by name. One object's are float32 [P, 3]: x, y, and a flag that is 0 where
the keypoint is not labelled.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np


class Skeleton(NamedTuple):
    """The keypoints' names, in the order of the arrays, and the pairs that are drawn joined.

    `mirrors` are the pairs that a flip swaps, as far as the labels state them. A keypoint that has
    no side is paired with itself.
    """

    names: tuple[str, ...] = ()
    edges: tuple[tuple[str, str], ...] = ()
    mirrors: tuple[tuple[str, str], ...] = ()

    @classmethod
    def numbered(cls, count: int) -> Skeleton:
        """A skeleton for keypoints that have no names: `point_1`, `point_2` and so on."""
        return cls(tuple(f"point_{number}" for number in range(1, count + 1)))

    @classmethod
    def union(cls, skeletons: Iterable[Skeleton]) -> Skeleton:
        """Every name and pair of several skeletons once, in the order of first appearance."""
        by_field = zip(*skeletons, strict=True)  # all their names, all their edges, all their mirrors
        return cls(*(tuple(dict.fromkeys(chain(*lists))) for lists in by_field))

    def only(self, names: Sequence[str]) -> Skeleton:
        """A skeleton with these names, in this order, and the edges and mirrors among them."""
        edges = [edge for edge in self.edges if set(edge) <= set(names)]
        mirrors = [pair for pair in self.mirrors if set(pair) <= set(names)]
        return Skeleton(tuple(names), tuple(edges), tuple(mirrors))

    def pairs(self) -> list[tuple[int, int]]:
        """The edges as pairs of positions in `names`."""
        return [(self.names.index(start), self.names.index(end)) for start, end in self.edges]


def rearranged(keypoints: np.ndarray, old: Sequence[str], new: Sequence[str]) -> np.ndarray:
    """Keypoints [N, len(old), 3] in the order of other names: [N, len(new), 3].

    A name that `old` lacks becomes a keypoint that is not labelled.
    """
    if tuple(old) == tuple(new):
        return keypoints

    padded = np.pad(keypoints, ((0, 0), (0, 1), (0, 0)))  # one more keypoint, which is all zeros
    unlabelled = len(old)
    positions = [old.index(name) if name in old else unlabelled for name in new]
    return padded[:, np.array(positions, np.int64)]


# How far COCO's annotators were from each other, which OKS takes as each keypoint's tolerance.
COCO_SIGMAS = {
    "nose": 0.026,
    "left_eye": 0.025,
    "right_eye": 0.025,
    "left_ear": 0.035,
    "right_ear": 0.035,
    "left_shoulder": 0.079,
    "right_shoulder": 0.079,
    "left_elbow": 0.072,
    "right_elbow": 0.072,
    "left_wrist": 0.062,
    "right_wrist": 0.062,
    "left_hip": 0.107,
    "right_hip": 0.107,
    "left_knee": 0.087,
    "right_knee": 0.087,
    "left_ankle": 0.089,
    "right_ankle": 0.089,
}

COCO_SKELETON = Skeleton(
    names=tuple(COCO_SIGMAS),
    edges=(
        ("left_eye", "left_ear"),
        ("right_eye", "right_ear"),
        ("left_ear", "left_shoulder"),
        ("right_ear", "right_shoulder"),
        ("left_shoulder", "left_elbow"),
        ("right_shoulder", "right_elbow"),
        ("left_elbow", "left_wrist"),
        ("right_elbow", "right_wrist"),
        ("left_shoulder", "left_hip"),
        ("right_shoulder", "right_hip"),
        ("left_hip", "left_knee"),
        ("right_hip", "right_knee"),
        ("left_knee", "left_ankle"),
        ("right_knee", "right_ankle"),
        ("left_eye", "right_eye"),
        ("left_shoulder", "right_shoulder"),
        ("left_hip", "right_hip"),
        ("nose", "left_eye"),
        ("nose", "right_eye"),
    ),
)
