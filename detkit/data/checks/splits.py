"""Checks on a split as a whole, and between splits."""

from collections.abc import Sequence

import numpy as np

from detkit.config.augment import AugmentConfig
from detkit.data.annotations import Annotations
from detkit.data.findings import Findings
from detkit.data.mirrors import mirrored_names, unpaired_keypoints
from detkit.errors import abridge


def check_split(annotations: Annotations, findings: Findings) -> None:
    objects, images = annotations.objects, annotations.images
    crowds = int(objects.crowd.sum())
    if len(objects) == 0:
        if not findings.has_error_in(annotations.path):  # or it only follows from that
            findings.add("no_objects", f"{annotations.path}: {len(images)} images")
    elif 2 * crowds > len(objects):
        code = "all_crowd" if crowds == len(objects) else "many_crowds"
        findings.add(code, f"{annotations.path}: {crowds} of {len(objects)} objects")
    if annotations.has_masks():
        findings.add_objects("missing_masks", annotations, ~objects.has_mask & ~objects.crowd)


def check_cap(annotations: Annotations, max_detections: int, findings: Findings) -> None:
    objects, images = annotations.objects, annotations.images
    counts = np.bincount(objects.image[~objects.crowd], minlength=len(images))
    crowded = counts > max(100, max_detections)
    findings.add_each("crowded_image", crowded, lambda index: f"{images[index].place()} has {counts[index]} objects")


def check_sources(sources: Sequence[Annotations], findings: Findings) -> None:
    """Datasets that are merged into one split."""
    used = {category.name for source in sources for category in source.classes()}
    for source in sources:
        if unlabelled := sorted(used - set(source.categories.values())):
            findings.add("class_not_in_source", f"{source.path} does not list {abridge(map(repr, unlabelled))}")


def check_training_classes(train: Annotations, augment: AugmentConfig, findings: Findings) -> None:
    names = [category.name for category in train.classes()]
    for name in sorted(set(train.categories.values()) - set(names)) if names else []:
        findings.add("unused_class", f"{train.path}: {name!r}")
    swapped = {name for pair in augment.swap_classes for name in pair}
    for left, right in mirrored_names(names) if augment.mirrors else ():
        if left not in swapped:
            findings.add("left_right_classes", f"{train.path}: {left!r} and {right!r}")


def check_keypoints(train: Annotations, augment: AugmentConfig, findings: Findings) -> None:
    if augment.mirrors and (names := unpaired_keypoints(train.skeleton.names, augment.swap_keypoints)):
        findings.add("unpaired_keypoints", f"{train.path}: {abridge(names)}")


def check_validation_classes(train: Annotations, val: Annotations, findings: Findings) -> None:
    trained, scored = ({category.name for category in split.classes()} for split in (train, val))
    if trained and scored:
        for name in sorted(trained - scored):
            findings.add("class_not_in_val", f"{val.path}: {name!r}")
        for name in sorted(scored - trained):
            findings.add("class_not_in_train", f"{val.path}: {name!r}")


def check_leakage(train: Annotations, held_out: Annotations, findings: Findings) -> None:
    seen = {image.digest: image for image in train.images if image.digest}
    for image in held_out.images:
        if twin := seen.get(image.digest):
            findings.add("image_in_two_splits", f"{image.place()} is {twin.file_name} of {train.path.name}")
