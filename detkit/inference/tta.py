"""Test-time augmentation (TTA): detects in flipped and scaled views of an image, and fuses them.

each view -> backbone, RPN, box head -> fused boxes -> each view's mask and keypoint heads -> mean
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from detkit.fast.precision import autocast
from detkit.inference.detection import is_all_finite
from detkit.inference.fitting import MemoryFitter
from detkit.inference.fusion import Votes, match_views
from detkit.inference.predictions import Prediction, predictions_of
from detkit.inference.runner import OVERFLOW_WARNING, RunnerSettings
from detkit.inference.tiling import TiledImage
from detkit.inference.views import TTASettings, ViewMapping
from detkit.memory import using_device
from detkit.models.detector import Detector
from detkit.models.roi_heads.foreground import compact
from detkit.models.roi_heads.keypoint_head import KeypointHead
from detkit.models.roi_heads.mask_head import MaskHead
from detkit.models.roi_heads.postprocess import select_detections
from detkit.models.roi_heads.rescoring import rescore
from detkit.ops.cpu.onednn import fast_products
from detkit.structures.batch import Batch, Detections
from detkit.structures.instances import Sample
from detkit.structures.masks import Size
from detkit.structures.pyramid import Pyramid

log = logging.getLogger(__name__)

# A view's vote for an object counts even if it is under the threshold.
VOTE_THRESHOLD = 0.05


class _Pass(NamedTuple):
    """One view on its way through the model."""

    batch: Batch
    mapping: ViewMapping
    pyramid: Pyramid
    detections: Detections  # the box head's, mapped to the first view


class DetectorWithTTA:
    """Predicts on one image at a time, from all of its views. `free_memory` is as for a MemoryFitter."""

    def __init__(
        self,
        model: Detector,
        settings: TTASettings,
        runner_settings: RunnerSettings,
        free_memory: Callable[[], bool] | None = None,
    ) -> None:
        self.model = model
        self.settings = settings
        self._runner_settings = runner_settings
        self._fitter = MemoryFitter(model, free_memory)
        self._has_overflowed = False

    def __call__(self, sample: Sample, threshold: float) -> Prediction:
        """Find the objects whose fused score is above `threshold`, in tiles if the model has them."""
        if not self.model.config.input.tiles:
            return self._predict(sample.image, threshold)

        tiled = TiledImage(self.model, sample)
        tile_threshold = min(threshold, self.model.config.box_head.score_threshold)
        predictions = [self._predict(pixels, tile_threshold) for pixels in tiled.pixels()]
        return tiled.merge(predictions).above(threshold)

    @torch.no_grad()
    def by_view(self, pixels: np.ndarray, threshold: float = VOTE_THRESHOLD) -> list[Prediction]:
        """Each view's own boxes for an image or a tile, uint8 [H, W, bands], before they are fused.

        They are mapped back to the image's pixels and sides, ready for `match_views`.
        """
        device = self.model.device
        with fast_products(device), autocast(device, self._runner_settings.dtype(device)):
            passes = self._passes(pixels, threshold)
        return self._predictions_of(passes, (pixels.shape[0], pixels.shape[1]))

    def _predict(self, pixels: np.ndarray, threshold: float) -> Prediction:
        device = self.model.device
        work = partial(self._predict_in, self._runner_settings.dtype(device), pixels, threshold)
        with using_device(device):
            return self._fitter.one_image(work, f"{len(self.settings.views)} views, for test-time augmentation")

    @torch.no_grad()
    def _predict_in(self, dtype: torch.dtype, pixels: np.ndarray, threshold: float) -> Prediction:
        model = self.model
        vote_threshold = min(threshold, model.config.box_head.score_threshold, VOTE_THRESHOLD)
        with fast_products(model.device), autocast(model.device, dtype):
            passes = self._passes(pixels, vote_threshold)
            detections = self._detections(passes, threshold)

        if dtype != torch.float32 and not _is_finite(passes, detections):
            if not self._has_overflowed:
                log.warning(OVERFLOW_WARNING)
                self._has_overflowed = True
            del passes, detections
            return self._predict_in(torch.float32, pixels, threshold)

        size = (pixels.shape[0], pixels.shape[1])
        return predictions_of(model, detections, passes[0].batch, [size])[0]

    def _passes(self, pixels: np.ndarray, threshold: float) -> list[_Pass]:
        """Take each view as far as the box head."""
        model = self.model
        views = self.settings.views
        swap_sides = self.settings.swap_sides
        batches = [view.batch(pixels, model.config.input).to(model.device) for view in views]
        labels = torch.from_numpy(swap_sides.new_labels).to(model.device)
        keypoints = torch.from_numpy(swap_sides.keypoint_order).to(model.device)

        passes = []
        for view, batch in zip(views, batches, strict=True):
            pyramid = model.features(batch)
            found = model.box_detections(pyramid, batch, threshold)
            mapping = ViewMapping(batch.sizes[0], batches[0].sizes[0], view.is_flipped, labels, keypoints)
            found = replace(found, boxes=mapping.boxes_from_view(found.boxes), labels=mapping.labels(found.labels))
            passes.append(_Pass(batch, mapping, pyramid, found))
        return passes

    def _predictions_of(self, passes: Sequence[_Pass], size: Size) -> list[Prediction]:
        """Each view's boxes, in an image of `size`."""
        first = passes[0].batch
        return [predictions_of(self.model, one.detections, first, [size])[0] for one in passes]

    def _detections(self, passes: Sequence[_Pass], threshold: float) -> Detections:
        """The fused objects with their masks and keypoints, in the first view's pixels."""
        model = self.model
        height, width = passes[0].batch.sizes[0].tolist()
        votes = match_views(self._predictions_of(passes, (height, width)))
        # Without any vote, the first view's empty slots still show how near the model has come.
        detections = self._select(votes, threshold) if len(votes.labels) else passes[0].detections

        image, slot = compact(detections.valid)
        if model.mask_head:
            detections = _with_mean_masks(model.mask_head, passes, detections, image, slot)
        if model.keypoint_head:
            detections = _with_mean_keypoints(model.keypoint_head, passes, detections, image, slot)
        return rescore(detections, threshold) if model.config.rescores else detections

    def _select(self, votes: Votes, threshold: float) -> Detections:
        """Hold the fused boxes to the threshold, NMS and `max_detections`, as the box head's are."""
        model = self.model
        classes = len(model.classes)
        boxes = torch.from_numpy(votes.fused_boxes()).to(model.device)
        scores = torch.from_numpy(votes.fused_scores()).to(model.device)
        labels = torch.from_numpy(votes.labels).to(model.device)

        class_boxes = boxes[None, :, None].expand(-1, -1, classes, -1)
        class_scores = scores[None, :, None] * F.one_hot(labels, classes)
        return select_detections(class_boxes, class_scores, threshold, model.config.box_head, model.rpn.ops)


