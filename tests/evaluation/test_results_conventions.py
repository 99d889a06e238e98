import json
from pathlib import Path

import numpy as np
import pytest

import detkit
from detkit.results import Place, copy_name
from tests.helpers import write_image

CLASSES = ["nut", "bolt", "washer", "clip"]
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
        ("yolo", NUMBERS, NUMBERS, range(1, 5)),
        ("yolo", [stem.zfill(6) for stem in NUMBERS], range(1, 13), range(4)),
        ("yolo", [f"img_{stem}" for stem in NUMBERS], range(1, 13), range(4)),
        ("yolo", LETTERS, LETTERS, range(4)),
        ("voc", NUMBERS, range(1, 13), [2, 0, 3, 1]),  # in alphabetical order
        ("voc", NUMBERS, range(1, 13), [3, 1, 4, 2]),
        ("coco", LETTERS, LETTERS, range(4)),
        ("coco", NUMBERS[::-1], range(12, 0, -1), range(1, 5)),
    ],
)
def test_other_programs_ids_meet_the_right_images_and_classes(format, stems, image_ids, category_ids):
    assert ap(perfect(image_ids, category_ids), write_labels(format, stems)) == pytest.approx(100)


@pytest.mark.parametrize("format", ["yolo", "coco"])
def test_a_file_name_beats_an_id_that_is_only_its_stem(format):
    stems = NUMBERS[::-1]
    rows = [row | {"file_name": f"{row['image_id']}.png"} for row in perfect(stems, range(1, 5))]
    assert ap(rows, write_labels(format, stems)) == pytest.approx(100)


@pytest.mark.parametrize(("format", "stems"), [("yolo", NUMBERS), ("voc", NUMBERS), ("voc", LETTERS)])
def test_the_ids_of_converted_labels_score_on_the_originals(format, stems):
    (converted,) = detkit.convert(write_labels(format, stems), "converted")
    rows = [row | {"score": 0.9} for row in json.loads(converted.read_text())["annotations"]]
    assert ap(rows, "set") == pytest.approx(100)


def test_merged_datasets_are_matched_by_their_files():
    one, other = write_labels("yolo"), write_labels("yolo", LETTERS, Path("more"))
    for seed, path in enumerate(other.glob("*.png"), 100):
        write_image(path, seed, (HEIGHT, WIDTH))
    assert ap(perfect() + perfect(LETTERS), [one, other]) == pytest.approx(100)


@pytest.mark.parametrize("image_ids", [range(12, 0, -1), [*range(1, 11), 12, 11]])
def test_an_unknown_order_of_images_is_refused_and_names_mend_it(image_ids):
    labels, rows = write_labels("yolo", LETTERS), perfect(image_ids)
    with pytest.raises(detkit.DetkitError, match=r"(?s)no image ids of its own.*file_name"):
        ap(rows, labels)
    named = [row | {"file_name": f"{LETTERS[number // 2]}.png"} for number, row in enumerate(rows)]
    assert ap(named, labels) == pytest.approx(100)


def test_an_unknown_order_of_classes_is_refused_and_names_mend_it():
    labels, rows = write_labels("voc"), perfect()
    with pytest.raises(detkit.DetkitError, match=r"(?s)no category ids of its own.*`category`"):
        ap(rows, labels)
    assert ap([row | {"category": CLASSES[row["category_id"]]} for row in rows], labels) == pytest.approx(100)


@pytest.mark.parametrize(
    ("box_of", "cause"),
    [
        (lambda x, y, w, h: [x, y, x + w, y + h], "[x0, y0, x1, y1]"),
        (lambda x, y, w, h: [y, x, y + h, x + w], "[y0, x0, y1, x1]"),
        (lambda x, y, w, h: [x + w / 2, y + h / 2, w, h], "centre"),
        (lambda x, y, w, h: [x / WIDTH, y / HEIGHT, w / WIDTH, h / HEIGHT], "fractions"),
        (lambda x, y, w, h: [(x + w / 2) / WIDTH, (y + h / 2) / HEIGHT, w / WIDTH, h / HEIGHT], "centre"),
    ],
)
@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_boxes_in_another_convention_are_repaired(format, box_of, cause, caplog):
    assert ap(perfect(category_ids=range(1, 5), box_of=box_of), write_labels(format)) == pytest.approx(100)
    assert cause in caplog.text


@pytest.mark.parametrize("format", ["coco", "yolo"])
def test_a_bad_model_is_scored_as_it_is(format, caplog):
    labels = write_labels(format)
    ids = range(1, 5) if format == "coco" else range(4)
    random = np.random.default_rng(0)
    models = [
        *[lambda *_: random.uniform([0, 0, 10, 10], [70, 60, 60, 40]).tolist()] * 5,
        lambda x, y, w, h: [x + 9, y + 9, w, h],
        lambda x, y, w, h: [x, y, 1.6 * w, 1.6 * h],
    ]
    for box_of in models:
        assert ap(perfect(category_ids=ids, box_of=box_of), labels) < 10
    assert ap(perfect(category_ids=ids[::-1]), labels) < 10
    assert "are read as" not in caplog.text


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
