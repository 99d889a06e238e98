"""The region proposal network."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from detkit.config.features import PYRAMID_STRIDES
from detkit.config.section import Contradiction, Fraction, Norm, Section

Sizes = Annotated[tuple[PositiveFloat, ...], Field(min_length=1)]


def require_positives(samples: int, fraction: float) -> None:
    if int(samples * fraction) == 0:
        raise Contradiction(
            "no positive example would ever be sampled",
            ("samples", "positive_fraction"),
            "make samples x positive_fraction at least 1",
        )


class BoxLossConfig(Section):
    box_loss: Literal["l1", "smooth_l1", "giou"] | None = None
    """Unset: L1, or smooth L1 if it has a beta."""
    smooth_l1_beta: NonNegativeFloat = 0.0
    """Where smooth L1 turns from square to linear. Under `smooth_l1`, 0 means 1/9."""
    box_loss_weight: PositiveFloat | None = None
    """Unset: 1; or for GIoU, 2 in the RPN and 10 in the box head."""

    @property
    def beta(self) -> float:
        return self.smooth_l1_beta or (1 / 9 if self.box_loss == "smooth_l1" else 0.0)

    @model_validator(mode="after")
    def _beta_has_a_use(self) -> Self:
        if self.smooth_l1_beta and self.box_loss in ("l1", "giou"):
            raise Contradiction(f"the {self.box_loss} loss has no beta", ("box_loss", "smooth_l1_beta"), "set it to 0")
        return self


class AnchorConfig(Section):
    sizes: tuple[Sizes, ...] = ((32,), (64,), (128,), (256,), (512,))
    """For each level, in pixels of the resized image."""
    ratios: Sizes = (0.5, 1, 2)
    """Height over width."""
    placement: Literal["exact", "torchvision"] = "exact"
    """torchvision's have rounded corners, are ordered by ratio, and have strides that depend on the padded size."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(self.sizes) != len(PYRAMID_STRIDES) or len({len(level) for level in self.sizes}) > 1:
            raise Contradiction(
                f"each of the {len(PYRAMID_STRIDES)} pyramid levels needs the same number of anchor sizes",
                ("sizes",),
                "write them like [[32], [64], [128], [256], [512]]",
            )
        return self


class ProposalConfig(Section):
    per_level: PositiveInt = 1000
    """Before NMS."""
    per_image: PositiveInt = 1000
    """After NMS."""


class TrainProposalConfig(ProposalConfig):
    per_level: PositiveInt = 2000
    """Before NMS."""


class RpnConfig(BoxLossConfig):
    type: Literal["standard"] = "standard"
    """The kind of RPN."""
    convs: PositiveInt = 1
    """3x3 convolutions in the head."""
    norm: Norm = "none"
    """After each convolution."""
    anchors: AnchorConfig = AnchorConfig()
    positive_iou: Annotated[float, Field(gt=0, le=1)] = 0.7
    """An anchor is positive from here, and so are each object's best anchors."""
    negative_iou: Annotated[float, Field(gt=0, le=1)] = 0.3
    """An anchor is background under this."""
    samples: PositiveInt = 256
    """Anchors in the loss, for each image."""
    positive_fraction: Fraction = 0.5
    """The largest share of positives among them."""
    sparse_backward: bool = True
    """The same gradient, from the sampled anchors alone. Heads with `bn` or `gn` cannot use it."""
    nms_iou: Fraction = 0.7
    """Between the proposals of one level."""
    train_proposals: TrainProposalConfig = TrainProposalConfig()
    test_proposals: ProposalConfig = ProposalConfig()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.negative_iou > self.positive_iou:
            raise Contradiction(
                "an anchor could be negative and positive at once",
                ("negative_iou", "positive_iou"),
                "keep negative_iou at or under positive_iou",
            )
        require_positives(self.samples, self.positive_fraction)
        return self
