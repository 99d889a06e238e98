"""A user's pipeline, with the real library. Importing that takes seconds, so most of these are slow."""

import os
import pickle
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from PIL import Image

import detkit
from detkit.cli.main import main
from detkit.config.augment import AugmentConfig
from detkit.config.importing import require_allowed
from detkit.config.model import InputConfig
from detkit.config.resolver import ConfigResolver
from detkit.data.checks.targets import check_sample
from detkit.data.loading.collate import training_padding
from detkit.data.transforms.augmentation import Augmentation
from detkit.errors import ConfigError
from detkit.structures import fields
from detkit.structures.instances import Instances, Sample
from detkit.structures.masks import Bitmap

INPUT = InputConfig(short_side=96, max_side=120)
BOXES = [[10, 10, 50, 50], [30, 30, 80, 60], [90, 60, 110, 90]]


@pytest.fixture
def build(monkeypatch):
    """Writes `pipeline = source` into the user's module, and builds the augmentation that names it."""
    monkeypatch.syspath_prepend(Path.cwd())

    def build(source, classes="abc", keypoints=()):
        Path("my_augs.py").write_text(f"import albumentations as A, cv2\npipeline = {source}")
        return Augmentation(AugmentConfig(flip=0, albumentations="my_augs:pipeline"), INPUT, classes, keypoints)

    yield build
    sys.modules.pop("my_augs", None)


def scene(keypoints=0):
    """Two overlapping triangles and a box without a mask, each in a colour channel of its own."""
    shapes = [np.tri(y1 - y0, x1 - x0, dtype=bool) for x0, y0, x1, y1 in BOXES[:2]] + [np.ones((30, 20), bool)]
    shapes[1][-1] = True
    masks = [Bitmap(x0, y0, pixels) for (x0, y0, _, _), pixels in zip(BOXES, shapes, strict=True)]
    image = np.dstack([mask.to_array((96, 120)) for mask in masks]).astype(np.uint8) * 255
    points = np.array([[[x0 + 7, y1 - 7, 2]] for x0, _, _, y1 in BOXES])[:, :keypoints]
    return Sample("scene", image, Instances.of(BOXES, range(3), [False] * 3, [*masks[:2], None], range(3), points))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("transform", "keypoints"),
    [
        ("A.Affine(rotate=(-45, 45), scale=(0.6, 1.5), fill_mask=255, p=1)", 1),
        ("A.Rotate(rotate_method='ellipse', mask_interpolation=cv2.INTER_LINEAR, p=1)", 1),
        ("A.ElasticTransform(alpha=80, sigma=10, p=1)", 1),
        ("A.OneOf([A.D4(), A.Sequential([A.RandomCrop(60, 60), A.Pad(20)], p=1)], p=1)", 1),
        ("A.Affine(scale=0.5, border_mode=cv2.BORDER_REFLECT, p=1)", 0),
    ],
)
def test_boxes_masks_and_keypoints_stay_on_their_pixels(build, transform, keypoints):
    source = f"A.Compose([{transform}], bbox_params=A.BboxParams('yolo', label_fields=['names']))"
    augment = build(source, keypoints=["spot"][:keypoints])
    labelled = 0
    for seed in range(8):
        sample = augment(scene(keypoints), np.random.default_rng(seed))
        check_sample(sample, classes=3)
        own, outside_boxes = sample.instances, sample.image > 200
        for box, mask, channel, points in zip(own.boxes, own.masks, own.labels, own.keypoints, strict=True):
            x0, y0, x1, y1 = (box + np.array([-2, -2, 3, 3])).clip(0).astype(int)
            painted = sample.image[y0:y1, x0:x1, channel] > 127
            outside_boxes[y0:y1, x0:x1, channel] = False
            if mask is not None:
                assert (mask.to_array(sample.size)[y0:y1, x0:x1] ^ painted).sum() <= sum(painted.shape), seed
            for x, y, _ in points[points[:, 2] > 0]:
                labelled += 1
                assert sample.image[int(y), int(x), channel] > 127, seed
        assert outside_boxes.sum() < 30, seed
    assert labelled >= 5 * keypoints
    assert len(augment(replace(scene(), instances=Instances.of()), np.random.default_rng(0)).instances) == 0


@pytest.mark.slow
def test_a_remnant_is_ignored_and_its_lost_keypoint_is_unlabelled(build):
    augment = build("lambda: A.Compose([A.Crop(0, 0, 93, 96), A.Pad(5)])", keypoints=["spot"])
    own = augment(scene(keypoints=1), np.random.default_rng(0)).instances
    assert own.boxes[2] == pytest.approx([95, 65, 98, 95], abs=1e-3) and own.crowd.tolist() == [False, False, True]
    assert own.keypoints[0, 0] == pytest.approx([22, 48, 2]) and own.keypoints[2, 0, 2] == 0


