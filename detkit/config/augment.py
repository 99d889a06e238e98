"""The `augment` section: data augmentation. See docs/config.md."""

from typing import Annotated, Self

from pydantic import Field, PositiveFloat, model_validator

from detkit.config.section import Contradiction, Fraction, PartConfig, Section, Text, is_import_path

Side = Annotated[int, Field(ge=32)]


class RandomCropConfig(Section):
    """`augment.random_crop`: a random crop that is taken before the image is resized."""

    chance: Fraction = 0.5
    """The probability that an image is cropped."""
    min_side: Annotated[float, Field(ge=0.1, le=1)] = 0.6
    """The crop keeps at least this fraction of each side."""


class ColourConfig(Section):
    """`augment.colour`: colour jitter. A value of 0 turns that change off."""

    brightness: Fraction = 0
    """How far the brightness is jittered: 0.2 means a random factor from 0.8 to 1.2."""
    contrast: Fraction = 0
    """How far the contrast is jittered, on the same scale as `brightness`."""
    saturation: Fraction = 0
    """How far the saturation is jittered, on the same scale as `brightness`."""
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0
    """The largest shift of the hue, as a fraction of the colour wheel."""


class AugmentConfig(Section):
    """`augment`: the random changes to each training image."""

    flip: Fraction = 0.5
    """The probability of a horizontal flip."""
    vertical_flip: Fraction = 0
    """The probability of a vertical flip."""
    quarter_turn: Fraction = 0
    """The probability of a rotation by 90, 180 or 270 degrees."""
    rotation: Annotated[float, Field(ge=0, le=180)] = 0
    """The largest angle, in degrees, of a random rotation either way. 180 allows any angle."""
    mosaic: Fraction = 0
    """The probability that a sample is a mosaic of crops from four images."""
    copy_paste: Fraction = 0
    """The probability that objects of another image are pasted in. The data must have masks."""
    swap_classes: tuple[tuple[Text, Text], ...] = ()
    """Pairs of classes that a horizontal or vertical flip swaps, like `[[left_hand,
    right_hand]]`."""
    swap_keypoints: tuple[tuple[Text, Text], ...] = ()
    """Pairs of keypoints that a horizontal or vertical flip swaps. Keypoints whose names differ only
    by left and right are swapped without being listed."""
    random_crop: RandomCropConfig | None = None
    """Crops a random part of the image, which is then resized as a whole image would be."""
    scale_jitter: tuple[PositiveFloat, PositiveFloat] = (1, 1)
    """Scale jitter: the lowest and the highest random factor on the input size."""
    crop: tuple[Side, Side] | None = None
    """The `[height, width]` of a random crop that is taken after resizing."""
    min_visible: Fraction = 0.25
    """If a crop or a pasted object leaves less than this fraction of an object, the object is
    ignored: it is neither foreground nor background."""
    colour: ColourConfig = ColourConfig()
    albumentations: Text | None = None
    """The import path of [an Albumentations pipeline](training.md#albumentations), like
    `my_augs:pipeline`: an `A.Compose`, or a function that returns one."""
    transforms: tuple[PartConfig, ...] = ()
    """A list of [custom transforms](models.md#your-own-parts), which run after the built-in
    ones."""

    @property
    def mirrors(self) -> bool:
        """Whether images may be flipped, horizontally or vertically."""
        return self.flip > 0 or self.vertical_flip > 0

    @property
    def uses_masks(self) -> bool:
        """Whether the data's masks are of use even to a model without a mask head."""
        return self.copy_paste > 0 or self.rotation > 0 or self.albumentations is not None

    @model_validator(mode="after")
    def _albumentations_is_an_import_path(self) -> Self:
        given = self.albumentations
        if given is None:
            return self
        is_saved_file = given.endswith((".json", ".yaml", ".yml"))
        if is_saved_file or given.endswith(".py") or not is_import_path(given):
            data_format = "json" if given.endswith(".json") else "yaml"
            definition = f"A.load({given!r}, {data_format!r})" if is_saved_file else "A.Compose([...])"
            raise Contradiction(
                f"{given!r} is not the import path of a pipeline",
                ("albumentations",),
                f"give my_augs:pipeline, for `pipeline = {definition}` in my_augs.py",
            )
        return self

    @model_validator(mode="after")
    def _scale_jitter_is_a_range(self) -> Self:
        lowest, highest = self.scale_jitter
        if not lowest <= highest <= 8:
            raise Contradiction(
                "scale_jitter must be the lowest and then the highest factor on the input size, at most 8",
                ("scale_jitter",),
                "write it like [0.8, 1.0]",
            )
        return self

    @model_validator(mode="after")
    def _each_class_swaps_once(self) -> Self:
        names = [name for pair in self.swap_classes for name in pair]
        repeated = [name for name in names if names.count(name) > 1]
        if repeated:
            raise Contradiction(
                f"class {repeated[0]!r} has more than one mirror image",
                ("swap_classes",),
                "write pairs of different classes, like [[left_hand, right_hand], [left_foot, right_foot]]",
            )
        return self
