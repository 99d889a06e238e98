"""Joins samples into one padded Batch, and chooses the size that its images are padded to."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from detkit.config.model import InputConfig
from detkit.config.schema import Config
from detkit.data.checks.targets import check_sample
from detkit.data.images.scaling import resized_size
from detkit.data.transforms.framing import crop_size
from detkit.structures.batch import Batch, Extras, PackedMasks, Targets
from detkit.structures.instances import Instances, Sample
from detkit.structures.masks import Size

PAD_TO = 32  # the backbone's coarsest stride


def padded(size: Size) -> Size:
    """The least padding: each side rounded up to a multiple of PAD_TO."""
    height, width = size
    return _round_up(height), _round_up(width)


def collate(samples: Sequence[Sample], classes: int, seed: int = 0, pad: Callable[[Size], Size] = padded) -> Batch:
    """Check B resized samples, and pad them into a Batch on the CPU.

    This is the only way to a Batch, so none escapes the check. `classes` is the number of classes,
    and `seed` decides which anchors and RoIs the model samples. `pad` takes the largest height and
    width, and gives the H and W of the batch's images, uint8 [B, H, W, C].
    """
    for sample in samples:
        check_sample(sample, classes)

    sizes = np.array([sample.size for sample in samples], dtype=np.int64)
    images = _pad_images(samples, pad(tuple(sizes.max(0))))
    return Batch(
        images=torch.from_numpy(images),
        sizes=torch.from_numpy(sizes),
        targets=_pad_targets(samples, classes),
        names=tuple(sample.name for sample in samples),
        seed=seed,
    )


def _pad_images(samples: Sequence[Sample], size: Size) -> np.ndarray:
    """Each image in the top left corner of a black canvas of `size`: uint8 [B, H, W, C]."""
    channels = samples[0].image.shape[2]
    images = np.empty((len(samples), *size, channels), dtype=np.uint8)
    for canvas, sample in zip(images, samples, strict=True):
        height, width = sample.size
        canvas[:height, :width] = sample.image
        canvas[:height, width:] = 0
        canvas[height:] = 0
    return images


def _pad_targets(samples: Sequence[Sample], classes: int) -> Targets:
    """The ground truth in G slots an image, where G is the most objects in one, and at least 1."""
    objects = Instances.concatenate([sample.instances for sample in samples])
    counts = np.array([len(sample.instances) for sample in samples])
    is_used = np.arange(max(1, counts.max())) < counts[:, None]  # [B, G]

    def in_slots(values: np.ndarray, dtype: type | None = None) -> Tensor:
        """A row for each of the batch's objects, [N, ...] -> [B, G, ...]. Unused slots are zero."""
        slots = np.zeros((*is_used.shape, *values.shape[1:]), dtype or values.dtype)
        slots[is_used] = values
        return torch.from_numpy(slots)

    pixels, windows = _pack_masks(objects.masks)
    return Targets(
        boxes=in_slots(objects.boxes, np.float32),
        labels=in_slots(objects.labels, np.int64),
        valid=in_slots(np.logical_not(objects.crowd)),
        crowd=in_slots(objects.crowd, bool),
        masks=PackedMasks(torch.from_numpy(pixels), in_slots(windows)),
        keypoints=in_slots(objects.keypoints, np.float32),
        unlabelled=_stack_unlabelled(samples, classes),
        extras=Extras({name: in_slots(values) for name, values in objects.extras.items()}),
    )


def _stack_unlabelled(samples: Sequence[Sample], classes: int) -> Tensor | None:
    """Each image's unlabelled classes, bool [B, K], or None if no sample names any."""
    if all(sample.unlabelled is None for sample in samples):
        return None
    none = np.zeros(classes, bool)
    rows = [none if sample.unlabelled is None else sample.unlabelled for sample in samples]
    return torch.from_numpy(np.stack(rows))


def _pack_masks(masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The pixels of N Bitmaps in one buffer, and a table [N, 5] of where each one is, as in `PackedMasks`."""
    windows = np.zeros((len(masks), 5), np.int64)
    bitmaps = [np.zeros(1, bool)]  # one spare pixel, so that there is always one to index
    start = 1
    for row, mask in enumerate(masks):
        if mask is not None:
            height, width = mask.pixels.shape
            windows[row] = (start, mask.x0, mask.y0, width, height)
            bitmaps.append(mask.pixels.ravel())
            start += height * width
    return np.concatenate(bitmaps).view(np.uint8), windows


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
    is_rotated = size[0] > crop[0] or size[1] > crop[1]
    if is_rotated:
        return padded((max(crop), max(crop)))
    return padded(crop)


def _round_up(side: int) -> int:
    return (side + PAD_TO - 1) // PAD_TO * PAD_TO
