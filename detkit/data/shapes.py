"""A small COCO dataset of coloured shapes, drawn on the spot, so that a first run downloads nothing."""

import json
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image

from detkit.files import atomic_write, cache_folder

SHAPES = "builtin:shapes"
CORNERS = {"triangle": 3, "square": 4, "circle": 24}
SIZE = (128, 160)


def shapes_dataset() -> Path:
    """The dataset's folder in the cache, drawn first if it is not there."""
    folder = cache_folder() / "shapes-1"  # the number changes with the drawing
    if not (folder / "val.json").is_file():
        draw_shapes(folder)
    return folder


def draw_shapes(folder: Path, train: int = 400, val: int = 60) -> None:
    for seed, (split, count) in enumerate([("train", train), ("val", val)]):
        random = np.random.default_rng(seed)
        images: list[dict[str, Any]] = []
        annotations: list[dict[str, Any]] = []
        for id in range(1, count + 1):
            pixels, objects = draw_image(random)
            name = f"{split}_{id:04}.png"
            with atomic_write(folder / "images" / name) as path:
                Image.fromarray(pixels).save(path, "PNG", compress_level=1)
            images.append({"id": id, "file_name": name, "height": SIZE[0], "width": SIZE[1]})
            for row in objects:
                annotations.append({"id": len(annotations) + 1, "image_id": id, **row})
        categories = [{"id": id, "name": name} for id, name in enumerate(CORNERS, 1)]
        with atomic_write(folder / f"{split}.json") as path:
            path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))


def draw_image(random: np.random.Generator) -> tuple[np.ndarray, list[dict[str, Any]]]:
    """Up to four shapes that do not overlap, of any bright colour, on a dark mottled ground."""
    ground = random.uniform(0, 110, (4, 5, 3)).astype(np.uint8)
    pixels = cv2.resize(ground, SIZE[::-1], interpolation=cv2.INTER_CUBIC)
    placed: list[tuple[np.ndarray, float]] = []
    objects = []
    for _ in range(random.integers(2, 7)):
        radius = random.uniform(14, 32)
        centre = random.uniform(radius, np.array(SIZE[::-1]) - radius)
        if len(placed) == 4 or any(np.hypot(*(centre - other)) < radius + reach for other, reach in placed):
            continue
        placed.append((centre, radius))
        label = int(random.integers(len(CORNERS)))
        corners = list(CORNERS.values())[label]
        angles = random.uniform(0, 2 * np.pi) + np.arange(corners) * 2 * np.pi / corners
        points = (centre + radius * np.stack([np.cos(angles), np.sin(angles)], 1)).round(2)
        colour = random.permutation([255, *random.integers(60, 256, 2)]).tolist()
        # OpenCV puts a pixel's centre at whole coordinates, and takes fractions as fixed point.
        cv2.fillPoly(pixels, [((points - 0.5) * 16).round().astype(np.int32)], colour, shift=4)
        box = [*points.min(0).tolist(), *np.ptp(points, axis=0).round(2).tolist()]
        area = round(cv2.contourArea(points.astype(np.float32)), 2)
        polygon = points.ravel().tolist()
        objects.append({"category_id": label + 1, "bbox": box, "segmentation": [polygon], "area": area, "iscrowd": 0})
    return (pixels + random.normal(0, 6, pixels.shape)).clip(0, 255).astype(np.uint8), objects
