"""Test-time augmentation (TTA): detects in flipped and scaled views of an image, and fuses the results."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from detkit.config.model import InputConfig
from detkit.config.schema import Config
from detkit.data.images.scaling import resized_size, scale_exactly, scaled_size
from detkit.data.loading.collate import collate
from detkit.data.transforms.geometry import SideSwap, flip
from detkit.fast.precision import autocast
from detkit.inference.backend import Found, ImageDetector, Losses, TorchBackend, unlabelled
from detkit.inference.detection import is_all_finite
from detkit.inference.fitting import MemoryFitter
from detkit.inference.fusion import Votes, after_nms, match_views, surest_keypoints
from detkit.inference.paste import GridMask, mean_mask
from detkit.inference.predictions import Masks, Prediction, predictions_of
from detkit.inference.runner import OVERFLOW_WARNING
from detkit.memory import using_device
from detkit.models.crowds import in_parts
from detkit.models.detector import Detector
from detkit.models.roi_heads.box_head import LOWEST_EXTRA_SCORE, select_detections
from detkit.models.roi_heads.foreground import compact
from detkit.models.roi_heads.keypoint_head import KeypointHead
from detkit.models.roi_heads.mask_head import MaskHead, rescore
from detkit.ops.cpu.onednn import fast_products
from detkit.structures.batch import Batch, Detections
from detkit.structures.category import Category
from detkit.structures.instances import Sample
from detkit.structures.masks import Size, Window
from detkit.structures.pyramid import Pyramid

log = logging.getLogger(__name__)


# A view's vote for an object counts even if it is under the threshold.
VOTE_THRESHOLD = 0.05


class View(NamedTuple):
    """One way to show an image to the model."""

    scale: float = 1  # a factor on the input size
    is_flipped: bool = False  # left to right

    def of(self, pixels: np.ndarray, size: Size, config: InputConfig) -> Sample:
        """The image, uint8 [H, W, bands], resized to `size` and mirrored if the view is flipped."""
        sample = unlabelled(scale_exactly(pixels, size, Window(0, 0, size[1], size[0]), config))
        return flip(sample) if self.is_flipped else sample


@dataclass(frozen=True)
class TTASettings:
    """The views to detect in, of which the first is not flipped, and what a flip swaps."""

    views: tuple[View, ...]
    swap_sides: SideSwap

    @classmethod
    def of(cls, config: Config, classes: Sequence[Category]) -> TTASettings | None:
        """What `inference.flip` and `inference.scales` ask for, or None for the plain view alone."""
        inference = config.inference
        if not inference.has_tta:
            return None

        flips = (False, True) if inference.flip else (False,)
        views = tuple(View(scale, is_flipped) for scale in inference.scales for is_flipped in flips)
        names = [category.name for category in classes]
        return cls(views, SideSwap(config.augment, names, config.model.keypoint_names))


@dataclass(frozen=True)
class ViewMapping:
    """Takes results between one view and the first, in whose pixels all views are fused.

    A flip is its own inverse, so the labels and the grids go either way by the same method.
    """

    size: Tensor  # int64 [2]: this view's height and width
    first_size: Tensor  # int64 [2]: the first view's
    is_flipped: bool
    mirrored_labels: Tensor  # int64 [K]: what a flip makes of each label
    mirrored_keypoints: Tensor  # int64 [P]: likewise

    @classmethod
    def of(cls, view: View, size: Tensor, first_size: Tensor, swap_sides: SideSwap) -> ViewMapping:
        labels = torch.from_numpy(swap_sides.new_labels).to(size.device)
        keypoints = torch.from_numpy(swap_sides.keypoint_order).to(size.device)
        return cls(size, first_size, view.is_flipped, labels, keypoints)

    def boxes_to_view(self, boxes: Tensor) -> Tensor:
        """Boxes [..., 4] in the first view's pixels -> in this view's."""
        return self._mirror(boxes * self._scale)

    def boxes_from_view(self, boxes: Tensor) -> Tensor:
        """The inverse of `boxes_to_view`."""
        return self._mirror(boxes) / self._scale

    def keypoints_from_view(self, keypoints: Tensor) -> Tensor:
        """Keypoints [N, P, 3] in this view's pixels and order -> in the first view's."""
        x, y, confidence = keypoints.unbind(-1)
        if self.is_flipped:
            x = self.size[1] - x
        mapped = torch.stack([x / self._scale[0], y / self._scale[1], confidence], -1)
        return mapped[:, self.mirrored_keypoints] if self.is_flipped else mapped

    def labels(self, labels: Tensor) -> Tensor:
        """Labels [...], with left and right swapped if the view is flipped."""
        return self.mirrored_labels[labels] if self.is_flipped else labels

    def masks(self, masks: Tensor) -> Tensor:
        """Grids over boxes [..., M, M], mirrored if the view is flipped."""
        return masks.flip(-1) if self.is_flipped else masks

    def heatmaps(self, heatmaps: Tensor) -> Tensor:
        """Heatmaps [R, P, M, M], mirrored and with left and right swapped if the view is flipped."""
        return heatmaps[:, self.mirrored_keypoints].flip(-1) if self.is_flipped else heatmaps

    @property
    def _scale(self) -> Tensor:
        """The factors on x0, y0, x1 and y1. They differ a little, since sizes are rounded."""
        return (self.size / self.first_size).flip(0).repeat(2)

    def _mirror(self, boxes: Tensor) -> Tensor:
        if not self.is_flipped:
            return boxes
        width = self.size[1]
        x0, y0, x1, y1 = boxes.unbind(-1)
        return torch.stack([width - x1, y0, width - x0, y1], -1)


class Augmented(ImageDetector):
    """Runs `backend` on all views of one image at a time, and fuses the views' final detections.

    The back end must keep a view's scale, and so cannot be one that resizes every image to one size.
    """

    def __init__(self, backend: ImageDetector, settings: TTASettings) -> None:
        self.model = backend.model
        self.is_training = backend.is_training
        self.growth = backend.growth
        self.settings = settings
        self._backend = backend

    def __call__(self, samples: Iterable[Sample], threshold: float) -> Iterator[Found]:
        for index, sample in enumerate(samples):
            yield Found(index, self._predict(sample.image, threshold), self._losses(sample))

    def passes(self, size: Size) -> int:
        return len(self.settings.views)

    def _losses(self, sample: Sample) -> Losses:
        """If the model is still training, its losses on the plain image."""
        if not self.is_training:
            return {}
        # No score is above 1, so the mask and keypoint heads have next to nothing to detect.
        return self._backend.in_order([sample], threshold=1.0)[0].losses

    def _vote_threshold(self, threshold: float) -> float:
        return min(threshold, self.model.config.box_head.score_threshold, VOTE_THRESHOLD)

    def _predict(self, pixels: np.ndarray, threshold: float) -> Prediction:
        config = self.model.config
        size = (pixels.shape[0], pixels.shape[1])
        views = self.settings.views
        samples = (view.of(pixels, scaled_size(size, view.scale, config.input), config.input) for view in views)
        results = self._backend.in_order(samples, self._vote_threshold(threshold))
        by_view = [self._mapped_back(found.prediction, view, size) for found, view in zip(results, views, strict=True)]

        fused = _fused(by_view, [category.name for category in self.model.classes]).above(threshold)
        fused = after_nms(fused, config.box_head.nms_iou, config.box_head.agnostic_nms)
        fused = replace(fused, cut_score=max(found.cut_score for found in by_view))
        extra = len(fused.above(LOWEST_EXTRA_SCORE)) if self.growth.detections else 0
        return fused[: max(config.box_head.max_detections, extra)]

    def _mapped_back(self, found: Prediction, view: View, size: Size) -> Prediction:
        """A view's objects in the pixels of the image, with left and right swapped back. Their names are not."""
        mapping = ViewMapping.of(view, torch.tensor(found.size), torch.tensor(size), self.settings.swap_sides)

        def mapped(method: Callable[[Tensor], Tensor], values: np.ndarray) -> np.ndarray:
            return method(torch.from_numpy(values)).numpy()

        grids = [
            GridMask(mapped(mapping.masks, mask.grid), mapped(mapping.boxes_from_view, mask.box), size, mask.style)
            for mask in _grids(found)
        ]
        masks = None if found.masks is None else Masks(grids, size)
        keypoints = None if found.keypoints is None else mapped(mapping.keypoints_from_view, found.keypoints)
        boxes = mapped(mapping.boxes_from_view, found.boxes).clip(0, np.array(size[::-1] * 2, np.float32))
        labels = mapped(mapping.labels, found.labels)
        return replace(found, size=size, boxes=boxes, labels=labels, masks=masks, keypoints=keypoints)


