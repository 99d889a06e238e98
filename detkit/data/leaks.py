"""Keeps a run from learning the images that it is scored on, their copies, or other frames of their videos."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from detkit.data.annotations import Annotations, ImageEntry
from detkit.data.checks.inspection import Inspection
from detkit.data.copies import contents_of, hash_distance
from detkit.data.discovery.sources import DatasetLabels
from detkit.data.findings import Findings
from detkit.data.grouping import group_by
from detkit.data.images.naming import split_of
from detkit.data.related import UNRELATED, Origin, origins_of
from detkit.errors import abridge

MAX_AUGMENTED_DISTANCE = 0.6  # between the perceptual hashes of two of Roboflow's copies of a photo
REPORT_HEADINGS = {
    "image_in_two_splits": "Copies left out of training",
    "related_images_in_two_splits": "Related images left out of training",
    "image_already_learnt": "Left out of scoring",
    "related_images_parted": "Videos in both splits",
}

Related = list[tuple[ImageEntry, Origin]]  # images whose names show a photo or a video that they come from
Leaks = Iterator[tuple[ImageEntry, str, ImageEntry]]  # a training image, its relation, and a scored image


def leave_out_leaks(inspection: Inspection) -> None:
    """Leave out of training what the validation or test split has too."""
    if is_kept := check_leaks(inspection):
        for splits in (inspection.written, inspection.repaired):
            splits["train"] = splits["train"].with_images(is_kept)


def check_leaks(inspection: Inspection) -> list[bool] | None:
    """Which training images a run can keep, if that is not all. Adds an error instead if a class would be lost."""
    config = inspection.config.data
    findings = inspection.findings
    train = inspection.repaired.get("train")
    if config.allow_leaks or train is None or findings.errors():
        return None
    scored = _scored_images(inspection)
    if not scored:
        return None

    leaks: dict[int, tuple[str, str]] = {}  # by the identity of a training image: a finding's code and example
    contents = contents_of([*scored, *train.images], inspection.pixels)
    twins = dict(zip(contents, scored, strict=False))
    for image, content in zip(train.images, contents[len(scored) :], strict=True):
        if content and (twin := twins.get(content)):
            leaks[id(image)] = "image_in_two_splits", f"{image.place()} is {twin.file_name} of {twin.source.name}"
    if config.group_related:
        related = _related(train.images), _related(scored)
        for image, relation, other in [*_shared_photos(*related), *_shared_videos(*related)]:
            example = f"{image.place()} is {relation} as {other.file_name} of {other.source.name}"
            leaks.setdefault(id(image), ("related_images_in_two_splits", example))

    is_kept = [id(image) not in leaks for image in train.images]
    if lost := set(train.classes()) - set(train.with_images(is_kept).classes()):
        names = abridge(sorted(repr(category.name) for category in lost))
        code, example = next(iter(leaks.values()))
        choice = "" if code == "image_in_two_splits" else "; if they are unrelated, set data.group_related=false"
        findings.add("nothing_apart", f"no training image of {names} would be left: {example}{choice}")
        return None

    for code, example in leaks.values():
        findings.add(code, example)
    return is_kept if leaks else None


def without_learnt_images(scored: Annotations, is_learnt: np.ndarray, findings: Findings) -> Annotations:
    """A split without the images [N] that the weights have learnt from. Adds an error if no object would stay."""
    if is_learnt.any() and is_learnt[scored.objects.image].all():
        findings.add("nothing_apart", f"{scored.path}: the weights have learnt from every image that has an object")
        return scored
    findings.add_each("image_already_learnt", is_learnt, lambda index: scored.images[index].place())
    return scored.with_images(~is_learnt)


def leaks_described(findings: Findings) -> dict[str, str]:
    """For a report, by heading: how many images were left out, and why."""
    leaks = [finding for finding in findings if finding.code in REPORT_HEADINGS]
    return {REPORT_HEADINGS[leak.code]: f"{leak.count} ({leak.what}). First: {leak.examples[0]}" for leak in leaks}


def _scored_images(inspection: Inspection) -> list[ImageEntry]:
    """Those of the validation split, and of a test split that has labels."""
    splits = [split for name, split in inspection.repaired.items() if name != "train"]
    if inspection.unread_test:
        test = Inspection(inspection.config)  # a fault in that split does not concern a run
        test.read(DatasetLabels({"test": inspection.unread_test}))
        splits += test.written.values()
    return [image for split in splits if len(split.objects) for image in split.images]


def _related(images: Sequence[ImageEntry]) -> Related:
    return [(image, origin) for image, origin in zip(images, origins_of(images), strict=True) if origin != UNRELATED]


def _shared_photos(trained: Related, scored: Related) -> Leaks:
    copies = group_by(((image, origin) for image, origin in scored if origin.photo), lambda pair: pair[1].photo)
    for image, origin in trained:
        for other, _ in copies.get(origin.photo, []):
            # A name like `image` or `1` proves nothing, so there the pixels must agree too.
            if not origin.is_common_name or hash_distance(image, other) <= MAX_AUGMENTED_DISTANCE:
                yield image, "a copy of the same photo", other
                break


def _shared_videos(trained: Related, scored: Related) -> Leaks:
    scored_videos = _by_video(scored)
    for key, frames in _by_video(trained).items():
        others = scored_videos.get(key)
        if others and _are_one_video(frames, others):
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
