"""The two places where detkit itself must be changed for a dry run, as they depend on large tensors' values."""

import math
from contextvars import ContextVar
from functools import wraps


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
