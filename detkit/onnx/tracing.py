"""Traces the detector's own code into an ONNX graph, for images of any size or with all shapes fixed.

The score threshold is one of the graph's inputs.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from detkit.data.loading.collate import PAD_TO, collate
from detkit.inference.backend import unlabelled
from detkit.models.crowds import Growth
from detkit.models.detector import Detector, folded_copy
from detkit.onnx.file import CUT_SCORES
from detkit.onnx.ops import OPSET, TRANSLATIONS, BicubicAsProducts, OnnxOps
from detkit.onnx.preprocessing import Preprocessing, scaled, unzoomed, zoomed
from detkit.onnx.rewrites import fold_constants, rewrite
from detkit.onnx.shape import FixedShape
from detkit.quiet import quiet
from detkit.structures.batch import Detections

PREPARED = ["padded", "resized", "size"]  # what the preprocessing hands to the network


class _Network(nn.Module):
    def __init__(self, model: Detector, adds_slots: bool = False) -> None:
        super().__init__()
        self.model = model
        self.growth = Growth(detections=adds_slots, proposals=True)  # a graph only notes that the proposals ran out
        # Detection takes a Batch, but reads only its images and sizes. This supplies the rest.
        self.blank_batch = collate([unlabelled(np.zeros((1, 1, 3), np.uint8))], classes=0)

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
        return self.model.detections(pyramid, batch, threshold, static, self.growth)


class AnySizeNetwork(_Network):
    """A detector followed by the scaling and filtering of `predictions_of`, for one image."""

    def forward(self, padded: Tensor, resized: Tensor, size: Tensor, threshold: Tensor) -> tuple[Tensor, ...]:
        """The N objects that score above `threshold` [], in the pixels of the original image.

        The first three arguments come from `Preprocessing`. The outputs are boxes [N, 4], scores [N]
        and labels [N], and if the model has those heads, masks [N, M, M] and keypoints [N, P, 3].
        The last output is `Detections.cut_scores`.
        """
        detections = self.detect(padded, resized[None], threshold, static=False)
        detections = scaled(detections, size / resized, size[None])

        rows = _is_object(detections)[0].nonzero()[:, 0]
        outputs = [getattr(detections, name)[0].index_select(0, rows) for name in self.object_outputs]
        return *outputs, getattr(detections, CUT_SCORES)


class FixedNetwork(_Network):
    """A detector for a batch of one shape, with D slots for each image's objects."""

    def __init__(self, model: Detector, shape: FixedShape) -> None:
        super().__init__(model)
        self.shape = shape

    def forward(self, images: Tensor, sizes: Tensor, threshold: Tensor) -> tuple[Tensor, ...]:
        """The objects that score above `threshold` [], in the pixels of `images`, uint8 [B, H, W, bands].

        `sizes`, int32 [B, 2], are the heights and widths that the images fill. The outputs are the
        counts [B], and then those of `AnySizeNetwork` as [B, D, ...], with zeros beyond the count.
        """
        pixels, zoomed_sizes = zoomed(images, sizes, self.shape, self.model.config.input)
        detections = self.detect(pixels, zoomed_sizes, threshold, static=True)
        detections = replace(unzoomed(detections, sizes, self.shape), labels=detections.labels.int())

        # The objects go first, and keep their order.
        is_object = _is_object(detections)
        slots = torch.arange(is_object.shape[1])
        order = (is_object * (len(slots) - slots).float()).topk(len(slots)).indices
        counts = is_object.long().sum(1)
        is_counted = slots < counts[:, None]

        outputs = [_in_order(getattr(detections, name), order, is_counted) for name in self.object_outputs]
        return counts.int(), *outputs, getattr(detections, CUT_SCORES)


def _is_object(detections: Detections) -> Tensor:
    """Which slots hold a detection that has an area, bool [B, D]."""
    boxes = detections.boxes
    return detections.valid & (boxes[..., 2:] > boxes[..., :2]).all(2)


def _in_order(values: Tensor, order: Tensor, is_counted: Tensor) -> Tensor:
    """Each image's `values` [B, D, ...] in its `order` [B, D], and zero where it is not counted [B, D]."""
    image = torch.arange(len(order))[:, None]
    inner_dimensions = [1] * (values.dim() - 2)
    return torch.where(is_counted.view(*order.shape, *inner_dimensions), values[image, order], 0)


