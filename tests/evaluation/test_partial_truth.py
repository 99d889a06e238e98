"""Scoring against images that are labelled for only some classes."""

import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import detkit
from detkit.config.resolver import load_config
from detkit.data.preparation import read_truth
from detkit.evaluation.metrics import by_kind, format_metrics
from detkit.evaluation.outcomes import MatchType
from detkit.evaluation.results_file import score_results_file
from tests.evaluation.test_scoring import NAMES, as_percent, perfect, random_problem
from tests.helpers import coco


def write(folder, document, rows):
    (folder / "truth.json").write_text(json.dumps(document))
    (folder / "found.json").write_text(json.dumps(rows))
    return {"detections": folder / "found.json", "data": folder / "truth.json"}


@pytest.mark.parametrize("seed", range(2))
def test_equals_pycocotools_with_lvis_rule_for_unmatched_detections(seed, tmp_path):
    document, rows = random_problem(seed)
    rows += [row | {"image_id": 4} for row in rows[-20:]]
    lists = {9: ([], [7]), 2: ([5], []), 30: ([], [1, 7]), 4: ([1], [])}
    for image in document["images"]:
        image["neg_category_ids"], image["not_exhaustive_category_ids"] = lists[image["id"]]
    excused = {(9, 7), (30, 1), (30, 7), (4, 7)}
    metrics = detkit.evaluate(**write(tmp_path, document, rows))

    for kind, other in (("bbox", "segmentation"), ("segm", "bbox")):
        truth = COCO(tmp_path / "truth.json")
        reference = COCOeval(truth, truth.loadRes([{k: v for k, v in r.items() if k != other} for r in rows]), kind)
        reference.evaluate()
        for cell in filter(None, reference.evalImgs):
            if (cell["image_id"], cell["category_id"]) in excused:
                cell["dtIgnore"] = np.logical_or(cell["dtIgnore"], cell["dtMatches"] == 0)
        reference.accumulate()
        reference.summarize()
        assert [metrics[kind][name] for name in NAMES] == as_percent(reference.stats)


def test_the_analysis_and_keypoints_agree_and_the_table_says_so(tmp_path):
    document = coco()
    for category in document["categories"]:
        category["keypoints"] = ["nose"]
    for row in document["annotations"]:
        row["keypoints"] = [row["bbox"][0] + 2, row["bbox"][1] + 2, 2]
    document["images"][0]["not_exhaustive_category_ids"] = [3]
    document["images"][1]["neg_category_ids"] = []
    cat, dog, _ = rows = perfect(document)
    rows += [dog | {"category_id": 3, "score": 0.99}, cat | {"image_id": 2, "category_id": 17, "score": 0.99}]
    files = write(tmp_path, document, rows)

    metrics = detkit.evaluate(**files)
    assert {kind: figures["AP"] for kind, figures in by_kind(metrics).items()} == dict.fromkeys(
        ["bbox", "segm", "keypoints"], pytest.approx(100)
    )
    assert metrics["bbox"]["per_class"]["dog"]["unlabelled_images"] == 1
    assert "not labelled for every class" in format_metrics(metrics)

    config = load_config("quickstart", [], files["data"])
    outcomes = score_results_file(files["detections"], read_truth(config, labels_only=True), config).outcomes
    assert outcomes.match_types.tolist() == [MatchType.IGNORED] * 2 + [MatchType.TRUE_POSITIVE] * 3

    strict = detkit.evaluate(**files, overrides=["data.labelled_classes=all"])
    assert all(figures["AP"] < 70 for figures in by_kind(strict).values())
    assert "not labelled" not in format_metrics(strict)
