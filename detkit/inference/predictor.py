"""A trained model as a function of an image."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from detkit.data.collate import collate
from detkit.data.images import pixels_of, read_image
from detkit.data.transforms import resize
from detkit.errors import DataError
from detkit.inference.predictions import Prediction, predict
from detkit.models.detector import Detector
from detkit.structures.instances import Instances, Sample

Picture = str | Path | Image.Image | np.ndarray


@dataclass(frozen=True)
class Predictor:
    model: Detector

    @property
    def classes(self) -> list[str]:
        return [category.name for category in self.model.classes]

    def __call__(self, image: Picture, threshold: float | None = None) -> Prediction:
        """Detect in a file, a Pillow image or an RGB array, uint8 [H, W, 3]."""
        sample = Sample("the image", self._pixels(image), Instances.of())
        batch = collate([resize(sample, self.model.config.input)], classes=0).to(self.model.device)
        return predict(self.model, batch, [sample.size], threshold)[0]

    def _pixels(self, image: Picture) -> np.ndarray:
        if isinstance(image, str | Path):
            return read_image(Path(image), self.model.config.input)
        if isinstance(image, Image.Image):
            return pixels_of(image, self.model.config.input)
        if not isinstance(image, np.ndarray):
            found = f"a {type(image).__name__}"
        elif image.dtype != np.uint8 or image.shape[2:] != (3,) or image.size == 0:
            found = f"{image.dtype} {list(image.shape)}"
        else:
            return image
        raise DataError(f"the image is {found}", fix="give a file, a Pillow image or an RGB array, uint8 [H, W, 3]")