@pytest.mark.slow
def test_the_seed_alone_decides_also_in_a_worker_and_transforms_draw_independently(build):
    augment = build("A.Compose([A.InvertImg(p=0.5), A.HorizontalFlip(p=0.5), A.GaussNoise((0.01, 0.02), p=1)], seed=1)")
    samples = [augment(scene(), np.random.default_rng(seed)) for seed in range(24)]
    assert len({(sample.image[0, 0, 0] > 127, sample.instances.boxes[0, 0] > 20) for sample in samples}) == 4

    in_worker = pickle.loads(cloudpickle.dumps(augment))
    assert np.array_equal(in_worker(scene(), np.random.default_rng(3)).image, samples[3].image)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "names", "message"),
    [
        ("[A.Blur()]", {}, "gives a list"),
        ("lambda size: None", {}, "cannot be called"),
        ("A.Compose([A.OneOf([A.Normalize()])])", {}, "has a Normalize"),
        ("A.Compose([A.ToTensorV2()])", {}, "has a ToTensorV2"),
        ("A.Compose([A.ToFloat()])", {}, "made float32"),
        ("A.Compose([A.Mosaic()])", {}, "needs 'mosaic_metadata'"),
        ("A.Compose([A.RandomCrop(500, 500)])", {}, "failed on scene"),
        ("A.Compose([A.D4()], A.BboxParams('coco', min_area=9))", {}, "set min_area"),
        ("A.Compose([A.HorizontalFlip()])", {"keypoints": ["left_eye", "right_eye"]}, "mirrored 'left_eye'"),
        ("A.Compose([A.D4()])", {"classes": ["left", "right"]}, "mirrored 'left'"),
        ("A.Compose([A.Rotate(border_mode=cv2.BORDER_REFLECT)])", {"keypoints": ["tip"]}, "repeats objects"),
    ],
)
def test_a_pipeline_that_would_spoil_the_samples_is_refused(build, source, names, message):
    with pytest.raises(ConfigError, match=message):
        build(source, **names)(scene(), np.random.default_rng(0))


@pytest.mark.slow
def test_a_geometric_field_that_the_library_cannot_move_is_refused(build, monkeypatch):
    monkeypatch.setitem(fields.KINDS, "angle", fields.Field())
    sample = replace(scene(), instances=replace(scene().instances, extras={"angle": np.zeros(3)}))
    with pytest.raises(ConfigError, match="cannot move the objects' angle"):
        build("A.Compose([A.D4()])")(sample, np.random.default_rng(0))


@pytest.mark.slow
def test_the_preview_shows_a_saved_pipeline(build, shapes, tmp_path):
    build("(A.save(A.Compose([A.CenterCrop(40, 56)]), 'saved.json'), A.load('saved.json'))[1]")
    command = ["preview", "--config", "quickstart", "--data", str(shapes), "--out", str(tmp_path), "--count", "2"]
    assert main([*command, "augment.albumentations=my_augs:pipeline"]) == 0
    assert [Image.open(path).size for path in tmp_path.glob("*.jpg")] == [(56, 40)] * 2


@pytest.mark.slow
@pytest.mark.exhaustive
def test_loading_the_library_does_not_ask_for_updates():
    Path("my_augs.py").write_text("import albumentations as A\npipeline = A.Compose([A.Blur()])")
    script = """
import os, sys
sys.addaudithook(lambda event, _: event in ("urllib.Request", "socket.getaddrinfo", "socket.connect") and os._exit(3))
from detkit.config.augment import AugmentConfig
from detkit.config.model import InputConfig
from detkit.data.transforms.augmentation import Augmentation
Augmentation(AugmentConfig(albumentations="my_augs:pipeline"), InputConfig(), ["a"])
"""
    environment = {name: value for name, value in os.environ.items() if name != "NO_ALBUMENTATIONS_UPDATE"}
    environment["PYTHONPATH"] = str(Path(detkit.__file__).parents[1])
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == 0


def test_a_missing_library_is_named(build, monkeypatch):
    monkeypatch.setitem(sys.modules, "albumentations", None)
    with pytest.raises(ConfigError, match="pip install 'albumentations"):
        build("None")


@pytest.mark.parametrize(("given", "fix"), [("saved.json", r"A\.load\('saved"), ("my_augs.py", "my_augs:pipeline")])
def test_a_file_is_no_import_path(given, fix):
    with pytest.raises(ConfigError, match=fix):
        ConfigResolver.of("quickstart", [f"augment.albumentations={given}"]).resolve()


def test_only_a_pipeline_that_the_user_names_may_be_imported():
    config = ConfigResolver.of("quickstart", ["augment.albumentations=my_augs:pipeline"]).resolve()
    require_allowed(config.augment, config.allow_imports, "the config")

    resumed = ConfigResolver.of(None, []).with_saved_run(config).resolve()
    with pytest.raises(ConfigError, match="allow_imports=my_augs"):
        require_allowed(resumed.augment, resumed.allow_imports, "the run")


def test_an_image_that_a_transform_has_enlarged_fits_its_padding():
    config = ConfigResolver.of("quickstart", ["augment.crop=[64, 96]"]).resolve()
    assert training_padding(config, on_gpu=True)((100, 130)) == (128, 160)
