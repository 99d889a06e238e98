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


class InputConfig(Section):
    short_side: Annotated[int, Field(ge=32)] = 800
    max_side: Annotated[int, Field(ge=32)] = 1333
    resize: Literal["pillow", "torchvision"] = "pillow"
    channels: Literal["rgb", "bgr"] = "rgb"
    mean: tuple[float, float, float] = (123.675, 116.28, 103.53)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (58.395, 57.12, 57.375)
    exif: Literal["apply", "ignore"] = "apply"
    white_level: PositiveFloat | None = None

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
    depth: int = 50
    width: PositiveInt = 64
    weights: Text | None = None
    norm: Literal["frozen_bn", "bn", "gn"] = "frozen_bn"
    norm_eps: NonNegativeFloat = 1e-5
    frozen_stages: Annotated[int, Field(ge=0, le=5)] = 2
    stride_in_1x1: bool = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.depth not in RESNET_BLOCKS:
            raise Contradiction(
                f"there is no ResNet of depth {self.depth}", ("depth",), f"choose from {list(RESNET_BLOCKS)}"
            )
        return self


class NeckConfig(Section):
    type: Literal["fpn"] = "fpn"
    channels: PositiveInt = 256
    norm: Norm = "none"


class AnchorConfig(Section):
    sizes: tuple[Sizes, ...] = ((32,), (64,), (128,), (256,), (512,))
    ratios: Sizes = (0.5, 1, 2)
    placement: Literal["exact", "torchvision"] = "exact"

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
    per_image: PositiveInt = 1000


class TrainProposalConfig(ProposalConfig):
    per_level: PositiveInt = 2000


class RpnConfig(Section):
    type: Literal["standard"] = "standard"
    convs: PositiveInt = 1
    norm: Norm = "none"
    anchors: AnchorConfig = AnchorConfig()
    positive_iou: Annotated[float, Field(gt=0, le=1)] = 0.7
    negative_iou: Annotated[float, Field(gt=0, le=1)] = 0.3
    samples: PositiveInt = 256
    positive_fraction: Fraction = 0.5
    smooth_l1_beta: NonNegativeFloat = 0.0
    sparse_backward: bool = True
    nms_iou: Fraction = 0.7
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
    sampling_ratio: Samples = 2


class BoxHeadConfig(Section):
    type: Literal["standard"] = "standard"
    pool_size: PositiveInt = 7
    convs: NonNegativeInt = 0
    conv_channels: PositiveInt = 256
    norm: Norm = "none"
    fcs: PositiveInt = 2
    fc_channels: PositiveInt = 1024
    positive_iou: Annotated[float, Field(gt=0, le=1)] = 0.5
    samples: PositiveInt = 512
    positive_fraction: Fraction = 0.25
    smooth_l1_beta: NonNegativeFloat = 0.0
    score_threshold: Annotated[float, Field(ge=0, lt=1)] = 0.05
    nms_iou: Fraction = 0.5
    min_size: NonNegativeFloat = 0.01
    max_detections: PositiveInt = 100

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _require_positives(self.samples, self.positive_fraction)
        return self


class MaskHeadConfig(Section):
    type: Literal["standard"] = "standard"
    pool_size: PositiveInt = 14
    convs: NonNegativeInt = 4
    channels: PositiveInt = 256
    upsample_channels: PositiveInt | None = None
    norm: Norm = "none"
    targets: Literal["exact", "torchvision"] = "exact"
    paste: Literal["exact", "torchvision"] = "exact"


class ModelConfig(Section):
    weights: Text | None = None
    weights_classes: tuple[Text, ...] | Text | None = None
    input: InputConfig = InputConfig()
    backbone: BackboneConfig = BackboneConfig()
    neck: NeckConfig = NeckConfig()
    rpn: RpnConfig = RpnConfig()
    roi_align: RoiAlignConfig = RoiAlignConfig()
    box_head: BoxHeadConfig = BoxHeadConfig()
    mask_head: MaskHeadConfig | None = None
