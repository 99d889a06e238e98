"""The settings of the backbone and the neck, which turn an image into a feature pyramid.

Each kind of backbone has a section class with only the keys that it uses.
"""

import re
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
    model_validator,
)
from pydantic.fields import FieldInfo

from detkit.config.section import Contradiction, Norm, PartConfig, PathText, Text

PYRAMID_STRIDES = (4, 8, 16, 32, 64)  # of the levels P2 to P6

# For each depth, the number of blocks in each of the four stages.
RESNET_BLOCKS = {
    10: (1, 1, 1, 1),
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
}

# The names of timm's plain ViTs, less their relatives that are built differently. Asking timm
# would import torch, which reading a config must not do.
VIT_NAME = re.compile(
    r"(?!\w*(relpos|rope|dinov3|_pe_|sapiens2|lingbot|distilled|resnet|_r\d*_s\d|mci))"
    r"(vit_|flexivit_|deit3?_|beit3_|eva_large_|test_vit)"
)


class BaseBackboneConfig(PartConfig):
    """The keys that every kind of backbone has."""

    BUILT_IN = ("resnet", "vit", "timm")

    type: Text = "resnet"
    """The kind of backbone: `resnet`, `vit`, `timm`, or the import path of [a custom
    class](models.md#your-own-parts). If you give only a `name`, it is `vit` for a plain ViT and
    `timm` for any other model. When you change the kind, the inherited keys that the new kind does
    not have are dropped."""
    weights: PathText | None = None
    """The backbone's pretrained weights. They are not used if `model.weights` is set."""
    frozen_stages: Annotated[int, Field(ge=0, le=5)] = 2
    """The number of stages that are frozen, counting the stem as the first. A ViT's four stages
    are the quarters of its blocks. It has no effect on a custom class."""


class _NormKeys(BaseBackboneConfig):
    norm: Literal["frozen_bn", "bn", "gn"] = "frozen_bn"
    """The normalisation layers of any backbone but a ViT. `frozen_bn` needs pretrained weights, `bn`
    needs a batch size above 1, and a timm model cannot use `gn`."""


class _TimmKeys(BaseBackboneConfig):
    name: Annotated[str, Field(pattern=r"^[\w.-]+$")]
    """For `vit` and `timm`: the name of a [timm model](models.md#backbones). The model's pretrained
    weights and its preprocessing come with it."""
    drop_path: Annotated[float, Field(ge=0, lt=1)] = 0
    """For `vit` and `timm`: the stochastic depth rate."""


class ResNetConfig(_NormKeys):
    """detkit's ResNet."""

    depth: int = 50
    """For `resnet`: the number of layers, which is 10, 18, 34, 50, 101 or 152."""
    width: PositiveInt = 64
    """For `resnet`: the number of channels of the stem."""
    norm_eps: NonNegativeFloat = 1e-5
    """For `resnet`: the epsilon that the normalisation layers add to the variance."""
    stride_in_1x1: bool = False
    """For `resnet`: whether a bottleneck block has its stride in the first 1x1 convolution, as in
    detectron2's model zoo."""

    @model_validator(mode="after")
    def _depth_exists(self) -> Self:
        if self.depth not in RESNET_BLOCKS:
            what = f"there is no ResNet of depth {self.depth}"
            raise Contradiction(what, ("depth",), f"choose from {list(RESNET_BLOCKS)}")
        return self


class TimmConfig(_NormKeys, _TimmKeys):
    """Any timm model that has feature maps."""

    type: Text = "timm"

    @model_validator(mode="after")
    def _has_no_group_norm(self) -> Self:
        if self.norm == "gn":
            what = "a timm model keeps its own kind of normalisation layer, so it cannot use gn"
            raise Contradiction(what, ("type", "norm"), "use frozen_bn or bn")
        return self


