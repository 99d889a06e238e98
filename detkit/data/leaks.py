"""Keeps a run from learning the images that it is scored on, their copies, or other frames of their videos."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from detkit.data.annotations import Annotations, ImageEntry
from detkit.data.checks.inspection import Inspection
from detkit.data.copies import PixelReader, contents_of, orientations
from detkit.data.discovery.sources import DatasetLabels
from detkit.data.findings import Findings
from detkit.data.grouping import group_by
from detkit.data.images.naming import split_of
from detkit.data.related import UNRELATED, VIDEO_TYPES, Origin, origins_of
from detkit.errors import abridge

COUNTER = re.compile(r"\d{1,6}(_[a-z]+)*", re.I)  # as in 0001_jpg. Each camera, class or split may count from 1
MAX_AUGMENTED_DISTANCE = 0.6  # between the perceptual hashes of two of Roboflow's copies of a photo
REPORT_HEADINGS = {
    "image_in_two_splits": "Copies left out of training",
    "related_images_in_two_splits": "Related images left out of training",
    "unlabelled_image": "Unlabelled images left out",
    "related_images_parted": "Videos in both splits",
}

Related = list[tuple[ImageEntry, Origin]]  # images whose names show a photo or a video that they come from
Leaks = dict[int, str]  # for the `id()` of each training image that is scored too: an example for the finding


def check_leaks(inspection: Inspection) -> list[bool] | None:
    """Which training images a run can keep, if that is not all. Adds an error instead if too few would stay."""
    config = inspection.config.data
    findings = inspection.findings
    train = inspection.repaired.get("train")
    if config.allow_leaks or train is None or findings.errors() or not (splits := _scored_splits(inspection)):
        return None

    copies = _copies(train.images, splits, inspection.pixels)
    related: Leaks = {}
    if config.group_related:
        trained, scored = _related(train.images), _related([image for split in splits for image in split.images])
        # A photo may be scored under another name. Its augmented copies share the name of the one that was found.
        renamed = [(image, origin) for image, origin in trained if id(image) in copies]
        related = _photos(trained, scored + renamed) | _frames(train, trained, scored, findings)
    related = {key: example for key, example in related.items() if key not in copies}

    leaks = copies | related
    if loss := _too_few_left(train, related) or _lost_classes(train, leaks):
        choice = "; if they are unrelated, set data.group_related=false" if related else ""
        findings.add("nothing_apart", f"{loss}: {next(iter((related or copies).values()))}{choice}")
        return None

    for key, example in leaks.items():
        findings.add("image_in_two_splits" if key in copies else "related_images_in_two_splits", example)
    return [id(image) not in leaks for image in train.images] if leaks else None


def unrelated_images(images: Sequence[ImageEntry], inspection: Inspection) -> list[ImageEntry]:
    """Those of a run's unlabelled images that it has no labels for, and whose learning would not raise its AP.

    Each one's `source` is its own file, or its video. A video that has a scored frame is left out whole.
    """
    splits = _scored_splits(inspection)
    leaks = _copies(images, splits, inspection.pixels)
    scored = _related([image for split in splits for image in split.images])
    leaked_sources = {image.source for image in images if id(image) in leaks}
    if inspection.config.data.group_related:
        own = _related(images)
        leaks |= _photos(own, scored)
        scored_videos = {_video_name(origin.video) for _, origin in scored if origin.video}
        leaked_sources |= {image.source for image, origin in own if _video_name(origin.video) in scored_videos}
        # Frames that have only numbers are one video's if they lie in one folder.
        folders = {origin.folder for _, origin in scored if origin.video == ""} - {None}
        leaked_sources |= {image.source for image, origin in own if origin.video == "" and origin.folder in folders}

    leaks |= _copies(images, [inspection.repaired["train"]], inspection.pixels)
    return [image for image in images if id(image) not in leaks and image.source not in leaked_sources]


def _video_name(name: str | None) -> str:
    """The same for clip.mp4, for Roboflow's clip_mp4, and for frames that are named after the stem."""
    return re.sub(rf"[._]({VIDEO_TYPES})$", "", (name or "").rpartition("/")[2].casefold())


def without_learnt_images(scored: Annotations, is_learnt: np.ndarray, findings: Findings) -> Annotations:
    """A split without the images [N] that the weights have learnt from. Adds an error if no object would stay."""
    if is_learnt.any() and is_learnt[scored.objects.image].all():
        findings.add("nothing_apart", f"{scored.path}: the weights have learnt from every image that has an object")
        return scored
    findings.add_each("image_already_learnt", is_learnt, lambda index: scored.images[index].place())
    return replace(scored.with_images(~is_learnt), left_out=(*scored.left_out, *scored.with_images(is_learnt).images))


