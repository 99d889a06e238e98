"""Every format reads as the same dataset, however it was saved and laid out."""

import base64
import io
import json

import numpy as np
import pytest
from PIL import Image

import detkit
from detkit.api.check import inspect
from tests.data import writers
from tests.data.writers import EXPECTED, WRITERS, objects_of, write, write_images, write_text
from tests.helpers import findings

every_format = pytest.mark.parametrize("writer", WRITERS, ids=lambda writer: writer.__name__)


def read(path, *overrides, **options):
    inspection = inspect(path, overrides=overrides, **options)
    assert not inspection.findings.errors(), inspection.findings.errors()
    return inspection.repaired["train"]


def areas(annotations):
    return [entry.mask.rasterise(image.size, image.size).pixels.sum() for image, entry in annotations.entries()]


@every_format
def test_it_reads_as_drawn(writer, tmp_path):
    train = read(write(writer, tmp_path))
    assert objects_of(train) == EXPECTED and len(train.images) == 3 and findings(tmp_path) == {}
    assert sorted(train.objects.area.round(3)) == [480, 600, 840]
    only_boxes = (writers.voc, writers.yolo, writers.bdd100k, writers.table, writers.createml)
    assert writer in only_boxes or sorted(areas(train)) == [480, 600, 840]


@every_format
@pytest.mark.parametrize("layout", ["{kind}/{split}", "{split}/{kind}", "beside"])
def test_each_split_finds_its_own_images_although_the_names_repeat(writer, layout, tmp_path):
    if layout == "beside" and writer is writers.masks:
        layout = "{split}/{kind}"
    layout = "{split}" if layout == "beside" else layout
    for seed, split in enumerate(["train", "valid"]):
        write_images(tmp_path / layout.format(kind="images", split=split), seed)
        writer(tmp_path / layout.format(kind="masks" if writer is writers.masks else "labels", split=split))
    inspection = inspect(tmp_path)
    assert list(inspection.findings) == [] and objects_of(inspection.repaired["val"]) == EXPECTED
    assert {image.path.parent for image in inspection.repaired["val"].images} == {
        tmp_path / layout.format(kind="images", split="valid")
    }


@every_format
def test_the_images_can_be_elsewhere(writer, tmp_path):
    (write(writer, tmp_path / "set") / "images").rename(tmp_path / "far")
    assert list(findings(tmp_path / "set")) == ["missing_image"]
    assert detkit.check(tmp_path / "set", labels_only=True)["objects"] == 3
    assert objects_of(read(tmp_path / "set", images=tmp_path / "far")) == EXPECTED


WAYS_TO_SAVE = {
    "a byte order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "Windows-1252": lambda text: text.encode("cp1252"),
    "Windows line ends": lambda text: text.replace("\n", "\r\n").encode(),
    "old Mac line ends": lambda text: text.replace("\n", "\r").encode(),
    "blank lines and spaces": lambda text: ("\n" + text.replace("\n", " \t\n\n")).encode(),
    "accents apart": lambda text: text.replace("ô", "o\u0302").encode(),
}


@pytest.mark.parametrize("writer", WRITERS[:-1], ids=lambda writer: writer.__name__)
@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_the_usual_ways_of_saving_text(writer, way, tmp_path):
    for path in (write(writer, tmp_path) / "labels").iterdir():
        path.write_bytes(WAYS_TO_SAVE[way](path.read_text("utf-8")))
    assert objects_of(read(tmp_path)) == EXPECTED


@every_format
def test_a_file_that_is_cut_short_is_named(writer, tmp_path):
    folder = next(path for path in write(writer, tmp_path).iterdir() if path.name != "images")
    path = max(
        (path for path in folder.rglob("*.*") if path.name != "classes.txt"), key=lambda path: path.stat().st_size
    )
    path.write_bytes(path.read_bytes()[: -30 if writer is not writers.yolo_polygons else -20])
    first = detkit.check(tmp_path)["findings"][0]
    assert first["level"] == "error" and path.name in first["examples"][0]


def test_voc_lists_its_splits_and_may_count_from_0(tmp_path):
    write_images(tmp_path / "JPEGImages")
    writers.voc(tmp_path / "Annotations")
    for name, text in {
        "Main/train": "a\n",
        "Main/val": "b.2\n",
        "Main/trainval": "a\nb.2",
        "Layout/train": "c",
    }.items():
        write_text(tmp_path / f"ImageSets/{name}.txt", text)
    inspection = inspect(tmp_path)
    assert objects_of(inspection.repaired["train"]) + objects_of(inspection.repaired["val"]) == EXPECTED
    assert "c.xml" in findings(tmp_path)["not_in_a_split"]["examples"][0]

    writers.voc(tmp_path / "Annotations", first=0.0)
    path = tmp_path / "Annotations/a.xml"
    path.write_bytes(
        path.read_text("utf-8").replace("utf-8", "gbk").replace(">4.0<", ">0<").replace("cône", "猫").encode("gbk")
    )
    assert objects_of(read(tmp_path)) == [("a.jpg", "cat", 0, 6, 24, 30), ("a.jpg", "猫", 34, 20, 24, 20)]


