"""Rotation, mosaic and copy-paste, on images whose objects each have a colour of their own."""

from dataclasses import replace

import numpy as np
import pytest

from detkit.config.augment import AugmentConfig
from detkit.config.model import InputConfig
from detkit.config.resolver import ConfigResolver
from detkit.data.checks.targets import check_sample
from detkit.data.loading.sampler import RandomImages
from detkit.data.transforms.augmentation import Augmentation
from detkit.data.transforms.framing import rotated_view
from detkit.data.transforms.geometry import quarter_turn, view
from detkit.data.transforms.mixing import copy_paste, occlude
from detkit.errors import DataError
from detkit.structures.instances import Instances, Sample
from detkit.structures.masks import Bitmap, Polygons, Window
from tests.helpers import coco, prepare, training_batches, write_dataset

BANDS = 9
INPUT = InputConfig(short_side=96, max_side=160, channels=BANDS, mean=(0, 0, 0))


class Scenes:
    """Three images of three triangles, each in a band of its own, with a keypoint at its centroid."""

    has_masks = np.ones(3, bool)

    def __len__(self):
        return 3

    def sample(self, index, seed=()):
        random = np.random.default_rng([index, *seed])
        size = tuple(random.integers(60, 200, 2).tolist())
        corners = random.uniform(0, 0.6, (3, 2)) * size[::-1]
        boxes = np.hstack([corners, corners + random.uniform(0.25, 0.4, (3, 2)) * size[::-1]]).round()
        triangles = [Polygons((np.array([[x0, y0], [x1, y0], [x0, y1]]),)) for x0, y0, x1, y1 in boxes]
        drawn = [triangle.rasterise(size, size) for triangle in triangles]

        bands = range(3 * index, 3 * index + 3)
        image = np.zeros((*size, BANDS), np.uint8)
        image[..., bands] = np.dstack([mask.to_array(size) for mask in drawn]) * 255
        keypoints = np.array([[[*triangle.parts[0].mean(0), 2]] for triangle in triangles])
        masks = [triangles[0], drawn[1].to_rle(size), drawn[2]]
        instances = Instances.of(boxes, bands, [False] * 3, masks, bands, keypoints)
        return Sample(f"scene {index}", image, instances, np.arange(BANDS) == index if index else None)


def augment(config, seed, input=INPUT):
    others = RandomImages(Scenes(), None, keeps_masks=True)
    augmentation = Augmentation(AugmentConfig(**config), input, list("abcdefghi"), ["centre"], others)
    return augmentation(Scenes().sample(0, [seed]), np.random.default_rng(seed))


def plain(boxes, masks, crowd=None, keypoints=None, size=(64, 64), level=0):
    count = len(boxes)
    instances = Instances.of(boxes, range(count), crowd or [False] * count, masks, range(count), keypoints)
    return Sample("plain", np.full((*size, 3), level, np.uint8), instances)


def block(x0, y0, x1, y1):
    return Bitmap(x0, y0, np.ones((y1 - y0, x1 - x0), bool))


@pytest.mark.parametrize("tiles", [None, {"size": 64}])
@pytest.mark.parametrize(
    "config",
    [
        {"vertical_flip": 0.5, "quarter_turn": 0.75},
        {"rotation": 180},
        {"mosaic": 1},
        {"copy_paste": 1},
        {"rotation": 30, "mosaic": 0.5, "copy_paste": 0.7, "quarter_turn": 0.5, "crop": [64, 96]},
    ],
    ids="-".join,
)
def test_boxes_masks_and_keypoints_stay_on_their_pixels(config, tiles):
    input = InputConfig(**INPUT.model_dump() | {"tiles": tiles})
    labelled = 0
    for seed in range(10):
        sample = augment(config | {"scale_jitter": (0.6, 1.6)}, seed, input)
        check_sample(sample, classes=BANDS)
        own = sample.instances
        assert own.boxes.dtype == own.keypoints.dtype == np.float32
        for box, mask, band, (x, y, flag) in zip(own.boxes, own.masks, own.labels, own.keypoints[:, 0], strict=True):
            whole = mask.to_array(sample.size)
            assert (whole & (sample.image[..., band] < 60)).sum() <= 0.5 * (box[2:] - box[:2] + 2).sum(), seed
            assert np.abs(box - Bitmap.crop(whole).extent()).max() <= 6, seed  # a sharp corner is not drawn
            if flag:
                labelled += 1
                assert whole[min(int(y), len(whole) - 1), min(int(x), whole.shape[1] - 1)], seed
    assert labelled > 8


