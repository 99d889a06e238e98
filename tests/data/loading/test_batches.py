import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import detkit
from detkit.config.resolver import load_config
from detkit.data.loading import loader
from detkit.data.loading.collate import collate
from detkit.data.loading.sampler import TrainingSampler, equal_size_batches, repeat_factors
from scripts.peers.twins import as_lists
from tests.helpers import prepare, training_batches, write_dataset

CPU = torch.device("cpu")


def batches_of(folder, *overrides):
    config = load_config("quickstart", ["data.val_fraction=0", *overrides], folder)
    return training_batches(prepare(config), config)


@pytest.mark.parametrize("resize", ["pillow", "torchvision"])
def test_pixels_boxes_and_masks_stay_together(shapes, resize):
    batches = batches_of(shapes, "augment.scale_jitter=[0.6, 1.7]", f"model.input.resize={resize}")
    assert len({tuple(size) for size in batches[0].sizes.tolist()}) == 4
    for step in range(3):
        for image, target in zip(*as_lists(batches[step]), strict=True):
            bright = image.amax(0) > 0.72
            drawn = target["masks"].any(0).bool()
            assert (bright & drawn).sum() / (bright | drawn).sum() > 0.88
            for box, mask in zip(target["boxes"], target["masks"], strict=True):
                rows, columns = mask.nonzero().T
                extent = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
                assert (extent - box).abs().max() < 2.5


def test_a_batch_depends_only_on_seed_and_step(shapes):
    batches = batches_of(shapes, "augment.scale_jitter=[0.8, 1]")
    direct = [batches[step] for step in reversed(range(6))][::-1]
    for loaded, expected in zip(loader.load(batches, np.arange(6), CPU, workers=2), direct, strict=True):
        assert torch.equal(loaded.images, expected.images) and loaded.seed == expected.seed
        assert torch.equal(loaded.targets.masks.pixels, expected.targets.masks.pixels)
    assert batches_of(shapes, "train.seed=1")[0].names != direct[0].names


def test_an_epoch_has_every_image_and_groups_by_aspect():
    sizes = np.array([(10, 20)] * 13 + [(20, 10)] * 8)
    batches = TrainingSampler(sizes, 4, seed=0).epoch(0)
    assert batches.shape == (6, 4) and set(batches.ravel()) == set(range(21))
    assert sum(len(set(batch < 13)) > 1 for batch in batches) <= 1
    assert not np.array_equal(batches, TrainingSampler(sizes, 4, seed=0).epoch(1))


def test_a_rare_class_repeats_its_images():
    images, labels = np.array([0, 1, 0, 0]), np.array([0, 0, 1, 1])  # a cat in both images, and dogs in the first
    assert repeat_factors(images, labels, 2, 1.0) == pytest.approx([2**0.5, 1])
    assert repeat_factors(images, labels, 2, 0.5) == pytest.approx([1, 1])
    order = TrainingSampler(np.ones((20, 2)), 1, seed=0, repeats=np.r_[2.5, 1.5, np.ones(18)])
    counts = np.array([np.bincount(order.epoch(epoch).ravel()) for epoch in range(200)])
    assert counts.min() == 1 and set(counts.sum(1)) == {22}
    assert counts.mean(0)[:3] == pytest.approx([2.5, 1.5, 1], abs=0.1)


def test_the_micro_batches_of_all_ranks_make_up_the_step(shapes):
    config = load_config("quickstart", ["train.batch_size=8"], shapes)
    whole, dealt = (training_batches(prepare(config), config, parts) for parts in (1, 4))
    positions = np.concatenate([dealt.positions(range(3, 4), rank, 2)[0] for rank in (0, 1)])
    assert sum((dealt[position].names for position in positions), ()) == whole[3].names
    assert len({dealt[position].seed for position in positions}) == 4


def test_evaluation_batches_hold_each_image_once_with_its_own_padding():
    assert equal_size_batches([(32, 64), (64, 32), (32, 64), (32, 64)], 2) == [[0, 2], [3], [1]]


def test_a_workers_error_arrives_without_a_traceback(tmp_path):
    batches = batches_of(write_dataset(tmp_path), "train.batch_size=1")
    second = batches[1].names[0]
    (tmp_path / second).write_bytes(b"")
    with pytest.raises(detkit.DetkitError) as caught:
        list(loader.load(batches, np.arange(2), CPU, workers=1))
    assert caught.value.where == second and "Traceback" not in str(caught.value)


@pytest.mark.skipif(not loader.SHARED_MEMORY.is_dir(), reason="needs /dev/shm")
def test_too_little_shared_memory_means_fewer_workers(shapes, monkeypatch, caplog):
    usage = shutil.disk_usage(shapes)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert len(list(loader.load(batches_of(shapes), np.arange(6), CPU, workers=2))) == 6
    assert "--shm-size" in caplog.text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": np.float32([[0, 0, 5, 5], [9, 9, 9, 20]])}, "positive width"),
        ({"boxes": np.float32([[0, 0, 5, 5], [90, 9, 99, 20]])}, "outside its image"),
        ({"labels": np.int64([0, 2])}, r"label outside 0\.\.1"),
        ({"masks": np.array([None, np.ones((48, 64))], dtype=object)}, "not a boolean bitmap"),
    ],
)
def test_a_sample_spoilt_by_augmentation_never_reaches_a_batch(tmp_path, change, message):
    sample = batches_of(write_dataset(tmp_path)).source.sample(0)
    spoilt = replace(sample, instances=replace(sample.instances, **{"masks": np.full(2, None)} | change))
    with pytest.raises(detkit.DetkitError, match=message) as caught:
        collate([spoilt], classes=2)
    assert "1.jpg, annotation 102" in caught.value.where