def leaks_described(findings: Findings) -> dict[str, str]:
    """For a report, by heading: how many images were left out, and why."""
    leaks = [finding for finding in findings if finding.code in REPORT_HEADINGS]
    return {REPORT_HEADINGS[leak.code]: f"{leak.count} ({leak.what}). First: {leak.examples[0]}" for leak in leaks}


def _scored_splits(inspection: Inspection) -> list[Annotations]:
    """The validation split, and a test split that has labels."""
    splits = [split for name, split in inspection.repaired.items() if name != "train"]
    if inspection.unread_test:
        test = Inspection(inspection.config)  # a fault in that split does not concern a run
        test.read(DatasetLabels({"test": inspection.unread_test}))
        splits += test.written.values()
    return [split for split in splits if len(split.objects)]


def _lost_classes(train: Annotations, leaks: Leaks) -> str:
    """For a message, the classes that only these images have. Empty if there are none."""
    kept = train.with_images([id(image) not in leaks for image in train.images])
    lost = sorted(repr(category.name) for category in set(train.classes()) - set(kept.classes()))
    return f"no training image of {abridge(lost)} would be left" if lost else ""


def _too_few_left(train: Annotations, related: Leaks) -> str:
    """For a message, why training needs these images: they are over half of it, or all of a class. Or else empty."""
    if 2 * len(related) > len(train.images):
        return f"{len(related)} of the {len(train.images)} training images would be left out"
    return _lost_classes(train, related)


def _copies(trained: Sequence[ImageEntry], splits: Sequence[Annotations], read: PixelReader) -> Leaks:
    """The training images that are scored too, as the same file or as a copy.

    A fixed camera's empty frames all look like copies, so for a scored image without objects only its file counts.
    """
    scored = [image for split in splits for image in split.images]
    with_objects = {split.images[index].digest for split in splits for index in np.unique(split.objects.image)}
    contents = contents_of([*scored, *trained], read)
    files = {image.digest: image for image in scored if image.digest}
    twins = {content: image for content, image in zip(contents, scored, strict=False) if image.digest in with_objects}

    leaks: Leaks = {}
    for image, content in zip(trained, contents[len(scored) :], strict=True):
        if content and (twin := files.get(image.digest) or twins.get(content)):
            leaks[id(image)] = _example(image, "is", twin)
    return leaks


def _related(images: Sequence[ImageEntry]) -> Related:
    return [(image, origin) for image, origin in zip(images, origins_of(images), strict=True) if origin != UNRELATED]


def _photos(trained: Related, scored: Related) -> Leaks:
    """Roboflow's augmented copies of a scored photo."""
    copies = group_by(scored, lambda pair: pair[1].photo)
    leaks: Leaks = {}
    for image, origin in trained:
        if origin.photo:
            # A name like `image` or `0001` proves nothing, so there the pixels must look alike too.
            is_unique = not origin.is_common_name and not COUNTER.fullmatch(origin.photo)
            for other, _ in copies.get(origin.photo, []):
                if is_unique or orientations(image, other, MAX_AUGMENTED_DISTANCE):
                    leaks[id(image)] = _example(image, "is a copy of the same photo as", other)
    return leaks


def _frames(train: Annotations, trained: Related, scored: Related, findings: Findings) -> Leaks:
    """The other frames of the scored videos.

    If training needs them, and each video's scored frames are one stretch, they stay with a
    warning. detkit's own hold-out cuts a single video in the same way.
    """
    scored_videos = _by_video(scored)
    leaks: Leaks = {}
    are_stretches = True
    for key, frames in _by_video(trained).items():
        others = scored_videos.get(key)
        if others and _are_one_video(frames, others):
            leaks |= {id(image): _example(image, "is from the same video as", others[0][0]) for image, _ in frames}
            numbers = [origin.frame for _, origin in others]
            first, last = min(numbers), max(numbers)
            are_stretches &= not any(first <= origin.frame <= last for _, origin in frames)

    if leaks and are_stretches and _too_few_left(train, leaks):
        findings.add("related_images_parted", next(iter(leaks.values())))
        return {}
    return leaks


def _example(image: ImageEntry, relation: str, scored: ImageEntry) -> str:
    return f"{image.place()} {relation} {scored.file_name} of {scored.source.name}"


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
