import pytest
import torch
import torchvision

from detkit.ops.bilinear import Grid
from detkit.ops.mask_targets import crop_masks
from scripts.peers.twins import as_lists
from tests.helpers import random_batch, random_boxes


@pytest.mark.parametrize("grid", [Grid(28, 28, 2, True), Grid(28, 28, 0, False), Grid(5, 9, 0, True)])
def test_equals_roi_align_on_whole_masks(grid):
    batch = random_batch()
    masks = batch.targets.masks
    for image, target in enumerate(as_lists(batch)[1]):
        boxes = random_boxes(30, (120, 140), torch.Generator().manual_seed(image)) - 5
        objects = torch.arange(30) % len(target["masks"])
        rois = torch.cat([objects[:, None], boxes], 1)
        expected = torchvision.ops.roi_align(target["masks"][:, None].float(), rois, grid[:2], 1.0, *grid[2:])[:, 0]
        cover = crop_masks(masks.pixels, masks.windows[image, objects], batch.sizes[image].expand(30, 2), boxes, grid)
        assert 0.05 < expected.mean() < 0.95
        torch.testing.assert_close(cover, expected, atol=1e-4, rtol=0)
