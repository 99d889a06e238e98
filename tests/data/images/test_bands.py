"""Other channels than red, green and blue."""

import json

import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import detkit
from detkit.config.model import InputConfig
from detkit.data.images.decoding import read_image
from tests.engine.recipes import TINY
from tests.helpers import coco, findings, random_batch, tiny_model, write_dataset


@pytest.mark.parametrize("bands", [2, 4, 6])
@pytest.mark.parametrize("layout", ["contig", "separate", "pages"])
def test_a_tiffs_bands_are_read_as_stored(bands, layout, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (20, 30, bands), np.uint8)
    stored = (pixels if layout == "contig" else np.moveaxis(pixels, 2, 0)).astype(np.uint16) * 4
    tifffile.imwrite(
        path := tmp_path / "a.tif", stored, photometric="minisblack", planarconfig=None if layout == "pages" else layout
    )
    assert np.array_equal(read_image(path, InputConfig(channels=bands, white_level=1020)), pixels)
    with pytest.raises(detkit.DetkitError, match=f"it has {bands} bands, and model.input.channels is 5"):
        read_image(path, InputConfig(channels=5))


@pytest.mark.parametrize(("extra", "is_warned_of"), [("unspecified", True), ("unassalpha", False)])
def test_bands_that_are_left_unread_are_warned_of(extra, is_warned_of, tmp_path):
    document = coco()
    document["images"][0]["file_name"] = "1.tif"
    (write_dataset(tmp_path, document) / "images/1.jpg").unlink()
    tifffile.imwrite(tmp_path / "images/1.tif", np.ones((48, 64, 4), np.uint8), photometric="rgb", extrasamples=[extra])
    assert list(findings(tmp_path)) == ["unread_bands"] * is_warned_of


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
    assert "model.input.channels=6" in findings(labels)["unreadable_image"]["examples"][0]
    recipe = [*TINY, "model.input.channels=6", "train.max_steps=2", f"data.val={labels}"]
    predictor = detkit.load(detkit.train("quickstart", labels, tmp_path / "run", recipe).checkpoint)
    assert np.array_equal(predictor(pixels, 0.0).boxes, predictor(tmp_path / "2.tif", 0.0).boxes)
    with pytest.raises(detkit.DetkitError, match=r"\[H, W, 6\]"):
        predictor(pixels[..., :3])
