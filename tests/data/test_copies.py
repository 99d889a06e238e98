"""Copies are found by their pixels, and images that only look alike are not."""

import hashlib
import io

import numpy as np
import pytest
from PIL import Image, ImageDraw

from detkit.data.annotations import ImageEntry
from detkit.data.copies import contents_of, perceptual_hash
from detkit.data.shapes import draw_image
from tests.helpers import SHARED, findings, needs_shared


def contents(arrays, read=None):
    images = [
        ImageEntry(id, "", None, None, digest=hashlib.md5(pixels.tobytes()).hexdigest())
        for id, pixels in enumerate(arrays)
    ]
    for image, pixels in zip(images, arrays, strict=True):
        image.perceptual_hash = perceptual_hash(pixels)
    return contents_of(images, read or (lambda image: arrays[image.id]))


def saved(pixels, format="JPEG", size=None, **options):
    file = io.BytesIO()
    Image.fromarray(pixels).resize(size or pixels.shape[1::-1]).save(file, format, **options)
    return np.asarray(Image.open(file).convert("RGB"))


def shapes(random):
    return draw_image(random)[0]


def disc_on_plain_ground(random):
    image = Image.new("RGB", (160, 128), "gray")
    ImageDraw.Draw(image).circle(tuple(random.integers(20, 60, 2)), int(random.integers(10, 20)), "yellow")
    return np.asarray(image)


def speck_on_one_background(random):
    pixels = shapes(np.random.default_rng(0))
    y, x = random.integers(0, 120, 2)
    pixels[y : y + 4, x : x + 4] += 128
    return pixels


def one_box_in_noise(random):
    pixels = random.integers(0, 20, (128, 160, 3), np.uint8)
    pixels[40:80, 30:70] = 250
    return pixels


def invoice(random):
    image = Image.new("RGB", (160, 128), "white")
    text = "The same words\n" * 6 + f"Total {random.integers(10_000)}"
    ImageDraw.Draw(image).multiline_text((8, 8), text, "black")
    return np.asarray(image)


def empty_field(random):
    y, x = np.mgrid[-64:64, -80:80]
    return (200 - (x**2 + y**2) / 300 + random.normal(0, 2, x.shape)).astype(np.uint8)[..., None].repeat(3, 2)


@pytest.mark.parametrize("draw", [shapes, disc_on_plain_ground, speck_on_one_background, one_box_in_noise, invoice])
def test_each_copy_is_linked_with_its_own_original_and_no_other(draw):
    random = np.random.default_rng(1)
    originals = [draw(random) for _ in range(12)]
    copies = [
        saved(originals[0], quality=70),
        saved(originals[1], "WEBP", quality=90),
        saved(originals[2], size=(120, 96), quality=85),
        saved(originals[3], size=(256, 256)),
        saved(originals[4][:, ::-1], quality=90),
        np.rot90(originals[5]),
    ]
    found = contents(originals + copies)
    assert len(set(found[:12])) == 12 and found[12:] == found[:6]


def test_empty_fields_differ_by_their_noise():
    random = np.random.default_rng(1)
    fields = [empty_field(random) for _ in range(6)]
    found = contents([*fields, saved(fields[0], quality=70)])
    assert len(set(found)) == 6 and found[-1] == found[0]


def test_a_16_bit_image_is_its_8_bit_copy_and_flat_images_are_no_copies():
    pixels = shapes(np.random.default_rng(2))
    flat = [np.full((32, 32, 3), level, np.uint8) for level in (0, 1)]
    found = contents([pixels, pixels.astype(np.uint16) * 16, *flat])
    assert found[0] == found[1] and len(set(found)) == 3


def test_only_near_pairs_are_decoded_and_only_once():
    random = np.random.default_rng(3)
    arrays = list(random.integers(0, 256, (1000, 8, 8, 3), np.uint8))
    arrays.append(arrays[5][::-1])
    read = []
    for _ in range(2):
        found = contents(arrays, lambda image: read.append(image.id) or arrays[image.id])
        assert found[5] == found[-1] and len(set(found)) == 1000
    assert sorted(read) == [5, 1000]


@needs_shared
@pytest.mark.slow
@pytest.mark.parametrize("name", ["cells", "worms", "tubes"])
def test_real_images_that_look_alike_are_no_copies(name):
    assert not {"image_in_two_splits", "nothing_apart"} & findings(SHARED / "data/sets" / name).keys()
