"""Opens an ONNX file with the user's settings, and refuses those that its graph cannot follow."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from detkit.config.resolver import ConfigResolver, DataPaths
from detkit.config.schema import Config, DataConfig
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
OUTSIDE_A_FIXED_FILE = ("model.input.resize", "model.input.tiles")
# They say where a run started from, so a run's config.yaml may have them.
ORIGIN_KEYS = ("model.backbone.weights", "model.weights")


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
        return settings_over(Config(model=model.config, data=stored), resolver, path)

    trained_on = model.data
    settings = settings_with(trained_on.model_copy(update={"train": (), "val": ()}))
    if without_paths(settings.data).train == trained_on.train:
        trained_on = trained_on.model_copy(update={"train": settings.data.train})
        settings = settings_with(trained_on.model_copy(update={"val": ()}))

    _refuse_changes_to_the_graph(model, settings, path)
    if model.shape:
        model.shape.require_room_for_tiles(settings.model.input)
    return RestoredOnnx(replace(model, config=settings.model), settings, trained_on)


def _refuse_changes_to_the_graph(model: ExportedModel, settings: Config, path: str | Path) -> None:
    free = OUTSIDE_KEYS + ORIGIN_KEYS + (OUTSIDE_A_FIXED_FILE if model.shape else ())
    changed = _changed_keys(model.config.model_dump(), settings.model.model_dump(), "model")
    if built_in := [key for key in changed if not key.startswith(free)]:
        what = f"{abridge(built_in)} cannot be changed in an ONNX file"
        raise ConfigError(what, path, "give the setting to `detkit export`, or use the .safetensors file")

    if settings.inference.has_tta:
        what = "an ONNX file has no test-time augmentation"
        raise ConfigError(what, path, "leave out inference.flip and inference.scales, or use the .safetensors file")
    if settings.inference.precision != "auto":
        what = "inference.precision cannot be changed in an ONNX file"
        raise ConfigError(what, path, "leave it out; `detkit export --input-size H W --half` writes float16")


def _changed_keys(old: Any, new: Any, key: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _changed_keys(old.get(name), new.get(name), f"{key}.{name}")
    elif old != new:
        yield key
