"""Masks whose values are classes give an object for each blob, and those whose values are ids one for each value."""

import numpy as np
import pytest
from PIL import Image

from detkit.api.check import inspect
from detkit.config.migration import KEPT_BY_FORMAT_1_RUNS
from tests.data.formats.test_mask_images import SIZE, paint, save
from tests.data.writers import write_text

A, B, C, D = (4, 6, 20, 20), (90, 8, 24, 18), (40, 60, 22, 22), (100, 64, 16, 20)
RED, GREEN, BLUE, BLACK = (200, 0, 0), (0, 200, 0), (0, 0, 200), (0, 0, 0)
AS_RELEASED = [f"{key}={KEPT_BY_FORMAT_1_RUNS[key]}" for key in ("data.mask_values", "data.grouped_points")]


def photo(path):
    noise = np.random.default_rng(list(path.as_posix().encode()[-24:])).integers(0, 256, (*SIZE, 3), np.uint8)
    save(path, noise)


def dataset(root, *masks, folder="masks", split="", suffix="png"):
    for number, mask in enumerate(masks):
        photo(root / "images" / split / f"{number}.jpg")
        save(root / folder / split / f"{number}.{suffix}", mask)
    return root


def read(path, *overrides, split="train", images=None):
    """Each image's classes and boxes in a split, and the codes of the findings."""
    inspection = inspect(path, images, overrides=overrides)
    inspection.findings.refuse_errors()
    annotations = inspection.written[split]
    rows = {image.id: [] for image in annotations.images}
    for image, entry in annotations.entries():
        rows[image.id].append((annotations.categories[entry.category], tuple(map(round, entry.box))))
    return [sorted(own) for own in rows.values()], {finding.code for finding in inspection.findings}


def named(name, *boxes):
    return sorted((name, box) for box in boxes)


@pytest.mark.parametrize(("value", "suffix"), [(1, "png"), (255, "png"), (RED, "png"), (255, "jpg")], ids=str)
def test_each_blob_of_a_binary_mask_is_an_object_but_a_speck_is_not(value, suffix, tmp_path):
    blobs = [(value, box) for box in (A, B, C, (70, 40, 1, 1), (20, 85, 2, 3))]
    masks = [paint(*some, background=np.zeros_like(value)) for some in (blobs, blobs[:1])]
    rows, codes = read(dataset(tmp_path, *masks, suffix=suffix))
    assert rows == [named("object", A, B, C), named("object", A)]
    assert {"class_valued_masks", "not_an_object"} <= codes

    for overrides in (["data.mask_values=ids"], AS_RELEASED):
        assert read(tmp_path, *overrides)[0] == [named("object", (4, 6, 110, 82)), named("object", A)]


def test_dots_are_objects_where_all_are_that_small(tmp_path):
    dots = [(x, 9, 2, 2) for x in (5, 30, 70)]
    assert read(dataset(tmp_path, paint(*((255, dot) for dot in dots))))[0] == [named("object", *dots)]


@pytest.mark.parametrize(
    ("values", "file", "text", "names"),
    [
        ((1, 2), None, None, ("1", "2")),
        ((128, 255), None, None, ("128", "255")),
        ((RED, GREEN), None, None, ("200_0_0", "0_200_0")),
        ((1, 2), "classes.txt", "_background_\ncat\ndog", ("cat", "dog")),
        ((1, 2), "classes.txt", "cat\ndog", ("cat", "dog")),
        ((1, 2), "classes.txt", "road\ncat\ndog", ("1", "2")),
        ((1, 2), "_classes.csv", "Pixel Value, Class\n0, background\n1, cat\n2, dog", ("cat", "dog")),
        ((1, 2), "_classes.csv", 'Pets;\n"Value";"Class"\n0;bg;\n;\n"1";"cat";x\n2.0;dog', ("cat", "dog")),
        ((1, 2), "_classes.csv", "Class,Value\ncat,1", ("1", "2")),
        ((RED, GREEN), "labelmap.txt", "# x\nbackground:0,0,0::\ndog:0, 200, 0::\ncat:200,0,0::", ("cat", "dog")),
    ],
)
def test_values_that_are_classes_are_so_in_every_split(values, file, text, names, tmp_path):
    (one, two), background = values, np.zeros_like(values[0])
    dataset(tmp_path, *[paint((one, A), (one, B), (two, C), background=background)] * 2, split="train")
    dataset(tmp_path, paint((two, D), background=background), split="val")
    if file:
        write_text(tmp_path / file, text)
    rows, codes = read(tmp_path)
    assert rows == [sorted(named(names[0], A, B) + named(names[1], C))] * 2
    assert ("unnamed_classes" in codes) == (names[0] != "cat")
    assert read(tmp_path, split="val")[0] == [named(names[1], D)]
    assert read(tmp_path, f"data.rename_classes.{names[1]}=fox", split="val")[0] == [named("fox", D)]


@pytest.mark.parametrize("hider", [(2, (14, 0, 60, 40)), (0, (30, 0, 4, 40))], ids=["an object", "a pole"])
def test_an_id_in_two_pieces_stays_one_object(hider, tmp_path):
    whole = (4, 6, 80, 20)
    rows, codes = read(dataset(tmp_path, *[paint((1, whole), hider, (3, C))] * 3))
    assert rows == [named("object", whole, C, *([hider[1]] if hider[0] else []))] * 3
    assert codes == {"unnamed_classes"}
    assert len(read(tmp_path, "data.mask_values=classes")[0][0]) == len(rows[0]) + 1


