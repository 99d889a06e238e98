"""The `model` section of the config: the detector, and how images become its input."""

from typing import Annotated, Literal, Self, get_args

from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from detkit.config.features import AnyBackboneConfig, NeckConfig, ResNetConfig
from detkit.config.heads import BoxHeadConfig, HeadConfig, KeypointHeadConfig, MaskHeadConfig, RoiAlignConfig, RpnConfig
from detkit.config.section import Contradiction, PathText, Section, Text
from detkit.structures.keypoints import Skeleton

ModelSize = Literal["nano", "small", "medium", "large"]
SIZES: tuple[str, ...] = get_args(ModelSize)


def _name_usual_counts(channels: object) -> object:
    """1 channel means `gray`, and 3 mean `rgb`."""
    return {"1": "gray", "3": "rgb"}.get(str(channels), channels)


BandCount = Annotated[int, Field(ge=1, le=256)]
Channels = Annotated[Literal["rgb", "bgr", "gray"] | BandCount, BeforeValidator(_name_usual_counts)]


class TilesConfig(Section):
    """`model.input.tiles`: how a large image is cut into overlapping tiles."""

    size: Annotated[int, Field(ge=64, multiple_of=32)] = 1024
    """The side of a tile, and of a training crop, in pixels."""
    overlap: Annotated[float, Field(ge=0.05, le=0.5)] = 0.2
    """The least overlap of neighbouring tiles, as a fraction of their side."""
    scale: Annotated[float, Field(ge=0.01, le=8)] = 1
    """The factor by which the image is resized before it is cut. 1 is full resolution."""


class InputConfig(Section):
    """`model.input`: how an image is decoded, resized and normalised."""

    short_side: Annotated[int, Field(ge=32)] = 800
    """Images are resized so that their short side has this length, in pixels."""
    max_side: Annotated[int, Field(ge=32)] = 1333
    """The limit on the long side. If an image would exceed it, the image is resized so that its long
    side has this length."""
    tiles: TilesConfig | None = None
    """For [large images](prediction.md#large-images): train on crops and detect in tiles, instead
    of resizing to `short_side`."""
    resize: Literal["pillow", "torchvision"] = "pillow"
    """How images are resized. `pillow` antialiases and rounds the size; `torchvision` does not
    antialias, and rounds the size down."""
    channels: Channels = "rgb"
    """The channels that the network takes. For `rgb`, `bgr` and `gray` you always give RGB images;
    a number means that many [bands](models.md#channels), as they are stored."""
    use_bands: Annotated[tuple[BandCount, ...], Field(min_length=1)] | None = None
    """Which of an image's [bands](models.md#channels) the model gets, counted from 1: `[3,2,1]` reads blue, green,
    red and near-infrared as RGB. A single band is read as gray."""
    extra_bands: Literal["auto", "transparency", "ignore"] = "auto"
    """What becomes of the bands after an image's colours. `auto` reads alpha as transparency unless it looks like
    data, and `transparency` always does. `ignore` reads only the colours of the first page."""
    mean: tuple[float, ...] = (123.675, 116.28, 103.53)
    """The mean that is subtracted from each channel, for pixels from 0 to 255. The default is
    ImageNet's. Three values are accepted for any number of channels."""
    std: tuple[PositiveFloat, ...] = (58.395, 57.12, 57.375)
    """The standard deviation that each channel is divided by, in the same form as `mean`."""
    exif: Literal["apply", "ignore"] = "apply"
    """Whether images are rotated as their EXIF orientation tag says."""
    white_level: float | Literal["per_image"] | None = None
    """The pixel value of a 16-bit or float image that becomes 255. Training takes it from the data. `per_image`
    measures both levels in each image. In weights without one, it is 65535 for integers, and 1.0 for floats."""
    black_level: float = 0
    """The pixel value of a 16-bit or float image that becomes 0. It goes with a number as `white_level`."""

    @property
    def bands(self) -> int:
        """The number of channels of an image as it is loaded. Gray is made later, from RGB."""
        return self.channels if isinstance(self.channels, int) else 3

    @property
    def network_channels(self) -> int:
        """The number of channels that the backbone takes."""
        return 1 if self.channels == "gray" else self.bands

    def for_each_channel(self, values: tuple[float, ...]) -> tuple[float, ...]:
        """`mean` or `std`, with one value for each of the network's channels."""
        if len(values) == self.network_channels:
            return values
        # The statistics of red, green and blue say little about other bands, which get their mean.
        average = sum(values) / len(values)
        return (average,) * self.network_channels

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        valid_counts = (3, self.network_channels)
        if len(self.mean) not in valid_counts or len(self.std) not in valid_counts:
            raise Contradiction(
                f"there are {len(self.mean)} means and {len(self.std)} stds for {self.network_channels} channels",
                ("channels", "mean", "std"),
                "give one of each for every channel",
            )
        if self.use_bands and len(self.use_bands) not in (self.bands, 1 if self.bands == 3 else None):
            raise Contradiction(
                f"use_bands names {len(self.use_bands)} bands, and the model takes {self.bands}",
                ("use_bands", "channels"),
                f"name {self.bands}, or train a model with model.input.channels={len(self.use_bands)}",
            )
        if isinstance(self.white_level, float) and self.white_level <= self.black_level:
            raise Contradiction(
                f"white_level ({self.white_level:g}) is not above black_level ({self.black_level:g})",
                ("white_level", "black_level"),
                "set both",
            )
        if self.short_side > self.max_side:
            raise Contradiction(
                f"short_side ({self.short_side}) is larger than max_side ({self.max_side})",
                ("short_side", "max_side"),
                "raise max_side too",
            )
        if 0 < max(self.mean) < 1 and max(self.std) < 1:
            raise Contradiction(
                "the mean and std are for pixels from 0 to 1, but detkit's pixels go from 0 to 255",
                ("mean", "std"),
                "multiply both by 255",
            )
        return self


