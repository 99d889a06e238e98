"""A run learns from no image that it is scored on."""

import numpy as np
import pytest
import torch
from PIL import Image

import detkit
from detkit.config.resolver import load_config
from detkit.data.interop.own_dataset import OwnDatasets
from detkit.data.preparation import accept_training_data, check_training_data, read_training_data
from tests.data.leaky import names, picture, pictures, write_every_leak, write_split
from tests.helpers import findings


def splits_of(data, *overrides, own=None):
    return check_training_data(load_config("quickstart", ["model.mask_head=null", *overrides], data), own)


def test_copies_of_validation_and_test_images_are_left_out_of_training(tmp_path, caplog):
    write_split(tmp_path, "train", pictures(range(7)))
    flipped = picture(2).transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    write_split(tmp_path, "val", {"a.bmp": picture(0), "b.jpg": picture(1), "c.png": flipped, "d.bmp": picture(9)})
    write_split(tmp_path, "test", {"e.jpg": picture(3).resize((128, 96))})

    splits = splits_of(tmp_path)
    assert names(splits.train) == {"4.bmp", "5.bmp", "6.bmp"} and len(splits.truth.images) == 4
    assert "1.bmp) is val/b.jpg" in caplog.text
    found = findings(tmp_path)["image_in_two_splits"]
    assert (found["level"], found["count"]) == ("repaired", 4)
    assert len(splits_of(tmp_path, "data.allow_leaks=true").train.images) == 7

    (tmp_path / "test.json").write_text((tmp_path / "test.json").read_text().replace("e.jpg", "lost.jpg"))
    assert len(splits_of(tmp_path).train.images) == 4  # a fault in the test split stops no run


def test_the_other_frames_of_a_scored_video_are_left_out(tmp_path):
    write_split(tmp_path, "train", pictures(range(2), "a_frame{}.bmp") | pictures([3, 4], "b_frame{}.bmp"))
    write_split(tmp_path, "val", pictures([7], "a_frame{}.bmp"))
    assert names(splits_of(tmp_path).train) == {"b_frame3.bmp", "b_frame4.bmp"}
    assert len(splits_of(tmp_path, "data.group_related=false").train.images) == 4


@pytest.mark.parametrize("name", ["frame_{:04}.bmp", "clip_mp4-{0}_jpg.rf.{0}a.bmp"])
def test_a_single_video_may_be_cut_in_two_but_not_split_at_random(name, tmp_path, caplog):
    write_split(tmp_path, "train", pictures(range(8), name) | pictures([50]))
    write_split(tmp_path, "val", pictures([8, 9], name))
    assert len(splits_of(tmp_path).train.images) == 9 and "related_images_parted" in caplog.text

    write_split(tmp_path, "train", pictures([0, 1, 3, 4, 5, 6, 8, 9], name) | pictures([50]))
    write_split(tmp_path, "val", pictures([2, 7], name))
    with pytest.raises(detkit.DetkitError, match=r"(?s)8 of the 9 training images.*data.group_related=false"):
        splits_of(tmp_path)


def test_the_augmented_copies_of_a_renamed_photo_are_left_out_too(tmp_path):
    copies = {"cat_jpg.rf.1.bmp": picture(0), "cat_jpg.rf.2.bmp": picture(0).rotate(12)}
    write_split(tmp_path, "train", copies | pictures([1, 2]))
    write_split(tmp_path, "val", {"upload_jpg.rf.3.jpg": picture(0)})
    assert names(splits_of(tmp_path).train) == {"1.bmp", "2.bmp"}


def camera_frames(seeds):
    """One textured scene with a sensor's noise. Frames with an odd seed show a small object."""
    frames = {}
    for seed in seeds:
        pixels = np.asarray(picture(0)) * 0.5 + np.random.default_rng(seed).normal(20, 1, (48, 64, 3))
        pixels[20:24, 2 * seed : 2 * seed + 4] += 60 * (seed % 2)
        frames[f"{seed}.bmp"] = Image.fromarray(pixels.astype(np.uint8))
    return frames


