"""The black and white levels, and the bands, that the data chooses."""

import json

import numpy as np
import pytest
import tifffile
import torch

import detkit
from detkit.api.check import inspect
from detkit.config.model import InputConfig
from detkit.config.source import read_overrides
from detkit.data.findings import Findings
from detkit.data.images.decoding import read_image
from detkit.recipe.pixels import repair_pixels
from detkit.recipe.safety import Repairs
from tests.engine.recipes import TINY
from tests.helpers import findings

BOXES_ONLY = [*(setting for setting in TINY if "mask_head" not in setting), "model.mask_head=null"]


def scene(low, high, dtype=np.uint16, side=30, seed=0):
    """A square that reaches `high`, at 20, 20, on a noisy background that starts at `low`."""
    shares = np.random.default_rng(seed).uniform(0, 0.05, (96, 128))
    shares[20 : 20 + side, 20 : 20 + side] += 0.95
    return (low + shares * (high - low)).astype(dtype)


def write_set(folder, images, side=30, empty=(), **tags):
    rows, objects = [], []
    for id, pixels in enumerate(images):
        tifffile.imwrite(folder / f"{id}.tif", pixels, **tags)
        rows.append({"id": id, "file_name": f"{id}.tif", "width": 128, "height": 96})
        if id not in empty:
            objects.append({"id": id + 1, "image_id": id, "category_id": 1, "bbox": [20, 20, side, side]})
    document = {"images": rows, "annotations": objects, "categories": [{"id": 1, "name": "spot"}]}
    (folder / "train.json").write_text(json.dumps(document))
    return folder


def chosen(folder, *overrides, trained=None):
    """The input settings that the rules choose, over those of weights that were `trained` with others."""
    inspection = inspect(folder, overrides=overrides)
    repairs = Repairs(read_overrides([*overrides, *(["model.weights=a.safetensors"] if trained else [])]), Findings())
    repair_pixels(repairs, trained or InputConfig(), list(inspection.repaired.values()))
    settings = repairs.chosen.get("model.input") or {}
    return settings if trained else {key: value for key, value in settings.items() if value}


def contrast(folder, id, settings):
    pixels = read_image(folder / f"{id}.tif", InputConfig(**settings))
    return pixels[20:24, 20:24].mean() - pixels[60:80].mean()


@pytest.mark.parametrize(
    ("white", "dtype"),
    [
        *[(white, np.uint16) for white in (255, 1023, 4095, 16383, 65535)],
        *[(white, np.float32) for white in (1, 255, 10_000)],
        (4095, np.int32),
    ],
)
def test_a_cameras_white_is_found(white, dtype, tmp_path):
    write_set(tmp_path, [scene(0, white, dtype), scene(0, 0.8 * white, dtype)])
    assert chosen(tmp_path) == {"white_level": white}


@pytest.mark.parametrize("flaw", [None, "hot pixels", "no data"])
@pytest.mark.parametrize(
    ("low", "high", "dtype", "no_data"),
    [
        (100, 1500, np.uint16, 65535),
        (29_000, 31_000, np.uint16, 0),
        (-1000, 1500, np.int16, -32768),
        (0, 3e6, np.int32, -9999),
        (290, 310, np.float32, np.nan),
        (-30, -5, np.float32, -3.4e38),
        (0, 0.002, np.float32, -9999),
    ],
)
def test_objects_get_most_of_the_range(low, high, dtype, no_data, flaw, tmp_path):
    images = [scene(low, high, dtype, seed=seed) for seed in range(3)]
    for image in images:
        if flaw == "hot pixels":
            image[5, 3:100:9] = image[90:93, 100:103] = high + 12 * (high - low)
        if flaw == "no data":
            image[82:] = no_data
    settings = chosen(write_set(tmp_path, images))
    assert isinstance(settings["white_level"], int | float) and contrast(tmp_path, 0, settings) > 180


def test_tiny_bright_objects_are_not_taken_for_hot_pixels(tmp_path):
    images = [scene(500, 50_000, side=4, seed=seed) for seed in range(3)]
    assert chosen(write_set(tmp_path, images, side=4))["white_level"] == 65535