def _fused(by_view: Sequence[Prediction], class_names: Sequence[str]) -> Prediction:
    """Each object that any view has found. Its mask and keypoints come from those views."""
    first = by_view[0]
    votes = match_views(by_view)
    boxes = votes.fused_boxes()
    scores = votes.fused_scores()
    voters = [[(view, row) for view, row in enumerate(rows) if row >= 0] for rows in votes.rows.tolist()]

    masks = None
    if first.masks is not None:
        grids = [_grids(found) for found in by_view]
        makers = [
            partial(mean_mask, [grids[view][row] for view, row in pairs], weights[weights > 0], box)
            for pairs, weights, box in zip(voters, votes.scores, boxes, strict=True)
        ]
        masks = Masks(makers, first.size)

    keypoints = None
    if first.keypoints is not None:
        points = [np.asarray(found.keypoints) for found in by_view]
        keypoints = np.empty((len(voters), *first.keypoints.shape[1:]), np.float32)
        for index, pairs in enumerate(voters):
            keypoints[index] = surest_keypoints(np.stack([points[view][row] for view, row in pairs]))

    names = [class_names[label] for label in votes.labels]
    best_score = float(scores.max(initial=0))
    return Prediction(first.size, boxes, scores, votes.labels, names, masks, best_score, keypoints, first.skeleton)


