"""Small datasets whose images can be told apart by name, for the tests of leaks."""

import json

import numpy as np
from PIL import Image


def picture(seed):
    """Blocks of random colours. Its bytes are the same on every machine."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8).repeat(8, 0).repeat(8, 1))


def pictures(seeds, name="{}.bmp"):
    return {name.format(seed): picture(seed) for seed in seeds}


def write_split(folder, split, images, rare=(), empty=()):
    """Each image but the `empty` ones gets a box, which depends on its file's stem. `rare` ones have a second class."""
    rows, objects = [], []
    for id, (name, image) in enumerate(images.items()):
        path = folder / split / name
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path)
        rows.append({"id": id, "file_name": f"{split}/{name}", "width": image.width, "height": image.height})
        fractions = np.random.default_rng(list(path.stem.encode())).integers(10, 50, 4) / 100
        box = (fractions * (image.size * 2)).tolist()
        if name not in empty:
            objects.append({"id": id, "image_id": id, "category_id": 1 + (name in rare), "bbox": box})
    categories = [{"id": 1, "name": "cat"}, {"id": 2, "name": "rare"}][: 1 + bool(rare)]
    (folder / f"{split}.json").write_text(
        json.dumps({"images": rows, "annotations": objects, "categories": categories})
    )
    return folder


def write_every_leak(folder):
    """No validation split, but a copy in the test split, copies in training, a rare class and a video's frames."""
    stills = pictures(range(12)) | pictures(range(6), "copy{}.ppm")
    frames = pictures(range(20, 26), "clip.mp4/clip_{:06}.bmp")
    write_split(folder, "test", pictures([7, 40]))
    return write_split(folder, "train", stills | frames, rare=("8.bmp", "9.bmp"))


def names(split):
    return {image.path.name for image in split.images}
