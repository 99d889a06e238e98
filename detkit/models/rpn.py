"""The region proposal network (RPN): from the feature pyramid to proposals.

    anchors -> head -> an objectness logit and four deltas for each -> NMS -> proposals

B is the number of images, N the anchors of one image, and S those that are sampled for the losses.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detkit.config.features import PYRAMID_STRIDES
from detkit.config.heads import AnchorConfig, ProposalConfig, RpnConfig
from detkit.models.custom_parts import BaseHead
from detkit.models.layers import ConvNorm, ConvStack, predictor
from detkit.models.losses import BoxLoss, masked_mean
from detkit.models.sampling import SampledBoxes, sample
from detkit.ops.dispatch import Ops
from detkit.ops.matching import Matcher
from detkit.structures.batch import Batch
from detkit.structures.boxes import clip, decode, sides, take
from detkit.structures.pyramid import Level, Pyramid, pick

OUTPUTS = 5  # for each anchor: its objectness logit, then four box deltas
MIN_SIDE = 1e-3


class Anchors(nn.Module):
    """The anchor generator: `per_cell` boxes around every cell of every pyramid level."""

    shapes: Tensor  # [levels, per_cell, 4], centred on the origin

    def __init__(self, config: AnchorConfig) -> None:
        super().__init__()
        self.like_torchvision = config.placement == "torchvision"

        sizes = torch.tensor(config.sizes, dtype=torch.float32)[:, None, :]
        stretch = torch.tensor(config.ratios, dtype=torch.float32).sqrt()[:, None]
        width = sizes / stretch
        height = sizes * stretch
        shapes = torch.stack([-width, -height, width, height], -1) / 2  # [levels, ratios, sizes, 4]

        # torchvision rounds a cell's anchors and orders them by ratio.
        # detectron2 orders them by size.
        shapes = shapes.round() if self.like_torchvision else shapes.transpose(1, 2)
        self.register_buffer("shapes", shapes.flatten(1, 2), persistent=False)
        self.per_cell = self.shapes.shape[1]

    def forward(self, levels: Sequence[Level]) -> Tensor:
        """Make all anchors of one image [N, 4], ordered by level, row, column and shape."""
        anchors = []
        for level, stride, shapes in zip(levels, PYRAMID_STRIDES, self.shapes, strict=True):
            stride_y = stride_x = stride
            if self.like_torchvision:
                # It divides the padded size by the grid, which makes the last stride 61 at 800 px.
                stride_y = levels[0].height * PYRAMID_STRIDES[0] // level.height
                stride_x = levels[0].width * PYRAMID_STRIDES[0] // level.width

            rows = torch.arange(level.height, device=shapes.device) * stride_y
            columns = torch.arange(level.width, device=shapes.device) * stride_x
            y, x = torch.meshgrid(rows, columns, indexing="ij")
            centres = torch.stack([x, y, x, y], -1).view(-1, 1, 4)
            anchors.append((centres + shapes).flatten(0, 1))
        return torch.cat(anchors)


class RpnHead(nn.Module):
    """The RPN's layers, which all pyramid levels share: 3x3 convolutions and an output layer."""

    def __init__(self, config: RpnConfig, channels: int, anchors_per_cell: int) -> None:
        super().__init__()
        self.anchors_per_cell = anchors_per_cell
        self.convs = ConvStack(config.convs, channels, channels, config.norm)
        self.predictor = predictor(channels, anchors_per_cell * OUTPUTS, std=0.01)

        convs = [conv for conv in self.convs if isinstance(conv, ConvNorm)]
        for conv in convs:
            nn.init.normal_(conv.weight, std=0.01)
        self.is_local = all(conv.is_local for conv in convs)

    def forward(self, maps: Sequence[Tensor]) -> Tensor:
        """Maps [B, C, h, w] -> the outputs for every anchor [B, N, 5]."""
        outputs = []
        for feature in maps:
            hidden = self.convs(feature).permute(0, 2, 3, 1)
            output = self.predictor(hidden)
            outputs.append(output.view(len(output), -1, OUTPUTS))
        return torch.cat(outputs, 1)

    def at(self, pyramid: Pyramid, anchors: Tensor) -> Tensor:
        """Compute the outputs [B, S, 5] that `forward` gives at the anchor indices [B, S].

        Only the anchors' receptive fields are computed, so the backward pass costs next to nothing.
        The result is right only if the head `is_local`.
        """
        cells = anchors // self.anchors_per_cell
        rows, is_inside = _receptive_fields(pyramid, cells, radius=len(self.convs))
        pixels = pyramid.pixels.index_select(0, rows.flatten())
        patches = pixels.view(*rows.shape, -1).permute(0, 3, 1, 2)

        is_inside = is_inside[:, None]
        for conv in self.convs:
            # On a whole map, every convolution sees zeros beyond the border, and not what the one
            # before would give there.
            patches = conv(patches * is_inside, pad=False).relu_()
            is_inside = is_inside[:, :, 1:-1, 1:-1]

        cell_outputs = self.predictor(patches.flatten(1))
        cell_outputs = cell_outputs.view(*anchors.shape, self.anchors_per_cell, OUTPUTS)
        anchor_in_cell = anchors % self.anchors_per_cell
        index = anchor_in_cell[..., None, None].expand(-1, -1, 1, OUTPUTS)
        return cell_outputs.gather(2, index).squeeze(2)


