"""Checks on a split as a whole, and between splits."""

import re

from detkit.data.annotations import Annotations
from detkit.data.findings import Findings

SCORED_DETECTIONS = 100


def check_split(annotations: Annotations, findings: Findings) -> None:
    entries = [entry for _, entry in annotations.objects()]
    crowds = sum(entry.crowd for entry in entries)
    if not entries:
        findings.add("no_objects", f"{annotations.path}: {len(annotations.images)} images")
    elif 2 * crowds > len(entries):
        code = "all_crowd" if crowds == len(entries) else "many_crowds"
        findings.add(code, f"{annotations.path}: {crowds} of {len(entries)} objects")
    for image in annotations.images:
        if (count := sum(not entry.crowd for entry in image.objects)) > SCORED_DETECTIONS:
            findings.add("crowded_image", f"{annotations.place(image)} has {count} objects")
    if annotations.has_masks():
        for image, entry in annotations.objects():
            if entry.mask is None and not entry.crowd:
                findings.add("missing_masks", annotations.place(image, entry))


def check_training_classes(train: Annotations, flips: bool, findings: Findings) -> None:
    names = [category.name for category in train.classes()]
    for name in sorted(set(train.categories.values()) - set(names)) if names else []:
        findings.add("unused_class", f"{train.path}: {name!r}")
    by_words = {_words(name): name for name in names}
    for words, name in by_words.items() if flips else ():
        mirrored = tuple({"left": "right", "l": "r"}.get(word, word) for word in words)
        if mirrored != words and mirrored in by_words and words != ("l",):
            findings.add("left_right_classes", f"{train.path}: {name!r} and {by_words[mirrored]!r}")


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
            findings.add("image_in_two_splits", f"{held_out.place(image)} is {twin.file_name} of {train.path.name}")


def _words(name: str) -> tuple[str, ...]:
    return tuple(word.lower() for word in re.findall(r"left|right|[A-Z]+(?![a-z])|[^\W_][a-z]*|\d+", name))
