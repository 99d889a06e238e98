"""Finds and fully decodes every image once, so that no run dies on one hours in."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from detkit.data.annotations import Annotations, ImageEntry
from detkit.data.findings import Findings
from detkit.data.image_paths import ImageFinder, image_roots
from detkit.data.images import DECODE_ERRORS, Picture, decode, reason, white_of
from detkit.errors import abridge

Fault = tuple[str, str]  # a finding's code, and the details


def check_images(annotations: Annotations, folder: Path | None, white_level: float | None, findings: Findings) -> None:
    """Fills in each image's path and digest, and its size where none is listed."""
    _locate(annotations, folder, findings)
    images = [image for image in annotations.images if image.path]
    with ThreadPoolExecutor() as pool:
        results = pool.map(partial(_read, white_level=white_level), images)
        progress = tqdm(results, f"checking {annotations.path.name}", len(images), leave=False, disable=None)
        for faults, image in zip(progress, images, strict=True):
            for code, details in faults:
                findings.add(code, f"{annotations.place(image)}: {details}")


def _locate(annotations: Annotations, folder: Path | None, findings: Findings) -> None:
    finder = ImageFinder(image_roots(annotations.path, folder))
    owners: dict[Path, ImageEntry] = {}
    for image in annotations.images:
        image.path = finder.find(image.file_name) or finder.find(image.url)
        if image.path is None:
            findings.add("missing_image", f"{annotations.place(image)} is not in {abridge(finder.roots, 3)}")
        elif (owner := owners.setdefault(image.path, image)) is not image:
            code = "image_listed_twice" if owner.file_name == image.file_name else "ambiguous_image"
            findings.add(code, f"{annotations.place(image)} and image {owner.id} are both {image.path}")


def _read(image: ImageEntry, white_level: float | None) -> list[Fault]:
    assert image.path
    try:
        content = image.path.read_bytes()
        picture = decode(content)
    except DECODE_ERRORS as error:
        return [("unreadable_image", reason(error))]
    image.digest = hashlib.sha256(content).digest()
    image.size = image.size or picture.pixels.shape[:2]
    return [*_size_faults(image, picture), *_depth_faults(picture.pixels, white_level)]


def _size_faults(image: ImageEntry, picture: Picture) -> list[Fault]:
    assert image.size
    height, width = picture.pixels.shape[:2]
    if image.size == (height, width):
        turned = picture.orientation in range(2, 9)
        return [("exif_rotation", f"orientation {picture.orientation}")] if turned else []
    details = f"listed as {image.size[1]} x {image.size[0]}, but it is {width} x {height}"
    if image.size == (width, height) and picture.orientation in range(5, 9):
        details += f" once turned by EXIF tag {picture.orientation}; if it was labelled unturned, remove the tag"
    return [("image_size_differs", details)]


def _depth_faults(pixels: np.ndarray, white_level: float | None) -> list[Fault]:
    if pixels.dtype == np.uint8:
        return []
    brightest, white = float(np.nan_to_num(pixels).max()), white_of(pixels, white_level)
    misfit = brightest > white or brightest < white / 8
    return [("deep_pixels", f"its brightest value is {brightest:g}, and white is {white:g}")] if misfit else []
