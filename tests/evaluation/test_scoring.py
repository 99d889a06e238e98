import json

import numpy as np
import pytest
from pycocotools import mask as codec
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detkit
from tests.helpers import SHARED, coco, needs_shared

NAMES = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"]


@pytest.fixture
def score(tmp_path):
    def score(document, rows):
        (tmp_path / "truth.json").write_text(json.dumps(document))
        (tmp_path / "found.json").write_text(json.dumps(rows))
        return detkit.evaluate(detections=tmp_path / "found.json", data=tmp_path / "truth.json")

    return score


def perfect(document):
    return [row | {"score": 0.9} for row in document["annotations"]]


def as_percent(stats):
    return [None if value < 0 else pytest.approx(100 * value, abs=1e-9) for value in stats]


def random_problem(seed):
    """With crowds, tied scores, overhanging boxes, unsorted ids and an image with over 100 detections."""
    random = np.random.default_rng(seed)
    document = {"images": [{"id": id, "file_name": str(id), "height": 200, "width": 240} for id in (9, 2, 30, 4)]}
    document |= {"categories": [{"id": id, "name": f"c{id}"} for id in (7, 1, 5)], "annotations": []}
    rows = []

    def shape(box):
        x, y, w, h = box.tolist()
        return {"bbox": [x, y, w, h], "segmentation": [[x, y, x + w, y + h / 3, x + w, y + h, x, y + h]]}

    for id in range(1, 61):
        box = np.concatenate([random.uniform(0, 150, 2), random.uniform(5, 130, 2)])
        place = {"image_id": int(random.choice([9, 2, 30])), "category_id": int(random.choice([7, 1]))}
        document["annotations"].append(
            {"id": id, "area": box[2] * box[3], "iscrowd": int(id % 9 == 0)} | place | shape(box)
        )
        for _ in range(120 if id == 1 else random.integers(3)):
            row = place | shape(box * random.uniform(0.9, 1.1, 4)) | {"score": round(random.random(), 1)}
            rle = codec.frPyObjects(row["segmentation"], 200, 240)[0]
            rows.append(row | {"segmentation": {"size": rle["size"], "counts": rle["counts"].decode()}})
    return document, rows


@pytest.mark.parametrize("seed", range(4))
def test_equals_pycocotools(score, tmp_path, seed):
    document, rows = random_problem(seed)
    metrics = score(document, rows)
    for kind, other in (("bbox", "segmentation"), ("segm", "bbox")):
        truth = COCO(tmp_path / "truth.json")
        reference = COCOeval(truth, truth.loadRes([{k: v for k, v in r.items() if k != other} for r in rows]), kind)
        reference.evaluate()
        reference.accumulate()
        reference.summarize()
        assert [metrics[kind][name] for name in NAMES] == as_percent(reference.stats)


@pytest.mark.parametrize("ids", [[0, 1, 2], [5, 5, 5], ["a", "b", "c"], [None] * 3])
def test_perfect_detections_score_100_whatever_the_annotation_ids(score, ids):
    document = coco()
    for row, id in zip(document["annotations"], ids, strict=True):
        row["id"] = id
    metrics = score(document, perfect(document))
    assert (metrics["bbox"]["AP"], metrics["segm"]["AP"]) == pytest.approx((100, 100))
    assert metrics["bbox"]["APl"] is None


def test_no_detections_is_zero(score):
    metrics = score(coco(), [])
    assert (metrics["bbox"]["AP"], metrics["segm"]["AP"]) == (0, 0)


def test_false_positives_of_an_absent_class_are_counted(score):
    document = coco()
    rows = perfect(document)
    del document["annotations"][1]
    assert score(document, rows)["bbox"]["per_class"]["dog"] == {
        "AP": None,
        "AP50": None,
        "objects": 0,
        "detections": 1,
    }


def test_an_object_without_a_mask_is_left_out_of_mask_ap(score):
    document = coco()
    rows = perfect(document)
    document["annotations"][0]["segmentation"] = []
    assert score(document, rows)["segm"]["AP"] == pytest.approx(100)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": 99}, "image 99 is not in the dataset"),
        ({"score": None}, "score is missing"),
        ({"bbox": [1, 2, 3]}, "bbox is"),
        ({"segmentation": {"size": [10, 10], "counts": [50, 50]}}, r"size \[10, 10\]"),
        ({"segmentation": {"size": [48, 64], "counts": [50, 50]}}, "cover 100 pixels"),
        ({"segmentation": None}, "only some"),
    ],
)
def test_bad_rows_are_refused(score, change, message):
    rows = perfect(coco())
    rows[1] |= change
    with pytest.raises(detkit.DetkitError, match=message) as caught:
        score(coco(), rows)
    assert caught.value.where.endswith("row 1")


def test_labels_in_place_of_category_ids_are_refused(score):
    with pytest.raises(detkit.DetkitError, match="own category ids"):
        score(coco(), [row | {"category_id": 0} for row in perfect(coco())])


@needs_shared
@pytest.mark.parametrize("folder", sorted(SHARED.glob("data/eval/*")), ids=lambda path: path.name)
def test_published_scores(folder):
    expected = json.loads((folder / "expected.json").read_text())
    for kind in expected.keys() & {"bbox", "segm"}:
        figures = detkit.evaluate(detections=folder / expected[kind]["detections"], data=folder / "gt.json")[kind]
        assert [figures[name] for name in NAMES] == as_percent(expected[kind]["stats"][name] for name in NAMES)
