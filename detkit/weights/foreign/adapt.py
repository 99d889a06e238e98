"""Turns another framework's weight file into a Checkpoint, or says what the file is instead.

The architecture is inferred from the names and shapes of the tensors.
"""

import logging
import re
from pathlib import Path
from typing import Any, Protocol

import torch

from detkit.config.features import RESNET_BLOCKS
from detkit.config.schema import Config
from detkit.config.section import Norm
from detkit.config.source import ConfigSource, Tree, as_override
from detkit.config.validation import validate
from detkit.errors import ConfigError, WeightsError, abridge
from detkit.models.detector import Detector
from detkit.ops.dispatch import Ops
from detkit.structures.category import Category
from detkit.structures.keypoints import COCO_SKELETON, Skeleton
from detkit.weights.class_names import default_classes
from detkit.weights.file import Checkpoint
from detkit.weights.fit import misfits
from detkit.weights.foreign import detectron2, torchvision
from detkit.weights.foreign.state import describe
from detkit.weights.foreign.tensors import Tensors, box_pool_size, layer_count

log = logging.getLogger(__name__)


class Adapter(Protocol):
    """What the module for one framework provides."""

    NAME: str
    FIRST_LABEL: int  # the framework's label for its first foreground class

    def recognises(self, state: Tensors) -> bool:
        """Check whether a state dict is one of this framework's R-CNNs."""

    def convert(self, state: Tensors) -> Tensors:
        """Convert a state dict to detkit's names and layout."""

    def conventions(self, state: Tensors, path: Path) -> dict[str, Any]:
        """Give the `model` settings that the tensors' shapes do not show, by dotted key."""


ADAPTERS: tuple[Adapter, ...] = (torchvision, detectron2)
# The settings that no tensor's shape shows, and that ruin the detections if they are wrong.
UNSEEN_SETTINGS = (
    "input.channels",
    "input.mean",
    "input.std",
    "input.short_side",
    "input.max_side",
    "backbone.stride_in_1x1",
    "rpn.anchors.sizes",
    "rpn.anchors.ratios",
    "roi_align.aligned",
    "roi_align.sampling_ratio",
)
SUPPORTED = "give a Faster or Mask R-CNN with a plain ResNet and an FPN, from detkit, torchvision or detectron2"
# The models that people often try, each by a pattern in its tensors' names. The first match counts.
OTHER_MODELS = {
    r"^(roi_head|bbox_head)\.": "an mmdetection model",
    r"keypoint_head\.score_lowres": "detectron2's Keypoint R-CNN",
    r"^roi_heads\.box_predictor\.\d": "a Cascade R-CNN",
    r"^sem_seg_head\.": "a panoptic or semantic segmentation model",
    r"^backbone\.res4\.": "a C4 or DC5 model, which has no FPN",
    r"conv2_offset": "a ResNet with deformable convolutions",
    r"^backbone\.bottom_up\.s1\.b1\.": "a detector with a RegNet backbone",
    r"^backbone\..*\.attn\.qkv\.": "a detector with a transformer backbone",
    r"^backbone\.body\.\d+\.block\.": "a MobileNet detector",
    r"^head\.(classification_head|cls_subnet)\.": "a one-stage detector",
    r"^res2_0_branch|^stem\.conv1\.": "ImageNet or Detectron 1 weights for detectron2",
    r"^layer1\.0\.conv1\.": "an ImageNet ResNet, which belongs in model.backbone.weights",
    r"^box_head\.classifier\.": "a detkit state dict without the weight file's config",
}
# The first block's 3x3 convolution, in detectron2 and in torchvision.
FIRST_3X3 = ("backbone.bottom_up.res2.0.conv2.weight", "backbone.body.layer1.0.conv2.weight")


