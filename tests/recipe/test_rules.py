import logging
from dataclasses import replace

import numpy as np
import pytest

import detkit
from detkit.config.model import ModelConfig
from detkit.config.resolver import ConfigResolver, load_config
from detkit.config.source import ConfigSource, read_overrides
from detkit.config.validation import validate
from detkit.recipe.choices import Machine
from detkit.recipe.rules import choose_recipe
from detkit.recipe.survey import Survey
from tests.helpers import write_dataset


def survey(images=200, size=(480, 640), side=(80, 80), **changes):
    """Three objects an image."""
    image_indices = np.arange(images).repeat(3)
    plain = Survey(
        np.tile(size, (images, 1)), np.tile(side, (len(image_indices), 1)), image_indices, image_indices * 0, 1.0, 3
    )
    return replace(plain, **changes)


def chosen(data, *overrides, gpu=None, processes=1):
    resolver = ConfigResolver.of(None, overrides)
    return resolver.with_chosen(choose_recipe(resolver.user, data, Machine(gpu, processes)).chosen).resolve()


def tuned(data, trained, *overrides, weights="mine.safetensors"):
    """The config of a run that starts from a model with the settings `trained`."""
    resolver = ConfigResolver.of(None, [f"model.weights={weights}", *overrides])
    recipe = choose_recipe(resolver.user, data, Machine(None), ModelConfig.model_validate(trained))
    return resolver.with_chosen(recipe.chosen).with_weights(ConfigSource({"model": trained})).resolve()


def test_a_trained_models_size_stays_unless_it_is_set_or_the_images_need_tiles():
    sized = {"input": {"short_side": 512, "max_side": 700}}
    assert tuned(survey(), sized).model.input == ModelConfig.model_validate(sized).input
    assert tuned(survey(), sized, "model.input.short_side=1024").model.input.max_side > 1024
    assert tuned(survey(size=(4000, 6000), side=(48, 48)), sized).model.input.tiles
    assert tuned(survey(), {}, weights="torchvision/maskrcnn_resnet50_fpn").model.input.short_side == 320

    tiled = {"input": {"tiles": {"size": 256, "scale": 0.7}}}
    config = tuned(survey(size=(4000, 6000), side=(48, 48)), tiled)
    assert (config.model.input.tiles.size, config.model.input.tiles.scale, config.augment.crop) == (256, 0.7, None)
    assert tuned(survey(), tiled, "model.input.short_side=320").model.input.tiles is None


def test_a_trained_models_anchors_are_only_added_to():
    trained = {"input": {"short_side": 480}, "rpn": {"anchors": {"ratios": [0.25, 1]}}}
    wide, tall, tiny = (tuned(survey(side=side), trained).model.rpn.anchors for side in [(200, 20), (20, 200), (9, 9)])
    assert (wide.ratios, tall.ratios) == ((0.25, 1), (0.25, 1, 5))
    assert (wide.sizes[0], tiny.sizes[0], tiny.sizes[-1]) == ((32,), (16, 32), (256, 512))


def test_a_trained_head_stays_only_if_the_labels_can_train_it():
    both = {"mask_head": {}, "keypoint_head": {}}
    masks, points = tuned(survey(), both).model, tuned(survey(masked_share=0, keypoint_share=0.1), both).model
    assert masks.mask_head and not masks.keypoint_head
    assert points.keypoint_head and not points.mask_head


def test_the_labels_choose_the_task_and_the_device_the_weights():
    on_cpu, on_gpus = chosen(survey()), chosen(survey(masked_share=0.1), gpu=24, processes=2)
    assert on_cpu.model.mask_head and on_cpu.model.backbone.weights == "facebook/dinov2-small"
    assert not on_gpus.model.mask_head and on_gpus.model.weights == "torchvision/fasterrcnn_resnet50_fpn_v2"
    assert (on_cpu.train.batch_size, on_gpus.train.batch_size) == (2, 8)