def _with_mean_masks(
    head: MaskHead, passes: Sequence[_Pass], detections: Detections, image: Tensor, slot: Tensor
) -> Detections:
    """Average the views' probabilities for the detections at `image` [R] and `slot` [R]."""
    by_view = []
    for _, mapping, pyramid, _ in passes:
        boxes = mapping.boxes_to_view(detections.boxes)
        in_view = replace(detections, boxes=boxes, labels=mapping.labels(detections.labels))
        masks = head.detect(pyramid, in_view, image, slot).masks
        assert masks is not None
        by_view.append(mapping.masks(masks))
    return replace(detections, masks=torch.stack(by_view).mean(0))


def _with_mean_keypoints(
    head: KeypointHead, passes: Sequence[_Pass], detections: Detections, image: Tensor, slot: Tensor
) -> Detections:
    """Average the heatmaps, not the points: between two views' peaks there may be nothing."""
    boxes = detections.boxes[image, slot]
    by_view = []
    for _, mapping, pyramid, _ in passes:
        logits = head.predict(pyramid, mapping.boxes_to_view(boxes), image)
        by_view.append(mapping.heatmaps(logits))
    return head.decode(torch.stack(by_view).mean(0), detections, image, slot)


def _is_finite(passes: Sequence[_Pass], detections: Detections) -> bool:
    are_views_finite = all(is_all_finite(one.pyramid, one.detections) for one in passes)
    return are_views_finite and bool(is_all_finite(passes[0].pyramid, detections))