def adapt_state(state: Tensors, path: Path, source: str) -> Checkpoint:
    """Convert the state dict of a torchvision or detectron2 R-CNN, with a config inferred from its tensors.

    `source` is what the user called its file, `path`. Any other model raises a WeightsError that
    says what was found.
    """
    adapter = next((adapter for adapter in ADAPTERS if adapter.recognises(state)), None)
    if adapter is None:
        raise _unsupported_error(state, "it has no RPN that detkit knows", source)

    try:
        checkpoint = _convert(adapter, state, path, source)
    except KeyError as error:
        raise _unsupported_error(state, f"it has nothing for {error.args[0]}", source) from None
    except ConfigError as error:
        raise _unsupported_error(state, error.what, source) from None
    except (ValueError, RuntimeError, IndexError, TypeError) as error:
        raise _unsupported_error(state, str(error), source) from None

    _log_assumptions(checkpoint, adapter.NAME)
    return checkpoint


def _convert(adapter: Adapter, state: Tensors, path: Path, source: str) -> Checkpoint:
    tensors = adapter.convert(state)

    settings = ConfigSource({"model": _infer_model(tensors) | {"weights": source}})
    conventions = adapter.conventions(state, path)
    for key, value in conventions.items():
        # Setting a key of a head that the file lacks would add that head.
        section = key.partition(".")[0]
        if section in ("mask_head", "keypoint_head") and not settings.get(f"model.{section}"):
            continue
        settings.set(f"model.{key}", value, source)
    config = validate(settings)

    classes = _classes(tensors, config, adapter.FIRST_LABEL)
    checkpoint = Checkpoint(tensors, config, classes, anchors_are_assumed="rpn.anchors.ratios" not in conventions)
    _require_fit(checkpoint)
    return checkpoint


def _classes(tensors: Tensors, config: Config, first_label: int) -> tuple[Category, ...]:
    count = len(tensors["box_head.classifier.bias"]) - 1  # less the background
    keypoint_head = config.model.keypoint_head
    if count == 1 and keypoint_head and keypoint_head.names == COCO_SKELETON.names:
        return (Category(1, "person"),)
    return default_classes(count, first_label)


def _require_fit(checkpoint: Checkpoint) -> None:
    """Raise a ValueError unless the tensors fit the model that was inferred from them."""
    with torch.device("meta"):  # only the shapes are needed
        model = Detector(checkpoint.config.model, checkpoint.classes, Ops())

    # How many anchors there are is no fault of the file: the user's settings can still name them.
    faults = misfits(model, checkpoint.tensors)
    messages = [message for name, message in faults.items() if "rpn.head.predictor" not in name]
    if messages:
        raise ValueError(abridge(messages, 3))


def _log_assumptions(checkpoint: Checkpoint, framework: str) -> None:
    """Say what was read, and which settings are assumed because the tensors cannot show them."""
    model = checkpoint.config.model
    if model.keypoint_head:
        kind = "Keypoint"
    elif model.mask_head:
        kind = "Mask"
    else:
        kind = "Faster"
    classes = len(checkpoint.classes)
    settings = ConfigSource(model.model_dump(mode="json"))
    log.info("read %s's %s R-CNN, ResNet-%d, %d classes", framework, kind, settings.get("backbone.depth"), classes)

    overrides = [as_override(f"model.{key}", settings.get(key)) for key in UNSEEN_SETTINGS]
    log.info(
        "its layers do not show these settings, so they are assumed unless you give others as KEY=VALUE:\n    %s",
        "\n    ".join(overrides),
    )


def _infer_model(tensors: Tensors) -> Tree:
    """Infer part of the config's `model` section from tensors in detkit's names and layout.

    Raises a KeyError for a missing tensor, and a ValueError for a backbone that is no known ResNet.
    """
    has_masks = "mask_head.predictor.weight" in tensors
    has_keypoints = "keypoint_head.predictor.weight" in tensors
    return {
        "backbone": {
            "depth": _resnet_depth(tensors),
            "width": len(tensors["backbone.stem.weight"]),
            "norm": _norm(tensors, "backbone.stem"),
        },
        "neck": {
            "channels": len(tensors["neck.outputs.0.weight"]),
            "norm": _norm(tensors, "neck.outputs.0"),
        },
        "rpn": {
            "convs": layer_count(tensors, "rpn.head.convs"),
            "norm": _norm(tensors, "rpn.head.convs.0"),
        },
        "box_head": _box_head(tensors),
        "mask_head": _mask_head(tensors) if has_masks else None,
        "keypoint_head": _keypoint_head(tensors) if has_keypoints else None,
    }


