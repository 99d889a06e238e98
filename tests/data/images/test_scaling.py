import numpy as np
import pytest

from detkit.config.model import InputConfig
from detkit.data.images.scaling import scale_exactly, scale_quickly
from detkit.structures.masks import Window


@pytest.mark.parametrize("size", [(150, 200), (37, 51), (97, 300), (11, 9)])
@pytest.mark.parametrize("margin", [0, 2])
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_the_quick_filter_is_pillows_apart_from_rounding(size, margin, is_mirrored):
    image = np.random.default_rng(0).integers(0, 256, (97, 131, 3), np.uint8)[:, :: -1 if is_mirrored else 1]
    image.flags.writeable = False
    window = Window(margin, margin, size[1] - margin, size[0])
    quick, exact = (scale(image, size, window, InputConfig()).astype(int) for scale in (scale_quickly, scale_exactly))
    assert quick.shape == exact.shape and np.abs(quick - exact).max() <= 2 and (quick != exact).mean() < 0.03