def test_small_objects_get_more_pixels_then_smaller_anchors_then_tiles():
    large, small, tiny = (chosen(survey(side=(side, side))).model for side in (200, 24, 10))
    assert [model.input.short_side for model in (large, small, tiny)] == [320, 480, 480]
    assert [model.rpn.anchors.sizes[0][0] for model in (large, small, tiny)] == [32, 32, 16]
    assert chosen(survey(size=(4000, 6000), side=(48, 48))).model.input.tiles.scale == 0.5
    assert chosen(survey(size=(4000, 6000), side=(400, 400))).model.input.tiles is None


def test_crowded_and_thin_objects():
    config = chosen(survey(side=(200, 20), most_objects=400))
    assert config.model.rpn.test_proposals.model_dump() == {"per_level": 3800, "per_image": 3200}
    assert min(config.model.rpn.anchors.ratios) == 0.2


def test_thin_masks_get_more_pixels_than_their_boxes_ask_for():
    full, thin, none = (survey(mask_areas=np.full(600, area)) for area in (5000.0, 970.0, np.nan))
    assert [chosen(data).model.input.short_side for data in (full, thin, none)] == [320, 448, 320]


@pytest.mark.parametrize("gpu", [None, 16])
def test_rare_classes_are_repeated_within_the_same_budget(gpu):
    even = survey(2000, labels=np.arange(6000) % 2)
    uneven = replace(even, labels=np.maximum(np.arange(6000) // 300 - 10, 0))
    one_class_in_few_images = replace(survey(2000), object_images=np.zeros(6000, int))
    assert [chosen(data, gpu=gpu).data.repeat_threshold for data in (even, uneven)] == [0, 0.3]
    assert chosen(one_class_in_few_images, gpu=gpu).data.repeat_threshold == 0
    assert chosen(uneven, gpu=gpu).train.epochs < chosen(even, gpu=gpu).train.epochs


def test_only_a_cpu_gets_coarse_patches_and_a_run_from_scratch_downloads_nothing():
    assert [chosen(survey(), "model.size=small", gpu=gpu).model.backbone.token_stride for gpu in (None, 16)] == [24, 16]
    scratch = chosen(survey(), "model.size=small", "model.backbone={weights: null, frozen_stages: 0}").model.backbone
    assert (scratch.cnn_weights, scratch.token_stride) == (None, 16)


@pytest.mark.parametrize("gpu", [None, 16])
def test_a_pretrained_vit_gets_a_probe_for_many_classes(gpu):
    def has_probe(classes, *overrides):
        data = survey(labels=np.arange(600) % classes)
        return chosen(data, "model.size=small", *overrides, gpu=gpu).model.backbone.linear_probe

    assert has_probe(10) and not has_probe(3)
    assert not has_probe(10, "model.backbone={weights: null, frozen_stages: 0}")
    assert chosen(survey(labels=np.arange(600) % 10), "model.size=nano", gpu=gpu).model.backbone.type == "resnet"


@pytest.mark.parametrize("gpu", [None, 16])
def test_images_without_an_up_are_rotated_if_each_is_seen_often(gpu):
    few, many = (survey(images, may_be_rotated=lambda: True) for images in (30, 30_000))
    assert [chosen(data, gpu=gpu).augment.rotation for data in (few, many, survey(30))] == [180, 0, 0]
    stated = ["train.max_minutes=30", "train.epochs=3", "augment.rotation=5", "augment.flip=0"]
    assert [chosen(few, one, gpu=gpu).augment.rotation for one in stated] == [180, 0, 5, 0]
    assert chosen(replace(few, keypoint_share=1), gpu=gpu).augment.rotation == 0


def test_more_images_mean_fewer_epochs():
    epochs = [chosen(survey(images)).train.epochs for images in (5, 200, 100_000)]
    assert epochs[0] == 100 and 3 < epochs[1] < 60 and epochs[2] == 1


@pytest.mark.parametrize("gpu", [None, 16])
@pytest.mark.parametrize(
    "override",
    [
        "model.mask_head=null",
        "model.input.short_side=1024",
        "model.input.max_side=200",
        "model.input.tiles.size=256",
        "model.backbone.depth=34",
        "model.backbone.frozen_stages=3",
        "model.size=nano",
        "model.size=large",
        "model.weights=mine.safetensors",
        "augment.crop=null",
        "augment.colour.hue=0",
        "train.optimizer.type=sgd",
        "train.optimizer.type=adamw",
        "train.optimizer.lr=0.01",
        "train.accumulate=3",
        "train.max_steps=7",
        "train.ema=null",
        "model.box_head.positive_iou=0.65",
    ],
)
def test_what_the_user_sets_wins_and_the_rest_fits_it(override, gpu):
    config = chosen(survey(), override, gpu=gpu)
    assert validate(read_overrides([override]).over(ConfigSource(config.model_dump(mode="json")))) == config
    assert (config.train.epochs is None) == ("max_steps" in override)
    assert (config.train.optimizer.lr_batch_size is None) == ("lr=" in override)


@pytest.mark.parametrize("gpu", [None, 16])
def test_a_larger_size_is_a_larger_model_on_any_device(gpu):
    sizes = [chosen(survey(), f"model.size={size}", gpu=gpu) for size in ("nano", "small", "medium", "large")]
    assert [config.model.backbone.weights.partition("/")[2] for config in sizes] == [
        *("resnet18.a1_in1k", "dinov2-small", "dinov2-small", "dinov2-base")
    ]
    assert [config.model.neck.channels for config in sizes] == [64, 64, 128, 256]
    assert [config.model.input.short_side for config in sizes] == [320, 320, 480, 640]
    assert [config.train.max_minutes for config in sizes] == ([None] * 4 if gpu else [10, 19, 60, 240])
    assert all(config.model.weights is None and config.train.optimizer.type == "muon" for config in sizes)


def test_images_are_mixed_where_that_is_possible_and_cheap():
    def mixing(config):
        return config.augment.copy_paste, config.augment.mosaic

    assert mixing(chosen(survey())) == (1, 0.5)
    assert mixing(chosen(survey(masked_share=0), "model.mask_head.convs=2")) == (0, 0.5)
    assert mixing(chosen(survey(side=(300, 300)))) == (1, 0)
    assert mixing(chosen(survey(), "model.input.tiles.size=256")) == mixing(chosen(survey(), gpu=16)) == (0, 0)


def test_only_a_size_has_a_time_limit_and_a_stated_length_lifts_it():
    for override in ("train.epochs=500", "train.max_steps=5", "model.backbone.depth=50", "model.weights=mine.pth"):
        assert chosen(survey(), override).train.max_minutes is None


def test_a_vit_learns_slowly_also_when_it_is_tuned_again():
    first = chosen(survey(), "train.optimizer.lr=0.01")
    again = tuned(survey(), first.model.model_dump(mode="json", exclude={"weights"}))
    for optimizer in (first.train.optimizer, again.train.optimizer):
        assert optimizer.lr * optimizer.backbone_factor == pytest.approx(1e-4, rel=0.01) and optimizer.layer_decay < 1


def test_a_users_backbone_weights_decide_its_depth():
    assert chosen(survey(), "model.backbone.weights=timm/resnet50.a1_in1k").model.backbone.depth == 50


def test_a_run_without_a_config_says_why_and_writes_an_ordinary_one(shapes, tmp_path, caplog):
    caplog.set_level(logging.INFO, "detkit")
    small = ["model.backbone={weights: null, width: 8, norm: gn, frozen_stages: 0}", "model.input.short_side=64"]
    small += ["model.box_head.samples=16", "model.rpn.test_proposals.per_image=20"]
    run = detkit.train(None, shapes, tmp_path, [*small, "model.box_head.max_detections=5", "train.max_steps=2"])
    assert "because 100% of the objects have keypoints" in caplog.text and "expected time: " in caplog.text
    assert "chose model.input.short_side" not in caplog.text
    assert load_config(run.folder / "config.yaml").augment.crop == (64, 64) and "keypoints" in run.metrics


def test_bad_settings_are_still_refused_by_name(tmp_path):
    with pytest.raises(detkit.DetkitError, match=r"model\.input\.short_side cannot be 'big'"):
        detkit.train(None, write_dataset(tmp_path), tmp_path / "run", ["model.input.short_side=big"])