def test_a_fixed_camera_loses_no_frames_and_holds_out_a_usual_share(tmp_path):
    train, val = camera_frames(range(20)), camera_frames(range(20, 24))
    empty = [f"{seed}.bmp" for seed in range(0, 24, 2)]
    write_split(tmp_path, "train", train, empty=empty)
    assert {len(splits_of(tmp_path, f"data.split_seed={seed}").val.images) for seed in range(6)} == {3}
    write_split(tmp_path, "val", val, empty=empty)
    assert names(splits_of(tmp_path).train) == set(train)


@pytest.mark.parametrize(("scored", "lost"), [(range(4), "'cat', 'rare'"), ([0], "'rare'")])
def test_it_is_refused_if_a_class_would_not_be_trained(scored, lost, tmp_path):
    write_split(tmp_path, "train", pictures(range(4)), rare=["0.bmp"])
    write_split(tmp_path, "val", pictures(scored, "{}.jpg"), rare=["0.jpg"])
    with pytest.raises(detkit.DetkitError, match=rf"(?s)no training image of {lost} would.*data.allow_leaks=true"):
        splits_of(tmp_path)
    assert len(splits_of(tmp_path, "data.allow_leaks=true").train.images) == 4


@pytest.mark.parametrize("seed", range(4))
def test_the_hold_out_parts_no_copies_and_no_video_and_has_each_class(seed, tmp_path):
    overrides = ["model.mask_head=null", f"data.split_seed={seed}", "data.val_fraction=0.3"]
    config = load_config("quickstart", overrides, write_every_leak(tmp_path))
    splits = check_training_data(config)
    held = names(splits.val)
    assert "7.bmp" not in held | names(splits.train) and len(splits.val.classes()) == len(splits.classes) == 2
    assert all((f"{number}.bmp" in held) == (f"copy{number}.ppm" in held) for number in range(6))
    assert sum(name.startswith("clip") for name in held) in (0, 6)

    resumed = accept_training_data(read_training_data(config), config, (), splits.seen)
    assert (resumed.fingerprints, resumed.seen) == (splits.fingerprints, splits.seen)


def test_a_dataset_loses_the_copies_of_its_validation_items():
    def items(arrays):
        target = {"boxes": torch.tensor([[4.0, 4, 30, 30]]), "labels": torch.tensor([1])}
        return [(pixels, target) for pixels in arrays]

    arrays = [np.asarray(picture(seed)) for seed in range(5)]
    own = OwnDatasets(items(arrays[:4]), items([arrays[0], arrays[2][::-1], arrays[4]]), ["cat"])
    assert [image.id for image in splits_of((), own=own).train.images] == [1, 3]


def test_fine_tuning_scores_nothing_that_the_first_weights_have_learnt(tmp_path):
    first = splits_of(write_split(tmp_path / "first", "train", pictures(range(10))), "data.val_fraction=0")

    def tuned(folder, seen):
        config = load_config("quickstart", ["model.mask_head=null", "data.val_fraction=0.3"], folder)
        return accept_training_data(read_training_data(config), config, (), seen)

    second = tuned(write_split(tmp_path / "more", "train", pictures(range(5, 13))), first.seen)
    assert len(second.val.images) == 2 and names(second.val) < {"10.bmp", "11.bmp", "12.bmp"}

    other = write_split(tmp_path / "other", "train", pictures([30, 31]))
    write_split(other, "val", pictures([0, 32]) | pictures([1], "{}.jpg"))
    assert names(tuned(other, second.seen).truth) == {"32.bmp"}
    write_split(other, "val", pictures([0, 1]))
    with pytest.raises(detkit.DetkitError, match="have learnt from every image"):
        tuned(other, second.seen)


def test_convert_keeps_an_image_that_is_in_two_splits(tmp_path):
    data = write_split(tmp_path / "data", "train", pictures(range(2)))
    write_split(data, "val", pictures(range(2), "{}.jpg"))
    detkit.convert(data, tmp_path / "out")
    assert [split["images"] for split in detkit.check(tmp_path / "out")["splits"].values()] == [2, 2]
