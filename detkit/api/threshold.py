"""The score threshold for a weight file, also under other settings than those with which it was chosen."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from detkit.config.heads import BoxHeadConfig
from detkit.config.schema import Config
from detkit.inference.backend import Found, ImageDetector
from detkit.inference.tta import VOTE_THRESHOLD
from detkit.structures.instances import Sample
from detkit.structures.threshold import FALLBACK_THRESHOLD
from detkit.weights.file import Checkpoint

log = logging.getLogger(__name__)

USUAL_MASK_QUALITY = 0.85  # for weights that do not store theirs
HIGHEST_CARRIED = 0.95  # few scores are higher


def stored_threshold(checkpoint: Checkpoint, config: Config) -> float:
    """The weights' threshold, carried over if `config` turns rescoring on or off.

    A flip needs no change: the mean of an image's and its mirror image's scores is as high as either.
    """
    if checkpoint.threshold is None:
        # A config's threshold is low, to measure AP, unless the user has raised it.
        stated = config.model.box_head.score_threshold
        return stated if stated > BoxHeadConfig().score_threshold else FALLBACK_THRESHOLD
    if config.model.rescores == checkpoint.config.model.rescores:
        return checkpoint.threshold

    quality = checkpoint.mask_quality or USUAL_MASK_QUALITY
    if config.model.rescores:
        threshold = checkpoint.threshold * quality
    else:
        threshold = max(checkpoint.threshold, min(checkpoint.threshold / quality, HIGHEST_CARRIED))
    log.info("for this model.mask_head.rescore, the stored threshold %.3g is %.3g", checkpoint.threshold, threshold)
    return threshold


def is_imported(checkpoint: Checkpoint) -> bool:
    """Whether the weights have a setting that only torchvision or detectron2 has, and no run or evaluation since."""
    model = checkpoint.config.model
    is_foreign = model.input.resize == "torchvision" or model.box_head.min_size == 0
    return is_foreign and checkpoint.threshold is None and not checkpoint.config.data.train


class WithFrameworksCaps(ImageDetector):
    """Up to their framework's `threshold`, imported weights give its detections, so they are `capped` as there."""

    def __init__(self, detector: ImageDetector, capped: ImageDetector, threshold: float) -> None:
        self.model, self.growth = detector.model, detector.growth
        self._detector, self._capped, self._threshold = detector, capped, threshold

    def __call__(self, samples: Iterable[Sample], threshold: float) -> Iterator[Found]:
        return (self._capped if threshold <= self._threshold else self._detector)(samples, threshold)


class Calibrated(ImageDetector):
    """Stretches each image's scores, so that as many pass `threshold` as pass it in the `reference`.

    Use it when `inference.scales` differ from those that the threshold was chosen with. A score is the
    mean over the views, so a scale at which the model sees little can take nearly all of them under it.
    Unless `always` is set, a call with another threshold gets the scores unchanged.
    """

    def __init__(self, detector: ImageDetector, reference: ImageDetector, threshold: float, always: bool) -> None:
        self.model = detector.model
        self.growth = detector.growth
        self._detector = detector
        self._always = always
        self._reference = reference
        self._threshold = threshold

    def __call__(self, samples: Iterable[Sample], threshold: float) -> Iterator[Found]:
        if threshold != self._threshold and not self._always:
            yield from self._detector(samples, threshold)
            return

        for index, sample in enumerate(samples):
            (expected,) = self._reference([sample], self._threshold)
            (found,) = self._detector([sample], min(threshold, VOTE_THRESHOLD))
            prediction = found.prediction
            count = min(len(expected.prediction), len(prediction))
            if count != len(prediction.above(self._threshold)):
                last_kept, first_dropped = np.r_[1, prediction.scores, 0][count : count + 2]
                anchors = [0, (last_kept + first_dropped) / 2, 1], [0, self._threshold, 1]
                scores = np.interp(prediction.scores, *anchors).astype(np.float32)
                prediction = replace(prediction, scores=scores, best_score=float(scores[0]))
            yield Found(index, prediction.above(threshold))
