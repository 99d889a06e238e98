import csv
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from detkit.cli.main import main
from detkit.inference.backend import unlabelled
from detkit.inference.predictions import Prediction
from detkit.inference.tracking import with_tracks

pytest.importorskip("trackers")


def test_in_a_fast_pan_each_object_keeps_one_id():
    """The camera moves further in a frame than an object is wide. Objects enter and leave, and one is missed once."""
    random = np.random.default_rng(0)
    ground = cv2.resize(random.integers(0, 256, (30, 100, 3), np.uint8), (800, 240), interpolation=cv2.INTER_CUBIC)
    corners = np.array([(x, y) for x in range(30, 620, 90) for y in (40, 150)])

    frames, shown = [], []
    for number, left in enumerate(range(0, 440, 22)):
        is_seen = (corners[:, 0] >= left) & (corners[:, 0] + 16 <= left + 320)
        is_seen[6] &= number != 5
        rows = random.permutation(np.flatnonzero(is_seen))
        boxes = np.c_[corners[rows], corners[rows] + 16].astype(np.float32) - (left, 0, left, 0)
        scores = np.full(len(rows), 0.3, np.float32)  # under the tracker's own thresholds
        found = Prediction((240, 320), boxes, scores, np.zeros(len(rows), int), ["dot"] * len(rows), None, 0.3)
        frames.append((unlabelled(ground[:, left : left + 320]), found))
        shown += rows.tolist()

    ids = np.concatenate([found.track_ids for _, found in with_tracks(frames, threshold=0.2, frame_rate=25)])
    assert len(set(zip(shown, ids.tolist(), strict=True))) == len(corners)
    assert set(ids.tolist()) == set(range(1, len(corners) + 1))


def test_predict_writes_the_ids_and_counts_the_objects(run, photo_file, capsys):
    Image.open(photo_file).save("stack.tif", save_all=True, append_images=[Image.open(photo_file)] * 3)
    predict = ["predict", "--checkpoint", str(run.checkpoint), "--track", "--csv"]
    assert main([*predict, "stack.tif", "--out", "out"]) == 0

    rows = list(csv.DictReader(Path("out/predictions.csv").read_text("utf-8-sig").splitlines()))
    assert {row["frame"] for row in rows if row["track_id"] == "1"} == {"0", "1", "2", "3"}
    assert f"stack.tif: {len({row['track_id'] for row in rows} - {''})} distinct objects" in capsys.readouterr().out
    assert main([*predict, str(photo_file)]) == 1 and "no input is a video" in capsys.readouterr().err
