import json
from pathlib import Path

import numpy as np
import pytest

import detkit
from detkit.results import Place, copy_name
from tests.helpers import write_image

CLASSES = ["nut", "bolt", "washer", "clip"]
CLASS_IDS = {"coco": range(1, 5), "yolo": range(4)}
HEIGHT, WIDTH = 96, 128
NUMBERS = [str(number) for number in range(1, 13)]
LETTERS = list("abcdefghijkl")


def scene(seed=0):
    """Two objects for each of 12 images, as (image, class, box)."""
    random = np.random.default_rng(seed)
    return [
        (row // 2, (row + 2) % 4, [*random.integers(0, 60, 2).tolist(), *random.integers(14, 36, 2).tolist()])
        for row in range(24)
    ]


def write_labels(format, stems=NUMBERS, folder=Path("set")):
    folder.mkdir()
    if format == "coco":
        document = {
            "images": [
                {"id": 1 + image, "file_name": f"{stem}.png", "height": HEIGHT, "width": WIDTH}
                for image, stem in enumerate(stems)
            ],
            "categories": [{"id": 1 + label, "name": name} for label, name in enumerate(CLASSES)],
            "annotations": [row | {"id": id} for id, row in enumerate(perfect(range(1, 13), range(1, 5)), 1)],
        }
        (folder / "val.json").write_text(json.dumps(document))
        return folder / "val.json"

    for image, stem in enumerate(stems):
        write_image(folder / f"{stem}.png", image, (HEIGHT, WIDTH))
        own = [(label, *box) for position, label, box in scene() if position == image]
        if format == "yolo":
            lines = (
                f"{k} {(x + w / 2) / WIDTH} {(y + h / 2) / HEIGHT} {w / WIDTH} {h / HEIGHT}" for k, x, y, w, h in own
            )
            (folder / f"{stem}.txt").write_text("\n".join(lines))
            (folder / "classes.txt").write_text("\n".join(CLASSES))
        else:
            objects = "".join(
                f"<object><name>{CLASSES[k]}</name><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
                f"<xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>"
                for k, x, y, w, h in own
            )
            (folder / f"{stem}.xml").write_text(f"<annotation><filename>{stem}.png</filename>{objects}</annotation>")
    return folder


def perfect(image_ids=range(1, 13), category_ids=range(4), box_of=lambda *box: box):
    return [
        {"image_id": image_ids[image], "category_id": category_ids[label], "bbox": box_of(*box), "score": 0.9}
        for image, label, box in scene()
    ]


def ap(rows, labels, **options):
    Path("found.json").write_text(json.dumps(rows))
    return detkit.evaluate(detections="found.json", data=labels, **options)["bbox"]["AP"]


@pytest.mark.parametrize(
    ("format", "stems", "image_ids", "category_ids"),
    [
        ("yolo", NUMBERS, range(1, 13), range(4)),
        ("yolo", NUMBERS, NUMBERS, range(4)),
        ("yolo", [stem.zfill(6) for stem in NUMBERS], range(1, 13), range(4)),
        ("yolo", LETTERS, LETTERS, range(4)),
        ("voc", NUMBERS, range(1, 13), [3, 4, 1, 2]),  # as the classes first appear
        ("coco", LETTERS, LETTERS, range(1, 5)),
    ],
)
def test_an_image_id_may_be_the_files_stem(format, stems, image_ids, category_ids):
    assert ap(perfect(image_ids, category_ids), write_labels(format, stems)) == pytest.approx(100)


@pytest.mark.parametrize("format", ["yolo", "coco"])
def test_a_file_name_beats_an_id_that_is_only_its_stem(format):
    stems = NUMBERS[::-1]
    rows = [row | {"file_name": f"{row['image_id']}.png"} for row in perfect(stems, CLASS_IDS[format])]
    assert ap(rows, write_labels(format, stems)) == pytest.approx(100)


def test_merged_datasets_are_matched_by_their_files():
    one, other = write_labels("yolo"), write_labels("yolo", LETTERS, Path("more"))
    for seed, path in enumerate(other.glob("*.png"), 100):
        write_image(path, seed, (HEIGHT, WIDTH))
    rows = [row | {"category": CLASSES[row["category_id"]]} for row in perfect() + perfect(LETTERS)]
    assert ap(rows, [one, other]) == pytest.approx(100)


@pytest.mark.parametrize(
    ("format", "stems", "image_ids"),
    [
        ("yolo", LETTERS, range(1, 13)),
        ("yolo", [f"img_{stem}" for stem in NUMBERS], range(1, 13)),
        ("yolo", NUMBERS, [1 + sorted(NUMBERS).index(stem) for stem in NUMBERS]),  # as `convert` counts
        ("yolo", NUMBERS, [5, 9, 1, 12, 3, 8, 2, 11, 6, 4, 7, 10]),  # as a file system lists them
        ("coco", NUMBERS[::-1], range(12, 0, -1)),
    ],
)
def test_image_ids_that_are_not_the_labels_are_refused_and_names_fix_it(format, stems, image_ids):
    labels, rows = write_labels(format, stems), perfect(image_ids, CLASS_IDS[format])
    with pytest.raises(detkit.DetkitError, match="file_name"):
        ap(rows, labels)
    named = [row | {"file_name": f"{stems[number // 2]}.png"} for number, row in enumerate(rows)]
    assert ap(named, labels) == pytest.approx(100)


@pytest.mark.parametrize(
    ("format", "ids"), [("voc", range(4)), ("voc", range(1, 5)), ("yolo", range(1, 5)), ("coco", range(4))]
)
def test_another_counting_of_classes_is_refused_and_names_fix_it(format, ids):
    labels, rows = write_labels(format), perfect(category_ids=ids)
    with pytest.raises(detkit.DetkitError, match=r"(?s)category ids.*`category`"):
        ap(rows, labels)
    named = [row | {"category": CLASSES[ids.index(row.pop("category_id"))]} for row in rows]
    assert ap(named, labels) == pytest.approx(100)


@pytest.mark.parametrize(
    ("box_of", "box_format"),
    [
        (lambda x, y, w, h: [x, y, x + w, y + h], "xyxy"),
        (lambda x, y, w, h: [y, x, y + h, x + w], "yxyx"),
        (lambda x, y, w, h: [x + w / 2, y + h / 2, w, h], "cxcywh"),
    ],
)
@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_boxes_in_another_format_are_refused_until_it_is_stated(format, box_of, box_format):
    labels, rows = write_labels(format), perfect(category_ids=CLASS_IDS[format], box_of=box_of)
    with pytest.raises(detkit.DetkitError, match=(key := f"data.results_box_format={box_format}")):
        ap(rows, labels)
    assert ap(rows, labels, overrides=[key]) == pytest.approx(100)


def test_boxes_of_resized_images_get_a_hint(caplog):
    assert ap(perfect(category_ids=range(1, 5), box_of=lambda *box: [v / 2 for v in box]), write_labels("coco")) < 1
    assert "resized" in caplog.text


def test_boxes_in_fractions_are_refused():
    rows = perfect(box_of=lambda *box: (box / np.array([WIDTH, HEIGHT] * 2)).tolist())
    with pytest.raises(detkit.DetkitError, match="fractions"):
        ap(rows, write_labels("yolo"))


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_a_bad_model_is_scored_as_it_is(format):
    labels, ids = write_labels(format, LETTERS), CLASS_IDS[format]
    random = np.random.default_rng(0)
    models = [
        *[lambda *_: random.uniform([0, 0, 10, 10], [70, 60, 60, 40]).tolist()] * 5,
        lambda x, y, w, h: [x + 9, y - 9, w, h],
        lambda x, y, w, h: [x, y, 1.6 * w, 1.6 * h],
    ]
    for box_of in models:
        assert ap(perfect(LETTERS, ids, box_of), labels) < 10
    assert ap(perfect(LETTERS, ids[::-1]), labels) < 10


def test_frames_meet_the_dataset_that_predict_wrote(caplog):
    """Two videos of one name, a stack and photos, less a frame that the user has deleted."""
    files = ["a/clip.mp4", "b/clip.mp4", "stack.tif"]
    places = [Place(1 + image, files[image // 3], image % 3) for image in range(9)]
    places += [Place(1 + image, f"{image}.png") for image in range(9, 12)]
    document = json.loads(write_labels("coco").read_text())
    for image, place in zip(document["images"], places, strict=True):
        image["file_name"] = copy_name(place)
        if place.file_name == "stack.tif":
            image["file_name"] = image["file_name"].replace(".jpg", ".tif")
    del document["images"][1], document["annotations"][2:4]
    Path("dataset.json").write_text(json.dumps(document))

    rows = [row | places[row["image_id"] - 1].as_row() | {"category": CLASSES[row["category_id"]]} for row in perfect()]
    assert ap(rows, "dataset.json") == pytest.approx(100)
    assert "2 detections are of images" in caplog.text and "a/clip.mp4/clip_000001.jpg" in caplog.text
