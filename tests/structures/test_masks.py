import numpy as np
import pytest
from pycocotools import mask as codec

from detkit.structures.masks import Bitmap, Polygons, Rle, decompress_runs


def masks():
    random = np.random.default_rng(0)
    for density in (0, 0.02, 0.5, 0.98, 1):
        yield random.random((13, 17)) < density
    large = np.zeros((300, 400), bool)
    large[20:290, 350:360] = large[5, 3] = True
    yield large


@pytest.mark.parametrize("mask", list(masks()))
def test_run_lengths_agree_with_pycocotools(mask):
    expected = codec.encode(np.asfortranarray(mask, np.uint8))["counts"].decode()
    rle = Bitmap.crop(mask).to_rle(mask.shape)
    assert rle.encode(mask.shape)["counts"] == expected
    assert np.array_equal(decompress_runs(expected), rle.runs)
    assert rle.area() == mask.sum()
    assert np.array_equal(rle.rasterise(mask.shape, mask.shape).to_array(mask.shape), mask)
    stretched = (2 * mask.shape[0], 3 * mask.shape[1])
    assert np.array_equal(rle.rasterise(mask.shape, stretched).to_array(stretched), mask.repeat(2, 0).repeat(3, 1))
    assert np.array_equal(Bitmap.crop(mask).flipped(mask.shape[1]).to_array(mask.shape), mask[:, ::-1])


@pytest.mark.parametrize("text", ["", "!", "é", "o"])
def test_a_string_that_is_no_rle_is_refused(text):
    with pytest.raises(ValueError, match="not a compressed"):
        decompress_runs(text)


@pytest.mark.parametrize("seed", range(5))
def test_a_polygons_window_holds_what_pycocotools_draws_on_the_whole_image(seed):
    parts = tuple(np.random.default_rng(seed).uniform(5, 70, (2, 6, 2)))
    whole = codec.decode(codec.merge(codec.frPyObjects([(2 * part).ravel().tolist() for part in parts], 120, 160)))
    bitmap = Polygons(parts).rasterise((60, 80), (120, 160))
    assert (bitmap.to_array((120, 160)) != whole).sum() <= 4  # ties in its rounding depend on the origin
    assert bitmap.pixels.size < whole.size


def test_a_small_mask_in_a_huge_image_stays_small():
    size = (100_000, 100_000)
    rle = Rle((40_000, 50_000), np.array([80_005, 3, 40_000 * 50_000 - 80_008]))
    assert rle.rasterise(rle.size, rle.size).pixels.shape == (3, 1)
    assert Polygons.of_box(10, 10, 20, 30).rasterise(size, size).pixels.shape == (20, 10)


def test_a_wild_coordinate_is_harmless():
    wild = Polygons((np.array([[0, 0], [1e12, 0], [1e12, 5], [0, 5]]),))
    assert wild.rasterise((10, 10), (10, 10)).pixels.sum() == 50
