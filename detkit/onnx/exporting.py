"""Exports a model: traces it, runs the graph in each installed runtime, and compares the detections with PyTorch's."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import onnx
import torch

from detkit.config.model import InputConfig, ModelConfig
from detkit.data.shapes import draw_image
from detkit.errors import ConfigError, RunError, abridge
from detkit.inference.backend import Found, ImageDetector, TorchBackend, unlabelled
from detkit.inference.fusion import box_iou
from detkit.inference.pixels import ImageLike, as_pixels
from detkit.inference.predictions import Prediction, predictions_of
from detkit.inference.runner import RunnerSettings
from detkit.models.detector import Detector
from detkit.onnx.backend import CPU, OnnxBackend, OnnxRuntime, OpenVino, Runtime, TensorRt
from detkit.onnx.file import ExportedModel, without_paths
from detkit.onnx.preprocessing import unzoomed, zoomed
from detkit.onnx.shape import FixedShape
from detkit.onnx.tensorrt_limits import TOP_K_BELOW, tensorrt_faults
from detkit.onnx.tracing import trace_any_size, trace_fixed
from detkit.structures.instances import Sample
from detkit.structures.masks import Bitmap
from detkit.weights.build import Restored

log = logging.getLogger(__name__)


# Rounding moves scores a little, and can swap rivals in NMS.
BOX_TOLERANCE = 0.02  # of the box's longer side
SCORE_TOLERANCE = 0.02  # absolute
MASK_TOLERANCE = 0.05  # of the pixels in the mask's window
LEAST_SHARE = 0.8  # of an image's detections must agree,
SPARE_DETECTIONS = 2  # less this many
# On a plain background, float16 makes many rivals score exactly alike, so there either may win.
RIVAL_IOU = 0.5


def exported_model(
    restored: Restored,
    threshold: float,
    images: Sequence[ImageLike],
    shape: FixedShape | None,
    half: bool,
    for_tensorrt: bool,
    adds_slots: bool,
) -> ExportedModel:
    """Export weights that are on the CPU.

    Raises a RunError unless onnxruntime agrees with PyTorch, on drawn images and on `images`.
    The model's keypoint head is left with `decode="exact"`, which is what the file does.
    `adds_slots` is as for `trace_any_size`.
    """
    model = restored.model
    test_images = {_name_of(image, index): as_pixels(image, model.config.input) for index, image in enumerate(images)}
    if shape:
        shape = shape.at_trained_scale(model.config.input, [pixels.shape[:2] for pixels in test_images.values()])
        _require_few_slots(model.config)
        if shape.zoom != 1:
            log.info("the file resizes its input to %d x %d, for the scale of training", *shape.network_size)
    _use_exact_keypoint_decoding(model)

    test_images |= drawn_images(model.config.input)

    graph = _trace(model, shape, half, adds_slots)
    trained_on = without_paths(restored.checkpoint.config.data)
    augment, seen = restored.config.augment, restored.checkpoint.seen
    exported = ExportedModel(graph, model.config, model.classes, threshold, trained_on, augment, seen=seen)
    exported = replace(exported, zoom=shape.zoom) if shape else exported
    verify(exported, model, test_images, for_tensorrt)

    if for_tensorrt and (faults := tensorrt_faults(graph)):
        log.warning("TensorRT may refuse this file, which goes beyond what it documents: %s", abridge(faults))
    if model.config.input.tiles:
        log.warning("the file takes one tile at a time: `detkit predict` cuts them, and your own code has to")
    return exported


def _name_of(image: ImageLike, index: int) -> str:
    return str(image) if isinstance(image, str | Path) else f"item {index} of `images`"


def _require_few_slots(config: ModelConfig) -> None:
    counts = {
        "model.rpn.test_proposals.per_level": config.rpn.test_proposals.per_level,
        "model.rpn.test_proposals.per_image": config.rpn.test_proposals.per_image,
        "model.box_head.max_detections": config.box_head.max_detections,
    }
    for key, count in counts.items():
        if count >= TOP_K_BELOW:
            what = f"a fixed file cannot rank {count} boxes: TensorRT's TopK keeps fewer than {TOP_K_BELOW}"
            raise ConfigError(what, key, f"add {key}={TOP_K_BELOW - 1}, or leave out --input-size")


def _use_exact_keypoint_decoding(model: Detector) -> None:
    """torchvision's decoding resizes each heatmap to its box, which a graph cannot do."""
    head = model.keypoint_head
    if head is None or head.config.decode == "exact":
        return

    log.warning("the file finds keypoints as model.keypoint_head.decode=exact does, which moves them slightly")
    head.config = head.config.model_copy(update={"decode": "exact"})
    model.config = model.config.model_copy(update={"keypoint_head": head.config})


