"""Transparency is shown as a viewer shows it."""

import cv2
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import detkit
from detkit.config.model import InputConfig
from detkit.data.images.decoding import read_image, render
from detkit.data.interop.tensor_lists import as_picture
from detkit.inference.pixels import as_pixels

CONFIG = InputConfig()
IS_INK = np.zeros((40, 50), bool)
IS_INK[10:20, 15:35] = True


def drawing(ink):
    """RGBA, with the ink's own colour under the clear pixels too."""
    return np.dstack([np.full((40, 50, 3), ink), IS_INK * 255]).astype(np.uint8)


def palette(rgba):
    image = Image.fromarray(IS_INK.astype(np.uint8)).convert("P")
    image.putpalette([*rgba[0, 0, :3], *rgba[0, 0, :3]])
    return image


def keyed(rgba, dtype=np.uint8):
    """Gray in which 9 is the clear value."""
    return Image.fromarray(np.where(IS_INK, rgba[..., 0].astype(dtype) * (np.iinfo(dtype).max // 255), 9).astype(dtype))


ALPHA = {"photometric": "rgb", "extrasamples": ["unassalpha"]}
WRITERS = {
    "rgba.png": lambda path, rgba: Image.fromarray(rgba).save(path),
    "la.png": lambda path, rgba: Image.fromarray(rgba).convert("LA").save(path),
    "palette.png": lambda path, rgba: palette(rgba).save(path, transparency=0),
    "gray_key.png": lambda path, rgba: keyed(rgba).save(path, transparency=9),
    "rgb_key.png": lambda path, rgba: keyed(rgba).convert("RGB").save(path, transparency=(9, 9, 9)),
    "deep_key.png": lambda path, rgba: keyed(rgba, np.uint16).save(path, transparency=9),
    "deep.png": lambda path, rgba: cv2.imwrite(str(path), rgba * np.uint16(257)),
    "a.webp": lambda path, rgba: Image.fromarray(rgba).save(path, lossless=True),
    "a.gif": lambda path, rgba: palette(rgba).save(path, transparency=0, optimize=False),
    "a.tif": lambda path, rgba: tifffile.imwrite(path, rgba, **ALPHA),
    "deep.tif": lambda path, rgba: tifffile.imwrite(path, rgba * np.uint16(257), **ALPHA),
    "float.tif": lambda path, rgba: tifffile.imwrite(path, rgba / np.float32(255), **ALPHA),
}


@pytest.mark.parametrize("ink", [0, 255])
@pytest.mark.parametrize("name", WRITERS)
def test_a_drawing_stands_out_from_its_background(name, ink, tmp_path):
    WRITERS[name](tmp_path / name, drawing(ink))
    expected = np.dstack([np.where(IS_INK, ink, 255 - ink)] * 3)
    assert np.array_equal(read_image(tmp_path / name, CONFIG), expected)
    assert np.array_equal(as_pixels(tmp_path / name, CONFIG), expected)


@pytest.mark.parametrize("form", [Image.fromarray, np.array, lambda rgba: torch.tensor(rgba).permute(2, 0, 1) / 255])
def test_images_in_memory_are_blended_for_predict_and_in_a_dataset(form):
    expected = np.dstack([~IS_INK * 255] * 3)
    assert np.array_equal(as_pixels(form(drawing(0)), CONFIG), expected)
    assert np.array_equal(render(as_picture(form(drawing(0)), CONFIG, "item"), CONFIG), expected)


def test_black_and_white_drawings_together_both_show():
    rgba = drawing(0)
    rgba[28:34, 5:15] = 255
    pixels = as_pixels(rgba, CONFIG)
    assert (pixels[15, 20, 0], pixels[0, 0, 0], pixels[30, 10, 0]) == (0, 128, 255)


def test_soft_edges_are_blended_as_pillow_blends_them():
    rgba = np.random.default_rng(0).integers(0, 180, (40, 50, 4), np.uint8)
    rgba[..., 3] = cv2.blur(IS_INK * np.uint8(255), (5, 5))
    expected = Image.alpha_composite(Image.new("RGBA", (50, 40), "white"), Image.fromarray(rgba))
    assert abs(as_pixels(rgba, CONFIG) - np.array(expected, int)[..., :3]).max() <= 1


def test_alpha_that_is_data_hides_nothing_and_the_user_can_say_otherwise(tmp_path, caplog):
    rgba = np.random.default_rng(0).integers(0, 256, (40, 50, 4), np.uint8)
    Image.fromarray(rgba).save(path := tmp_path / "a.png")
    assert np.array_equal(as_pixels(path, CONFIG), rgba[..., :3]) and "use_bands=[1,2,3]" in caplog.text
    assert not np.array_equal(as_pixels(path, InputConfig(extra_bands="transparency")), rgba[..., :3])
    with pytest.raises(detkit.DetkitError, match="use_bands"):
        as_pixels(rgba, CONFIG)


def test_alpha_is_dropped_if_it_is_ignored_or_was_never_filled_in():
    assert not as_pixels(drawing(0), InputConfig(extra_bands="ignore")).any()
    rgba = np.random.default_rng(0).integers(0, 256, (40, 50, 4), np.uint8)
    rgba[..., 3] = 0
    assert np.array_equal(as_pixels(rgba, CONFIG), rgba[..., :3])
