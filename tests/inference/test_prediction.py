import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.models.detection.roi_heads import paste_masks_in_image

import detkit
from detkit.inference.paste import GridMask
from tests.helpers import random_boxes


def sampled_at_pixel_centres(grids, boxes, size):
    x0, y0, x1, y1 = boxes[:, :, None, None].unbind(1)
    x = (torch.arange(size[1]) + 0.5 - x0) / (x1 - x0) * 2 - 1
    y = (torch.arange(size[0])[:, None] + 0.5 - y0) / (y1 - y0) * 2 - 1
    return torch.nn.functional.grid_sample(grids, torch.stack(torch.broadcast_tensors(x, y), -1), align_corners=False)


@pytest.mark.parametrize(
    ("style", "whole"), [("exact", sampled_at_pixel_centres), ("torchvision", paste_masks_in_image)]
)
def test_box_local_pasting_equals_pasting_on_the_whole_image(style, whole):
    generator, size = torch.Generator().manual_seed(0), (150, 200)
    boxes = torch.cat([random_boxes(60, size, generator, smallest=0.3), torch.tensor([[0.0, 0, 200, 150]])])
    grids = torch.rand(len(boxes), 1, 28, 28, generator=generator) ** 0.3
    for grid, box, expected in zip(grids[:, 0], boxes, whole(grids, boxes, size)[:, 0].numpy(), strict=True):
        mask = GridMask(grid.numpy(), box.numpy(), size, style)().to_array(size)
        assert ((mask == (expected >= 0.5)) | (np.abs(expected - 0.5) < 1e-3)).all()


def test_a_file_a_pillow_image_and_an_array_give_the_same(run, shapes):
    predictor, path = detkit.load(run.checkpoint), shapes / "images/train_0001.png"
    with Image.open(path) as image:
        first, *others = (predictor(given, 0.05) for given in (path, image, np.asarray(image)))
    assert predictor.classes == ["triangle", "square", "circle"]
    assert len(first.boxes) == len(first.names) == len(first.masks) > 0
    assert all(np.array_equal(first.boxes, other.boxes) for other in others)
    with pytest.raises(detkit.DetkitError, match="uint8"):
        predictor(np.zeros((9, 9, 3), bool))


def test_results_are_in_the_original_images_pixels(run, shapes):
    predictor = detkit.load(run.checkpoint)
    with Image.open(shapes / "images/train_0001.png") as image:
        small, large = predictor(image, 0.05), predictor(image.resize((480, 384)), 0.05)
    assert large.size == (384, 480)
    assert np.abs(large.boxes / 3 - small.boxes[0]).max(1).min() < 2


def test_tensors_lists_and_batches_keep_their_order(run, shapes):
    predictor = detkit.load(run.checkpoint, ["inference.batch_size=2", "model.box_head.score_threshold=0.05"])
    first, second = (np.array(Image.open(shapes / f"images/train_000{number}.png")) for number in (1, 2))
    tall, tensor = second.transpose(1, 0, 2), torch.from_numpy(second).permute(2, 0, 1)
    expected = [predictor(image).boxes for image in (tall, first, second, second)]
    for found, boxes in zip(predictor([tall, first, tensor, tensor / 255]), expected, strict=True):
        assert len(boxes)
        np.testing.assert_allclose(found.boxes, boxes, atol=1e-3)
    assert len(predictor(tensor[None])) == len(predictor(first[None])) == 1 and predictor([]) == []
    for bad, message in ((tensor * 1.0, "from 0 to 1"), (tensor[0], r"uint8 \[128, 160\]"), (7, "of type int")):
        with pytest.raises(detkit.DetkitError, match=message):
            predictor(bad)
