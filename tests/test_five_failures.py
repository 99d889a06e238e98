"""The five failures that detkit exists to end: each cannot happen, or is refused with place, cause and fix."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import detkit
from detkit.config.heads import BoxHeadConfig
from detkit.engine import setup
from detkit.engine.train_step import TrainStep
from detkit.models.roi_heads.box_head import select_detections
from detkit.models.roi_heads.mask_head import MaskHead
from detkit.models.sampling import sample
from detkit.ops.dispatch import Ops
from detkit.structures.instances import Instances
from tests.engine.recipes import FEW_DETECTIONS
from tests.helpers import coco, random_batch, random_lists, tiny_model, write_dataset


def refusal(function, *arguments):
    with pytest.raises(detkit.DetkitError) as caught:
        function(*arguments)
    return str(caught.value)


def test_1_an_roi_past_the_batch_is_refused():
    rois = torch.tensor([[0.0, 0, 0, 4, 4], [1, 0, 0, 4, 4]])
    message = refusal(detkit.ops.roi_align, torch.ones(1, 3, 8, 8), rois, 2, 1.0)
    assert "RoI 1" in message and "batch of 1" in message and "fix: the first column" in message


def test_2_a_position_in_the_class_table_is_never_used_as_an_roi_row():
    boxes = torch.tensor([0.0, 0, 5, 5]) + 10 * torch.arange(3 * 50.0).view(1, 3, 50, 1)
    scores = torch.zeros(1, 3, 50)
    scores[0, 2, 49], scores[0, 1, 7] = 0.9, 0.8
    found = select_detections(boxes, scores, 0.05, BoxHeadConfig(), Ops())
    assert found.labels[found.valid].tolist() == [49, 7]
    assert torch.equal(found.boxes[found.valid], boxes[0, [2, 1], [49, 7]])


def test_2_the_mask_branch_of_validation_runs_before_the_first_step(shapes, tmp_path, monkeypatch):
    events = []
    detect, step = MaskHead.detect, TrainStep.__call__
    monkeypatch.setattr(MaskHead, "detect", lambda *a: events.append(int(a[2].valid.sum())) or detect(*a))
    monkeypatch.setattr(TrainStep, "__call__", lambda *a: events.append("step") or step(*a))
    detkit.train("quickstart", shapes, tmp_path, ["train.max_steps=1", "model.box_head.score_threshold=0.99"])
    assert events[0] > 0 and events[1] == "step"


def test_3_an_unlisted_category_is_refused_before_the_model_is_built(tmp_path, monkeypatch):
    document = coco()
    document["annotations"][2]["category_id"] = 47
    monkeypatch.setattr(setup, "initial_model", lambda *_: pytest.fail("the model was built"))
    message = refusal(detkit.train, "quickstart", write_dataset(tmp_path, document), tmp_path / "run")
    assert "annotation 103 in image 2 (2.jpg) has category 47" in message and "data.drop_classes" in message


def test_3_boxes_and_labels_cannot_fall_out_of_step():
    images, targets = random_lists()
    targets[1]["labels"] = targets[1]["labels"][:1]
    message = refusal(detkit.validate_targets, images, targets, 4)
    assert "2 boxes but 1 labels" in message and "image 1" in message and "skip its box too" in message
    assert "different lengths" in refusal(Instances.of, [[0, 0, 1, 1]] * 2, [0], [False] * 2, [None] * 2, [1, 2])
    kept = Instances.of([[0, 0, 1, 1], [2, 2, 3, 3]], [0, 1], [False] * 2, [None] * 2, "ab")[np.array([False, True])]
    assert (kept.boxes.tolist(), kept.labels.tolist(), kept.ids.tolist()) == ([[2, 2, 3, 3]], [1], ["b"])


def test_4_a_step_never_calls_randperm_and_samples_in_bounds_at_production_size():
    called = set()

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            called.add(str(op))
            return op(*arguments, **options or {})

    model, batch = tiny_model(), random_batch()
    state = (torch.arange(2 * 270_000) % 3 - 1).view(2, -1)
    with Record():
        model(batch)
        samples = sample(state, 256, 0.5, seed=0)
    assert "aten.topk.default" in called and not any("rand" in name for name in called)
    assert samples.valid.all() and torch.equal(state.gather(1, samples.index), samples.positive.long())


@pytest.mark.parametrize(
    ("field", "value", "parts"),
    [
        ("masks", torch.rand(2, 16) * 90, ["polygon coordinates", "image 1", "draw each polygon"]),
        ("masks", torch.zeros(110, 90), ["one label map", "image 1", "split it"]),
        ("labels", torch.tensor([1, 13]), ["outside 1..12", "image 1, object 1", "label 13", "K + 1"]),
    ],
)
def test_5_masks_that_are_no_masks_and_labels_past_the_head_are_refused(field, value, parts):
    images, targets = random_lists()
    targets[1][field] = value
    message = refusal(detkit.validate_targets, images, targets, 13)
    assert [part for part in parts if part not in message] == []


def test_5_the_head_is_sized_from_the_data(tmp_path):
    run = detkit.train("quickstart", write_dataset(tmp_path), tmp_path / "run", ["train.max_steps=1", FEW_DETECTIONS])
    model = detkit.load(run.checkpoint).model
    assert model.classes == ((3, "cat"), (17, "dog")) and model.box_head.classifier.out_features == 3
