"""The values that depend on the data. Each function goes from a Survey to values, and knows no config key."""

import math
from collections.abc import Sequence

import numpy as np

from detkit.config.features import PYRAMID_STRIDES
from detkit.recipe.choices import Budget
from detkit.recipe.survey import Survey

VANISHING_SIDE = 12  # an object that is scaled to fewer pixels is hardly ever found
THICKNESS_SHARE = 1 / 3  # of the small objects' wanted side, which the usual mask should have in thickness
WIDE_SPREAD = 2  # between the large and the small objects of a class
MAX_ELONGATION = 3  # of max_side over short_side
THIN_SHARE = 0.1  # with more thin objects than this, they get an anchor ratio of their own
MOST_PROPOSALS = 3800  # TensorRT sorts no more; detection itself goes further when an image needs it
CROP_ROOM = 1.3  # a crop is this much larger than an object, to hold it in many places and at most scales
SMALLEST_ANCHOR = 8  # twice the finest level's stride


def objects_vanish(data: Survey, short_side: float) -> bool:
    """Whether the median object is too small to find in images that are scaled to `short_side`."""
    return data.median_object_side(short_side) < VANISHING_SIDE


def needs_tiles(data: Survey, budget: Budget) -> bool:
    """Whether the objects would vanish even at the largest size that the device can afford, or are in a mosaic."""
    _, largest = budget.short_sides
    return data.has_blocks or (data.short_side > 1.5 * largest and objects_vanish(data, largest))


def tile_scale(data: Survey, budget: Budget) -> float:
    """The factor on tiled images at which the small objects have the wanted size. It never enlarges."""
    wanted = budget.small_object_side / data.small_object_side()
    return round(min(1, max(0.1, wanted)), 2)


def short_side(data: Survey, budget: Budget) -> int:
    """The short side, within the budget, at which the small objects have the wanted size, and thin ones too."""
    object_side: float = budget.small_object_side
    if data.size_spread() >= WIDE_SPREAD:
        # Some objects are then far smaller still, and the scale jitter shrinks them further.
        object_side *= 4 / 3
    wanted = object_side / data.small_object_side(short_side=1)
    wanted = max(wanted, THICKNESS_SHARE * budget.small_object_side / data.median_thickness(short_side=1))

    without_upscaling = min(wanted, data.short_side)
    least, most = budget.short_sides
    return round_to_stride(min(max(without_upscaling, least), most))


def max_side(data: Survey, short_side: int) -> int:
    """The long side that lets most images keep `short_side`."""
    return max(short_side, round_to_stride(short_side * min(data.elongation, MAX_ELONGATION)))


def scale_jitter(data: Survey) -> list[float]:
    """The range of scale factors. It is narrow if a class's objects are all of about one size."""
    return [0.85, 1.15] if data.size_spread() < WIDE_SPREAD else [0.6, 1.3]


def crop_that_holds(data: Survey, crop: tuple[int, int], short_side: int, max_side: int) -> tuple[int, int]:
    """`crop`, as height and width, with each side enlarged that the large objects nearly fill."""
    large = data.large_object_size(short_side, max_side)
    roomy = 32 * np.ceil(CROP_ROOM * large / 32)
    height, width = np.where(large > 0.9 * np.array(crop), roomy, crop).astype(int).tolist()
    return height, width


def new_anchor_sizes(small_side: float) -> list[list[int]]:
    """One size for each pyramid level, for small objects that measure `small_side` in the network's input."""
    if small_side >= 20:
        smallest = 32
    elif small_side >= 8:
        smallest = 16
    else:
        smallest = SMALLEST_ANCHOR
    return [[smallest * 2**level] for level in range(len(PYRAMID_STRIDES))]


def extended_anchor_sizes(small_side: float, trained: Sequence[Sequence[float]]) -> list[list[float]] | None:
    """The `trained` sizes with a smaller one on each level, or None if they reach the small objects."""
    smallest = min(trained[0])
    if small_side >= smallest * 3 / 8 or smallest <= SMALLEST_ANCHOR:
        return None
    factor = 1 / 2 if small_side >= smallest / 4 else 1 / 4
    factor = max(factor, SMALLEST_ANCHOR / smallest)
    return [[min(level) * factor, *level] for level in trained]


def anchor_ratios(data: Survey, ratios: Sequence[float]) -> list[float]:
    """`ratios` with a wide and a tall one added, each if many objects need it and none is like it."""
    wide_share, tall_share = data.thin_shares()
    extended = list(ratios)
    if wide_share > THIN_SHARE and min(ratios) > 1 / 3:
        extended.insert(0, 0.2)
    if tall_share > THIN_SHARE and max(ratios) < 3:
        extended.append(5)
    return extended


def max_detections(most_objects: int, least: int) -> int:
    """`least` if that covers the fullest image. Else a fifth more than that image has, rounded up to fifties."""
    if most_objects <= least:
        return least
    return 50 * math.ceil(1.2 * most_objects / 50)


def proposals(most_objects: int, per_level: int, per_image: int) -> tuple[int, int]:
    """The caps on proposals, each raised if the fullest image needs more.

    Before NMS an object has 10 to 26 confident anchors, all on one level. So it is mostly the
    cap on a level that loses objects, and that one costs little to raise.
    """
    if 16 * most_objects > per_level * (1 if most_objects > 100 else 2):  # COCO's fullest image keeps the usual 1000
        per_level = max(per_level, min(16 * most_objects, MOST_PROPOSALS))
    return per_level, max(per_image, min(8 * most_objects, MOST_PROPOSALS))


def roi_samples(data: Survey) -> int:
    """The number of RoIs to sample from an image. Few objects need few, which makes a step faster."""
    if data.objects_per_image < 25:
        return 64
    if data.objects_per_image < 75:
        return 128
    return 256


def repeat_threshold(data: Survey) -> float:
    """The share of the images under which a class is rare. With 1200 classes it is near LVIS's 0.001."""
    return round(3 / max(len(np.unique(data.labels)), 10), 4)


def tiles_per_epoch(data: Survey, size: int, scale: float) -> float:
    """The number of tiles that would cover all images."""
    tiles_per_side = (data.image_sizes * scale / size).clip(min=1)  # [images, 2]
    return float(tiles_per_side.prod(1).sum())


def round_to_stride(side: float) -> int:
    """Round to a positive multiple of 32, the backbone's largest stride."""
    return 32 * max(1, round(side / 32))
