"""YOLO's settings, and what the numbers in its rows are taken for."""

import numpy as np
import pytest

import detkit
from detkit.api.check import inspect
from detkit.config.data import DataConfig
from detkit.config.resolver import load_config
from detkit.data.findings import Findings
from detkit.data.formats.common.outlines import rotated_rectangle
from detkit.data.formats.label_files import LabelFiles
from detkit.data.formats.readers import read_labels
from detkit.data.formats.yolo import Columns, columns_of
from detkit.data.formats.yolo_settings import read_name_list, read_yaml
from detkit.data.merge import merge
from tests.data.writers import write_text
from tests.helpers import findings, prepare, training_batches, write_image

HEAD = ["model.keypoint_head={convs: 1, channels: 8}", "model.mask_head=null", "data.val_fraction=0"]
BOX = "0 0.5 0.5 0.5 0.5"  # 16, 12, 32, 24 in pixels
POSE = f"{BOX} 0.25 0.25 2 0.75 0.25 1 0.5 0.75 2"


def write_rows(folder, rows, settings=""):
    write_image(folder / "images/a.jpg")
    write_text(folder / "labels/a.txt", rows)
    write_text(folder / "data.yaml", f"train: images\nnames: [cat, dog]\n{settings}")
    return folder


def settings_of(text, folder):
    write_text(folder / "data.yaml", text)
    return read_yaml(folder / "data.yaml")


@pytest.mark.parametrize(
    "names",
    [
        "[no, on, 01, 1.5]",
        "{0: no, 1: on, 2: 01, 3: 1.5}\nnc: 4.0",
        "{'0': no, 1: on, 02: '01', 3: 1.5}",
        "\n- 0: no\n- 1: on\n- 2: 01\n- 3: 1.5",
    ],
)
def test_names_stay_as_they_were_typed(names, tmp_path):
    assert settings_of(f"names: {names}", tmp_path).names == {0: "no", 1: "on", 2: "01", 3: "1.5"}


@pytest.mark.parametrize("key", ["val", "validation", "valid", "Validation"])
def test_splits_are_read_without_names(key, tmp_path):
    settings = settings_of(f"path: ..\ntrain: [a, 2017]\n{key}: b.txt\ntest:", tmp_path)
    assert (settings.root, settings.splits) == ("..", {"train": ("a", "2017"), "val": ("b.txt",)})


@pytest.mark.parametrize(
    "text",
    [
        "task: detect\ndata: data.yaml\nval: true\nname: train\nsplit: val",
        "lr0: 0.01\nfliplr: 0.5",
        "nc: 80\nbackbone: [[-1, 1, Conv]]",
        "data: {train: cats}\ntrain: {epochs: 3}",
        "train: 0.8\nval: 0.2",
        "- a list",
        "{{ broken",
        "",
    ],
)
def test_other_yaml_files_are_no_settings(text, tmp_path):
    assert settings_of(text, tmp_path) is None


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("nc: 3\nnames: [a, b]", "`nc` is 3, but `names` has 2"),
        ("nc: many", "`nc` is 'many'"),
        ("names: [a, b", "not valid YAML"),
        ("train: x\nnames: a b", "`names` is not a list"),
        ("names: [a, null]", "class 1 has no name"),
        ("names: {a: 0}", "a class number in `names` is 'a'"),
        ("nc: 1\nkpt_shape: [17, 4]", "2 or 3"),
        ("nc: 1\nkpt_shape: [1000000000, 3]", "at most 1000"),
        ("nc: 1\nkpt_shape: [2, 3]\nkpt_names: {0: [a]}", "not a list of 2 names"),
    ],
)
def test_bad_settings_are_refused(text, cause, tmp_path):
    with pytest.raises(ValueError, match=f"data.yaml.*{cause}"):
        settings_of(text, tmp_path)


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("\ncat\n\n big dog \n", {0: "cat", 1: "big dog"}),
        ("0 cat\n1\tbig dog", {0: "cat", 1: "big dog"}),
        ("1: 'big dog'\n0: cat", {0: "cat", 1: "big dog"}),
        ("1: cat\n2: dog", {1: "cat", 2: "dog"}),
        ("0 cat\ndog", {0: "0 cat", 1: "dog"}),
        ("1 cent\n2 euro", {0: "1 cent", 1: "2 euro"}),
        ("0\n1", {0: "0", 1: "1"}),
    ],
)
def test_a_list_of_names(text, names, tmp_path):
    write_text(tmp_path / "classes.txt", text)
    assert read_name_list(tmp_path / "classes.txt").names == names


