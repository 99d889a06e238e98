"""The settings of the RPN, of RoIAlign, and of the box, mask and keypoint heads."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from detkit.config.features import PYRAMID_STRIDES
from detkit.config.section import Contradiction, Fraction, Norm, PartConfig, Section, Text
from detkit.errors import suggest

Sizes = Annotated[tuple[PositiveFloat, ...], Field(min_length=1)]


def _require_positives(samples: int, fraction: float) -> None:
    """Refuse sampling settings that leave no slot for the foreground."""
    if int(samples * fraction) == 0:
        raise Contradiction(
            "no foreground would ever be sampled",
            ("samples", "positive_fraction"),
            "make samples x positive_fraction at least 1",
        )


class BoxLossConfig(Section):
    """The box regression loss of the RPN or of the box head."""

    box_loss: Literal["l1", "smooth_l1", "giou"] = "l1"
    """The box regression loss."""
    smooth_l1_beta: NonNegativeFloat = 0.0
    """For `smooth_l1`: the error at which the loss turns from square to linear. 0 means 1/9."""
    box_loss_weight: PositiveFloat | None = None
    """The weight of the box loss. Unset: 1; or for GIoU, 2 in the RPN and 10 in the box head."""

    @property
    def beta(self) -> float:
        """Smooth L1's beta with its default filled in. A beta of 0 makes it plain L1."""
        if self.box_loss == "smooth_l1" and self.smooth_l1_beta == 0:
            return 1 / 9
        return self.smooth_l1_beta

    @model_validator(mode="after")
    def _beta_has_a_use(self) -> Self:
        if self.smooth_l1_beta and self.box_loss != "smooth_l1":
            what = f"the {self.box_loss} loss has no beta"
            fix = "set box_loss to smooth_l1 beside it, or set smooth_l1_beta to 0"
            raise Contradiction(what, ("box_loss", "smooth_l1_beta"), fix)
        return self


