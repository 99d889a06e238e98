"""Checks a split as a whole."""

import numpy as np

from detkit.data.annotations import Annotations
from detkit.data.findings import Findings

COCO_MAX_DETECTIONS = 100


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