def test_nc_alone_bounds_the_classes_and_a_stated_image_is_used(tmp_path):
    label = write_rows(tmp_path, f"{BOX}\n2{BOX[1:]}") / "labels/a.txt"
    image = tmp_path / "elsewhere/other.png"
    labels = LabelFiles("yolo", label.parent, (label,), settings_of("nc: 2", tmp_path), {label: image})
    found = Findings()
    read = read_labels(labels, DataConfig(), found, needs_keypoints=False).finish()
    assert read.class_counts() == {"0": 1} and "`nc: 2`" in found.errors()[0].examples[0]
    assert (read.images[0].path, read.images[0].file_name) == (image, "other.png")


@pytest.mark.parametrize("row", ["0,0.5,0.5,0.5,0.5", "0, 0.5, 0.5, 0.5, 0.5,", f"# a\n{BOX} # b"])
def test_other_separators_and_comments(row, tmp_path):
    assert inspect(write_rows(tmp_path, row)).repaired["train"].objects.boxes.tolist() == [[16, 12, 32, 24]]


@pytest.mark.parametrize(
    ("points", "settings"),
    [
        ("0.25 0.25 2 0.4 0.4 0", "kpt_shape: [2, 3]"),
        ("0.25 0.25 -1 -1", "kpt_shape: [2, 2]"),
        ("0.25 0.25 0 0", "kpt_shape: [2, 2]"),
        ("0.25 0.25 2.000000 0 0 0", ""),
    ],
)
def test_keypoints_arrive_in_pixels_and_survive_conversion(points, settings, tmp_path):
    folder = write_rows(tmp_path / "set", f"{BOX} {points}\n1{BOX[1:]}", settings)
    assert list(findings(folder)) == [*([] if settings else ["undeclared_keypoints"]), "unpaired_keypoints"]
    for path in (folder, detkit.convert(folder, tmp_path / "out")[0]):
        train = inspect(path).repaired["train"]
        assert train.objects.boxes[0].tolist() == [16, 12, 32, 24] and not train.has_masks()
        assert train.objects.keypoints.tolist() == [[[16, 12, 2], [0, 0, 0]], [[0, 0, 0], [0, 0, 0]]]


@pytest.mark.parametrize(
    ("overrides", "order"), [([], [1, 0, 2]), (["augment.swap_keypoints=[[fore, tail]]"], [2, 1, 0])]
)
def test_flip_idx_decides_the_swap_unless_the_config_does(overrides, order, tmp_path):
    settings = "kpt_shape: [3, 3]\nflip_idx: [1, 0, 2]\nkpt_names: {cat: [fore, aft, tail]}"
    folder = write_rows(tmp_path / "set", POSE, settings)
    assert "unpaired_keypoints" not in findings(folder, overrides=HEAD)
    train = inspect(folder).repaired["train"]
    assert merge([train, train]).skeleton.mirrors == (("fore", "aft"), ("tail", "tail"))

    for path in (folder, detkit.convert(folder, tmp_path / "out")[0]):
        config = load_config("quickstart", [*HEAD, "augment={flip: 1, scale_jitter: [1, 1]}", *overrides], path)
        (sample, *_), *_ = training_batches(prepare(config), config).samples(0)
        fractions = sample.instances.keypoints[0, :, :2] / sample.size[::-1]
        mirrored = np.array([[0.75, 0.25], [0.25, 0.25], [0.5, 0.75]])
        np.testing.assert_allclose(fractions, mirrored[order], atol=0.01)


