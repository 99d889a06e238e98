"""The copies of a photo and the frames of a video stay on one side of a split."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageEnhance

from detkit.config.data import DataConfig
from detkit.config.resolver import load_config, validate_stored
from detkit.data.annotations import ImageEntry
from detkit.data.findings import Findings
from detkit.data.formats.common.builder import Builder, Entry
from detkit.data.holdout import choose_held_out
from detkit.data.preparation import check_training_data
from tests.helpers import findings, write_image

RELATED = [
    "photo{group}x_jpg.rf.{hash}.jpg",
    "{group}_png_jpg.rf.{hash}.jpg",
    "walk-{group}-_MOV-{number}_jpg.rf.{hash}.jpg",
    "clip_{group}/frame_{number:06}.PNG",
    "cam{group}\\frame{number}.jpg",
    "street{group}_frame{number}.jpg",
    "video{group}_{number:04}.jpg",
    "IMG_40{group}.mp4/IMG_40{group}_{number:06}.jpg",
    "well/stack {group}.tif/stack {group}_{number:06}.tif",
    "b1c81faa-3df172{group:02}-{number:07}.jpg",
]
UNRELATED = ["IMG_{:04}.jpg", "{:012}.jpg", "BloodImage_{:05}.jpg", "wireframe_{}.png", "image_jpg.rf.{:032x}.jpg"]


def named(pattern, group, number):
    return pattern.format(group=group, number=number, hash=hashlib.md5(f"{group} {number}".encode()).hexdigest())


def hold_out(names, classes=None, digests=None, **settings):
    """Which of the images are held out, and the codes of the findings."""
    config = DataConfig(**settings)
    found = Findings()
    builder = Builder(Path("train.json"), config, found)
    for id, name in enumerate(names):
        builder.add_image(ImageEntry(id, name, (9, 9), builder.path, digest=str(digests[id] if digests else id)))
        category = builder.category_named(classes[id] if classes else "cat")
        builder.add_object(Entry(id, id, category, (1, 1, 5, 5)))
    return choose_held_out(builder.finish(), config, found, read=None), [finding.code for finding in found]


@pytest.mark.parametrize("pattern", RELATED)
@pytest.mark.parametrize("seed", range(3))
def test_related_images_are_held_out_together(pattern, seed):
    sizes = np.random.default_rng(seed).integers(1, 12, 30)
    names = [named(pattern, group, number) for group, size in enumerate(sizes) for number in range(size)]
    held, codes = hold_out(names, split_seed=seed)
    assert all(own.all() or not own.any() for own in np.split(held, sizes.cumsum()))
    assert 0.12 < held.mean() < 0.19 and not codes


@pytest.mark.parametrize("pattern", UNRELATED)
def test_other_images_are_ranked_by_their_content_alone(pattern):
    held, codes = hold_out([pattern.format(number) for number in range(40)])
    ranked = sorted(range(40), key=lambda id: hashlib.sha256(f"0 {id}".encode()).digest())
    assert set(np.flatnonzero(held)) == set(ranked[:6]) and not codes


@pytest.mark.parametrize("pattern", ["frame_{number}.jpg", "a_mp4-{number}_jpg.rf.{hash}.jpg"])
def test_a_single_video_gives_one_stretch(pattern):
    numbers = np.random.default_rng(0).permutation(100)
    starts = set()
    for seed in range(4):
        held, codes = hold_out([named(pattern, 0, number) for number in numbers], split_seed=seed)
        frames = sorted(numbers[held])
        assert frames == list(range(frames[0], frames[0] + 15)) and codes == ["related_images_parted"]
        starts.add(frames[0])
    assert len(starts) > 1


def test_few_videos_are_whole_unless_each_has_its_own_class():
    names = [f"{video}_frame{number}.jpg" for video in "abc" for number in range(40)]
    held, codes = hold_out(names)
    assert sorted(held.reshape(3, 40).sum(1)) == [0, 0, 40] and not codes

    held, codes = hold_out(names, classes=[name[0] for name in names])
    assert held.reshape(3, 40).sum(1).tolist() == [6, 6, 6] and codes == ["related_images_parted"]


def test_a_black_frame_does_not_make_all_videos_one():
    names = [f"v{video}_frame{number}.jpg" for video in range(14) for number in range(20)]
    digests = [id if id % 20 else "black" for id in range(len(names))]
    held, codes = hold_out(names, digests=digests)
    by_video = held.reshape(14, 20)
    assert len(set(by_video[:, 0])) == 1 and set(by_video[:, 1:].sum(1)) == {0, 19} and not codes


def test_the_copies_of_one_photo_are_parted_only_by_the_first_rules():
    names = [named(RELATED[0], 0, number) for number in range(6)]
    assert not hold_out(names)[0].any()
    held, codes = hold_out(names, split_version=1)
    assert held.sum() == 1 and codes == ["related_images_parted"]


@pytest.mark.parametrize("pattern", ["{group}_{number}.jpg", "v{group}_frame{number}.jpg"])
@pytest.mark.parametrize("seed", range(3))
def test_each_class_is_held_out_if_training_keeps_it_too(pattern, seed):
    names = [named(pattern, group, number) for group in range(20) for number in range(4)]
    classes = np.array(["common"] * 80, object)
    classes[[0, 4]], classes[[8, 12]], classes[16] = "rare", "scarce", "single"
    held, _ = hold_out(names, list(classes), split_seed=seed)
    assert set(classes[held]) == {"common", "rare", "scarce"} and set(classes[~held]) == set(classes)
    assert held.sum() == 12


def test_a_stored_config_without_the_key_keeps_its_split():
    stored = load_config("quickstart").model_dump(mode="json")
    assert validate_stored(stored).data.group_related
    stored["version"] = 1
    del stored["data"]["group_related"]
    assert not validate_stored(stored).data.group_related

    held, _ = hold_out([f"frame_{number}.jpg" for number in range(40)], group_related=False)
    assert (held == hold_out([f"{number}.jpg" for number in range(40)])[0]).all()


def write_split(folder, split, names, image_folder=None, **fields):
    rows = []
    for id, name in enumerate(names):
        path = folder / (image_folder or split) / name
        write_image(path, seed=list(f"{split}/{name}".encode()))
        rows.append({"id": id, "file_name": str(path.relative_to(folder)), "width": 64, "height": 48} | fields)
    objects = [{"id": id, "image_id": id, "category_id": 1, "bbox": [4, 4, 30, 20]} for id in range(len(names))]
    document = {"images": rows, "annotations": objects, "categories": [{"id": 1, "name": "cat"}]}
    (folder / f"{split}.json").write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("train", "val", "is_shared"),
    [
        ("cat_jpg.rf.1a.jpg", "cat_jpg.rf.2b.jpg", True),
        ("cat_jpg.rf.1a.jpg", "dog_jpg.rf.2b.jpg", False),
        ("image_jpg.rf.1a.jpg", "image_jpg.rf.2b.jpg", False),
        ("0001_jpg.rf.1a.jpg", "0001_jpg.rf.2b.jpg", False),
        ("a_mp4-1_jpg.rf.1a.jpg", "a_mp4-2_jpg.rf.2b.jpg", True),
        ("a_mp4-1_jpg.rf.1a.jpg", "b_mp4-2_jpg.rf.2b.jpg", False),
        ("a/frame_1.jpg", "a/frame_2.jpg", True),
        ("a/frame_1.jpg", "b/frame_2.jpg", False),
        ("a.mp4/a_000001.jpg", "a.mp4/a_000002.jpg", True),
        ("frame_1.jpg", "frame_1.jpg", False),
        ("IMG_0001.jpg", "IMG_0002.jpg", False),
    ],
)
def test_the_users_own_splits(train, val, is_shared, tmp_path):
    write_split(tmp_path, "train", [train, "other.jpg"])
    write_split(tmp_path, "val", [val])
    assert ("related_images_in_two_splits" in findings(tmp_path)) == is_shared


def test_a_common_name_counts_if_the_pixels_agree(tmp_path):
    write_split(tmp_path, "train", ["1_jpg.rf.1a.jpg", "other.jpg"])
    write_split(tmp_path, "val", ["1_jpg.rf.2b.jpg"])
    with Image.open(tmp_path / "train/1_jpg.rf.1a.jpg") as photo:
        flipped = photo.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    ImageEnhance.Brightness(flipped).enhance(0.7).save(tmp_path / "val/1_jpg.rf.2b.jpg")
    assert "1_jpg.rf.1a.jpg" in findings(tmp_path)["related_images_in_two_splits"]["examples"][0]


@pytest.mark.parametrize("image_folder", ["images", None])
def test_a_video_id_is_shared_only_within_a_folder(image_folder, tmp_path):
    write_split(tmp_path, "train", ["1.jpg"], image_folder, video_id=1)
    write_split(tmp_path, "val", ["2.jpg"], image_folder, video_id=1)
    assert ("related_images_parted" in findings(tmp_path)) == bool(image_folder)
    assert not findings(tmp_path, overrides=["data.group_related=false"])


def test_a_run_on_one_video_is_told_once(tmp_path, caplog):
    write_split(tmp_path, "train", [f"{number}.jpg" for number in range(14)], video_id=7)
    splits = check_training_data(load_config("quickstart", ["model.mask_head=null"], tmp_path))
    first, second = (image.id for image in splits.val.images)
    assert second == first + 1
    assert "related_images_parted" in caplog.text and "related_images_in_two_splits" not in caplog.text
