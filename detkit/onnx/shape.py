"""The shape of a fixed file's input, and how images are fitted into it."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from detkit.config.model import InputConfig
from detkit.data.images.scaling import input_scale, scale_exactly, scaled_size
from detkit.data.loading.collate import PAD_TO, collate
from detkit.errors import ConfigError, DetkitError
from detkit.inference.backend import unlabelled
from detkit.structures.batch import Batch
from detkit.structures.instances import Sample
from detkit.structures.masks import Size, Window

# With more, the features that RoiAlign reads would have 2 ** 31 values, where int32 indices end.
MOST_PIXELS = 64_000_000
# A model copes with images that are scaled by these factors. Shrinking costs it more than enlarging.
LEAST_SCALING = 0.8
MOST_SCALING = 1.35
MOST_ZOOM = 2.25  # more cannot make up for the detail that an image has lost to fit the input


def is_tolerable(magnification: float) -> bool:
    return LEAST_SCALING <= magnification <= MOST_SCALING


class FixedShape(NamedTuple):
    """The first three dimensions of the input `images`, and the factor by which the graph resizes them.

    That factor brings objects to the size that they had in training. Padding a small image instead
    would not do, since much padding changes what GroupNorm and attention compute.
    """

    batch: int
    height: int
    width: int
    zoom: float = 1

    @classmethod
    def checked(cls, input_size: Sequence[int], batch: int) -> Self:
        """The shape that a user asks for, or a DetkitError."""
        if not isinstance(input_size, Sequence) or len(input_size) != 2 or min(input_size) < PAD_TO:
            what = f"the input size is {input_size}, not a height and a width of at least {PAD_TO}"
            raise DetkitError(what, "--input-size", "give both in pixels, like 480 640")
        if batch < 1:
            raise DetkitError(f"a batch of {batch} holds no image", "--batch", "give 1 or more")
        return cls(int(batch), *map(int, input_size))

    @property
    def network_size(self) -> Size:
        """The height and width that the detector inside the graph sees, before padding."""
        return round(self.height * self.zoom), round(self.width * self.zoom)

    def at_trained_scale(self, config: InputConfig, examples: Sequence[Size]) -> Self:
        """This shape with the zoom that images of the sizes `examples` need, or a DetkitError.

        Without examples, images are taken to have the input's shape.
        """
        self.require_room_for_tiles(config)
        if config.tiles:
            examples = [(round(config.tiles.size / config.tiles.scale),) * 2]
        shape = self._replace(zoom=self._zoom_for(examples, config))
        if not all(is_tolerable(shape.magnification(size, config)) for size in examples):
            what = "the images differ so much in shape that one input cannot show all at the size of training"
            raise DetkitError(what, "--image", "export a file for each shape, or leave out --input-size")

        shrinks_images = not examples or min(map(self._scale_to_fit, examples)) < 1
        if shape.zoom > MOST_ZOOM and shrinks_images:
            height, width = shape.network_size
            what = f"an input of {self.height} x {self.width} loses the detail that the model was trained on"
            fix = f"export with --input-size {height} {width}; or if your images are this small, give one as --image"
            raise DetkitError(what, "--input-size", fix)

        height, width = max(shape.network_size, (self.height, self.width))
        if self.batch * height * width > MOST_PIXELS:
            what = f"{self.batch} x {height} x {width} pixels are more than a fixed file's limit of {MOST_PIXELS:,}"
            raise DetkitError(what, "--input-size", "lower it or --batch; for large images, use tiles")
        return shape

    def require_room_for_tiles(self, config: InputConfig) -> None:
        """A tile that had to shrink would show the model its objects at the wrong scale."""
        height, width = self.network_size
        if config.tiles and config.tiles.size > min(height, width) // PAD_TO * PAD_TO:
            size = config.tiles.size
            what = f"a tile of {size} pixels does not fit into the {height} x {width} that the file's model sees"
            fix = f"export with --input-size {size} {size} model.input.tiles.size={size}, or make the tiles smaller"
            raise ConfigError(what, "model.input.tiles.size", fix)

    def magnification(self, size: Size, config: InputConfig) -> float:
        """How many times larger than in training the model sees an image of `size` that is scaled to fit."""
        return self._scale_to_fit(size) * self.zoom / input_scale(size, config)

    def batch_of(self, images: Sequence[np.ndarray], config: InputConfig) -> Batch:
        """Scale at most `batch` images to fit, each into the top left of its canvas. Spare canvases are black."""
        spare = unlabelled(np.zeros((1, 1, config.bands), np.uint8))
        samples = [self._fitted(image, config) for image in images] + [spare] * (self.batch - len(images))
        return collate(samples, classes=0, pad=lambda _: (self.height, self.width))

    def _zoom_for(self, examples: Sequence[Size], config: InputConfig) -> float:
        if not examples and self.height == self.width:
            # The images may be square, or photos of 4:3. Suiting those enlarges the others, which costs less.
            between_the_two = self.magnification((7, 8), config)
            return 1 if is_tolerable(between_the_two) else 1 / self.magnification((3, 4), config)

        factors = [self.magnification(size, config) for size in examples or [(self.height, self.width)]]
        return 1 if all(map(is_tolerable, factors)) else 1 / math.sqrt(min(factors) * max(factors))

    def _scale_to_fit(self, size: Size) -> float:
        return min(self.height / size[0], self.width / size[1])

    def _fitted(self, image: np.ndarray, config: InputConfig) -> Sample:
        size = (image.shape[0], image.shape[1])
        scale = self._scale_to_fit(size)
        if config.tiles:  # the tile of a small image is not enlarged, since objects must keep their scale
            scale = min(scale, config.tiles.scale / self.zoom)
        height, width = scaled_size(size, scale, config)
        return unlabelled(scale_exactly(image, (height, width), Window(0, 0, width, height), config))