@pytest.mark.parametrize("config", [{"rotation": 180}, {"mosaic": 1}])
def test_no_object_is_left_without_its_label(config):
    for seed in range(8):
        sample = augment(config, seed)
        unlabelled = sample.image > 250
        for mask, band in zip(sample.instances.masks, sample.instances.labels, strict=True):
            unlabelled[..., band] &= ~mask.to_array(sample.size)
        assert unlabelled.sum() <= 10, seed


def test_a_mixed_sample_depends_on_its_seed_alone():
    config = {"rotation": 30, "mosaic": 1, "copy_paste": 1}
    first, other, again = (augment(config, seed) for seed in (1, 2, 1))
    assert np.array_equal(first.image, again.image) and np.array_equal(first.instances.boxes, again.instances.boxes)
    assert first.name != other.name and first.name.count("scene") == 5


@pytest.mark.parametrize("key", ["mosaic", "copy_paste"])
def test_a_class_that_is_unlabelled_in_one_source_is_so_in_the_mix(key):
    for seed in range(6):
        sample = augment({key: 1, "rotation": 10}, seed)
        flagged = [] if sample.unlabelled is None else np.flatnonzero(sample.unlabelled).tolist()
        assert flagged == [index for index in (1, 2) if f"scene {index}" in sample.name]


def test_masks_serve_a_model_without_a_mask_head_and_copy_paste_needs_them(shapes, tmp_path):
    config = ConfigResolver.of("quickstart", ["augment.copy_paste=1", "model.mask_head=null"], shapes).resolve()
    batch = training_batches(prepare(config), config)[0]
    assert " + " in batch.names[0] and not batch.targets.masks.windows.any()

    document = coco()
    for annotation in document["annotations"]:
        annotation.pop("segmentation", None)
    boxes_only = write_dataset(tmp_path, document)
    with pytest.raises(DataError, match="copy_paste cuts objects out by their masks"):
        prepare(ConfigResolver.of("quickstart", ["augment.copy_paste=1", "model.mask_head=null"], boxes_only).resolve())


def test_the_most_bands_go_through_every_change():
    input = InputConfig(short_side=32, channels=256)
    sample = Sample("", np.broadcast_to(np.arange(256, dtype=np.uint8), (32, 32, 256)).copy(), Instances.of())
    config = AugmentConfig(flip=1, vertical_flip=1, quarter_turn=1, rotation=20)
    changed = Augmentation(config, input, ["a"])(sample, np.random.default_rng(0))
    assert changed.image[16, 16].tolist() == list(range(256))


def test_a_mosaic_has_the_usual_size_and_scale():
    assert augment({"mosaic": 1}, 0).size == augment({}, 0).size
    assert augment({"mosaic": 1, "crop": [64, 80]}, 0).size == (64, 80)

    small = plain([[28, 28, 34, 34]], [None], size=(48, 48))

    class Same:
        def any(self, random):
            return small

    config = AugmentConfig(mosaic=1)
    sample = Augmentation(config, InputConfig(short_side=96), ["a"], (), Same())(small, np.random.default_rng(0))
    assert (sample.instances.boxes[:, 2:] - sample.instances.boxes[:, :2]).max() == 12


