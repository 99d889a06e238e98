"""One image and its objects, on the CPU."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, fields

import numpy as np

from detkit.errors import DataError


@dataclass(frozen=True, eq=False)
class Instances:
    """The N objects of one image. One index filters every field, so they cannot fall out of step."""

    boxes: np.ndarray  # float32 [N, 4]
    labels: np.ndarray  # int64 [N], 0..K-1
    crowd: np.ndarray  # bool [N]: a region to ignore, not an object to learn
    masks: np.ndarray  # object [N]: None, or a Mask in the dataset and a Bitmap after resizing
    ids: np.ndarray  # object [N]: the annotations' own ids, for messages
    keypoints: np.ndarray  # float32 [N, P, 3]; P is 0 without keypoints

    def __post_init__(self) -> None:
        lengths = {field.name: len(getattr(self, field.name)) for field in fields(self)}
        if len(set(lengths.values())) > 1:
            raise DataError(
                f"an image's fields have different lengths: {lengths}",
                fix="keep or drop an object in every field at once, by indexing the Instances",
            )

    @classmethod
    def of(
        cls,
        boxes: Iterable[object] = (),
        labels: Iterable[int] = (),
        crowd: Iterable[bool] = (),
        masks: Iterable[object] = (),
        ids: Iterable[object] = (),
        keypoints: np.ndarray | None = None,
    ) -> Instances:
        corners = np.array(list(boxes), dtype=np.float32).reshape(-1, 4)
        return cls(
            corners,
            np.fromiter(labels, dtype=np.int64),
            np.fromiter(crowd, dtype=bool),
            np.fromiter(masks, dtype=object),
            np.fromiter(ids, dtype=object),
            np.zeros((len(corners), 0, 3), np.float32) if keypoints is None else keypoints.astype(np.float32),
        )

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: np.ndarray | slice) -> Instances:
        return Instances(*(getattr(self, field.name)[index] for field in fields(self)))


@dataclass(frozen=True, eq=False)
class Sample:
    name: str
    image: np.ndarray  # uint8 [H, W, C], RGB unless it has other bands
    instances: Instances

    @property
    def size(self) -> tuple[int, int]:
        return self.image.shape[0], self.image.shape[1]
