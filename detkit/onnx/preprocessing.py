"""Resizing and padding, as the graphs do them.

ONNX has an antialiased Resize, but OpenVINO ignores that attribute. It also narrows float64 to
float32. So the filter is written out here, and all positions are integers.
"""

from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from detkit.config.model import InputConfig
from detkit.data.loading.collate import padded
from detkit.models.layers import inside_images
from detkit.onnx.shape import FixedShape
from detkit.structures.batch import Detections
from detkit.structures.boxes import clip

LONGEST_LISTED_SIDE = 16384  # a longer one's size may be a pixel off, where `_ResizedSize` needs its table
DIGIT = 2**11


class Preprocessing(nn.Module):
    """Does what `resize` and `collate` do to one image."""

    def __init__(self, config: InputConfig) -> None:
        super().__init__()
        self.like_pillow = config.resize == "pillow"
        self.resized_size = _ResizedSize(config)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """uint8 [H, W, bands] -> float32 [1, rows, columns, bands], its size without padding, and H and W."""
        size = torch.tensor(image.shape[:2])
        resized = self.resized_size(size)
        height, width = resized.tolist()
        torch._check(height >= 1)
        torch._check(width >= 1)
        return _padded(_resized(image, height, width, self.like_pillow)[None]), resized, size


def zoomed(images: Tensor, sizes: Tensor, shape: FixedShape, config: InputConfig) -> tuple[Tensor, Tensor]:
    """A fixed file's `images` [B, H, W, bands] and `sizes` [B, 2] as its detector takes them: resized and padded."""
    pixels = images.float()  # TensorRT takes uint8 only as an input
    if shape.zoom == 1:
        return _padded(pixels), sizes.long()

    # One more band tells how much of each new pixel comes from the image, so that the padding does not tint its edge.
    is_inside = inside_images(pixels, sizes.long()).permute(0, 2, 3, 1).float()
    with_cover = torch.cat([pixels * is_inside, 255 * is_inside], 3)
    resized = torch.stack([_resized(image, *shape.network_size, config.resize == "pillow") for image in with_cover])
    pixels = resized[..., :-1] * 255 / resized[..., -1:].clamp(min=1)

    new_sizes = (sizes.float() * _zoom_factors(shape) + 0.5).floor().clamp(min=1)
    return _padded(pixels), new_sizes.long()


def unzoomed(detections: Detections, sizes: Tensor, shape: FixedShape) -> Detections:
    """The detections in `zoomed` images, in the pixels of the file's input."""
    return detections if shape.zoom == 1 else scaled(detections, 1 / _zoom_factors(shape), sizes)


def scaled(detections: Detections, factors: Tensor, sizes: Tensor) -> Detections:
    """Multiply heights and widths by `factors` [2], and clip the boxes to images of `sizes` [B, 2]."""
    along_x_and_y = factors.flip(0)
    boxes = clip(detections.boxes * along_x_and_y.repeat(2), sizes)
    keypoints = detections.keypoints
    if keypoints is not None:
        keypoints = keypoints * F.pad(along_x_and_y, (0, 1), value=1)
    return replace(detections, boxes=boxes, keypoints=keypoints)


def _zoom_factors(shape: FixedShape) -> Tensor:
    """The zoom of the height and of the width, which rounding makes differ."""
    height, width = shape.network_size
    return torch.tensor([height / shape.height, width / shape.width])


def _resized(image: Tensor, height: int, width: int, like_pillow: bool) -> Tensor:
    """[H, W, bands] -> float32 [height, width, bands], in whole numbers."""
    old_height, old_width, bands = image.shape
    # Each pass mixes whole rows, which is quick. Pillow resizes the width first, too.
    columns = image.flatten(1).T.reshape(old_width, -1)  # [W, bands * H]
    columns = _resampled(columns, width, like_pillow)
    rows = columns.view(width * bands, old_height).T  # [H, width * bands]
    rows = _resampled(rows, height, like_pillow)
    return (rows + 0.5).floor().view(height, width, bands)


def _padded(images: Tensor) -> Tensor:
    _, height, width, _ = images.shape
    padded_height, padded_width = padded((height, width))
    return F.pad(images, (0, 0, 0, padded_width - width, 0, padded_height - height))


