"""Holding out a validation split, and merging datasets."""

import json
import shutil

import numpy as np
import pytest

import detkit
from detkit.config.resolver import load_config
from tests.data import writers
from tests.helpers import coco, findings, prepare, write_dataset


@pytest.fixture
def unsplit(shapes, tmp_path):
    return shutil.copytree(shapes, tmp_path / "set", ignore=shutil.ignore_patterns("val*"))


def held_out(folder, *overrides):
    data = prepare(load_config("quickstart", overrides, folder))
    trained = {data.train.sample(index).name for index in range(len(data.train))}
    held = {str(image.path) for image in data.splits.truth.images} if data.splits.has_val else set()
    assert not trained & held
    return held


def test_the_held_out_split_follows_its_own_seed_and_not_the_files_order(unsplit):
    first = held_out(unsplit, "data.val_fraction=0.4")
    document = json.loads((unsplit / "train.json").read_text())
    (unsplit / "train.json").write_text(json.dumps({name: rows[::-1] for name, rows in document.items()}))
    assert len(first) == 3 and held_out(unsplit, "data.val_fraction=0.4", "train.seed=5") == first
    assert held_out(unsplit, "data.val_fraction=0.4", "data.split_seed=1") != first
    assert held_out(unsplit, "data.val_fraction=0") == set()


@pytest.mark.parametrize("seed", range(4))
def test_copies_stay_together_and_a_rare_class_stays_in_training(unsplit, seed):
    document = json.loads((unsplit / "train.json").read_text())
    document["categories"].append({"id": 9, "name": "rare"})
    document["annotations"][0]["category_id"] = 9
    (unsplit / "train.json").write_text(json.dumps(document))
    copies = {str(unsplit / f"images/train_000{number}.png") for number in (2, 3, 4)}
    for path in sorted(copies)[1:]:
        shutil.copy(min(copies), path)
    held = held_out(unsplit, "data.val_fraction=0.5", f"data.split_seed={seed}")
    assert str(unsplit / "images/train_0001.png") not in held and (copies <= held or not copies & held)


def test_the_run_records_the_split_and_eval_scores_the_same(unsplit, tmp_path):
    run = detkit.train(
        "quickstart", unsplit, tmp_path / "run", ["train.max_steps=8", "train.eval_every=9", "device=cpu"]
    )
    for data in (None, unsplit / "train.json", run.folder / "held_out.json"):
        assert detkit.evaluate(run.checkpoint, data, overrides=["device=cpu"]) == run.metrics

    def objects(metrics):
        return sum(row["objects"] for row in metrics["bbox"]["per_class"].values())

    whole = detkit.evaluate(run.checkpoint, overrides=[f"data.val={unsplit / 'train.json'}"])
    assert 0 < objects(run.metrics) < objects(whole) == detkit.check(unsplit)["objects"]


def test_with_nothing_held_out_a_run_scores_nothing(unsplit, tmp_path):
    run = detkit.train("quickstart", unsplit, tmp_path / "run", ["train.max_steps=1", "data.val_fraction=0"])
    assert run.metrics == {} and run.checkpoint.is_file() and not (run.folder / "held_out.json").exists()


def test_datasets_of_different_formats_merge_by_class_name(tmp_path):
    folders = [write_dataset(tmp_path / "first", seed=50), writers.write(writers.yolo_polygons, tmp_path / "second")]
    data = prepare(load_config("quickstart", ["data.val_fraction=0", "data.rename_classes.cône=cone"], folders))
    assert data.splits.classes == [(3, "cat"), (17, "dog"), (1, "cone")]
    samples = [data.train.sample(index) for index in range(5)]
    assert [sample.instances.labels.tolist() for sample in samples] == [[0, 1], [0], [0, 2], [0], []]
    for own in (sample.instances for sample in samples):
        np.testing.assert_allclose(np.reshape([mask.extent() for mask in own.masks], (-1, 4)), own.boxes, atol=1e-4)
    found = findings(folders[0], overrides=[f"data.train=[{folders[0]}, {folders[1]}]"])["class_not_in_source"]
    assert "'cône'" in found["examples"][0] and "'dog'" in found["examples"][1]


@pytest.mark.parametrize("name", ["val.json", "valid/_annotations.coco.json"])
def test_a_damaged_validation_file_is_not_passed_over(name, tmp_path):
    writers.write_text(write_dataset(tmp_path, coco()) / name, "")
    assert name in findings(tmp_path)["unreadable_file"]["examples"][0]
