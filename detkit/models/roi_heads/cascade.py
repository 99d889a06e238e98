"""Cascade R-CNN (Cai and Vasconcelos, 2018)."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn

from detkit.config.heads import BoxHeadConfig
from detkit.models.losses import add_losses
from detkit.models.roi_heads.box_head import BoxHead, BoxOutputs, select_detections
from detkit.models.rpn import MIN_SIDE, Proposals
from detkit.models.sampling import SampledBoxes, SampledIndices
from detkit.ops.dispatch import Ops
from detkit.ops.matching import IGNORED, POSITIVE
from detkit.structures.batch import Batch, Detections
from detkit.structures.boxes import of_class, sides
from detkit.structures.pyramid import Pyramid


class Cascade(nn.Module):
    """Box heads in a row: each refines the boxes of the one before, and asks for a higher IoU.

    It takes a BoxHead's place in the detector.
    """

    def __init__(self, config: BoxHeadConfig, stages: Sequence[BoxHead], ops: Ops) -> None:
        super().__init__()
        self.config = config
        self.ops = ops
        self.stages = nn.ModuleList(stages)
        if config.shared_layers:
            for stage in stages[1:]:
                stage.convs, stage.fcs = stages[0].convs, stages[0].fcs

    def forward(self, pyramid: Pyramid, proposals: Proposals, batch: Batch) -> tuple[SampledBoxes, dict[str, Tensor]]:
        """Return the RoIs for the mask and keypoint heads, and every stage's losses.

        The second stage's are named like `class_2`. Each stage weighs half as much as the one before.
        """
        stages = self._stages()
        first = stages[0]
        first_rois = first.sample(proposals, batch)
        outputs = first.predict(pyramid, first_rois.boxes)
        losses = first.checked(first.losses(outputs, first_rois, batch))

        rois = first_rois
        for number, (previous, head) in enumerate(pairwise(stages), start=2):
            refined = _refined(previous, outputs, Proposals(rois.boxes, rois.samples.valid), batch.sizes)
            rois = _matched(head, refined, rois.samples.index, batch)
            outputs = head.predict(pyramid, rois.boxes)
            stage_losses = head.checked(head.losses(outputs, rois, batch))

            divisor = 2 ** (number - 1)
            weighted = {f"{name}_{number}": loss / divisor for name, loss in stage_losses.items()}
            losses = add_losses(losses, weighted, head.CONFIG_KEY)
        return (_tightened(first_rois, rois) if self.config.refined_foreground else first_rois), losses

    def detect(
        self, pyramid: Pyramid, proposals: Proposals, sizes: Tensor, threshold: float | Tensor, most: int | None = None
    ) -> Detections:
        """Detect with the last stage's boxes and the mean of all stages' scores."""
        *earlier, last = self._stages()
        stage_logits = []
        for head in earlier:
            outputs = head.predict(pyramid, proposals.boxes)
            stage_logits.append(outputs.logits)
            proposals = _refined(head, outputs, proposals, sizes)
        outputs = last.predict(pyramid, proposals.boxes)
        stage_logits.append(outputs.logits)

        class_scores = torch.stack(stage_logits).softmax(-1).mean(0)[..., :-1]
        scores = torch.where(proposals.valid[..., None], class_scores, 0)
        boxes = last.moved(outputs, proposals.boxes, sizes)
        return select_detections(boxes, scores, threshold, self.config, self.ops, most)

    def _stages(self) -> list[BoxHead]:
        return list(cast(Iterable[BoxHead], self.stages))


@torch.no_grad()
def _refined(head: BoxHead, outputs: BoxOutputs, proposals: Proposals, sizes: Tensor) -> Proposals:
    """Make the next stage's proposals: each box with the deltas of its likeliest class."""
    class_boxes = head.moved(outputs, proposals.boxes, sizes)
    likeliest_class = outputs.logits[..., :-1].argmax(-1)
    boxes = of_class(class_boxes, likeliest_class)

    valid = proposals.valid & (sides(boxes) >= MIN_SIDE).all(-1)
    return Proposals(torch.where(valid[..., None], boxes, 0), valid)


def _tightened(first: SampledBoxes, last: SampledBoxes) -> SampledBoxes:
    """The first stage's RoIs, with the last stage's box and object wherever that is foreground.

    They are then as tight as the detections on which the mask and keypoint heads will run.
    """
    is_tight = last.samples.positive
    boxes = torch.where(is_tight[..., None], last.boxes, first.boxes)
    return SampledBoxes(boxes, torch.where(is_tight, last.objects, first.objects), first.samples)


def _matched(head: BoxHead, proposals: Proposals, index: Tensor, batch: Batch) -> SampledBoxes:
    """Make a later stage's RoIs: the same slots, matched afresh at that stage's IoU."""
    objects, state = head.match(proposals.boxes, proposals.valid, batch)
    samples = SampledIndices(index, positive=state == POSITIVE, valid=state != IGNORED)
    return SampledBoxes(proposals.boxes, objects, samples)
