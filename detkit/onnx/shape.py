"""The shape of a fixed file's input, and how images are fitted into it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from detkit.config.model import InputConfig
from detkit.data.images.scaling import input_scale, resized_size, scale_exactly, scaled_size
from detkit.data.loading.collate import PAD_TO, collate, padded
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


class FixedShape(NamedTuple):
    """The first three dimensions of the input `images`."""

    batch: int
    height: int
    width: int

    @classmethod
    def checked(cls, input_size: Sequence[int], batch: int) -> Self:
        """The shape that a user asks for, or a DetkitError."""
        if not isinstance(input_size, Sequence) or len(input_size) != 2 or min(input_size) < PAD_TO:
            what = f"the input size is {input_size}, not a height and a width of at least {PAD_TO}"
            raise DetkitError(what, "--input-size", "give both in pixels, like 480 640")
        if batch < 1:
            raise DetkitError(f"a batch of {batch} holds no image", "--batch", "give 1 or more")

        height, width = map(int, input_size)
        if int(batch) * height * width > MOST_PIXELS:
            what = f"{batch} x {height} x {width} pixels are more than a fixed file's limit of {MOST_PIXELS:,}"
            raise DetkitError(what, "--input-size", "lower it or --batch; for large images, use tiles")
        return cls(int(batch), height, width)

    def require_room_for_tiles(self, config: InputConfig) -> None:
        """A tile that had to shrink would show the model its objects at the wrong scale."""
        room = min(self.height, self.width) // PAD_TO * PAD_TO
        if config.tiles and config.tiles.size > room:
            what = f"a tile of {config.tiles.size} pixels does not fit into an input of {self.height} x {self.width}"
            fix = f"export with --input-size {config.tiles.size} {config.tiles.size}, or make the tiles smaller"
            raise ConfigError(what, "model.input.tiles.size", fix)

    def require_trained_scale(self, config: InputConfig, examples: Mapping[str, Size]) -> None:
        """Refuse a shape at which the model would see images much larger or smaller than in training.

        `examples` are the sizes of the user's images, by name. Without any, images may have any
        shape that the model's input size allows for. Padding instead of scaling would not do, since
        much of it changes what GroupNorm and attention compute.
        """
        short, long = sorted((self.height, self.width))
        if config.tiles:
            size = config.tiles.size
            if long > MOST_SCALING * size:
                what = f"a tile of {size} pixels would leave much of the input empty, which changes what is found"
                raise ConfigError(what, "--input-size", f"export with --input-size {size} {size}")
            return

        # A square input is usually meant for photos that lie either way.
        filling = (3, 4) if short == long else (self.height, self.width)
        if self._magnification(filling, config) > MOST_SCALING:
            examples = {"images": filling}
        elif not examples and short < LEAST_SCALING * config.short_side:
            wide = (config.short_side, config.max_side)
            examples = {"images": wide if self.height <= self.width else wide[::-1]}

        for name, example in examples.items():
            if fault := self.scale_fault(name, example, config):
                height, width = (max(side, config.short_side) for side in resized_size(example, config))
                short_side = round(min(example) * self._scale_to_fit(example))
                fix = (
                    f"export with --input-size {height} {width}, or give an --image of the shape that yours have. To "
                    f"choose this scale, add model.input.short_side={short_side} model.input.max_side={long}, "
                    "and see what it costs with `detkit eval`"
                )
                raise ConfigError(fault, "--input-size", fix)

    def scale_fault(self, name: str, size: Size, config: InputConfig) -> str | None:
        """Describe what goes wrong for an image of `size`, if it would be far from the trained scale."""
        factor = self._magnification(size, config)
        if config.tiles or LEAST_SCALING <= factor <= MOST_SCALING:
            return None
        return (
            f"an input of {self.height} x {self.width} shows {name} at {factor:.2g} times the size that the model "
            "was trained on, which can cost most of its AP"
        )

    def _magnification(self, size: Size, config: InputConfig) -> float:
        """How many times larger than in training the model sees an image of `size`."""
        return self._scale_to_fit(size) / input_scale(size, config)

    def batch_of(self, images: Sequence[np.ndarray], config: InputConfig) -> Batch:
        """Scale at most `batch` images to fit, each into the top left of its canvas. Spare canvases are black."""
        spare = unlabelled(np.zeros((1, 1, config.bands), np.uint8))
        samples = [self._fitted(image, config) for image in images] + [spare] * (self.batch - len(images))
        return collate(samples, classes=0, pad=lambda _: (self.height, self.width))

    def padded_batch_of(self, image: np.ndarray, config: InputConfig) -> Batch:
        """One image as the detector inside the file sees it, on a canvas that is padded as it needs."""
        return collate([self._fitted(image, config)], classes=0, pad=lambda _: padded((self.height, self.width)))

    def _scale_to_fit(self, size: Size) -> float:
        return min(self.height / size[0], self.width / size[1])

    def _fitted(self, image: np.ndarray, config: InputConfig) -> Sample:
        size = (image.shape[0], image.shape[1])
        scale = self._scale_to_fit(size)
        if config.tiles:  # the tile of a small image is not enlarged, since objects must keep their scale
            scale = min(scale, config.tiles.scale)
        height, width = scaled_size(size, scale, config)
        return unlabelled(scale_exactly(image, (height, width), Window(0, 0, width, height), config))
