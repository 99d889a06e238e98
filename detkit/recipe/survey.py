"""The statistics of a training split from which a recipe is chosen."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from detkit.data.annotations import Annotations
from detkit.data.copies import PixelReader
from detkit.data.grouping import rows_by_value
from detkit.data.images.geo import block_window
from detkit.data.loading.sampler import repeat_factors
from detkit.recipe.orientation import may_be_rotated
from detkit.recipe.surroundings import classes_by_surroundings

# The 10th and the 90th percentile of a normal distribution are this many standard deviations apart.
DECILE_RANGE = 2.56
FEWEST_OF_A_CLASS = 3  # fewer objects do not show how large their class is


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
    keypoint_share: float = 0.0  # the fraction of the objects that have a labelled keypoint
    mask_areas: np.ndarray | None = None  # [objects]; NaN for one without a mask
    has_rotated_boxes: bool = False
    has_blocks: bool = False  # of a mosaic
    # Finds two classes that differ only by their surroundings. It reads images, so it runs only if it is asked.
    classes_by_surroundings: Callable[[], tuple[str, str] | None] = lambda: None
    may_be_rotated: Callable[[], bool] = lambda: False  # it draws masks, so it too runs only if it is asked

    @classmethod
    def of(cls, train: Annotations, *others: Annotations, read: PixelReader | None = None) -> Survey | None:
        """Survey the training split. The other splits count only towards `most_objects`.

        It is None if the images' sizes are not all known, as when only the labels are checked.
        """
        if any(image.size is None for image in train.images):
            return None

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
            most_objects=max(int(object_counts(split).max(initial=0)) for split in (train, *others)),
            keypoint_share=float(has_keypoints.mean()),
            mask_areas=np.where(objects.has_mask, objects.area, np.nan),
            has_rotated_boxes=train.has_rotated_boxes(),
            has_blocks=any(image.path and block_window(image.path) for image in train.images),
            classes_by_surroundings=lambda: classes_by_surroundings(train, read) if read else None,
            may_be_rotated=lambda: may_be_rotated(train),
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

    def median_thickness(self, short_side: float) -> float:
        """The median of a mask's area over its box's diagonal, with images scaled to `short_side`."""
        if self.mask_areas is None or not (self.mask_areas > 0).any():
            return math.inf
        scales = short_side / self.image_sizes[self.object_images, 0]
        thicknesses = scales * self.mask_areas / np.hypot(*self.object_sizes.T)
        return float(np.median(thicknesses[self.mask_areas > 0]))

    def large_object_size(self, short_side: int, max_side: int) -> np.ndarray:
        """The height and width [2] after resizing that nine in ten objects, and half of each class, stay within."""
        scales = ((short_side, max_side) / self.image_sizes).min(1)
        sizes = self.object_sizes[:, ::-1] * scales[self.object_images, None]
        classes = rows_by_value(self.labels, self.labels.max() + 1)
        medians = [np.median(sizes[rows], axis=0) for rows in classes if len(rows) >= FEWEST_OF_A_CLASS]
        return np.max([np.percentile(sizes, 90, axis=0), *medians], axis=0)

    def size_spread(self) -> float:
        """How many times larger a class's large objects are than its small ones.

        It compares the 90th percentile with the 10th, pooled over the objects of all classes.
        """
        log_sides = np.log(self._object_sides(short_side=1))
        class_counts = np.bincount(self.labels)
        class_means = np.bincount(self.labels, log_sides) / np.maximum(class_counts, 1)
        deviations = log_sides - class_means[self.labels]
        return float(np.exp(DECILE_RANGE * deviations.std()))

    def mean_repeats(self, threshold: float) -> float:
        """How many times longer an epoch is with repeat-factor sampling at this `threshold`."""
        return float(repeat_factors(self.object_images, self.labels, self.images, threshold).mean())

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


def object_counts(split: Annotations) -> np.ndarray:
    """The number of objects in each image, int64 [images], without crowd regions."""
    return np.bincount(split.objects.image[~split.objects.crowd], minlength=len(split.images))
