"""A plain vision transformer from timm, such as DINOv2, as a backbone."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detkit.config.features import ViTConfig
from detkit.errors import ConfigError
from detkit.models.backbone.timm_backbone import pretrained_config
from detkit.models.backbone.vit_adapter import ViTAdapter
from detkit.models.gradient_checkpointing import no_grad_while_frozen
from detkit.ops.cpu.attention import fast_attention

STAGES = 4  # the blocks count as this many stages of equal length


class ViTBackbone(nn.Module):
    """The ViT that `config.name` names, for images of `inputs` channels, and an adapter for it.

    `config.frozen_stages` counts the patch embedding as the first stage, and each quarter of the
    blocks as one more. `self.channels` lists the channels of the four feature maps.
    """

    def __init__(self, config: ViTConfig, inputs: int) -> None:
        super().__init__()
        self.vit = _create_vit(config, inputs)
        self.adapter = ViTAdapter(config, inputs, STAGES * self.vit.embed_dim)
        self.channels = self.adapter.channels
        self.token_stride = config.token_stride
        self.probe_channels: int = self.vit.embed_dim if config.linear_probe else 0

        depth = len(self.vit.blocks)
        self._stage_bounds = [round(depth * stage / STAGES) for stage in range(STAGES + 1)]
        self.frozen_stages = config.frozen_stages
        self._freeze()

    def forward(self, images: Tensor) -> list[Tensor]:
        """[B, C, H, W] -> the four feature maps, at strides 4, 8, 16 and 32; and for a probe, the last tokens."""
        stages = self.stage_outputs(images)
        maps: list[Tensor] = self.adapter(images, torch.cat(stages, 1))
        return [*maps, stages[-1]] if self.probe_channels else maps

    def stage_outputs(self, images: Tensor) -> list[Tensor]:
        """[B, C, H, W] -> each stage's patch tokens after the final norm, [B, D, rows, columns]."""
        grid = (images.shape[0], *self._grid(images), self.vit.embed_dim)

        frozen = self.frozen_part(images)
        tokens = frozen[0] if frozen else self._embed(images)
        outputs = []
        for stage in range(1, STAGES + 1):
            tokens = frozen[stage] if stage < len(frozen) else self._run_stage(stage, tokens)
            normed = self.vit.norm(tokens[:, self.vit.num_prefix_tokens :])
            outputs.append(normed.view(grid).permute(0, 3, 1, 2))
        return outputs

    def frozen_part(self, images: Tensor) -> list[Tensor]:
        """Run the frozen embedding and blocks on images [B, C, H, W], without gradients.

        Returns the tokens [B, N, D] after each of the `frozen_stages`, which training does not
        change. They come before the final norm, because that learns unless every block is frozen.
        """
        if self.frozen_stages == 0:
            return []

        blocks = list(self.vit.blocks)[: self._stage_bounds[self.frozen_stages - 1]]
        with no_grad_while_frozen(self.vit.patch_embed, *blocks), fast_attention(images.device):
            tokens = [self._embed(images)]
            for stage in range(1, self.frozen_stages):
                tokens.append(self._run_stage(stage, tokens[-1]))
        return tokens

    def depths(self) -> dict[nn.Parameter, int]:
        """For each pretrained parameter, count the ViT's blocks that come after it."""
        cnn = self.adapter.cnn
        return self._vit_depths() | dict.fromkeys(cnn.parameters() if cnn else (), 0)

    def _vit_depths(self) -> dict[nn.Parameter, int]:
        blocks = self.vit.blocks
        depths = dict.fromkeys(self.vit.parameters(), len(blocks))  # the embeddings'
        for depth, block in enumerate(reversed(blocks)):
            depths |= dict.fromkeys(block.parameters(), depth)
        return depths | dict.fromkeys(self.vit.norm.parameters(), 0)

    def _grid(self, images: Tensor) -> list[int]:
        """The rows and columns of the patches of images [B, C, H, W]."""
        stride = self.token_stride
        return [(side + stride // 2) // stride for side in images.shape[2:]]

    def _run_stage(self, stage: int, tokens: Tensor) -> Tensor:
        """Run the blocks of stage 1 to 4 on tokens [B, N, D]."""
        for index in range(self._stage_bounds[stage - 1], self._stage_bounds[stage]):
            tokens = self.vit.blocks[index](tokens)
        return tokens

    def _embed(self, images: Tensor) -> Tensor:
        """[B, C, H, W] -> the first block's input [B, N, D]."""
        return self.vit.norm_pre(self._tokens(self._embed_patches(images)))

    def _embed_patches(self, images: Tensor) -> Tensor:
        """[B, C, H, W] -> [B, D, rows, columns]."""
        # The image is scaled so that a patch, of 14 pixels in DINOv2, covers `token_stride` of the original's.
        # Unlike a resized kernel, that leaves the pretrained network exactly as it was.
        patch, _ = self.vit.patch_embed.patch_size
        if not patch == self.token_stride == 16:
            images = F.interpolate(images, [count * patch for count in self._grid(images)], mode="bilinear")
        return self.vit.patch_embed.proj(images)

    def _tokens(self, patches: Tensor) -> Tensor:
        """Add positions to the patches [B, D, h, w], and put the class token and registers first.

        timm's own way antialiases the positions, which only some ONNX runtimes can do.
        """
        vit = self.vit
        positioned_prefix = 0 if vit.no_embed_class else vit.num_prefix_tokens
        table = vit.pos_embed[:, positioned_prefix:].unflatten(1, vit.patch_embed.grid_size).permute(0, 3, 1, 2)
        positions = F.interpolate(table, patches.shape[2:], mode="bicubic")
        tokens = (patches + positions).flatten(2).mT
        if not vit.num_prefix_tokens:
            return tokens

        prefix = torch.cat([token for token in (vit.cls_token, vit.reg_token) if token is not None], 1)
        if positioned_prefix:
            prefix = prefix + vit.pos_embed[:, :positioned_prefix]
        return torch.cat([prefix.expand(tokens.shape[0], -1, -1), tokens], 1)

    def _freeze(self) -> None:
        """No gradient is computed for the frozen blocks, so they cost a third of the others."""
        if self.frozen_stages == 0:
            return
        trained_blocks = len(self.vit.blocks) - self._stage_bounds[self.frozen_stages - 1]
        for parameter, depth in self._vit_depths().items():
            parameter.requires_grad_(depth < trained_blocks)


def _create_vit(config: ViTConfig, inputs: int) -> Any:
    """Create timm's model, without its classifier."""
    import timm  # only now, because that takes seconds
    from timm.layers import PatchEmbed
    from timm.models import VisionTransformer

    name = config.name
    pretrained_config(name)  # refuses an unknown name, and suggests a known one
    architecture = name.partition(".")[0]
    if architecture in timm.list_models(module=["vision_transformer", "deit"], exclude_filters="*distilled*"):
        options: dict[str, Any] = {"num_classes": 0, "global_pool": "", "fc_norm": False}
        vit = timm.create_model(name, in_chans=inputs, drop_path_rate=config.drop_path, **options)
        if type(vit) is VisionTransformer and type(vit.patch_embed) is PatchEmbed and vit.pos_embed is not None:
            return vit

    fix = "choose one like vit_small_patch14_dinov2, or set model.backbone.type=timm"
    raise ConfigError(f"timm's {name} is not a plain ViT with a position table", "model.backbone.name", fix)
