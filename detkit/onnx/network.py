"""The two graphs around a detector: one for an image of any size, and one whose shapes are all fixed."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detkit.data.loading.collate import collate
from detkit.data.loading.padding import padded
from detkit.models.detector import Detector
from detkit.onnx.bicubic import BicubicAsProducts
from detkit.structures.batch import Detections
from detkit.structures.instances import Instances, Sample


class _Network(nn.Module):
    def __init__(self, model: Detector) -> None:
        super().__init__()
        self.model = model
        # Detection takes a Batch, but reads only its images and sizes. This supplies the rest.
        one_pixel = Sample("", np.zeros((1, 1, 3), np.uint8), Instances.of())
        self.blank_batch = collate([one_pixel], classes=0)

    @property
    def object_outputs(self) -> list[str]:
        """The names of the outputs that have a row for each object. They are fields of `Detections`."""
        names = ["boxes", "scores", "labels"]
        if self.model.mask_head:
            names.append("masks")
        if self.model.keypoint_head:
            names.append("keypoints")
        return names

    def detect(self, images: Tensor, sizes: Tensor, threshold: Tensor, static: bool) -> Detections:
        batch = replace(self.blank_batch, images=images, sizes=sizes)
        with BicubicAsProducts():
            pyramid = self.model.features(batch)
        return self.model.detections(pyramid, batch, threshold, static)


class AnySizeNetwork(_Network):
    """A detector followed by the scaling and filtering of `predictions_of`, for one image."""

    def forward(self, padded: Tensor, resized: Tensor, size: Tensor, threshold: Tensor) -> tuple[Tensor, ...]:
        """The N objects that score above `threshold` [], in the pixels of the original image.

        The first three arguments come from `Preprocessing`. The outputs are boxes [N, 4], scores [N]
        and labels [N], and if the model has those heads, masks [N, M, M] and keypoints [N, P, 3].
        """
        detections = self.detect(padded, resized[None], threshold, static=False)

        limits = size.flip(0).repeat(2).float()  # width, height, width, height
        scale = limits / resized.flip(0).repeat(2)
        detections = replace(detections, boxes=torch.minimum(detections.boxes * scale, limits))
        if detections.keypoints is not None:
            keypoint_scale = torch.cat([scale[:2], torch.ones(1)])
            detections = replace(detections, keypoints=detections.keypoints * keypoint_scale)

        rows = _is_object(detections)[0].nonzero()[:, 0]
        return tuple(getattr(detections, name)[0].index_select(0, rows) for name in self.object_outputs)


class FixedNetwork(_Network):
    """A detector for a batch of one shape, with D slots for each image's objects."""

    def forward(self, images: Tensor, sizes: Tensor, threshold: Tensor) -> tuple[Tensor, ...]:
        """The objects that score above `threshold` [], in the pixels of `images`, uint8 [B, H, W, bands].

        `sizes`, int32 [B, 2], are the heights and widths that the images fill. The outputs are the
        counts [B], and then those of `AnySizeNetwork` as [B, D, ...], with zeros beyond the count.
        """
        height, width = images.shape[1:3]
        padded_height, padded_width = padded((height, width))
        pixels = images.float()  # TensorRT takes uint8 only as an input
        pixels = F.pad(pixels, (0, 0, 0, padded_width - width, 0, padded_height - height))
        detections = self.detect(pixels, sizes.long(), threshold, static=True)
        detections = replace(detections, labels=detections.labels.int())

        # The objects go first, and keep their order.
        is_object = _is_object(detections)
        slots = torch.arange(is_object.shape[1])
        order = (is_object * (len(slots) - slots).float()).topk(len(slots)).indices
        counts = is_object.long().sum(1)
        is_counted = slots < counts[:, None]

        outputs = [_in_order(getattr(detections, name), order, is_counted) for name in self.object_outputs]
        return counts.int(), *outputs


def _is_object(detections: Detections) -> Tensor:
    """Which slots hold a detection that has an area, bool [B, D]."""
    boxes = detections.boxes
    return detections.valid & (boxes[..., 2:] > boxes[..., :2]).all(2)


def _in_order(values: Tensor, order: Tensor, is_counted: Tensor) -> Tensor:
    """Each image's `values` [B, D, ...] in its `order` [B, D], and zero where it is not counted [B, D]."""
    image = torch.arange(len(order))[:, None]
    inner_dimensions = [1] * (values.dim() - 2)
    return torch.where(is_counted.view(*order.shape, *inner_dimensions), values[image, order], 0)
