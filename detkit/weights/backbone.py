"""Loads pretrained weights, under their publishers' key names, into a detector's backbone."""

import logging

import torch
from torch import nn

from detkit.config.features import BackboneConfig, TimmConfig, ViTConfig
from detkit.config.source import ConfigSource
from detkit.errors import ConfigError, WeightsError, abridge, without_secrets
from detkit.models.backbone.timm_backbone import TimmBackbone, pretrained_config
from detkit.models.backbone.vit import ViTBackbone
from detkit.models.detector import Detector
from detkit.weights.fit import misfits, with_adapted_stem, without_counters
from detkit.weights.foreign.state import describe, read_state
from detkit.weights.foreign.tensors import Tensors, rename_tensors
from detkit.weights.foreign.torchvision import RESNET_RULES
from detkit.weights.sources import locate

log = logging.getLogger(__name__)


# From the names of Transformers' Dinov2Model to those of DINOv2's own code, which timm reads.
TRANSFORMERS_NAMES = {
    r"^dinov2(_with_registers)?\.": "",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.": "",
    r"^encoder\.layer\.": "blocks.",
    r"\.attention\.attention\.": ".attn.",
    r"\.attention\.output\.dense": ".attn.proj",
    r"\.layer_scale(\d)\.lambda1": r".ls\1.gamma",
    r"\.weights_in": ".w12",
    r"\.weights_out": ".w3",
    r"^layernorm\.": "norm.",
}
CLASSIFIER = ("head.", "classifier.", "attn_pool.")


def timm_preprocessing(config: BackboneConfig) -> ConfigSource:
    """Look up the pixel mean and std that a timm backbone was trained with, as config settings.

    The result is empty for any other backbone.
    """
    if not isinstance(config, TimmConfig | ViTConfig):
        return ConfigSource()

    pretrained = pretrained_config(config.name)
    statistics = {}
    for key in ("mean", "std"):
        if key in pretrained:
            # timm's pixels run from 0 to 1, and detkit's from 0 to 255.
            statistics[key] = [round(255 * value, 4) for value in pretrained[key]]
    return ConfigSource.of({"model": {"input": statistics}}, f"timm's {config.name}")


def load_backbone(model: Detector, source: str) -> None:
    """Fill every tensor of the model's backbone from `source`, or raise a WeightsError.

    A ViT's adapter stays as it is; see `load_cnn`.
    """
    backbone = model.backbone.vit if isinstance(model.backbone, ViTBackbone) else model.backbone
    config = model.config.backbone
    # This is not refused when the model is built, since a detector that was trained so must still open.
    if isinstance(config, ViTConfig) and not isinstance(backbone.get_submodule("patch_embed.norm"), nn.Identity):
        what = f"{config.name} has a norm after its patch embedding, which the type vit would skip"
        raise ConfigError(what, "model.backbone.type", "set model.backbone.type=timm")

    if isinstance(config, TimmConfig | ViTConfig) and source == f"timm/{config.name}":
        source = pretrained_config(config.name).get("hf_hub_id") or source
    state = without_counters(read_state(locate(source)))

    tensors = _in_backbone_names(state, model, source)
    tensors = with_adapted_stem(tensors, backbone, model.config.input.network_channels)

    statistic = "stem.norm.running_mean"
    if statistic in tensors and statistic not in backbone.state_dict():
        name = without_secrets(source)
        log.warning("%s was trained with BatchNorm; under GroupNorm its features have to be relearnt", name)
        tensors = {name: tensor for name, tensor in tensors.items() if ".running_" not in name}

    faults = misfits(backbone, tensors)
    if faults:
        raise _misfit_error(faults, state, source)
    backbone.load_state_dict(tensors, strict=False)  # only BatchNorm's counters may differ


def load_cnn(model: Detector) -> None:
    """Fill the ResNet beside a ViT, if the model has one, from `model.backbone.cnn_weights`."""
    config = model.config.backbone
    if not isinstance(config, ViTConfig) or not config.cnn_weights:
        return

    cnn = model.get_submodule("backbone.adapter.cnn")
    state = without_counters(read_state(locate(config.cnn_weights)))
    used = {name: tensor for name, tensor in state.items() if not name.startswith(("layer4.", "fc."))}
    tensors = with_adapted_stem(rename_tensors(used, RESNET_RULES), cnn, model.config.input.network_channels)
    if faults := misfits(cnn, tensors):
        what = f"{config.cnn_weights} is not a ResNet-18: {abridge(faults.values(), 2)}"
        raise WeightsError(what, "model.backbone.cnn_weights", "give timm/resnet18.a1_in1k, or null to do without")
    cnn.load_state_dict(tensors)


def _in_backbone_names(state: Tensors, model: Detector, source: str) -> Tensors:
    """Rename a classifier's tensors for the model's backbone, and leave out its last layer."""
    if isinstance(model.backbone, ViTBackbone):
        return _vit_tensors(state, model.backbone)
    if isinstance(model.backbone, TimmBackbone):
        return model.backbone.tensors_from(state, source)
    if model.config.backbone.is_own:
        return state  # a user's backbone takes its own state dict

    features = {name: tensor for name, tensor in state.items() if not name.startswith("fc.")}
    return rename_tensors(features, RESNET_RULES)


def _misfit_error(faults: dict[str, str], state: Tensors, source: str) -> WeightsError:
    is_detector = any("rpn" in name for name in state)
    if is_detector:
        fix = "this is a whole detector: give it as model.weights"
    else:
        fix = "set model.backbone.depth, width and norm to the weights' own; or for a ViT or a timm model, its name"

    what = f"{source} does not fit the configured backbone: {abridge(faults.values(), 2)}"
    return WeightsError(f"{what}\n  found: {describe(state)}", "model.backbone.weights", fix)


def _vit_tensors(state: Tensors, backbone: ViTBackbone) -> Tensors:
    """Convert a pretrained ViT's state dict, from timm, DINOv2 or Transformers, into one for `backbone.vit`."""
    from timm.models.vision_transformer import checkpoint_filter_fn

    if any("embeddings.position_embeddings" in name for name in state):
        state = _from_transformers(state)
    tensors = checkpoint_filter_fn(dict(state), backbone.vit, adapt_layer_scale=True)
    # A classifier that pools before its last norm calls that `fc_norm`.
    return {name.removeprefix("fc_"): tensor for name, tensor in tensors.items() if not name.startswith(CLASSIFIER)}


def _from_transformers(state: Tensors) -> Tensors:
    tensors = rename_tensors(state, list(TRANSFORMERS_NAMES.items()))

    # Transformers has three projections where timm has one.
    for query in [name for name in tensors if ".attn.query." in name]:
        parts = [query.replace(".query.", f".{part}.") for part in ("query", "key", "value")]
        if all(part in tensors for part in parts):
            tensors[query.replace(".query.", ".qkv.")] = torch.cat([tensors.pop(part) for part in parts])
    return tensors
