"""What keeps the labels true comes from the data under every config, unless the user sets the key."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest

from detkit.api.check import inspect
from detkit.config.resolver import dump_config
from detkit.data.mirrors import character_classes
from tests.helpers import prepare, training_batches, write_image

EVERY_WAY = [None, "small", "quickstart", "mask_rcnn_r50_fpn", "finetune_faster_rcnn"]


def labels(classes=("a thing",), boxes=((10, 10, 60, 60),), size=(320, 320), keypoints=(), name="train.json"):
    """A COCO file with an image for each class, and in each image these boxes."""
    images = [{"id": id, "file_name": f"{id}.png", "height": size[0], "width": size[1]} for id in range(len(classes))]
    objects = [
        {"image_id": id, "category_id": id, "bbox": box, "keypoints": [box[0] + 1, box[1] + 1, 2] * len(keypoints)}
        for id, box in itertools.product(range(len(classes)), boxes)
    ]
    categories = [{"id": id, "name": name, "keypoints": keypoints} for id, name in enumerate(classes)]
    Path(name).write_text(json.dumps({"images": images, "annotations": objects, "categories": categories}))
    return name


def fitted(data, config, *overrides):
    """The config that a run would have, and the level of each finding."""
    inspection = inspect(data, labels_only=True, config=config, overrides=overrides)
    return inspection.config, {finding.code: finding.level for finding in inspection.findings}


@pytest.mark.parametrize("config", EVERY_WAY)
@pytest.mark.parametrize(
    ("classes", "flip", "swaps"),
    [
        (["arrow_left", "arrow_right", "stop"], 0.5, (("arrow_left", "arrow_right"),)),
        (["heading west", "heading east"], 0.5, (("heading west", "heading east"),)),
        (["左转", "右转"], 0.5, (("左转", "右转"),)),
        (["left hand", "right hand", "left foot"], 0, ()),
        (["turn_right", "stop"], 0, ()),
        (["kidney_L", "kidney_R", "lung_L"], 0, ()),
        (["left_left", "left_right", "right_right"], 0, ()),
        (["b", "d", "p", "q"], 0, ()),
        (["size L", "traffic light", "upright"], 0.5, ()),
    ],
)
def test_a_flip_swaps_sided_classes_or_is_off_where_that_is_not_enough(config, classes, flip, swaps):
    settings, found = fitted(labels(classes), config)
    assert (settings.augment.flip, settings.augment.swap_classes) == (flip, swaps)
    assert "unsafe_flip" not in found and ("repaired" in found.values()) == (not flip or bool(swaps))


@pytest.mark.parametrize(
    "names",
    ["0 1 2", "B D plate", "digit_2 digit_5", "( )", "two five", "speed-limit-30 speed-limit-50", "ж я", "10H KS"],
)
def test_characters_are_known_however_they_are_named(names):
    assert character_classes(names.split()) == [name for name in names.split() if name != "plate"]


@pytest.mark.parametrize("names", ["0", "cat dog", "猫 狗", "CD4 CD8", "class_1 class_2", "number_plate letter_box"])
def test_other_names_are_no_characters(names):
    assert character_classes(names.split()) == []


def test_the_numbers_of_unnamed_classes_are_no_digits():
    write_image(Path("set/images/a.png"))
    Path("set/labels").mkdir()
    Path("set/labels/a.txt").write_text("0 0.3 0.3 0.2 0.2\n1 0.7 0.7 0.2 0.2")
    assert fitted("set", None)[0].augment.flip == 0.5
    Path("set/classes.txt").write_text("2\n5")
    assert fitted("set", None)[0].augment.flip == 0


@pytest.mark.parametrize(
    ("classes", "override", "flip", "swaps", "warns"),
    [
        (["right whale"], "augment.flip=0.5", 0.5, (), True),
        (["b", "d"], "augment.flip=0.3", 0.3, (), True),
        (["b", "d"], "augment.swap_classes=[[b, d]]", 0.5, (("b", "d"),), False),
        (["left", "right"], "augment.flip=0.5", 0.5, (("left", "right"),), False),
        (["left", "right"], "augment.flip=0", 0, (), False),
        (["left", "right"], "augment.swap_classes=[]", 0.5, (), True),
        (["left", "right"], "augment.vertical_flip=0.5", 0, (), True),
    ],
)
def test_what_the_user_says_of_flips_stays(classes, override, flip, swaps, warns):
    settings, found = fitted(labels(classes), "quickstart", override)
    assert (settings.augment.flip, settings.augment.swap_classes, "unsafe_flip" in found) == (flip, swaps, warns)


@pytest.mark.parametrize("config", [None, "keypoint_rcnn_r18_small"])
def test_keypoints_are_flipped_only_if_their_mirror_images_are_known(config):
    def flip(names, *overrides):
        return fitted(labels(keypoints=names), config, *overrides)[0].augment.flip

    assert flip(["p1", "p2"]) == flip(["left_eye", "right_eye", "left_ear"]) == 0
    assert flip(["left_eye", "right_eye", "nose"]) == 0.5
    assert flip(["p1", "p2"], "augment.swap_keypoints=[[p1, p2]]") == 0.5
    assert flip(["cap", "tip"], "augment.swap_keypoints=[]") == 0.5


def test_a_runs_config_is_fitted_again_to_other_data_but_not_to_its_own():
    arrows = str(Path(labels(["left", "right"], name="arrows.json")).absolute())
    Path("config.yaml").write_text(dump_config(fitted(arrows, "faster_rcnn_r18_small")[0]))
    augment = fitted(labels(["b", "d"]), "config.yaml")[0].augment
    assert (augment.flip, augment.swap_classes) == (0, ())

    letters = str(Path("train.json").absolute())
    Path("config.yaml").write_text(dump_config(fitted(letters, "faster_rcnn_r18_small", "augment.flip=0.5")[0]))
    assert fitted(letters, "config.yaml")[0].augment.flip == 0.5


@pytest.mark.parametrize(("degrees", "inherited"), [(180, 0), (10, 10)])
def test_other_data_does_not_inherit_that_the_images_have_no_up(degrees, inherited):
    worms = str(Path(labels(["worm"], name="worms.json")).absolute())
    Path("config.yaml").write_text(dump_config(fitted(worms, "small", f"augment.rotation={degrees}")[0]))
    assert fitted(labels(["6", "9"]), "config.yaml")[0].augment.rotation == inherited
    assert fitted(worms, "config.yaml")[0].augment.rotation == degrees


@pytest.mark.parametrize("config", EVERY_WAY)
def test_the_caps_leave_room_for_the_fullest_image(config):
    data = labels(boxes=[(20 * (i % 16), 20 * (i // 16), 18, 18) for i in range(159)])
    settings, found = fitted(data, config)
    proposals = settings.model.rpn.test_proposals
    assert settings.model.box_head.max_detections == 200 and found["crowded_image"] == "repaired"
    assert proposals.per_level >= 16 * 159 and proposals.per_image >= 8 * 159

    settings, found = fitted(data, config, "model.box_head.max_detections=120")
    assert settings.model.box_head.max_detections == 120 and found["low_detection_cap"] == "warning"


def test_the_classic_recipe_keeps_its_caps_on_images_as_full_as_cocos():
    data = labels(boxes=[(20 * (i % 16), 20 * (i // 16), 18, 18) for i in range(93)])
    model = fitted(data, "mask_rcnn_r50_fpn")[0].model
    assert (model.box_head.max_detections, *model.rpn.test_proposals.model_dump().values()) == (100, 1000, 1000)


@pytest.mark.parametrize(("size", "box"), [((320, 960), (80, 60, 800, 200)), ((960, 320), (60, 80, 200, 800))])
def test_long_objects_are_seen_whole(size, box):
    write_image(Path("0.png"), size=size)
    config, _ = fitted(labels(boxes=[box], size=size), None, "data.val_fraction=0", "train.batch_size=1")
    batches = training_batches(prepare(config), config)
    boxes = np.concatenate([batches.samples(step)[0][0].instances.boxes for step in range(6)])
    sides = np.sort(boxes[:, 2:] - boxes[:, :2])
    assert np.isclose(sides[:, 1] / sides[:, 0], 4, rtol=0.02).sum() >= 5


def test_a_shipped_crop_is_enlarged_for_one_long_class_and_a_stated_one_is_not():
    data = labels(["wire", "bolt"], boxes=[(y, y, 950, 20) for y in (0, 20, 40)], size=(1000, 1000))
    large = ["model.input={short_side: 1200, max_side: 1200}"]
    settings, found = fitted(data, "mask_rcnn_r50_fpn_lsj", *large)
    assert settings.augment.crop == (1024, 1504) and found["objects_exceed_crop"] == "repaired"
    assert fitted(data, "mask_rcnn_r50_fpn_lsj", *large, "augment.crop=[512, 512]")[0].augment.crop == (512, 512)
