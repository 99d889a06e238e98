"""What was found in one image."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, overload

import numpy as np

from detkit.inference.paste import paste
from detkit.models.detector import Detector
from detkit.structures.batch import Batch, Detections
from detkit.structures.masks import Bitmap, Size


class Masks(Sequence[Bitmap]):
    """Each mask is pasted when it is asked for, so hundreds of large ones take no memory."""

    def __init__(self, makers: Iterable[Callable[[], Bitmap]]) -> None:
        self.makers = list(makers)

    def __len__(self) -> int:
        return len(self.makers)

    @overload
    def __getitem__(self, index: int) -> Bitmap: ...

    @overload
    def __getitem__(self, index: slice) -> Masks: ...

    def __getitem__(self, index: int | slice) -> Bitmap | Masks:
        return Masks(self.makers[index]) if isinstance(index, slice) else self.makers[index]()


@dataclass(frozen=True, eq=False)
class Prediction:
    """N objects by falling score, in the pixels of the original image."""

    size: Size
    boxes: np.ndarray  # float32 [N, 4], x0 y0 x1 y1
    scores: np.ndarray  # float32 [N]
    labels: np.ndarray  # int64 [N], positions in the model's classes
    names: list[str]
    masks: Masks | None  # `mask.to_array(size)` is image-sized
    best_score: float  # also when it is under the threshold
    keypoints: np.ndarray | None = None  # float32 [N, P, 3]: x, y and a confidence

    def take(self, rows: np.ndarray) -> Prediction:
        """The objects at the positions `rows`."""
        masks = None if self.masks is None else Masks(self.masks.makers[row] for row in rows)
        names = [self.names[row] for row in rows]
        own = {name: getattr(self, name)[rows] for name in ("boxes", "scores", "labels")}
        keypoints = None if self.keypoints is None else self.keypoints[rows]
        return replace(self, **own, names=names, masks=masks, keypoints=keypoints)

    def above(self, threshold: float) -> Prediction:
        return self.take(np.flatnonzero(self.scores > threshold))

    def coco_rows(self) -> Iterator[dict[str, Any]]:
        """Each object's `bbox`, `score` and perhaps `segmentation` and `keypoints`, as in a COCO results file."""
        for row, (x0, y0, x1, y1) in enumerate(self.boxes.tolist()):
            mask = {"segmentation": self.masks[row].to_rle(self.size).encode(self.size)} if self.masks else {}
            points = {} if self.keypoints is None else {"keypoints": self.keypoints[row].ravel().tolist()}
            yield {"bbox": (x0, y0, x1 - x0, y1 - y0), "score": float(self.scores[row]), **mask, **points}


def predictions_of(model: Detector, detections: Detections, batch: Batch, sizes: Sequence[Size]) -> list[Prediction]:
    """From the detections in a batch whose images had `sizes` before they were resized."""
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
            grids = zip(detections.masks[image].numpy()[keep], boxes.copy(), strict=True)
            masks = Masks(partial(paste, grid, box, size, mask_head.paste) for grid, box in grids)
        points = detections.keypoints
        keypoints = None if points is None else points[image].numpy()[keep] * np.r_[scale[:2], np.float32(1)]
        names = [model.classes[label].name for label in labels]
        predictions.append(Prediction(size, boxes, scores[keep], labels, names, masks, float(scores.max()), keypoints))
    return predictions
