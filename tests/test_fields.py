"""A new per-object field goes from a Dataset to a head's loss, and no transform knows its name."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import detkit
from detkit.config.resolver import load_config
from detkit.data.interop.own_dataset import OwnDatasets
from detkit.data.loading.collate import collate
from detkit.engine.checkpoint.failed_step import read_record, write_record
from detkit.engine.fast_step.buckets import Buckets, copy_into, shape_of, static_batch
from detkit.parts import BoxHead, masked_mean
from detkit.structures import fields
from detkit.structures.instances import Instances, Sample
from tests.engine.recipes import TINY
from tests.helpers import prepare, random_lists, rows_of, training_batches

SMALL = [setting for setting in TINY if setting.startswith(("device", "model")) and "backbone" not in setting]
SMALL.append("model.backbone.width=8")
EVERY_CHANGE = (
    "augment={flip: 0.5, vertical_flip: 0.5, quarter_turn: 0.5, scale_jitter: [0.8, 1.6], crop: [64, 64],"
    " rotation: 20, mosaic: 0.6, copy_paste: 0.5}"
)


def squares(**keys):
    """Six items with up to three squares. Each square has a weight of its own, and is painted in that gray."""
    items = []
    for index, count in enumerate([3, 2, 0, 1, 2, 3]):
        boxes = torch.tensor([[4, 4, 30, 30], [44, 6, 72, 34], [20, 38, 44, 62]])[:count]
        grays = 30 + 36 * index + 12 * torch.arange(count)
        masks = torch.zeros(count, 64, 80, dtype=torch.uint8)
        for mask, (x0, y0, x1, y1) in zip(masks, boxes, strict=True):
            mask[y0:y1, x0:x1] = 1

        image = (masks * grays[:, None, None]).sum(0).to(torch.uint8).expand(3, -1, -1)
        target = {"boxes": boxes, "labels": torch.ones(count), "masks": masks, "weight": grays / 255}
        target |= {name: make(target) for name, make in keys.items()}
        items.append((image, target if count else {"image_id": index}))
    return items


def batches_of(dataset, *overrides):
    config = load_config("quickstart", [*SMALL, "data.val_fraction=0", *overrides])
    return training_batches(prepare(config, OwnDatasets(dataset, None, None)), config)


def painted_weights(batch):
    """The commonest gray under each object's mask, [B, G]. Resampling blends the pixels at its edge."""
    masks = batch.targets.masks
    weights = torch.zeros(batch.targets.valid.shape)
    for image, slot in batch.targets.valid.nonzero().tolist():
        start, x0, y0, width, height = masks.windows[image, slot].tolist()
        mask = masks.pixels[start : start + width * height].view(height, width).bool()
        weights[image, slot] = batch.images[image, y0 : y0 + height, x0 : x0 + width, 0][mask].mode().values / 255
    return weights


class WeightedHead(BoxHead):
    def losses(self, outputs, rois, batch):
        weights = batch.targets.extras["weight"].gather(1, rois.objects)
        errors = self.class_errors(outputs.logits, rois, batch)
        weighted = masked_mean(errors * torch.where(rois.samples.positive, weights, 1), rois.samples.valid)

        # The log then shows whether each RoI got the weight that its object's pixels have.
        mismatch = (weights - painted_weights(batch).gather(1, rois.objects)).abs()
        checks = {"mismatch": masked_mean(mismatch, rois.samples.positive)}
        checks["weight"] = masked_mean(weights, rois.samples.positive)
        return super().losses(outputs, rois, batch) | {"class": weighted} | checks


def test_a_weight_goes_from_a_dataset_through_every_augmentation_into_a_heads_loss(tmp_path):
    head = f"model.box_head.type={__name__}:WeightedHead"
    overrides = [*SMALL, EVERY_CHANGE, head, "train.max_steps=8", "train.eval_every=8", "data.allow_leaks=true"]
    detkit.train(
        "quickstart", squares(), tmp_path, [*overrides, "train.log_every=1", "train.batch_size=2"], val=squares()
    )
    rows = [row for row in rows_of(tmp_path) if "loss_mismatch" in row]
    assert len(rows) >= 8 and max(row["loss_mismatch"] for row in rows) < 1 / 255
    assert np.mean([row["loss_weight"] for row in rows]) > 30 / 255


