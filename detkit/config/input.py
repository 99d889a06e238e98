"""How an image becomes the network's input."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, model_validator

from detkit.config.section import Contradiction, Section


def _named(channels: object) -> object:
    return {"1": "gray", "3": "rgb"}.get(str(channels), channels)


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
    channels: Annotated[
        Literal["rgb", "bgr", "gray"] | Annotated[int, Field(ge=1, le=256)], BeforeValidator(_named)
    ] = "rgb"
    """What the network takes. For these three you always give RGB; a number means that many
    [bands](models.md#channels), as they are stored."""
    mean: tuple[float, ...] = (123.675, 116.28, 103.53)
    """For each channel, for pixels from 0 to 255. The default is ImageNet's. Three values serve for any channels."""
    std: tuple[PositiveFloat, ...] = (58.395, 57.12, 57.375)
    """As for the mean."""
    exif: Literal["apply", "ignore"] = "apply"
    """Whether images are turned as their orientation tag says."""
    white_level: PositiveFloat | None = None
    """The 16-bit or float pixel value that becomes 255. Unset: 65535, or 1.0."""

    @property
    def bands(self) -> int:
        """The channels of an image as it is loaded. Gray is made on the device, from RGB."""
        return self.channels if isinstance(self.channels, int) else 3

    @property
    def network_channels(self) -> int:
        return 1 if self.channels == "gray" else self.bands

    def for_each_channel(self, values: tuple[float, ...]) -> tuple[float, ...]:
        """Colours' statistics say little about other bands, which get their average."""
        return values if len(values) == self.network_channels else (sum(values) / len(values),) * self.network_channels

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if {len(self.mean), len(self.std)} - {3, self.network_channels}:
            raise Contradiction(
                f"there are {len(self.mean)} means and {len(self.std)} stds for {self.network_channels} channels",
                ("channels", "mean", "std"),
                "give one of each for every channel",
            )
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
