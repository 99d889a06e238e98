"""What the choice of a recipe needs to know of a training split."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from detkit.data.annotations import Annotations
from detkit.data.mirrors import mirrored_names, unpaired_keypoints


@dataclass(frozen=True)
class Survey:
    image_sizes: np.ndarray  # [images, 2]: the short and the long side
    object_sizes: np.ndarray  # [objects, 2]: width and height
    homes: np.ndarray  # [objects]: each one's image
    labels: np.ndarray  # [objects]
    masked_share: float
    most_objects: int  # in one image of any split
    mirrored: list[tuple[str, str]]  # the classes that differ by left and right
    keypoint_share: float = 0.0
    has_unpaired_keypoints: bool = False

    @classmethod
    def of(cls, train: Annotations, *others: Annotations) -> Survey:
        real, names = ~train.objects.crowd, [category.name for category in train.classes()]
        objects = train.objects[real]
        counts = (np.bincount(split.objects.image[~split.objects.crowd], minlength=1) for split in (train, *others))
        return cls(
            np.sort([image.size for image in train.images]),
            objects.boxes[:, 2:],
            objects.image,
            train.labels(names)[real],
            float(objects.has_mask.mean()),
            max(int(count.max()) for count in counts),
            mirrored_names(names),
            float(objects.keypoints[..., 2].any(1).mean()),
            bool(unpaired_keypoints(train.skeleton.names, ())),
        )

    @property
    def images(self) -> int:
        return len(self.image_sizes)

    @property
    def objects_per_image(self) -> float:
        return len(self.labels) / self.images

    @property
    def short_side(self) -> float:
        return float(np.median(self.image_sizes[:, 0]))

    @property
    def elongation(self) -> float:
        """The long side over the short one, for all but the most elongated images."""
        return float(np.percentile(self.image_sizes[:, 1] / self.image_sizes[:, 0], 75))

    def small_object(self, short_side: float | None = None) -> float:
        """The side that all but a twentieth of the objects reach, in images scaled to `short_side` or not at all."""
        return float(np.percentile(self._sides(short_side), 5))

    def usual_object(self, short_side: float | None = None) -> float:
        return float(np.median(self._sides(short_side)))

    def size_spread(self) -> float:
        """How many times larger a class's large objects are than its small ones, in the mean over the objects."""
        sides, counts = np.log(self._sides(1)), np.bincount(self.labels)
        means = np.bincount(self.labels, sides) / np.maximum(counts, 1)
        return float(np.exp(2.56 * (sides - means[self.labels]).std()))  # from the 10th to the 90th percentile

    def thin_shares(self) -> tuple[float, float]:
        """The shares of objects that are over three times as wide as tall, and as tall as wide."""
        width, height = self.object_sizes.T
        return float((width > 3 * height).mean()), float((height > 3 * width).mean())

    def _sides(self, short_side: float | None) -> np.ndarray:
        sides = np.sqrt(self.object_sizes.prod(1))
        return sides if short_side is None else sides * short_side / self.image_sizes[self.homes, 0]
