"""What weights remember of the images that they have learnt from and were scored on.

So they know those images wherever they have moved, and a later run or `eval` scores none that was learnt.
"""

from __future__ import annotations

import zlib
from base64 import b64decode, b64encode
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from detkit.data.annotations import Annotations
from detkit.data.copies import spectra_of

# 22 bytes for each image: hashes of its file, its pixels and its name, and the sums of its boxes' corners.
MARK = np.dtype([("digest", "<u8"), ("pixels", "<u8"), ("name", "<u2"), ("boxes", "u1", 4)])
MAX_CHANGED_BITS = 8  # of the 64 in `pixels`, between two copies
BOX_STEPS = 128  # along an image's side


class SeenImages(NamedTuple):
    """Short hashes of a model's images, in base64, and their size. They show neither a name nor a picture."""

    learnt: str = ""  # by the run, and by those whose weights it started from. Empty if that is not known
    scored: str = ""  # its validation split
    is_held_out: bool = False  # detkit took that split out of the training data
    # Of the last run's training images, in pixels; 0 if that is not known.
    median_height: int = 0
    median_width: int = 0
    longest_side: int = 0

    def after(self, train: Annotations, val: Annotations | None) -> SeenImages:
        """What these weights will have seen once they are trained on `train` and scored on `val`."""
        learnt = np.concatenate([_decoded(self.learnt), _marks(train)])
        _, firsts = np.unique(learnt["digest"], return_index=True)
        scored = b"" if val is None else _marks(val).tobytes()
        is_held_out = val is not None and val.is_held_out
        hashes = b64encode(learnt[firsts].tobytes()).decode(), b64encode(scored).decode()

        sizes = np.array([image.size for image in train.images])
        height, width = np.median(sizes, 0).astype(int).tolist()
        return SeenImages(*hashes, is_held_out, height, width, int(sizes.max()))

    @property
    def scored_images(self) -> int:
        return len(_decoded(self.scored))

    def also_learnt(self, other: SeenImages) -> SeenImages:
        """With all that `other` weights, such as a teacher's, have learnt from."""
        return self._replace(learnt=b64encode(b64decode(self.learnt) + b64decode(other.learnt)).decode())

    def recognises(self, split: Annotations, with_boxes: bool) -> bool:
        """Whether this is the model's training or validation split, though images may have been added or removed.

        If `with_boxes` is set, a file counts only if its boxes are the same too.
        """
        marks = _marks(split)
        for known in (_decoded(self.learnt), _decoded(self.scored)):
            _, own, theirs = np.intersect1d(marks["digest"], known["digest"], return_indices=True)
            same = _are_near(marks["boxes"][own], known["boxes"][theirs]).sum() if with_boxes else len(own)
            if 2 * same > min(len(marks), len(known)):
                return True
        return False

    def were_scored(self, split: Annotations) -> np.ndarray:
        """Which of a split's images are files of the validation split, bool [images]."""
        return np.isin(_marks(split)["digest"], _decoded(self.scored)["digest"])

    def were_learnt(self, split: Annotations) -> np.ndarray:
        """Which of a split's images were learnt from, as they are or before they were saved again, bool [images]."""
        if not self.learnt:
            return np.zeros(len(split.images), bool)

        learnt, marks = _decoded(self.learnt), _marks(split)
        found = np.isin(marks["digest"], learnt["digest"])
        pixels = learnt["pixels"].copy()
        for index in np.flatnonzero(~found & ~self.were_scored(split) & (marks["pixels"] != 0)):
            mark = marks[index]
            alike = learnt[np.bitwise_count(pixels ^ mark["pixels"]) <= MAX_CHANGED_BITS]
            same = alike[_are_near(alike["boxes"], mark["boxes"])]
            # The learnt pixels are not here to compare. So among images that look alike, the name must agree too.
            found[index] = len(same) == 1 and (len(alike) == 1 or same["name"][0] == mark["name"])
        return found


NOTHING_SEEN = SeenImages()


def _marks(split: Annotations) -> np.ndarray:
    """The MARK of each of a checked split's images."""
    images = split.images
    marks = np.zeros(len(images), MARK)
    marks["digest"] = [int(image.digest[:16] or "0", 16) for image in images]
    marks["name"] = [zlib.crc32(ascii(PurePosixPath(image.file_name).stem).encode()) % 2**16 for image in images]
    # A symmetric image has coefficients of exactly 0, which any noise would tip over a threshold of 0.
    marks["pixels"] = np.packbits(spectra_of(images).reshape(-1, 64) > 0.01, axis=1).view("<u8")[:, 0]

    sums = np.zeros((len(images), 4))
    np.add.at(sums, split.objects.image, (split.objects.corners / np.tile(split.limits(), 2)).clip(0, 1))
    marks["boxes"] = (sums * BOX_STEPS).round() % 256
    return marks


def _are_near(sums: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Which sums of boxes, uint8 [N, 4], are within one step of the `others`, modulo 256."""
    return (sums - others + 1 <= 2).all(1)


def _decoded(text: str) -> np.ndarray:
    return np.frombuffer(b64decode(text), MARK)