def _resnet_depth(tensors: Tensors) -> int:
    blocks = tuple(layer_count(tensors, f"backbone.stages.{stage}") for stage in range(4))
    has_bottlenecks = layer_count(tensors, "backbone.stages.0.0.convs") == 3

    # ResNet-34 and ResNet-50 have the same numbers of blocks, and differ only in their kind.
    for depth, known_blocks in RESNET_BLOCKS.items():
        uses_bottlenecks = depth >= 50
        if known_blocks == blocks and uses_bottlenecks == has_bottlenecks:
            return depth
    raise ValueError(f"no ResNet has stages of {list(blocks)} blocks")


def _box_head(tensors: Tensors) -> Tree:
    head: Tree = {
        "pool_size": box_pool_size(tensors),
        "convs": layer_count(tensors, "box_head.convs"),
        "norm": _norm(tensors, "box_head.convs.0"),
        "fcs": layer_count(tensors, "box_head.fcs"),
        "fc_channels": len(tensors["box_head.fcs.0.weight"]),
    }
    if head["convs"]:
        head["conv_channels"] = len(tensors["box_head.convs.0.weight"])
    return head


def _mask_head(tensors: Tensors) -> Tree:
    # A transposed convolution's weight is [inputs, outputs, h, w].
    channels, upsample_channels = tensors["mask_head.upsample.weight"].shape[:2]
    return {
        "convs": layer_count(tensors, "mask_head.convs"),
        "channels": channels,
        "upsample_channels": None if upsample_channels == channels else upsample_channels,
        "norm": _norm(tensors, "mask_head.convs.0"),
    }


def _keypoint_head(tensors: Tensors) -> Tree:
    channels, keypoints = tensors["keypoint_head.predictor.weight"].shape[:2]
    is_coco = keypoints == len(COCO_SKELETON.names)
    skeleton = COCO_SKELETON if is_coco else Skeleton.numbered(keypoints)
    return {
        "convs": layer_count(tensors, "keypoint_head.convs"),
        "channels": channels,
        "names": skeleton.names,
        "skeleton": skeleton.edges,
    }


def _norm(tensors: Tensors, conv: str) -> Norm:
    """Infer the norm that follows the convolution of this name."""
    if f"{conv}.norm.running_var" in tensors:
        # Frozen, it detects the same, and fine-tuning's batches are too small for its statistics.
        return "frozen_bn"
    if f"{conv}.norm.weight" in tensors:
        return "gn"
    return "none"


def _unsupported_error(state: Tensors, reason: str, source: str) -> WeightsError:
    """Make the error for a file that was refused. A known model's name replaces `reason`."""
    kind = _known_kind(state)
    if kind:
        reason = f"they look like {kind}"
    elif _has_grouped_convolutions(state):
        reason = f"their backbone is a ResNeXt, so {reason}"
    what = f"these weights are not understood: {reason}\n  found: {describe(state)}"
    return WeightsError(what, source, SUPPORTED)


def _known_kind(state: Tensors) -> str | None:
    for pattern, kind in OTHER_MODELS.items():
        if any(re.search(pattern, name) for name in state):
            return kind

    modules = {name.partition(".")[0] for name in state if "." in name}
    if modules == {"backbone", "proposal_generator"}:
        return "an RPN alone, which has no box head"
    if modules == {"backbone", "roi_heads"}:
        return "a Fast R-CNN, which has no RPN"
    return None


def _has_grouped_convolutions(state: Tensors) -> bool:
    kernels = [state[name] for name in FIRST_3X3 if name in state]
    return any(kernel.dim() == 4 and kernel.shape[1] < kernel.shape[0] for kernel in kernels)
