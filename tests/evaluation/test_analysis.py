import json

import numpy as np
import pytest

from detkit.api.check import inspect
from detkit.evaluation import analysis
from detkit.evaluation.matching import CocoResult
from detkit.evaluation.outcomes import MatchType, Outcomes
from detkit.evaluation.scoring import score
from detkit.structures.masks import Polygons
from tests.helpers import coco


def truth_of(document, tmp_path):
    (tmp_path / "val.json").write_text(json.dumps(document))
    return next(iter(inspect(tmp_path / "val.json", labels_only=True).written.values()))


@pytest.fixture
def outcomes(tmp_path):
    """One detection of each match type, on a cat and a dog in image 1, and a cat and a crowd of dogs in image 2."""
    document = coco()
    document["annotations"].append({"id": 9, "image_id": 2, "category_id": 17, "bbox": [0, 0, 20, 20], "iscrowd": 1})
    results = [
        CocoResult(1, 3, 0.95, (40, 0, 9, 9)),
        CocoResult(1, 3, 0.9, (4, 6, 20, 30)),
        CocoResult(2, 17, 0.8, (2, 2, 8, 8)),
        CocoResult(1, 3, 0.4, (34, 20, 24, 20)),
        CocoResult(1, 3, 0.3, (5, 6, 20, 30)),
        CocoResult(2, 3, 0.2, (30, 14, 10, 28)),
    ]
    return Outcomes.of(truth_of(document, tmp_path), results[::-1])


def test_each_kind_of_mistake_and_its_cost(outcomes):
    match_types = [
        MatchType.BACKGROUND,
        MatchType.TRUE_POSITIVE,
        MatchType.IGNORED,
        MatchType.WRONG_CLASS,
        MatchType.DUPLICATE,
        MatchType.LOOSE_BOX,
    ]
    assert outcomes.match_types.tolist() == match_types
    base, gains = analysis.costs(outcomes)
    assert base == pytest.approx(12.6, abs=0.1)  # half the cats at precision one half, and no dog
    expected = {"wrong class": 50, "loose box": 9.9, "duplicate": 0, "background": 12.6, "missed": 0}
    assert {name: gain for name, (gain, _) in gains.items()} == pytest.approx(expected, abs=0.1)


def test_the_threshold_the_counts_and_the_confusions(outcomes):
    assert analysis.best_threshold(outcomes, floor=0.05) == pytest.approx(0.65)
    assert np.array(analysis.count_by(outcomes, "class", 0.35)).tolist() == [[1, 0], [2, 0], [1, 1]]
    assert sorted(zip(*analysis.confusions(outcomes, 0.35), strict=True)) == [(0, 0), (0, 2), (1, 0), (2, 0)]


def test_without_hits_there_is_no_threshold(outcomes):
    nothing = Outcomes.of(outcomes.truth, [])
    assert analysis.best_threshold(nothing, 0.05) is None and analysis.costs(nothing)[0] == 0
    assert sorted(zip(*analysis.confusions(nothing, 0.5), strict=True)) == [(0, 2), (0, 2), (1, 2)]


@pytest.mark.parametrize("seed", range(10))
def test_the_hits_are_cocos(seed, tmp_path):
    random, document = np.random.default_rng(seed), coco()

    def drawn():
        box = np.r_[random.uniform(0, 14, 2), random.uniform(15, 30, 2)].tolist()
        return int(random.integers(1, 3)), int(random.choice([3, 17])), box

    rows = [drawn() for _ in range(20)]
    document["annotations"] = [
        {"id": id, "image_id": image, "category_id": category, "bbox": box, "iscrowd": int(id == 3)}
        for id, (image, category, box) in enumerate(rows)
    ]
    results = [
        CocoResult(image, category, random.random(), box) for image, category, box in (drawn() for _ in range(40))
    ]
    truth = truth_of(document, tmp_path)
    assert analysis.costs(Outcomes.of(truth, results))[0] == pytest.approx(
        score(truth, results, ["bbox"]).metrics["bbox"]["AP50"]
    )


def test_by_masks_a_right_box_can_be_wrong(tmp_path):
    document = coco()
    document["annotations"][2]["segmentation"] = []
    results = [
        CocoResult(row["image_id"], row["category_id"], score, row["bbox"], Polygons.of_box(*mask).encode((48, 64)))
        for row, score, mask in zip(
            document["annotations"], (0.9, 0.8, 0.7), [(4, 6, 24, 36), (34, 20, 42, 40), (30, 14, 60, 42)], strict=True
        )
    ]
    truth = truth_of(document, tmp_path)
    assert Outcomes.of(truth, results).is_true_positive.all()
    by_masks = Outcomes.of(truth, results, by_masks=True)
    assert by_masks.match_types.tolist() == [MatchType.TRUE_POSITIVE, MatchType.LOOSE_BOX, MatchType.IGNORED]
    assert analysis.costs(by_masks)[0] == pytest.approx(score(truth, results, ["segm"]).metrics["segm"]["AP50"])
