import torch
from torchvision.ops import box_iou

from detkit.ops.nms import suppress
from tests.helpers import random_boxes


def test_equals_the_greedy_definition_in_each_group():
    generator = torch.Generator().manual_seed(0)
    boxes = random_boxes(3 * 150, (50, 50), generator).view(3, 150, 4)
    valid = torch.rand(3, 150, generator=generator) < torch.tensor([[1.0], [0.5], [0.0]])
    for group, keep in enumerate(suppress(boxes, valid, 0.4)):
        iou, kept = box_iou(boxes[group], boxes[group]), []
        for index in valid[group].nonzero()[:, 0].tolist():
            if not (iou[index, kept] > 0.4).any():
                kept.append(index)
        assert keep.nonzero()[:, 0].tolist() == kept
