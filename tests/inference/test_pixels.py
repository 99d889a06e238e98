import cv2
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import detkit
from detkit.config.model import InputConfig
from detkit.data.images.decoding import read_size
from detkit.inference.pixels import as_pixels

GRAY = np.random.default_rng(0).integers(0, 256, (20, 30), np.uint8)
RGB = np.dstack([GRAY] * 3)
FORMS = ["gray file", "colour file", "pillow", "array", "tensor"]


@pytest.fixture(params=FORMS)
def given(request, tmp_path):
    """Gray values [H, W] in each form that a Predictor takes."""

    def given(values):
        colour = np.dstack([values] * 3)
        if request.param == "gray file":
            tifffile.imwrite(tmp_path / "a.tif", values)
            return tmp_path / "a.tif"
        if request.param == "colour file":
            tifffile.imwrite(tmp_path / "a.tif", colour, photometric="rgb")
            return tmp_path / "a.tif"
        if request.param == "pillow":
            return Image.fromarray(values)
        return colour if request.param == "array" else torch.from_numpy(colour).permute(2, 0, 1)

    return given


def scaled(white, dtype):
    values = GRAY / 255 * white
    return (values if dtype == np.float32 else values.round()).astype(dtype)


@pytest.mark.parametrize(
    ("white", "dtype"), [(255, np.float32), (4095, np.float32), (255, np.uint16), (1023, np.uint16), (4095, np.uint16)]
)
def test_another_range_is_refused_with_the_white_level_that_reads_it(given, white, dtype):
    image = given(scaled(white, dtype))
    with pytest.raises(detkit.DetkitError, match=rf"(?s)would come out .*white_level={white} "):
        as_pixels(image, InputConfig())
    assert np.array_equal(as_pixels(image, InputConfig(white_level=white)), RGB)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (GRAY // 64, GRAY // 64),
        (scaled(1, np.float32), GRAY),
        (np.float32(GRAY // 64) / 255, GRAY // 64),
        (np.where(GRAY > 128, np.float32(1.1), np.float32(-0.1)), np.where(GRAY > 128, 255, 0)),
        (scaled(65535, np.uint16), GRAY),
        (np.zeros_like(GRAY, np.uint16), 0 * GRAY),
    ],
    ids=["dark bytes", "floats", "dark floats", "overshoot", "16 bits", "blank"],
)
def test_honest_pixels_pass_without_a_word(given, values, expected, caplog):
    assert np.array_equal(as_pixels(given(values), InputConfig()), np.dstack([expected] * 3))
    assert not caplog.text


def test_normalised_pixels_are_refused(given):
    with pytest.raises(detkit.DetkitError, match="not normalised"):
        as_pixels(given(scaled(2, np.float32) - 1), InputConfig())


@pytest.mark.parametrize(("highest", "white_level"), [(16383, None), (255, 4095)])
def test_an_image_that_may_just_be_dark_is_a_warning(given, highest, white_level, caplog):
    as_pixels(given(scaled(highest, np.uint16)), InputConfig(white_level=white_level))
    assert f"white_level={highest} " in caplog.text


@pytest.mark.parametrize(("highest", "black", "white"), [(65535, 0, 4095), (4095, 29000, 31000)])
def test_an_image_beyond_the_levels_of_the_weights_is_refused(given, highest, black, white):
    image = given(scaled(highest, np.uint16))
    with pytest.raises(detkit.DetkitError, match=f"white_level={highest} model.input.black_level=0"):
        as_pixels(image, InputConfig(black_level=black, white_level=white))
    assert np.array_equal(as_pixels(image, InputConfig(white_level="per_image")), RGB)


def test_a_window_may_clip_the_rest(caplog):
    scan = np.int16(GRAY) * 16 - 1000
    scan[:12] = 40
    assert as_pixels(scan, InputConfig(black_level=-160, white_level=240))[0, 0, 0] == 128 and not caplog.text


def test_floats_to_1_for_a_model_of_12_bits():
    floats, config = np.float32(RGB) / 255, InputConfig(white_level=4095)
    assert np.array_equal(as_pixels(torch.from_numpy(floats).permute(2, 0, 1), config), RGB)
    with pytest.raises(detkit.DetkitError, match="white_level=1 "):
        as_pixels(floats, config)


def test_12_bit_colours_that_pillow_has_cut_are_refused(tmp_path):
    cv2.imwrite(str(tmp_path / "deep.png"), RGB.astype(np.uint16) * 16)
    cv2.imwrite(str(tmp_path / "dark.png"), RGB // 16)
    with Image.open(tmp_path / "deep.png") as deep, Image.open(tmp_path / "dark.png") as dark:
        assert np.array_equal(as_pixels(dark, InputConfig()), RGB // 16)
        with pytest.raises(detkit.DetkitError, match="high bytes"):
            as_pixels(deep, InputConfig())


def test_a_tiff_of_float_colours_keeps_their_order(tmp_path):
    colours = np.random.default_rng(0).integers(0, 256, (20, 30, 4))
    tifffile.imwrite(tmp_path / "a.tif", colours / 255, photometric="rgb", extrasamples=["unassalpha"])
    assert np.array_equal(as_pixels(tmp_path / "a.tif", InputConfig()), colours[..., :3])
    assert read_size(tmp_path / "a.tif", InputConfig()) == (20, 30)