def _receptive_fields(pyramid: Pyramid, cells: Tensor, radius: int) -> tuple[Tensor, Tensor]:
    """Find the pixels within `radius` of the `cells` [B, S], which count through all levels.

    Returns their rows in `pyramid.pixels`, and which are inside their map: both [B * S, side, side].
    """
    cell_counts = [level.height * level.width for level in pyramid.levels]
    first_cells = list(accumulate(cell_counts[:-1], initial=0))
    cells = cells[..., None, None]
    level = torch.stack([cells >= first for first in first_cells]).sum(0) - 1
    start, height, width, _ = pyramid.describe(level)
    cell_in_level = cells - pick(first_cells, level)

    offsets = torch.arange(-radius, radius + 1, device=cells.device)
    y = cell_in_level // width + offsets[:, None]
    x = cell_in_level % width + offsets
    is_inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)

    image = torch.arange(pyramid.images, device=cells.device).view(-1, 1, 1, 1)
    rows = torch.where(is_inside, start + (image * height + y) * width + x, 0)
    return rows.flatten(0, 1), is_inside.flatten(0, 1)


class Proposals(NamedTuple):
    """The boxes that the box head looks at, in P slots for each image."""

    boxes: Tensor  # float32 [B, P, 4], best first; zero where not valid
    valid: Tensor  # bool [B, P]


class ScoredAnchors(NamedTuple):
    """What the RPN predicts for every anchor of a batch."""

    outputs: Tensor  # [B, N, 5]: the logit and the deltas
    boxes: Tensor  # float32 [N, 4]
    counts: list[int]  # how many anchors each level has
    sizes: Tensor  # int64 [B, 2]: the images' heights and widths


def select_proposals(scored: ScoredAnchors, limits: ProposalConfig, nms_iou: float, ops: Ops) -> Proposals:
    """Take each level's best anchors, apply their deltas, run NMS, and keep each image's best."""
    outputs, anchors, counts, sizes = scored
    index, logits = _best_of_each_level(outputs[..., 0].float(), counts, limits.per_level)
    deltas = take(outputs, index)[..., 1:]
    boxes = clip(decode(deltas, anchors[index]), sizes)
    # A diverging RPN makes NaN from clean data, and NaN fails both comparisons.
    valid = (logits > -torch.inf) & (sides(boxes) >= MIN_SIDE).all(-1)

    groups = len(outputs) * len(counts)  # NMS runs within each level of each image
    keep = ops.batched_nms(boxes.view(groups, -1, 4), valid.view(groups, -1), nms_iou)
    keep = keep.view_as(valid)

    slots = min(limits.per_image, keep.shape[1])
    best = torch.where(keep, logits, -torch.inf).topk(slots).indices
    valid = keep.gather(1, best)
    boxes = torch.where(valid[..., None], take(boxes, best), 0)
    return Proposals(boxes, valid)


def _best_of_each_level(logits: Tensor, counts: Sequence[int], per_level: int) -> tuple[Tensor, Tensor]:
    """Anchor indices and logits, both [B, levels * per_level]. Too few are padded with -inf."""
    per_level = min(per_level, max(counts))
    best_indices = []
    best_logits = []
    first = 0
    for count in counts:
        best = logits[:, first : first + count].topk(min(per_level, count))
        padding = (0, per_level - best.values.shape[1])
        best_indices.append(F.pad(best.indices + first, padding))
        best_logits.append(F.pad(best.values, padding, value=-torch.inf))
        first += count
    return torch.cat(best_indices, 1), torch.cat(best_logits, 1)


