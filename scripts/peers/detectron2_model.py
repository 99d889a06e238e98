"""A detectron2 model behind torchvision's interface."""

from typing import Any

import cv2
import numpy as np
import torch
from detectron2.config import get_cfg
from detectron2.modeling import build_model
from detectron2.structures import Boxes, Instances, PolygonMasks
from detectron2.utils.events import EventStorage
from torch import Tensor, nn
from torch.nn import functional as F


class Detectron2(nn.Module):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        config = get_cfg()
        config.merge_from_list([part for pair in settings.items() for part in pair])
        self.network, self.sides = build_model(config), (config.INPUT.MIN_SIZE_TEST, config.INPUT.MAX_SIZE_TEST)

    def forward(self, inputs: list[Any]) -> Any:
        """In training, the losses for what `as_records` gives; otherwise the detections in images."""
        if not self.training:
            return [self._detect(image) for image in inputs]
        with EventStorage():
            return self.network(inputs)

    def _detect(self, image: Tensor) -> dict[str, Tensor]:
        height, width = image.shape[1:]
        scale = min(self.sides[0] / min(height, width), self.sides[1] / max(height, width))
        resized = F.interpolate(image[None], (round(height * scale), round(width * scale)), mode="bilinear")[0]
        found = self.network([{"image": 255 * resized, "height": height, "width": width}])[0]["instances"]
        masks = {"masks": found.pred_masks[:, None]} if found.has("pred_masks") else {}
        return {"boxes": found.pred_boxes.tensor, "scores": found.scores, "labels": found.pred_classes + 1} | masks


def as_records(images: list[Tensor], targets: list[dict[str, Tensor]]) -> list[dict[str, Any]]:
    """torchvision's lists as detectron2's loader gives them: with polygons, its default and its faster kind of mask."""
    records = []
    for image, target in zip(images, targets, strict=True):
        masks = PolygonMasks([_outline(mask.numpy()) for mask in target["masks"]])
        objects = Instances(
            image.shape[1:], gt_boxes=Boxes(target["boxes"]), gt_classes=target["labels"] - 1, gt_masks=masks
        )
        records.append({"image": (255 * image).round().to(torch.uint8), "instances": objects})
    return records


def _outline(mask: np.ndarray) -> list[np.ndarray]:
    contours = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    parts = [cv2.approxPolyDP(contour, 1, closed=True).ravel() + 0.5 for contour in contours]
    return [part for part in parts if len(part) >= 6] or [np.zeros(6)]
