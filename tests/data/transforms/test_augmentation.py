import numpy as np
import pytest
from PIL import Image, ImageEnhance

from detkit.cli.main import main
from detkit.config.augment import AugmentConfig, ColourConfig
from detkit.config.model import InputConfig
from detkit.data.checks.targets import check_sample
from detkit.data.transforms.augmentation import Augmentation, jitter_colour
from detkit.data.transforms.geometry import view
from detkit.structures.instances import Instances, Sample
from detkit.structures.masks import Bitmap, Polygons, Window

NAMES, INPUT = ["left", "right", "other"], InputConfig(short_side=96, max_side=160)


def scene(random):
    """Three objects, each drawn in a colour channel of its own. One is a polygon, one RLE and one only a box."""
    size = tuple(random.integers(40, 200, 2).tolist())
    corners = random.uniform(0, 0.6, (3, 2)) * size[::-1]
    boxes = np.hstack([corners, corners + random.uniform(0.15, 0.4, (3, 2)) * size[::-1]]).round()
    triangles = [Polygons((np.array([[x0, y0], [x1, y0], [x0, y1]]),)) for x0, y0, x1, y1 in boxes[:2]]
    drawn = [mask.rasterise(size, size) for mask in (*triangles, Polygons.of_box(*boxes[2]))]
    image = np.stack([mask.to_array(size) for mask in drawn], -1).astype(np.uint8) * 255
    masks = [triangles[0], drawn[1].to_rle(size), None]
    return Sample("scene", image, Instances.of(boxes, range(3), [False] * 3, masks, range(3)))


def any_chain(random):
    return AugmentConfig(
        **{name: random.choice([0, 0.5, 1]) for name in ("flip", "vertical_flip", "quarter_turn", "min_visible")},
        random_crop={"chance": 0.7, "min_side": random.uniform(0.1, 1)} if random.random() < 0.5 else None,
        scale_jitter=(random.uniform(0.1, 1), random.uniform(1, 3)),
        crop=random.integers(32, 128, 2).tolist() if random.random() < 0.6 else None,
    )


@pytest.mark.parametrize("resize", ["pillow", "torchvision"])
def test_after_any_chain_each_mask_lies_in_its_box_and_on_its_pixels(resize):
    cut = 0
    for seed in range(300):
        random = np.random.default_rng(seed)
        config, before = any_chain(random), scene(random)
        sample = Augmentation(config, INPUT.model_copy(update={"resize": resize}), NAMES)(before, random)
        check_sample(sample, classes=3)
        own, cut = sample.instances, cut + (len(sample.instances) < 3)
        assert len({len(field) for name, field in vars(own).items() if name != "extras"}) == 1
        assert own.labels.tolist() == own.ids.tolist()
        assert not config.crop or max(sample.size) <= max(config.crop)
        for box, mask, channel in zip(own.boxes, own.masks, own.ids, strict=True):
            painted = sample.image[..., channel] > 127
            mask = mask or Polygons.of_box(*box).rasterise(sample.size, sample.size)
            if mask.area():
                extent = np.array(Bitmap.crop(mask.to_array(sample.size)).extent())
                assert (extent[:2] >= box[:2] - 1).all() and (extent[2:] <= box[2:] + 1).all(), seed
            outline = 2 * (box[2:] - box[:2] + 2).sum()
            assert (mask.to_array(sample.size) ^ painted).sum() <= 1.5 * outline, seed
    assert cut > 30


def test_a_cut_box_shrinks_to_its_mask_and_a_remnant_is_ignored():
    triangle = Polygons((np.array([[0.0, 0], [40, 0], [0, 40]]),))
    own = Instances.of([[0, 0, 40, 40]], [0], [False], [triangle], [1])
    sample = Sample("", np.zeros((64, 64, 3), np.uint8), own)

    def seen(x0, y0):
        return view(sample, (64, 64), Window(x0, y0, 64, 64), INPUT, min_visible=0.25).instances

    assert seen(10, 0).boxes[0] == pytest.approx([0, 0, 30, 30], abs=1) and not seen(10, 0).crowd[0]
    assert seen(30, 0).crowd[0] and len(seen(25, 25)) == 0


def test_a_window_has_the_pixels_of_the_whole_resized_image():
    sample = scene(np.random.default_rng(0))
    whole, part = (view(sample, (150, 170), Window(*at, 170, 150), INPUT) for at in ((0, 0), (31, 17)))
    assert np.abs(whole.image[17:, 31:].astype(int) - part.image).max() <= 1


@pytest.mark.parametrize(
    ("chances", "labels"),
    [
        ({"flip": 1}, [1, 0, 2]),
        ({"flip": 0, "vertical_flip": 1}, [1, 0, 2]),
        ({"flip": 1, "vertical_flip": 1}, [0, 1, 2]),
        ({"flip": 0, "quarter_turn": 1}, [0, 1, 2]),
    ],
)
def test_classes_swap_in_a_mirror_and_not_in_a_turn(chances, labels):
    random, config = np.random.default_rng(0), AugmentConfig(swap_classes=[["left", "right"]], **chances)
    assert Augmentation(config, INPUT, NAMES)(scene(random), random).instances.labels.tolist() == labels


class Highest:
    def uniform(self, low, high):
        return high


def test_colour_jitter_is_pillows_and_a_third_of_a_turn_moves_each_channel_on():
    image = np.random.default_rng(0).integers(40, 200, (20, 30, 3), dtype=np.uint8)
    enhancers = {"brightness": ImageEnhance.Brightness, "contrast": ImageEnhance.Contrast}
    for name, enhancer in (enhancers | {"saturation": ImageEnhance.Color}).items():
        expected = np.asarray(enhancer(Image.fromarray(image)).enhance(1.3), int)
        assert np.abs(jitter_colour(image, ColourConfig(**{name: 0.3}), Highest()) - expected).max() <= 1
    assert np.array_equal(jitter_colour(image, ColourConfig(hue=1 / 3), Highest()), np.roll(image, 1, 2))


def test_the_preview_writes_augmented_samples(shapes, tmp_path):
    command = ["preview", "--config", "quickstart", "--data", str(shapes), "--out", str(tmp_path), "--count", "5"]
    assert main([*command, "augment.crop=[64, 96]"]) == 0
    assert [Image.open(path).size for path in tmp_path.glob("*.jpg")] == [(96, 64)] * 5
