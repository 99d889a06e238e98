"""Builds a detector with its weights: to start training from, or to use as it was trained."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from detkit.config.data import DataConfig
from detkit.config.importing import require_allowed
from detkit.config.resolver import ConfigResolver, DataPaths
from detkit.config.schema import Config
from detkit.config.source import ConfigSource, read_overrides
from detkit.errors import WeightsError, abridge, without_secrets
from detkit.models.detector import Detector
from detkit.ops.dispatch import Ops
from detkit.structures.category import Category
from detkit.weights.backbone import load_backbone, load_cnn, timm_preprocessing
from detkit.weights.class_names import are_unnamed, rename_classes
from detkit.weights.file import Checkpoint, is_checkpoint, read_checkpoint
from detkit.weights.fit import misfits
from detkit.weights.foreign.adapt import adapt_state
from detkit.weights.foreign.state import read_state
from detkit.weights.sources import is_onnx, locate
from detkit.weights.transfer import transfer

log = logging.getLogger(__name__)


# The settings that belong to the machine that trained the model, which need not be the one that uses it.
MACHINE_KEYS: dict[str, Any] = {"device": True, "ops": True, "fast_paths": True, "inference": {"precision", "runtime"}}
# The data settings that belong to the model. The others were for its own files, such as their box format.
CLASS_RULES = ("keep_classes", "drop_classes", "rename_classes", "merge_similar_classes", "default_class")


class Restored(NamedTuple):
    model: Detector  # on the CPU, in evaluation mode
    config: Config  # what the user states, over the weights' own settings
    checkpoint: Checkpoint  # the file as it is


def open_weights(source: str, class_names: object = None) -> Checkpoint:
    """Read a trained detector's weights, in detkit's format or another framework's.

    `source` is anything that `locate` finds. `class_names` replaces the file's class names, and is
    anything that `rename_classes` takes.
    """
    if is_onnx(source):
        what = "an ONNX file serves only for `predict`, `eval` and `detkit.load`"
        raise WeightsError(what, source, "give the .safetensors file that it was exported from")
    path = locate(source)
    checkpoint = read_checkpoint(path) if is_checkpoint(path) else adapt_state(read_state(path), path, source)

    if class_names is not None:
        return replace(checkpoint, classes=rename_classes(checkpoint.classes, class_names))
    if are_unnamed(checkpoint.classes):
        names = abridge((category.name for category in checkpoint.classes), 3)
        file = without_secrets(source)
        log.warning("%s has no class names, so they are %s; give them with model.weights_classes", file, names)
    return checkpoint


def named_weights(settings: ConfigSource) -> Checkpoint | None:
    """Read the `model.weights` of settings that are not yet validated, if they name any."""
    source = settings.get("model.weights")
    if not isinstance(source, str) or not source:
        return None
    return open_weights(source, settings.get("model.weights_classes"))


def resolve_with_weights(
    resolver: ConfigResolver, weights: Checkpoint | None = None
) -> tuple[Config, Checkpoint | None]:
    """Resolve the config of a new run, and read its `model.weights` unless they are given as `weights`.

    The weights fill in the model settings that the other sources leave open. Without them, a timm
    backbone fills in its preprocessing.
    """
    weights = weights or named_weights(resolver.merged())
    if weights is None:
        backbone = resolver.resolve().model.backbone
        return resolver.with_weights(timm_preprocessing(backbone)).resolve(), None
    return with_trained_settings(resolver, weights).resolve(), weights


def initial_model(config: Config, classes: Sequence[Category], weights: Checkpoint | None) -> Detector:
    """Build the detector that training starts from, on the CPU.

    It is initialised from `train.seed`. Then it takes all that fits of `weights`, or without those,
    its backbone takes `model.backbone.weights` and `cnn_weights` if they are set.
    """
    require_allowed(config.model, config.allow_imports, config.model.weights or "the config")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.train.seed)
        model = Detector(config.model, classes, Ops(config.ops))

    if weights:
        transfer(weights, model, str(config.model.weights))
        return model

    if config.model.backbone.weights:
        load_backbone(model, config.model.backbone.weights)
    load_cnn(model)
    return model


def restore_model(checkpoint: Checkpoint, config: Config, source: str) -> Detector:
    """Rebuild a trained detector from a checkpoint, on the CPU and in evaluation mode.

    Loading is strict: a missing, unexpected or misshapen tensor raises a WeightsError that names
    `source`.
    """
    require_allowed(config.model, config.allow_imports, source)
    with torch.random.fork_rng(devices=[]), SkipRandomInit():
        model = Detector(config.model, checkpoint.classes, Ops(config.ops))

    faults = misfits(model, checkpoint.tensors)
    if faults:
        raise _misfit_error(faults, source)
    model.load_state_dict(checkpoint.tensors, strict=False)  # only BatchNorm's counters may differ
    return model.eval()


class SkipRandomInit(TorchFunctionMode):
    """A context in which this thread's parameters are filled with zeros instead of random numbers.

    Building Mask R-CNN R50-FPN then takes 0.3 s instead of 0.9 s, in every `load`, `eval` and `predict`.
    The meta device would not do: it leaves empty the buffers that a weight file does not hold.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__name__", "") in ("normal_", "uniform_", "kaiming_uniform_"):
            target = args[0] if args else kwargs["tensor"]  # `nn.init` passes it by keyword
            if isinstance(target, nn.Parameter):
                return nn.init.zeros_(target)
        return function(*args, **kwargs)


