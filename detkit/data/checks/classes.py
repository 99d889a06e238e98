"""Checks the classes: that the config, the datasets and the splits agree on them, and that the model suits them."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from detkit.config.data import DataConfig
from detkit.config.heads import AnchorConfig
from detkit.config.model import ModelConfig
from detkit.data.annotations import Annotations, is_partial, labelled_only_for
from detkit.data.findings import Findings
from detkit.data.formats.common import values
from detkit.data.formats.common.builder import categories_by_image
from detkit.data.formats.label_files import LabelFiles
from detkit.data.grouping import rows_by_value
from detkit.errors import abridge, suggest
from detkit.files import encoding_of

MANY_EXPECTED = 5  # images of a class; where so many are expected, chance gives none less than once in a hundred
MAX_UNFIT_SHARE = 0.25  # of a class's objects that may fit no anchor, without a warning


def check_class_rules(class_keys: set[str], config: DataConfig, findings: Findings) -> None:
    """Look for a class to keep, drop or rename that is not among the data's names and ids, `class_keys`.

    A misspelt rule would silently train on other classes than the user meant.
    """
    if not class_keys:  # nothing could be read, which is an error of its own
        return
    for name in [*config.keep_classes, *config.drop_classes, *config.rename_classes]:
        if name not in class_keys:
            findings.add("unknown_class_rule", f"{name!r}: {suggest(name, sorted(class_keys))}")


def check_name_encoding(annotations: Annotations, labels: LabelFiles, findings: Findings) -> None:
    """Add `names_not_utf8` for class names that were read from a code page.

    A few names are too little to detect a code page reliably: the bytes of Shift-JIS or
    Windows-1251 are often valid in Windows-1252 or GBK too, and give other letters there.
    """
    if labels.format == "masks":  # its folders name the classes
        return

    names_by_file: dict[Path, list[str]] = {}
    for position, name in enumerate(annotations.categories.values()):
        if not name.isascii():
            names_by_file.setdefault(_file_naming(position, annotations, labels), []).append(name)

    for file, names in names_by_file.items():
        with suppress(ValueError):  # the reader has reported an unreadable file
            encoding = encoding_of(values.read_bytes(file))
            if not encoding.lower().startswith(("ascii", "utf")):
                findings.add("names_not_utf8", f"{file}, read as {encoding}: {abridge(map(repr, names))}")


def _file_naming(category: int, annotations: Annotations, labels: LabelFiles) -> Path:
    """The file that gives a category its name."""
    if labels.settings.file:
        return labels.settings.file
    rows = np.flatnonzero(annotations.objects.category == category)
    if labels.is_per_image and len(rows):
        return annotations.images[annotations.objects.image[rows[0]]].source
    return labels.files[0]


def limit_to_own_classes(
    sources: Sequence[Annotations], datasets: Sequence[str], config: DataConfig, findings: Findings
) -> Sequence[Annotations]:
    """Mark each source as labelled only for its own dataset's classes. `datasets` names each source's dataset.

    If a dataset of cars is merged with one of people, the people in the first have no labels. They
    would be trained as background. A dataset that lists a class but never uses it may be either way.
    """
    if config.labelled_classes == "all" or len(set(datasets)) < 2:
        return sources

    pairs = list(zip(datasets, sources, strict=True))
    listed: dict[str, set[str]] = defaultdict(set)
    used: dict[str, set[str]] = defaultdict(set)
    for dataset, source in pairs:
        listed[dataset].update(source.categories.values())
        used[dataset].update(_names_with_objects(source))
    used_anywhere = set().union(*used.values())
    federated = {dataset for dataset, source in pairs if is_partial(source)}
    has_class_rules = bool(config.keep_classes or config.drop_classes)

    limits = {}
    for dataset in listed:
        own = listed[dataset]
        if config.labelled_classes == "used" and used[dataset]:
            own = used[dataset]
        if not own and not has_class_rules:  # it names no class, as a folder of background images does
            continue

        unused = (used_anywhere & own) - used[dataset] if used[dataset] and dataset not in federated else set()
        if unused and config.labelled_classes == "auto":
            own = own - _too_common_to_lack(unused, dataset, pairs)
        if lacking := used_anywhere - own:
            limits[dataset] = own
            findings.add("class_not_in_source", f"{dataset} is not labelled for {_quoted(lacking)}")
        if unused := unused & own:
            findings.add("class_unused_in_source", f"{dataset} has no {_quoted(unused)}")

    return [labelled_only_for(source, limits[dataset]) if dataset in limits else source for dataset, source in pairs]


def _too_common_to_lack(names: set[str], dataset: str, pairs: Sequence[tuple[str, Annotations]]) -> set[str]:
    """Those of `names` that many images of `dataset` would show, if it were like the other datasets."""
    own_images = sum(len(source.images) for name, source in pairs if name == dataset)
    other_images = sum(len(source.images) for _, source in pairs) - own_images
    showing: Counter[str] = Counter()
    for _, source in pairs:
        for ids in categories_by_image(source).values():
            showing.update({source.categories[id] for id in ids})
    return {name for name in names if own_images * showing[name] >= MANY_EXPECTED * other_images}


def check_split_classes(train: Annotations, val: Annotations | None, kept: Collection[str], findings: Findings) -> None:
    """Look for classes that have no training objects, or no validation objects.

    The `kept` classes need no training objects, because the model has them from its weights.
    """
    trained = _names_with_objects(train)
    if not trained:  # an empty split is an error of its own
        return
    for name in sorted(set(train.categories.values()) - trained - set(kept)):
        findings.add("unused_class", f"{train.path}: {name!r}")

    if val and (scored := _names_with_objects(val)):
        for name in sorted(trained - scored):
            findings.add("class_not_in_val", f"{val.path}: {name!r}")
        for name in sorted(scored - trained - set(kept)):
            findings.add("class_not_in_train", f"{val.path}: {name!r}")


def measure_sizes(annotations: Annotations, model: ModelConfig, findings: Findings) -> dict[str, dict[str, Any]]:
    """Measure each class's objects after resizing, and look for classes that the anchors do not fit.

    No anchor fits an object if even a centred one overlaps it so little that it counts as
    background. The RPN then hardly learns to propose it.

    Returns, by class name, the `smallest`, `median` and `largest` side (the root of the box's area)
    and, as `no_anchor`, the number of objects that no anchor fits.
    """
    limits = annotations.limits()
    measured = np.flatnonzero(np.isfinite(limits[:, 0]) & ~annotations.objects.crowd)
    limits = limits[measured]

    input = model.input
    fitted_scale = np.minimum(input.short_side / limits.min(1), input.max_side / limits.max(1))
    width, height = annotations.objects.boxes[measured, 2:].T * (input.tiles.scale if input.tiles else fitted_scale)
    side = np.sqrt(width * height)
    is_unfit = _best_anchor_iou(width, height, model.rpn.anchors) < model.rpn.negative_iou

    names = list(annotations.first_ids())
    labels = annotations.labels(names)[measured]
    sizes = {}
    for name, members in zip(names, rows_by_value(labels, len(names)), strict=True):
        if len(members) == 0:
            continue

        unfit = members[is_unfit[members]]
        smallest, median, largest = np.percentile(side[members], [0, 50, 100]).round(1).tolist()
        sizes[name] = {"smallest": smallest, "median": median, "largest": largest, "no_anchor": len(unfit)}

        if len(unfit) > MAX_UNFIT_SHARE * len(members):
            first = unfit[0]
            row = int(measured[first])
            example = f"{annotations.place(row)} becomes {width[first]:.0f} x {height[first]:.0f} px"
            findings.add("no_anchor_fits", f"{len(unfit)} of {len(members)} {name!r}; {example}")
            findings.add_spot("no_anchor_fits", annotations, row)
    return sizes


def _best_anchor_iou(width: np.ndarray, height: np.ndarray, anchors: AnchorConfig) -> np.ndarray:
    """The highest IoU [N] of each box with any anchor that shares its centre."""
    area = width * height
    best = np.zeros(len(width))
    for size in {size for level in anchors.sizes for size in level}:
        for stretch in np.sqrt(anchors.ratios):
            intersection = np.minimum(width, size / stretch) * np.minimum(height, size * stretch)
            iou = intersection / (area + size**2 - intersection)
            best = np.maximum(best, iou)
    return best


def _names_with_objects(annotations: Annotations) -> set[str]:
    return {category.name for category in annotations.classes()}


def _quoted(names: set[str]) -> str:
    return abridge(map(repr, sorted(names)))
