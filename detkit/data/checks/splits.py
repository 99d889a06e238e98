"""Checks a split as a whole, and looks for images that leak from training into another split."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

from detkit.data.annotations import Annotations, ImageEntry
from detkit.data.findings import Findings
from detkit.data.grouping import group_by
from detkit.data.images.decoding import DECODE_ERRORS, open_image, read_content
from detkit.data.images.naming import split_of
from detkit.data.related import UNRELATED, Origin, origins_of

COCO_MAX_DETECTIONS = 100
THUMBNAIL_SIDE = 16
MIN_CORRELATION = 0.8  # of two thumbnails that show the same photo

Related = list[tuple[ImageEntry, Origin]]  # images whose names show a photo or a video that they come from
Leaks = Iterator[tuple[ImageEntry, str, ImageEntry]]  # a scored image, its relation, and a training image


def check_has_objects(annotations: Annotations, findings: Findings) -> None:
    """Look for a split with little or nothing to learn or score. Crowd regions count for neither."""
    path = annotations.path
    total = len(annotations.objects)
    crowds = int(annotations.objects.crowd.sum())

    if total == 0:
        marks = [example for found in findings if found.code == "not_an_object" for example in found.examples]
        mark = next((example for example in marks if str(path) in example), None)
        if not findings.has_error_in(path):  # or it only follows from that error
            findings.add("only_points" if mark else "no_objects", mark or f"{path}: {len(annotations.images)} images")
    elif 2 * crowds > total:
        code = "all_crowd" if crowds == total else "many_crowds"
        findings.add(code, f"{path}: {crowds} of {total} objects")


def check_missing_masks(annotations: Annotations, findings: Findings) -> None:
    """Look for objects without a mask in a split where others have one. The mask head learns nothing from them."""
    objects = annotations.objects
    if annotations.has_masks():
        findings.add_objects("missing_masks", annotations, ~objects.has_mask & ~objects.crowd)


def check_crowded_images(annotations: Annotations, max_detections: int, findings: Findings) -> None:
    """Look for images with more objects than the cap on detections. Even a perfect model would miss some."""
    objects = annotations.objects
    images = annotations.images
    counts = np.bincount(objects.image[~objects.crowd], minlength=len(images))
    is_crowded = counts > max(COCO_MAX_DETECTIONS, max_detections)
    findings.add_each(
        "low_detection_cap", is_crowded, lambda index: f"{images[index].place()} has {counts[index]} objects"
    )


def check_leakage(train: Annotations, held_out: Annotations, findings: Findings) -> None:
    """Look for held-out images that are training images, or come from the same photo or video as one."""
    trained_on = {image.digest: image for image in train.images if image.digest}
    for image in held_out.images:
        if twin := trained_on.get(image.digest):
            findings.add("image_in_two_splits", f"{image.place()} is {twin.file_name} of {train.path.name}")

    # If detkit made the split, it has kept related images together, or has said that it could not.
    scored = [] if held_out.is_held_out else _related(held_out)
    if not scored:
        return

    trained = _related(train)
    examples: dict[int, str] = {}
    for image, relation, other in [*_shared_photos(trained, scored), *_shared_videos(trained, scored)]:
        if image.digest not in trained_on:
            examples.setdefault(id(image), f"{image.place()} is {relation} as {other.file_name} of {train.path.name}")
    for example in examples.values():
        findings.add("related_images_in_two_splits", example)


def _related(annotations: Annotations) -> Related:
    pairs = zip(annotations.images, origins_of(annotations.images), strict=True)
    return [(image, origin) for image, origin in pairs if origin != UNRELATED]


def _shared_photos(trained: Related, scored: Related) -> Leaks:
    copies = group_by(((image, origin) for image, origin in trained if origin.photo), lambda pair: pair[1].photo)
    thumbnail_of = cache(_thumbnail)
    for image, origin in scored:
        for other, _ in copies.get(origin.photo, []):
            # A name like `image` or `1` proves nothing, so there the pixels must agree too.
            if not origin.is_common_name or _look_alike(thumbnail_of(image.path), thumbnail_of(other.path)):
                yield image, "a copy of the same photo", other
                break


def _shared_videos(trained: Related, scored: Related) -> Leaks:
    trained_videos = _by_video(trained)
    for key, frames in _by_video(scored).items():
        others = trained_videos.get(key)
        if others and _are_one_video(others, frames):
            other, _ = others[0]
            for image, _ in frames:
                yield image, "a frame of the same video", other


def _by_video(related: Related) -> dict[tuple[str, ...], Related]:
    """Group frames by their video's name, or else by their folder without the split's name."""
    videos: dict[tuple[str, ...], Related] = {}
    without_splits = cache(lambda folder: [part for part in folder.parts if not split_of(part)])
    for image, origin in related:
        if origin.video is not None:
            folders = without_splits(origin.folder) if origin.folder and not origin.video else []
            videos.setdefault((origin.video, *folders), []).append((image, origin))
    return videos


def _are_one_video(trained: Related, scored: Related) -> bool:
    """Each split may number its own videos and frames from the start, so equal names are not enough."""
    image, origin = scored[0]
    if image.video is not None:  # an id, which another file may give to another video
        folders = {other.path.parent for other, _ in trained if other.path}
        if image.path is None or image.path.parent not in folders:
            return False
    if origin.video and origin.photo:  # Roboflow has kept the name of the video's file
        return True

    # One video uses no frame's number twice.
    trained_frames = {origin.frame for _, origin in trained}
    return not any(own.frame in trained_frames for _, own in scored)


def _thumbnail(path: Path | None) -> np.ndarray:
    """A tiny gray picture with mean 0 and norm 1. It is all 0 if the image cannot be read."""
    size = (THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    try:
        with open_image(read_content(path or Path())) as image:
            image.draft("L", size)  # a JPEG is then decoded at an eighth of its size
            pixels = np.asarray(image.convert("F").resize(size))
    except DECODE_ERRORS:
        return np.zeros(size)

    centred = pixels - pixels.mean()
    return centred / (np.linalg.norm(centred) or 1)


def _look_alike(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two thumbnails show one photo, whatever its brightness, flips and 90 degree rotations."""
    views = (np.rot90(side, turns) for side in (second, second.T) for turns in range(4))
    return any((first * view).sum() >= MIN_CORRELATION for view in views)
