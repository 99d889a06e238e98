"""Masks find their photos however the two are named, and `data.format` holds in a folder of any name."""

import shutil

import pytest

import detkit
from detkit.api.check import inspect
from tests.data import writers
from tests.data.formats.test_mask_images import paint, save
from tests.data.formats.test_mask_values import AS_RELEASED, A, B, C, dataset, named, photo, read
from tests.data.writers import EXPECTED, WRITERS, objects_of, write_text
from tests.helpers import findings, write_image


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{id}/images/{id}.png", "{id}/masks/{id}f{n}e.png"),
        ("{id}/images/image.png", "{id}/masks/{n}.png"),
        ("images/{id}.jpg", "masks/{id}/mask_{n}.png"),
        ("images/{id}.jpg", "masks/{id}_{n}.png"),
        ("images/{id}.jpg", "masks/{id}_mask_{n}.png"),
    ],
)
def test_a_mask_file_for_each_object(image, mask, tmp_path):
    in_pieces = paint((255, C), (0, (50, 60, 2, 22)))
    for id in ("7a", "8b", "9c"):
        root = tmp_path / ("val" if id == "9c" else "train")
        photo(root / image.format(id=id))
        for n, pixels in enumerate([paint((255, A)), paint((255, (10, 10, 30, 30))), in_pieces]):
            save(root / mask.format(id=id, n=n), pixels)
    if image == "{id}/images/{id}.png":  # Kaggle has the same labels as a table too
        write_text(tmp_path / "train_labels.csv", "ImageId,EncodedPixels\n7a,1 2\n")

    expected = named("object", A, (10, 10, 30, 30), C)
    assert read(tmp_path)[0] == [expected] * 2 and read(tmp_path, split="val")[0] == [expected]


@pytest.mark.parametrize(
    "mask", ["masks/{id}/{name}_{n}.png", "masks/{name}/{id}/{n}.png", "masks/{name}/{id}_{n}.png"]
)
def test_the_files_of_single_objects_may_name_their_class(mask, tmp_path):
    for id in "ab":
        photo(tmp_path / f"images/{id}.jpg")
        for n, (name, box) in enumerate([("cat", A), ("cat", B), ("dog", C)]):
            save(tmp_path / mask.format(id=id, name=name, n=n), paint((255, box)))
    assert read(tmp_path) == ([named("cat", A, B) + named("dog", C)] * 2, set())


@pytest.mark.parametrize(
    ("image", "mask"), [("{}_image", "{}_mask"), ("img{}", "mask{}"), ("ISIC_{}", "ISIC_{}_segmentation")]
)
def test_photos_and_masks_may_each_have_a_word_of_their_own(image, mask, tmp_path):
    for number, box in enumerate([A, B, C]):
        photo(tmp_path / "images" / f"{image.format(number)}.png")
        save(tmp_path / "masks" / f"{mask.format(number)}.png", paint((1, box)))
    paired = [(image.path.stem, image.source.stem) for image in inspect(tmp_path).written["train"].images]
    assert paired == [(image.format(number), mask.format(number)) for number in range(3)]


@pytest.mark.parametrize(
    ("image", "mask", "overrides"),
    [
        ("{}_img.png", "{}_masks.png", []),
        ("{}.jpg", "{}.png", ["data.format=masks"]),
        ("site{0}/images/{0}.jpg", "site{0}/truth/{0}.png", ["data.format=masks"]),
    ],
)
def test_labels_beside_their_photos(image, mask, overrides, tmp_path):
    root = tmp_path / ("cells" if overrides else "cell_masks")
    for number, box in enumerate([A, B]):
        photo(root / image.format(number))
        save(root / mask.format(number), paint((1, box)))
    assert read(root, *overrides)[0] == [named("object", A), named("object", B)]


