"""Lets the caps on proposals and detections grow for a crowded image, so that they do not decide the recall.

The config's caps suit most images, and keep their shapes fixed. But one object has dozens of
confident anchors, so a few hundred objects use up the proposals of a pyramid level.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from detkit.config.heads import BoxHeadConfig, ProposalConfig
from detkit.config.source import ConfigSource
from detkit.models.rpn import MIN_SIDE, RPN, Proposals, ScoredAnchors
from detkit.structures.batch import Detections
from detkit.structures.boxes import clip, decode, generalised_iou, sides, take

# The limits of growth, for time and memory.
MOST_DETECTIONS = 3000
MOST_PROPOSALS = ProposalConfig(per_level=32_000, per_image=8000)
SLOTS_AT_ONCE = 300  # in the mask and keypoint heads, whose memory grows with their RoIs

CROWD = 10  # objects. Fewer cannot use up the proposals
CONFIDENT_SCORE = 0.3
CONFIDENT_LOGIT = 0.1  # an untrained RPN stays under it
SAMPLED_ANCHORS = 256
SAME_GIOU = 0.45  # about an IoU of 0.5
# Shares of the confident anchors that no proposal covers. Some are loose boxes around objects that have one.
TOO_MANY_MISSED = 0.1
FEW_MISSED = 0.05


class Growth(NamedTuple):
    """Which of the config's caps may grow."""

    detections: bool = False
    proposals: bool = False

    @classmethod
    def unless_stated(cls, user: ConfigSource) -> Self:
        """Every cap that the `user` has not set for this call."""
        return cls(user.get("model.box_head.max_detections") is None, user.get("model.rpn.test_proposals") is None)

    def for_weights(self, config: BoxHeadConfig) -> Self:
        """detkit never lowers `max_detections`, so one under the default is the user's choice, and stays."""
        return self._replace(detections=self.detections and config.max_detections >= BoxHeadConfig().max_detections)

    def most_detections(self, config: BoxHeadConfig, static: bool = False) -> int | None:
        """The `most` for `select_detections`."""
        if self.detections and not static:
            return MOST_DETECTIONS
        return config.max_detections if any(self) else None


NO_GROWTH = Growth()


def confident_count(detections: Detections) -> Tensor:
    """Count each image's likely objects, int64 [B]."""
    return (detections.valid & (detections.scores > CONFIDENT_SCORE)).long().sum(1)


def is_crowded(detections: Detections) -> Tensor:
    """Find the images that have enough objects to use up the proposals, bool [B]."""
    return confident_count(detections) >= CROWD


def lacks_proposals(detections: Detections, anchors: ScoredAnchors, proposals: Proposals) -> Tensor:
    """Find the images in which the RPN's caps have probably cost objects, bool [B]."""
    return is_crowded(detections) & (missed_share(anchors, proposals) > TOO_MANY_MISSED)


def noting_lack(detections: Detections, anchors: ScoredAnchors, proposals: Proposals) -> Detections:
    """Set `cut_scores` to infinity for the images that lack proposals."""
    assert detections.cut_scores is not None
    cut_scores = torch.where(lacks_proposals(detections, anchors, proposals), torch.inf, detections.cut_scores)
    return replace(detections, cut_scores=cut_scores)


def missed_share(anchors: ScoredAnchors, proposals: Proposals) -> Tensor:
    """Estimate the share of each image's confident anchors whose box is like no proposal, float32 [B].

    It is 0 if the caps have dropped none of them, since NMS drops a box only for a similar one.
    """
    is_confident = anchors.outputs[..., 0].float() > CONFIDENT_LOGIT
    count = is_confident.shape[1]
    # Multiples of the golden ratio spread a sample evenly, with no random generator.
    keys = (torch.arange(count, device=is_confident.device) * 40_499 % 65_521 + 1).float()
    sampled = torch.where(is_confident, keys, 0).topk(min(SAMPLED_ANCHORS, count))

    deltas = take(anchors.outputs, sampled.indices)[..., 1:]
    boxes = clip(decode(deltas, anchors.boxes[sampled.indices]), anchors.sizes)
    is_counted = (sampled.values > 0) & (sides(boxes) >= MIN_SIDE).all(-1)
    is_missed = generalised_iou(boxes[:, :, None], proposals.boxes[:, None]).amax(2) < SAME_GIOU
    return (is_counted & is_missed).float().sum(1) / is_counted.float().sum(1).clamp(min=1)


def more_proposals(rpn: RPN, anchors: ScoredAnchors) -> Proposals:
    """Double the RPN's caps until the proposals of one image cover its confident anchors, or reach the limit."""
    caps = rpn.config.test_proposals
    while True:
        doubled = {key: max(cap, min(2 * cap, getattr(MOST_PROPOSALS, key))) for key, cap in caps}
        is_at_limit = doubled == dict(caps)
        caps = ProposalConfig(**doubled)
        proposals = rpn.propose(anchors, caps)
        if is_at_limit or missed_share(anchors, proposals) <= FEW_MISSED:
            return proposals


def in_parts(add_fields: Callable[[Detections], Detections], detections: Detections) -> Detections:
    """Call `add_fields`, which adds masks or keypoints, on a limited number of slots at a time."""
    starts = range(0, detections.valid.shape[1], SLOTS_AT_ONCE)
    if len(starts) == 1:
        return add_fields(detections)

    def part_from(start: int) -> dict[str, Tensor]:
        return add_fields(detections.apply_to_slots(lambda tensor: tensor[:, start : start + SLOTS_AT_ONCE])).tensors()

    parts = [part_from(start) for start in starts]
    added = parts[0].keys() - detections.tensors().keys()
    return replace(detections, **{name: torch.cat([part[name] for part in parts], 1) for name in added})
