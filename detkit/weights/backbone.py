"""ImageNet weights for the backbone, by timm name or from a file with timm's and torchvision's key names."""

import logging
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from torch import Tensor, nn

from detkit.errors import WeightsError, abridge
from detkit.weights.file import read_safetensors
from detkit.weights.foreign.tensors import rename
from detkit.weights.foreign.torchvision import RESNET_RULES

log = logging.getLogger(__name__)
WHERE = "model.backbone.weights"


def load_backbone(backbone: nn.Module, source: str) -> None:
    """Fill every tensor of the backbone from `source`, or refuse."""
    found = {rename(name, RESNET_RULES): tensor for name, tensor in _read(source).items() if not name.startswith("fc.")}
    wanted = {name: t for name, t in backbone.state_dict().items() if not name.endswith("num_batches_tracked")}
    misfits = [name for name, tensor in wanted.items() if name not in found or found[name].shape != tensor.shape]
    left_over = [name for name in found if name not in wanted and ".norm." not in name]
    if misfits or left_over:
        raise WeightsError(
            f"{source} does not fit the configured ResNet, at {abridge(misfits + left_over, 3)}",
            WHERE,
            "set model.backbone.depth, width and norm to the weights' own, or choose weights of a plain ResNet",
        )
    if "stem.norm.running_mean" in found and "stem.norm.running_mean" not in wanted:
        log.warning("%s was trained with BatchNorm; under GroupNorm its features have to be relearnt", source)
    backbone.load_state_dict({name: found[name] for name in wanted}, strict=False)


def _read(source: str) -> dict[str, Tensor]:
    path = Path(source).expanduser()
    if not path.is_file() and source.startswith("timm/"):
        try:
            path = Path(hf_hub_download(source, "model.safetensors"))
        except Exception as error:
            raise WeightsError(f"{source} cannot be downloaded: {error}", WHERE, "check the name") from None
    return read_safetensors(path)[0] if path.suffix == ".safetensors" else torch.load(path, weights_only=True)