def _trace(model: Detector, shape: FixedShape | None, half: bool, adds_slots: bool) -> onnx.ModelProto:
    log.info("tracing the model, which takes up to a minute or two")
    try:
        return trace_fixed(model, shape, half) if shape else trace_any_size(model, adds_slots)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip()
        first_line = cause.partition("\n")[0]
        fix = "upgrade torch and onnxscript" if shape else "give --input-size, or upgrade torch and onnxscript"
        raise RunError(f"the model cannot be traced: {first_line}", "detkit export", fix) from error


class AtFixedShape(ImageDetector):
    """PyTorch, on images that are scaled and padded as for a file of this `shape`.

    It takes one image at a time, so that the check notices a file whose results depend on the rest of the batch.
    """

    model: Detector

    def __init__(self, model: Detector, shape: FixedShape) -> None:
        self.model = model
        self._shape = shape._replace(batch=1)

    def __call__(self, samples: Iterable[Sample], threshold: float) -> Iterator[Found]:
        config = self.model.config.input
        for index, sample in enumerate(samples):
            batch = self._shape.batch_of([sample.image], config)
            pixels, sizes = zoomed(batch.images, batch.sizes, self._shape, config)
            found = self.model.detect(replace(batch, images=pixels, sizes=sizes).to(self.model.device), threshold)
            found = unzoomed(found.to(CPU), batch.sizes, self._shape)
            (prediction,) = predictions_of(self.model, found, batch, [sample.size])
            yield Found(index, prediction)


def reference_for(model: Detector, shape: FixedShape | None) -> ImageDetector:
    """What a file of this `shape` must agree with: PyTorch at the same input size, in eager mode and float32."""
    return AtFixedShape(model, shape) if shape else TorchBackend(model, RunnerSettings("off", "fp32"))


def drawn_images(config: InputConfig) -> dict[str, np.ndarray]:
    """Images to check an export on, uint8 [H, W, bands], by a name for messages.

    One is wide and larger than the model's input, one is blank, and one is tall and smaller.
    """
    random = np.random.default_rng(0)
    side = config.tiles.size if config.tiles else config.short_side

    def drawn(height_factor: float, width_factor: float) -> dict[str, np.ndarray]:
        height = round(height_factor * side)
        width = round(width_factor * side) + 1
        return {f"a drawn image of {width} x {height}": cv2.resize(draw_image(random)[0], (width, height))}

    images = drawn(1.3, 1.7) | {"a blank image": np.zeros((side, side, 3), np.uint8)} | drawn(0.9, 0.5)
    colour_of_band = np.arange(config.bands) % 3
    return {name: np.take(image, colour_of_band, axis=2) for name, image in images.items()}


def verify(
    model: ExportedModel, original: Detector, images: Mapping[str, np.ndarray], for_tensorrt: bool = False
) -> None:
    """Say which runtimes agree with the `original` on the images. Raises a RunError if onnxruntime does not.

    Another runtime's failure is a warning, since the file may not be meant for it.
    """
    samples = [unlabelled(pixels, name) for name, pixels in images.items()]
    reference = reference_for(original, model.shape)
    # At its own threshold a good model finds nothing in the drawn images, which would prove little.
    expected = {threshold: reference.in_order(samples, threshold) for threshold in (0.0, model.threshold)}

    agreeing = _count_agreeing(model, OnnxRuntime(model.graph), samples, expected)
    log.info("onnxruntime agrees with PyTorch on %d detections in %d images", agreeing, len(images))

    for runtime, device in _other_runtimes(for_tensorrt):
        try:
            agreeing = _count_agreeing(model, runtime(model.graph, device), samples, expected)
        except RunError as error:
            log.warning("do not use this file in %s: %s", runtime.NAME, error)
        else:
            log.info("%s agrees with PyTorch on %d detections in %d images", runtime.NAME, agreeing, len(images))


