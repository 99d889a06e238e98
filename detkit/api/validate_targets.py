"""`detkit.validate_targets`: the checks on targets, for people who train in their own loop."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from detkit.data.interop.tensor_lists import Target, check_lists, validate_pair
from detkit.public import public


@public
def validate_targets(
    images: Sequence[Tensor] | Tensor, targets: Sequence[Target], num_classes: int
) -> list[dict[str, Any]]:
    """Raise a DetkitError, naming image, object, cause and fix, if the targets cannot be trained on.

    `images` are [C, H, W]. A target has `boxes` [N, 4] as corners in pixels, and `labels` [N] from
    1 to `num_classes` - 1, since 0 is the background. It may have `masks` [N, H, W] of 0 and 1, and
    `keypoints` [N, P, 3].

    Returns a copy with float32 boxes, int64 labels and uint8 masks. The inputs are never changed.
    """
    check_lists(images, targets, num_classes)
    return [
        validate_pair(image, target, num_classes, f"image {position}")
        for position, (image, target) in enumerate(zip(images, targets, strict=True))
    ]
