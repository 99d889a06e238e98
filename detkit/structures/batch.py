"""What goes into the model and what comes out: whole-batch tensors, padded, with validity masks.

Where detectron2 has a list with one `Instances` for each image, these have one tensor for all
images. So the model has no loop over images, and no shapes that depend on a tensor's values.

B is the number of images, G the most ground-truth objects in one of them (at least 1), D the most
detections, K the number of classes, and P the number of keypoints of an object.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from detkit.errors import DataError


class Extras(dict[str, Tensor]):
    """The objects' further fields by name, each [B, G, ...]. Asking for one that is missing explains why it may be."""

    def __missing__(self, name: str) -> NoReturn:
        what = f"this batch's objects have no extra field {name!r}; they have {sorted(self) or 'none'}"
        fix = (
            f"in the training and the validation Dataset, give every target a {name!r} with one number, or one row"
            " of numbers, for each box; a transform that drops a box must drop that row too"
        )
        raise DataError(what, "batch.targets.extras", fix)


@dataclass(frozen=True, eq=False)
class _Tensors:
    """A dataclass whose tensors, and those of the dataclasses in it, move together."""

    def apply(self, change: Callable[[Tensor], Tensor]) -> Self:
        """A copy with `change` applied to every tensor, however deeply it is nested."""
        changed: dict[str, object] = {}
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                changed[name] = change(value)
            elif isinstance(value, _Tensors):
                changed[name] = value.apply(change)
            elif isinstance(value, Extras):
                changed[name] = Extras({key: change(tensor) for key, tensor in value.items()})
        return replace(self, **changed)

    def tensors(self, prefix: str = "") -> dict[str, Tensor]:
        """Every tensor by its dotted name, like `targets.boxes`, as in a state_dict."""
        named: dict[str, Tensor] = {}
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                named[prefix + name] = value
            elif isinstance(value, _Tensors):
                named |= value.tensors(f"{prefix}{name}.")
            elif isinstance(value, Extras):
                named |= {f"{prefix}{name}.{key}": tensor for key, tensor in value.items()}
        return named

    def to(self, device: torch.device | str) -> Self:
        """A copy with every tensor on `device`."""
        # A copy to the CPU must be complete when it returns. One to a GPU is ordered by its stream.
        to_gpu = torch.device(device).type == "cuda"
        return self.apply(lambda tensor: tensor.to(device, non_blocking=to_gpu))

    def pin_memory(self) -> Self:
        """A copy with every tensor in pinned memory. torch's DataLoader calls this."""
        return self.apply(Tensor.pin_memory)


@dataclass(frozen=True, eq=False)
class PackedMasks(_Tensors):
    """The ground-truth masks of a batch, each cropped to its own window, in one flat buffer.

    An object's mask is `pixels[start : start + height * width].view(height, width)`, and its top
    left pixel lies at (x0, y0) in the image. An object without a mask has a width of 0.
    """

    pixels: Tensor  # uint8 [total], 0 or 1; never empty
    windows: Tensor  # int64 [B, G, 5]: start, x0, y0, width, height


@dataclass(frozen=True, eq=False)
class Targets(_Tensors):
    """The ground truth of a batch, in the pixels of the resized images.

    Each image has G slots. A slot holds an object (`valid`), a crowd region (`crowd`), or padding,
    which is neither.
    """

    boxes: Tensor  # float32 [B, G, 4]
    labels: Tensor  # int64 [B, G], 0..K-1
    valid: Tensor  # bool [B, G]: an object to learn
    crowd: Tensor  # bool [B, G]: a region to ignore
    masks: PackedMasks
    keypoints: Tensor  # float32 [B, G, P, 3]: x, y, and a flag that is 0 if unlabelled. P may be 0
    # bool [B, K]: the classes that are not fully labelled in each image. None if all are, in every image
    unlabelled: Tensor | None = None
    extras: Extras = field(default_factory=Extras)  # from `Instances.extras`; padding is 0

    def most_objects(self) -> Tensor:
        """The most slots that one image uses, at least 1, as int64 []. G may be larger."""
        used = self.valid | self.crowd
        return used.sum(1).amax().clamp(min=1)


@dataclass(frozen=True, eq=False)
class Batch(_Tensors):
    """The model's input: resized images and their ground truth.

    The images are padded at the right and the bottom, so that H and W are multiples of 32. They
    are not yet normalised, which the model does on its device.
    """

    images: Tensor  # uint8 [B, H, W, C], RGB unless the dataset has other bands
    sizes: Tensor  # int64 [B, 2]: each image's height and width without the padding
    targets: Targets
    names: tuple[str, ...]  # each image's name, for messages
    seed: int | Tensor  # decides which anchors and RoIs are sampled; int64 [] in a CUDA graph

    def select(self, images: Sequence[int]) -> Batch:
        """A batch of these images, with the same padding."""
        mask_pixels = self.targets.masks.pixels  # all images share them
        selected = self.apply(lambda tensor: tensor if tensor is mask_pixels else tensor[list(images)])
        return replace(selected, names=tuple(self.names[image] for image in images))


@dataclass(frozen=True, eq=False)
class Detections(_Tensors):
    """The model's output for a batch, by falling score, in the pixels of the resized images.

    Each image has D slots, and only those that are `valid` hold a detection. `masks` and
    `keypoints` are None for a model without that head.
    """

    boxes: Tensor  # float32 [B, D, 4]
    scores: Tensor  # float32 [B, D]: the best scores seen, also where they are under the threshold
    labels: Tensor  # int64 [B, D], 0..K-1
    valid: Tensor  # bool [B, D]
    masks: Tensor | None = None  # float32 [B, D, M, M]: probabilities on a grid over each box
    keypoints: Tensor | None = None  # float32 [B, D, P, 3]: x, y and a confidence
    is_finite: Tensor | None = None  # bool []: false if a score was NaN, and so was passed over
    # float32 [B]: a cap has left out objects that score up to this. 0 if none, and inf if the proposals ran out
    cut_scores: Tensor | None = None

    def of_image(self, image: int) -> Detections:
        """Those of one image, as a batch of one."""
        return self.apply(lambda tensor: tensor[image, None] if tensor.dim() else tensor)

    def apply_to_slots(self, change: Callable[[Tensor], Tensor]) -> Detections:
        """A copy with `change` applied to each tensor [B, D, ...]."""
        return self.apply(lambda tensor: change(tensor) if tensor.dim() > 1 else tensor)

    @classmethod
    def joined(cls, parts: Sequence[Detections]) -> Detections:
        """The detections of a batch, from those of its consecutive parts, which may differ in D."""
        slots = max(part.valid.shape[1] for part in parts)

        def padded(tensor: Tensor) -> Tensor:
            return F.pad(tensor, (0, 0) * (tensor.dim() - 2) + (0, slots - tensor.shape[1]))

        by_part = [part.apply_to_slots(padded).tensors() for part in parts]
        by_name = {name: [tensors[name] for tensors in by_part] for name in by_part[0]}
        is_finite = torch.stack(by_name.pop("is_finite")).all()
        return cls(**{name: torch.cat(tensors) for name, tensors in by_name.items()}, is_finite=is_finite)