@pytest.mark.parametrize("order", ["[1, 0]", "[1, 2, 0]", "[1, 2, 3]"])
def test_a_flip_idx_that_makes_no_pairs_is_reported(order, tmp_path):
    found = findings(write_rows(tmp_path, POSE, f"kpt_shape: [3, 3]\nflip_idx: {order}"), overrides=HEAD)
    assert order in found["unusable_flip_idx"]["examples"][0] and "unpaired_keypoints" in found


@pytest.mark.parametrize(
    ("rows", "settings", "code", "cause"),
    [
        (POSE, "kpt_shape: [3, 2]", "bad_entry", "not 10 for a box and the keypoints of `kpt_shape: [3, 2]`"),
        (f"{BOX} 20 30 2", "kpt_shape: [1, 3]", "bad_entry", "in pixels"),
        ("0 32 24 10 10 0.9", "", "bad_entry", "in pixels"),
        (f"{BOX} 0.9", "", "bad_entry", "remove a score"),
        (f"{BOX} 0.9 1", "", "extra_columns", "track id"),
        (f"{BOX} 0.9 7\n0 .1 .1 .5 .1 .5 .5 0.8 8", "", "extra_columns", "track id"),
        ("0 .8 .8 .1 .1 .77 .77 .83 .78", "", "extra_columns", "keypoints"),
    ],
)
def test_rows_that_cannot_be_read_get_their_cause(rows, settings, code, cause, tmp_path):
    found = findings(write_rows(tmp_path, rows, settings))
    assert [finding["code"] for finding in found.values() if finding["level"] == "error"] == [code]
    assert "a.txt" in found[code]["examples"][0] and cause in found[code]["examples"][0]


def test_polygons_can_be_stated(tmp_path):
    write_rows(tmp_path, f"{BOX[:-3]}0.25 0.75 1", "kpt_shape: [0, 0]")
    assert inspect(tmp_path).repaired["train"].objects.boxes.tolist() == [[32, 12, 16, 36]]


def test_a_rotated_box_is_a_mask(tmp_path):
    corners = np.reshape(rotated_rectangle(32, 24, 20, 10, np.arctan2(3, 4)), (4, 2)) / (64, 48)
    write_rows(tmp_path, "0 " + " ".join(map(str, corners.ravel())))
    np.testing.assert_allclose(inspect(tmp_path).repaired["train"].objects.boxes, [[21, 14, 22, 20]], atol=1e-4)
    assert inspect(tmp_path).repaired["train"].has_rotated_boxes()


def random_boxes(random, count=30, largest=0.9):
    sizes = random.uniform(0.05, random.uniform(0.1, largest), (count, 2))
    return random.uniform(sizes / 2, 1 - sizes / 2), sizes


@pytest.mark.parametrize("corners", [3, 4, 5, 8, 19])
def test_polygons_with_equally_many_corners_are_polygons(corners):
    random = np.random.default_rng(corners)
    for count in [3, 30] * 20:
        centres, sizes = random_boxes(random, count)
        angles = (np.arange(corners) + random.uniform(0, 0.9, (count, corners))) * 2 * np.pi / corners
        points = centres[:, None] + np.dstack([np.cos(angles), np.sin(angles)]) * sizes[:, None] / 2
        assert columns_of(points.reshape(count, -1).tolist()) is Columns.POLYGON


@pytest.mark.parametrize("keypoints", [1, 2, 4, 12, 17])
def test_keypoints_without_visibility_are_no_polygons(keypoints):
    random = np.random.default_rng(keypoints)
    for _ in range(20):
        centres, sizes = random_boxes(random, largest=0.9 if keypoints > 1 else 0.5)
        points = centres[:, None] + random.uniform(-0.5, 0.5, (30, keypoints, 2)) * sizes[:, None]
        assert columns_of(np.c_[centres, sizes, points.reshape(30, -1)].tolist()) is Columns.LIKELY_KEYPOINTS