def with_trained_settings(resolver: ConfigResolver, weights: Checkpoint | None) -> ConfigResolver:
    """Add the `model` section of the weights to start from, without what belongs to their run and its dataset."""
    if weights is None:
        return resolver
    settings = weights.config.model.model_dump(
        mode="json",
        exclude={
            "weights_classes": True,
            "keep_weights_classes": True,
            "backbone": {"weights"},
            "keypoint_head": {"names", "skeleton", "sigmas"},
        },
    )
    origin = f"the weights {resolver.merged().get('model.weights')}"
    return resolver.with_weights(ConfigSource.of({"model": settings}, origin))


def _misfit_error(faults: dict[str, str], source: str) -> WeightsError:
    only_anchors_differ = all(name.startswith("rpn.head.predictor") for name in faults)
    if only_anchors_differ:
        fix = "set model.rpn.anchors.sizes and model.rpn.anchors.ratios to those that they were trained with"
    else:
        fix = "leave out the settings that change the architecture: the weights bring their own"

    what = f"the weights do not fit the model: {abridge(faults.values(), 2)}"
    return WeightsError(what, source, fix)


def restore(
    path: str | Path,
    overrides: Sequence[str],
    config: str | Path | None = None,
    data: DataPaths = None,
    class_names: object = None,
) -> Restored:
    """Open trained weights, detkit's or another framework's, and build their model."""
    resolver = ConfigResolver.of(config, overrides, data)
    # Not a config file's class names: they are those of the weights that its run started from.
    class_names = class_names or read_overrides(overrides).get("model.weights_classes")
    checkpoint = open_weights(str(path), class_names)
    settings = settings_over(checkpoint.config, resolver, path)
    if settings.inference.runtime:
        log.warning("inference.runtime has no effect: it is for ONNX files, and these weights run in PyTorch")

    model = restore_model(checkpoint, settings, str(path))
    return Restored(model, settings, checkpoint)


def settings_over(trained: Config, resolver: ConfigResolver, path: str | Path) -> Config:
    """What the user states, over the settings that the model at `path` was `trained` with.

    For data in another place, only the CLASS_RULES stay. `truth_in_files` adds the rest if it recognises the images.
    """
    stored = trained.model_dump(mode="json", exclude=MACHINE_KEYS)
    settings = resolver.with_weights(ConfigSource.of(stored, f"the weights {path}")).resolve()
    if same_dataset(settings.data, trained.data):
        return settings
    stored["data"] = {key: stored["data"][key] for key in CLASS_RULES}
    return resolver.with_weights(ConfigSource(stored)).resolve()


def same_dataset(this: DataConfig, that: DataConfig) -> bool:
    """Whether both name the same training files or folders, in any order."""
    own, other = ({Path(path).expanduser().resolve() for path in config.train} for config in (this, that))
    return own == other


def model_file(name: str | Path, suffix: str, flag: str = "--out") -> Path:
    """The path of a file to write. Raises a WeightsError if it does not end in `suffix`."""
    path = Path(name).expanduser()
    if path.suffix != suffix:
        raise WeightsError(f"the file's name must end in {suffix}", path, f"choose another {flag}")
    return path
