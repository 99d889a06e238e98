"""Runs an exported model in each runtime that is installed, and compares its detections with PyTorch's."""

import logging
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torchvision.ops import box_iou

from detkit.config.input import InputConfig
from detkit.data.shapes import draw_image
from detkit.errors import RunError
from detkit.inference.predictions import Prediction, prediction_of
from detkit.inference.predictor import Predictor
from detkit.onnx.file import ExportedModel
from detkit.onnx.predictor import OnnxPredictor
from detkit.onnx.runtimes import CPU, OnnxRuntime, OpenVino, Runtime, TensorRt
from detkit.onnx.shape import FixedShape
from detkit.structures.masks import Bitmap

log = logging.getLogger(__name__)

# Rounding moves scores a little, and can swap rivals in NMS.
BOX_TOLERANCE = 0.02  # of the box's longer side
SCORE_TOLERANCE = 0.02  # absolute
MASK_TOLERANCE = 0.05  # of the pixels in the mask's window
LEAST_SHARE = 0.8  # of an image's detections must agree,
SPARE_DETECTIONS = 2  # less this many
# On a plain background, float16 makes many rivals score exactly alike, so there either may win.
RIVAL_IOU = 0.5


class _Case(NamedTuple):
    """One run of the graph, and what PyTorch finds in its images."""

    names: Sequence[str]
    images: Sequence[np.ndarray]
    threshold: float
    expected: Sequence[Prediction]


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
    model: ExportedModel, predictor: Predictor, images: Mapping[str, np.ndarray], for_tensorrt: bool = False
) -> None:
    """Say which runtimes agree with `predictor` on the images. Raises a RunError if onnxruntime does not.

    Another runtime's failure is a warning, since the file may not be meant for it.
    """
    cases = _cases(model, predictor, images)
    agreeing = _count_agreeing(model, OnnxRuntime(model.graph), cases)
    log.info("onnxruntime agrees with PyTorch on %d detections in %d images", agreeing, len(images))

    for runtime, device in _other_runtimes(for_tensorrt):
        try:
            agreeing = _count_agreeing(model, runtime(model.graph, device), cases)
        except RunError as error:
            log.warning("do not use this file in %s: %s", runtime.NAME, error)
        else:
            log.info("%s agrees with PyTorch on %d detections in %d images", runtime.NAME, agreeing, len(images))


def predict_in_pytorch(
    predictor: Predictor, shape: FixedShape | None, images: Sequence[np.ndarray], threshold: float
) -> list[Prediction]:
    """What a file of this `shape` must give for one run's images: PyTorch's results at the same input size."""
    if shape is None:
        return [predictor.whole(image, threshold) for image in images]

    # One image at a time, so that an image that is changed by its batch shows.
    model = predictor.model
    predictions = []
    for image in images:
        batch = shape.padded_batch_of(image, model.config.input)
        detections = model.detect(batch.to(model.device), threshold).to("cpu")
        predictions.append(prediction_of(model, detections, 0, image.shape[:2], batch.sizes.tolist()[0]))
    return predictions


def _other_runtimes(for_tensorrt: bool) -> list[tuple[type[Runtime], torch.device]]:
    """Those that can be checked here, each with its device. It says why the others are not."""
    runtimes: list[tuple[type[Runtime], torch.device]] = []
    if OpenVino.is_installed():
        runtimes.append((OpenVino, CPU))
    else:
        log.info("OpenVINO is not installed, so it is not checked")

    if not for_tensorrt:
        return runtimes
    if not TensorRt.is_installed():
        log.info("TensorRT is not installed, so it is not checked")
    elif not torch.cuda.is_available():
        log.info("TensorRT has no GPU, so it is not checked")
    else:
        runtimes.append((TensorRt, torch.device("cuda", 0)))
    return runtimes


def _cases(model: ExportedModel, predictor: Predictor, images: Mapping[str, np.ndarray]) -> list[_Case]:
    names = list(images)
    batch_size = model.shape.batch if model.shape else 1

    cases = []
    # At its own threshold a good model finds nothing in the drawn images, which would prove little.
    for threshold in (0.0, model.threshold):
        for first in range(0, len(names), batch_size):
            batch_names = names[first : first + batch_size]
            pixels = [images[name] for name in batch_names]
            expected = predict_in_pytorch(predictor, model.shape, pixels, threshold)
            cases.append(_Case(batch_names, pixels, threshold, expected))
    return cases


def _count_agreeing(model: ExportedModel, runtime: Runtime, cases: Sequence[_Case]) -> int:
    """Count the detections that agree. Raises a RunError if too few do in any image."""
    predictor = OnnxPredictor.of(model, runtime, model.threshold)
    total = 0
    for case in cases:
        found = predictor.wholes(case.images, case.threshold)
        for name, pixels, exported, expected in zip(case.names, case.images, found, case.expected, strict=True):
            agreeing = sum(_has_match(exported, expected, row, model.is_half) for row in range(len(expected)))
            total += agreeing

            if not pixels.any() and len(expected):
                # In a blank image all places score alike, so rounding alone decides which are kept.
                continue
            count = max(len(expected), len(exported))
            if agreeing < LEAST_SHARE * count - SPARE_DETECTIONS:
                what = f"the model differs in {runtime.NAME}: {agreeing} of {count} detections agree with PyTorch's"
                raise RunError(what, name, _fix_for_a_difference(model, runtime))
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
        ious = box_iou(torch.from_numpy(exported.boxes), torch.from_numpy(box[None]))[:, 0].numpy()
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