class _ResizedSize(nn.Module):
    """`resized_size` in integers: the scale is the fraction `limit / span`.

    Where a side comes out exactly on a step of the rounding, float64 can fall just short of it, as
    `int(n * (800 / n))` is 799 for some n. That is torchvision's result and detkit's, so it is kept.
    """

    limits: Tensor  # int64 [2]: for the short side and the long one
    shortfalls: Tensor  # float32 [2, spans]: as `_shortfall` gives them, for each limit and span

    def __init__(self, config: InputConfig) -> None:
        super().__init__()
        self.rounds_down = config.resize == "torchvision"
        self.fixed_span = None
        if config.tiles:
            scale = Fraction(config.tiles.scale).limit_denominator(10_000)
            self.fixed_span = scale.denominator
            limits = [scale.numerator] * 2
            shortfalls = [[_shortfall(config.tiles.scale, scale)]] * 2
        else:
            limits = [config.short_side, config.max_side]
            spans = range(1, LONGEST_LISTED_SIDE + 1)
            shortfalls = [[_shortfall(limit / span, Fraction(limit, span)) for span in spans] for limit in limits]
        self.register_buffer("limits", torch.tensor(limits))
        self.register_buffer("shortfalls", torch.tensor(shortfalls))

    def forward(self, size: Tensor) -> Tensor:
        """Height and width, int64 [2] -> those after resizing."""
        spans = torch.stack([size.min(), size.max()]).clamp(min=1)
        if self.fixed_span:
            spans = torch.full((2,), self.fixed_span)
        listed = spans.clamp(max=self.shortfalls.shape[1]) - 1
        shortfalls = self.shortfalls.gather(1, listed[:, None])[:, 0]

        # The smaller of the two scales wins. If they are equal, so are their floats.
        short_wins = self.limits[0] * spans[1] <= self.limits[1] * spans[0]
        limit = torch.where(short_wins, self.limits[0], self.limits[1])
        span = torch.where(short_wins, spans[0], spans[1])
        shortfall = torch.where(short_wins, shortfalls[0], shortfalls[1])

        halves = 2 * size * limit // span  # the new sides, in whole half pixels
        rounded_halves = halves if self.rounds_down else halves + 1
        is_on_step = (halves * span == 2 * size * limit) & (rounded_halves % 2 == 0)

        # A product is rounded to the float below it if it lacks more than half of the gap to that.
        powers = 2 ** torch.arange(24)
        power_below = torch.where(powers < halves[:, None], powers, 0).amax(1)
        falls_short = is_on_step & (halves * shortfall > power_below * 1.000001)
        return (rounded_halves // 2 - falls_short.long()).clamp(min=1)


def _shortfall(rounded: float, exact: Fraction) -> float:
    """By what share a float64 is less than the fraction that it stands for, in units of 2 ** -53."""
    return float((1 - Fraction(rounded) / exact) * 2**53)


def _resampled(rows: Tensor, count: int, like_pillow: bool) -> Tensor:
    """Interpolate linearly along the first axis: [N, M] -> float32 [count, M].

    Pillow antialiases: the triangle that weighs the rows widens by the factor that they shrink by.
    """
    old_count = rows.shape[0]
    # In these units, an old row is 2 * count long and a new one is 2 * old_count.
    pitch = 2 * count
    radius: Any = 2 * torch.sym_max(old_count, count) if like_pillow else pitch
    centres = (2 * torch.arange(count)[:, None] + 1) * old_count

    taps = (2 * radius + pitch - 1) // pitch
    first = (centres - radius + count).clamp(min=0) // pitch
    index = first + torch.arange(taps)  # [count, taps]
    distances = (index * pitch + count - centres).abs()
    weights = (radius - distances).clamp(min=0) * (index < old_count)

    tapped = F.embedding(index.clamp(max=old_count - 1), rows).float()  # [count, taps, M]
    if like_pillow:
        return _mean_as_pillow(tapped, weights)
    shares = weights / weights.sum(1, keepdim=True)
    return torch.bmm(shares[:, None], tapped).flatten(1)


def _mean_as_pillow(tapped: Tensor, weights: Tensor) -> Tensor:
    """The mean of bytes [count, taps, M] by whole `weights` [count, taps], as the very bytes of Pillow's.

    Pillow gives each tap's share 22 bits. A product with a byte would not fit into float32's 24, so the
    share is taken as two digits of 11.
    """
    total = weights.sum(1, keepdim=True)
    high = (weights / total * DIGIT).long()
    low = ((weights * DIGIT - high * total) / total * DIGIT + 0.5).floor()
    sums = torch.bmm(torch.stack([high.float(), low], 1), tapped)
    carried = sums[:, 0] + (sums[:, 1] / DIGIT).floor()
    return (carried / DIGIT + 0.5).floor()
