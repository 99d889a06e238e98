"""Checks one real training step on the device against the plainest one on the CPU."""

import math

import torch
from torch import Tensor

from detkit.config.load import load_config
from detkit.data.interop.tensor_lists import as_sample
from detkit.data.loading.collate import collate
from detkit.engine.train_step import StepSettings, TrainStep
from detkit.errors import DetkitError
from detkit.fast.precision import device_precision
from detkit.ops.selftest.comparison import CPU
from detkit.ops.selftest.examples import Scene, random_boxes
from detkit.structures.batch import Batch
from detkit.structures.category import Category
from detkit.weights.build import initial_model

LEARNING_RATE = 1e-3
PLAINEST = ["ops=portable", "model.rpn.sparse_backward=false"]


def check_step(device: torch.device, scene: Scene) -> str:
    """Compare a step's losses and gradient norm with the CPU's, in float32 and in training's type.

    The anchors, proposals and RoIs are as many as `scene` says. The network is narrow, so that the
    CPU keeps up.
    """
    batch = _draw_batch(scene)
    expected = _run_step(batch, scene, CPU, "fp32", PLAINEST)
    for precision in {"fp32", device_precision(device)}:
        found = _run_step(batch, scene, device, precision, overrides=[])
        for name, value in expected.items():
            if not _is_close(name, found[name], value):
                what = f"in {precision}, {name} is {found[name]:.4g}, but {value:.4g} on the CPU"
                raise DetkitError(what)

    size = f"{scene.anchors:,} anchors and {scene.proposals} proposals"
    return f"losses and gradient agree with the CPU's, on {size}"


def _is_close(name: str, found: float, expected: float) -> bool:
    # Rounding swaps a few proposals of nearly equal score, so other RoIs are sampled. It changes no
    # sampled anchor, so the RPN's losses must agree more closely.
    if "rpn" in name:
        return math.isclose(found, expected, rel_tol=0.02)
    return math.isclose(found, expected, rel_tol=0.2, abs_tol=0.05)


def _run_step(
    batch: Batch, scene: Scene, device: torch.device, precision: str, overrides: list[str]
) -> dict[str, float]:
    """Train a new model for one step. Returns its losses and its gradient's norm, by name."""
    sizes = [
        f"model.rpn.train_proposals={{per_level: {scene.proposals}, per_image: {scene.proposals}}}",
        f"model.box_head.samples={scene.rois}",
    ]
    config = load_config("quickstart", [*sizes, *overrides])
    model = initial_model(config, [Category(1, "box")], None).to(device)
    train_step = TrainStep(model, StepSettings(config.train, precision))
    train_step.loss_scaler.value.fill_(1)  # float16 may overflow at a first step, which is no fault

    outputs = train_step([batch.to(device)], LEARNING_RATE)
    metrics = {name: float(value) for name, value in outputs.items()}
    del metrics["overflow"]
    was_skipped = metrics.pop("skipped")
    if was_skipped or not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise DetkitError(f"in {precision} on {device}, the step is not finite: {metrics}")
    return metrics


def _draw_batch(scene: Scene) -> Batch:
    """A batch of coloured rectangles on noise, with their boxes and masks."""
    generator = torch.Generator().manual_seed(0)
    shape = (scene.images, 3, scene.height, scene.width)
    images = torch.randint(64, shape, generator=generator, dtype=torch.uint8)
    all_boxes = random_boxes(scene, scene.objects, generator).long()

    samples = []
    for index, (image, boxes) in enumerate(zip(images, all_boxes, strict=True)):
        masks = _draw_rectangles(image, boxes, generator)
        target = {"boxes": boxes, "labels": torch.ones(len(boxes)), "masks": masks}
        samples.append(as_sample(image, target, 2, f"image {index}"))
    return collate(samples, 1, seed=0)


def _draw_rectangles(image: Tensor, boxes: Tensor, generator: torch.Generator) -> Tensor:
    """Colour each box [G, 4] in an image [3, H, W]. Returns their masks, bool [G, H, W]."""
    masks = torch.zeros(len(boxes), *image.shape[1:], dtype=torch.bool)
    for mask, (x0, y0, x1, y1) in zip(masks, boxes.tolist(), strict=True):
        colour = torch.randint(192, (3, 1, 1), generator=generator, dtype=torch.uint8)
        image[:, y0:y1, x0:x1] += colour
        mask[y0:y1, x0:x1] = True
    return masks
