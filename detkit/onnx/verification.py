"""Runs an exported model in onnxruntime, and compares it with PyTorch."""

from collections.abc import Mapping

import cv2
import numpy as np
import onnxruntime

from detkit.config.input import InputConfig
from detkit.data.shapes import draw_image
from detkit.errors import RunError
from detkit.inference.paste import paste
from detkit.inference.predictions import Prediction
from detkit.inference.predictor import Predictor

# The two resize a few pixels a gray level apart. That moves scores a little, and can swap rivals in NMS.
BOX_TOLERANCE, SCORE_TOLERANCE, MASK_TOLERANCE = 0.02, 0.02, 0.05  # of the box's side; absolute; of the mask's window
LEAST_SHARE, SPARE = 0.8, 2


def trial_images(config: InputConfig) -> dict[str, np.ndarray]:
    """Wide and tall, larger and smaller than the input, and one with nothing in it."""
    random, side = np.random.default_rng(0), config.tiles.size if config.tiles else config.short_side
    sizes = [(round(1.3 * side), round(1.7 * side) + 1), (round(0.9 * side), round(0.5 * side) + 1)]
    drawn = {f"a drawn image of {w} x {h}": cv2.resize(draw_image(random)[0], (w, h)) for h, w in sizes}
    drawn["a blank image"] = np.zeros((side, side, 3), np.uint8)
    return {name: np.take(image, np.arange(config.bands) % 3, axis=2) for name, image in drawn.items()}


def verify(content: bytes, predictor: Predictor, threshold: float, images: Mapping[str, np.ndarray]) -> int:
    """The number of detections that agree. Raises if too few do."""
    agreeing, fix = 0, "upgrade torch, onnxscript and onnxruntime"
    try:
        session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        runs = {
            name: dict(zip(names, session.run(None, {"image": pixels}), strict=True)) for name, pixels in images.items()
        }
    except Exception as error:  # onnxruntime's errors have no common base
        raise RunError(f"onnxruntime cannot run the exported model: {error}", "detkit export", fix) from None
    for name, pixels in images.items():
        expected, found = predictor.whole(pixels, threshold), runs[name]
        paired = _paired(found, expected, predictor)
        # In a blank image all places score alike, so rounding alone decides which of them are kept.
        wanted = max(len(expected.boxes), len(found["boxes"])) if pixels.any() or threshold else 0
        if paired < LEAST_SHARE * wanted - SPARE:
            what = f"the exported model differs: {paired} of {wanted} detections agree with PyTorch's"
            raise RunError(what, name, fix)
        agreeing += paired
    return agreeing


def _paired(found: dict[str, np.ndarray], expected: Prediction, predictor: Predictor) -> int:
    head, count = predictor.model.config.mask_head, 0
    for row, box in enumerate(expected.boxes):
        is_same = np.abs(found["boxes"] - box).max(1) <= 0.5 + BOX_TOLERANCE * (box[2:] - box[:2]).max()
        is_same &= (found["labels"] == expected.labels[row]) & (
            abs(found["scores"] - expected.scores[row]) <= SCORE_TOLERANCE
        )
        if is_same.any() and head and expected.masks:
            mask = paste(found["masks"][is_same.argmax()], box, expected.size, head.paste)
            is_same &= (mask.pixels != expected.masks[row].pixels).mean() <= MASK_TOLERANCE
        if is_same.any() and expected.keypoints is not None:  # a heatmap with two like peaks may tip either way
            apart = np.abs(found["keypoints"][is_same.argmax()] - expected.keypoints[row])[:, :2].max(1)
            is_same &= np.median(apart) <= 0.5 + BOX_TOLERANCE * (box[2:] - box[:2]).max()
        count += bool(is_same.any())
    return count