class ModelConfig(Section):
    """All that is needed to rebuild a detector and to prepare its images."""

    size: ModelSize | None = None
    """A [size](training.md#sizes), which trades speed for AP; the same as naming it as `base`. detkit
    chooses the keys that neither you nor the size set from the data and the device."""
    weights: PathText | None = None
    """A [trained detector](weights.md) to start from."""
    weights_classes: tuple[Text, ...] | PathText | None = None
    """The [class names](migrating.md#class-names) of those weights, if their file has none."""
    keep_weights_classes: bool = False
    """Whether the model [keeps the classes](weights.md#adding-classes) of those weights that the
    data has no objects of. They are not trained as background."""
    bf16_on_cpu: bool = False
    """Whether the [precision](fast-paths.md#precision) `auto` is bf16 on a CPU that has instructions for it."""
    input: InputConfig = InputConfig()
    backbone: AnyBackboneConfig = ResNetConfig()
    neck: NeckConfig = NeckConfig()
    rpn: RpnConfig = RpnConfig()
    roi_align: RoiAlignConfig = RoiAlignConfig()
    box_head: BoxHeadConfig = BoxHeadConfig()
    mask_head: MaskHeadConfig | None = None
    """With a mask head, the model is a Mask R-CNN."""
    keypoint_head: KeypointHeadConfig | None = None
    """With a keypoint head, the model is a Keypoint R-CNN."""

    @model_validator(mode="after")
    def _has_classes_to_keep(self) -> Self:
        if self.keep_weights_classes and not self.weights:
            raise Contradiction(
                "there are no weights whose classes could be kept",
                ("keep_weights_classes", "weights"),
                "give a trained detector as model.weights",
            )
        return self

    @property
    def roi_heads(self) -> list[HeadConfig]:
        """The box head, and the mask and keypoint heads if the model has them."""
        heads = (self.box_head, self.mask_head, self.keypoint_head)
        return [head for head in heads if head is not None]

    @property
    def has_own_features(self) -> bool:
        """Whether the backbone or the neck is a custom class."""
        return self.backbone.is_own or self.neck.is_own

    @property
    def has_own_heads(self) -> bool:
        """Whether the RPN, an RoI head or the layers of one are a custom class."""
        return self.rpn.is_own or any(head.is_own for head in self.roi_heads)

    @property
    def rescores(self) -> bool:
        """Whether the scores reflect the masks' quality."""
        return self.mask_head is not None and self.mask_head.rescore

    @property
    def keypoint_names(self) -> tuple[str, ...]:
        """The keypoints that the model predicts, which are none without a keypoint head."""
        return self.keypoint_head.names if self.keypoint_head else ()

    @property
    def skeleton(self) -> Skeleton:
        """The keypoints' names, and the pairs that are joined in pictures."""
        pairs = self.keypoint_head.skeleton if self.keypoint_head else ()
        return Skeleton(self.keypoint_names, pairs)
