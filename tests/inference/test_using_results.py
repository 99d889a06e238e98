import pickle
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image

import detkit
from detkit.drawing.picture import class_colour
from detkit.inference.predictions import Masks, Prediction
from detkit.structures.keypoints import Skeleton
from detkit.structures.masks import Bitmap
from tests.helpers import liven, random_batch, tiny_model

SIZE = (60, 90)
IMAGE = np.random.default_rng(0).integers(0, 256, (*SIZE, 3), np.uint8)


@pytest.fixture
def found():
    boxes = np.array([[10, 20, 30, 50], [40.5, 5, 60, 15.5], [70, 40, 90, 60]], np.float32)
    bitmaps = [
        Bitmap(int(x), int(y), np.ones((n, 2 * n), bool)) for n, (x, y) in zip((5, 4, 3), boxes[:, :2], strict=True)
    ]
    return Prediction(
        SIZE,
        boxes,
        scores=np.array([0.75, 0.5, 0.25], np.float32),
        labels=np.array([0, 1, 0]),
        names=["cat", "<dog>", "cat"],
        masks=Masks((partial(mask.moved, 0, 0) for mask in bitmaps), SIZE),
        best_score=0.75,
        keypoints=np.arange(9, dtype=np.float32).reshape(3, 1, 3),
        skeleton=Skeleton(("nose",)),
        read_image=lambda: IMAGE,
    )


@pytest.mark.parametrize(
    ("index", "rows"),
    [
        (1, [1]),
        (np.int64(-1), [2]),
        (slice(1, None), [1, 2]),
        ([2, 0], [2, 0]),
        ([], []),
        (np.array([True, False, True]), [0, 2]),
        (torch.tensor([False, True, False]), [1]),
    ],
)
def test_an_index_filters_every_field(found, index, rows):
    picked = found[index]
    assert len(picked) == len(rows) and bool(picked) == bool(rows)
    assert picked.rows() == [found.rows()[row] for row in rows]
    assert np.array_equal(np.asarray(picked.masks), np.asarray(found.masks)[rows])
    assert np.asarray(picked.masks).dtype == bool and picked.centres.shape == (len(rows), 2)
    assert picked.plot().size == SIZE[::-1]


@pytest.mark.parametrize("index", [3, [True, False], "cat", False, 0.5])
def test_a_wrong_index_is_refused(found, index):
    with pytest.raises(IndexError):
        found[index]


def test_measures_rows_and_crops(found):
    assert found.counts == {"cat": 2, "<dog>": 1} and found.named("cat").scores.tolist() == [0.75, 0.25]
    assert [one.names for one in found] == [["cat"], ["<dog>"], ["cat"]]
    assert found.areas.tolist() == np.asarray(found.masks).sum((1, 2)).tolist() == [50, 32, 18]
    assert found.centres[0].tolist() == [20, 35]
    assert sorted(found.polygons[0][0].tolist()) == [[10, 20], [10, 25], [20, 20], [20, 25]]
    assert np.array_equal(found.crops()[1], IMAGE[5:16, 40:60])
    box = {"x0": 10, "y0": 20, "x1": 30, "y1": 50}
    nose = {"nose_x": 0, "nose_y": 1, "nose_confidence": 2}
    sizes = {"area": 50, "diameter": 7.979, "length": 10.77, "width": 5, "angle": 0, "touches_border": False}
    expected = {"class": "cat", "score": 0.75, **box, "mask_area": 50, **nose, **sizes}
    assert found.rows()[0] == pytest.approx(expected, abs=1e-3)


def test_pictures(found):
    assert found.plot(np.zeros_like(IMAGE)).getpixel((10, 45)) == class_colour(0)
    assert 'src="data:image/jpeg' in found._repr_html_() and "2 cat, 1 &lt;dog&gt;" in found._repr_html_()
    with pytest.raises(detkit.DetkitError, match=r"\(30, 90\), but the objects were found in \(60, 90\)"):
        found.plot(IMAGE[:30])


def test_a_prediction_keeps_its_image_within_a_budget(run, shapes, tmp_path, monkeypatch):
    path = shutil.copy(shapes / "images/val_0001.png", "here.png")
    pixels = np.array(Image.open(path))
    monkeypatch.setattr("detkit.inference.pixels.MOST_BYTES", 2 * pixels.nbytes)
    predictor = detkit.load(run.checkpoint, device=torch.device("cpu"))
    from_file, oldest, _, newest = predictor([path, pixels, pixels, pixels], 0.05)
    expected = oldest.plot(pixels)

    pixels[:] = 0
    monkeypatch.chdir(tmp_path)
    pickle.dumps(predictor)
    del predictor
    assert from_file.plot() == newest.plot() == pickle.loads(pickle.dumps(newest)).plot() == expected
    assert oldest._repr_html_() is None
    with pytest.raises(detkit.DetkitError, match=r"found.plot\(image\)"):
        oldest.crops()


def test_a_device_that_is_none_is_refused(run):
    with pytest.raises(detkit.DetkitError, match="'gpu' is not a device"):
        detkit.load(run.checkpoint, device="gpu")


def test_a_model_from_ones_own_loop_is_saved_and_loaded(tmp_path):
    model = liven(tiny_model())
    detkit.save(model, tmp_path / "mine.safetensors")
    path = detkit.save(torch.nn.Sequential(model), tmp_path / "mine.safetensors", threshold=0.25)
    loaded = detkit.load(path, device="cpu")
    assert model.training and loaded.classes == ["a", "b", "c"] and loaded.threshold == 0.25
    ours, theirs = (one.detect(random_batch()) for one in (model.eval(), loaded.model))
    assert ours.valid.any() and torch.equal(ours.boxes, theirs.boxes) and torch.equal(ours.masks, theirs.masks)


def test_save_replaces_no_other_weights(run, tmp_path):
    path = shutil.copy(run.checkpoint, tmp_path)
    with pytest.raises(detkit.DetkitError, match="would overwrite"):
        detkit.save(tiny_model(), path)
    with pytest.raises(detkit.DetkitError, match="Linear that holds 0"):
        detkit.save(torch.nn.Linear(1, 1), "other.safetensors")
