"""The public functions for people who write their own training loop."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn import Module

from detkit.config.resolver import ConfigResolver, with_skeleton
from detkit.config.schema import Config
from detkit.data.interop.tensor_lists import Target, as_sample, check_lists, validate_pair
from detkit.data.loading.collate import collate
from detkit.errors import ConfigError, DetkitError, abridge
from detkit.models.detector import Detector
from detkit.outputs import Output
from detkit.public import public
from detkit.structures.batch import Batch
from detkit.structures.category import Category, match_names
from detkit.structures.threshold import checked_threshold
from detkit.weights.build import initial_model, model_file, resolve_with_weights
from detkit.weights.file import Checkpoint, write_checkpoint


@public
def build_model(config: str | Path | None, classes: Sequence[str], overrides: Sequence[str] = ()) -> Detector:
    """The model that `train` would start from, on the CPU, with an output for each name in `classes`.

    Call it on a batch from `make_batch` for its losses by name.
    """
    if not isinstance(classes, Sequence) or not 0 < len(classes) == len(set(classes)):  # a set has no order
        fix = "give a list of distinct names, no background"
        raise ConfigError(f"classes is {classes!r}", "build_model", fix)
    settings, weights = resolve_with_weights(ConfigResolver.of(config, overrides))
    if weights and settings.model.keep_weights_classes:
        _require_trained_classes(classes, weights.classes)
    if weights and settings.model.keypoint_head and not settings.model.keypoint_names:
        # There is no data to name the keypoints.
        settings = with_skeleton(settings, weights.config.model.skeleton)
    categories = [Category(id, name) for id, name in enumerate(classes, 1)]
    return initial_model(settings, categories, weights)


def _require_trained_classes(classes: Sequence[str], trained: Sequence[Category]) -> None:
    """The user's own loop numbers the labels, so no class can be added behind its back."""
    trained_names = [category.name for category in trained]
    listed = match_names(classes, trained_names)
    missing = [name for label, name in enumerate(trained_names) if label not in listed]
    if missing:
        fix = "add them to `classes`, and their labels to each target's `unlabelled_classes`"
        raise ConfigError(f"`classes` lacks the weights' {abridge(missing)}", "model.keep_weights_classes", fix)


@public
def validate_targets(
    images: Sequence[Tensor] | Tensor, targets: Sequence[Target], num_classes: int
) -> list[dict[str, Any]]:
    """Raise a DetkitError, naming image, object, cause and fix, if the targets cannot be trained on.

    `images` are [C, H, W]. A target has `boxes` [N, 4] as corners in pixels, and `labels` [N] from
    1 to `num_classes` - 1, since 0 is the background. It may have `masks` [N, H, W] of 0 and 1, and
    `keypoints` [N, P, 3].

    Returns a copy with float32 boxes, int64 labels and uint8 masks. The inputs are never changed.
    """
    check_lists(images, targets, num_classes)
    return [
        validate_pair(image, target, num_classes, f"image {position}")
        for position, (image, target) in enumerate(zip(images, targets, strict=True))
    ]


@public
def make_batch(images: Sequence[Tensor] | Tensor, targets: Sequence[Target], num_classes: int, seed: int) -> Batch:
    """Validate the lists as `validate_targets` does, and pack them for a detkit model.

    Images are RGB [C, H, W], uint8 or float from 0 to 1, and are not resized. `iscrowd` marks
    regions to ignore. Other keys with a value for each object are in `batch.targets.extras`. `seed`
    decides which anchors and RoIs are sampled, so change it at every step.
    """
    check_lists(images, targets, num_classes)
    samples = [
        as_sample(image, target, num_classes, f"image {position}")
        for position, (image, target) in enumerate(zip(images, targets, strict=True))
    ]
    foreground_classes = num_classes - 1
    return collate(samples, foreground_classes, seed)


@public
def save(model: Module, path: str | Path, threshold: float | None = None) -> Path:
    """Write a model from `build_model` to a .safetensors file that `load` opens, and return its path.

    The model may be wrapped, as by DistributedDataParallel or `torch.compile`. `threshold` becomes
    the file's score threshold. Only a file that `save` itself wrote is replaced.
    """
    detector = _detector_in(model)
    path = model_file(path, ".safetensors", flag="path")
    if threshold is not None:
        threshold = checked_threshold(threshold)
    output = Output(path.parent, "save", flag="path")
    output.claim([path])

    checkpoint = Checkpoint(detector.state_dict(), Config(model=detector.config), detector.classes, threshold=threshold)
    write_checkpoint(checkpoint, path, output.atomic_write)
    return path


def _detector_in(model: Module) -> Detector:
    detectors = [module for module in model.modules() if isinstance(module, Detector)]
    if len(detectors) != 1:
        what = f"`model` is a {type(model).__name__} that holds {len(detectors)} of detkit's detectors"
        raise DetkitError(what, "the call of save", "give one model from detkit.build_model")
    return detectors[0]
