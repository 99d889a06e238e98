"""Any timm model with feature maps, as a backbone.

Importing timm takes seconds, so it is imported only here, inside the functions that use it.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detkit.config.features import PYRAMID_STRIDES, TimmConfig
from detkit.errors import ConfigError, WeightsError, abridge, suggest
from detkit.models.custom_parts import checking, used_parameters
from detkit.quiet import quiet

STRIDES = PYRAMID_STRIDES[:4]
# The arguments that let a transformer take images of any size. Each family accepts one of these
# sets, and convolutional networks only the empty one.
ANY_SIZE_OPTIONS: tuple[dict[str, Any], ...] = (
    {"dynamic_img_size": True, "dynamic_img_pad": True},
    {"strict_img_size": False},
    {},
)


class TimmBackbone(nn.Module):
    """The timm model that `config.name` names, as a backbone for images of `inputs` channels.

    For each of the strides 4, 8, 16 and 32 it takes the model's nearest feature map, and resizes it
    if the model has none of that stride.
    """

    def __init__(self, config: TimmConfig, inputs: int) -> None:
        super().__init__()
        self.config = config
        self.inputs = inputs
        self.body = self._create(inputs)

        body_strides = self.body.feature_info.reduction()
        self._chosen = [_nearest_map(body_strides, stride) for stride in STRIDES]
        self._is_channels_last = getattr(self.body, "output_fmt", None) == "NHWC"
        self._freeze_early_stages(body_strides)

    def forward(self, images: Tensor) -> list[Tensor]:
        """[B, C, H, W] -> the four feature maps, at strides 4, 8, 16 and 32."""
        height, width = images.shape[2:]
        body_maps = self.body(images)

        maps = []
        for index, stride in zip(self._chosen, STRIDES, strict=True):
            feature = body_maps[index]
            if self._is_channels_last:
                feature = feature.permute(0, 3, 1, 2)
            size = (height // stride, width // stride)
            if feature.shape[2:] != size:
                feature = F.interpolate(feature, size, mode="bilinear")
            maps.append(feature)
        return maps

    def tensors_from(self, state: dict[str, Tensor], source: str) -> dict[str, Tensor]:
        """Convert a timm classifier's state dict into one for this backbone, with an RGB stem.

        Raises a WeightsError that names `source` if the state dict does not fit.
        """
        # Only timm knows how to rename and reshape a classifier's tensors for a feature model, and
        # it does so only while it creates one. It then loads leniently and returns no missing keys,
        # so a layer that the file lacks would silently stay random. Loading into two models shows
        # such layers: their random values differ.
        try:
            tensors = self._load_through_timm(state)
            second_try = self._load_through_timm(state)
        except (RuntimeError, KeyError) as error:
            raise self._misfit_error(source, str(error)) from None

        missing = [name for name in tensors if not torch.equal(tensors[name], second_try[name])]
        if missing:
            raise self._misfit_error(source, f"it has nothing for {abridge(missing, 3)}")
        return {f"body.{name}": tensor for name, tensor in tensors.items()}

    def _load_through_timm(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Have timm load `state` into a new feature model, and return that model's state dict."""
        overlay = {"state_dict": dict(state)}  # a copy, because timm removes the classifier from it
        with quiet("timm"):  # it warns of the classifier's tensors, which a backbone never uses
            body = self._create(3, pretrained=True, pretrained_cfg_overlay=overlay)
        return dict(body.state_dict())

    def _misfit_error(self, source: str, reason: str) -> WeightsError:
        one_line = " ".join(reason.split())
        what = f"{source} does not fit {self.config.name}: {one_line[:300]}"
        return WeightsError(what, "model.backbone.weights", "give that timm model's own weights")

    def _freeze_early_stages(self, body_strides: list[int]) -> None:
        """Freeze the parameters that feed the maps up to stride `2 ** frozen_stages`.

        timm's families name their stages differently, so a test input finds these parameters.
        """
        last_frozen_stride = 2**self.config.frozen_stages
        with checking(self, "model.backbone.name"):
            maps = self.body(torch.zeros(1, self.inputs, 64, 96))
            with_strides = zip(maps, body_strides, strict=True)
            early = [feature for feature, stride in with_strides if stride <= last_frozen_stride]
            for parameter in used_parameters(self.body, early):
                parameter.requires_grad_(False)

    def _create(self, inputs: int, **options: Any) -> Any:
        """Create timm's feature model, with the first of ANY_SIZE_OPTIONS that it accepts."""
        import timm
        from timm.layers import freeze_batch_norm_2d

        name = self.config.name
        pretrained_config(name)  # refuses an unknown name, and suggests a known one
        options |= {"features_only": True, "in_chans": inputs}
        if self.config.drop_path:
            options["drop_path_rate"] = self.config.drop_path

        failure = ""
        for any_size in ANY_SIZE_OPTIONS:
            try:
                body = timm.create_model(name, **any_size, **options)
                return freeze_batch_norm_2d(body) if self.config.norm == "frozen_bn" else body
            except TypeError as error:  # this family does not know these arguments
                failure = str(error)
            except (RuntimeError, AssertionError, AttributeError) as error:
                if options.get("pretrained"):
                    raise  # the model was created once before, so the weights are at fault
                failure = str(error)

        what = f"timm's {name} gives no feature maps: {failure}"
        raise ConfigError(what, "model.backbone.name", "choose another model")


def pretrained_config(name: str) -> dict[str, Any]:
    """Look up timm's `pretrained_cfg` for a model, with keys such as `mean`, `std` and `hf_hub_id`.

    It is empty if timm has none for that model. Raises a ConfigError for an unknown name or tag.
    """
    import timm

    try:
        if timm.is_model(name):
            config = timm.get_pretrained_cfg(name)
            return config.to_dict() if config else {}
    except RuntimeError:  # an unknown tag
        pass

    architecture = name.partition(".")[0]
    known = timm.list_models() + timm.list_pretrained(f"{architecture}.*")
    raise ConfigError(f"timm has no model {name!r}", "model.backbone.name", suggest(name, known))


def _nearest_map(body_strides: list[int], stride: int) -> int:
    """Find the index of the map whose stride is nearest by ratio. The deepest wins a tie."""
    distances = [abs(math.log(body_stride / stride)) for body_stride in body_strides]
    deepest_first = reversed(range(len(distances)))
    return min(deepest_first, key=lambda index: distances[index])