class RpnOutputs(NamedTuple):
    """What the RPN predicts for the S sampled anchors of each image."""

    logits: Tensor  # float32 [B, S]: objectness
    deltas: Tensor  # float32 [B, S, 4]


class RPN(BaseHead):
    """The region proposal network: scores and refines anchors, and proposes the best of them.

    In training it runs `sample`, then its `head`, then `losses`. `channels` are the pyramid's.
    """

    CONFIG_KEY = "model.rpn"

    def __init__(self, config: RpnConfig, channels: int, ops: Ops) -> None:
        super().__init__()
        self.config = config
        self.ops = ops
        self.box_loss = BoxLoss(config, delta_weights=(1, 1), giou_weight=2)
        self.anchors = Anchors(config.anchors)
        self.head = RpnHead(config, channels, self.anchors.per_cell)

    def forward(self, pyramid: Pyramid, batch: Batch) -> tuple[Proposals, dict[str, Tensor]]:
        """Return the proposals to train the RoI heads on, and the RPN's losses."""
        anchors = self.anchors(pyramid.levels)
        sampled = self.sample(anchors, batch)
        all_outputs, sampled_outputs = self._run_head(pyramid, sampled.samples.index)
        losses = self.checked(self.losses(sampled_outputs, sampled, batch))

        scored = ScoredAnchors(all_outputs, anchors, self._counts(pyramid), batch.sizes)
        return self.propose(scored, self.config.train_proposals), losses

    def score(self, pyramid: Pyramid, sizes: Tensor) -> ScoredAnchors:
        """Run the head on every anchor, in images of `sizes` [B, 2]."""
        return ScoredAnchors(self.head(pyramid.maps), self.anchors(pyramid.levels), self._counts(pyramid), sizes)

    def propose(self, anchors: ScoredAnchors, limits: ProposalConfig) -> Proposals:
        """Turn the best anchors into proposals."""
        return select_proposals(anchors, limits, self.config.nms_iou, self.ops)

    def sample(self, anchors: Tensor, batch: Batch) -> SampledBoxes:
        """Match the anchors [N, 4] to the ground truth, and draw `config.samples` for each image.

        The head's outputs are taken at the result's `samples.index`, which indexes `anchors`.
        """
        config = self.config
        targets = batch.targets
        matcher = Matcher(config.positive_iou, config.negative_iou, low_quality=True)
        objects, state = self.ops.match_boxes(anchors[None], targets.boxes, targets.valid, targets.crowd, matcher)

        samples = sample(state, config.samples, config.positive_fraction, batch.seed)
        return SampledBoxes(anchors[samples.index], objects.gather(1, samples.index), samples)

    def losses(self, outputs: RpnOutputs, anchors: SampledBoxes, batch: Batch) -> dict[str, Tensor]:
        """Compute the scalar losses `rpn_objectness` and `rpn_box` on the sampled anchors.

        An image with unlabelled classes keeps its negatives, without which everything would be an
        object. They do little harm: nearly all of an object's anchors are sampled where it has a
        label, and very few where it has none.
        """
        samples = anchors.samples
        errors = F.binary_cross_entropy_with_logits(outputs.logits, samples.positive.float(), reduction="none")
        target_boxes = take(batch.targets.boxes, anchors.objects)
        return {
            "rpn_objectness": masked_mean(errors, samples.valid),
            "rpn_box": self.box_loss(outputs.deltas, anchors.boxes, target_boxes, samples),
        }

    def _run_head(self, pyramid: Pyramid, index: Tensor) -> tuple[Tensor, RpnOutputs]:
        """All anchors' outputs [B, N, 5] without gradients, and those at `index` [B, S] with."""
        if self.config.sparse_backward and self.head.is_local:
            # In this order: autocast caches the weights' casts, and a cast made without gradients
            # keeps none.
            sampled = self.head.at(pyramid, index)
            with torch.no_grad():
                outputs = self.head(pyramid.maps)
        else:
            outputs = self.head(pyramid.maps)
            sampled = take(outputs, index)

        logits = sampled[..., 0].float()
        deltas = sampled[..., 1:].float()
        return outputs.detach(), RpnOutputs(logits, deltas)

    def _counts(self, pyramid: Pyramid) -> list[int]:
        return [level.height * level.width * self.anchors.per_cell for level in pyramid.levels]
