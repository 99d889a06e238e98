"""Weights and images that are the same on every machine, and give plenty of detections."""

import re
import zlib

import numpy as np
import torch
from PIL import Image
from torchvision.models import detection
from torchvision.models.detection._utils import overwrite_eps
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

from tests.helpers import SHARED

PHOTOS = SHARED / "data/sets/coco-mini/images"
# Without these, random heads give even scores, boxes that never move and masks at one half.
GAINS = {
    r"bottom_up\.stem\.conv1\.weight": 1 / 58,  # detectron2 does not divide by the pixels' deviation
    r"(bn3|conv3\.norm)\.weight": 0.3,
    r"(rpn\.head\.bbox_pred|anchor_deltas)\.weight": 0.1,
    r"box_predictor\.bbox_pred\.weight": 0.3,
    r"cls_score\.weight": 1.5,
    r"(mask_fcn_logits|mask_head\.predictor)\.weight": 3,
}


def seeded_state(shapes):
    """A tensor for each name in `shapes`, drawn from the name alone."""
    return {name: _seeded_tensor(name, tuple(shape)) for name, shape in shapes.items()}


def seed_weights(model):
    model.load_state_dict(seeded_state({name: tensor.shape for name, tensor in model.state_dict().items()}))
    return model.eval()


def published(name):
    """The model as torchvision builds it for its COCO weights, but with seeded ones."""
    if name.endswith("v2"):
        return seed_weights(getattr(detection, name)())
    kind = {"mask": detection.MaskRCNN, "fast": detection.FasterRCNN, "keyp": detection.KeypointRCNN}[name[:4]]
    model = kind(resnet_fpn_backbone(backbone_name="resnet50", weights=None), 2 if "keypoint" in name else 91)
    overwrite_eps(model, 0.0)
    return seed_weights(model)


def _seeded_tensor(name, shape):
    if name.endswith("num_batches_tracked"):
        return torch.tensor(7)
    values = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32) * 2 - 1
    if len(shape) > 1:
        # Centred, or the ReLUs' mean would drown the image and one class would win everywhere.
        values -= values.mean(tuple(range(1, len(shape))), keepdims=True)
        values *= np.sqrt(6 / np.prod(shape[1:]))
    else:
        values = 1 + 0.3 * values if name.endswith(("weight", "running_var")) else 0.1 * values
    return torch.from_numpy(values * next((gain for key, gain in GAINS.items() if re.search(key, name)), 1))


def drawn_image(size=(200, 270), seed=0):
    """Overlapping rectangles with noise, uint8 [H, W, 3]."""
    random = np.random.default_rng(seed)
    image = np.zeros((*size, 3), np.int64)
    for _ in range(60):
        top, left, height, width = random.integers(0, [*size, size[0] // 2, size[1] // 2])
        image[top : top + height, left : left + width] = random.integers(0, 216, 3)
    return (image + random.integers(0, 40, image.shape)).astype(np.uint8)


def photographs(count=2):
    """Real ones, at their own sizes."""
    return [np.array(Image.open(path).convert("RGB")) for path in sorted(PHOTOS.glob("*.jpg"))[:count]]


def as_it_is(image):
    """The overrides under which detkit does not resize an image."""
    return ["device=cpu", f"model.input.short_side={min(image.shape[:2])}", "model.input.max_side=9999"]
