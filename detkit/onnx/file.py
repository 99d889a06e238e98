"""detkit's ONNX file: writing it, and opening it with those of the user's settings that its graph can follow.

It holds a graph, and metadata in JSON. In memory the score threshold is an input of the graph, so
that any can be used. In the file it is a constant. Likewise, only in memory is CUT_SCORES an output,
so a program that unpacks all of the file's outputs gets just the objects.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from detkit.config.augment import AugmentConfig
from detkit.config.data import DataConfig
from detkit.config.migration import CONFIG_VERSION
from detkit.config.model import InputConfig, ModelConfig
from detkit.config.resolver import ConfigResolver, DataPaths, validate_stored
from detkit.config.schema import Config
from detkit.config.source import read_overrides
from detkit.data.loading.collate import PAD_TO
from detkit.data.seen import NOTHING_SEEN, SeenImages
from detkit.errors import ConfigError, WeightsError, abridge, encodable, require_known_format
from detkit.onnx.shape import FixedShape
from detkit.sharing import shareable
from detkit.structures.category import Category
from detkit.weights.build import settings_over
from detkit.weights.sources import locate

ANY_SIZE_FORMAT = 1
FIXED_FORMAT = 2
THRESHOLD = "threshold"
CUT_SCORES = "cut_scores"  # the field of Detections. Older files lack it
RELEASED_THRESHOLD = "preprocessing/threshold"  # a Constant node, in a file without `config`
FLIP_KEYS = {"flip", "swap_classes", "swap_keypoints"}  # what test-time augmentation needs to know
WITHHELD = "withheld"  # stands for a path. People share the file, so it holds none

# What happens before or after the graph, and so can still be changed.
OUTSIDE_KEYS = (
    "model.box_head.score_threshold",
    "model.input.black_level",
    "model.input.exif",
    "model.input.extra_bands",
    "model.input.tiles.overlap",
    "model.input.tiles.size",
    "model.input.use_bands",
    "model.input.white_level",
    "model.keypoint_head.sigmas",
    "model.keypoint_head.skeleton",
    "model.mask_head.paste",
)
# They say where a run started from, so a run's config.yaml may have them.
ORIGIN_KEYS = ("model.backbone.weights", "model.backbone.cnn_weights", "model.weights")
SMALLEST_TILE = 64  # that the config allows


@dataclass(frozen=True, eq=False)
class ExportedModel:
    """The content of an ONNX file."""

    graph: onnx.ModelProto = field(repr=False)  # with the input THRESHOLD
    config: ModelConfig
    classes: tuple[Category, ...]
    threshold: float
    data: DataConfig  # how its dataset was read and split, `without_paths`
    augment: AugmentConfig | None = None  # only its FLIP_KEYS are stored. Older files have none
    has_added_tiles: bool = False  # `config` has tiles, but the graph resizes each image to `short_side`
    seen: SeenImages = field(default=NOTHING_SEEN, repr=False)
    zoom: float = 1  # of a fixed file's `shape`

    @property
    def shape(self) -> FixedShape | None:
        """The shape of a fixed file's input, or None if it takes one image of any size."""
        first_input = self.graph.graph.input[0]
        if first_input.name != "images":
            return None
        batch, height, width, _ = (side.dim_value for side in first_input.type.tensor_type.shape.dim)
        return FixedShape(batch, height, width, self.zoom)

    @property
    def images_per_run(self) -> int:
        return self.shape.batch if self.shape else 1

    @cached_property
    def is_half(self) -> bool:
        return any(tensor.data_type == TensorProto.FLOAT16 for tensor in self.graph.graph.initializer)

    @cached_property
    def is_int8(self) -> bool:
        return any(node.op_type == "QuantizeLinear" for node in self.graph.graph.node)

    @property
    def device(self) -> torch.device:
        """Where its images and its results are, whichever runtime runs it."""
        return torch.device("cpu")


def without_paths(data: DataConfig) -> DataConfig:
    """The settings with a checksum for each path, by which the same dataset can still be known."""

    def checksums(paths: Sequence[str]) -> tuple[str, ...]:
        resolved = (Path(path).expanduser().resolve() for path in paths)
        return tuple(hashlib.sha256(bytes(path)).hexdigest() for path in resolved)

    hidden = {"train": checksums(data.train), "val": checksums(data.val), "images": None, "names": None}
    return data.model_copy(update=hidden)