def test_ids_that_count_up_are_ids_although_one_lies_in_two_places(tmp_path):
    masks = [paint((1, A), (1, B)), paint((1, A), (2, B)), paint((1, A), (2, B), (3, C))]
    rows, codes = read(dataset(tmp_path, *masks))
    assert [len(own) for own in rows] == [1, 2, 3] and "one_id_many_blobs" in codes


def test_a_choice_of_one_value_for_each_mask_is_a_class(tmp_path):
    rows, _ = read(dataset(tmp_path, *[paint((value, A)) for value in (1, 2, 2, 1)]))
    assert rows == [named(name, A) for name in "1221"]


def test_many_classes_are_no_ids(tmp_path):
    masks = [paint((value, A), (value, B), (value + 20, C)) for value in range(1, 19)]
    assert read(dataset(tmp_path, *masks))[0][0] == named("1", A, B) + named("21", C)


@pytest.mark.parametrize(
    ("masks", "names", "counts"),
    [
        ([paint((1, A), (1, B), (2, C)), paint((1, A), (2, C)), paint((1, A), (2, B))], "", {"ids": 6, "classes": 7}),
        ([paint((1, A)), paint((1, A), (2, B)), paint((1, A), (2, B), (3, C))], "a\nb\nc", {"ids": 6, "classes": 6}),
    ],
    ids=["a few blobs apart", "named values that count up"],
)
def test_values_that_may_be_ids_or_classes_are_refused_until_the_user_chooses(masks, names, counts, tmp_path):
    write_text(dataset(tmp_path, *masks) / "classes.txt", names)
    assert [finding.code for finding in inspect(tmp_path).findings.errors()] == ["ambiguous_mask_values"]
    for meaning, count in counts.items():
        rows, _ = read(tmp_path, f"data.mask_values={meaning}")
        assert sum(map(len, rows)) == count
        assert ({name for row in rows for name, _ in row} == {"object"}) == (meaning == "ids")


def test_the_only_name_in_a_list_is_the_class_of_ids(tmp_path):
    write_text(dataset(tmp_path, paint((1, A), (2, B))) / "classes.txt", "cell")
    assert read(tmp_path) == ([named("cell", A, B)], set())
    assert read(tmp_path, *AS_RELEASED)[0] == [named("object", A, B)]


@pytest.mark.parametrize(
    ("train", "val", "expected"),
    [
        (paint((1, A), (1, B), (2, C)), paint((1, C), (2, D)), named("cat", C) + named("dog", D)),
        (paint((1, A), (2, B), (3, C)), paint((1, C), (1, D)), named("object", (40, 60, 76, 24))),
        (paint((255, A), (255, B)), paint((1, C), (2, D)), named("object", C, D)),
    ],
    ids=["classes", "ids", "other values"],
)
def test_a_value_in_data_val_means_what_it_does_in_training(train, val, expected, tmp_path):
    write_text(dataset(tmp_path / "one", train) / "classes.txt", "background\ncat\ndog")
    dataset(tmp_path / "other", val)
    assert read(tmp_path / "one", f"data.val={tmp_path / 'other'}", split="val")[0] == [expected]


def voc_mask(mode, *objects):
    """With a void outline around each object."""
    outlines = [(255, (x - 2, y - 2, w + 4, h + 4)) for _, (x, y, w, h) in objects]
    image = Image.fromarray(paint(*outlines, *objects))
    if mode != "L":
        image.putpalette([*BLACK, *RED, *GREEN, *BLUE] + [0] * 753 + [224, 224, 192])
    return image.convert(mode)


@pytest.mark.parametrize("mode", ["P", "L", "RGB"])
def test_vocs_class_masks_name_the_objects_and_its_outlines_are_none(mode, tmp_path):
    dataset(tmp_path, *[voc_mask(mode, (1, A), (2, B), (3, C), (3, D))] * 2, folder="SegmentationObject")
    dataset(tmp_path, *[voc_mask(mode, (2, A), (2, B), (1, C), (1, D))] * 2, folder="SegmentationClass")
    write_text(tmp_path / "labelmap.txt", "background:0,0,0::\ncat:200,0,0::\ndog:0,200,0::\n")
    assert read(tmp_path)[0] == [named("cat", (40, 60, 76, 24)) + named("dog", A, B)] * 2
    assert {name for name, _ in read(tmp_path, *AS_RELEASED)[0][0]} == {"object"}

    (tmp_path / "SegmentationClass/1.png").rename(tmp_path / "1.lost")
    assert "no class mask" in str(inspect(tmp_path).summary()["findings"])
    (tmp_path / "1.lost").rename(tmp_path / "SegmentationClass/1.png")

    (tmp_path / "SegmentationObject").rename(tmp_path / ".gone")
    assert read(tmp_path)[0] == [named("cat", C, D) + named("dog", A, B)] * 2


@pytest.mark.parametrize(
    ("objects", "classes"), [("instance_masks", "class_masks"), ("masks/instance", "masks/semantic")]
)
def test_class_masks_under_other_names(objects, classes, tmp_path):
    for split in ("train", "val"):
        dataset(tmp_path, paint((1, A), (2, B), (3, C)), folder=objects, split=split)
        dataset(tmp_path, paint((7, A), (4, B), (7, C)), folder=classes, split=split)
    rows, codes = read(tmp_path, split="val")
    assert rows == [named("4", B) + named("7", A, C)] and codes.isdisjoint(["image_left_out", "unused_labels"])
