"""Images are not mixed if that would change what an object's class is."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from detkit.api.check import inspect
from tests.helpers import SHARED, needs_shared


def draw(difference, has_masks):
    """40 images, each with a square of each of two classes, which have that `difference`."""
    random = np.random.default_rng(0)
    images, objects = [], []
    for id in range(40):
        pixels = random.integers(60, 90, (64, 128, 3), np.uint8)
        for half, label in enumerate([0, 1] if difference == "place" else random.permutation(2).tolist()):
            x, y, side = 64 * half + int(random.integers(20, 28)), *random.integers([20, 14], [28, 20]).tolist()
            if label and difference in ("ground", "colour and ground"):
                pixels[:, 64 * half : 64 * half + 64, 1] += 40
            if label and difference == "neighbour":
                pixels[y : y + 6, x - 9 : x - 3] = (255, 0, 0)
            pixels[y : y + side, x : x + side] = random.integers(150, 255, 3)
            if label and difference.startswith("colour"):
                pixels[y : y + side, x : x + side, 0] = 20
            polygons = [[x, y, x + side, y, x + side, y + side, x, y + side]] if has_masks else []
            objects.append({"image_id": id, "category_id": label, "bbox": [x, y, side, side], "segmentation": polygons})
        Image.fromarray(pixels).save(f"{id}.png")
        images.append({"id": id, "file_name": f"{id}.png", "height": 64, "width": 128})
    categories = [{"id": 0, "name": "parked"}, {"id": 1, "name": "abandoned"}]
    Path("train.json").write_text(json.dumps({"images": images, "annotations": objects, "categories": categories}))
    return "train.json"


def mixing(data, *overrides):
    augment = inspect(data, overrides=overrides).config.augment
    return augment.copy_paste, augment.mosaic


@pytest.mark.parametrize("has_masks", [True, False])
@pytest.mark.parametrize("difference", ["ground", "place", "neighbour", "colour", "colour and ground", "nothing"])
def test_images_are_mixed_unless_only_the_surroundings_show_the_class(difference, has_masks):
    expected = (0, 0) if difference in ("ground", "place", "neighbour") else (has_masks, 0.5)
    assert mixing(draw(difference, has_masks)) == expected


def test_12_bit_images_are_looked_at_with_their_levels():
    data = draw("ground", True)
    for path in Path().glob("*.png"):
        Image.fromarray(np.asarray(Image.open(path))[..., 1].astype(np.uint16) * 16).save(path)
    assert mixing(data) == (0, 0)


def test_the_user_can_mix_them_anyway():
    assert mixing(draw("ground", True), "augment.copy_paste=0.5") == (0.5, 0)


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("name", ["fruits-nuts", "coco-mini", "bccd"])
def test_real_classes_are_mixed(name):
    assert any(mixing(SHARED / "data/sets" / name))
