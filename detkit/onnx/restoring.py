"""Opens an ONNX file with the user's settings, and refuses those that its graph cannot follow."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from detkit.config.augment import AugmentConfig
from detkit.config.input import InputConfig
from detkit.config.resolver import ConfigResolver, DataPaths
from detkit.config.schema import Config, DataConfig
from detkit.config.yaml_reader import read_overrides
from detkit.data.loading.padding import PAD_TO
from detkit.errors import ConfigError, abridge
from detkit.onnx.file import ExportedModel, read_onnx, without_paths
from detkit.weights.restoring import settings_over
from detkit.weights.sources import locate

# What happens before or after the graph, and so can still be changed.
OUTSIDE_KEYS = (
    "model.box_head.score_threshold",
    "model.input.exif",
    "model.input.tiles.overlap",
    "model.input.tiles.size",
    "model.input.white_level",
    "model.keypoint_head.sigmas",
    "model.keypoint_head.skeleton",
    "model.mask_head.paste",
)
# They say where a run started from, so a run's config.yaml may have them.
ORIGIN_KEYS = ("model.backbone.weights", "model.weights")
SMALLEST_TILE = 64  # that the config allows


class RestoredOnnx(NamedTuple):
    model: ExportedModel
    config: Config  # what the user states, over the file's own settings
    trained_on: DataConfig  # its `train` has paths if they are those of `config`, and else their checksums


def restore_onnx(
    path: str | Path, overrides: Sequence[str], config: str | Path | None = None, data: DataPaths = None
) -> RestoredOnnx:
    """As `restore`, for an ONNX file."""
    resolver = ConfigResolver.of(config, overrides, data)
    model = read_onnx(locate(str(path)))

    def settings_with(stored: DataConfig) -> Config:
        trained = Config(model=model.config, data=stored, augment=model.augment or AugmentConfig())
        return settings_over(trained, resolver, path)

    trained_on = model.data
    settings = settings_with(trained_on.model_copy(update={"train": (), "val": ()}))
    if without_paths(settings.data).train == trained_on.train:
        trained_on = trained_on.model_copy(update={"train": settings.data.train})
        settings = settings_with(trained_on.model_copy(update={"val": ()}))

    _refuse_changes_to_the_graph(model, settings, path)
    _refuse_impossible_views(model, settings, overrides, path)
    has_added_tiles = bool(settings.model.input.tiles and not model.config.input.tiles and not model.shape)
    if has_added_tiles:
        _require_small_tiles(settings.model.input)
    if model.shape:
        model.shape.require_room_for_tiles(settings.model.input)
    return RestoredOnnx(replace(model, config=settings.model, has_added_tiles=has_added_tiles), settings, trained_on)


def _refuse_changes_to_the_graph(model: ExportedModel, settings: Config, path: str | Path) -> None:
    free: tuple[str, ...] = OUTSIDE_KEYS + ORIGIN_KEYS
    if model.shape:  # detkit resizes the images for it
        free += ("model.input.resize", "model.input.tiles")
    elif not model.config.input.tiles:
        free += ("model.input.tiles",)
    changed = _changed_keys(model.config.model_dump(), settings.model.model_dump(), "model")
    if built_in := [key for key in changed if not key.startswith(free)]:
        what = f"{abridge(built_in)} cannot be changed in an ONNX file"
        raise ConfigError(what, path, "give the setting to `detkit export`, or use the .safetensors file")

    if settings.inference.precision != "auto":
        what = "inference.precision cannot be changed in an ONNX file"
        raise ConfigError(what, path, "leave it out; `detkit export --input-size H W --half` writes float16")


def _refuse_impossible_views(
    model: ExportedModel, settings: Config, overrides: Sequence[str], path: str | Path
) -> None:
    # Only a graph that was exported with tiles resizes by a factor, which keeps a view's scale.
    if settings.inference.scales != (1,) and (model.shape or not model.config.input.tiles):
        cause = (
            "its input has a fixed size" if model.shape else "its graph resizes each image to model.input.short_side"
        )
        fix = "leave out inference.scales, or use the .safetensors file"
        raise ConfigError(f"this ONNX file cannot detect at another scale: {cause}", path, fix)

    if settings.inference.flip and not model.augment and read_overrides(overrides).get("augment.flip") is None:
        what = "this ONNX file does not say whether its model was trained with flips, or what they swapped"
        fix = "export it again; or add augment.flip=0.5, and the run's augment.swap_classes and augment.swap_keypoints"
        raise ConfigError(what, path, fix)


def _require_small_tiles(config: InputConfig) -> None:
    """A smaller tile can be padded to the size that the graph resizes to, but a larger one would shrink."""
    if config.tiles and config.tiles.size > config.short_side:
        what = f"this ONNX file's graph would shrink a tile of {config.tiles.size} pixels to {config.short_side}"
        fix = f"export it with model.input.tiles.size={config.tiles.size}"
        if (largest := config.short_side // PAD_TO * PAD_TO) >= SMALLEST_TILE:
            fix = f"set model.input.tiles.size={largest}, or {fix}"
        raise ConfigError(what, "model.input.tiles.size", fix)


def _changed_keys(old: Any, new: Any, key: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _changed_keys(old.get(name), new.get(name), f"{key}.{name}")
    elif old != new:
        yield key
