"""Seeded damage to each format's files: nothing crashes, and whatever is accepted passes the second gate."""

import json
import random
import re

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as codec

import detkit
from detkit.api.check import inspect
from detkit.config.resolver import load_config
from detkit.data.loading.batches import EvaluationBatches
from detkit.data.mask_table import MaskTable, pack_masks
from detkit.evaluation.scoring import score
from detkit.structures.masks import Bitmap, Polygons
from tests.data import writers
from tests.helpers import prepare, training_batches

NUMBERS = [
    "0",
    "-1",
    "1",
    "0.05",
    "0.999",
    "47.95",
    "48",
    "63.9",
    "64",
    "500",
    "-0.0",
    "1e-9",
    "1e9",
    "1e308",
    "9" * 25,
]
OTHERS = ["null", "true", '""', '"x"', '"\\ud800"', '"7"', "[]", "{}", "[[]]", "[1, 2]", "NaN"]
TOKENS = r'(?<![\w."])-?\d+\.?\d*(?![\w."])|"[^"\n]*"|\[[^\[\]{}]*\]|\{[^{}]*\}'


def damage(folder, draw):
    path = draw.choice(sorted(path for path in folder.rglob("*.*") if path.suffix != ".jpg" and path.is_file()))
    if path.suffix == ".png":
        ids = np.array(Image.open(path))
        ids[draw.randrange(len(ids)) :: draw.randint(1, 60), draw.randrange(64) :: draw.randint(1, 60)] = (
            draw.randrange(9)
        )
        Image.fromarray(ids[: 48 if draw.random() < 0.6 else 20]).save(path)
    elif tokens := list(
        re.finditer(TOKENS if draw.random() < 0.4 else TOKENS.partition("|")[0], text := path.read_text("utf-8"))
    ):
        token = draw.choice(tokens)
        path.write_text(text[: token.start()] + draw.choice(NUMBERS * 2 + OTHERS) + text[token.end() :], "utf-8")


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("writer", writers.WRITERS, ids=lambda writer: writer.__name__)
def test_whatever_is_accepted_passes_the_second_gate(writer, tmp_path, seeds=range(20)):
    accepted = 0
    for seed in seeds:
        draw, folder = random.Random(seed), writers.write(writer, tmp_path / str(seed))
        for _ in range(draw.randint(1, 3)):
            damage(folder, draw)
        overrides = ["augment.scale_jitter=[0.1, 3]", f"data.drop_bad_records={seed % 2}", "train.batch_size=3"]
        has_masks = inspect(folder, overrides=overrides).written.get("train")
        config = load_config(
            "quickstart", overrides + ([] if has_masks and has_masks.has_masks() else ["model.mask_head=null"]), folder
        )
        try:
            data = prepare(config)
        except detkit.DetkitError:
            continue
        accepted += 1
        batches = training_batches(data, config)
        assert all(batches[step].targets.boxes.isfinite().all() for step in range(3))
        assert (
            len(EvaluationBatches(data.val, config.model.input, 1, len(data.splits.classes), masks=True)[0].images) == 1
        )
        assert score(data.splits.truth, [], ["bbox", "segm"]).metrics["bbox"]["AP"] in (0, None)
        assert not inspect(detkit.convert(folder, folder / "out", overrides=overrides)[0]).findings.errors()
    assert 0.2 * len(seeds) < accepted < len(seeds)


@pytest.mark.parametrize("seed", range(30))
def test_cocos_fast_reading_equals_its_plain_one(seed, tmp_path):
    """A byte order mark sends a file down the plain path."""
    damage(writers.write(writers.coco, tmp_path), random.Random(seed))
    path, readings = tmp_path / "labels/result.json", []
    for encoding in ("utf-8", "utf-8-sig"):
        path.write_text(path.read_text("utf-8"), encoding)
        inspection = inspect(path)
        rows = [
            (i.id, *e[:-3], e.mask and e.mask.extent(), e.keypoints.tolist())
            for i, e in inspection.written["train"].entries()
        ]
        readings.append((rows, json.dumps(inspection.summary())))
    assert readings[0] == readings[1]


@pytest.mark.parametrize("seed", range(5))
def test_the_mask_table_keeps_each_mask_and_measures_it_as_one_by_one(seed):
    draw, size = np.random.default_rng(seed), (300, 400)

    def polygons():
        return Polygons(
            tuple(draw.uniform(0, 300, (draw.integers(3, 9), 2)).round(seed) for _ in range(draw.integers(1, 4)))
        )

    masks = [[polygons(), None, Bitmap(5, 7, draw.random((9, 9)) < 0.5).to_rle(size)][i % 3] for i in range(30)]
    written = [[p.ravel().tolist() for p in m.parts] if isinstance(m, Polygons) else m or [] for m in masks]
    (first, _), (second, measures) = pack_masks(written[:11]), pack_masks(written[11:])
    table = MaskTable.join([first, second])
    assert [table[i] and table[i].encode(size) for i in range(30)] == [mask and mask.encode(size) for mask in masks]
    np.testing.assert_allclose(measures.extent, [mask.extent() if mask else [np.nan] * 4 for mask in masks[11:]])
    np.testing.assert_allclose(measures.area, [mask.area() if mask else 0 for mask in masks[11:]])
    assert codec.area(table[0].encode(size)) > 0
