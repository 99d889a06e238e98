"""The statistics of a training split from which a recipe is chosen."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from detkit.data.annotations import Annotations
from detkit.data.mirrors import mirrored_names, unpaired_classes, unpaired_keypoints

# The 10th and the 90th percentile of a normal distribution are this many standard deviations apart.
DECILE_RANGE = 2.56


@dataclass(frozen=True)
class Survey:
    """The sizes and counts of a training split's images and objects. Crowd regions are left out.

    Sizes are in pixels. An object's side is the square root of its box's area.
    """

    image_sizes: np.ndarray  # [images, 2]: the short and the long side
    object_sizes: np.ndarray  # [objects, 2]: width and height
    object_images: np.ndarray  # [objects]: the index of each one's image
    labels: np.ndarray  # [objects]
    masked_share: float  # the fraction of the objects that have a mask
    most_objects: int  # in one image of any split
    mirrored: list[tuple[str, str]]  # the pairs of classes that differ by left and right
    keypoint_share: float = 0.0  # the fraction of the objects that have a labelled keypoint
    has_unpaired_keypoints: bool = False  # whether it is unknown which keypoints a flip should swap
    unpaired_classes: tuple[str, ...] = ()  # left or right classes that have no class for the other side

    @classmethod
    def of(cls, train: Annotations, *others: Annotations) -> Survey:
        """Survey the training split. The other splits count only towards `most_objects`."""
        class_names = [category.name for category in train.classes()]
        not_crowd = ~train.objects.crowd
        objects = train.objects[not_crowd]
        has_keypoints = objects.keypoints[..., 2].any(1)
        return cls(
            image_sizes=np.sort([image.size for image in train.images]),
            object_sizes=objects.boxes[:, 2:],
            object_images=objects.image,
            labels=train.labels(class_names)[not_crowd],
            masked_share=float(objects.has_mask.mean()),
            most_objects=max(_most_objects(split) for split in (train, *others)),
            mirrored=mirrored_names(class_names),
            keypoint_share=float(has_keypoints.mean()),
            has_unpaired_keypoints=bool(unpaired_keypoints(train.skeleton.names, train.skeleton.mirrors)),
            unpaired_classes=tuple(unpaired_classes(class_names)),
        )

    @property
    def images(self) -> int:
        """The number of images."""
        return len(self.image_sizes)

    @property
    def objects_per_image(self) -> float:
        """The mean number of objects in an image."""
        return len(self.labels) / self.images

    @property
    def short_side(self) -> float:
        """The median of the images' short sides."""
        return float(np.median(self.image_sizes[:, 0]))

    @property
    def elongation(self) -> float:
        """The ratio of the long side to the short one that three in four images stay within."""
        short_sides, long_sides = self.image_sizes.T
        return float(np.percentile(long_sides / short_sides, 75))

    def small_object_side(self, short_side: float | None = None) -> float:
        """The side that 95% of the objects reach, with images scaled to `short_side` if given."""
        return float(np.percentile(self._object_sides(short_side), 5))

    def median_object_side(self, short_side: float | None = None) -> float:
        """The median of the objects' sides, with images scaled to `short_side` if given."""
        return float(np.median(self._object_sides(short_side)))

    def size_spread(self) -> float:
        """How many times larger a class's large objects are than its small ones.

        It compares the 90th percentile with the 10th, pooled over the objects of all classes.
        """
        log_sides = np.log(self._object_sides(short_side=1))
        class_counts = np.bincount(self.labels)
        class_means = np.bincount(self.labels, log_sides) / np.maximum(class_counts, 1)
        deviations = log_sides - class_means[self.labels]
        return float(np.exp(DECILE_RANGE * deviations.std()))

    def thin_shares(self) -> tuple[float, float]:
        """The shares of objects that are over three times as wide as tall, and as tall as wide."""
        widths, heights = self.object_sizes.T
        is_wide = widths > 3 * heights
        is_tall = heights > 3 * widths
        return float(is_wide.mean()), float(is_tall.mean())

    def _object_sides(self, short_side: float | None) -> np.ndarray:
        sides = np.sqrt(self.object_sizes.prod(1))
        if short_side is None:
            return sides
        original_short_sides = self.image_sizes[self.object_images, 0]
        return sides * short_side / original_short_sides


def _most_objects(split: Annotations) -> int:
    """Count the objects in a split's fullest image."""
    image_indices = split.objects.image[~split.objects.crowd]
    return int(np.bincount(image_indices, minlength=1).max())
