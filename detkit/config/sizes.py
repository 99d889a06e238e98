"""What a `model.size` stands for: the settings in the shipped config of that name.

They are the weakest source of all, so any key can be changed on top of a size. A run must never be
recorded as one size while it is another, so a size cannot be laid over a model that is already named.
"""

from copy import deepcopy
from functools import cache

from detkit.config.features import backbone_type, resnet_depth
from detkit.config.model import SIZES
from detkit.config.shipped import shipped_configs
from detkit.config.source import ConfigSource, read_file
from detkit.errors import ConfigError

SIZE, BACKBONE, WEIGHTS = "model.size", "model.backbone", "model.weights"
DEFAULT_SIZE = "small"
# Any of these says which backbone the user wants.
BACKBONE_KEYS = [
    f"{BACKBONE}.{key}" for key in ("type", "name", "depth", "width", "weights", "norm", "norm_eps", "stride_in_1x1")
]


def names_a_backbone(settings: ConfigSource) -> bool:
    return any(map(settings.has, BACKBONE_KEYS))


def names_a_model(settings: ConfigSource) -> bool:
    """Whether the settings say which backbone or which trained detector to start from."""
    return names_a_backbone(settings) or settings.get(WEIGHTS) is not None


def size_settings(size: object, stated: ConfigSource) -> ConfigSource:
    """The settings of a size, less those that do not go with the `stated` ones. Empty if it is no size."""
    if size not in SIZES:
        return ConfigSource()

    settings = deepcopy(_read_size(size))
    if _has_another_backbone(stated, settings):
        settings.remove(BACKBONE)
    elif stated.has(f"{BACKBONE}.weights") and stated.get(f"{BACKBONE}.weights") is None:  # from scratch
        settings.remove(f"{BACKBONE}.cnn_weights")
    if stated.has("model.box_head.positive_iou"):  # the cascade's IoUs might be lower
        settings.remove("model.box_head.cascade_ious", "model.box_head.agnostic_boxes")
    return settings


def under(above: ConfigSource, below: ConfigSource) -> ConfigSource:
    """`below`, as it is inherited by the stronger source `above`. Both are the user's.

    Weights take the place of an inherited size's model, and leave its budget.
    """
    size, inherited = above.get(SIZE), below.get(SIZE)
    is_another_size = size in SIZES and size != inherited
    if is_another_size and names_a_backbone(below) and (inherited or _has_another_backbone(below, _read_size(size))):
        raise ConfigError(
            f"the size {size} cannot replace the model that the config describes",
            f"{SIZE} ({above.origin(SIZE)}), {BACKBONE} ({below.origin(BACKBONE)})",
            f"use a config that begins with `base: {size}` and names no other model, or leave {SIZE} out",
        )

    if above.get(WEIGHTS) and inherited in SIZES and not above.has(SIZE) and not names_a_backbone(below):
        below = deepcopy(below.over(_read_size(inherited).only("budget")))
        below.remove(SIZE)
    return below


def require_trained_size(stated: ConfigSource, trained: ConfigSource) -> None:
    """Refuse a size that is not that of the `trained` weights or run, whose model would be built instead."""
    size, trained_size = stated.get(SIZE), trained.get(SIZE)
    if size in SIZES and trained.has(SIZE) and size != trained_size and not names_a_backbone(stated):
        has = f"the size {trained_size}" if trained_size else "no size"
        raise ConfigError(
            f"the trained model has {has}, and cannot become {size}",
            f"{SIZE} ({stated.origin(SIZE)}), {trained.origin(SIZE)}",
            f"name no size to go on with that model; to train a {size} one, start a new run without those weights",
        )


@cache
def _read_size(size: str) -> ConfigSource:
    return read_file(shipped_configs()[size])


def _has_another_backbone(stated: ConfigSource, size: ConfigSource) -> bool:
    """A depth, a width or a ResNet's weights are enough to ask for a ResNet."""
    backbone = stated.get(BACKBONE)
    if not isinstance(backbone, dict):
        return False

    kind = backbone_type(size.get(BACKBONE))
    depth = backbone.get("depth") or resnet_depth(backbone.get("weights"))
    if backbone.get("type") or backbone.get("name") or depth or backbone.get("width"):
        has_another_depth = kind == "resnet" and depth and str(depth) != size.get(f"{BACKBONE}.depth")
        return backbone_type(backbone) != kind or bool(has_another_depth)
    return False
