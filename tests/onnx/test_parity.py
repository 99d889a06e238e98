"""Each thing that an export or the manual spells out anew, against detkit's or PyTorch's own."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from detkit.config.model import InputConfig
from detkit.data.images.scaling import resized_size
from detkit.data.loading.collate import collate
from detkit.data.transforms.geometry import resize
from detkit.inference.paste import GridMask
from detkit.onnx.backend import OnnxRuntime, OpenVino
from detkit.onnx.ops import BicubicAsProducts, OnnxOps
from detkit.onnx.preprocessing import Preprocessing
from detkit.onnx.shape import FixedShape
from detkit.onnx.tracing import trace, trace_preprocessing
from detkit.ops.bilinear import Grid
from detkit.ops.dispatch import Ops
from detkit.structures.instances import Instances, Sample
from detkit.structures.pyramid import Pyramid
from tests.onnx.manual import manual_functions

INPUTS = [{}, {"resize": "torchvision"}, {"tiles": {"scale": 0.7}}, {"channels": 5}]


def assert_prepares_as_detkit(prepare, config):
    random = np.random.default_rng(0)
    # 96 / 47 * 47 is just under 96 in float64.
    for size in [(1, 1), (96, 128), (3, 700), (47, 60), (900, 1300), *random.integers(20, 400, (20, 2)).tolist()]:
        image = random.integers(0, 256, (*size, config.bands), np.uint8)
        expected = collate([resize(Sample("", image, Instances.of()), config)], classes=0)
        padded, resized = prepare(image)
        assert [resized.tolist()] == expected.sizes.tolist()
        difference = np.abs(np.asarray(padded) - expected.images.numpy())
        if config.resize == "pillow":
            assert difference.max() <= 1 and difference.mean() < 1e-4
        else:  # OpenCV has its own rounding
            assert difference.max() <= 1 and difference.mean() < 0.2


@pytest.mark.parametrize("settings", INPUTS)
def test_the_preprocessing_is_detkits(settings):
    config = InputConfig(short_side=96, max_side=160, **settings)
    preprocessing = Preprocessing(config)
    assert_prepares_as_detkit(lambda image: preprocessing(torch.from_numpy(image))[:2], config)

    for size in np.random.default_rng(0).integers(1, 700, (600, 2)).tolist():
        assert tuple(preprocessing.resized_size(torch.tensor(size)).tolist()) == resized_size(size, config)


@pytest.mark.slow
@pytest.mark.parametrize("settings", INPUTS[:2])
def test_both_runtimes_prepare_the_same(settings):
    config = InputConfig(short_side=96, max_side=160, **settings)
    graph = trace_preprocessing(Preprocessing(config), config.bands)
    for runtime in (OnnxRuntime(graph), OpenVino(graph)):
        assert_prepares_as_detkit(lambda image, run=runtime: list(run({"image": image}).values())[:2], config)


@pytest.mark.parametrize("antialias", [False, True])
def test_bicubic_products_are_bicubic_resizing(antialias):
    maps = torch.randn(2, 3, 14, 9, generator=torch.Generator().manual_seed(0))
    for size in [(14, 9), (1, 2), (5, 31), (37, 4)]:
        with BicubicAsProducts(), torch.profiler.profile() as profile:
            resized = F.interpolate(maps, size, mode="bicubic", antialias=antialias)
        assert not any("upsample" in event.name for event in profile.events())
        expected = F.interpolate(maps, size, mode="bicubic", antialias=antialias)
        torch.testing.assert_close(resized, expected, atol=2e-5, rtol=0)


class FlatteningHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.whole, self.each_cell = nn.Linear(3 * 2 * 5, 4), nn.Linear(5, 4)

    def forward(self, maps):
        flat, cells = maps.permute(0, 2, 3, 1).flatten(1), (maps + 1).permute(0, 2, 3, 1).flatten(0, 2)
        return self.whole(flat), self.each_cell(cells)


@pytest.mark.slow
def test_a_flattening_needs_no_transpose_and_gives_the_same():
    torch.manual_seed(0)
    head, maps = FlatteningHead(), torch.randn(6, 5, 3, 2)
    graph = trace(head, {"maps": maps}, ["whole", "each_cell"])
    assert [node.op_type for node in graph.graph.node].count("Transpose") == 1
    for output, due in zip(OnnxRuntime(graph)({"maps": maps.numpy()}).values(), head(maps), strict=True):
        torch.testing.assert_close(torch.from_numpy(output), due.detach())


class PoolingAndNms(nn.Module):
    def __init__(self, ops):
        super().__init__()
        self.ops = ops

    def forward(self, features, boxes, image, level, valid):
        maps = [features[:, :, ::step, ::step] for step in (1, 2, 4)]
        pyramid = Pyramid.of(maps, [1 / 4, 1 / 8, 1 / 16])
        grids = (Grid(7, 7, 2, True), Grid(3, 5, 0, True), Grid(7, 7, 2, False))
        pooled = [self.ops.pool_rois(pyramid, boxes, image, level, grid) for grid in grids]
        return *pooled, self.ops.batched_nms(boxes.view(*valid.shape, 4), valid, 0.3)


@pytest.mark.slow
def test_onnx_ops_are_detkits_also_at_the_borders_and_for_nothing():
    torch.manual_seed(0)
    limits = torch.tensor([96.0, 64.0])
    corners = torch.rand(120, 2) * 1.4 * limits - 0.3 * limits
    starts = corners.clamp(min=torch.zeros(2), max=limits - 17)
    boxes = torch.cat([starts, torch.minimum(starts + 17 + 40 * torch.rand(120, 2), limits)], 1)
    level = torch.randint(3, (120,))
    boxes[:2] = torch.tensor([[0, 0, 1, 1], [95, 63, 96, 64]])  # less than a cell
    level[:2] = 0
    inputs = {"features": torch.randn(2, 8, 16, 24), "boxes": boxes, "image": torch.randint(2, (120,)), "level": level}

    some = torch.rand(4, 30) < torch.tensor([[0.8], [0], [1], [0.2]])
    graph = trace(PoolingAndNms(OnnxOps()), inputs | {"valid": some}, ["aligned", "adaptive", "unaligned", "kept"])
    for runtime in (OnnxRuntime(graph), OpenVino(graph)):
        for valid in (some, torch.zeros_like(some)):
            given = inputs | {"valid": valid}
            outputs = runtime({name: tensor.numpy() for name, tensor in given.items()})
            expected = PoolingAndNms(Ops("portable"))(**given)
            for output, due in zip(outputs.values(), expected, strict=True):
                torch.testing.assert_close(torch.from_numpy(output), due, atol=1e-4, rtol=0)


@pytest.mark.parametrize("style", ["pillow", "torchvision"])
def test_the_manual_fits_an_image_as_detkit_does(style):
    random = np.random.default_rng(0)
    manual_resize = manual_functions()["resize"]
    for size in [(1, 900), (120, 160), *random.integers(5, 700, (20, 2)).tolist()]:
        image = random.integers(0, 256, (*size, 3), np.uint8)
        batch = FixedShape(1, 120, 160).batch_of([image], InputConfig(resize=style))
        height, width = batch.sizes[0]
        fitted = manual_resize(image, min(120 / size[0], 160 / size[1]), style)
        np.testing.assert_array_equal(fitted, batch.images[0, :height, :width])


@pytest.mark.parametrize("style", ["exact", "torchvision"])
def test_the_manual_pastes_as_detkit_does(style):
    random = np.random.default_rng(0)
    weights = manual_functions()["paste_weights"]
    for _ in range(50):
        grid = random.random((28, 28), np.float32)
        box = np.sort(random.uniform(-20, 120, (2, 2)), axis=0).clip([[0], [2]], [[98], [100]]).ravel().astype("f")
        mask = weights(box[1], box[3], 100, 28, style) @ grid @ weights(box[0], box[2], 100, 28, style).T >= 0.5
        assert (mask != GridMask(grid, box, (100, 100), style)().to_array((100, 100))).sum() <= 1
