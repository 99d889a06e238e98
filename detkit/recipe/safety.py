"""The settings that keep the labels true, which the data decides under every config. See also pixels.py.

A rule changes only what would go wrong, and reports that as a repair. If the user has stated the
key, it stays, and the rule warns instead.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from detkit.config.schema import Config
from detkit.config.source import ConfigSource
from detkit.data.annotations import Annotations
from detkit.data.findings import Findings
from detkit.data.mirrors import character_classes, mirrored_names, stated_pairs, unpaired_classes, unpaired_keypoints
from detkit.errors import abridge
from detkit.recipe import from_data
from detkit.recipe.choices import Repairs
from detkit.recipe.survey import Survey, object_counts

FLIP, SWAP_CLASSES, SWAP_KEYPOINTS = "augment.flip", "augment.swap_classes", "augment.swap_keypoints"
Pairs = Sequence[tuple[str, str]]
Danger = tuple[str, str]  # a finding's code, and the cause


def choose_safe_settings(
    user: ConfigSource, config: Config, splits: Mapping[str, Annotations], data: Survey | None, findings: Findings
) -> ConfigSource:
    """What must change in `config` for these splits. `data` is None if the images' sizes are unknown."""
    repairs = Repairs(user, findings)
    backbone = config.model.backbone
    if config.model.input.bands != 3 and backbone.frozen_stages and not backbone.is_own:
        repairs.repair("many_bands", "the stem has to learn them", {"model.backbone.frozen_stages": 0})
    _repair_flips(repairs, config, splits["train"])
    _repair_caps(repairs, config, splits)
    if data:
        _repair_crop(repairs, config, data)
        if data.has_blocks and not config.model.input.tiles:  # or `predict` would shrink the whole mosaic
            repairs.repair("mosaic_in_blocks", "it is detected in tiles", {"model.input.tiles.size": 512})
        if config.model.mask_head and data.has_rotated_boxes != config.model.mask_head.rotated_boxes:
            repairs.choose({"model.mask_head.rotated_boxes": data.has_rotated_boxes}, "as the labels are")
    return repairs.chosen


def _repair_flips(repairs: Repairs, config: Config, train: Annotations) -> None:
    """Swap the classes that a flip turns into each other, and do not flip if it makes other labels wrong."""
    augment = config.augment
    names = [category.name for category in train.classes()]
    swaps = _known_pairs(repairs, SWAP_CLASSES, augment.swap_classes, names)
    keypoint_swaps = _known_pairs(repairs, SWAP_KEYPOINTS, augment.swap_keypoints, train.skeleton.names)
    if not augment.mirrors:
        return

    swapped = {name for pair in swaps for name in pair}
    unswapped = [name for name in names if name not in swapped]
    pairs = mirrored_names(unswapped)
    in_pairs = abridge((f"{left!r} and {right!r}" for left, right in pairs), 3)

    dangers = _class_dangers(unswapped)
    if any(finding.code == "unnamed_classes" for finding in repairs.findings) and len(names) != 10:
        # The numbers that stand in for missing names say nothing, unless there is one for each digit.
        dangers = _class_dangers([name for name in unswapped if not name.isdecimal()])
    # An empty list that the user gives says that no keypoint has a side.
    if config.model.keypoint_head and (keypoint_swaps or not repairs.set_by_user(SWAP_KEYPOINTS)):
        keypoints = config.model.keypoint_names or train.skeleton.names
        if unpaired := unpaired_keypoints(keypoints, stated_pairs(keypoint_swaps, train.skeleton.mirrors)):
            dangers.append(("unpaired_keypoints", f"the keypoints {abridge(unpaired)} have no known mirror image"))
    if pairs and augment.vertical_flip and not repairs.set_by_user(SWAP_CLASSES):
        # It would swap them too, which is right for a left hand and wrong for a left arrow.
        dangers.append(("left_right_classes", f"a vertical flip may or may not swap {in_pairs}"))

    is_off = not augment.flip
    for code, cause in dangers:
        is_off = is_off or repairs.repair(code, cause, {FLIP: 0})
        if not is_off or augment.vertical_flip:
            repairs.findings.add("unsafe_flip", cause)

    if pairs and not is_off:
        cause = f"a flip swaps {in_pairs}"
        if not repairs.repair("left_right_classes", cause, {SWAP_CLASSES: [*swaps, *pairs]}):
            repairs.findings.add("unsafe_flip", f"{cause}, which {SWAP_CLASSES} does not list")


def _known_pairs(repairs: Repairs, key: str, pairs: Pairs, names: Sequence[str]) -> Pairs:
    """The `pairs` of a key, less those that are inherited from a run on another dataset."""
    known = [pair for pair in pairs if set(pair) <= set(names)]
    if len(known) == len(pairs) or repairs.set_by_user(key):
        return pairs
    repairs.choose({key: known}, "the data lacks the others")
    return known


def _class_dangers(classes: Sequence[str]) -> list[Danger]:
    """The ways in which a flip mislabels these classes, even if it swaps left and right."""
    dangers = []
    if unpaired := unpaired_classes(classes):
        dangers.append(("left_right_classes", f"no one class is the mirror image of {abridge(map(repr, unpaired))}"))
    if characters := character_classes(classes):
        dangers.append(("character_classes", f"the classes {abridge(map(repr, characters))} look like characters"))
    return dangers


def _repair_caps(repairs: Repairs, config: Config, splits: Mapping[str, Annotations]) -> None:
    """Allow enough detections and proposals for the fullest image."""
    split = max(splits.values(), key=lambda split: object_counts(split).max(initial=0))
    counts = object_counts(split)
    fullest = int(np.argmax(counts))
    most_objects = int(counts[fullest])

    detections, proposals = config.model.box_head.max_detections, config.model.rpn.test_proposals
    per_level, per_image = from_data.proposals(most_objects, proposals.per_level, proposals.per_image)
    caps = {
        "model.box_head.max_detections": (detections, from_data.max_detections(most_objects, detections)),
        "model.rpn.test_proposals.per_level": (proposals.per_level, per_level),
        "model.rpn.test_proposals.per_image": (proposals.per_image, per_image),
    }
    raised = {key: needed for key, (cap, needed) in caps.items() if needed > cap}
    repairs.repair("crowded_image", f"{split.images[fullest].place()} has {most_objects} objects", raised)


def _repair_crop(repairs: Repairs, config: Config, data: Survey) -> None:
    """Enlarge a crop in which the large objects would never be seen whole."""
    crop, input = config.augment.crop, config.model.input
    if crop and not input.tiles:
        holds = from_data.crop_that_holds(data, crop, input.short_side, input.max_side)
        if holds != crop:
            repairs.repair("objects_exceed_crop", f"the crop is {crop[1]} x {crop[0]} px", {"augment.crop": holds})
