import pytest
import torch

from detkit.models.roi_heads.mask_head import mask_quality
from tests.helpers import frozen_model, random_batch

HEADS = ["model.box_head.max_detections=12", "model.keypoint_head={convs: 1, channels: 8, names: [a, b]}"]


@pytest.mark.parametrize(
    ("cells", "quality"),
    [([1, 1, 0, 0], 1), ([0.9, 0.6, 0.4, 0.1], 1.5 / 2.5), ([0.4, 0.4, 0.4, 0.4], 0), ([0, 0, 0, 0], 0)],
)
def test_the_quality_is_the_expected_iou(cells, quality):
    assert mask_quality(torch.tensor(cells).float().view(2, 2)).item() == pytest.approx(quality)


def test_rescoring_reorders_whole_detections_and_the_threshold_holds_for_the_product():
    batch = random_batch()
    plain = frozen_model(*HEADS).eval().detect(batch, 0.0)
    model = frozen_model(*HEADS, "model.mask_head.rescore=true").eval()
    found = model.detect(batch, 0.0)

    scores, order = (plain.scores * mask_quality(plain.masks)).sort(descending=True, stable=True)
    assert plain.valid.all() and (order.diff() < 0).any() and found.is_finite
    assert torch.equal(found.scores, scores)
    for name in ("boxes", "labels", "masks", "keypoints"):
        assert torch.equal(getattr(found, name), getattr(plain, name)[[[0], [1]], order])

    threshold = scores.flatten().quantile(0.5).item()
    strict = model.detect(batch, threshold)
    assert torch.equal(strict.valid, scores > threshold) and strict.valid.sum() < (plain.scores > threshold).sum()
    torch.testing.assert_close(strict.boxes[strict.valid], found.boxes[strict.valid])


def test_a_suppressed_box_does_not_keep_the_best_score():
    model = frozen_model("model.mask_head.rescore=true", "model.box_head.nms_iou=0").eval()
    found = model.detect(random_batch(), 0.05)
    assert found.valid.any() and not found.valid.all()
    assert (found.scores[~found.valid] <= 0.05).all()