def test_a_right_angle_is_a_quarter_turn():
    sample = Scenes().sample(0)
    window = Window(0, 0, 90, 90)
    rotated = rotated_view(sample, (90, 90), window, -90, INPUT, 0.25)
    turned = quarter_turn(view(sample, (90, 90), window, INPUT))
    assert np.array_equal(rotated.image, turned.image)
    assert rotated.instances.keypoints == pytest.approx(turned.instances.keypoints, abs=1e-3)
    for one, other in zip(rotated.instances.masks, turned.instances.masks, strict=True):
        assert np.array_equal(one.to_array((90, 90)), other.to_array((90, 90)))


def test_a_rotated_box_comes_from_its_mask_its_ellipse_its_keypoints_or_its_corners():
    keypoints = np.zeros((4, 1, 3))
    keypoints[2] = (22, 22, 2)
    sample = plain([[22, 22, 42, 42]] * 4, [block(22, 22, 42, 42), None, None, None], [0, 0, 0, 1], keypoints)
    boxes = rotated_view(sample, (64, 64), Window(0, 0, 64, 64), 45, InputConfig(), 0.25).instances.boxes
    near, far = 32 - 200**0.5, 32 + 200**0.5
    assert boxes[0] == pytest.approx([near, near, far, far], abs=1.2)
    assert boxes[1:] == pytest.approx(np.array([[22, 22, 42, 42], [near, 22, 42, 42], [near, near, far, far]]))


def test_a_rotated_crop_is_blank_only_beyond_the_image():
    sample = plain([], [], size=(200, 200), level=9)
    inner, whole = (
        rotated_view(sample, (200, 200), Window(*window), 45, InputConfig(), 0.25).image
        for window in ((60, 60, 140, 140), (0, 0, 200, 200))
    )
    assert (inner == 9).all() and whole[0, 0].tolist() == [124, 116, 104]


def test_covered_objects_shrink_are_ignored_or_go():
    boxes = [[20, 0, 40, 10], [20, 10, 40, 20], [12, 20, 32, 30], [0, 30, 20, 40], [40.5, 40.5, 50, 50]]
    masks = [block(*boxes[0]), None, block(*boxes[2]), block(*boxes[3]), None]
    keypoints = np.tile([[25.0, 5, 2], [35, 5, 2]], (5, 1, 1))
    cover = block(0, 0, 30, 64).to_array((64, 64))

    left = occlude(plain(boxes, masks, keypoints=keypoints).instances, cover, min_visible=0.25)
    assert left.boxes.tolist() == [[30, 0, 40, 10], [30, 10, 40, 20], [30, 20, 32, 30], boxes[4]]
    assert left.crowd.tolist() == [False, False, True, False]
    assert left.masks[0].area() == 100 and left.masks[1] is None
    assert left.keypoints[0, :, 2].tolist() == [0, 2]


def test_what_lies_on_a_pasted_object_comes_along_and_boxes_and_crowds_stay_behind():
    boxes = [[0, 0, 30, 30], [5, 5, 10, 10], [40, 40, 50, 50], [40, 0, 50, 10]]
    donor = plain(boxes, [block(*boxes[0]), None, None, block(*boxes[3])], [0, 0, 0, 1], level=200)
    sample = plain([], [])
    pasted = copy_paste(sample, donor, 0.25, np.random.default_rng(0))
    assert pasted.instances.ids.tolist() == [0, 1]
    assert np.array_equal(pasted.image[..., 0] == 200, block(*boxes[0]).to_array((64, 64)))
    assert not sample.image.any()

    nothing_to_paste = replace(donor, instances=donor.instances[1:])
    assert copy_paste(sample, nothing_to_paste, 0.25, np.random.default_rng(0)) is sample


def test_other_images_come_as_often_as_in_an_epoch_and_donors_have_masks():
    scenes = Scenes()
    scenes.has_masks = np.array([False, True, False])
    others, random = RandomImages(scenes, np.array([1, 1, 18.0]), keeps_masks=True), np.random.default_rng(0)
    assert {others.with_masks(random).name for _ in range(10)} == {"scene 1"}
    assert [others.any(random).name for _ in range(30)].count("scene 2") > 22