def serialised(model: ExportedModel) -> bytes:
    """The file's bytes."""
    stored = onnx.ModelProto()
    stored.CopyFrom(model.graph)
    (threshold_input,) = (value for value in stored.graph.input if value.name == THRESHOLD)
    stored.graph.input.remove(threshold_input)
    for output in [value for value in stored.graph.output if value.name == CUT_SCORES]:
        stored.graph.output.remove(output)
    stored.graph.initializer.append(numpy_helper.from_array(np.array(model.threshold, np.float32), THRESHOLD))

    stored.producer_name = "detkit"
    texts = {name: encodable(json.dumps(value, ensure_ascii=False)) for name, value in _metadata(model).items()}
    helper.set_model_props(stored, texts)
    return stored.SerializeToString()


def read_onnx(path: Path) -> ExportedModel:
    """Read a file that detkit has exported, or raise a WeightsError."""
    try:
        graph = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        raise WeightsError("this is not a whole ONNX file", path, "copy it again: it is cut short or damaged") from None

    texts = {entry.key: entry.value for entry in graph.metadata_props}
    if not {"format_version", "category_ids"} <= texts.keys():
        what = "this file lacks detkit's metadata: it is another program's, or was converted or cut short"
        raise WeightsError(what, path, "give a file as `detkit export` wrote it")

    try:
        require_known_format(json.loads(texts["format_version"]), FIXED_FORMAT, path)
        stored = json.loads(texts["config"]) if "config" in texts else _released_config(graph, texts)
        has_augment = "augment" in stored
        config = validate_stored(stored)
        ids_and_names = zip(json.loads(texts["category_ids"]), json.loads(texts["classes"]), strict=True)
        classes = tuple(Category(id, name) for id, name in ids_and_names)
        threshold = float(texts["threshold"])
        seen = SeenImages(**json.loads(texts.get("seen", "{}")))
        zoom = float(texts.get("zoom", 1))
    except (ValueError, KeyError, TypeError) as error:
        raise WeightsError(f"the file's metadata is damaged: {error!r}", path, "export it again") from None

    _make_threshold_an_input(graph.graph, path)
    if any(CUT_SCORES in node.output for node in graph.graph.node):
        graph.graph.output.append(helper.make_tensor_value_info(CUT_SCORES, TensorProto.FLOAT, [None]))
    augment = config.augment if has_augment else None
    return ExportedModel(graph, config.model, classes, threshold, config.data, augment, seen=seen, zoom=zoom)


def _metadata(model: ExportedModel) -> dict[str, Any]:
    settings = model.config.model_dump(mode="json", exclude={"weights_classes"})
    for section in (settings, settings["backbone"]):
        section["weights"] = section["weights"] and WITHHELD
    config = {
        "version": CONFIG_VERSION,
        "model": settings,
        "data": model.data.model_dump(mode="json", exclude={"workers"}),
    }
    if model.augment:
        config["augment"] = model.augment.model_dump(mode="json", include=FLIP_KEYS)
    return {
        "format_version": FIXED_FORMAT if model.shape else ANY_SIZE_FORMAT,
        "classes": [category.name for category in model.classes],
        "category_ids": [category.id for category in model.classes],
        "keypoints": model.config.keypoint_names,
        "threshold": model.threshold,
        "input": model.config.input.model_dump(mode="json"),
        "config": shareable(config),
        "seen": model.seen._asdict(),
        "zoom": model.zoom,
    }


def _released_config(graph: onnx.ModelProto, texts: dict[str, str]) -> dict[str, Any]:
    """The settings that a file without `config` shows. A model from torchvision resizes and pastes its way."""
    input = json.loads(texts["input"])
    outputs = {output.name for output in graph.graph.output}
    mask_head = {"paste": "torchvision" if input["resize"] == "torchvision" else "exact"}
    keypoint_head = {"names": json.loads(texts["keypoints"])}
    model = {
        "weights": WITHHELD,
        "input": input,
        "mask_head": mask_head if "masks" in outputs else None,
        "keypoint_head": keypoint_head if "keypoints" in outputs else None,
    }
    return {"model": model}


def _make_threshold_an_input(graph: onnx.GraphProto, path: Path) -> None:
    tensors = [tensor for tensor in graph.initializer if tensor.name == THRESHOLD]
    nodes = [node for node in graph.node if list(node.output) == [RELEASED_THRESHOLD]]
    if tensors:
        graph.initializer.remove(tensors[0])
    elif nodes:
        nodes[0].CopyFrom(helper.make_node("Identity", [THRESHOLD], [RELEASED_THRESHOLD]))
    else:
        what = "another program has rewritten this file's graph, and its score threshold cannot be found"
        raise WeightsError(what, path, "give the file as `detkit export` wrote it")
    graph.input.append(helper.make_tensor_value_info(THRESHOLD, TensorProto.FLOAT, []))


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
    stored, stated = (shareable({"model": one.model_dump(mode="json")}) for one in (model.config, settings.model))
    changed = _changed_keys(stored["model"], stated["model"], "model")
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
