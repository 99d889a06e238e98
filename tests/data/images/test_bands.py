"""Other channels than red, green and blue."""

import json

import cv2
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import detkit
from detkit.config.model import InputConfig
from detkit.data.images.decoding import read_image
from detkit.inference.pixels import as_pixels
from tests.engine.recipes import TINY
from tests.helpers import coco, findings, random_batch, tiny_model, write_dataset

GEO_TAGS = [(33550, "d", 3, (0.5, 0.5, 0.0))]


@pytest.mark.parametrize("bands", [2, 4, 13])
@pytest.mark.parametrize("layout", ["contig", "separate", "pages"])
def test_a_tiffs_bands_are_read_as_stored(bands, layout, tmp_path, caplog):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 30, bands), np.uint8)
    stored = (pixels if layout == "contig" else np.moveaxis(pixels, 2, 0)).astype(np.uint16) * 4
    tifffile.imwrite(
        path := tmp_path / "a.tif", stored, photometric="minisblack", planarconfig=None if layout == "pages" else layout
    )
    assert np.array_equal(read_image(path, InputConfig(channels=bands, white_level=1020)), pixels) and not caplog.text
    with pytest.raises(detkit.DetkitError, match=f"it has {bands} bands, and model.input.channels is 5"):
        read_image(path, InputConfig(channels=5))


@pytest.mark.parametrize(("extra", "is_warned_of"), [("unspecified", True), ("unassalpha", False)])
def test_bands_that_are_left_unread_are_warned_of(extra, is_warned_of, tmp_path):
    document = coco()
    document["images"][0]["file_name"] = "1.tif"
    (write_dataset(tmp_path, document) / "images/1.jpg").unlink()
    tifffile.imwrite(tmp_path / "images/1.tif", np.ones((48, 64, 4), np.uint8), photometric="rgb", extrasamples=[extra])
    assert list(findings(tmp_path)) == ["unread_bands"] * is_warned_of  # the other image has three


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize("planes", ["contig", "separate"])
@pytest.mark.parametrize("kind", ["minisblack", "unspecified", "unassalpha"])
def test_a_fourth_band_is_named_and_the_advice_works(kind, planes, dtype, tmp_path, caplog, capfd):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 30, 4), np.uint8)
    stored = (pixels if planes == "contig" else np.moveaxis(pixels, 2, 0)).astype(dtype)
    tags = {"photometric": kind} if kind == "minisblack" else {"photometric": "rgb", "extrasamples": [kind]}
    tifffile.imwrite(path := tmp_path / "a.tif", stored, planarconfig=planes, extratags=GEO_TAGS, **tags)

    if kind == "minisblack":
        with pytest.raises(detkit.DetkitError, match=r"use_bands=\[3,2,1\]$"):
            as_pixels(path, InputConfig(white_level=255))
    else:
        assert np.array_equal(as_pixels(path, InputConfig(white_level=255)), pixels[..., :3])
        assert "use_bands=[1,2,3]" in caplog.text

    caplog.clear()
    for bands, expected in [((3, 2, 1), [2, 1, 0]), ((4,), [3, 3, 3])]:
        config = InputConfig(white_level=255, use_bands=bands)
        assert np.array_equal(as_pixels(path, config), pixels[..., expected])
        assert np.array_equal(as_pixels(pixels, config), pixels[..., expected])
    assert not caplog.text and "TIFF" not in capfd.readouterr().err
    with pytest.raises(detkit.DetkitError, match=r"it has 4 bands, and model.input.use_bands names band 5"):
        as_pixels(path, InputConfig(use_bands=[5]))


def test_bands_are_chosen_from_an_lzw_tiff_that_pillow_reads(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 30, 4), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.tif", compression="tiff_lzw")
    assert np.array_equal(read_image(tmp_path / "a.tif", InputConfig(use_bands=[4, 1, 2])), pixels[..., [3, 0, 1]])


def test_a_band_that_pillow_skips_is_read_from_an_lzw_tiff(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 30, 4), np.uint8)
    Image.frombytes("RGBX", (30, 20), pixels.tobytes()).save(tmp_path / "a.tif", compression="tiff_lzw")
    assert np.array_equal(read_image(tmp_path / "a.tif", InputConfig(channels=4)), pixels)


@pytest.mark.parametrize("dtype", [np.int16, np.int32, np.float32])
def test_a_compressed_big_endian_tiff_keeps_its_values_and_its_no_data_tag_is_quiet(dtype, tmp_path, caplog):
    gray = np.random.default_rng(0).integers(0, 256, (20, 30))
    no_data = [(42113, "s", 0, "-3.4028234663852886e+38")]
    tifffile.imwrite(tmp_path / "a.tif", gray.astype(dtype), byteorder=">", compression="zlib", extratags=no_data)
    assert np.array_equal(read_image(tmp_path / "a.tif", InputConfig(white_level=255))[..., 0], gray)
    assert not caplog.text