@pytest.mark.parametrize("library", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_object_keeps_its_own_value_and_row(library, monkeypatch):
    overrides = [EVERY_CHANGE]
    if library:
        Path("my_warps.py").write_text(
            "import albumentations as A\nwarp = A.Compose([A.Affine(scale=1.4, interpolation=0, p=1)])"
        )
        monkeypatch.syspath_prepend(Path.cwd())
        overrides.append("augment.albumentations=my_warps:warp")

    batches = batches_of(
        squares(twice=lambda target: [[weight] * 2 for weight in target["weight"].tolist()]), *overrides
    )
    sys.modules.pop("my_warps", None)
    objects = 0
    for batch in (batches[position] for position in range(20)):
        valid, extras = batch.targets.valid, batch.targets.extras
        torch.testing.assert_close(extras["weight"][valid], painted_weights(batch)[valid])
        assert torch.equal(extras["twice"], extras["weight"][..., None].expand(-1, -1, 2))
        assert not extras["weight"][~(valid | batch.targets.crowd)].any()
        objects += int(valid.sum())
    assert objects > 60


def test_a_new_geometric_kind_needs_one_method(monkeypatch):
    class Point(fields.Field):
        def moved(self, values, affine):
            return fields.move_points(values, affine.matrix).astype(np.float32)

    monkeypatch.setitem(fields.KINDS, "centre", Point())
    dataset = squares(
        centre=lambda target: target["boxes"].view(-1, 2, 2).float().mean(1),
        keypoints=lambda target: torch.nn.functional.pad(
            target["boxes"].view(-1, 2, 2).float().mean(1), (0, 1), value=2
        )[:, None],
    )
    batches = batches_of(dataset, EVERY_CHANGE, "model.keypoint_head={convs: 1, channels: 8}")
    for targets in (batches[position].targets for position in range(10)):
        torch.testing.assert_close(targets.extras["centre"], targets.keypoints[:, :, 0, :2])


def test_other_keys_are_ignored_and_asking_for_one_says_why(caplog):
    caplog.set_level("INFO")
    dataset = squares(
        image_id=lambda _: torch.tensor([7]),
        area=lambda target: target["masks"].sum((1, 2)),
        size=lambda _: torch.tensor([64, 80]),  # it looks like a field wherever there are two objects
        file_name=lambda _: "ab",
        names=lambda target: ["square"] * len(target["boxes"]),
        polygons=lambda target: [[0] * (row + 1) for row in range(len(target["boxes"]))],
        raw=lambda target: [{"id": 1}] * len(target["boxes"]),
        depth=lambda target: target["masks"].float(),
        year=lambda _: torch.tensor(1999),
        nothing=lambda _: None,
    )
    batches = batches_of(dataset, "train.batch_size=1", "model.backbone.norm=gn")
    epoch = [batches[position].targets for position in range(6)]
    assert [list(targets.extras) for targets in epoch] == [["weight"]] * 6  # also the image without objects
    assert "'size', which in item 0" in caplog.text
    with pytest.raises(detkit.DetkitError, match=r"(?s)no extra field 'size'.*\['weight'\].*for each box"):
        epoch[0].extras["size"]


def weighted_batch(first, second):
    images, targets = random_lists()
    return detkit.make_batch(images, [targets[0] | first, targets[1] | second], num_classes=4, seed=0)


def test_a_field_that_some_objects_lack_gets_no_default():
    assert not weighted_batch({"weight": [1.0, 2, 3]}, {}).targets.extras


def test_keypoints_that_some_objects_lack_are_unlabelled():
    keypoints = weighted_batch({}, {"keypoints": torch.ones(2, 4, 3)}).targets.keypoints
    assert keypoints.shape == (2, 3, 4, 3) and keypoints.sum((1, 2, 3)).tolist() == [0, 24]


def test_a_field_survives_selection_the_static_batch_and_the_failed_step_file(tmp_path):
    batch = weighted_batch({"track.id": [5, 6, 7]}, {"track.id": np.array([8, 9])})
    assert batch.select([1]).targets.extras["track.id"].tolist() == [[8, 9, 0]]

    capacity = Buckets.survey([batch, batch]).capacity
    static = static_batch(shape_of(batch), capacity, torch.device("cpu"))
    copy_into(static, batch)
    assert static.targets.extras["track.id"].tolist() == [[5, 6, 7, 0, 0, 0], [8, 9, 0, 0, 0, 0]]
    assert capacity.holds(batch.targets) and not capacity.holds(weighted_batch({}, {}).targets)

    write_record([(1, batch)], tmp_path / "failed.safetensors")
    [(_, again)] = read_record(tmp_path / "failed.safetensors")
    torch.testing.assert_close(again.tensors(), batch.tensors(), atol=0, rtol=0)


def test_a_transforms_own_field_must_be_numbers_for_each_object():
    instances = Instances.of([[0, 0, 5, 5]], [0], [False], [None], [1])
    with pytest.raises(detkit.DetkitError, match=r"different lengths.*2 weight"):
        replace(instances, extras={"weight": np.ones(2)})

    sample = Sample("a.jpg", np.zeros((8, 8, 3), np.uint8), replace(instances, extras={"name": np.array(["cat"])}))
    with pytest.raises(detkit.DetkitError, match="'name' is not an array of numbers"):
        collate([sample], classes=1)


def test_a_field_is_float32_in_every_batch_if_any_item_gives_floats():
    assert weighted_batch({"weight": [1, 2, 3]}, {"weight": [0.5, 1]}).targets.extras["weight"].dtype == torch.float32

    dataset = squares(cost=lambda target: [0.5] if len(target["boxes"]) == 1 else [2] * len(target["boxes"]))
    batches = batches_of(dataset, "train.batch_size=1", "model.backbone.norm=gn")
    costs = [batches[position].targets.extras["cost"] for position in range(6)]
    assert {cost.dtype for cost in costs} == {torch.float32}
    assert torch.cat(costs, 1).unique().tolist() == [0, 0.5, 2]
