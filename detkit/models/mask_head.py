"""The RoI head that draws each object's mask."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detkit.config.model import MaskHeadConfig, RoiAlignConfig
from detkit.models.box_head import Rois
from detkit.models.layers import ConvStack, predictor
from detkit.models.losses import masked_mean
from detkit.models.pooler import Pooler
from detkit.ops.bilinear import Grid
from detkit.ops.forms import Ops
from detkit.structures.batch import Batch, Detections
from detkit.structures.boxes import take
from detkit.structures.pyramid import Pyramid

# cuDNN plans each new shape afresh, so on a GPU the number of RoIs is rounded up to a multiple of this.
GPU_ROI_STEP = 64


class MaskHead(nn.Module):
    def __init__(
        self, config: MaskHeadConfig, roi_align: RoiAlignConfig, channels: int, classes: int, ops: Ops
    ) -> None:
        super().__init__()
        self.config, self.size, self.ops = config, 2 * config.pool_size, ops
        self.pooler = Pooler(roi_align, config.pool_size, ops)
        self.convs = ConvStack(config.convs, channels, config.channels, config.norm)
        width = config.upsample_channels or config.channels
        self.upsample = nn.ConvTranspose2d(self.convs.channels, width, 2, stride=2)
        nn.init.kaiming_normal_(self.upsample.weight, mode="fan_out", nonlinearity="relu")
        self.predictor = predictor(width, classes, std=0.001)

    def forward(self, pyramid: Pyramid, rois: Rois, batch: Batch) -> dict[str, Tensor]:
        """The mask loss, on the positive RoIs whose object has a mask."""
        masks = batch.targets.masks
        windows = take(masks.windows, rois.objects)
        wanted = rois.samples.positive & (windows[..., 3] > 0)
        image, slot = _compact(wanted)
        boxes = rois.boxes[image, slot]
        labels = batch.targets.labels[image, rois.objects[image, slot]]
        logits = self._predict(pyramid, boxes, image, labels)

        exact = self.config.targets == "exact"
        grid = Grid(self.size, self.size, sampling_ratio=2 if exact else 0, aligned=exact)
        cover = self.ops.crop_masks(masks.pixels, windows[image, slot], batch.sizes[image], boxes, grid)
        errors = F.binary_cross_entropy_with_logits(logits, cover, reduction="none")
        return {"mask": masked_mean(errors.mean((1, 2)), wanted[image, slot])}

    def detect(self, pyramid: Pyramid, detections: Detections) -> Tensor:
        """Each detection's mask as probabilities [B, D, M, M]."""
        image, slot = _compact(detections.valid)
        logits = self._predict(pyramid, detections.boxes[image, slot], image, detections.labels[image, slot])
        masks = logits.new_zeros(*detections.valid.shape, self.size, self.size)
        return masks.index_put_((image, slot), logits.sigmoid())

    def _predict(self, pyramid: Pyramid, boxes: Tensor, image: Tensor, labels: Tensor) -> Tensor:
        """Logits [R, M, M] in float32, of each box's own class alone."""
        features = self.convs(self.pooler(pyramid, boxes, image)).permute(0, 2, 3, 1)
        count, side = features.shape[:2]
        # The upsampling's kernels do not overlap, so it is a matrix product, which gives each cell its 2 x 2 pixels.
        assert self.upsample.bias is not None
        kernel = self.upsample.weight.permute(2, 3, 1, 0).flatten(0, 2)
        pixels = F.linear(features.flatten(0, 2), kernel, self.upsample.bias.repeat(4)).relu_()
        weight, bias = self.predictor.weight.index_select(0, labels), self.predictor.bias.index_select(0, labels)
        logits = torch.baddbmm(bias[:, None, None], weight[:, None], pixels.view(count, self.size**2, -1).mT)
        return logits.view(count, side, side, 2, 2).transpose(2, 3).reshape(count, self.size, self.size).float()


def _compact(wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The image and slot of everything `wanted` [B, S], then of a few others that round the number up.

    This is the one place where a training step waits for the GPU: running the head on every slot would be
    slower. The result is never empty, so every parameter gets a gradient at every step.
    """
    count = torch.sym_max(wanted.sum().item(), 1)  # in a form that ONNX export can trace
    if wanted.is_cuda:
        count = -(-count // GPU_ROI_STEP) * GPU_ROI_STEP
    order = wanted.flatten().to(torch.uint8).argsort(descending=True, stable=True)[:count]
    return order // wanted.shape[1], order % wanted.shape[1]