@pytest.mark.parametrize("names", ["[no, 010]", "{0: no, 1: '010'}"])
def test_yolos_yaml_names_its_classes_and_splits(names, tmp_path):
    for seed, folder in enumerate(["day", "night"]):
        write(lambda labels: writers.yolo(labels, names=False), tmp_path, folder, seed)
    write_text(tmp_path / "data.yaml", f"train: /gone/images/day\nval: ../images/night\nnames: {names}")
    for given in (tmp_path, tmp_path / "data.yaml"):
        inspection = inspect(given)
        assert inspection.repaired["val"].class_counts() == {"no": 2, "010": 1}
        assert inspection.repaired["val"].images[0].path == tmp_path / "images/night/a.jpg"


def test_yolo_without_names_or_a_label_file(tmp_path):
    write(lambda labels: writers.yolo(labels, names=False), tmp_path)
    (tmp_path / "labels/c.txt").unlink()
    summary = detkit.check(tmp_path)
    assert (summary["images"], summary["classes"]) == (3, {"0": 2, "1": 1})
    assert list(findings(tmp_path)) == ["unnamed_classes", "image_without_labels"]


@pytest.mark.parametrize(
    ("line", "code", "cause"),
    [
        ("0 32 24 10 10", "bad_entry", "not a fraction"),
        ("0 0.5 0.5 0.1 0.1 0.97", "bad_entry", "5 numbers"),
        ("0 0,5 0,5 0,1 0,1", "bad_entry", "'0,5'"),
        ("cat 0.5 0.5 0.1 0.1", "bad_entry", "'cat'"),
        ("2 0.5 0.5 0.1 0.1", "unknown_category", "category 2"),
    ],
)
def test_bad_yolo_lines(line, code, cause, tmp_path):
    write_text(write(writers.yolo, tmp_path) / "labels/c.txt", f"\n{line}")
    (example,) = findings(tmp_path)[code]["examples"]
    assert "c.txt: annotation on line 2" in example and cause in example


def png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def test_labelmes_shapes_groups_and_embedded_image(tmp_path):
    def shape(label, kind, points, **more):
        return {"label": label, "shape_type": kind, "points": points} | more

    shapes = [
        shape("box", "rectangle", [[20, 10], [0, 0]]),
        shape("disc", "circle", [[30, 30], [36, 38]]),
        shape("pair", "polygon", writers.ring(0, 0, 5, 4), group_id=0),
        shape("pair", "mask", [[50, 40], [52, 41]], group_id=0, mask=png(np.ones((2, 3), np.uint8))),
        shape("dot", "point", [[3, 3]]),
        shape("__ignore__", "polygon", writers.ring(0, 0, 5, 4)),
    ]
    image = {"imageData": png(np.zeros((48, 64, 3), np.uint8)), "imageHeight": 48, "imageWidth": 64}
    write_text(tmp_path / "set/a.json", {"shapes": shapes, "imagePath": "gone.png"} | image)
    train = read(tmp_path / "set")
    assert [row[1:] for row in objects_of(train)] == [
        ("box", 0, 0, 20, 10),
        ("disc", 20, 20, 20, 20),
        ("pair", 0, 0, 53, 42),
    ]
    assert (
        areas(train) == [200, pytest.approx(314, abs=5), 26]
        and findings(tmp_path / "set")["not_an_object"]["count"] == 2
    )
    detkit.convert(tmp_path / "set", tmp_path / "out")
    assert Image.open(read(tmp_path / "out").images[0].path).size == (64, 48)


def test_vias_class_attribute_is_never_guessed(tmp_path):
    path = write(writers.via, tmp_path) / "labels/via_export.json"
    text = path.read_text("utf-8")
    write_text(path, {"_via_img_metadata": json.loads(text.replace('"note": ""', '"note": {"sharp": true}'))})
    assert "kind, note" in findings(tmp_path)["ambiguous_class_attribute"]["examples"][0]
    assert objects_of(read(tmp_path, "data.class_attribute=kind")) == EXPECTED
    assert read(tmp_path, "data.class_attribute=note").class_counts() == {"sharp": 3}
    write_text(path, text.replace('"cat"', '""').replace('"cône"', '""'))
    assert read(tmp_path).class_counts() == {"object": 3} and "unnamed_classes" in findings(tmp_path)


