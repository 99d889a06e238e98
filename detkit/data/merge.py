"""Several datasets as one. Their classes meet by name."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from detkit.data.annotations import Annotations, ImageEntry, Objects
from detkit.data.mask_table import MaskTable
from detkit.structures.category import Id
from detkit.structures.keypoints import Skeleton


def merge(sources: Sequence[Annotations]) -> Annotations:
    if len(sources) == 1:
        return sources[0]
    ids, skeleton = shared_ids(sources), Skeleton.union(source.skeleton for source in sources)
    images: list[ImageEntry] = []
    lots, masks_before = [], 0
    for number, source in enumerate(sources, 1):
        objects = source.with_categories(ids).with_skeleton(skeleton).objects
        lots.append(replace(objects, image=objects.image + len(images), mask=objects.mask + masks_before))
        images += [replace(image, id=f"{image.id} of dataset {number}") for image in source.images]
        masks_before += len(source.masks)
    categories = {id: name for name, id in ids.items()}
    return Annotations(
        sources[0].path, categories, images, Objects.join(lots), MaskTable.join([s.masks for s in sources]), skeleton
    )


def shared_ids(sources: Iterable[Annotations]) -> dict[str, Id]:
    """A whole number for each class: the first that a source gives it, unless that is taken."""
    ids: dict[str, int] = {}
    for source in sources:
        for name, id in source.first_ids().items():
            if name not in ids:
                is_free = isinstance(id, int) and id not in ids.values()
                ids[name] = int(id) if is_free else max(ids.values(), default=0) + 1
    return dict(ids)