def trace_any_size(model: Detector, adds_slots: bool) -> onnx.ModelProto:
    """The graph from an `image` of any size and a `threshold` to the outputs of `AnySizeNetwork`.

    If it `adds_slots`, a crowded image gets more than `max_detections` objects.
    """
    network = AnySizeNetwork(_exportable(model), adds_slots)
    size = torch.tensor([11 * PAD_TO, 13 * PAD_TO])
    pixels = torch.zeros(1, *size.tolist(), model.config.input.bands)
    example = dict(zip(PREPARED, (pixels, size, size.clone()), strict=True), threshold=torch.tensor(0.5))

    rows = PAD_TO * torch.export.Dim("rows", min=1, max=4096)
    columns = PAD_TO * torch.export.Dim("columns", min=1, max=4096)
    back = trace(network, example, [*network.object_outputs, CUT_SCORES], ({1: rows, 2: columns}, None, None, None))
    for output in back.graph.output[:-1]:
        output.type.tensor_type.shape.dim[0].dim_param = "objects"

    prefix = "preprocessing/"
    front = trace_preprocessing(Preprocessing(model.config.input), model.config.input.bands)
    del front.graph.value_info[:]  # its unknown lengths have the same names as others in the network
    front = onnx.compose.add_prefix(front, prefix, rename_inputs=False)
    links = [(prefix + name, name) for name in PREPARED]
    return onnx.compose.merge_models(front, back, links, name="detkit")


def trace_preprocessing(preprocessing: Preprocessing, bands: int) -> onnx.ModelProto:
    """The graph from `image`, uint8 [height, width, bands], to what is `PREPARED`."""
    example = {"image": torch.zeros(333, 411, bands, dtype=torch.uint8)}
    return trace(preprocessing, example, PREPARED, ({0: "height", 1: "width"},))


def trace_fixed(model: Detector, shape: FixedShape, half: bool) -> onnx.ModelProto:
    """The graph of `FixedNetwork` for one shape. With `half`, its layers compute in float16."""
    exportable = _exportable(model)
    if half:
        _halve(exportable)
    network = FixedNetwork(exportable, shape)
    example = {
        "images": torch.zeros(shape.batch, shape.height, shape.width, model.config.input.bands, dtype=torch.uint8),
        "sizes": torch.ones(shape.batch, 2, dtype=torch.int32),
        "threshold": torch.tensor(0.5),
    }
    return fold_constants(trace(network, example, ["counts", *network.object_outputs, CUT_SCORES]))


def _exportable(model: Detector) -> Detector:
    """A copy with ONNX's ops, and its BatchNorm layers folded while they are still float32."""
    copy = Detector(model.config, model.classes, OnnxOps())
    copy.load_state_dict(model.state_dict())
    return folded_copy(copy, torch.float32).to(memory_format=torch.contiguous_format)


def _halve(model: Detector) -> None:
    """Make the layers float16. The heads turn their outputs into float32 before any geometry."""
    for part in (model.backbone, model.neck, model.rpn.head, model.box_head, *model.object_heads):
        part.half()
    model.backbone = nn.Sequential(_ToHalf(), model.backbone)
    if model.probe:
        model.probe.half()
    if model.detail:
        model.detail = nn.Sequential(_ToHalf(), model.detail.half())


class _ToHalf(nn.Module):
    def forward(self, images: Tensor) -> Tensor:
        return images.half()


def trace(
    module: nn.Module, example: dict[str, Tensor], outputs: Sequence[str], dynamic_shapes: Any = None
) -> onnx.ModelProto:
    """The graph of a module, whose inputs are named as in the `example` of them."""
    # The exporter's notes are for its own developers. What counts is the check on its result.
    with quiet("torch.onnx", "onnxscript", "onnx_ir"), torch.no_grad():
        program = torch.onnx.export(
            module.eval(),
            tuple(example.values()),
            dynamic_shapes=dynamic_shapes,
            input_names=list(example),
            output_names=outputs,
            opset_version=OPSET,
            custom_translation_table=TRANSLATIONS,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    traced = program.model_proto
    rewrite(traced.graph)
    return traced
