"""Many classes and crowded images are scored in pieces, with the same result as in one."""

import json
import tracemalloc

import numpy as np
import pytest
from pycocotools import mask as codec
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detkit
from detkit.api.check import inspect
from detkit.evaluation import matching
from detkit.evaluation.matching import CocoResult
from detkit.evaluation.metrics import by_kind, coco_figures
from detkit.evaluation.outcomes import Outcomes


def write_problem(folder, objects, classes=1, images=1, masks=False, seed=0):
    """Overlapping objects, each detected twice, with crowd regions and tied scores."""
    random = np.random.default_rng(seed)
    side = 50 + round(14 * (objects / images) ** 0.5)

    def shape(box):
        x, y, w, h = box.tolist()
        if not masks:
            return {"bbox": [x, y, w, h]}
        rle = codec.frPyObjects([[x, y, x + w, y + h / 3, x + w, y + h, x, y + h]], side, side)[0]
        return {"bbox": [x, y, w, h], "segmentation": rle | {"counts": rle["counts"].decode()}}

    labels, rows = [], []
    for id in range(1, objects + 1):
        box = np.r_[random.integers(0, side - 45, 2), random.integers(20, 45, 2)].astype(float)
        place = {"image_id": int(random.integers(images)), "category_id": id % classes}
        labels.append(place | shape(box) | {"id": id, "area": box[2] * box[3], "iscrowd": int(id % 17 == 0)})
        for moved in box + random.integers(-7, 8, (2, 4)):
            rows.append(place | shape(moved) | {"score": round(random.random(), 1)})

    document = {
        "images": [{"id": id, "file_name": f"{id}.jpg", "height": side, "width": side} for id in range(images)],
        "categories": [{"id": id, "name": f"c{id}"} for id in range(classes)],
        "annotations": labels,
    }
    (folder / "val.json").write_text(json.dumps(document))
    (folder / "found.json").write_text(json.dumps(rows))
    return rows


def evaluate(folder, cap=100, report=None):
    overrides = [f"model.box_head.max_detections={cap}"]
    return detkit.evaluate(
        data=folder / "val.json", detections=folder / "found.json", overrides=overrides, report=report
    )


def pycocotools_figures(folder, rows, kind, cap):
    """The twelve figures, and each class's AP. Its own `summarize` takes no other cap than 100."""
    truth = COCO(folder / "val.json")
    other = "segmentation" if kind == "bbox" else "bbox"
    reference = COCOeval(truth, truth.loadRes([{k: v for k, v in row.items() if k != other} for row in rows]), kind)
    reference.params.maxDets = [1, 10, cap]
    reference.evaluate()
    reference.accumulate()

    precision, recall = reference.eval["precision"][..., -1], reference.eval["recall"]
    tables = [precision[..., 0], precision[0, ..., 0], precision[5, ..., 0]]
    tables += [precision[..., area] for area in (1, 2, 3)]
    tables += [recall[..., 0, position] for position in range(3)]
    tables += [recall[..., area, -1] for area in (1, 2, 3)]
    tables += [precision[:, :, label, 0] for label in range(precision.shape[2])]
    return [pytest.approx(100 * table[table > -1].mean(), abs=1e-9) if table.max() > -1 else None for table in tables]


@pytest.mark.parametrize(
    ("size", "cap"),
    [({"objects": 210, "classes": 105}, 100), ({"objects": 130, "images": 2}, 110)],
    ids=["classes", "crowded"],
)
def test_in_pieces_ap_is_pycocotools(tmp_path, monkeypatch, size, cap):
    monkeypatch.setattr(matching, "MOST_PAIRS", 200)
    rows = write_problem(tmp_path, masks=True, **size)
    for kind, figures in by_kind(evaluate(tmp_path, cap)).items():
        by_class = [row["AP"] for row in figures.pop("per_class").values()]
        assert [*coco_figures(figures).values(), *by_class] == pycocotools_figures(tmp_path, rows, kind, cap)


def test_in_blocks_the_mistakes_are_the_same(tmp_path, monkeypatch):
    rows = write_problem(tmp_path, objects=150, classes=2)
    truth = inspect(tmp_path / "val.json", labels_only=True).written.popitem()[1]
    results = [CocoResult(0, row["category_id"], row["score"], row["bbox"]) for row in rows]
    whole = Outcomes.of(truth, results)
    monkeypatch.setattr(matching, "MOST_PAIRS", 50)
    in_blocks = Outcomes.of(truth, results)
    assert len(set(whole.match_types)) >= 5
    assert np.array_equal(whole.match_types, in_blocks.match_types)
    assert np.array_equal(whole.objects, in_blocks.objects)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "cap"),
    [({"objects": 1500}, 100), ({"objects": 1500}, 3000), ({"objects": 300, "classes": 3000, "images": 9}, 100)],
    ids=["crowded", "crowded without a cap", "classes"],
)
def test_no_table_grows_with_a_product(tmp_path, size, cap):
    write_problem(tmp_path, objects=2)
    evaluate(tmp_path, report=tmp_path / "report.html")  # so that imports are not counted
    write_problem(tmp_path, **size)
    tracemalloc.start()
    try:
        evaluate(tmp_path, cap, tmp_path / "report.html")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 40e6
