"""A user's own Dataset, behind the same gates."""

import json
import random

import numpy as np
import pytest
import torch
import torchvision
from torchvision import tv_tensors

import detkit
from detkit.config.resolver import load_config
from detkit.data.interop.own_dataset import OwnDatasets
from tests.helpers import findings, prepare, random_lists

SHORT = ["train.max_steps=2", "train.batch_size=2", "train.eval_every=9"]


class Pairs(torch.utils.data.Dataset):
    def __init__(self, change=lambda index, target: target, seed=0):
        self.images, self.targets = random_lists([(96, 128)] * 6, [2, 3, 0, 1, 2, 3], seed=seed)
        self.change = change

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index], self.change(index, self.targets[index])


@pytest.mark.parametrize("workers", [0, 1])
def test_it_trains_and_is_scored(workers, tmp_path):
    overrides = [*SHORT, f"data.workers={workers}"]
    run = detkit.train("quickstart", Pairs(), tmp_path, overrides, val=Pairs(seed=1), classes=["a", "b", "c"])
    assert detkit.load(run.checkpoint).model.classes == ((1, "a"), (2, "b"), (3, "c"))
    assert sum(row["objects"] for row in run.metrics["segm"]["per_class"].values()) == 11


def test_without_val_a_split_is_held_out_and_class_rules_apply(tmp_path):
    dataset = Pairs()
    dataset.classes = ["__background__", "a", "b", "c"]
    run = detkit.train("quickstart", dataset, tmp_path, [*SHORT, "data.drop_classes=[b]"])
    assert detkit.load(run.checkpoint).classes == ["a", "c"]
    assert json.loads((tmp_path / "held_out.json").read_text())["images"][0]["file_name"].startswith("item ")


def test_torchvisions_coco_dataset_gives_the_samples_that_the_files_do(shapes):
    coco = torchvision.datasets.CocoDetection(shapes / "images", shapes / "train.json")
    dataset = torchvision.datasets.wrap_dataset_for_transforms_v2(coco, ("boxes", "labels", "masks"))
    config = load_config("quickstart", ["data.val_fraction=0"], shapes / "train.json")
    own, files = prepare(config, OwnDatasets(dataset, None, ["triangle", "square", "circle"])), prepare(config)
    assert own.splits.classes == files.splits.classes and len(own.train) == 8
    for ours, theirs in ((own.train.sample(index), files.train.sample(index)) for index in range(8)):
        assert np.array_equal(ours.image, theirs.image) and np.array_equal(
            ours.instances.labels, theirs.instances.labels
        )
        np.testing.assert_allclose(ours.instances.boxes, theirs.instances.boxes, atol=1e-4)
        assert [m.encode(ours.size) for m in ours.instances.masks] == [
            m.encode(ours.size) for m in theirs.instances.masks
        ]


def spoil(index, target):
    as_xywh = tv_tensors.BoundingBoxes(target["boxes"], format="XYWH", canvas_size=(96, 128))
    return target | {1: {"labels": target["labels"] * 0}, 4: {"boxes": as_xywh}}.get(index, {})


def test_all_bad_items_are_named_before_training_and_can_be_dropped(tmp_path):
    with pytest.raises(detkit.DetkitError, match=r"(?s)item 1, object 0.*label 0.*item 4: the boxes are XYWH"):
        detkit.train("quickstart", Pairs(spoil), tmp_path, SHORT)
    detkit.train("quickstart", Pairs(spoil), tmp_path, [*SHORT, "data.drop_bad_records=true"])
    assert len((tmp_path / "dropped.txt").read_text().splitlines()) == 2


def test_a_random_transform_that_spoils_an_item_later_is_caught_too(tmp_path):
    fetches = []

    def crop_away_later(index, target):
        fetches.append(index)
        return target | ({"boxes": target["boxes"] + 500} if len(fetches) > 7 else {})

    with pytest.raises(detkit.DetkitError, match=r"(?s)outside its image.*item \d"):
        detkit.train("quickstart", Pairs(crop_away_later), tmp_path, [*SHORT, "data.workers=0"])


def test_a_loader_or_stray_arguments_are_refused(shapes, tmp_path):
    with pytest.raises(detkit.DetkitError, match="not its loader"):
        detkit.train("quickstart", torch.utils.data.DataLoader(Pairs()), tmp_path)
    with pytest.raises(detkit.DetkitError, match="go with a Dataset"):
        detkit.train("quickstart", shapes, tmp_path, val=Pairs())