@pytest.mark.parametrize("other", [scene(0, 65535), scene(0, 16383), scene(0, 1, np.float32), scene(29_000, 31_000)])
def test_images_of_two_depths_are_both_visible(other, tmp_path):
    settings = chosen(write_set(tmp_path, [scene(0, 4095), other]))
    assert settings == {"white_level": "per_image"}
    assert min(contrast(tmp_path, id, settings) for id in (0, 1)) > 180


def test_images_of_8_bits_and_empty_ones_have_no_say(tmp_path):
    write_set(tmp_path, [scene(0, 4095), scene(0, 20, np.uint8), scene(0, 60)], empty=[2])
    assert chosen(tmp_path) == {"white_level": 4095}
    assert chosen(write_set(tmp_path, [scene(0, 20, np.uint8)])) == {}


def test_the_user_beats_the_data_and_the_data_beats_the_weights(tmp_path):
    write_set(tmp_path, [scene(0, 3000)])
    thermal = InputConfig(black_level=29_000, white_level=31_000)
    assert chosen(tmp_path, "model.input.white_level=9000") == {}
    assert chosen(tmp_path, "model.input.white_level=9000", trained=thermal) == {"black_level": 0}
    assert chosen(tmp_path, trained=thermal) == {"white_level": 4095, "black_level": 0}
    assert chosen(tmp_path, trained=InputConfig(white_level=65535))["white_level"] == 4095
    assert chosen(tmp_path, trained=InputConfig(white_level=5000))["white_level"] == 5000


@pytest.mark.parametrize(
    "tags",
    [
        {"photometric": "minisblack", "planarconfig": "contig"},
        {"photometric": "rgb", "extrasamples": ["unspecified"]},
        {"photometric": "rgb", "extrasamples": ["unassalpha"]},
    ],
)
def test_a_new_model_takes_all_bands(tags, tmp_path):
    write_set(tmp_path, [np.dstack([scene(50, 1000)] * 3 + [scene(50, 4000)])], **tags)
    assert chosen(tmp_path) == {"channels": 4, "white_level": 4095}
    assert chosen(tmp_path, "model.input.use_bands=[3,2,1]") == {"white_level": 1023}
    assert "channels" not in chosen(tmp_path, trained=InputConfig())


def test_the_levels_are_stored_and_serve_predict_and_eval(tmp_path):
    write_set(tmp_path, [scene(29_000, 31_000, seed=seed) for seed in range(2)])
    settings = [*BOXES_ONLY, "train.max_steps=1", "data.val_fraction=0"]
    weights = detkit.train("quickstart", tmp_path / "train.json", tmp_path / "run", settings).checkpoint
    assert np.ptp(detkit.load(weights).pixels(scene(29_000, 31_000))) > 200

    (other := tmp_path / "other").mkdir()
    write_set(other, [scene(0, 4095)])
    with pytest.raises(detkit.DetkitError, match=r"need model.input.white_level=4095 model.input.black_level=0"):
        detkit.evaluate(weights, other)
    advice = ["model.input.white_level=4095", "model.input.black_level=0"]
    assert "bbox" in detkit.evaluate(weights, other, overrides=advice)


TARGET = {"boxes": torch.tensor([[20.0, 20, 50, 50]]), "labels": torch.tensor([1])}


@pytest.mark.parametrize(
    "form", [lambda gray: gray[..., None], lambda gray: torch.tensor(np.float32(gray / 65535))[None]]
)
def test_a_datasets_levels_come_from_its_items(form, tmp_path):
    items = [(form(scene(0, 4095, side=30 + 20 * seed)), TARGET) for seed in range(3)]
    run = detkit.train(
        "quickstart", Items(items[:2]), tmp_path, [*BOXES_ONLY, "train.max_steps=1"], val=Items(items[2:])
    )
    assert np.ptp(detkit.load(run.checkpoint).pixels(items[0][0])) > 220


def test_dark_photos_in_a_dataset_stay_as_they_are():
    dark, bright = (torch.tensor(scene(0, white, np.float32))[None] for white in (0.2, 1))
    for images in ([dark, bright], [(dark * 255).round() / 255]):
        assert not {"pixel_levels", "deep_pixels"} & set(findings(Items([(image, TARGET) for image in images])))


def test_a_model_of_one_band_takes_a_dataset_of_gray_images():
    items = Items([(torch.tensor(scene(0, 255, np.uint8))[None], TARGET)])
    assert "bad_target" not in findings(items, overrides=["model.input.channels=1"])


class Items(torch.utils.data.Dataset):
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.items[index]