def _grids(found: Prediction) -> list[GridMask]:
    """A back end's masks, none of which is pasted yet."""
    return cast(list[GridMask], found.masks.makers) if found.masks else []


class _Pass(NamedTuple):
    """One view on its way through the model."""

    batch: Batch
    mapping: ViewMapping
    pyramid: Pyramid
    detections: Detections  # the box head's, mapped to the first view


class AugmentedInModel(Augmented):
    """TTA inside a PyTorch model, where every view has a say in every mask, even a view that missed the object.

    each view -> backbone, RPN, box head -> fused boxes -> each view's mask and keypoint heads -> mean
    """

    model: Detector
    _backend: TorchBackend

    def __init__(self, backend: TorchBackend, settings: TTASettings) -> None:
        super().__init__(backend, settings)
        self._fitter = MemoryFitter(backend.model, backend.free_memory)
        self._has_overflowed = False

    def _predict(self, pixels: np.ndarray, threshold: float) -> Prediction:
        device = self.model.device
        work = partial(self._predict_in, self._backend.settings.dtype(device), pixels, threshold)
        with using_device(device):
            return self._fitter.one_image(work, f"{len(self.settings.views)} views, for test-time augmentation")

    @torch.no_grad()
    def _predict_in(self, dtype: torch.dtype, pixels: np.ndarray, threshold: float) -> Prediction:
        model = self.model
        with fast_products(model.device), autocast(model.device, dtype):
            passes = self._passes(pixels, self._vote_threshold(threshold))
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
        config = model.config.input
        size = (pixels.shape[0], pixels.shape[1])
        views = self.settings.views
        # Each view is resized from the image's own pixels, so a larger one shows more detail.
        samples = (view.of(pixels, resized_size(size, config, view.scale), config) for view in views)
        batches = [collate([sample], classes=0).to(model.device) for sample in samples]

        passes = []
        for view, batch in zip(views, batches, strict=True):
            pyramid = model.features(batch)
            found = model.box_detections(pyramid, batch, threshold, static=False, growth=self.growth)
            mapping = ViewMapping.of(view, batch.sizes[0], batches[0].sizes[0], self.settings.swap_sides)
            found = replace(found, boxes=mapping.boxes_from_view(found.boxes), labels=mapping.labels(found.labels))
            passes.append(_Pass(batch, mapping, pyramid, found))
        return passes

    def _detections(self, passes: Sequence[_Pass], threshold: float) -> Detections:
        """The fused objects with their masks and keypoints, in the first view's pixels."""
        model = self.model
        first = passes[0].batch
        height, width = first.sizes[0].tolist()
        votes = match_views([predictions_of(model, one.detections, first, [(height, width)])[0] for one in passes])
        # Without any vote, the first view's empty slots still show how near the model has come.
        detections = self._select(votes, threshold) if len(votes.labels) else passes[0].detections
        if detections.cut_scores is not None:
            cuts = [detections.cut_scores, *(cast(Tensor, one.detections.cut_scores) for one in passes)]
            detections = replace(detections, cut_scores=torch.stack(cuts).amax(0))

        def with_heads(part: Detections) -> Detections:
            image, slot = compact(part.valid)
            if model.mask_head:
                part = _with_mean_masks(model.mask_head, passes, part, image, slot)
            if model.keypoint_head:
                part = _with_mean_keypoints(model.keypoint_head, passes, part, image, slot)
            return part

        detections = in_parts(with_heads, detections)
        return rescore(detections, threshold) if model.config.rescores else detections

    def _select(self, votes: Votes, threshold: float) -> Detections:
        """Apply the threshold, NMS and `max_detections` to the fused boxes, as the box head does to its own."""
        model = self.model
        classes = len(model.classes)
        boxes = torch.from_numpy(votes.fused_boxes()).to(model.device)
        scores = torch.from_numpy(votes.fused_scores()).to(model.device)
        labels = torch.from_numpy(votes.labels).to(model.device)

        class_boxes = boxes[None, :, None].expand(-1, -1, classes, -1)
        class_scores = scores[None, :, None] * F.one_hot(labels, classes)
        most = self.growth.most_detections(model.config.box_head)
        return select_detections(class_boxes, class_scores, threshold, model.config.box_head, model.ops, most)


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
