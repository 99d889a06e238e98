"""Datasets of the sizes that cameras give."""

import json

import cv2
import numpy as np

from tests.helpers import add_keypoints

# The width and the height of an image, and the usual side of an object. `hd`'s small objects keep its images large.
CAMERAS = {"hd": (1920, 1080, 32), "vga": (640, 480, 80)}


def draw_squares(folder, camera, with_keypoints=False, val=8):
    """White squares of two classes on smooth noise."""
    width, height, usual_side = CAMERAS[camera]
    random = np.random.default_rng(0)
    (folder / "images").mkdir(parents=True)
    for split, count in (("train", 16), ("val", val)):
        images, objects = [], []
        for number in range(1, count + 1):
            pixels = cv2.resize(random.integers(0, 255, (9, 16, 3), dtype=np.uint8), (width, height))
            for index in range(10):
                side = int(usual_side * random.uniform(0.8, 1.6))
                x, y = int(random.integers(width - side)), int(random.integers(height - side))
                pixels[y : y + side, x : x + side] = 255
                outline = [float(value) for value in (x, y, x + side, y, x + side, y + side, x, y + side)]
                row = {"id": len(objects) + 1, "image_id": number, "category_id": 1 + index % 2}
                objects.append(row | {"bbox": [x, y, side, side], "segmentation": [outline]})
            name = f"{split}_{number}.jpg"
            cv2.imwrite(str(folder / "images" / name), pixels)
            images.append({"id": number, "file_name": name, "width": width, "height": height})

        categories = [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}]
        document = {"images": images, "annotations": objects, "categories": categories}
        (folder / f"{split}.json").write_text(json.dumps(document))
    if with_keypoints:
        add_keypoints(folder)
    return folder
