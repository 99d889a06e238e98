"""Merges several datasets into one, and a dataset's classes with a trained model's. Both match by name."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from detkit.config.data import DataConfig
from detkit.data.annotations import Annotations, ImageEntry, Objects
from detkit.data.findings import Findings
from detkit.data.mask_table import MaskTable
from detkit.structures.category import Category, Id, first_spellings, match_names
from detkit.structures.keypoints import Skeleton


def merge(sources: Sequence[Annotations]) -> Annotations:
    """All the sources' images and objects as one split, under the first source's path."""
    if len(sources) == 1:
        return sources[0]

    ids = shared_ids(sources)
    skeleton = Skeleton.union(source.skeleton for source in sources)

    images: list[ImageEntry] = []
    tables: list[Objects] = []
    mask_count = 0
    for number, source in enumerate(sources, 1):
        objects = source.with_categories(ids).with_skeleton(skeleton).objects
        tables.append(replace(objects, image=objects.image + len(images), mask=objects.mask + mask_count))
        # Each dataset numbers its images from the start, so their ids would clash.
        images += [replace(image, id=f"{image.id} of dataset {number}") for image in source.images]
        mask_count += len(source.masks)

    return Annotations(
        path=sources[0].path,
        categories={id: name for name, id in ids.items()},
        images=images,
        objects=Objects.join(tables),
        masks=MaskTable.join([source.masks for source in sources]),
        skeleton=skeleton,
        left_out=tuple(image for source in sources for image in source.left_out),
    )


def with_spellings_merged(sources: Sequence[Annotations], config: DataConfig, findings: Findings) -> list[Annotations]:
    """Make `Circle` and `circle` one class in all the sources. It is spelt as the first source mostly spells it.

    A name that `data.rename_classes` gives stays as it is. One that it maps to itself also stays apart.
    """
    stated = config.rename_classes
    counts = [Counter(source.class_counts()) for source in sources]
    # Roboflow lists the project's name as a category without objects, often the class's own name in capitals.
    used = [name for count in counts for name, objects in count.most_common() if objects]
    spellings = first_spellings(name for name in [*stated.values(), *used] if name not in stated)
    renames = {name: first for name, first in spellings.items() if name != first and name not in stated.values()}

    for source, count in zip(sources, counts, strict=True):
        for name in filter(count.get, renames):
            findings.add("similar_class_names", f"{source.path}: {name!r} becomes {renames[name]!r}")
    return [respelt(source, renames, {*renames.values(), *stated.values()}) for source in sources]


def respelt(source: Annotations, renames: Mapping[str, str], merged: Collection[str] = ()) -> Annotations:
    """A copy with these new class names. The categories of each name in `merged` become the first of them."""
    if not renames and not merged:
        return source

    @cache  # so that images go on sharing their sets
    def renamed(labelled: frozenset[str] | None) -> frozenset[str] | None:
        return labelled and frozenset(renames.get(name, name) for name in labelled)

    images = [replace(image, labelled=renamed(image.labelled)) for image in source.images]
    source = replace(source, categories={id: renames.get(name, name) for id, name in source.categories.items()})

    first_ids = source.first_ids()
    new_ids = {id: first_ids[name] if name in merged else id for id, name in source.categories.items()}
    categories = {id: source.categories[id] for id in new_ids.values()}
    positions = {id: position for position, id in enumerate(categories)}
    by_category = np.array([positions[id] for id in new_ids.values()], np.int32)
    objects = replace(source.objects, category=by_category[source.objects.category])
    merged_ids = source.merged_ids | {id: new_id for id, new_id in new_ids.items() if id != new_id}
    return replace(source, categories=categories, images=images, objects=objects, merged_ids=merged_ids)


def spelt_as(truth: Annotations, classes: Sequence[Category]) -> Annotations:
    """The labels with a model's spelling of the `classes` that both have."""
    in_model = [category.name for category in classes]
    in_truth = [category.name for category in truth.classes()]
    matches = {in_truth[index]: in_model[label] for index, label in match_names(in_model, in_truth).items()}
    # If the labels have both spellings, the user has kept them apart.
    return respelt(truth, {name: spelling for name, spelling in matches.items() if spelling not in in_truth})


def shared_ids(sources: Iterable[Annotations]) -> dict[str, Id]:
    """An integer id for each class name: the first that a source gives it, unless that is taken."""
    ids: dict[str, int] = {}
    for source in sources:
        for name, id in source.first_ids().items():
            if name in ids:
                continue
            if isinstance(id, int) and id not in ids.values():
                ids[name] = int(id)
            else:
                ids[name] = max(ids.values(), default=0) + 1
    return dict(ids)


def with_trained_classes(classes: Sequence[Category], trained: Sequence[Category]) -> list[Category]:
    """For `model.keep_weights_classes`: the `trained` classes in their order, then the data's new `classes`.

    A class that both have takes the data's name and id. Any other keeps its id, if that is free.
    """
    old_labels = match_names([category.name for category in trained], [category.name for category in classes])
    in_data = {old_label: classes[label] for label, old_label in old_labels.items()}

    data_ids = {category.id for category in classes}
    last_id = max((id for id, _ in [*classes, *trained] if isinstance(id, int)), default=0)
    joined = []
    for old_label, category in enumerate(trained):
        if old_label in in_data:
            joined.append(in_data[old_label])
        elif category.id in data_ids:
            last_id += 1
            joined.append(Category(last_id, category.name))
        else:
            joined.append(category)

    placed = set(joined)
    return joined + [category for category in classes if category not in placed]