class ViTConfig(_TimmKeys):
    """A plain vision transformer from timm, with a learnt feature pyramid."""

    type: Text = "vit"
    token_stride: Annotated[int, Field(ge=8, le=32)] = 16
    """For `vit`: how many pixels a patch covers along each side. 24 takes under half the time of 16."""
    cnn_weights: PathText | None = None
    """For `vit`: a pretrained ResNet-18, whose first three stages run [beside the
    ViT](models.md#vision-transformers). Unset: a thin branch without pretrained weights."""
    linear_probe: bool = False
    """For `vit`: whether the box head's class scores also [read the tokens](models.md#vision-transformers) directly."""

    @property
    def norm(self) -> str:
        """Always LayerNorm. This lets code ask any kind of backbone whether it has BatchNorm."""
        return "ln"


class CustomBackboneConfig(_NormKeys):
    """A class of the user's. Its `norm` only tells detkit whether it has BatchNorm."""


BackboneConfig = ResNetConfig | TimmConfig | ViTConfig | CustomBackboneConfig
BUILT_IN_BACKBONES: dict[str, type[BackboneConfig]] = {"resnet": ResNetConfig, "timm": TimmConfig, "vit": ViTConfig}


def backbone_type(section: object) -> str:
    """The `type` of a `model.backbone` section that is not validated yet, or the one that its `name` implies."""
    keys = section if isinstance(section, dict) else {}
    if keys.get("type"):
        return str(keys["type"])
    if keys.get("name"):
        return "vit" if VIT_NAME.match(str(keys["name"])) else "timm"
    return "resnet"


def resnet_depth(weights: object) -> int | None:
    """The depth that the name of a ResNet's weights shows, as in `timm/resnet50.a1_in1k`."""
    found = re.search(r"resnet(\d+)[^/]*(/(pytorch_)?model\.\w+)?$", str(weights))
    return int(found[1]) if found else None


def keys_of_other_backbones(kind: str) -> dict[str, FieldInfo]:
    """The keys that some backbone has, but not one whose `type` is `kind`."""
    used = BUILT_IN_BACKBONES.get(kind, CustomBackboneConfig).model_fields
    fields = (item for other in BUILT_IN_BACKBONES.values() for item in other.model_fields.items())
    return {key: field for key, field in fields if key not in used}


def _as_its_kind(section: Any) -> Any:
    """Validate a `model.backbone` section with the class that its `type` chooses."""
    if isinstance(section, BaseBackboneConfig):
        return section
    if not isinstance(section, dict):
        return ResNetConfig.model_validate(section)  # which says that it must be a section

    kind = backbone_type(section)
    if kind in ("timm", "vit") and not section.get("name"):
        fix = "write it like {type: timm, name: convnext_tiny} or {type: vit, name: vit_small_patch14_dinov2}"
        raise Contradiction(f"a {kind} backbone needs a name", ("type", "name"), fix)

    unused = keys_of_other_backbones(kind)
    used = {key: value for key, value in section.items() if key not in unused}
    config = BUILT_IN_BACKBONES.get(kind, CustomBackboneConfig).model_validate(used | {"type": kind})
    for key, value in section.items():
        if key in unused and not _is_null_or_default(value, unused[key]):
            owners = " or ".join(name for name, other in BUILT_IN_BACKBONES.items() if key in other.model_fields)
            fix = f"leave it out; it is for the type {owners}"
            raise Contradiction(f"{key} has no effect on a {kind} backbone", (key,), fix)
    return config


def _is_null_or_default(value: object, field: FieldInfo) -> bool:
    """Such a value, like `name: null` for a ResNet, asks for nothing, so any kind may ignore it."""
    annotation: Any = field.annotation
    with suppress(ValidationError):
        return value is None or TypeAdapter(annotation).validate_python(value) == field.default
    return False


AnyBackboneConfig = Annotated[BackboneConfig, BeforeValidator(_as_its_kind)]


class NeckConfig(PartConfig):
    """`model.neck`: the FPN, or a custom class."""

    BUILT_IN = ("fpn",)

    type: Text = "fpn"
    """The kind of neck: `fpn`, or the import path of [a custom class](models.md#your-own-parts). It gives
    five levels, at strides 4 to 64."""
    channels: PositiveInt = 256
    """The number of channels of each pyramid level."""
    norm: Norm = "none"
    """The normalisation layer after each convolution."""
