"""Images that are labelled for only some classes, from their files to the batch."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import detkit
from detkit.config.resolver import load_config, validate_stored
from detkit.data.checks.inspection import Inspection
from detkit.data.discovery.sources import training_labels
from detkit.data.interop.own_dataset import OwnDatasets
from detkit.data.loading.collate import collate
from detkit.data.preparation import TrainingData, accept_training_data, read_training_data
from detkit.engine.checkpoint.failed_step import read_record, write_record
from detkit.structures.category import Category
from detkit.structures.instances import Instances, Sample
from tests.helpers import SHARED, coco, findings, needs_shared, prepare, random_lists, training_batches, write_dataset


def config_for(paths, *overrides):
    return load_config("quickstart", ["data.val_fraction=0", *overrides], paths)


def unlabelled_names(data, source=None):
    source = source or data.train
    names = np.array([category.name for category in data.splits.classes])
    masks = [source.sample(index).unlabelled for index in range(len(source))]
    return [None if mask is None else names[mask].tolist() for mask in masks]


def only(name, lists_all=False):
    document = coco()
    (category,) = [row for row in document["categories"] if row["name"] == name]
    document["annotations"] = [row for row in document["annotations"] if row["category_id"] == category["id"]]
    return document if lists_all else document | {"categories": [category]}


@pytest.fixture
def two(tmp_path):
    return [write_dataset(tmp_path / name, only(name), seed=seed) for name, seed in (("cat", 0), ("dog", 10))]


@pytest.fixture
def federated(tmp_path):
    """The first image has a cat and a dog, the second a cat and a bird."""
    document = coco()
    document["categories"].append({"id": 5, "name": "bird"})
    document["annotations"].append(document["annotations"][1] | {"id": 104, "image_id": 2, "category_id": 5})
    document["images"][0].update(neg_category_ids=[5, 999], not_exhaustive_category_ids=[17])
    document["images"][1].update(neg_category_ids=[], not_exhaustive_category_ids=[])
    document["categories"].append({"id": 6, "name": "fish"})
    document["annotations"].append(document["annotations"][2] | {"id": 105, "image_id": 1, "category_id": 6})
    return write_dataset(tmp_path / "federated", document)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ([], [["dog"], ["dog", "fish"]]),
        (["data.labelled_classes=all"], [None, None]),
        (["data.drop_classes=[dog]"], [[], ["fish"]]),
        (["data.keep_classes=[cat, bird]"], [None, None]),
        (["data.rename_classes={fish: pet, cat: pet}"], [["dog"], ["pet", "dog"]]),
    ],
)
def test_lvis_labels_what_is_present_or_absent_unless_it_is_not_exhaustive(federated, overrides, expected):
    assert unlabelled_names(prepare(config_for(federated, *overrides))) == expected
    assert ("federated_labels" in findings(federated, overrides=overrides)) == (expected[0] is not None)


def test_a_list_of_categories_that_is_none_is_an_error(tmp_path):
    document = coco()
    document["images"][1]["neg_category_ids"] = "17"
    (example,) = findings(write_dataset(tmp_path, document))["bad_entry"]["examples"]
    assert "images[1]: its neg_category_ids is '17'" in example


@needs_shared
def test_lvis_own_sample():
    path = SHARED / "data/exports/lvis-1/lvis_val_100.json"
    inspection = Inspection(config_for(path), labels_only=True)
    inspection.read(training_labels(inspection.config, inspection.findings))

    document = json.loads(path.read_text())
    names = {row["id"]: row["name"] for row in document["categories"]}
    for image, row in zip(inspection.written["train"].images, document["images"], strict=True):
        present = {one["category_id"] for one in document["annotations"] if one["image_id"] == row["id"]}
        ids = present.union(row["neg_category_ids"]).difference(row["not_exhaustive_category_ids"])
        assert image.labelled == {names[id] for id in ids}


def test_merged_datasets_are_labelled_for_their_own_classes(two):
    assert unlabelled_names(prepare(config_for(two))) == [["dog"], ["dog"], ["cat"], ["cat"]]
    assert findings(two)["class_not_in_source"]["examples"][0] == f"{two[0]} is not labelled for 'dog'"

    for stated in ("data.labelled_classes=all", "data.rename_classes.dog=cat"):
        assert unlabelled_names(prepare(config_for(two, stated))) == [None] * 4
        assert "class_not_in_source" not in findings(two, overrides=[stated])


def test_a_listed_class_without_objects_is_labelled_unless_the_user_says_otherwise(tmp_path):
    seeds = {"cat": 0, "dog": 10}
    folders = [write_dataset(tmp_path / name, only(name, lists_all=True), seed=seeds[name]) for name in seeds]
    assert unlabelled_names(prepare(config_for(folders))) == [None] * 4
    assert findings(folders)["class_unused_in_source"]["count"] == 2
    assert unlabelled_names(prepare(config_for(folders, "data.labelled_classes=used")))[1:3] == [["dog"], ["cat"]]


def test_images_that_name_no_class_are_background(two, tmp_path):
    empty = write_dataset(tmp_path / "empty", coco() | {"categories": [], "annotations": []}, seed=20)
    assert unlabelled_names(prepare(config_for([*two, empty])))[3:] == [["cat"], [], []]


def test_held_out_images_stay_partly_labelled(two):
    data = prepare(load_config("quickstart", ["data.val_fraction=0.5"], two))
    expected = [["dog"] if "cat" in image.path.parts else ["cat"] for image in data.splits.val.images]
    assert expected and unlabelled_names(data, data.val) == expected
    assert all(len(image.labelled) == 1 for image in data.splits.truth.images)


def test_kept_classes_are_unlabelled_even_if_the_data_lists_them(tmp_path):
    folder = write_dataset(tmp_path, only("cat", lists_all=True))
    write_dataset(folder / "val", coco(), "val.json", seed=10)
    config = config_for(folder, "model.weights=unread", "model.keep_weights_classes=true")
    inspection = read_training_data(config)
    data = TrainingData.of(accept_training_data(inspection, config, [Category(1, "dog"), Category(2, "cow")]), config)
    assert unlabelled_names(data) == [["dog", "cow"]] * 2
    assert unlabelled_names(data, data.val) == [["cow"]] * 2
    assert not {"unused_class", "class_not_in_train"} & {finding.code for finding in inspection.findings}


@pytest.mark.parametrize("kind", ["two", "federated"])
def test_convert_keeps_what_is_unlabelled(kind, request, tmp_path):
    paths = request.getfixturevalue(kind)
    detkit.convert(paths, tmp_path / "out")
    assert unlabelled_names(prepare(config_for(tmp_path / "out"))) == unlabelled_names(prepare(config_for(paths)))


class Rebuild:
    def __call__(self, sample, random):
        return Sample(sample.name, sample.image, sample.instances)


def test_augmentation_carries_them_and_a_flip_swaps_them(two, tmp_path):
    changes = ["flip=1", "quarter_turn=1", "swap_classes=[[cat, dog]]", f"transforms=[{{type: '{__name__}:Rebuild'}}]"]
    config = config_for(two, *(f"augment.{change}" for change in changes))
    batch = training_batches(prepare(config), config)[0]
    assert batch.targets.unlabelled.tolist() == [
        ["/cat/" in name, "/dog/" in name] for name in map(_posix, batch.names)
    ]

    write_record([(1, batch)], tmp_path / "failed.safetensors")
    ((_, read),) = read_record(tmp_path / "failed.safetensors")
    assert torch.equal(read.targets.unlabelled, batch.targets.unlabelled)


def _posix(name):
    return name.replace("\\", "/")


def test_a_mask_of_another_length_is_refused():
    sample = Sample("a.jpg", np.zeros((4, 4, 3), np.uint8), Instances.of())
    assert collate([sample], 3).targets.unlabelled is None
    with pytest.raises(detkit.DetkitError, match=r"bool \[2\]"):
        collate([replace(sample, unlabelled=np.ones(2, bool))], 3)


def test_a_users_targets_name_their_unlabelled_classes():
    images, targets = random_lists(objects=(3, 3))
    targets[0].update(labels=torch.tensor([1, 2, 3]), unlabelled_classes=torch.tensor([3]))
    assert detkit.make_batch(images, targets, 4, 0).targets.unlabelled.tolist() == [[0, 0, 1], [0, 0, 0]]

    own = OwnDatasets(list(zip(images, targets, strict=True)), None, ["a", "b", "c"])
    assert unlabelled_names(prepare(config_for((), "data.drop_classes=[a]"), own)) == [["c"], []]

    for bad in ([0], [4], ["c"], 3, torch.tensor([False, False, True])):
        targets[0]["unlabelled_classes"] = bad
        with pytest.raises(detkit.DetkitError, match="labels from 1 to 3"):
            detkit.validate_targets(images, targets, 4)


def test_a_run_that_was_stored_without_the_key_stays_fully_labelled():
    stored = load_config("quickstart").model_dump(mode="json")
    assert validate_stored(stored).data.labelled_classes == "auto"
    stored["version"] = 1
    del stored["data"]["labelled_classes"]
    assert validate_stored(stored).data.labelled_classes == "all"