def test_vias_shapes(tmp_path):
    shapes = [
        {"name": "ellipse", "cx": 30, "cy": 24, "rx": 20, "ry": 5, "theta": np.pi / 2},
        {"name": "circle", "cx": 30, "cy": 24, "r": 4},
        {"name": "polygon", "all_points_x": [1, 9, 9], "all_points_y": [2, 2, 7]},
    ]
    regions = {str(number): {"shape_attributes": shape, "region_attributes": {}} for number, shape in enumerate(shapes)}
    write_text(tmp_path / "via.json", {"a": {"filename": "a.jpg", "regions": regions}})
    boxes = read(tmp_path, labels_only=True).objects.boxes
    assert boxes.round(6).tolist() == [[25, 4, 10, 40], [26, 20, 8, 8], [1, 2, 8, 5]]


def test_bdds_curves_crowds_lanes_and_folders(tmp_path):
    arch = {"vertices": [[10, 40], [10, 0], [50, 0], [50, 40]], "types": "LCCL", "closed": True}
    labels = [
        {"category": "car", "poly2d": [arch]},
        {"category": "car", "box2d": {"x1": 1, "y1": 1, "x2": 9, "y2": 9}, "attributes": {"crowd": True}},
        {"category": "lane", "poly2d": [arch | {"closed": False}]},
    ]
    write_text(tmp_path / "labels/det_20/det_train.json", [{"name": "a.jpg", "labels": labels}])
    write_images(tmp_path / "images/100k/train")
    train = read(tmp_path)
    assert train.objects.boxes.round(6).tolist() == [
        [10, 10, 40, 30],
        [1, 1, 9, 9],
    ] and train.objects.crowd.tolist() == [False, True]


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA"])
def test_mask_images_of_any_mode(mode, tmp_path):
    ids = np.zeros((48, 64), np.uint8)
    ids[:10, :5], ids[40:, 60:], ids[20] = 1, 2, 255 if mode == "P" else 0
    image = Image.fromarray(ids)
    if mode == "P":
        image.putpalette(list(range(256)) * 3)
    (tmp_path / "PedMasks").mkdir()
    image.convert(mode).save(tmp_path / "PedMasks/a_mask.png")
    write_images(tmp_path / "PNGImages")
    train = read(tmp_path, "data.default_class=person")
    assert objects_of(train) == [("a.jpg", "person", 0, 0, 5, 10), ("a.jpg", "person", 60, 40, 4, 8)] and areas(
        train
    ) == [50, 32]
    Image.fromarray((ids % 255 > 0) * np.uint8(255)).save(tmp_path / "PedMasks/a_mask.png")
    assert areas(read(tmp_path)) == [50, 32]


def test_a_folder_with_two_formats_can_be_told_which(tmp_path):
    writers.voc(write(writers.yolo_polygons, tmp_path) / "labels")
    assert not read(tmp_path).has_masks() and read(tmp_path, "data.format=yolo").has_masks()


@pytest.mark.parametrize("slip", ["Big cat", "big cat.", "big_cat", "\uff42ig cat"])
def test_a_class_that_is_typed_in_two_ways_is_merged(slip, tmp_path):
    write(writers.labelme, tmp_path)
    for stem, name in [("a", "big cat"), ("b.2", slip)]:
        path = tmp_path / f"labels/{stem}.json"
        write_text(path, path.read_text("utf-8").replace('"cat"', f'"{name}"'))
    assert f"{slip!r} becomes 'big cat'" in findings(tmp_path)["similar_class_names"]["examples"][0]
    assert findings(tmp_path, overrides=[f"data.rename_classes={{'{slip}': big cat}}"]) == {}


@pytest.mark.parametrize("writer", [writers.yolo, writers.voc, writers.labelme], ids=lambda writer: writer.__name__)
def test_a_label_file_may_keep_its_images_suffix(writer, tmp_path):
    for path in (write(writer, tmp_path) / "labels").iterdir():
        if path.stem in writers.SCENES:
            path.rename(path.with_name(f"{path.stem}.jpg{path.suffix}"))
    assert objects_of(read(tmp_path)) == EXPECTED and findings(tmp_path) == {}


def test_a_masks_name_may_start_with_the_word(tmp_path):
    for path in list(write(writers.masks, tmp_path).rglob("*.png")):
        path.rename(path.with_name("mask_" + path.name.replace("_mask", "")))
    assert objects_of(read(tmp_path)) == EXPECTED
