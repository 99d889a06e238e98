"""Mosaic and copy-paste: the augmentations that make one sample from several images."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from detkit.data.transforms.framing import ON_AN_OBJECT, Framing
from detkit.data.transforms.geometry import keep_visible
from detkit.structures.fields import Affine
from detkit.structures.instances import Instances, Sample
from detkit.structures.masks import Bitmap, Size

NAME_SEPARATOR = " + "  # between the names of a mixed sample's images
MEETING_POINT = (0.3, 0.7)  # the range in which a mosaic's four images meet, as fractions of each side
QUADRANTS = ((True, True), (True, False), (False, True), (False, False))  # is above, is left
# An object that was not chosen for pasting comes along if this share of it is on the chosen ones, like
# a tie on a person. Otherwise it would be there without a label.
COMES_ALONG = 0.5


def mosaic(samples: Sequence[Sample], frame: Framing, blank: np.ndarray, random: Generator) -> Sample:
    """Join windows of four samples, given at their original sizes, so that they meet at a random point.

    The result has the first one's usual size and the objects their usual scale, so it costs the model nothing.
    An image that is too small for its quadrant leaves the outer part in the colour `blank` [C].
    """
    height, width = np.maximum(frame.usual_size(samples[0]), 2).tolist()
    middle_y, middle_x = (random.uniform(*MEETING_POINT, size=2) * (height, width)).round().astype(int).tolist()
    image = np.tile(blank, (height, width, 1))

    parts = []
    for sample, (is_above, is_left) in zip(samples, random.permutation(QUADRANTS), strict=True):
        room = (middle_y if is_above else height - middle_y, middle_x if is_left else width - middle_x)
        part = frame.part(sample, room, ON_AN_OBJECT, random)

        part_height, part_width = part.size
        y0 = middle_y - part_height if is_above else middle_y
        x0 = middle_x - part_width if is_left else middle_x
        image[y0 : y0 + part_height, x0 : x0 + part_width] = part.image
        parts.append(part.instances.moved(Affine.shift(x0, y0)))
    return _mixed(samples, image, parts)


def copy_paste(sample: Sample, donor: Sample, min_visible: float, random: Generator) -> Sample:
    """Paste some of `donor`'s objects on `sample`. Both are resized, and the donor is no larger.

    It follows Ghiasi et al., "Simple Copy-Paste is a Strong Data Augmentation Method for Instance
    Segmentation": a random subset of the objects, anywhere, without blending.
    An object of which less than `min_visible` stays uncovered becomes a region to ignore.
    """
    has_pixels = np.array([mask is not None and mask.area() > 0 for mask in donor.instances.masks], bool)
    candidates = np.flatnonzero(~donor.instances.crowd & has_pixels)
    if not len(candidates):
        return sample

    count = random.integers(1, len(candidates) + 1)
    is_chosen = np.zeros(len(donor.instances), bool)
    is_chosen[random.choice(candidates, count, replace=False)] = True
    chosen_pixels = _union(donor.instances[is_chosen], donor.size)
    for row, shape in enumerate(_shapes(donor.instances, donor.size)):
        is_chosen[row] |= np.count_nonzero(shape.pixels & shape.under(chosen_pixels)) > COMES_ALONG * shape.area()

    y0, x0 = random.integers(np.subtract(sample.size, donor.size) + 1).tolist()
    pasted = donor.instances[is_chosen].moved(Affine.shift(x0, y0))
    cover = _union(pasted, sample.size)

    image = sample.image.copy()
    height, width = donor.size
    place = np.s_[y0 : y0 + height, x0 : x0 + width]
    np.copyto(image[place], donor.image, where=cover[place][..., None])
    return _mixed([sample, donor], image, [occlude(sample.instances, cover, min_visible), pasted])


def occlude(instances: Instances, cover: np.ndarray, min_visible: float) -> Instances:
    """Take the pixels `cover`, bool [H, W], out of the objects, as a crop takes what lies outside its window."""
    covered = instances.covered(cover)
    visible = np.ones(len(instances))
    remnants = {}
    for row, shape in enumerate(_shapes(instances, cover.shape)):
        remnant = covered.masks[row] if shape is instances.masks[row] else shape.without(cover)
        if remnant is not shape:
            remnants[row] = remnant
            area = shape.area()
            visible[row] = 1 - (area - remnant.area()) / area
    return keep_visible(covered, remnants, visible < 1, visible, min_visible)


def _shapes(instances: Instances, size: tuple[int, ...]) -> list[Bitmap]:
    """Each object's mask, or else the pixels of its box in an image of `size`."""
    height, width = size
    boxes = instances.boxes.clip(0, (width, height, width, height)).tolist()
    shapes = []
    for mask, (left, top, right, bottom) in zip(instances.masks, boxes, strict=True):
        if mask is not None and mask.area():
            shapes.append(mask)
        else:
            x0, y0 = math.floor(left), math.floor(top)
            shapes.append(Bitmap(x0, y0, np.ones((math.ceil(bottom) - y0, math.ceil(right) - x0), bool)))
    return shapes


def _union(instances: Instances, size: Size) -> np.ndarray:
    """The pixels of all the objects' masks, bool [H, W]."""
    union = np.zeros(size, bool)
    for mask in instances.masks:
        if mask is not None:
            mask.under(union)[mask.pixels] = True
    return union


def _mixed(sources: Sequence[Sample], image: np.ndarray, objects: Sequence[Instances]) -> Sample:
    """The sample of an `image` that was made from several, with the `objects` that each has in it.

    A class counts as labelled in the result only if it is labelled in all of the `sources`.
    """
    name = NAME_SEPARATOR.join(source.name for source in sources)
    flags = [source.unlabelled for source in sources if source.unlabelled is not None]
    unlabelled = np.logical_or.reduce(flags) if flags else None
    return Sample(name, image, Instances.concatenate(objects), unlabelled)
