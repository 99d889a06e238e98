"""The places where detkit itself must be changed for a dry run, as they depend on large tensors' values."""

import math
from contextvars import ContextVar
from functools import wraps

LARGEST_BOX = (1333, 800)  # a whole image, in the configs that decode keypoints as torchvision does


def trust_kernels(dispatch):
    """Their self-test would compare made-up values."""
    dispatch.check_kernel = lambda *_: None


def count_the_worst_case(detector):
    """Give the mask and keypoint heads as many RoIs as they can ever get."""
    from detkit.models.roi_heads import foreground

    most_positives = ContextVar("most_positives", default=None)  # an image's, while a model trains
    real_losses = detector.Detector.losses
    real_count = foreground._rounded_count

    @wraps(real_losses)
    def losses(model, *args, **kwargs):
        token = most_positives.set(model.config.box_head.most_positives)
        try:
            return real_losses(model, *args, **kwargs)
        finally:
            most_positives.reset(token)

    def worst_count(wanted):
        count = real_count(wanted)  # it reads from the GPU, which must still fail in a capture
        if not wanted.is_cuda:
            return count
        images, slots = wanted.shape
        steps = math.ceil(images * (most_positives.get() or slots) / foreground.GPU_ROI_STEP)
        return steps * foreground.GPU_ROI_STEP

    detector.Detector.losses = losses
    foreground._rounded_count = worst_count


def decode_in_the_largest_box(keypoint_head):
    """torchvision's decoding enlarges one object's heatmaps after another, each to the size of its box."""
    real_offsets = keypoint_head._offsets_as_torchvision

    def offsets(logits, boxes):
        first = real_offsets(logits[:1], boxes.new_tensor([[0, 0, *LARGEST_BOX]]))
        return first.expand(len(logits), -1, -1)

    keypoint_head._offsets_as_torchvision = offsets
