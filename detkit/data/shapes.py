"""A small COCO dataset of coloured shapes, drawn locally so that a first run downloads nothing."""

import json
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image

from detkit.cache import cache_path
from detkit.files import AtomicWrite, atomic_write

SHAPES = "builtin:shapes"  # the name that `--data` knows it by
CORNERS = {"triangle": 3, "square": 4, "circle": 24}  # the classes, each a regular polygon
SIZE = (128, 160)  # height, width
MAX_SHAPES = 4  # in an image


def shapes_dataset() -> Path:
    """The folder of the shapes dataset in the cache. It is drawn first if it is not there."""
    folder = cache_path("shapes-1")  # the number changes with the drawing
    if not (folder / "val.json").is_file():  # it is written last
        draw_shapes(folder)
    return folder


def draw_shapes(
    folder: Path, train: int = 400, val: int = 60, seed: int = 0, write: AtomicWrite = atomic_write
) -> None:
    """Write `train.json`, `val.json` and `images/` into `folder`. `train` and `val` are numbers of images."""
    _draw_split(folder, "train", train, 2 * seed, write)
    _draw_split(folder, "val", val, 2 * seed + 1, write)


def image_paths(folder: Path, split: str, count: int) -> list[Path]:
    """Where `draw_shapes` puts a split's images."""
    return [folder / "images" / f"{split}_{number:04}.png" for number in range(1, count + 1)]


def draw_image(random: Generator) -> tuple[np.ndarray, list[dict[str, Any]]]:
    """Draw up to four bright shapes that do not overlap, on a dark mottled background.

    Returns the pixels, uint8 [H, W, 3], and a COCO annotation without ids for each shape.
    """
    height, width = SIZE
    background = random.uniform(0, 110, (4, 5, 3)).astype(np.uint8)
    pixels = cv2.resize(background, (width, height), interpolation=cv2.INTER_CUBIC)

    placed: list[tuple[np.ndarray, float]] = []  # centres and radii
    annotations = []
    attempts = random.integers(2, 7)
    for _ in range(attempts):
        radius = random.uniform(14, 32)
        centre = random.uniform(radius, np.array([width, height]) - radius)
        overlaps = any(np.hypot(*(centre - other)) < radius + reach for other, reach in placed)
        if len(placed) < MAX_SHAPES and not overlaps:
            placed.append((centre, radius))
            annotations.append(_draw_shape(pixels, centre, radius, random))

    noisy = pixels + random.normal(0, 6, pixels.shape)
    return noisy.clip(0, 255).astype(np.uint8), annotations


def _draw_split(folder: Path, split: str, count: int, seed: int, write: AtomicWrite) -> None:
    random = np.random.default_rng(seed)
    height, width = SIZE

    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, path in enumerate(image_paths(folder, split, count), 1):
        pixels, shapes = draw_image(random)
        with write(path) as temporary:
            Image.fromarray(pixels).save(temporary, "PNG", compress_level=1)

        images.append({"id": image_id, "file_name": path.name, "height": height, "width": width})
        for shape in shapes:
            annotations.append({"id": len(annotations) + 1, "image_id": image_id, **shape})

    categories = [{"id": id, "name": name} for id, name in enumerate(CORNERS, 1)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    with write(folder / f"{split}.json") as temporary:
        temporary.write_text(json.dumps(document), "ascii")


def _draw_shape(pixels: np.ndarray, centre: np.ndarray, radius: float, random: Generator) -> dict[str, Any]:
    """Paint a shape of a random class, angle and colour into `pixels`. Returns its annotation."""
    label = int(random.integers(len(CORNERS)))
    corners = list(CORNERS.values())[label]
    angles = random.uniform(0, 2 * np.pi) + np.arange(corners) * 2 * np.pi / corners
    directions = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    points = (centre + radius * directions).round(2)

    colour = random.permutation([255, *random.integers(60, 256, 2)]).tolist()
    # OpenCV puts a pixel's centre at whole coordinates, and takes fractions as fixed point.
    fixed_point = ((points - 0.5) * 16).round().astype(np.int32)
    cv2.fillPoly(pixels, [fixed_point], colour, shift=4)

    x, y = points.min(axis=0).tolist()
    width, height = np.ptp(points, axis=0).round(2).tolist()
    return {
        "category_id": label + 1,
        "bbox": [x, y, width, height],
        "segmentation": [points.ravel().tolist()],
        "area": round(cv2.contourArea(points.astype(np.float32)), 2),
        "iscrowd": 0,
    }
