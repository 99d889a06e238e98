"""The `model` section: all that is needed to rebuild a detector and feed it. See docs/config.md."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from detkit.config.section import Contradiction, Fraction, Section, Text

Norm = Literal["none", "frozen_bn", "bn", "gn"]
Sizes = Annotated[tuple[PositiveFloat, ...], Field(min_length=1)]
Samples = Annotated[int, Field(ge=0, le=16)]
PYRAMID_STRIDES = (4, 8, 16, 32, 64)
RESNET_BLOCKS = {
    10: (1, 1, 1, 1),
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}


def _require_positives(samples: int, fraction: float) -> None:
    if int(samples * fraction) == 0:
        raise Contradiction(
            "no positive example would ever be sampled",
            ("samples", "positive_fraction"),
            "make samples x positive_fraction at least 1",
        )


class TilesConfig(Section):
    size: Annotated[int, Field(ge=64, multiple_of=32)] = 1024
    """The side of a tile, and of a training crop."""
    overlap: Annotated[float, Field(ge=0.05, le=0.5)] = 0.2
    """The least share of a side that neighbours have in common."""
    scale: Annotated[float, Field(ge=0.01, le=8)] = 1
    """The factor on the image. 1 is full resolution."""


class InputConfig(Section):
    short_side: Annotated[int, Field(ge=32)] = 800
    """Images are scaled to this short side."""
    max_side: Annotated[int, Field(ge=32)] = 1333
    """But never so that their long side passes this."""
    tiles: TilesConfig | None = None
    """For [large images](prediction.md#large-images): train on crops and detect in tiles, instead of scaling to
    `short_side`."""
    resize: Literal["pillow", "torchvision"] = "pillow"
    """Antialiased with the size rounded, or not antialiased and rounded down."""
    channels: Literal["rgb", "bgr"] = "rgb"
    """The order in which the network takes them. You always give RGB."""
    mean: tuple[float, float, float] = (123.675, 116.28, 103.53)
    """In that order, for pixels from 0 to 255. The default is ImageNet's."""
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (58.395, 57.12, 57.375)
    """As for the mean."""
    exif: Literal["apply", "ignore"] = "apply"
    """Whether images are turned as their orientation tag says."""
    white_level: PositiveFloat | None = None
    """The 16-bit or float pixel value that becomes 255. Unset: 65535, or 1.0."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.short_side > self.max_side:
            raise Contradiction(
                f"the short side ({self.short_side}) is longer than the longest ({self.max_side})",
                ("short_side", "max_side"),
                "raise max_side too",
            )
        if 0 < max(self.mean) < 1 and max(self.std) < 1:
            raise Contradiction(
                "the mean and std are for pixels from 0 to 1, but detkit's run from 0 to 255",
                ("mean", "std"),
                "multiply both by 255",
            )
        return self


class BackboneConfig(Section):
    type: Literal["resnet"] = "resnet"
    """The kind of backbone."""
    depth: int = 50
    """10, 18, 34, 50, 101 or 152."""
    width: PositiveInt = 64
    """The stem's channels."""
    weights: Text | None = None
    """ImageNet weights, used when `model.weights` is not set."""
    norm: Literal["frozen_bn", "bn", "gn"] = "frozen_bn"
    """Frozen layers need pretrained weights, and `bn` a batch above 1."""
    norm_eps: NonNegativeFloat = 1e-5
    """Added to the variance."""
    frozen_stages: Annotated[int, Field(ge=0, le=5)] = 2
    """Stages that do not train, counting the stem as the first."""
    stride_in_1x1: bool = False
    """A bottleneck strides in its first convolution, as in detectron2's zoo."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.depth not in RESNET_BLOCKS:
            raise Contradiction(
                f"there is no ResNet of depth {self.depth}", ("depth",), f"choose from {list(RESNET_BLOCKS)}"
            )
        return self


class NeckConfig(Section):
    type: Literal["fpn"] = "fpn"
    """Five levels, at strides 4 to 64."""
    channels: PositiveInt = 256
    """Of each level."""
    norm: Norm = "none"
    """After each convolution."""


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


class RpnConfig(Section):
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
    smooth_l1_beta: NonNegativeFloat = 0.0
    """0 is the L1 loss."""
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
        _require_positives(self.samples, self.positive_fraction)
        return self


class RoiAlignConfig(Section):
    aligned: bool = True
    """A pixel's centre is at +0.5."""
    sampling_ratio: Samples = 2
    """Samples along each side of a bin; 0 adapts to the RoI."""


class BoxHeadConfig(Section):
    type: Literal["standard"] = "standard"
    """The kind of head."""
    pool_size: PositiveInt = 7
    """The side of the grid that is pooled from an RoI."""
    convs: NonNegativeInt = 0
    """3x3 convolutions before the linear layers."""
    conv_channels: PositiveInt = 256
    """Of the convolutions."""
    norm: Norm = "none"
    """Of the convolutions."""
    fcs: PositiveInt = 2
    """Linear layers."""
    fc_channels: PositiveInt = 1024
    """Of the linear layers."""
    positive_iou: Annotated[float, Field(gt=0, le=1)] = 0.5
    """An RoI is positive from here."""
    samples: PositiveInt = 512
    """RoIs in the loss, for each image."""
    positive_fraction: Fraction = 0.25
    """The largest share of positives among them."""
    smooth_l1_beta: NonNegativeFloat = 0.0
    """0 is the L1 loss."""
    score_threshold: Annotated[float, Field(ge=0, lt=1)] = 0.05
    """Detections score above this. Keep it low for AP."""
    nms_iou: Fraction = 0.5
    """Within each class."""
    min_size: NonNegativeFloat = 0.01
    """Boxes with a shorter side are dropped before NMS."""
    max_detections: PositiveInt = 100
    """For each image. Above COCO's 100, AP counts that many too, and says so."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _require_positives(self.samples, self.positive_fraction)
        return self


class MaskHeadConfig(Section):
    type: Literal["standard"] = "standard"
    """The kind of head."""
    pool_size: PositiveInt = 14
    """Masks are predicted at twice this size."""
    convs: NonNegativeInt = 4
    """3x3 convolutions."""
    channels: PositiveInt = 256
    """Of the convolutions."""
    upsample_channels: PositiveInt | None = None
    """Unset: as `channels`."""
    norm: Norm = "none"
    """Of the convolutions."""
    targets: Literal["exact", "torchvision"] = "exact"
    """torchvision's are not aligned, and are sampled adaptively."""
    paste: Literal["exact", "torchvision"] = "exact"
    """torchvision pastes onto a box that is grown and cut to whole pixels."""


class ModelConfig(Section):
    weights: Text | None = None
    """A [trained detector](weights.md) to start from."""
    weights_classes: tuple[Text, ...] | Text | None = None
    """Its [class names](migrating.md#class-names), if its file has none."""
    input: InputConfig = InputConfig()
    backbone: BackboneConfig = BackboneConfig()
    neck: NeckConfig = NeckConfig()
    rpn: RpnConfig = RpnConfig()
    roi_align: RoiAlignConfig = RoiAlignConfig()
    box_head: BoxHeadConfig = BoxHeadConfig()
    mask_head: MaskHeadConfig | None = None
    """With a mask head, the model is a Mask R-CNN."""