def test_gray_and_alpha_in_compressed_planes_are_both_read(tmp_path):
    planes = np.random.default_rng(0).integers(0, 256, (2, 20, 30), np.uint8)
    tags = {"photometric": "minisblack", "planarconfig": "separate", "extrasamples": ["unassalpha"]}
    tifffile.imwrite(tmp_path / "a.tif", planes, compression="zlib", **tags)
    assert np.array_equal(read_image(tmp_path / "a.tif", InputConfig(channels=2)), np.moveaxis(planes, 0, 2))


@pytest.mark.parametrize("suffix", [".png", ".tif", ".ppm"])
def test_colours_of_12_bits_in_a_file_of_16_keep_their_depth(suffix, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    cv2.imwrite(str(path := tmp_path / f"a{suffix}"), pixels[..., ::-1] * np.uint16(16))
    assert np.array_equal(read_image(path, InputConfig(white_level=4080)), pixels)


def test_three_planes_without_colours_are_all_read(tmp_path):
    planes = np.random.default_rng(0).integers(0, 256, (3, 20, 30), np.uint8)
    tifffile.imwrite(tmp_path / "a.tif", planes, photometric="minisblack", planarconfig="separate")
    tifffile.imwrite(tmp_path / "b.tif", planes, imagej=True, metadata={"axes": "CYX"})
    for name in ("a.tif", "b.tif"):
        assert np.array_equal(read_image(tmp_path / name, InputConfig()), np.moveaxis(planes, 0, 2))


def test_a_rotated_geotiff_of_16_bits_is_read_upright_without_opencvs_warnings(tmp_path, capfd):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)
    tags = [*GEO_TAGS, (274, "H", 1, 6)]
    tifffile.imwrite(tmp_path / "a.tif", pixels * np.uint16(257), photometric="rgb", extratags=tags)
    assert np.array_equal(read_image(tmp_path / "a.tif", InputConfig()), np.rot90(pixels, -1))
    assert not capfd.readouterr().err

    tifffile.imwrite(tmp_path / "b.tif", pixels, photometric="minisblack", planarconfig="contig", extratags=tags)
    assert np.array_equal(read_image(tmp_path / "b.tif", InputConfig()), np.rot90(pixels, -1))


def test_a_fourth_band_is_not_taken_for_alpha(tmp_path):
    Image.new("RGBA", (9, 9), (200, 100, 50, 0)).save(tmp_path / "a.png")
    assert read_image(tmp_path / "a.png", InputConfig(channels=4))[0, 0].tolist() == [200, 100, 50, 0]


@pytest.mark.parametrize("channels", ["gray", 2, 5])
def test_an_adapted_stem_answers_a_gray_image_as_before(run, channels):
    same = ["model.input.mean=[100, 100, 100]", "model.input.std=[50, 50, 50]", f"model.weights={run.checkpoint}"]
    gray, maps = random_batch(), []
    for model in (tiny_model(*same), tiny_model(*same, f"model.input.channels={channels}")):
        images = gray.images[..., :1].expand(-1, -1, -1, model.config.input.bands)
        maps.append(model.backbone(model.normalise(images, gray.sizes)))
    assert model.backbone.stem.in_channels == (1 if channels == "gray" else channels)
    torch.testing.assert_close(*maps, atol=1e-3, rtol=1e-3)


def test_six_bands_train_and_predict(tmp_path):
    document, random = coco(), np.random.default_rng(0)
    for image in document["images"]:
        image["file_name"] = f"{image['id']}.tif"
        pixels = random.integers(0, 256, (48, 64, 6), np.uint8)
        tifffile.imwrite(tmp_path / image["file_name"], pixels, photometric="minisblack", planarconfig="contig")
    (labels := tmp_path / "train.json").write_text(json.dumps(document))
    repairs = str(findings(labels, overrides=["model.size=small"])["many_bands"]["examples"])
    assert "model.input.channels=6" in repairs and "frozen_stages=0" in repairs
    assert "unknown_bands" in findings(labels, overrides=["model.input.channels=rgb"])
    recipe = [*TINY, "train.max_steps=2", "data.val_fraction=0"]
    predictor = detkit.load(detkit.train("quickstart", labels, tmp_path / "run", recipe).checkpoint)
    assert np.array_equal(predictor(pixels, 0.0).boxes, predictor(tmp_path / "2.tif", 0.0).boxes)
    with pytest.raises(detkit.DetkitError, match=r"(?s)it has 3 bands.*\[H, W, 6\]"):
        predictor(pixels[..., :3])
