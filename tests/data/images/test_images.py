"""The one decoder, and the cache of its verdicts."""

import os

import numpy as np
import pytest
from PIL import Image, ImageOps

from detkit.config.model import InputConfig
from detkit.data.checks import image_cache
from detkit.data.images.decoding import read_image, read_size, stored_in
from tests.helpers import findings, write_dataset

CONFIG = InputConfig()


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_exif_orientation_is_turned_as_pillow_turns_it(orientation, suffix, tmp_path):
    exif, path = Image.Exif(), tmp_path / f"фото 一{suffix}"
    exif[0x0112] = orientation
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 9, 3), np.uint8)).save(path, exif=exif)
    with Image.open(path) as first, Image.open(path) as second:
        expected = np.asarray(ImageOps.exif_transpose(first))
        assert np.array_equal(stored_in(second, CONFIG).bands, expected)
    assert np.array_equal(read_image(path, CONFIG), expected) and read_size(path, CONFIG) == expected.shape[:2]


@pytest.mark.parametrize(
    ("mode", "suffix", "colour"),
    [
        ("L", ".jpg", 76),
        ("LA", ".png", 76),
        ("1", ".png", 0),
        ("P", ".gif", None),
        ("RGBA", ".png", None),
        ("CMYK", ".jpg", None),
    ],
)
def test_every_mode_becomes_rgb(mode, suffix, colour, tmp_path):
    Image.new("RGB", (8, 8), (255, 0, 0)).convert(mode, dither=Image.Dither.NONE).save(tmp_path / f"a{suffix}")
    pixels = read_image(tmp_path / f"a{suffix}", CONFIG)
    assert pixels.shape == (8, 8, 3) and abs(pixels - np.array((255, 0, 0) if colour is None else colour)).max() <= 2


@pytest.fixture
def decoded(monkeypatch):
    calls = []
    monkeypatch.setattr(image_cache, "pages_of", lambda *a, own=image_cache.pages_of: calls.append(1) or own(*a))
    return calls


@pytest.mark.parametrize("settled", [True, False])
def test_an_unchanged_image_is_decoded_once_and_a_changed_one_is_never_stale(settled, decoded, tmp_path, monkeypatch):
    monkeypatch.setattr(image_cache, "SETTLED_NS", -(10**18) if settled else 10**18)
    assert findings(write_dataset(tmp_path)) == {} and len(decoded) == 2
    with monkeypatch.context() as patch:
        if settled:
            patch.setattr(image_cache, "read_content", pytest.fail)
        assert findings(tmp_path) == {} and len(decoded) == 2

    path = tmp_path / "images/2.jpg"
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # the same size and modification time, as `cp -p` leaves it
        path.write_bytes(bytes(before.st_size))
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert list(findings(tmp_path)) == ["unreadable_image"] and len(decoded) == 3


def test_cached_facts_are_held_against_the_labels_anew_and_a_damaged_cache_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setenv("DETKIT_CACHE", str(tmp_path / "cache"))
    labels = write_dataset(tmp_path / "set") / "train.json"
    assert findings(labels) == {}
    labels.write_text(labels.read_text().replace('"width": 64', '"width": 65', 1))
    assert list(findings(labels)) == ["image_size_differs"]
    next((tmp_path / "cache/images").iterdir()).write_bytes(b"\x93rubbish")
    assert list(findings(labels)) == ["image_size_differs"]