def _other_runtimes(for_tensorrt: bool) -> Iterator[tuple[type[Runtime], torch.device]]:
    """Those that can be checked here, each with its device. It says why the others are not."""
    for runtime in (OpenVino, TensorRt) if for_tensorrt else (OpenVino,):
        if not runtime.is_installed():
            log.info("%s is not installed, so it is not checked", runtime.NAME)
        elif runtime is OpenVino:
            yield runtime, CPU
        elif torch.cuda.is_available():
            yield runtime, torch.device("cuda", 0)
        else:
            log.info("TensorRT has no GPU, so it is not checked")


def _count_agreeing(
    model: ExportedModel, runtime: Runtime, samples: Sequence[Sample], by_threshold: Mapping[float, Sequence[Found]]
) -> int:
    """Count the detections that agree with PyTorch's. Raises a RunError if too few do in any image."""
    total = 0
    for threshold, in_pytorch in by_threshold.items():
        for found in OnnxBackend(model, runtime, checks_scale=False)(samples, threshold):
            sample, exported, expected = samples[found.index], found.prediction, in_pytorch[found.index].prediction
            agreeing = sum(_has_match(exported, expected, row, model.is_half) for row in range(len(expected)))
            total += agreeing

            if expected and not sample.image.any():
                # In a blank image all places score alike, so rounding alone decides which are kept.
                continue
            count = max(len(expected), len(exported))
            if agreeing < LEAST_SHARE * count - SPARE_DETECTIONS:
                what = f"the model differs in {runtime.NAME}: {agreeing} of {count} detections agree with PyTorch's"
                raise RunError(what, sample.name, _fix_for_a_difference(model, runtime))
    return total


def _fix_for_a_difference(model: ExportedModel, runtime: Runtime) -> str:
    if model.is_half:
        return "leave out --half: float16 may be too coarse or too narrow for these weights"
    return f"upgrade torch, onnxscript and {runtime.NAME.lower()}"


def _has_match(exported: Prediction, expected: Prediction, row: int, or_rival: bool) -> bool:
    """Whether the exported model has also found the object `row` of PyTorch's prediction, or else its rival."""
    box = expected.boxes[row]
    pixel_tolerance = 0.5 + BOX_TOLERANCE * (box[2:] - box[:2]).max()

    same_box = np.abs(exported.boxes - box).max(1) <= pixel_tolerance
    same_label = exported.labels == expected.labels[row]
    same_score = np.abs(exported.scores - expected.scores[row]) <= SCORE_TOLERANCE
    candidates = np.flatnonzero(same_box & same_label & same_score)
    if not len(candidates):
        ious = box_iou(box[None], exported.boxes)[0]
        return or_rival and bool(((ious > RIVAL_IOU) & same_label & same_score).any())
    match = candidates[0]

    same_mask = True
    if exported.masks and expected.masks:
        same_mask = _differing_share(exported.masks[match], expected.masks[row]) <= MASK_TOLERANCE

    same_keypoints = True
    if exported.keypoints is not None and expected.keypoints is not None:
        distances = np.abs(exported.keypoints[match] - expected.keypoints[row])[:, :2].max(1)
        # The median, because a heatmap with two similar peaks may tip either way.
        same_keypoints = bool(np.median(distances) <= pixel_tolerance)

    return same_mask and same_keypoints


def _differing_share(mask: Bitmap, expected: Bitmap) -> float:
    """The share of the pixels in `expected`'s window on which the two differ."""
    in_its_window = mask.within(expected.extent()).to_array(expected.pixels.shape)
    return float((in_its_window != expected.pixels).mean())
