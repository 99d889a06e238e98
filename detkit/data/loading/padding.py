"""The size that a batch's images are padded to."""

from collections.abc import Callable
from functools import partial

import numpy as np

from detkit.config.input import InputConfig
from detkit.config.schema import Config
from detkit.data.images.input_size import resized_size
from detkit.data.transforms.crop import crop_size
from detkit.structures.masks import Size

PAD_TO = 32  # the backbone's coarsest stride


def training_padding(config: Config, on_gpu: bool) -> Callable[[Size], Size]:
    """The function from a training batch's largest height and width to its padded size.

    A GPU and torch.compile do better with few shapes: cuDNN plans, the allocator fragments and the
    compiler guards by shape. Otherwise the least padding is best.
    """
    if not on_gpu and not config.train.compile:
        return padded

    crop = crop_size(config.augment, config.model.input)
    if crop is not None:
        return partial(_padded_to_crop, crop=crop)
    return partial(padded_to_few_shapes, config=config.model.input)


def training_sizes(config: Config, image_sizes: np.ndarray) -> set[Size]:
    """The padded sizes that training on a GPU gives images of these heights and widths, [N, 2].

    It samples the range of the scale jitter, and cannot know what a custom transform does.
    """
    augment = config.augment
    input = config.model.input
    crop = crop_size(augment, input)
    sizes = set()
    for image_height, image_width in np.unique(image_sizes, axis=0).tolist():
        for jitter in np.linspace(*augment.scale_jitter, num=8).tolist():
            height, width = resized_size((image_height, image_width), input, jitter)
            if crop:
                height, width = min(height, crop[0]), min(width, crop[1])
            sizes.add((height, width))
            if augment.quarter_turn:
                sizes.add((width, height))
    return set(map(training_padding(config, on_gpu=True), sizes))


def padded(size: Size) -> Size:
    """The least padding: each side rounded up to a multiple of PAD_TO."""
    height, width = size
    return _round_up(height), _round_up(width)


def padded_to_few_shapes(size: Size, config: InputConfig) -> Size:
    """Round each side up to the next rung of a ladder, so that batches come in few shapes.

    The configured short and long sides are rungs, since most batches have them. At 800 to 1333 px,
    the ladder is ..., 544, 672, 800, 832, 960, 1088, 1216, 1344, ...
    """
    short_side = _round_up(config.short_side)
    long_side = _round_up(config.max_side)
    spacing = _round_up(config.short_side // 8)

    def next_rung(side: int) -> int:
        fixed_rung = short_side if side <= short_side else long_side
        rungs_below = (fixed_rung - side) // spacing
        return fixed_rung - rungs_below * spacing

    height, width = size
    return next_rung(height), next_rung(width)


def _padded_to_crop(size: Size, crop: Size) -> Size:
    """The crop's own size, or a square if a quarter turn has made an image stick out of that.

    An image that a user's transform has made larger still gets the least padding.
    """
    if max(size) > max(crop):
        return padded(size)
    is_turned = size[0] > crop[0] or size[1] > crop[1]
    if is_turned:
        return padded((max(crop), max(crop)))
    return padded(crop)


def _round_up(side: int) -> int:
    return (side + PAD_TO - 1) // PAD_TO * PAD_TO
