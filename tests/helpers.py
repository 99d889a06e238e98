"""Small datasets, batches and comparisons that many tests use."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import detkit
from detkit.config.resolver import load_config
from detkit.data.loading.batches import TrainingBatches
from detkit.data.preparation import TrainingData, check_training_data
from detkit.evaluation.evaluator import Evaluator
from detkit.models.detector import Detector
from detkit.models.layers import FrozenBatchNorm
from detkit.ops.dispatch import Ops
from detkit.structures.category import Category

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the ../shared data folder")
needs_cuda_build = pytest.mark.skipif(not torch.version.cuda, reason="needs a CUDA build of torch, but no GPU")


def coco():
    """Two 64 x 48 images with three objects of two classes."""

    def annotation(id, image, category, x, y, w, h):
        polygon = [x, y, x + w, y, x + w, y + h, x, y + h]
        row = {"id": id, "image_id": image, "category_id": category, "bbox": [x, y, w, h]}
        return row | {"segmentation": [polygon], "area": w * h, "iscrowd": 0}

    return {
        "images": [{"id": id, "file_name": f"{id}.jpg", "width": 64, "height": 48} for id in (1, 2)],
        "categories": [{"id": 3, "name": "cat"}, {"id": 17, "name": "dog"}],
        "annotations": [
            annotation(101, 1, 3, 4, 6, 20, 30),
            annotation(102, 1, 17, 34, 20, 24, 20),
            annotation(103, 2, 3, 30, 14, 30, 28),
        ],
    }


def write_image(path, seed=0, size=(48, 64)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), dtype=np.uint8)).save(path)


def write_dataset(folder, document=None, file="train.json", images="images", seed=0):
    """Writes the annotations, and the images of `coco()`."""
    for id in (1, 2):
        write_image(folder / images / f"{id}.jpg", seed + id)
    (folder / file).parent.mkdir(parents=True, exist_ok=True)
    (folder / file).write_text(json.dumps(document or coco()))
    return folder


def add_keypoints(folder):
    """To drawn shapes: their furthest points in three directions."""
    for path in folder.glob("*.json"):
        document = json.loads(path.read_text())
        for category in document["categories"]:
            category["keypoints"] = ["left_tip", "right_tip", "top"]
        for row in document["annotations"]:
            x, y = np.reshape(row["segmentation"], (-1, 2)).T
            row["keypoints"] = [number for at in (x.argmin(), x.argmax(), y.argmin()) for number in (x[at], y[at], 2)]
        path.write_text(json.dumps(document))


def prepare(config, own=None):
    return TrainingData.of(check_training_data(config, own), config, own)


def training_batches(data, config, parts=1):
    names = [category.name for category in data.splits.classes]
    return TrainingBatches(data.train, data.splits.sampler(config), data.splits.completed(config), names, parts)


def rows_of(folder, timed=True):
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return rows if timed else [row | {"images_per_second": None, "data_wait": None} for row in rows]


def with_ci_cases(chosen, cases):
    """Parameters for a slow test, of which CI runs only the `chosen`."""
    return [case if case in chosen else pytest.param(case, marks=pytest.mark.exhaustive) for case in cases]


def findings(path, **options):
    return {finding["code"]: finding for finding in detkit.check(path, **options)["findings"]}


def random_boxes(count, size, generator, smallest=2):
    """[count, 4], inside an image of (height, width)."""
    limits = torch.tensor(size[::-1], dtype=torch.float32)
    sides = smallest + torch.rand(count, 2, generator=generator) ** 2 * (limits - smallest)
    corner = torch.rand(count, 2, generator=generator) * (limits - sides)
    return torch.cat([corner, corner + sides], 1)


def random_lists(sizes=((96, 128), (110, 90)), objects=(3, 2), classes=3, seed=0):
    """torchvision-style images and targets: smooth noise with ellipses on it."""
    generator = torch.Generator().manual_seed(seed)
    images, targets = [], []
    for size, count in zip(sizes, objects, strict=True):
        image = torch.nn.functional.interpolate(torch.rand(1, 3, 12, 12, generator=generator), size, mode="bilinear")[0]
        boxes = random_boxes(count, size, generator, smallest=16)
        y, x = torch.arange(size[0])[:, None], torch.arange(size[1])
        x0, y0, x1, y1 = boxes[:, :, None, None].unbind(1)
        masks = ((2 * x - x0 - x1) / (x1 - x0)) ** 2 + ((2 * y - y0 - y1) / (y1 - y0)) ** 2 < 1
        for mask in masks:
            image[:, mask] = torch.rand(3, 1, generator=generator)
        images.append((image * 255).round() / 255)
        labels = torch.randint(1, classes + 1, (count,), generator=generator)
        targets.append({"boxes": boxes, "labels": labels, "masks": masks})
    return images, targets


def random_batch(classes=3, **options):
    return detkit.make_batch(*random_lists(classes=classes, **options), num_classes=classes + 1, seed=7)


def tiny_model(*overrides):
    return detkit.build_model("quickstart", ["a", "b", "c"], overrides)


@torch.no_grad()
def liven(model, seed=0):
    """Give a fresh detkit model uneven norms, biases and outputs, so that it detects plenty and hides no slip."""
    generator = torch.Generator().manual_seed(seed)
    state = model.state_dict()
    for prefix, module in model.named_modules():
        if isinstance(module, FrozenBatchNorm):
            state[f"{prefix}.weight"].uniform_(0.4, 0.9, generator=generator)
            state[f"{prefix}.running_var"].uniform_(0.7, 1.3, generator=generator)
            state[f"{prefix}.running_mean"].normal_(0, 0.1, generator=generator)
    gains = {"rpn.head.predictor": 8, "classifier": 30, "regressor": 100, "mask_head.predictor": 300}
    for name, tensor in state.items():
        if name.endswith("bias"):
            tensor.normal_(0, 0.05, generator=generator)
        elif name.startswith("probe."):  # it starts at zero
            tensor.normal_(0, 0.2, generator=generator)
        else:
            tensor *= next((gain for part, gain in gains.items() if f"{part}.weight" in name), 1)
    model.load_state_dict(state)
    return model


def match_as_sets(ours, theirs, box_tolerance=0.01, score_tolerance=1e-4):
    """Asserts that two lots of detections pair up one to one, and returns each of ours' place in theirs.

    Each is (boxes, scores, labels).
    """
    (boxes, scores, labels), (their_boxes, their_scores, their_labels) = (
        [np.asarray(field) for field in lot] for lot in (ours, theirs)
    )
    assert len(boxes) == len(their_boxes)
    distance = np.abs(boxes[:, None] - their_boxes).max(-1) + 1e6 * (labels[:, None] != their_labels)
    partner = distance.argmin(1)
    assert distance.min(1).max() <= box_tolerance
    assert np.abs(scores - their_scores[partner]).max() <= score_tolerance
    assert len(set(partner)) == len(partner)
    return partner


def script_scores(monkeypatch, *values):
    """Make the next evaluations give these box APs."""
    scores, evaluate = iter(values), Evaluator.__call__

    def scripted(evaluator):
        evaluation = evaluate(evaluator)
        box_metrics = evaluation.metrics["bbox"] | {"AP": next(scores)}
        return replace(evaluation, metrics={"bbox": box_metrics, "counts": evaluation.metrics["counts"]})

    monkeypatch.setattr(Evaluator, "__call__", scripted)


def frozen_model(*overrides):
    """A narrow network with frozen BatchNorm, as pretrained ones have."""
    frozen = ["model.backbone.norm=frozen_bn", "model.backbone.weights=unused", "model.backbone.width=8"]
    config = load_config("quickstart", [*frozen, *overrides])
    torch.manual_seed(0)
    return liven(Detector(config.model, [Category(id, name) for id, name in enumerate("abc")], Ops()))
