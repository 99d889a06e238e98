"""What was found in one image."""

from dataclasses import dataclass

import numpy as np

from detkit.inference.paste import paste
from detkit.models.detector import Detector
from detkit.structures.batch import Batch, Detections
from detkit.structures.masks import Bitmap, Size


@dataclass(frozen=True, eq=False)
class Prediction:
    """N objects by falling score, in the pixels of the original image."""

    size: Size
    boxes: np.ndarray  # float32 [N, 4], x0 y0 x1 y1
    scores: np.ndarray  # float32 [N]
    labels: np.ndarray  # int64 [N], positions in the model's classes
    names: list[str]
    masks: list[Bitmap] | None  # `mask.to_array(size)` is image-sized
    best_score: float  # also when it is under the threshold


def predict(model: Detector, batch: Batch, sizes: list[Size], threshold: float | None = None) -> list[Prediction]:
    """Detect in a batch whose images had `sizes` before they were resized."""
    return predictions_of(model, model.detect(batch, threshold), batch, sizes)


def predictions_of(model: Detector, detections: Detections, batch: Batch, sizes: list[Size]) -> list[Prediction]:
    detections, mask_head = detections.to("cpu"), model.config.mask_head
    predictions = []
    for image, (size, resized) in enumerate(zip(sizes, batch.sizes.tolist(), strict=True)):
        limits = np.array(size[::-1] * 2, dtype=np.float32)
        scale = limits / np.array(resized[::-1] * 2, dtype=np.float32)
        boxes = np.minimum(detections.boxes[image].numpy() * scale, limits)
        keep = detections.valid[image].numpy() & (boxes[:, 2:] > boxes[:, :2]).all(1)
        boxes, scores, labels = (boxes[keep], detections.scores[image].numpy(), detections.labels[image].numpy()[keep])
        masks = None
        if mask_head and detections.masks is not None:
            grids = detections.masks[image].numpy()[keep]
            masks = [paste(grid, box, size, mask_head.paste) for grid, box in zip(grids, boxes, strict=True)]
        names = [model.classes[label].name for label in labels]
        predictions.append(Prediction(size, boxes, scores[keep], labels, names, masks, float(scores.max())))
    return predictions
