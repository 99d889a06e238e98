import numpy as np
import pytest

from detkit.evaluation import bootstrap
from detkit.evaluation.bootstrap import Resampled, weighted_aps
from detkit.evaluation.results_file import _parse_rows
from detkit.evaluation.scoring import score
from scripts.simulate_intervals import coverage
from tests.evaluation.test_analysis import truth_of
from tests.evaluation.test_scoring import random_problem


def scored(document, rows, tmp_path):
    truth = truth_of(document, tmp_path)
    images = {image.id: image for image in truth.images}
    return score(truth, _parse_rows(dict(enumerate(rows)), images, truth, None, tmp_path), ["bbox", "segm"])


def with_copies(rows, key, counts):
    return [row | {key: 100 * row[key] + copy} for row in rows for copy in range(counts[row[key]])]


@pytest.mark.parametrize("counts", [(1, 1, 1, 1), (2, 0, 1, 1), (0, 3, 0, 1)])
def test_weights_give_the_ap_of_a_split_with_those_copies(counts, tmp_path, monkeypatch):
    monkeypatch.setattr(bootstrap, "VALUES_AT_A_TIME", 1)
    document, rows = random_problem(0)
    rows.append(rows[0] | {"image_id": 4})  # in an image without objects
    rows = [row | {"score": row["score"] / 2 + number * 1e-5} for number, row in enumerate(rows)]
    whole = scored(document, rows, tmp_path)

    by_id = {image["id"]: count for image, count in zip(document["images"], counts, strict=True)}
    labels = with_copies(document["annotations"], "image_id", by_id)
    document["images"] = [
        image | {"file_name": str(image["id"])} for image in with_copies(document["images"], "id", by_id)
    ]
    document["annotations"] = [label | {"id": id} for id, label in enumerate(labels, 1)]
    expected = scored(document, with_copies(rows, "image_id", by_id), tmp_path).metrics
    for kind in expected:
        aps = weighted_aps(whole.matches[kind], np.array([counts, (0, 0, 0, 4)], np.float32))
        # pycocotools' recall steps are rounded, so it reads a few of them one detection later.
        assert aps[0] == pytest.approx(expected[kind]["AP"], abs=0.05) and np.isnan(aps[1])


def test_the_interval_covers_a_known_ap():
    assert 0.9 <= coverage(images=13, classes=1, trials=150) <= 0.98


def test_an_interval_needs_two_images_and_stays_in_range():
    aps = np.array([0.0, 9, 1, 30])
    assert Resampled(aps, images=1).interval(5) is None
    low, high = Resampled(aps, images=4).interval(5)
    assert 0 <= low < 5 < high <= 100
    assert Resampled(aps, 4).paired_interval(Resampled(aps - 2, 4), 2) == (2, 2)