class Cropped(Pairs):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def __getitem__(self, index):
        image, target = super().__getitem__(index)
        width = 127 - int(self.draw() * 12)
        return image[..., :width], target | {"masks": target["masks"][..., :width]}


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(())])
def test_random_transforms_vary_in_training_and_stand_still_in_scoring(draw):
    data = prepare(load_config("quickstart"), OwnDatasets(Cropped(draw), None, None))
    sizes = [[data.train.sample(0, (0, step)).size for step in range(20)] for _ in range(2)]
    assert len(set(sizes[0])) > 1 and sizes[0] == sizes[1]  # which is what makes a resumed run exact
    assert {data.val.sample(0).size for _ in range(20)} == {data.splits.truth.images[0].size}


def test_a_validation_image_that_cannot_be_held_still_is_refused():
    data = prepare(load_config("quickstart"), OwnDatasets(Cropped(np.random.default_rng(0).random), None, None))
    with pytest.raises(detkit.DetkitError, match="differs each time"):
        for _ in range(20):
            data.val.sample(0)


def test_subsets_and_concatenations_keep_the_names():
    pets, same, other = Pairs(), Pairs(seed=1), Pairs(seed=2)
    pets.classes = ["cat", "dog", "eel"]
    same.classes = ["__background__", *pets.classes]
    other.classes = pets.classes[::-1]
    most, _ = torch.utils.data.random_split(pets, [5, 1], torch.Generator().manual_seed(0))
    config = load_config("quickstart", ["data.val_fraction=0"])

    for dataset in (most, torch.utils.data.Subset(most, range(5)), most + same):
        splits = prepare(config, OwnDatasets(dataset, None, None)).splits
        assert list(splits.train.categories.values()) == pets.classes
    with pytest.raises(detkit.DetkitError, match="different classes"):
        OwnDatasets(most + other, None, None)


def coco_dataset(folder, split):
    coco = torchvision.datasets.CocoDetection(folder / "images", folder / f"{split}.json")
    return torchvision.datasets.wrap_dataset_for_transforms_v2(coco, ("boxes", "labels", "masks"))


def test_a_dataset_scores_as_its_files_do(run, shapes, tmp_path):
    dataset = coco_dataset(shapes, "val")
    metrics = detkit.evaluate(run.checkpoint, dataset, overrides=["device=cpu"], report=tmp_path / "report.html")
    for kind in ("bbox", "segm"):
        assert metrics[kind]["AP50"] == pytest.approx(run.metrics[kind]["AP50"]) and metrics[kind]["AP50"] > 0
    assert "data:image/jpeg" in (tmp_path / "report.html").read_text()

    # Its own names win over the model's order.
    class Reversed(list):
        classes = ("circle", "square", "triangle")

    renumbered = Reversed((image, target | {"labels": 4 - target["labels"]}) for image, target in dataset)
    # The classes are averaged in another order, which can change the last digit.
    ap = detkit.evaluate(run.checkpoint, renumbered, overrides=["device=cpu"])["bbox"]["AP"]
    assert ap == pytest.approx(metrics["bbox"]["AP"], abs=1e-9)


def test_labels_keep_their_meaning_when_the_model_never_met_one(tmp_path):
    def without_two(index, target):
        return target | {"labels": torch.where(target["labels"] == 2, 3, target["labels"])}

    dataset = Pairs(without_two)
    run = detkit.train(
        "quickstart", dataset, tmp_path, [*SHORT, "data.allow_leaks=true"], val=dataset, classes=["a", "b", "c"]
    )
    per_class = detkit.evaluate(run.checkpoint, dataset, overrides=["data.allow_leaks=true"])["bbox"]["per_class"]
    threes = sum(int((dataset[index][1]["labels"] == 3).sum()) for index in range(6))
    assert (per_class["a"]["objects"], per_class["c"]["objects"]) == (11 - threes, threes)


def test_a_results_file_is_scored_against_a_dataset(tmp_path):
    dataset = Pairs()
    rows = [
        {"image_id": index, "category_id": int(label), "bbox": [x0, y0, x1 - x0, y1 - y0], "score": 1}
        for index, target in enumerate(dataset.targets)
        for label, (x0, y0, x1, y1) in zip(target["labels"], target["boxes"].tolist(), strict=True)
    ]
    (tmp_path / "found.json").write_text(json.dumps(rows))
    assert detkit.evaluate(data=dataset, detections=tmp_path / "found.json")["bbox"]["AP"] == pytest.approx(100)


def test_check_counts_a_dataset_and_lists_its_faults(shapes):
    summary = detkit.check(coco_dataset(shapes, "train"))
    files = detkit.check(shapes / "train.json")
    assert (summary["images"], summary["objects"]) == (files["images"], files["objects"])

    def background(index, target):
        return target | {"labels": target["labels"] * 0} if index == 4 else target

    bad_target = findings(Pairs(background))["bad_target"]
    assert bad_target["count"] == 1 and "item 4" in bad_target["examples"][0]
