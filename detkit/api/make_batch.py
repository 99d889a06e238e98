"""`detkit.make_batch`: a Batch from torchvision-style lists, for people who train in their own loop."""

from collections.abc import Sequence

from torch import Tensor

from detkit.data.interop.tensor_lists import Target, as_sample, check_lists
from detkit.data.loading.collate import collate
from detkit.public import public
from detkit.structures.batch import Batch


@public
def make_batch(images: Sequence[Tensor] | Tensor, targets: Sequence[Target], num_classes: int, seed: int) -> Batch:
    """Validate the lists as `validate_targets` does, and pack them for a detkit model.

    Images are RGB [C, H, W], uint8 or float from 0 to 1, and are not resized. `iscrowd` marks
    regions to ignore. Other keys with a value for each object are in `batch.targets.extras`. `seed`
    decides which anchors and RoIs are sampled, so change it at every step.
    """
    check_lists(images, targets, num_classes)
    samples = [
        as_sample(image, target, num_classes, f"image {position}")
        for position, (image, target) in enumerate(zip(images, targets, strict=True))
    ]
    foreground_classes = num_classes - 1
    return collate(samples, foreground_classes, seed)