class AnchorConfig(Section):
    """The anchors: every size with every aspect ratio, at each cell of a pyramid level."""

    sizes: tuple[Sizes, ...] = ((32,), (64,), (128,), (256,), (512,))
    """The anchor sizes of each pyramid level, in pixels of the resized image."""
    ratios: Sizes = (0.5, 1, 2)
    """The anchors' aspect ratios: height over width."""
    placement: Literal["exact", "torchvision"] = "exact"
    """How the anchors are laid out. `torchvision` copies that library: it rounds their corners,
    orders them by ratio, and computes the strides from the padded image's size."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        has_every_level = len(self.sizes) == len(PYRAMID_STRIDES)
        sizes_per_level = {len(level) for level in self.sizes}
        if not has_every_level or len(sizes_per_level) > 1:
            raise Contradiction(
                f"each of the {len(PYRAMID_STRIDES)} pyramid levels needs the same number of anchor sizes",
                ("sizes",),
                "write them like [[32], [64], [128], [256], [512]]",
            )
        return self


class ProposalConfig(Section):
    """How many proposals the RPN keeps."""

    per_level: PositiveInt = 1000
    """The number of proposals kept from each pyramid level, before NMS."""
    per_image: PositiveInt = 1000
    """The number of proposals kept for each image, after NMS."""


class TrainProposalConfig(ProposalConfig):
    """How many proposals the RPN keeps in training."""

    per_level: PositiveInt = 2000
    """The number of proposals kept from each pyramid level, before NMS."""


class RpnConfig(BoxLossConfig, PartConfig):
    """The region proposal network."""

    BUILT_IN = ("standard",)

    type: Text = "standard"
    """`standard`, or the import path of [your subclass](models.md#your-own-loss-or-sampling)."""
    convs: PositiveInt = 1
    """The number of 3x3 convolutions in the head."""
    norm: Norm = "none"
    """The normalisation layer after each convolution."""
    anchors: AnchorConfig = AnchorConfig()
    positive_iou: Annotated[float, Field(gt=0, le=1)] = 0.7
    """An anchor is foreground if its IoU with an object is at least this. Each object's best anchors
    are foreground too."""
    negative_iou: Annotated[float, Field(gt=0, le=1)] = 0.3
    """An anchor is background if its IoU with every object is below this."""
    samples: PositiveInt = 256
    """The number of anchors that are sampled from each image for the loss."""
    positive_fraction: Fraction = 0.5
    """The largest fraction of foreground among the sampled anchors."""
    sparse_backward: bool = True
    """Whether the backward pass visits only the sampled anchors. This is faster and gives the same
    gradient. It is not used with `bn` or `gn`."""
    nms_iou: Fraction = 0.7
    """The IoU threshold of NMS, among the proposals of one level."""
    train_proposals: TrainProposalConfig = TrainProposalConfig()
    test_proposals: ProposalConfig = ProposalConfig()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.negative_iou > self.positive_iou:
            raise Contradiction(
                "an anchor could be background and foreground at once",
                ("negative_iou", "positive_iou"),
                "keep negative_iou at or under positive_iou",
            )
        _require_positives(self.samples, self.positive_fraction)
        return self


class RoiAlignConfig(Section):
    """How every RoI head pools its features."""

    aligned: bool = True
    """Whether a pixel's centre is at +0.5, as in detectron2's ROIAlignV2."""
    sampling_ratio: Annotated[int, Field(ge=0, le=16)] = 2
    """The number of samples along each side of a bin. With 0, it grows with the RoI's size."""


class HeadConfig(PartConfig):
    """What the RoI heads share. Each sets its own defaults."""

    BUILT_IN = ("standard",)

    type: Text = "standard"
    """`standard`, or the import path of [your own subclass](models.md#your-own-loss-or-sampling)
    or of [your own layers](models.md#your-own-parts) between pooling and prediction."""
    pool_size: PositiveInt
    convs: NonNegativeInt
    norm: Norm


class BoxHeadConfig(BoxLossConfig, HeadConfig):
    """The box head: its layers, the RoIs that it trains on, and the detections that it keeps."""

    pool_size: PositiveInt = 7
    """The side of the grid that is pooled from an RoI."""
    convs: NonNegativeInt = 0
    """The number of 3x3 convolutions before the fully connected layers."""
    conv_channels: PositiveInt = 256
    """The number of channels of the convolutions."""
    norm: Norm = "none"
    """The normalisation layer after each convolution."""
    fcs: PositiveInt = 2
    """The number of fully connected layers."""
    fc_channels: PositiveInt = 1024
    """The width of the fully connected layers."""
    positive_iou: Annotated[float, Field(gt=0, le=1)] = 0.5
    """An RoI is foreground if its IoU with an object is at least this."""
    cascade_ious: tuple[Annotated[float, Field(gt=0, lt=1)], ...] = ()
    """Makes the head a [cascade](models.md#cascade), with one more stage for each of these IoUs,
    like `[0.6, 0.7]`."""
    shared_layers: bool = False
    """Whether a cascade's stages share all but their output layers."""
    refined_foreground: bool = False
    """Whether the mask and keypoint heads train on the RoIs of a cascade's last stage, not its first."""
    agnostic_boxes: bool = False
    """Whether box regression is class-agnostic: an RoI gets one box, not one for each class."""
    agnostic_nms: bool = False
    """Whether NMS is class-agnostic: an RoI gives only its best class, and NMS runs across classes."""
    samples: PositiveInt = 512
    """The number of RoIs that are sampled from each image for the loss."""
    positive_fraction: Fraction = 0.25
    """The largest fraction of foreground among the sampled RoIs."""
    score_threshold: Annotated[float, Field(ge=0, lt=1)] = 0.05
    """Only detections that score above this are kept. Keep it low to measure AP."""
    nms_iou: Fraction = 0.5
    """The IoU threshold of NMS, within each class unless `agnostic_nms` is set."""
    min_size: NonNegativeFloat = 0.01
    """Boxes whose width or height is less than this, in pixels, are dropped before NMS."""
    max_detections: PositiveInt = 100
    """The largest number of detections in an image. If it is above COCO's 100, AP is computed with
    that many too, and the results say so."""

    @property
    def most_positives(self) -> int:
        """The most foreground RoIs that are sampled from one image."""
        return int(self.samples * self.positive_fraction)

    @property
    def stage_ious(self) -> list[float]:
        """The foreground IoU of each stage. Without a cascade there is one."""
        return [self.positive_iou, *self.cascade_ious]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _require_positives(self.samples, self.positive_fraction)
        if self.stage_ious != sorted(self.stage_ious):
            raise Contradiction(
                "a stage of the cascade has a lower IoU than the one before it",
                ("positive_iou", "cascade_ious"),
                "list only the later stages, in rising order, like [0.6, 0.7]",
            )
        return self


class MaskHeadConfig(HeadConfig):
    """The mask head."""

    pool_size: PositiveInt = 14
    """The side of the grid that is pooled from an RoI. Masks are predicted at twice this size."""
    convs: NonNegativeInt = 4
    """The number of 3x3 convolutions."""
    channels: PositiveInt = 256
    """The number of channels of the convolutions."""
    upsample_channels: PositiveInt | None = None
    """The number of channels after upsampling. Unset: the same as `channels`."""
    norm: Norm = "none"
    """The normalisation layer after each convolution."""
    unet: bool = False
    """Whether the `convs` run at half the resolution, [inside a U-Net](models.md#masks)."""
    refine: bool = False
    """Whether the upsampled mask is [refined](models.md#masks) with features of the image at stride 2."""
    dice_weight: NonNegativeFloat = 0
    """The weight of the Dice loss, which is added to the cross entropy."""
    predictor_init: Literal["near_zero", "shared"] = "near_zero"
    """How the last layer is initialised. `near_zero` follows the paper. `shared` starts every class's
    output weights from the same vector of norm 1, so a short run learns masks much sooner."""
    targets: Literal["exact", "torchvision"] = "exact"
    """How mask targets are made. `torchvision` copies that library, whose targets are not aligned and
    are sampled adaptively."""
    paste: Literal["exact", "torchvision"] = "exact"
    """How a mask is pasted into the image. `torchvision` copies that library, which enlarges the box
    and cuts it to whole pixels."""
    rotated_boxes: bool = False
    """Whether the masks stand for [rotated boxes](measuring.md#rotated-boxes), so that those are drawn and
    written. Training sets it if the labels are rotated boxes."""
    rescore: bool = False
    """Multiplies each score by [its mask's quality](prediction.md#scores-that-reflect-the-mask). It
    needs no training, so it can be set for any weights."""


class KeypointHeadConfig(HeadConfig):
    """The keypoint head, and the keypoints that it learns."""

    pool_size: PositiveInt = 14
    """The side of the grid that is pooled from an RoI. Heatmaps have four times this size."""
    convs: NonNegativeInt = 8
    """The number of 3x3 convolutions."""
    channels: PositiveInt = 512
    """The number of channels of the convolutions."""
    norm: Norm = "none"
    """The normalisation layer after each convolution."""
    decode: Literal["exact", "torchvision"] = "exact"
    """How a heatmap's peak is found. `exact` interpolates between its cells. `torchvision` takes the
    highest pixel of a bicubic enlargement."""
    names: tuple[Text, ...] = ()
    """The keypoints to learn. Unset: all that the data has."""
    skeleton: tuple[tuple[Text, Text], ...] = ()
    """The pairs of keypoints that pictures join with a line. Unset: those of the data."""
    sigmas: dict[Text, PositiveFloat] = Field(default_factory=dict)
    """Each keypoint's tolerance in OKS, by name. Unset: COCO's values for COCO's keypoints, and
    0.05 for any other."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if len(set(self.names)) < len(self.names):
            raise Contradiction("a keypoint is listed twice", ("names",), "list each once")

        in_skeleton = [name for pair in self.skeleton for name in pair]
        unknown = [name for name in [*self.sigmas, *in_skeleton] if name not in self.names]
        if self.names and unknown:
            fix = suggest(unknown[0], self.names)
            raise Contradiction(f"there is no keypoint {unknown[0]!r}", ("names", "skeleton", "sigmas"), fix)
        return self