@pytest.mark.parametrize("folder", [".", "masks"])
def test_a_further_mask_has_a_further_object(folder, tmp_path):
    for name, box in [("a_mask", A), ("a_mask_1", B), ("b_mask", C)]:
        photo(tmp_path / f"{name[0]}.png")
        save(tmp_path / folder / f"{name}.png", paint((255, box)))
    assert read(tmp_path)[0] == [named("object", A, B), named("object", C)]
    assert read(tmp_path, *AS_RELEASED)[0] == [named("object", A), named("object", C)]


def test_a_mask_whose_photo_is_lost_is_not_given_to_another(tmp_path):
    for stem in ("a", "b", "a_1"):
        photo(tmp_path / f"images/{stem}.jpg")
        save(tmp_path / f"masks/{stem}.png", paint((1, A)))
    (tmp_path / "images/a_1.jpg").unlink()
    assert "a_1" in findings(tmp_path)["missing_image"]["examples"][0]


def test_names_that_pair_nothing_are_both_shown(tmp_path):
    for image, mask in [("north", "x1"), ("south", "x2")]:
        photo(tmp_path / f"images/{image}.jpg")
        save(tmp_path / f"masks/{mask}.png", paint((1, A)))
    (example,) = findings(tmp_path)["no_dataset"]["examples"]
    assert "x1.png" in example and "north" in example


@pytest.mark.parametrize("name", ["segmaps", "data", "Wahrheit"])
@pytest.mark.parametrize("photos", ["images", "raw"])
def test_stated_masks_in_a_folder_of_any_name(name, photos, tmp_path):
    dataset(tmp_path, paint((1, A), (2, B)), folder=name, split="train")
    dataset(tmp_path, paint((1, C)), folder=name, split="val")
    images = (tmp_path / "images").rename(tmp_path / photos)
    for path, folder in [(tmp_path, None), (tmp_path, images), (tmp_path / name, images)]:
        inspection = inspect(path, folder, overrides=["data.format=masks", "data.default_class=cat"])
        assert not list(inspection.findings)
        assert objects_of(inspection.written["val"]) == [("0.jpg", "cat", *C)]
        assert inspection.written["val"].images[0].path == images / "val/0.jpg"

    one_split = inspect(tmp_path / name / "val", images, overrides=["data.format=masks"])
    assert one_split.written["train"].images[0].path == images / "val/0.jpg"


@pytest.mark.parametrize("writer", WRITERS, ids=lambda writer: writer.__name__)
def test_every_format_may_be_stated_for_a_folder_of_any_name(writer, tmp_path):
    writers.write_images(tmp_path / "pics")
    writer(tmp_path / "drawn")
    stated = [f"data.format={writer.__name__.removesuffix('_polygons')}"]
    for path, images in [(tmp_path, None), (tmp_path / "drawn", tmp_path / "pics")]:
        assert objects_of(inspect(path, images, overrides=stated).written["train"]) == EXPECTED


def test_a_stated_format_beats_a_wrong_guess(tmp_path):
    writers.write(writers.labelme, tmp_path)
    for path in (tmp_path / "labels").iterdir():
        write_text(path, path.read_text("utf-8").replace("{", '{"boundingBoxes": 0,', 1))
    assert "Edge Impulse" in findings(tmp_path)["no_dataset"]["examples"][0]
    assert objects_of(inspect(tmp_path, overrides=["data.format=labelme"]).written["train"]) == EXPECTED


def test_photos_that_were_sorted_into_folders(tmp_path):
    writers.cvat(tmp_path)
    writers.write_images(tmp_path)
    (tmp_path / "sorted/day").mkdir(parents=True)
    shutil.move(tmp_path / "a.jpg", tmp_path / "sorted/day")
    assert "day/a.jpg" in findings(tmp_path)["missing_image"]["examples"][0].replace("\\", "/")

    shutil.move(tmp_path / "b.2.jpg", tmp_path / "sorted")
    for images in (None, tmp_path):
        assert objects_of(inspect(tmp_path, images).written["train"]) == EXPECTED

    write_image(tmp_path / "sorted/night/a.jpg", 9)
    assert "night" in findings(tmp_path)["missing_image"]["examples"][0]
    assert detkit.check(tmp_path)["images"] == 3
