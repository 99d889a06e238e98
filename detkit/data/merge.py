"""Merges several datasets into one, and a dataset's classes with a trained model's. Both match by name."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from detkit.data.annotations import Annotations, ImageEntry, Objects
from detkit.data.mask_table import MaskTable
from detkit.structures.category import Category, Id, match_names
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
    )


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
